"""The operators that read or write only some rows of their first argument, and which those are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep._rows import ID_DTYPES
from leanstep._torch import is_ordinary, named_arguments

aten = torch.ops.aten

#: Given an operator's arguments by name, returns the name of the one that lists its rows.
_Finder = Callable[[dict[str, Any]], Any]


def _along_rows(given: dict[str, Any]) -> Any:
    return given["index"] if given["dim"] in (0, -given["self"].dim()) else None


def _first_index(given: dict[str, Any]) -> Any:
    index: Any = given["indices"][0] if given["indices"] else None
    is_mask = type(index) is Tensor and index.dtype is torch.bool and index.dim() > 0
    return index.nonzero()[:, 0] if is_mask else index


def _looked_up(given: dict[str, Any]) -> Any:
    return given["indices"]


#: For each operator: the argument that is the table, where its rows are, and whether a negative
#: id counts from the end.
_OPERATORS: dict[Any, tuple[str, _Finder, bool]] = {
    aten.embedding.default: ("weight", _looked_up, False),
    aten._embedding_bag.default: ("weight", _looked_up, False),
    aten._embedding_bag_forward_only.default: ("weight", _looked_up, False),
    aten._embedding_bag_per_sample_weights_backward.default: ("weight", _looked_up, False),
    aten.embedding_renorm_.default: ("self", _looked_up, True),
    aten.index.Tensor: ("self", _first_index, True),
    aten.index_put_.default: ("self", _first_index, True),
    aten._index_put_impl_.default: ("self", _first_index, True),
    aten.index_select.default: ("self", _along_rows, False),
    aten.gather.default: ("self", _along_rows, False),
    aten.index_add_.default: ("self", _along_rows, False),
    aten.index_copy_.default: ("self", _along_rows, False),
    aten.index_fill_.int_Scalar: ("self", _along_rows, True),
    aten.index_fill_.int_Tensor: ("self", _along_rows, True),
    aten.scatter_.src: ("self", _along_rows, False),
    aten.scatter_.value: ("self", _along_rows, False),
    aten.scatter_add_.default: ("self", _along_rows, False),
}

OPERATORS = frozenset(_OPERATORS)


def rows_named(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """Return the table that an operator is given and the rows that it reaches, if it names them.

    The rows are counted from the start. They may repeat, and they may be out of range.
    """
    if func not in _OPERATORS:
        return None
    name, find, wraps = _OPERATORS[func]
    given = named_arguments(func, args, kwargs)
    table, ids = given[name], find(given)
    if not is_ids(ids):
        return None
    others = (v for key, value in given.items() if key != name for v in _listed(value))
    if not table.dim() or any(other is table for other in others):
        return None
    return table, wrapped(ids, len(table)) if wraps else ids


def is_ids(value: Any) -> bool:
    """Tell whether a value is integers in ordinary memory, as our kernels take ids."""
    if type(value) is not Tensor and not (isinstance(value, Tensor) and is_ordinary(value)):
        return False
    return value.dtype in ID_DTYPES and value.layout is torch.strided and not value.is_nested


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def wrapped(ids: Tensor, rows: int) -> Tensor:
    """Count negative ids from the end. One that is out of range stays as it is."""
    return ids.where((ids >= 0) | (ids < -rows), ids + rows)
