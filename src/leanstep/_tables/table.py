"""The owner of one parameter's weights, state and stamps."""

import collections
import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends import memory
from leanstep._backends.base import Backlog, Bags, Columns, as_real, working_dtype
from leanstep._dtensors import local
from leanstep._interrupts import Uninterrupted
from leanstep._rows import row_gradient
from leanstep._rules.encoding import Format, noise_key
from leanstep._rules.rule import Kind
from leanstep._tables import guard
from leanstep._tables import state as entries
from leanstep._tables.changes import Changes, Skipped
from leanstep._tables.cohort import Cohort
from leanstep._tables.costs import Costs
from leanstep._tables.dense_gradients import DenseGradients
from leanstep._tables.guard.aliases import Aliases
from leanstep._tables.guard.audit import Audit
from leanstep._tables.guard.compiled import TABLES
from leanstep._tables.home import home_of
from leanstep._tables.state import SEED, STEP, Encoded
from leanstep._torch import is_recording, untraced


def _for_real() -> contextlib.AbstractContextManager[Any]:
    """Keep catching up out of any graph that is being recorded."""
    return untraced() if is_recording() else contextlib.nullcontext()


class Table:
    """A parameter as one optimizer trains it.

    Users may replace, move or resize any of the tensors between steps. So each step first asks
    `is_current`, and makes a new table if anything has changed. A table outlives its optimizer for
    as long as a guarded tensor has rows behind. See `retire`.

    Args:
        param: The weights.
        state: Its entry in `optimizer.state`, which must fit it already.
        encodings: The slots in use, each with the value at which it starts.
        lock: Held while rows are read or written. An optimizer's tables share one.
        costs: Where sweeps are reported.

    Attributes:
        tensors: The parameter, and the state that has rows, as users see them.
        columns: Their memory.
        by_row, dense: The back ends for its sparse steps and for its dense ones.
        count: The step count, as a view of the tensor in the state.
        behind: Whether any row may be behind. If so, the `cohort` has the steps that it missed.
        first: Whether a slot was made for this table and has yet to be updated.
        aliased: Whether another parameter of the optimizer lies in the same memory.
        shared: Whether other processes can see its memory, once that has been looked into.
        guarding: Whether its tensors have the guard on.
        keeps_guard: Whether `release` does nothing, for a caller that reads no rows.
        changes: What is told of its changes, for checkpoints.
        setup: What its group's options called for when it was made.
        cost: What its last step cost, and why if that was more than the rows listed.
        sweeps: How many it has had that the user didn't ask for, by cause.
        dense_steps: Its latest dense steps, until it is known whether those are a waste.
    """

    def __init__(
        self,
        param: Tensor,
        state: dict[str, Any],
        encodings: Mapping[Encoded, float],
        lock: "threading.RLock | None" = None,
        costs: Costs | None = None,
    ) -> None:
        self.param, self.state, self._encodings = param, state, encodings
        self.lock, self._costs = lock or threading.RLock(), costs or Costs("leanstep")
        self.names = entries.stored_names(list(encodings))
        self.tensors = (param, *(state[name] for name in self.names))
        self.count = ctypes.c_int64.from_address(state[STEP].data_ptr())
        self.behind = self.first = self.aliased = self.guarding = self.keeps_guard = False
        self.cohort: Cohort | None = None
        self.changes: Changes | None = None
        self.audit, self.aliases = Audit(), Aliases()
        self.cost: tuple[str, str] | None = None
        self.sweeps: collections.Counter[str] = collections.Counter()
        self.dense_steps = DenseGradients.record_for(param)
        self.setup: Any = None
        self.shared: bool | None = None
        self.dtype, self.device, self.home = param.dtype, param.device, home_of(param)
        self.is_plain = param.dim() > 0 and not param.is_complex()
        self._attach()
        columns = self.columns
        self.by_row = _backends.select(columns, by_row=True)
        has_rows = any(e.slot.kind is not Kind.ELEMENT or e.format.has_scales for e in encodings)
        self.dense = _backends.select(columns, by_row=has_rows)
        # Tables of one kind can share a launch. A GPU's row kernels are made for one width.
        self.dense_kind = (self.dense, self.device, columns.layout.flattened)
        row = None if self.by_row in (_backends.cpu, _backends.portable) else columns.shape[1:]
        self.sparse_kind = (self.dense_kind, self.by_row, row, self.home and self.home.on_disk)
        self.promotion = memory.promotion(columns.weights)
        self._nothing = torch.empty(0, dtype=self.dtype, device=self.device)
        self.key = torch.tensor(id(self), device="cpu")
        TABLES[id(self)] = self
        if self.home is not None:
            self.home.tables.add(self)

    def _attach(self) -> None:
        """Note where the tensors are now."""
        param, state = self.param, self.state
        weights, *slots = map(local, self.tensors)
        self.columns = Columns(weights, slots, tuple(e.format for e in self._encodings))
        self.columns.check_memory()
        self.shape, self._row_shape = param.shape, tuple(param.shape[1:])
        self._layout = (param.data_ptr(), param.dtype, param.shape, param.stride())
        held = [(name, value) for name, value in state.items() if isinstance(value, Tensor)]
        self._held = [(name, tensor, tensor.data_ptr()) for name, tensor in held]
        self.rounds = any(form is not Format.FULL for form in self.columns.layout.formats)
        self._seed = ctypes.c_int64.from_address(state[SEED].data_ptr()) if self.rounds else None

    def has_weights_of(self, param: Tensor) -> bool:
        """Tell whether a tensor still lies just where the table's weights do."""
        return (param.data_ptr(), param.dtype, param.shape, param.stride()) == self._layout

    def is_current(self, state: dict[str, Any], setup: Any) -> bool:
        """Tell whether this still describes the parameter, given what its options now call for."""
        for name, tensor, address in self._held:
            if tensor.data_ptr() != address or state.get(name) is not tensor:
                return False
        return state is self.state and setup == self.setup and self.has_weights_of(self.param)

    def retire(self, *, alone: bool = True) -> None:
        """Let go of the tensors, which refer to this table while they are guarded.

        Unless it retires `alone`, its cohort will take no more steps either.
        """
        self.tensors, self._held = (), []
        del self.param, self.state
        if self.cohort is not None:  # It keeps the steps that it has missed, but takes no more.
            self.cohort.tables = [table for table in self.cohort.tables if table is not self]
            if alone and self.behind and self.cohort.tables:
                self.cohort = self.cohort.fork([])
        if self.home is not None:
            self.home.tables.discard(self)

    def revive(self, param: Tensor, state: dict[str, Any]) -> None:
        """Undo `retire`, for a table that has no optimizer, and so a cohort to itself."""
        self.param, self.state = param, state
        self.tensors = (param, *(state[name] for name in self.names))
        if self.cohort is not None:
            self.cohort.tables = [self]
        if self.home is not None:
            self.home.tables.add(self)

    @property
    def encodings(self) -> list[Encoded]:
        return list(self._encodings)

    def choose_noise(self, count: int) -> None:
        """Set the key for stochastic rounding in the step that follows so many others."""
        if self._seed is not None:
            self.columns.seed = self._seed.value
            self.columns.noise = noise_key(self._seed.value, count)

    @property
    def backlog(self) -> Backlog | None:
        return self.cohort.backlog if self.behind and self.cohort is not None else None

    # Reading

    def _backlog_to_read(self, ids: Tensor) -> Backlog | None:
        backlog = self.backlog
        if self.by_row is not _backends.cpu:  # That one checks as it takes the addresses.
            self.columns.check_memory()
        if backlog is None or backlog.catch_up is not None:
            return backlog
        self.settle(ids)  # A replay is too much work to do again in the step.
        return None

    def _reading(self) -> contextlib.AbstractContextManager[Any]:
        # The CPU back end reads in one native call, which no signal handler can come between.
        return self.lock if self.by_row is _backends.cpu else Uninterrupted(self.lock)

    def read(self, ids: Tensor) -> Tensor:
        """Return the current weights of some rows."""
        out = self._nothing.new_empty((*ids.shape, *self._row_shape))
        with self._reading():
            backlog = self._backlog_to_read(ids)
            self.by_row.read_rows(
                self.columns, backlog, ids, out if self.is_plain else as_real(out)
            )
        return out

    def pool(self, ids: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return the sum of each bag's current rows, in the working dtype, and each id's bag."""
        shape = (len(bags.offsets), self.columns.width)
        out = self._nothing.new_zeros(shape, dtype=working_dtype(self.dtype))
        with self._reading():
            backlog = self._backlog_to_read(ids)
            return out, self.by_row.pool_rows(self.columns, backlog, ids, bags, out)

    def gradient(self, ids: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
        """Return the sparse gradient of rows that were read here."""
        self.audit.credit(ids.numel())
        return row_gradient(ids, values, shape)

    # Catching up

    def settle(self, rows: Tensor | range) -> None:
        """Bring some rows, and their state, up to date in memory."""
        with Uninterrupted(self.lock), _for_real():
            self.columns.check_memory()
            chosen: Any = [rows]
            if isinstance(rows, Tensor):
                ids = rows.reshape(-1).to(self.device)
                chosen = self.by_row.group("lookup", [ids], [self.columns.rows])
            if (backlog := self.backlog) is not None:
                self.by_row.settle_rows([self.columns], backlog, chosen)

    def expose(self, rows: Tensor | range) -> None:
        """Settle rows for a caller who may go on to write them."""
        self.settle(rows)
        if self.changes is not None:
            ids = torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows
            self.changes.exposed(self, ids.reshape(-1).to(self.device, torch.int64))

    def flush(self) -> None:
        """Bring every row up to date."""
        with Uninterrupted(self.lock), _for_real():
            if self.behind and self.cohort is not None:
                self.columns.check_memory()
                self.cohort.flush([self])

    def skip(self, steps: Sequence[Skipped]) -> None:
        """Take steps whose gradients list no row, outside any optimizer."""
        with Uninterrupted(self.lock), _for_real():
            ids = self._nothing.new_empty(0, dtype=torch.int64)
            groups = self.by_row.group("skip", [ids], [self.columns.rows])
            for skipped in steps:
                Cohort.gather([self])[0].step(None, skipped, groups, [])

    # The guard

    def protect(self) -> bool:
        """Put the guard on the tensors that a catch-up reads or writes. Tell if it was off."""
        if self.guarding and guard.table_of(self.param) is self:
            return False
        self.guarding = True
        if self.changes is not None:
            self.changes.guard_goes_on(self)
        for tensor in self.tensors:
            guard.protect(tensor, self)
        self.audit.resume()
        return True

    def release(self, cause: str | None = None) -> None:
        """Flush, and take the guard off. Give a `cause` unless the user asked for this."""
        if cause is None and self.changes is not None:
            self.changes.flushed()
        if not self.guarding and not self.behind:
            return
        with Uninterrupted(self.lock):
            if self.keeps_guard:
                return
            sweeps, start = self.behind, time.perf_counter()
            self.flush()
            self.guarding = self.audit.active = False
            for tensor in (*self.tensors, *self.aliases.known()):
                guard.unprotect(tensor, self)
            if self.changes is not None:
                self.changes.guard_went_off(self)
            if sweeps and cause is not None:
                self.sweeps[cause] += 1
                self._costs.note_sweep(cause, self.shape, start)

    def lose_track(self) -> None:
        """Note that any row may change without the guard's knowing."""
        if self.changes is not None:
            self.changes.lost_track()

    # Rows that come and go

    def write_rows(self, ids: Tensor, contents: Sequence[Tensor]) -> None:
        """Overwrite distinct rows of each of `columns.tensors`. They are then current."""
        with Uninterrupted(self.lock), _for_real(), torch.no_grad():
            for tensor, rows in zip(self.columns.tensors, contents, strict=True):
                tensor[ids] = rows.to(tensor.device, tensor.dtype)
            self.note_written(ids)

    def note_written(self, ids: Tensor) -> None:
        """Take rows as current whose weights and state were overwritten, under the lock."""
        if self.cohort is not None:
            self.cohort.stamp(self, ids)
        if self.changes is not None:
            self.changes.edited(self, ids)

    @functools.cached_property
    def fresh_state(self) -> list[Tensor]:
        """For each of `names`, the one row of a parameter's row that has never been trained."""
        row = self._nothing.new_empty((1, *self.shape[1:]))
        fresh: dict[str, Tensor] = {}
        for encoded, value in self._encodings.items():
            fresh |= zip(encoded.names, entries.start(encoded, row, value), strict=True)
        return [fresh[name] for name in self.names]

    def by_name(self) -> dict[str, Tensor]:
        """Return the memory of each tensor that has to grow with the parameter."""
        tensors = dict(zip(self.names, self.columns.tensors[1:], strict=True))
        return tensors | (
            {"stamps": self.columns.stamps} if hasattr(self.columns, "stamps") else {}
        )

    def move_to(self, longer: Mapping[str, Tensor]) -> None:
        """Take longer versions of what `by_name` gave. The parameter has just grown."""
        before = self.columns
        for name, tensor in zip(self.names, self.tensors[1:], strict=True):
            tensor.data = longer[name]
        self._attach()
        self.columns.seed, self.columns.noise = before.seed, before.noise
        if "stamps" in longer:
            self.columns.stamps = longer["stamps"]
        if self.cohort is not None:
            self.cohort.stamp(self, slice(before.rows, self.columns.rows))

    def clear_stamps(self) -> None:
        """Give every row the stamp 0."""
        shape = (self.columns.rows,)
        with torch.inference_mode(False):  # They are written later, in any mode.
            if hasattr(self.columns, "stamps"):
                self.columns.stamps.zero_()
            elif self.home is not None:
                self.columns.stamps = self.home.zeros("stamps", shape, torch.int32)
            else:
                self.columns.stamps = memory.zeros(shape, torch.int32, self.device)


_held_over_fork: "list[threading.RLock]" = []


def _lock_all() -> None:
    """Wait for other threads, so that a child gets neither a half-written row nor a held lock."""
    for table in list(TABLES.values()):
        table.lock.acquire()
        _held_over_fork.append(table.lock)


def _unlock_all() -> None:
    while _held_over_fork:
        _held_over_fork.pop().release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
