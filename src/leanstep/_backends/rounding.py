"""Stochastic rounding from float32 to half precision, as every back end does it.

An element's noise is a hash of its position plus the table's key. So it needs no generator,
doesn't depend on the order of the work, and is the same when a row is only read as when it is
written. In a row-major tensor, all back ends agree on an element's position.

The noise is added to the bits that the narrow format drops, which are then cut off. float16's
subnormal numbers have a fixed spacing, so they are first lifted into the lowest normal binade.
"""

#: The hash: for each pair, `x ^= x >> shift; x *= factor`, modulo 2^32. Use its high bits.
HASH = ((16, 0x21F0AAAD), (15, 0x735A2D97))

DROPPED_BITS_BFLOAT16 = 16
DROPPED_BITS_FLOAT16 = 13
SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def noise_key(seed: int, step: int) -> int:
    """Derive a table's 32-bit key for a step."""
    key = seed
    for part in (step, 0):
        key = ((key ^ key >> 32) + part) * 0x9E3779B97F4A7C15 % 2**64
    return key >> 32
