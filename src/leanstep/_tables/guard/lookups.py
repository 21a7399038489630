"""The torch functions that need only some rows of a table.

Each handler takes the table and the function's arguments. It either returns the result,
computed without writing to the table, or brings the rows up to date in memory and returns
`PROCEED`, for torch's own operator to run. `SWEEP` says that the whole table is needed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from leanstep._backends.base import Bags, OffsetsError
from leanstep._backends.portable import find_bags
from leanstep._rows import ID_DTYPES, check_ids, gather
from leanstep._tables.lookup import look_up, needs_grad, pool

if TYPE_CHECKING:
    from leanstep._tables.table import Table

PROCEED, SWEEP = object(), object()


class Handler(NamedTuple):
    handle: Callable[..., Any]
    tensor_at: int  # which positional argument is the guarded tensor


def _are_ids(ids: Any) -> bool:
    return (
        type(ids) in (Tensor, Parameter)
        and ids.dtype in ID_DTYPES
        and ids.layout is torch.strided
        and not ids.is_nested
    )


def _can_read(table: Table, tensor: Tensor, ids: Tensor) -> bool:
    """Only weights can be computed on the side. State has to be settled."""
    return tensor.data_ptr() == table.columns.weights.data_ptr() and ids.device == table.device


def _settle(table: Table, tensor: Tensor, rows: Tensor | range) -> object:
    table.expose(rows)
    if needs_grad(tensor):
        table.audit.expect(rows.numel() if isinstance(rows, Tensor) else len(rows))
    return PROCEED


def _is_plain_lookup(
    table: Table, tensor: Tensor, ids: Tensor, sparse: bool, padding: int | None
) -> bool:
    return (
        tensor.dim() == 2
        and _can_read(table, tensor, ids)
        and (sparse or not needs_grad(tensor))
        and (padding is None or -len(tensor) <= padding < len(tensor))
    )


def _embedding(
    table: Table,
    ids: Tensor,
    tensor: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if not _are_ids(ids):
        return _settle(table, tensor, ids.values()) if ids.is_nested else SWEEP
    plain = _is_plain_lookup(table, tensor, ids, sparse, padding_idx)
    if not plain or max_norm is not None or scale_grad_by_freq:
        return _settle(table, tensor, ids)
    return look_up(table, tensor, ids, None if padding_idx is None else padding_idx % len(tensor))


def _embedding_bag(table: Table, ids: Tensor, tensor: Tensor, **options: Any) -> Any:
    if not _are_ids(ids):
        return _settle(table, tensor, ids.values()) if ids.is_nested else SWEEP
    padding = options["padding_idx"]
    plain = _is_plain_lookup(table, tensor, ids, options["sparse"], padding)
    if not plain or options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return _settle(table, tensor, ids)
    if (pooled := pool_in_kernel(table, tensor, ids, options)) is not None:
        return pooled
    # Torch pools a small table that holds one row for each id.
    places = torch.arange(ids.numel(), dtype=ids.dtype, device=ids.device).view(ids.shape)
    flat = ids.reshape(-1)
    if padding is not None:
        padding %= len(tensor)
        places = places.masked_fill(ids == padding, len(flat))
        options["padding_idx"] = len(flat)
        flat = F.pad(flat, (0, 1), value=padding)
    return F.embedding_bag(places, look_up(table, tensor, flat), **options)


def pool_in_kernel(table: Table, tensor: Tensor, ids: Tensor, options: Any) -> Tensor | None:
    """Serve `F.embedding_bag`. Return None for a call that torch has to serve, or to refuse."""
    offsets, weights, mean = (
        options["offsets"],
        options["per_sample_weights"],
        options["mode"] == "mean",
    )
    if not (mean or options["mode"] == "sum") or not table.is_plain or not ids.numel():
        return None
    if weights is not None:
        alike = type(weights) is Tensor and (weights.shape, weights.device) == (
            ids.shape,
            ids.device,
        )
        if mean or not alike or weights.dtype is not table.dtype or needs_grad(weights):
            return None
        weights = weights.reshape(-1)
    padding = options["padding_idx"]
    if ids.dim() == 2 and offsets is None:
        if ids.shape[1] == 1 and weights is None and padding is None:
            return look_up(table, tensor, ids.squeeze(1))
        ids, offsets = (
            ids.reshape(-1),
            torch.arange(0, ids.numel(), ids.shape[1], device=ids.device),
        )
    elif (
        ids.dim() != 1
        or not _are_ids(offsets)
        or offsets.dim() != 1
        or offsets.device != ids.device
    ):
        return None
    elif options["include_last_offset"]:
        if len(offsets) < 2 or offsets[-1] != len(ids):
            return None
        offsets = offsets[:-1]
    if not offsets.numel():
        return None
    if padding is not None:
        if find_bags(offsets, len(ids))[1]:
            return None
        kept = ids != padding % len(tensor)
        ids, offsets = ids[kept], F.pad(kept.cumsum(0), (1, 0))[offsets]
        weights = None if weights is None else weights[kept]
    try:
        return pool(table, tensor, ids, Bags(offsets, weights), mean=mean)
    except OffsetsError:
        return None


def _gather(table: Table, tensor: Tensor, ids: Tensor) -> Any:
    ids = ids.to(tensor.device)
    if not _are_ids(ids):
        return SWEEP
    return (
        look_up(table, tensor, ids)
        if _can_read(table, tensor, ids)
        else _settle(table, tensor, ids)
    )


def _select(table: Table, tensor: Tensor, ids: Tensor) -> Any:
    """Serve `tensor[ids]`. Its gradient is dense, so if one is wanted, torch has to make it."""
    if needs_grad(tensor) or not _can_read(table, tensor, ids):
        return _settle(table, tensor, ids)
    return table.read(ids)


def _is_first(tensor: Tensor, dim: Any) -> bool:
    return isinstance(dim, int) and dim in (0, -tensor.dim())


def _index_select(
    table: Table, tensor: Tensor, dim: Any = None, index: Any = None, **out: Any
) -> Any:
    if not _is_first(tensor, dim) or not _are_ids(index) or index.dim() > 1 or out:
        return SWEEP
    return _select(table, tensor, index.reshape(-1))


def _along_dim(
    table: Table, tensor: Tensor, dim: Any = None, index: Any = None, *rest: Any, **options: Any
) -> Any:
    """Serve the functions that read or write the rows that `index` names, and no others."""
    if not _is_first(tensor, dim) or not _are_ids(index):
        return SWEEP
    return _settle(table, tensor, index)


def _rows_named(tensor: Tensor, index: Any) -> Tensor | range | None:
    """Find the rows that an index can reach, or None if it may be all of them."""
    rows = len(tensor)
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


def _getitem(table: Table, tensor: Tensor, index: Any) -> Any:
    rows = _rows_named(tensor, index)
    if rows is None:
        return SWEEP
    # Other indices give a view, or pick within rows. A 0-d tensor counts as an int.
    if isinstance(rows, Tensor) and _are_ids(index) and index.dim() > 0:
        return _select(table, tensor, rows.to(tensor.device))
    return _settle(table, tensor, rows)


def _setitem(table: Table, tensor: Tensor, index: Any, *rest: Any, **options: Any) -> Any:
    rows = _rows_named(tensor, index)
    return SWEEP if rows is None else _settle(table, tensor, rows)


def _index_fill(
    table: Table, tensor: Tensor, dim: Any = None, index: Any = None, *rest: Any, **options: Any
) -> Any:
    """Unlike its siblings, `index_fill_` counts negative indices from the end."""
    return _setitem(table, tensor, index) if _is_first(tensor, dim) and _are_ids(index) else SWEEP


def _select_one(table: Table, tensor: Tensor, dim: Any = None, index: Any = None) -> Any:
    return _setitem(table, tensor, index) if _is_first(tensor, dim) else SWEEP


def _narrow(
    table: Table, tensor: Tensor, dim: Any = None, start: Any = None, length: Any = None
) -> Any:
    if not _is_first(tensor, dim) or not isinstance(start, int) or not isinstance(length, int):
        return SWEEP
    start += len(tensor) if start < 0 else 0
    return _setitem(table, tensor, slice(start, start + length))


def _take_along_dim(table: Table, tensor: Tensor, indices: Any, dim: Any = None) -> Any:
    return _setitem(table, tensor, indices) if _is_first(tensor, dim) else SWEEP


def _cast(func: Callable[..., Any]) -> Callable[..., Any]:
    """Make the handler for a cast, which needs no rows if it turns out to change nothing."""

    def handle(table: Table, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "memory_format" in kwargs or not tensor.is_contiguous():
            return SWEEP
        probe = tensor.new_empty(0)
        result = func(probe, *args, **kwargs)
        return tensor if result is probe else result if isinstance(result, str) else SWEEP

    return handle


def _raw_embedding(table: Table, tensor: Tensor, indices: Any, *rest: Any, **options: Any) -> Any:
    return _along_dim(table, tensor, 0, indices)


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
            (_along_dim, [Tensor.index_add_, Tensor.index_copy_]),
            (_index_fill, [Tensor.index_fill_]),
        )
        for func in funcs
    },
}
