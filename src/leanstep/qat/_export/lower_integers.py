"""Calls on integers that would mean something else in the file, spelt so that they don't.

The exporter divides integers as float32, and ONNX Runtime sums them and takes their powers as
float64. Each loses the low bits of a 64-bit id. And ONNX counts every negative index from the end,
where most of torch's functions refuse one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep.qat._ops import Call

ID_DTYPES = (torch.int32, torch.int64)


def from_the_front(indices: Tensor, size: int) -> Tensor:
    """Move negative indices past the end, where a runtime refuses them as torch does."""
    return indices.where(indices >= 0, size)


def run_exactly(call: Call) -> Any:
    """Run a call, in operators that a runtime computes as torch does."""
    name = call.name.partition(".")[0]  # An ATen operator's name ends in its overload's.
    if name in _INDEXING:
        return _index(call)
    if call.func is torch.embedding:
        ids = from_the_front(call.get(1, "indices"), call.get(0, "weight").shape[0])
        return call.put(1, "indices", ids).run()
    spell = _ARITHMETIC.get(name.removeprefix("__i").strip("_"))
    result = None if spell is None else spell(call)
    if result is None:
        return call.run()
    inplace = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    out = call.input if inplace else call.kwargs.get("out")
    return result if out is None else out.copy_(result)


def _index(call: Call) -> Any:
    dim, index = call.get(1, "dim"), call.get(2, "index")
    if not isinstance(dim, int) or not _is_integer(index) or call.input.dim() == 0:
        return call.run()
    return call.put(2, "index", from_the_front(index, call.input.shape[dim])).run()


def _divide(call: Call) -> Tensor | None:
    x, y, rounding = call.input, call.get(1, "other"), call.kwargs.get("rounding_mode")
    if rounding is None or not all(_is_integer(each) or _is_count(each) for each in (x, y)):
        return None
    floor = torch.floor_divide(x, y)
    if rounding == "floor":
        return floor
    return floor + ((floor < 0) & (floor * y != x))


def _sum(call: Call) -> Tensor | None:
    x, dims = call.input, call.get(1, "dim")
    if not _is_integer(x) or x.dim() == 0 or call.kwargs.get("dtype") not in (None, torch.int64):
        return None
    dims = [dims] if isinstance(dims, int) else list(dims or range(x.dim()))
    for dim in dims:
        x = x.movedim(dim, 0)
        zeros = x.new_zeros(1, *x.shape[1:])  # The axis may be empty.
        x = torch.cat([zeros, x]).cumsum(0)[-1].unsqueeze(0).movedim(0, dim)
    return x if call.get(2, "keepdim") else x.squeeze(dims)


def _power(call: Call) -> Tensor | None:
    x, exponent = call.input, call.get(1, "exponent")
    if not _is_integer(x) or type(exponent) is not int or exponent < 2:
        return None
    result = x
    for bit in bin(exponent)[3:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in ID_DTYPES


def _is_count(value: object) -> bool:
    return isinstance(value, int | torch.SymInt)


_INDEXING = {
    name + suffix
    for name in (
        *("index_select", "gather", "index_add", "index_copy", "index_reduce"),
        *("scatter", "scatter_add", "scatter_reduce"),
    )
    for suffix in ("", "_")
}
_ARITHMETIC: dict[str, Callable[[Call], Tensor | None]] = {
    "div": _divide,
    "divide": _divide,
    "sum": _sum,
    "pow": _power,
}
