"""Caffe2's smart-decay Adam: a row makes up for the momentum that it missed when next seen."""

from leanstep._rules.rule import Array, Hyper, Kind, Role, Rule, Slot


def update(p: Array, g: Array, m: Array, v: Array, last_seen: Array, h: Hyper) -> Array:
    k = h.step - last_seen
    decay = h.beta1**k
    missed = m * ((h.beta1 - decay) / (1 - h.beta1)).where(k > 1, 0.0)
    m = decay * m + (1 - h.beta1) * g
    v = h.beta2**k * v + (1 - h.beta2) * g * g
    return p - h.lr * (m + missed) / (v.sqrt() + h.eps), m, v, h.step


SMART_DECAY_ADAM = Rule(
    update, (Slot("exp_avg"), Slot("exp_avg_sq", role=Role.SQUARE), Slot("last_seen", Kind.CLOCK))
)
