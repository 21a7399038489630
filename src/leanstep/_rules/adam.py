"""Adam (Kingma and Ba, 2015), with AMSGrad and decoupled weight decay, as torch has them."""

from leanstep._rules.recorder import drift, with_l2
from leanstep._rules.rule import (
    Array,
    Drift,
    Hyper,
    Idle,
    Role,
    Rule,
    Slot,
    Span,
    decay,
    fade,
    require_eps,
    require_no_l2,
    shrink,
)


def _corrected(h: Hyper) -> tuple[float, float]:
    """The step size and epsilon, with both bias corrections moved into them."""
    root = (1 - h.beta2**h.step) ** 0.5
    return h.lr * root / (1 - h.beta1**h.step), h.eps * root


def update(p: Array, g: Array, m: Array, v: Array, v_max: Array, h: Hyper) -> Array:
    if h.decoupled_weight_decay:
        p = decay(p, h)
    else:
        g = with_l2(g, p, h)
    m = m + (1 - h.beta1) * (g - m)
    v = h.beta2 * v + (1 - h.beta2) * g * g
    if h.amsgrad:
        v_max = v_max.maximum(v)
    size, eps = _corrected(h)
    return p - size * m / ((v_max if h.amsgrad else v).sqrt() + eps), m, v, v_max


def idle(h: Hyper) -> Idle:
    require_eps(h)
    if not h.decoupled_weight_decay:
        require_no_l2(h)
    size, eps = _corrected(h)
    root_decay = 1.0 if h.amsgrad else h.beta2**0.5  # While v decays, its maximum stands still.
    span = Span(p=1 - h.lr * h.weight_decay, m=h.beta1, v=h.beta2)
    return Idle(span, Drift(size, root_decay, eps))


def catch_up(p: Array, m: Array, v: Array, v_max: Array, span: Span) -> Array:
    root = (v if v_max is None else v_max).sqrt()
    return shrink(p, span.p) - m * drift(root), m * span.m, fade(v, span.v), v_max


ADAM = Rule(
    update,
    (
        Slot("exp_avg"),
        Slot("exp_avg_sq", role=Role.SQUARE),
        Slot("max_exp_avg_sq", needs="amsgrad", role=Role.SQUARE),
    ),
    idle,
    catch_up,
)
