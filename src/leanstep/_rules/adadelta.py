"""Adadelta (Zeiler, 2012), as torch has it."""

from leanstep._rules.recorder import with_l2
from leanstep._rules.rule import (
    Array,
    Hyper,
    Idle,
    Role,
    Rule,
    Slot,
    Span,
    fade,
    require_eps,
    require_no_l2,
)


def update(p: Array, g: Array, v: Array, u: Array, h: Hyper) -> Array:
    g = with_l2(g, p, h)
    v = h.rho * v + (1 - h.rho) * g * g
    delta = (u + h.eps).sqrt() / (v + h.eps).sqrt() * g
    u = h.rho * u + (1 - h.rho) * delta * delta
    return p - h.lr * delta, v, u


def idle(h: Hyper) -> Idle:
    require_eps(h)
    require_no_l2(h)
    return Idle(Span(v=h.rho, u=h.rho))


def catch_up(p: Array, v: Array, u: Array, span: Span) -> Array:
    return p, fade(v, span.v), fade(u, span.u)


ADADELTA = Rule(
    update,
    (Slot("square_avg", role=Role.SQUARE), Slot("acc_delta", role=Role.SQUARE)),
    idle,
    catch_up,
)
