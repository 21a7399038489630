"""Adagrad (Duchi et al., 2011), as torch has it, and with one accumulator a row."""

from leanstep._rules.recorder import row_mean, with_l2
from leanstep._rules.rule import (
    Array,
    Hyper,
    Idle,
    Kind,
    Role,
    Rule,
    Slot,
    catch_up_decay,
    decay,
    only_decay,
    require_eps,
    require_no_l2,
)


def update(p: Array, g: Array, total: Array, h: Hyper) -> Array:
    g = with_l2(g, p, h)
    total = total + g * g
    lr = h.lr / (1 + (h.step - 1) * h.lr_decay)
    return p - lr * g / (total.sqrt() + h.eps), total


def idle(h: Hyper) -> Idle:
    require_no_l2(h)
    if not h.initial_accumulator_value:
        require_eps(h)
    return Idle()


def row_wise_update(p: Array, g: Array, total: Array, h: Hyper) -> Array:
    total = total + row_mean(g * g)
    return decay(p, h) - h.lr / (total.sqrt() + h.eps) * g, total


ADAGRAD = Rule(update, (Slot("sum", initial="initial_accumulator_value", role=Role.SQUARE),), idle)
ROW_WISE_ADAGRAD = Rule(row_wise_update, (Slot("sum", Kind.ROW),), only_decay, catch_up_decay)
