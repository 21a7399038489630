"""Remembers whose rows a plain tensor has, if it was computed from a dynamic table's `weight`.

Only operators that are given the weight are seen. So what is computed from such a copy in its
turn has to be judged by the copies that are still around.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from leanstep._tables.weight import Weight, index_of
from leanstep._torch import is_ordinary

if TYPE_CHECKING:
    from leanstep.nn._hashed_index import HashedIndex


class _Origin(NamedTuple):
    """The layouts of the rows that went into a tensor, and whether nothing else did."""

    layouts: frozenset[tuple[int, int]]
    is_complete: bool


_UNKNOWN = _Origin(frozenset(), False)
_origins: "weakref.WeakKeyDictionary[Any, _Origin]" = weakref.WeakKeyDictionary()


def by_rows(index: "HashedIndex", values: Sequence[Any], rows: int) -> list[Tensor]:
    """Pick the plain tensors that have an entry for each row. The gradient follows the ids."""
    flat = [v for value in values for v in (value if isinstance(value, list | tuple) else [value])]
    # A deep copy of `weight` alone is a `Weight` that has no ids.
    flat = [v._real() if _is_copy_in_memory(v) else v for v in flat]
    plain = [v for v in flat if isinstance(v, Tensor)]
    dense = [v for v in plain if is_ordinary(v) and v.layout is torch.strided and not v.is_nested]
    grad = getattr(index.weight(), "grad", None)
    return [v for v in dense if v.shape[:1] == (rows,) and v is not grad]


def _is_copy_in_memory(value: Any) -> bool:
    return (
        isinstance(value, Weight) and index_of(value) is None and not value._table.storage.on_disk
    )


def _origin_of(tensor: Tensor) -> _Origin:
    return _origins.get(tensor.untyped_storage(), _UNKNOWN)


def is_copy(tensor: Tensor) -> bool:
    return bool(_origin_of(tensor).layouts)


def is_traced(tensor: Tensor) -> bool:
    """Tell whether all that went into a tensor is known."""
    return _origin_of(tensor).is_complete


def note(index: "HashedIndex", rows: int, args: Sequence[Any], result: Any) -> None:
    """Note what an operator has made of a weight with so many rows."""
    if not (made := by_rows(index, [result], rows)):
        return
    layout = index.last_copied = index.vocabulary.admitted.layout
    given = [_origin_of(tensor) for tensor in by_rows(index, args, rows)]
    for tensor in made:
        # An operator that is given two tables is noted once for each.
        known = [*given, _origins.get(tensor.untyped_storage(), _Origin(frozenset(), True))]
        layouts = frozenset({layout}).union(*(origin.layouts for origin in known))
        _origins[tensor.untyped_storage()] = _Origin(layouts, all(o.is_complete for o in known))


def may_be_misplaced(index: "HashedIndex", tensor: Tensor) -> bool:
    """Tell whether a tensor may have other ids in its rows than the table has now."""
    now, origin = index.vocabulary.admitted.layout, _origin_of(tensor)
    if origin.layouts - {now}:
        return True
    if origin.is_complete:
        return False
    around = {layout for other in list(_origins.values()) for layout in other.layouts}
    is_outdated = any(name == now[0] for name, _ in around - {now})
    return is_outdated or index.last_copied not in (None, now)
