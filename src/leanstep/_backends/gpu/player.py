"""Plays a pass of a program on one tile, in Triton.

Division and square roots are the correctly rounded ones, and launches turn fused multiply-add
off. So a row has the same value whether it is read or written, as on the CPU.
"""

import triton
import triton.language as tl

from leanstep._backends import rounding
from leanstep._backends.gpu.history import drift

_HASH = tl.constexpr(rounding.HASH)
_DROPPED_BFLOAT16 = tl.constexpr(rounding.DROPPED_BITS_BFLOAT16)
_DROPPED_FLOAT16 = tl.constexpr(rounding.DROPPED_BITS_FLOAT16)
_SMALLEST_NORMAL = tl.constexpr(rounding.SMALLEST_NORMAL_FLOAT16)


@triton.constexpr_function
def constant(value: object) -> object:
    """Mark part of a program as an argument known at compile time, which Triton 3.6 needs."""
    return value


@triton.jit
def play(
    P: tl.constexpr,
    CODE: tl.constexpr,
    tensors: tl.tuple,
    scalars: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,
    row: tl.tensor = None,
    live: tl.tensor = None,
    means: tl.tuple = None,
    past: tl.tuple = None,
    span: tl.tuple = None,
) -> tl.tuple:
    """Return the value of each instruction of the pass `CODE`.

    `index` and `mask` locate the tile's elements, and `row` and `live` its rows.
    """
    v: tl.tuple = ()
    for i in tl.static_range(len(CODE.code)):
        if CODE.code[i].name == "scalar":
            x = tl.load(scalars + CODE.code[i].a)
        elif CODE.code[i].name == "tensor":
            x = load(tensors[CODE.code[i].a] + index, mask, P.working)
        elif CODE.code[i].name == "row_tensor":
            x = tl.load(tensors[CODE.code[i].a] + row, live).to(tl.float64)
        elif CODE.code[i].name == "grad":
            x = grad
        elif CODE.code[i].name == "span":
            x = span[CODE.code[i].a]
        elif CODE.code[i].name == "mean":
            x = means[CODE.code[i].a]
        else:
            a, b, c = v[CODE.code[i].a], v[CODE.code[i].b], v[CODE.code[i].c]
            if CODE.code[i].name == "narrow":
                x = a.to(P.working)
            elif CODE.code[i].name == "wide":
                x = a.to(tl.float64)
            elif CODE.code[i].name == "truth":
                x = a != 0
            elif CODE.code[i].name == "add":
                x = a + b
            elif CODE.code[i].name == "sub":
                x = a - b
            elif CODE.code[i].name == "mul":
                x = a * b
            elif CODE.code[i].name == "div":
                x = tl.div_rn(a, b) if a.dtype == tl.float32 else a / b
            elif CODE.code[i].name == "sqrt":
                x = tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
            elif CODE.code[i].name == "where":
                x = tl.where(a, b, c)
            elif CODE.code[i].name == "abs":
                x = tl.abs(a)
            elif CODE.code[i].name == "drift":
                x = drift(past, tl.broadcast_to(a, index.shape), live)
            else:
                x = _apply(constant(CODE.code[i].name), a, b)
        v += (x,)
    return v


@triton.jit
def _apply(NAME: tl.constexpr, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The rarer operations. The common ones are in `play`, since the interpreter calls slowly."""
    a, b = tl.broadcast(a, b)
    if NAME == "lt":
        x = a < b
    elif NAME == "le":
        x = a <= b
    elif NAME == "gt":
        x = a > b
    elif NAME == "ge":
        x = a >= b
    elif NAME == "neg":
        x = a * -1.0  # Triton's own is 0 - a, which loses the sign of zero.
    elif NAME == "sign":
        x = (a > 0).to(a.dtype) - (a < 0).to(a.dtype)
    elif NAME == "maximum":  # Like torch's, these two return NaN if either operand is NaN.
        x = tl.where((a > b) | (a != a), a, b)
    elif NAME == "minimum":
        x = tl.where((a < b) | (a != a), a, b)
    elif NAME == "exp":  # In float32 it is a fast approximation.
        x = tl.exp(a.to(tl.float64)).to(a.dtype)
    elif NAME == "log":
        x = tl.log(a.to(tl.float64)).to(a.dtype)
    else:
        tl.static_assert(NAME == "pow", "The tape has an operation that this back end lacks.")
        x = _power(a.to(tl.float64), b.to(tl.float64)).to(a.dtype)
    return x


@triton.jit
def _power(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """C's `pow`, special cases included. The device library's doesn't run in the interpreter."""
    size = tl.where((b == 0) | (tl.abs(a) == 1), 1.0, tl.exp(b * tl.log(tl.abs(a))))
    whole = tl.floor(b) == b
    odd = whole & (tl.floor(b * 0.5) != b * 0.5)
    size = tl.where(odd & (a.to(tl.int64, bitcast=True) < 0), size * -1.0, size)
    undefined = (a < 0) & ~whole & (a != float("-inf"))
    return tl.where(undefined, float("nan"), size)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, WORKING: tl.constexpr) -> tl.tensor:
    """Load a tile in the working dtype. What is masked off is undefined."""
    x = tl.load(pointers, mask)
    if x.dtype == tl.uint16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(WORKING)


@triton.jit
def round_stochastically(x: tl.tensor, position: tl.tensor, STORED: tl.constexpr) -> tl.tensor:
    """Narrow float32. `position` is each element's, plus the table's key. See rounding.py."""
    noise = position.to(tl.uint32)
    for i in tl.static_range(len(_HASH.value)):
        noise = (noise ^ (noise >> _HASH.value[i][0])) * _HASH.value[i][1]
    if STORED.is_uint16():
        bits = x.to(tl.uint32, bitcast=True) + (noise >> (32 - _DROPPED_BFLOAT16))
        return tl.where(x == x, bits >> 16, 0x7FC0).to(tl.uint16)
    else:
        lift = tl.where(tl.abs(x) < _SMALLEST_NORMAL, _SMALLEST_NORMAL, 0.0)
        bits = (tl.abs(x) + lift).to(tl.uint32, bitcast=True) + (noise >> (32 - _DROPPED_FLOAT16))
        size = (bits >> _DROPPED_FLOAT16 << _DROPPED_FLOAT16).to(tl.float32, bitcast=True) - lift
        signed = tl.where(x.to(tl.int32, bitcast=True) < 0, size * -1.0, size)
        return tl.where(x == x, signed, x).to(tl.float16)
