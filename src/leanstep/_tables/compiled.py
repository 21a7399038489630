"""A table under `torch.compile`.

The table's memory never enters the graph, where it could be read while rows are behind. A key
does, and two operators of ours take that key and return current values. Anything that would write
to the table breaks the graph, and runs eagerly.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep import _torch
from leanstep._backends.base import plain
from leanstep._bags import places_in_copy
from leanstep._nest import map_tensors
from leanstep._rows import ID_DTYPES
from leanstep._tables.lock import LOCK
from leanstep._tables.rows_named import wrapped
from leanstep._tables.storage import Column
from leanstep._tables.table import Table
from leanstep._tables.wrapper import VIEWS, Geometry, Wrapper

aten = torch.ops.aten

#: For each column that has one: its key, and its table.
_KEYS: weakref.WeakKeyDictionary[Column, tuple[Tensor, weakref.ref[Table]]]
_KEYS = weakref.WeakKeyDictionary()
_COLUMNS: weakref.WeakValueDictionary[int, Column] = weakref.WeakValueDictionary()


class Context(NamedTuple):
    """What a graph knows of a weight besides its shape and strides. `capacity` is in bytes."""

    kind: Any  # its class
    offset: int
    dtype: torch.dtype
    device: torch.device
    capacity: int
    is_whole: bool


def context_of(tensor: Tensor, capacity: int, is_whole: bool) -> Context:
    return Context(type(tensor), *Geometry.of(tensor)[2:], tensor.device, capacity, is_whole)


def key_of(table: Table, column: Column) -> Tensor:
    if column not in _KEYS:
        with _torch.untraced(), torch.inference_mode(False):
            _KEYS[column] = torch.tensor([id(column)], device="cpu"), weakref.ref(table)
        _COLUMNS[id(column)] = column
    return _KEYS[column][0]


def _find(key: Tensor) -> tuple[Any, Column]:
    column = _COLUMNS[int(key)]
    return _KEYS[column][1](), column


def unflatten(
    inner: dict[str, Tensor], context: Context, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Return the tensor that a key stands for: in a graph, or for real as one of its results."""
    key, geometry = inner["_key"], Geometry(shape, strides, context.offset, context.dtype)  # type: ignore[arg-type]
    if type(key) is Tensor and not key.is_meta and not _torch.is_compiling():
        return context.kind.of(*_find(key), geometry)
    return _stand_in(key, geometry, context)


def _rows(key: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    table, column = _find(key)
    if column is table.weights and table.has_rows:
        return table.read(plain(ids.long()))
    with LOCK:
        if table.storage.on_disk:
            return table.copy_rows(column.field, ids.flatten()).unflatten(0, ids.shape)  # type: ignore[attr-defined]
        table.catch_up(ids)
        return column.tensor[ids]


def _values(key: Tensor, like: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    (table, column), geometry = _find(key), Geometry(torch.Size(shape), strides, offset, like.dtype)
    with LOCK:
        rows, cause = column.rows_reached(geometry), "a compiled function"
        if table.storage.on_disk:
            return table.borrow(column, rows, cause).view(geometry).clone()
        table.make_current(rows, cause)
        return geometry.over(column.tensor.untyped_storage()).clone()


def _fake_rows(key: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    return like.new_empty((*ids.shape, *like.shape[1:]))


def _fake_values(key: Tensor, like: Tensor, shape: Any, strides: Any, offset: int) -> Tensor:
    return like.new_empty_strided(shape, strides).clone()


_library = torch.library.Library("leanstep", "FRAGMENT")
for _schema, _real, _fake in (
    ("rows(Tensor key, Tensor ids, Tensor like)", _rows, _fake_rows),
    (
        "values(Tensor key, Tensor like, SymInt[] shape, SymInt[] strides, SymInt offset)",
        _values,
        _fake_values,
    ),
):
    _name = _library.define(f"{_schema} -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"leanstep::{_name}", _fake, lib=_library)


class Symbol(NamedTuple):
    """What a weight has in place of a table while a graph is being made."""

    key: Tensor
    geometry: Geometry
    context: Context

    def like(self, *shape: int) -> Tensor:
        return self.key.new_empty(shape, dtype=self.context.dtype, device=self.context.device)

    def rows(self, ids: Tensor) -> Tensor:
        return torch.ops.leanstep.rows(self.key, ids, self.like(0, *self.geometry.shape[1:]))

    def copy(self) -> Tensor:
        return torch.ops.leanstep.values(self.key, self.like(0), *self.geometry[:3])

    def view(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        context = self.context
        flat = self.like(context.capacity // context.dtype.itemsize)
        views = func(flat.as_strided(*self.geometry[:3]), *args, **kwargs)
        is_whole = context.is_whole and func.overloadpacket in (aten.detach, aten.alias)

        def wrap(view: Tensor) -> Tensor:
            own = context_of(view, context.capacity, is_whole)._replace(kind=context.kind)
            return _stand_in(self.key, Geometry.of(view), own)

        return map_tensors(Tensor, wrap, views)


def _stand_in(key: Tensor, geometry: Geometry, context: Context) -> Tensor:
    shape, strides, offset, dtype = geometry
    tensor = _torch.make_wrapper(
        context.kind, shape, strides, offset, dtype=dtype, device=context.device
    )
    tensor._symbol = Symbol(key, geometry, context)
    return tensor


def symbol_of(value: Any) -> Symbol | None:
    return value.__dict__.get("_symbol") if isinstance(value, Wrapper) else None


def _flat(values: Iterable[Any]) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, list) else [value])]


def has_symbol(args: Sequence[Any], kwargs: dict[str, Any] | None) -> bool:
    return any(map(symbol_of, _flat([*args, *(kwargs or {}).values()])))


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Put an operator on weights in a graph."""
    if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    given = _torch.named_arguments(func, args, kwargs)
    table = symbol_of(given.get("weight", given.get("self")))
    if table is not None and func.overloadpacket in VIEWS:
        return table.view(func, args[1:], kwargs)
    written = _flat(given.get(name) for _, name in _torch.written_arguments(func))
    if func.is_view or any(map(symbol_of, written)):
        raise _torch.unsupported_in_graph(func)
    is_lookup = func in _LOOKUPS and table is not None and table.context.is_whole
    if is_lookup and (result := _LOOKUPS[func](func, table, given)) is not None:
        return result
    args, kwargs = map_tensors(Wrapper, lambda x: x._symbol.copy(), (args, kwargs))
    return func(*args, **kwargs)


def _embedding(func: Any, table: Symbol, given: dict[str, Any]) -> Tensor:
    return table.rows(given["indices"])


def _index_select(func: Any, table: Symbol, given: dict[str, Any]) -> Tensor | None:
    along_rows = given["dim"] == 0 and table.geometry.shape
    return table.rows(given["index"].reshape(-1)) if along_rows else None


def _index(func: Any, table: Symbol, given: dict[str, Any]) -> Tensor | None:
    ids, *others = given["indices"]
    is_ids = ids is not None and not others and ids.dtype in ID_DTYPES
    return table.rows(wrapped(ids, table.geometry.shape[0])) if is_ids else None


def _bags(func: Any, table: Symbol, given: dict[str, Any]) -> Any:
    """Have torch pool a small table, with a row for each id and then one for the padding."""
    ids, padding = given["indices"], given.get("padding_idx", -1)
    places = places_in_copy(ids, None if padding < 0 else padding)
    if padding >= 0:
        given["padding_idx"] = ids.shape[0]
    ids = F.pad(ids, (0, 1))
    result = func(**given | {"weight": table.rows(ids), "indices": places})
    if isinstance(result, Tensor) or given.get("mode") != 2:
        return result
    *rest, largest = result  # The backward pass of a maximum needs each winner's id.
    return *rest, ids[largest]


_LOOKUPS: dict[Any, Callable[[Any, Any, dict[str, Any]], Any]] = {
    aten.embedding.default: _embedding,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten._embedding_bag.default: _bags,
    aten._embedding_bag_forward_only.default: _bags,
    aten._embedding_bag_per_sample_weights_backward.default: _bags,
}
