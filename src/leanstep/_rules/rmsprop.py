"""RMSprop (Tieleman and Hinton, 2012), centred or not (Graves, 2013), as torch has it."""

from leanstep._rules.recorder import with_l2
from leanstep._rules.rule import (
    Array,
    Hyper,
    Idle,
    NoClosedFormError,
    Role,
    Rule,
    Slot,
    Span,
    fade,
    require_eps,
    require_no_l2,
)


def update(p: Array, g: Array, v: Array, mean: Array, m: Array, h: Hyper) -> Array:
    g = with_l2(g, p, h)
    v = variance = h.alpha * v + (1 - h.alpha) * g * g
    if h.centered:
        mean = mean + (1 - h.alpha) * (g - mean)
        variance = v - mean * mean
    direction = g / (variance.sqrt() + h.eps)
    if h.momentum:
        direction = m = h.momentum * m + direction
    return p - h.lr * direction, v, mean, m


def idle(h: Hyper) -> Idle:
    require_eps(h)
    require_no_l2(h)
    if h.alpha > 1:  # The average of squares turns negative, and its root NaN.
        raise NoClosedFormError(f"alpha={h.alpha:g}")
    return Idle(Span(p_from_m=-h.lr * h.momentum, m=h.momentum, v=h.alpha, u=h.alpha))


def catch_up(p: Array, v: Array, mean: Array, m: Array, span: Span) -> Array:
    if mean is not None:
        mean = mean * span.u
    if m is not None:
        p, m = p + span.p_from_m * m, m * span.m
    return p, fade(v, span.v), mean, m


RMSPROP = Rule(
    update,
    (
        # The variance is a small difference of these two, which rounding could make negative.
        Slot("square_avg", role=Role.SQUARE, exact_if="centered"),
        Slot("grad_avg", needs="centered", exact_if="centered"),
        Slot("momentum_buffer", needs="momentum"),
    ),
    idle,
    catch_up,
)
