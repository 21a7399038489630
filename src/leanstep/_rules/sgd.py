"""Gradient descent with momentum (Sutskever et al., 2013) and weight decay, as torch has it."""

from leanstep._rules.rule import Array, Hyper, Idle, Rule, Slot, Span, shrink


def update(p: Array, g: Array, m: Array, h: Hyper) -> Array:
    if h.weight_decay:
        g = g + h.weight_decay * p
    if h.momentum:
        m = g if h.first else h.momentum * m + (1 - h.dampening) * g
        g = g + h.momentum * m if h.nesterov else m
    return p - h.lr * g, m


def idle(h: Hyper) -> Idle:
    # The update is linear, so its effect on p = 1 and on m = 1 is all there is to know.
    p, m_from_p = update(1.0, 0.0, 0.0, h)
    p_from_m, m = update(0.0, 0.0, 1.0, h)
    return Idle(Span(p, p_from_m, m_from_p, m))


def catch_up(p: Array, m: Array, span: Span) -> Array:
    if m is None:
        return shrink(p, span.p), None
    from_p = (span.m_from_p * p).where(span.m_from_p.abs() > 0, 0.0)
    return shrink(p, span.p) + span.p_from_m * m, from_p + span.m * m


SGD = Rule(update, (Slot("momentum_buffer", needs="momentum"),), idle, catch_up)
