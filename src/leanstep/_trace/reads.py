"""The torch functions that read a tensor's values with no operator that a recording could hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _nest
from leanstep._torch import tracing

_ALWAYS = {
    Tensor.__bool__: "as `if tensor:` does",
    Tensor.__array__: "by making it a NumPy array",
    Tensor.__dlpack__: "through DLPack",
    Tensor.__format__: "by formatting it",
    Tensor.__index__: "by using it as an integer",
    Tensor.data_ptr: "by taking its address for a kernel of its own",
    **{getattr(Tensor, name): f"with .{name}()" for name in ("item", "numpy", "tolist", "apply_")},
    **{getattr(Tensor, f"__{name}__"): f"with {name}()" for name in ("float", "int", "complex")},
    **dict.fromkeys(tracing.PACKING, "for the lengths of a packed sequence"),
}
_LITERALS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_SPLITS = (torch.tensor_split, Tensor.tensor_split)

# As a whole index, torch takes a shorter list of tensors for a tuple.
_SHORTEST_LITERAL_INDEX = 32


def how_it_reads(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Say how a call reads values, or return None if it doesn't."""
    given = [*args, *kwargs.values()]
    if func in _LITERALS and any(map(_lists_tensors, given)):
        return "by listing it in torch.tensor; torch.stack doesn't"
    if func in _INDEXING:
        index = args[1]
        is_tuple = isinstance(index, tuple) or (
            isinstance(index, list) and len(index) < _SHORTEST_LITERAL_INDEX
        )
        if any(map(_lists_tensors, index if is_tuple else [index])):
            return "by listing it in an index; torch.stack doesn't"
    if func in _SPLITS and len(list(_nest.tensors_in(given))) > 1:
        return "for the places at which to split"
    return _ALWAYS.get(func)


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(True for _ in _nest.tensors_in(value))
