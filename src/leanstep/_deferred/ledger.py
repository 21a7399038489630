"""Which rows of a table are behind, and by which steps."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends import memory
from leanstep._backends.base import Backlog, Groups, Table, as_table
from leanstep._deferred.audit import Audit
from leanstep._history import History
from leanstep._rows import check_ids
from leanstep._rules.rule import Idle
from leanstep._rules.tape import Update
from leanstep._torch import is_recording, untraced
from leanstep._warnings import warn_dense_cost

# A bigger table gets a longer history, so that few of its rows grow too old in any one step.
_ROWS_PER_ENTRY, _SHORTEST_HISTORY, _LONGEST_HISTORY = 64, 2**10, 2**17

_SWEEPS_BEFORE_WARNING = 5

#: The living ledgers, by `id`.
LEDGERS: weakref.WeakValueDictionary[int, "Ledger"] = weakref.WeakValueDictionary()


class Ledger:
    """The steps that a table's rows have missed.

    It refers to the table's memory, but to no parameter or optimizer. Those refer to it, so it
    lives for as long as somebody can still read the rows.

    Attributes:
        behind: Whether any row may be behind.
        sweeps: On how many steps in a row a sweep has been forced, or -1 once we have warned.
    """

    @torch.inference_mode(False)  # Its tensors are written later, in any mode.
    def __init__(self, table: Table, catch_up: Update, like: Tensor, sweeps: int = 0) -> None:
        self.table = table
        self.behind, self.sweeps = False, sweeps
        self.audit = Audit()
        self.key = torch.tensor(id(self), device="cpu")
        self._backend = _backends.select(table, by_row=True)
        self._row_shape = tuple(like.shape[1:])
        self._nothing = torch.empty(0, dtype=like.dtype, device=like.device)
        size = 1 << (table.rows // _ROWS_PER_ENTRY).bit_length()
        size = min(max(size, _SHORTEST_HISTORY), _LONGEST_HISTORY)
        self._history = History(size, double=table.dtype == torch.float64)
        stamps = memory.zeros((table.rows,), torch.int32, table.device)
        self._backlog = Backlog(stamps, self._history, catch_up)
        self.lock = threading.RLock()
        self._cursor = 0  # the next row to be checked for age
        self._unfinished: tuple[Idle, int, Groups] | None = None
        LEDGERS[id(self)] = self

    def step(self, update: Update, idle: Idle, groups: Groups, values: Tensor, noise: int) -> None:
        """Update the listed rows, and note that every other row has missed a step."""
        with self.lock:
            self._finish_step()
            if not self._history.accepts(idle):
                self.flush()
            if not self.behind:
                self._restart()
            self._retire_old_rows()
            self.behind = True
            self.table.noise = noise
            self._unfinished = (idle, self._history.following, groups)
            self._backend.step_rows(update, self.table, groups, values, self._backlog)
            self._history.advance(idle)
            self._unfinished = None
            self.audit.next_step()

    def _finish_step(self) -> None:
        """If an exception struck between updating rows and recording the step, record it."""
        if self._unfinished is not None:
            idle, stamp, groups = self._unfinished
            first = groups.ids[:1]
            if self._history.now != stamp and (self._backlog.stamps[first] == stamp).any():
                self._history.advance(idle)
            self._unfinished = None

    def _restart(self) -> None:
        """Start afresh, so that a run rounds after a checkpoint just as its resumed copy does."""
        if self._history.now:
            self._backlog.stamps.zero_()
        self._history.restart()
        self._cursor = 0

    def _retire_old_rows(self) -> None:
        """Keep every stamp within the history, without ever stalling for the whole table.

        Each row is looked at once per quarter of the history, and caught up if it is older than
        half of it. So none gets older than three quarters.
        """
        size, rows = self._history.size, self.table.rows
        if self._history.steps >= size // 2:
            stop = min(self._cursor + -(-rows // (size // 4)), rows)
            part = range(self._cursor, stop)
            self._backend.settle_rows(self.table, self._backlog, part, min_age=size // 2)
            self._cursor = stop if stop < rows else 0

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self.lock, untraced() if is_recording() else contextlib.nullcontext():
            self._finish_step()
            yield

    def read(self, ids: Tensor) -> Tensor:
        """Return the current weights of some rows. Nothing is written, so training can't tell."""
        out = self._nothing.new_empty((*ids.shape, *self._row_shape))
        rows = out
        if ids.dim() != 1 or out.is_complex():
            ids, rows = ids.reshape(-1), as_table(out.view(ids.numel(), *self._row_shape))
        with self.lock:
            self._finish_step()
            if self.behind:
                self._backend.read_rows(self.table, self._backlog, ids, rows)
            else:
                check_ids("lookup", ids, self.table.rows)
                torch.index_select(self.table.weights, 0, ids, out=rows)
        return out

    def settle(self, rows: Tensor | range) -> None:
        """Bring some rows, and their state, up to date in memory."""
        with self._writing():
            chosen: Groups | range
            if isinstance(rows, Tensor):
                ids = rows.reshape(-1).to(self.table.device)
                chosen = self._backend.group("lookup", ids, self.table.rows)
            else:
                chosen = rows
            if self.behind:
                self._backend.settle_rows(self.table, self._backlog, chosen)

    def flush(self, cause: str | None = None) -> None:
        """Bring every row up to date. Give a `cause` unless the user asked for this."""
        with self._writing():
            if not self.behind:
                return
            self._backend.settle_rows(self.table, self._backlog, range(self.table.rows))
            self.behind = False
            if cause is None or self.sweeps < 0:
                return
            self.sweeps = self.sweeps + 1 if self._history.steps == 1 else 1
            if self.sweeps == _SWEEPS_BEFORE_WARNING:
                self.sweeps = -1
                warn_dense_cost(
                    f"`{cause}` needs every row of a table of shape "
                    f"{(self.table.rows, *self._row_shape)} after every step, so each step costs "
                    "a sweep of the table. Do it less often, look up only the rows that you need "
                    "(weight[ids], leanstep.gather), or pass lazy=True to the optimizer."
                )

    def vouch(self, count: int) -> None:
        """As a lookup's `RowSource`: see `Audit.vouch`."""
        self.audit.vouch(count)


_held_over_fork: list[Ledger] = []


def _lock_all() -> None:
    """Wait for other threads, so that a child gets neither a half-written row nor a held lock."""
    for ledger in list(LEDGERS.values()):
        ledger.lock.acquire()
        _held_over_fork.append(ledger)


def _unlock_all() -> None:
    while _held_over_fork:
        _held_over_fork.pop().lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
