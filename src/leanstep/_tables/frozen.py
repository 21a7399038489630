"""A copy of some rows of a table on disk, as they are now, that costs no memory."""

import torch
from torch import Tensor

from leanstep._storage.budget import Budget
from leanstep._storage.cache import RowCache
from leanstep._storage.id_map import Int64s
from leanstep._storage.source import Source
from leanstep._tables.cached import CachedTable
from leanstep._tables.offloaded import as_tensor, copied, offloaded_table
from leanstep._tables.weight import Weight

_CACHE = 2**20  # bytes, in case the copy is written to


class _Chosen(Source):
    def __init__(self, whole: Weight, rows: Tensor) -> None:
        self.whole, self.rows, self.shape = whole, rows, (len(rows), *whole.shape[1:])

    def read(self, rows: Int64s) -> Tensor:
        return self.whole._table.copy_rows(self.whole._column.field, self.rows[rows])  # type: ignore[attr-defined]


def freeze(state: Weight, rows: Tensor) -> Weight:
    """Return `state[rows]`, as a table of its own that reads them from a column which stays put."""
    whole = copied(state, state.dtype)
    directory, field = whole._table.cache.directory, whole._column.field  # type: ignore[attr-defined]
    cache = RowCache(directory, Budget(_CACHE), len(rows), _CACHE)
    table = CachedTable(cache, field, _Chosen(whole, rows), None)
    table.is_state = True
    return as_tensor(table, table.weights)


def thaw(value: Tensor, param: Tensor, rows: Tensor) -> Weight | None:
    """Return the column behind what `freeze` has made of just these rows of a parameter's state."""
    table = offloaded_table(value)
    if table is None or not isinstance(source := table.cache.source, _Chosen):
        return None
    table.check_lent_memory()
    is_intact = table.cache.event_count == 1 and not len(table.cache.touched_rows())
    is_its_own = offloaded_table(source.whole) is offloaded_table(param)
    is_same = value.is_whole() and torch.equal(source.rows, rows)  # type: ignore[attr-defined]
    return source.whole if is_intact and is_its_own and is_same else None
