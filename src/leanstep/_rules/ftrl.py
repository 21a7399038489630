"""Follow the regularised leader, in its proximal form (McMahan et al., 2013)."""

from leanstep._rules.recorder import apply
from leanstep._rules.rule import Array, Hyper, Role, Rule, Slot


def update(p: Array, g: Array, z: Array, n: Array, h: Hyper) -> Array:
    total = n + g * g
    root = total.sqrt()
    # This is root - sqrt(n), which would lose its digits once n is much larger than g^2.
    growth = (g * g / (root + n.sqrt())).where(root > 0, 0.0)
    if not h.lr:  # Steps of size 0 leave the weights alone. The formulas would divide by it.
        return p, z + g, total
    z = z + g - growth * (1 / h.lr) * p
    p = (z.sign() * h.l1 - z) / ((h.beta + root) * (1 / h.lr) + h.l2)
    if not h.beta and not h.l2:  # A gradient's square can underflow, which leaves a divisor of 0.
        p = apply("where", root <= 0, 0.0, p)
    return apply("where", z.abs() <= h.l1, 0.0, p), z, total


FTRL = Rule(update, (Slot("z"), Slot("n", initial="initial_accumulator_value", role=Role.SQUARE)))
