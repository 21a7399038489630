"""Caffe2's one-gradient form of STORM (Cutkosky and Orabona, 2019)."""

from leanstep._rules.rule import Array, Hyper, Rule, Slot


def update(p: Array, g: Array, m: Array, h: Hyper) -> Array:
    size = h.lr * (h.beta + h.grad_sq_sum) ** (-1 / 3)
    m = g + (1 - h.momentum * size**2) * (m - g)
    return p - size * m, m


STORM = Rule(update, (Slot("moment"),), total=Slot("grad_sq_sum", initial="grad_sq_init"))
