"""Moving a parameter to disk, and the state that is made for it there."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Parameter

from leanstep._backends import memory
from leanstep._backends.base import FLOATS
from leanstep._interrupts import Uninterrupted
from leanstep._storage.budget import Budget
from leanstep._storage.cache import RowCache
from leanstep._storage.directory import Directory
from leanstep._storage.events import Field
from leanstep._storage.source import Copy, Source
from leanstep._tables import weight
from leanstep._tables.cached import CachedTable
from leanstep._tables.lock import LOCK
from leanstep._tables.storage import Column
from leanstep._tables.weight import Weight

_UNBOUNDED = 2**50  # bytes, for a table that grows


def offloaded_table(tensor: Tensor) -> CachedTable | None:
    """Return the table on disk of which a tensor shows the weights or some state, if it does."""
    table = tensor._table if isinstance(tensor, Weight) else None
    return table if isinstance(table, CachedTable) else None


def prefetch_rows(weight: Tensor, ids: Tensor) -> None:
    """Start to read rows, if they are on disk. What stands in for a shard has its own way."""
    if (own_way := getattr(weight, "_prefetch", None)) is not None:
        own_way(ids)
    elif (table := offloaded_table(weight)) is not None:
        table.prefetch(ids.to("cpu", torch.int64))


def why_not_offloaded(param: Tensor, source: Source | None) -> str | None:
    """Say why `offload_parameter` can't take a parameter, if it can't."""
    if offloaded_table(param) is not None:
        return "it is offloaded already"
    if param.dim() < 1 or not param.numel() or param.dtype not in FLOATS:
        return f"it has shape {tuple(param.shape)} and {param.dtype}, and so no rows of floats"
    if source is None and param.is_meta:
        return "it is on the meta device, so it needs a `source` to take its rows from"
    if source is not None and tuple(source.shape) != tuple(param.shape):
        return f"it has shape {tuple(param.shape)}, and its source {tuple(source.shape)}"
    fallback = weight.why_not_a_weight(param)
    return None if fallback is None else fallback.cause


def offload_parameter(
    param: Tensor, directory: Path, budget: Budget, source: Source | None = None
) -> CachedTable:
    """Make a parameter, in place, a weight on the host whose rows lie on disk.

    An optimizer's state for it follows at the next step.

    Args:
        param: One that `why_not_offloaded` accepts.
        directory: For this table alone. It is locked for as long as the table lives.
        budget: That from which the cache's memory comes.
        source: Its rows. Without one, those that it has are copied to a file.
    """
    with Uninterrupted(LOCK), torch.no_grad():
        folder, old = Directory(directory), weight.table_of(param)
        source = source or Copy(weight.current_memory(param), folder.new_file("weights"))
        field, index = Field(param.dtype, tuple(param.shape[1:])), weight.index_of(param)
        most = RowCache.most_bytes(len(param), field) if index is None else _UNBOUNDED
        table = CachedTable(RowCache(folder, budget, len(param), most), field, source, index)
        if old is not None:
            old.flush()
            table.on_write, old.version = old.on_write, old.version + 1
        if not param.is_cpu:
            param.grad = None
        weight.become(param, table, table.weights)
        return table


@torch.inference_mode(False)
def as_tensor(table: CachedTable, column: Column) -> Weight:
    return weight.weight_class(Parameter).of(table, column, column.geometry)


def filled(table: CachedTable, row: Tensor) -> Weight:
    """Return a new piece of state that has the same values in every row."""
    return as_tensor(table, table.new_column(Field(row.dtype, tuple(row.shape)), row.clone()))


def zeros_for(param: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeros for a piece of a parameter's state: on disk, if the parameter is."""
    if (table := offloaded_table(param)) is None or tuple(shape[:1]) != param.shape[:1]:
        return memory.zeros(shape, dtype, param.device)
    return filled(table, torch.zeros(shape[1:], dtype=dtype, device="cpu"))


def copied(tensor: Weight, dtype: torch.dtype) -> Weight:
    """Return a new piece of state that starts as all of another column of the same table."""
    table, field = tensor._table, tensor._column.field  # type: ignore[attr-defined]
    assert isinstance(table, CachedTable)
    return as_tensor(table, table.new_column(Field(dtype, field.shape), field))
