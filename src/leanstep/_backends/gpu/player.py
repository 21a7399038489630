"""Plays a pass of a program on one tile, in Triton.

Division and square roots are the correctly rounded ones, and launches turn fused multiply-add
off. So a row has the same value whether it is read or written, as on the CPU.
"""

import triton
import triton.language as tl

from leanstep._backends.gpu.history import drift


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
    key: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    buffer: tl.tuple,
    row: tl.tensor = None,
    live: tl.tensor = None,
    reduced: tl.tuple = None,
    past: tl.tuple = None,
    span: tl.tuple = None,
    weight: tl.tensor = None,
) -> tl.tuple:
    """Return the results of the pass `CODE`.

    `index` and `mask` locate the tile's elements, and `row` and `live` its rows. `buffer` holds the
    tile of the gradient, or of each plane of the buffer.
    """
    v: tl.tuple = ()
    for i in tl.static_range(len(CODE.code)):
        if CODE.code[i].name == "scalar":
            x = tl.load(scalars + CODE.code[i].a)
        elif CODE.code[i].name == "constant":
            x = tl.full((), CODE.code[i].a, tl.float64)
        elif CODE.code[i].name == "tensor":
            x = load(tensors[CODE.code[i].a] + index, mask, P.working)
        elif CODE.code[i].name == "row_tensor":
            x = tl.load(tensors[CODE.code[i].a] + row, live).to(tl.float64)
        elif CODE.code[i].name == "buffer":
            x = buffer[CODE.code[i].a]
        elif CODE.code[i].name == "span":
            x = span[CODE.code[i].a]
        elif CODE.code[i].name == "reduced":
            x = reduced[CODE.code[i].a]
        elif CODE.code[i].name == "weight":
            x = weight
        elif CODE.code[i].name == "zero":
            x = tl.full(index.shape, 0, P.working)
        elif CODE.code[i].name == "word":
            x = tl.full((), CODE.code[i].a, tl.uint32)
        elif CODE.code[i].name == "index":
            x = index.to(tl.uint32)
        elif CODE.code[i].name == "key":
            x = key.to(tl.uint32)
        else:
            a, b, c = v[CODE.code[i].a], v[CODE.code[i].b], v[CODE.code[i].c]
            if CODE.code[i].name == "narrow":
                x = a.to(P.working)
            elif CODE.code[i].name == "wide":
                x = a.to(tl.float64)
            elif CODE.code[i].name == "bits":
                x = a.to(tl.uint32, bitcast=True)
            elif CODE.code[i].name == "from_bits":
                x = a.to(tl.float32, bitcast=True)
            elif CODE.code[i].name == "truth":
                x = a != 0
            elif CODE.code[i].name == "add" or CODE.code[i].name == "iadd":
                x = a + b
            elif CODE.code[i].name == "sub":
                x = a - b
            elif CODE.code[i].name == "mul" or CODE.code[i].name == "imul":
                x = a * b
            elif CODE.code[i].name == "div":
                x = tl.div_rn(a, b) if a.dtype == tl.float32 else a / b
            elif CODE.code[i].name == "sqrt":
                x = tl.sqrt_rn(a) if a.dtype == tl.float32 else tl.sqrt(a)
            elif CODE.code[i].name == "where":
                x = tl.where(a, b, c)
            elif CODE.code[i].name == "abs":
                x = tl.abs(a)
            elif CODE.code[i].name == "and":
                x = a & b
            elif CODE.code[i].name == "or":
                x = a | b
            elif CODE.code[i].name == "xor":
                x = a ^ b
            elif CODE.code[i].name == "shl":
                x = a << b
            elif CODE.code[i].name == "shr":
                x = a >> b
            elif CODE.code[i].name == "drift":
                x = drift(past, tl.broadcast_to(a, index.shape), live)
            else:
                x = _apply(constant(CODE.code[i].name), a, b)
        v += (x,)
    results: tl.tuple = ()
    for k in tl.static_range(len(CODE.results)):
        results += (v[CODE.results[k]],)
    return results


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
    elif x.dtype == tl.uint8:
        x = x.to(tl.uint32).to(tl.float32, bitcast=True)
    return x.to(WORKING)


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Undo `load`. The narrow dtypes are only given values that they hold exactly."""
    if pointers.dtype.element_ty == tl.uint16:
        x = x.to(tl.uint32, bitcast=True) >> 16
    elif pointers.dtype.element_ty == tl.uint8:
        x = x.to(tl.uint32, bitcast=True)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask)
