"""Adam as Caffe2 and torch's SparseAdam have it: epsilon is added before the bias correction."""

from leanstep._rules.recorder import row_mean
from leanstep._rules.rule import (
    Array,
    Hyper,
    Kind,
    Role,
    Rule,
    Slot,
    catch_up_decay,
    decay,
    only_decay,
)


def direction(m: Array, v: Array, h: Hyper) -> Array:
    """The update per unit of learning rate, given the new moments."""
    return (1 - h.beta2**h.step) ** 0.5 / (1 - h.beta1**h.step) * m / (v.sqrt() + h.eps)


def _step(p: Array, g: Array, square: Array, m: Array, v: Array, h: Hyper) -> Array:
    if m is not None:
        g = m = m + (1 - h.beta1) * (g - m)
    v = h.beta2 * v + (1 - h.beta2) * square
    return p - h.lr * direction(g, v, h), m, v


def update(p: Array, g: Array, m: Array, v: Array, h: Hyper) -> Array:
    return _step(p, g, g * g, m, v, h)


def row_wise_update(p: Array, g: Array, m: Array, v: Array, h: Hyper) -> Array:
    return _step(decay(p, h), g, row_mean(g * g), m, v, h)


LAZY_ADAM = Rule(update, (Slot("exp_avg"), Slot("exp_avg_sq", role=Role.SQUARE)))
ROW_WISE_ADAM = Rule(
    row_wise_update,
    (Slot("exp_avg", needs="beta1"), Slot("exp_avg_sq", Kind.ROW)),
    only_decay,
    catch_up_decay,
)
