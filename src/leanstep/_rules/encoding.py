"""How weights and state are stored in fewer than 32 bits, as operations on a tape.

Arithmetic is in float32. Results are rounded stochastically: noise is added to the bits that the
narrow format drops, which are then cut off. An element's noise is a hash of its index plus the
table's key for the step. So it needs no generator, doesn't depend on the order of the work, and is
the same when a row is only read as when it is written.

Back ends only widen and narrow exactly: half precision to float32, and a byte to a word.
"""

import enum
import math
from typing import Any, NamedTuple

from leanstep._rules.recorder import Value, apply

_HASH = ((16, 0x21F0AAAD), (15, 0x735A2D97))  # For each pair, `x ^= x >> shift; x *= factor`.
_MANTISSA = 23  # bits in float32's
_ONE, _SIGN, _NAN = 0x3F800000, 0x80000000, 0x7FC00000  # as words
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_SMALLEST_SCALE = 2.0**-90  # Below it, the smallest codes would decode to denormal numbers.


class Format(enum.Enum):
    """How a tensor is stored. The 8-bit ones are tiny floats, relative to a scale for each row."""

    FULL = enum.auto()
    BFLOAT16 = enum.auto()
    FLOAT16 = enum.auto()
    SIGNED_8 = enum.auto()  # for momentum
    SQUARE_8 = enum.auto()  # for averages of squares, which span twice the orders of magnitude
    WIDE_8 = enum.auto()  # for state that may be either

    @property
    def has_scales(self) -> bool:
        return self in _BYTES


class _Byte(NamedTuple):
    """An 8-bit float. Its smallest normal number is 1, and its largest code means infinity."""

    signed: bool
    mantissa: int
    #: Whether only zero rounds to zero. A divisor that did would let an update explode.
    divisor: bool

    @property
    def infinity(self) -> int:
        return 0x7F if self.signed else 0xFF

    @property
    def largest(self) -> float:
        exponent, fraction = divmod(self.infinity - 1, 2**self.mantissa)
        return math.ldexp(1 + fraction / 2**self.mantissa, exponent - 1)


_BYTES = {
    Format.SIGNED_8: _Byte(signed=True, mantissa=3, divisor=False),
    Format.SQUARE_8: _Byte(signed=False, mantissa=3, divisor=True),
    Format.WIDE_8: _Byte(signed=True, mantissa=2, divisor=True),
}


def noise_key(seed: int, step: Any) -> Any:
    """Derive a table's 32-bit key for a step, or for each of a uint64 array of steps."""
    key = seed & 2**64 - 1
    for part in (step, 0):
        key = ((key ^ key >> 32) + part) * 0x9E3779B97F4A7C15 & 2**64 - 1
    return key >> 32


def _word(name: str, a: Value, b: Value | int) -> Value:
    return apply(name, a, b if isinstance(b, Value) else a._recorder.leaf("word", b))


def make_noise(index: Value, key: Value) -> Value:
    """Return a word for each element, whose high bits are uniform."""
    word = _word("iadd", index, key)
    for shift, factor in _HASH:
        word = _word("imul", _word("xor", word, _word("shr", word, shift)), factor)
    return word


def _jitter(x: Value, noise: Value, dropped: int) -> Value:
    return _word("iadd", x, _word("shr", noise, 32 - dropped))


def _round(x: Value, noise: Value, dropped: int) -> Value:
    return _word("and", _jitter(x, noise, dropped), 2**32 - 2**dropped)


def encode(form: Format, x: Value, noise: Value) -> tuple[Value, ...]:
    """Return what to store for `x`: the rounded values, or else the codes and the row's scale."""
    if form is Format.FULL:
        return (x,)
    if form.has_scales:
        return _encode_byte(_BYTES[form], x, noise)
    if form is Format.BFLOAT16:
        rounded = _round(x, noise, 16)
    else:  # Subnormal numbers have a fixed spacing, so they are lifted into the lowest binade.
        lift = (x.abs() < _SMALLEST_NORMAL_FLOAT16) * _SMALLEST_NORMAL_FLOAT16
        size = _round(x.abs() + lift, noise, 13) - lift
        rounded = _word("or", size, _word("and", x, _SIGN))
    return (rounded.where(x >= x, x._recorder.leaf("word", _NAN)),)  # Noise could undo a NaN.


def _encode_byte(byte: _Byte, x: Value, noise: Value) -> tuple[Value, Value]:
    size, dropped = x.abs(), _MANTISSA - byte.mantissa
    finite = size < math.inf  # Other elements stay out of the scale, and so don't spread.
    scale = apply("row_max", size.where(finite, 0.0)).maximum(_SMALLEST_SCALE)
    y = size * (byte.largest / scale)
    y = y.where(y < byte.largest, byte.largest)
    if byte.divisor:
        smallest = 2.0**-byte.mantissa
        y = y.where(y > smallest, smallest).where(size > 0, 0.0)
    # Adding 1 to a subnormal number, and doubling any other, leaves its code in the float's bits.
    lifted = _word("iadd", y + y.where(y > 1, 1.0), 2**32 - _ONE)
    code = _word("shr", _jitter(lifted, noise, dropped), dropped)
    code = code.where(finite, x._recorder.leaf("word", byte.infinity))
    if byte.signed:
        code = _word("or", code, _word("shr", _word("and", x, _SIGN), 24))
    return code, scale


def decode(form: Format, stored: Value, scale: Value | None) -> Value:
    """Undo `encode`."""
    if scale is None:
        return stored
    byte = _BYTES[form]
    code = _word("and", stored, byte.infinity) if byte.signed else stored
    lifted = _word("iadd", _word("shl", code, _MANTISSA - byte.mantissa), _ONE)
    y = (lifted - 1).where(lifted < 2, lifted * 0.5)
    size = (y * (scale * (1 / byte.largest))).where(y <= byte.largest, math.inf)
    return _word("or", size, _word("and", _word("shl", stored, 24), _SIGN)) if byte.signed else size
