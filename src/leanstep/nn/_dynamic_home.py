"""Keeps a dynamic table's ids, its memory and its optimizers' state in step with each other."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._interrupts import Uninterrupted
from leanstep._tables import changes
from leanstep._tables.home import Home
from leanstep._torch import unguarded
from leanstep.nn import _loops, _memory
from leanstep.nn._files import Directory
from leanstep.nn._hashing import starts
from leanstep.nn._id_map import Int64s, to_array
from leanstep.nn._pending import Pending
from leanstep.nn._torch import version_of
from leanstep.nn._vocabulary import Limits, Vocabulary

_BLOCK = 2**20  # the most elements that are drawn or copied at once


class DynamicHome(Home):
    """The home of a dynamic table's `weight`. It refers to neither that nor the module.

    Attributes:
        lock: Held from finding rows until they have been read, so that no thread reuses them.
        on_removal: If set, it is told the ids that lose their rows. Idle ones lose them when
            `vocabulary` is next asked for.
    """

    def __init__(self, limits: Limits, std: float, seed: int, directory: Path | None) -> None:
        self._vocabulary, self.std, self.seed = Vocabulary(limits), std, seed
        self._start(directory)

    def _start(self, directory: Path | None) -> None:
        """Set all that a copy doesn't inherit."""
        super().__init__()
        self.directory = None if directory is None else Directory(directory)
        self.on_disk = directory is not None
        self.lock, self.pending = threading.RLock(), Pending(self)
        self.on_removal: Callable[[Tensor], None] | None = None
        self._steps_seen, self._warned = 0, False
        self._prefetched = False  # whether the user has, since the last training lookup
        self._version: int | None = None  # the weight's, at the last training lookup
        self._unclaimed: list[tuple[dict[str, Any], Tensor, dict[str, Tensor]]] = []

    def __getstate__(self) -> tuple[Vocabulary, float, int]:
        return self.vocabulary, self.std, self.seed

    def __setstate__(self, state: tuple[Vocabulary, float, int]) -> None:
        self._vocabulary, self.std, self.seed = state
        self._start(None)

    @property
    def vocabulary(self) -> Vocabulary:
        """The table's ids, once the steps that optimizers have counted are accounted for."""
        if self._steps_seen != self.steps:
            with Uninterrupted(self.lock):
                steps, self._steps_seen = self.steps - self._steps_seen, self.steps
                self._unclaimed = []
                self._report(self._vocabulary.step(steps))
        return self._vocabulary

    def _report(self, removed: Int64s) -> None:
        if self.on_removal is not None and len(removed):
            self.on_removal(torch.from_numpy(removed))

    def _notice_other_optimizer(self, caller: str, weight: Tensor) -> None:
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

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if self.directory is None or name == "stamps":
            return _memory.zeros(shape, dtype)
        return self.directory.zeros(name, shape, dtype)

    def longer(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        if self.directory is None or name == "stamps":
            return _memory.grow(tensor, rows)
        if self.directory.holds(tensor):
            return self.directory.grow(tensor, rows)
        longer = self.zeros(name, (rows, *tensor.shape[1:]), tensor.dtype)
        longer[: len(tensor)] = tensor
        return longer

    def reserve(self, weight: Tensor, rows: int) -> None:
        """Make `weight` at least so many rows long."""
        if rows <= len(weight):
            return
        rows = max(rows, min(rows + rows // 8 + 64, self._vocabulary.limits.most_rows + 1))
        with Uninterrupted(self.lock), unguarded(), torch.inference_mode(False), torch.no_grad():
            self.grow(weight, rows)
            self.pending.grown(weight)

    def cast(self, weight: Tensor, dtype: torch.dtype) -> None:
        with self.lock, torch.inference_mode(False), torch.no_grad():
            weight.data = self.zeros("weight", weight.shape, dtype).copy_(weight)
            if weight.grad is not None:
                weight.grad = weight.grad.to(dtype)
            with unguarded():
                self.current_tables(weight)

    def prefetch(self, weight: Tensor, ids: Int64s) -> None:
        if self.directory is not None:
            with self.lock, unguarded():
                self._read_ahead(self.directory, weight, self.vocabulary.admitted.find(ids))
                self._prefetched = True

    def _read_ahead(self, directory: Directory, weight: Tensor, rows: Int64s) -> None:
        state = [tensor for table in self.tables for tensor in table.columns.tensors[1:]]
        directory.prefetch([weight, *state], rows)

    # Lookups. The caller holds the lock, and has switched the guard off.

    def find(self, caller: str, weight: Tensor, ids: Int64s) -> Int64s:
        """Return the row of each id, or 0."""
        self._check_owner(caller)
        return self._clear_row_zero(weight, self.vocabulary.admitted.find(ids))

    def train(
        self,
        caller: str,
        weight: Tensor,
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

    def _clear_row_zero(self, weight: Tensor, rows: Int64s) -> Int64s:
        """Undo an initializer that has been through all of a model's parameters. Return `rows`."""
        if np.count_nonzero(rows) < len(rows) and weight.data[0].any():
            self._reset(weight, np.zeros(1, np.int64), weight.new_zeros(1, weight.shape[1]))
        return rows

    def busy_rows(self, weight: Tensor) -> Int64s:
        """Return the rows that have a gradient pending. They may repeat."""
        rows = self.pending.rows(weight)
        return rows[rows < self._vocabulary.admitted.top]  # A load may have emptied the table.

    def _reset(self, weight: Tensor, rows: Int64s, values: Tensor) -> None:
        """Give rows new weights, one for each or one for all, and fresh state in each optimizer."""
        with unguarded(), contextlib.ExitStack() as locks:
            tables = [t for t in self.current_tables(weight) if locks.enter_context(t.lock)]
            _scatter(weight, rows, values)
            for table in tables:
                for tensor, row in zip(table.columns.tensors[1:], table.fresh_state, strict=True):
                    _scatter(tensor, rows, row)
                table.note_written(torch.from_numpy(rows))
            self.pending.forget(weight, rows)

    def remove(self, ids: Int64s) -> None:
        with Uninterrupted(self.lock):
            self.vocabulary.remove(ids)
            self._report(ids.copy())

    # Loading

    def clear(self, weight: Tensor, keep: Int64s) -> None:
        """Forget the clock, all counts, and every id but those in `keep`."""
        with Uninterrupted(self.lock):
            changes.forget(weight)
            for table in self.tables:
                table.lose_track()
            self.vocabulary.clear(keep, self.busy_rows(weight))
            self._version = None

    def restore(self, weight: Tensor, ids: Int64s, times: Int64s) -> Int64s:
        """Return the rows of distinct ids. Those that had none get zeros, with fresh state."""
        with Uninterrupted(self.lock):
            reserve = functools.partial(self.reserve, weight)
            rows, new_rows = self.vocabulary.restore(ids, times, self.busy_rows(weight), reserve)
            if len(new_rows):
                self._reset(weight, new_rows, weight.new_zeros(1, weight.shape[1]))
            return rows

    def finish_loading(self) -> None:
        """Evict what there is no room for, and deal out state that was loaded before its ids."""
        with Uninterrupted(self.lock):
            self._report(self.vocabulary.trim())
            waiting, self._unclaimed = self._unclaimed, []
            for entry, ids, saved in waiting:
                self._deal(entry, ids, saved)

    def tenants(self) -> tuple[Tensor, Tensor]:
        with self.lock:
            admitted = self.vocabulary.admitted
            rows = admitted.live_rows()
            return torch.from_numpy(admitted.ids[rows]), torch.from_numpy(rows)

    def deal_state(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> None:
        with self.lock:
            left = self._deal(entry, ids, saved)
            if left.any():  # The table's own state dict may be loaded next.
                self._unclaimed.append((entry, ids[left], {k: v[left] for k, v in saved.items()}))

    def _deal(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> Tensor:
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
