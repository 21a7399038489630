"""The torch functions that need only some rows of a table.

Each handler takes the table's ledger and the function's arguments. It either returns the result,
computed without writing to the table, or brings the rows up to date in memory and returns
`PROCEED`, for torch's own operator to run. `SWEEP` says that the whole table is needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from leanstep._deferred.ledger import Ledger
from leanstep._rows import ID_DTYPES, Lookup, check_ids, gather

PROCEED, SWEEP = object(), object()


class Handler(NamedTuple):
    handle: Callable[..., Any]
    table_at: int  # which positional argument is the table


def _are_ids(ids: Any) -> bool:
    return (
        type(ids) in (Tensor, Parameter)
        and ids.dtype in ID_DTYPES
        and ids.layout is torch.strided
        and not ids.is_nested
    )


def _needs_grad(table: Tensor) -> bool:
    return table.requires_grad and torch.is_grad_enabled()


def _can_read(ledger: Ledger, table: Tensor, ids: Tensor) -> bool:
    """Only weights can be computed on the side. State has to be settled."""
    return table.data_ptr() == ledger.table.weights.data_ptr() and ids.device == ledger.table.device


def _settle(ledger: Ledger, table: Tensor, rows: Tensor | range) -> object:
    ledger.settle(rows)
    if _needs_grad(table):
        ledger.audit.expect(rows.numel() if isinstance(rows, Tensor) else len(rows))
    return PROCEED


def _rows(ledger: Ledger, table: Tensor, ids: Tensor, padding: int | None = None) -> Tensor:
    return Lookup.apply(table, ids, ledger, padding) if _needs_grad(table) else ledger.read(ids)


def _is_plain_lookup(
    ledger: Ledger, table: Tensor, ids: Tensor, sparse: bool, padding: int | None
) -> bool:
    return (
        table.dim() == 2
        and _can_read(ledger, table, ids)
        and (sparse or not _needs_grad(table))
        and (padding is None or -len(table) <= padding < len(table))
    )


def _embedding(
    ledger: Ledger,
    ids: Tensor,
    table: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not _are_ids(ids):
        return _settle(ledger, table, ids.values()) if ids.is_nested else SWEEP
    plain = _is_plain_lookup(ledger, table, ids, sparse, padding_idx)
    if not plain or max_norm is not None or scale_grad_by_freq:
        return _settle(ledger, table, ids)
    return _rows(ledger, table, ids, None if padding_idx is None else padding_idx % len(table))


def _embedding_bag(ledger: Ledger, ids: Tensor, table: Tensor, **options: Any) -> Any:
    if not _are_ids(ids):
        return _settle(ledger, table, ids.values()) if ids.is_nested else SWEEP
    padding = options["padding_idx"]
    plain = _is_plain_lookup(ledger, table, ids, options["sparse"], padding)
    if not plain or options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return _settle(ledger, table, ids)
    # Torch pools a small table that holds one row for each id.
    places = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
    flat = ids.reshape(-1)
    if padding is not None:
        padding %= len(table)
        places = places.masked_fill(ids == padding, len(flat))
        options["padding_idx"] = len(flat)
        flat = F.pad(flat, (0, 1), value=padding)
    return F.embedding_bag(places, _rows(ledger, table, flat), **options)


def _gather(ledger: Ledger, table: Tensor, ids: Tensor) -> Any:
    ids = ids.to(table.device)
    if not _are_ids(ids):
        return SWEEP
    return (
        _rows(ledger, table, ids) if _can_read(ledger, table, ids) else _settle(ledger, table, ids)
    )


def _select(ledger: Ledger, table: Tensor, ids: Tensor) -> Any:
    """Serve `table[ids]`. Its gradient is dense, so if one is wanted, torch has to make it."""
    if _needs_grad(table) or not _can_read(ledger, table, ids):
        return _settle(ledger, table, ids)
    return ledger.read(ids)


def _is_first(table: Tensor, dim: Any) -> bool:
    return isinstance(dim, int) and dim in (0, -table.dim())


def _index_select(
    ledger: Ledger, table: Tensor, dim: Any = None, index: Any = None, **out: Any
) -> Any:
    if not _is_first(table, dim) or not _are_ids(index) or index.dim() > 1 or out:
        return SWEEP
    return _select(ledger, table, index.reshape(-1))


def _along_dim(
    ledger: Ledger, table: Tensor, dim: Any = None, index: Any = None, *rest: Any, **options: Any
) -> Any:
    """Serve the functions that read or write the rows that `index` names, and no others."""
    if not _is_first(table, dim) or not _are_ids(index):
        return SWEEP
    return _settle(ledger, table, index)


def _rows_named(table: Tensor, index: Any) -> Tensor | range | None:
    """Find the rows that an index can reach, or None if it may be all of them."""
    rows = len(table)
    if isinstance(index, tuple):
        index = index[0] if index else None
    if isinstance(index, slice):
        chosen = range(*index.indices(rows))
        if len(chosen) == rows or chosen.step < 0:
            return None
        return chosen if chosen.step == 1 else torch.arange(*index.indices(rows))
    if isinstance(index, list) and not all(isinstance(i, int | np.integer) for i in index):
        return None  # Torch takes some nested lists for tuples.
    if isinstance(index, list | range | np.ndarray | int | np.integer):
        array = np.array(index)
        as_ids = array.dtype.kind in "iu" and array.dtype != np.uint8  # Those are a mask.
        index = torch.from_numpy(array.astype(np.int64) if as_ids or not array.size else array)
    if type(index) is Tensor and index.dtype == torch.bool and index.dim() > 0:
        return index.nonzero()[:, 0]
    if not _are_ids(index):
        return None
    wrapped = index.where((index >= 0) | (index < -rows), index + rows)
    check_ids("indexing", wrapped, rows)
    return wrapped


def _getitem(ledger: Ledger, table: Tensor, index: Any) -> Any:
    rows = _rows_named(table, index)
    if rows is None:
        return SWEEP
    # Other indices give a view, or pick within rows. A 0-d tensor counts as an int.
    if isinstance(rows, Tensor) and _are_ids(index) and index.dim() > 0:
        return _select(ledger, table, rows.to(table.device))
    return _settle(ledger, table, rows)


def _setitem(ledger: Ledger, table: Tensor, index: Any, *rest: Any, **options: Any) -> Any:
    rows = _rows_named(table, index)
    return SWEEP if rows is None else _settle(ledger, table, rows)


def _select_one(ledger: Ledger, table: Tensor, dim: Any = None, index: Any = None) -> Any:
    return _setitem(ledger, table, index) if _is_first(table, dim) else SWEEP


def _narrow(
    ledger: Ledger, table: Tensor, dim: Any = None, start: Any = None, length: Any = None
) -> Any:
    if not _is_first(table, dim) or not isinstance(start, int) or not isinstance(length, int):
        return SWEEP
    start += len(table) if start < 0 else 0
    return _setitem(ledger, table, slice(start, start + length))


def _take_along_dim(ledger: Ledger, table: Tensor, indices: Any, dim: Any = None) -> Any:
    return _setitem(ledger, table, indices) if _is_first(table, dim) else SWEEP


def _cast(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make the handler for a cast, which needs no rows if it turns out to change nothing."""

    def handle(ledger: Ledger, table: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "memory_format" in kwargs or not table.is_contiguous():
            return SWEEP
        probe = table.new_empty(0)
        result = func(probe, *args, **kwargs)
        return table if result is probe else result if isinstance(result, str) else SWEEP

    return handle


def _raw_embedding(ledger: Ledger, table: Tensor, indices: Any, *rest: Any, **options: Any) -> Any:
    return _along_dim(ledger, table, 0, indices)


# What compiled graphs call. Torch 2.11 runs them with the guard on.
_COMPILED_LOOKUPS = [
    getattr(torch.ops.aten, name).default
    for name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
]

HANDLERS: dict[Any, Handler] = {
    F.embedding: Handler(_embedding, 1),
    F.embedding_bag: Handler(_embedding_bag, 1),
    **{
        func: Handler(_cast(func), 0)
        for func in (
            Tensor.to,
            Tensor.type,
            Tensor.cpu,
            Tensor.float,
            Tensor.double,
            Tensor.contiguous,
        )
    },
    **{
        func: Handler(handle, 0)
        for handle, funcs in (
            (_gather, [gather]),
            (_raw_embedding, [torch.embedding, torch.embedding_bag, *_COMPILED_LOOKUPS]),
            (_index_select, [torch.index_select, Tensor.index_select]),
            (_getitem, [Tensor.__getitem__]),
            (_setitem, [Tensor.__setitem__, Tensor.index_put_]),
            (_take_along_dim, [torch.take_along_dim, Tensor.take_along_dim]),
            (_select_one, [torch.select, Tensor.select]),
            (_narrow, [torch.narrow, Tensor.narrow]),
            (_along_dim, [torch.gather, Tensor.gather]),
            (_along_dim, [Tensor.index_add_, Tensor.index_copy_, Tensor.index_fill_]),
        )
        for func in funcs
    },
}
