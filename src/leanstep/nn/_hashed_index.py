"""Gives a dynamic table's rows to ids, and keeps its optimizers' state in step with them."""

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._interrupts import Uninterrupted
from leanstep._tables.index import Index
from leanstep._tables.lock import LOCK
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight
from leanstep.nn import _loops
from leanstep.nn._files import Directory
from leanstep.nn._hashing import starts
from leanstep.nn._id_map import Int64s, to_array
from leanstep.nn._pending import Pending
from leanstep.nn._storage import GrowingStorage
from leanstep.nn._torch import version_of
from leanstep.nn._vocabulary import Limits, Vocabulary

_BLOCK = 2**20  # the most elements that are drawn or copied at once


class HashedIndex(Index):
    """The index of a dynamic table's `weight`. It refers to neither that nor the module.

    Callers hold the tables' lock from finding rows until they have read them, so that no thread
    gives those rows to other ids meanwhile.

    Attributes:
        table: The one that it serves, which is told of the ids that lose their rows. Idle ones lose
            them when `vocabulary` is next asked for.
    """

    def __init__(self, limits: Limits, std: float, seed: int, storage: GrowingStorage) -> None:
        self.__setstate__((Vocabulary(limits), std, seed, storage))

    def __getstate__(self) -> tuple[Vocabulary, float, int, GrowingStorage]:
        return self.vocabulary, self.std, self.seed, self.storage

    def __setstate__(self, state: tuple[Vocabulary, float, int, GrowingStorage]) -> None:
        super().__init__()
        self._vocabulary, self.std, self.seed, self.storage = state
        self.directory, self.pending = self.storage.directory, Pending(self)
        self.table: Callable[[], Table | None] = lambda: None
        self._steps_seen, self._warned = 0, False
        self._prefetched = False  # whether the user has, since the last training lookup
        self._version: int | None = None  # the weight's, at the last training lookup
        self._unclaimed: list[tuple[dict[str, Any], Tensor, dict[str, Tensor]]] = []

    @property
    def vocabulary(self) -> Vocabulary:
        """The table's ids, once the steps that optimizers have counted are accounted for."""
        if self._steps_seen != self.steps:
            with Uninterrupted(LOCK):
                steps, self._steps_seen = self.steps - self._steps_seen, self.steps
                self._unclaimed = []
                self._report(self._vocabulary.step(steps))
        return self._vocabulary

    def _report(self, removed: Int64s) -> None:
        if len(removed) and (table := self.table()) is not None:
            table.note_removal(torch.from_numpy(removed))

    def _notice_other_optimizer(self, caller: str, weight: Weight) -> None:
        """Count a write to the weights as a step, since no optimizer of ours is counting."""
        before, self._version = self._version, version_of(weight)
        if before in (None, self._version) or self.pending.arrived_at is None:
            return
        self.steps += 1
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{caller}: something other than an optimizer of leanstep's is updating the table. "
                "If it keeps state for each row, that state will neither grow with the table nor "
                "be reset for a new id. Use a class from leanstep.optim.",
                stacklevel=2,
            )

    # Memory

    def _table_of(self, weight: Weight) -> Table:
        """Return the table, with all its optimizers' state, for rows to be written or added."""
        for optimizer in self.optimizers:  # The user may have replaced a tensor.
            for _ in optimizer._bindings({weight}):
                pass
        self.table = weakref.ref(weight._table)
        return weight._table

    def reserve(self, weight: Weight, rows: int) -> None:
        """Make `weight` at least so many rows long."""
        if rows <= len(weight):
            return
        rows = max(rows, min(rows + rows // 8 + 64, self._vocabulary.limits.most_rows + 1))
        with Uninterrupted(LOCK), torch.inference_mode(False), torch.no_grad():
            self._table_of(weight).grow(rows)
            weight.follow_column()
            self.pending.grown(weight)

    def cast(self, weight: Weight, dtype: torch.dtype) -> None:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            weight.data = self.storage.zeros("weight", weight.shape, dtype).copy_(weight)
            if weight.grad is not None:
                weight.grad = weight.grad.to(dtype)
            self._table_of(weight)

    def prefetch(self, weight: Weight, ids: Int64s) -> None:
        if self.directory is not None:
            with LOCK:
                self._read_ahead(self.directory, weight, self.vocabulary.admitted.find(ids))
                self._prefetched = True

    def _read_ahead(self, directory: Directory, weight: Weight, rows: Int64s) -> None:
        table = weight._table
        columns = {table.weights, *(c for state in table.states for c in state.columns.values())}
        directory.prefetch([column.tensor for column in columns], rows)

    # Lookups. The caller holds the lock.

    def find(self, caller: str, weight: Weight, ids: Int64s) -> Int64s:
        """Return the row of each id, or 0."""
        self._check_owner(caller)
        return self._clear_row_zero(weight, self.vocabulary.admitted.find(ids))

    def train(
        self,
        caller: str,
        weight: Weight,
        ids: Int64s,
        occurrences: Int64s | None = None,
        busy: Int64s | None = None,
    ) -> Int64s:
        """Like `find`, after counting and admitting. `busy` is as from `busy_rows`."""
        self._check_owner(caller)
        if not self.optimizers:
            self._notice_other_optimizer(caller, weight)
        vocabulary, self._unclaimed = self.vocabulary, []
        rows = vocabulary.admitted.find(ids)
        # Page faults read one page at a time, and a disk is several times as fast with many.
        waiting = self.directory if self.directory and self.directory.is_missing_pages() else None
        if waiting is not None and not self._prefetched:
            self._read_ahead(waiting, weight, rows)
        self._prefetched = False
        if np.count_nonzero(rows) == len(rows):
            vocabulary.use(rows)
            return rows
        with Uninterrupted():
            admission = vocabulary.admit(
                caller,
                ids,
                rows,
                occurrences,
                lambda: self.busy_rows(weight) if busy is None else busy,
                functools.partial(self.reserve, weight),
            )
            if waiting is not None:
                self._read_ahead(waiting, weight, admission.rows)
            length, width = block_length(weight), weight.shape[1]
            for first in range(0, len(admission.ids), length):
                part = slice(first, first + length)
                values = starts(admission.ids[part], width, self.std, self.seed, weight.dtype)
                self._reset(weight, admission.rows[part], values)
            self._report(admission.evicted)
        return self._clear_row_zero(weight, rows)

    def _check_owner(self, caller: str) -> None:
        if self.directory is not None and self.directory.owner != os.getpid():
            raise RuntimeError(
                f"{caller}: the files in {self.directory.path} belong to another process, from "
                "which this one was forked. Give this one a table of its own, from a checkpoint."
            )

    def _clear_row_zero(self, weight: Weight, rows: Int64s) -> Int64s:
        """Undo an initializer that has been through all of a model's parameters. Return `rows`."""
        if np.count_nonzero(rows) < len(rows) and weight._table.weights.tensor[0].any():
            self._reset(weight, np.zeros(1, np.int64), weight.new_zeros(1, weight.shape[1]))
        return rows

    def busy_rows(self, weight: Weight) -> Int64s:
        """Return the rows that have a gradient pending. They may repeat."""
        rows = self.pending.rows(weight)
        return rows[rows < self._vocabulary.admitted.top]  # A load may have emptied the table.

    def _reset(self, weight: Weight, rows: Int64s, values: Tensor) -> None:
        """Give rows new weights, one for each or one for all, and fresh state in each optimizer."""
        table = self._table_of(weight)
        table.columns.check_memory()
        _scatter(table.weights.tensor, rows, values)
        for state in table.states:
            for column, row in zip(state.columns.values(), state.fresh, strict=True):
                _scatter(column.tensor, rows, row)
        table.note_overwritten(torch.from_numpy(rows))
        self.pending.forget(weight, rows)

    def remove(self, ids: Int64s) -> None:
        with Uninterrupted(LOCK):
            self.vocabulary.remove(ids)
            self._report(ids.copy())

    # Loading

    def clear(self, weight: Weight, keep: Int64s) -> None:
        """Forget the clock, all counts, and every id but those in `keep`."""
        with Uninterrupted(LOCK):
            weight._table.changes = None
            self.vocabulary.clear(keep, self.busy_rows(weight))
            self._version = None

    def restore(self, weight: Weight, ids: Int64s, times: Int64s) -> Int64s:
        """Return the rows of distinct ids. Those that had none get zeros, with fresh state."""
        with Uninterrupted(LOCK):
            reserve = functools.partial(self.reserve, weight)
            rows, new_rows = self.vocabulary.restore(ids, times, self.busy_rows(weight), reserve)
            if len(new_rows):
                self._reset(weight, new_rows, weight.new_zeros(1, weight.shape[1]))
            return rows

    def finish_loading(self) -> None:
        """Evict what there is no room for, and place state that was loaded before its ids."""
        with Uninterrupted(LOCK):
            self._report(self.vocabulary.trim())
            waiting, self._unclaimed = self._unclaimed, []
            for entry, ids, saved in waiting:
                self._place(entry, ids, saved)

    def entries(self) -> tuple[Tensor, Tensor]:
        with LOCK:
            admitted = self.vocabulary.admitted
            rows = admitted.live_rows()
            return torch.from_numpy(admitted.ids[rows]), torch.from_numpy(rows)

    def place_state(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> None:
        with LOCK:
            left = self._place(entry, ids, saved)
            if left.any():  # The table's own state dict may be loaded next.
                self._unclaimed.append((entry, ids[left], {k: v[left] for k, v in saved.items()}))

    def _place(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> Tensor:
        """Copy the state of the ids that have a row, and tell which don't."""
        rows = torch.from_numpy(self.vocabulary.admitted.find(to_array(ids)))
        for name, values in saved.items():
            for part in rows.nonzero()[:, 0].split(block_length(values)):
                entry[name][rows[part]] = values[part].to(entry[name].dtype)
        return rows == 0


def _scatter(target: Tensor, rows: Int64s, source: Tensor) -> None:
    """Do `target[rows] = source`, for contiguous tensors of one dtype, several times as fast."""
    size = source.nbytes // len(source)
    batch = rows.ctypes.data, len(rows), target.data_ptr(), size, source.data_ptr()
    task = _loops.Scatter(0, *batch, stride=size if len(source) > 1 else 0)
    threads.run(_loops.scatter, task, threads.count_for(len(rows) * size // 4))


def block_length(table: Tensor) -> int:
    """Return how many rows to handle at once."""
    return max(1, _BLOCK // table.shape[1:].numel())
