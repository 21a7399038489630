"""The owner of one parameter's weights, of the state that moves them, and of their stamps."""

import collections
import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends import memory
from leanstep._backends.base import FLOATS, Backlog, Bags, Columns, as_real, int64_at, working_dtype
from leanstep._interrupts import Uninterrupted
from leanstep._tables.changes import Changes, Journal, Skipped
from leanstep._tables.cohort import Cohort, Member
from leanstep._tables.costs import Costs, Fallback
from leanstep._tables.encoded import Encoded
from leanstep._tables.index import Index
from leanstep._tables.lock import LOCK
from leanstep._tables.storage import FIXED, Column, Storage
from leanstep._torch import is_recording, untraced

_COMPLEX = (torch.complex64, torch.complex128)


def _for_real() -> contextlib.AbstractContextManager[Any]:
    """Keep catching up out of any graph that is being recorded."""
    return untraced() if is_recording() else contextlib.nullcontext()


class State:
    """One optimizer's state for a table's rows, or what a checkpoint has of one.

    Attributes:
        encodings: The slots in use.
        columns: Their memory, by the names and in the order of `stored_names`.
        seed: That of its stochastic rounding, as a 0-d int64.
        fresh: For each column, what a row holds before it is first trained, if rows come and go.
            None stands for the row's weights.
        on_growth: Called when the columns have got longer.
        is_in_use: Returns the binding of the optimizer that still has it, or None.
    """

    def __init__(
        self,
        encodings: Sequence[Encoded] = (),
        columns: Mapping[str, Column] | None = None,
        seed: Tensor | None = None,
    ) -> None:
        self.encodings, self.columns, self.seed = list(encodings), dict(columns or {}), seed
        self.fresh: list[Tensor | None] = []
        self.on_growth: Callable[[], None] = lambda: None
        self.is_in_use: Callable[[], object] = lambda: None


class Table(Member):
    """Rows that may be behind, and everything that is needed to catch them up.

    No row is behind while the memory is `lent`. So whoever reads it, by whatever means, either
    comes through this class or finds every row current.

    Args:
        weights: Their memory.
        storage: Where more memory comes from.
        index: How ids lead to rows, unless they are the rows.

    Attributes:
        state: The state that catching up needs.
        states: That one, and those of any other optimizers.
        lent: Whether anything else may have hold of the memory. `reclaim` finds out.
        changes: What has changed since a checkpoint, for as long as that is known.
        why_unknown: What has put an end to the `changes`, for a warning.
        costs: Where sweeps are reported.
        sweeps: How many it has had that the user didn't ask for, by cause.
        version: Counts the times that one of its tensors was given other memory.
        is_quiet: Whether it is too small for a step of every row to be worth a warning.
        on_write: If its rows are not simply those of one table, this is shown each operator that
            writes to its weights. It returns the result, or `NotImplemented` to let it run.
        shows_average: Whether its weights are a moving average's for now, unknown to `changes`.
        rounded: If a replica's, the rows that `catch_up` has rounded. None once they are too many.
        has_rows: Whether our kernels can look rows up in it.
    """

    shows_average, why_unknown = False, ""
    rounded: list[Tensor] | None = None
    rounded_count = 0

    def __init__(
        self, weights: Tensor | Column, storage: Storage = FIXED, index: Index | None = None
    ) -> None:
        self.storage, self.index = storage, index
        self.weights = weights if isinstance(weights, Column) else Column(weights, storage)
        weights = self.weights.tensor
        self.dtype, self.device = weights.dtype, weights.device
        self.row_shape = tuple(weights.shape[1:])
        self.has_rows = weights.dim() > 0 and self.dtype in (*FLOATS, *_COMPLEX)
        self.lent, self.version, self.is_quiet = True, 0, False
        self.on_write: Callable[[Any, Sequence[Any], dict[str, Any]], Any] | None = None
        self.changes: Changes | None = None
        self.costs: Costs | None = None
        self.sweeps: collections.Counter[str] = collections.Counter()
        self.state = State()
        self.states: weakref.WeakSet[State] = weakref.WeakSet()
        #: Moves it onto huge pages, a piece at each step.
        self.huge_page_moves: Iterator[bool] | None = memory.move_to_huge_pages(self.weights.tensor)
        self._find_columns()

    def __deepcopy__(self, memo: Any) -> None:
        """Torch's `async_save` copies a weight's attributes to a plain tensor, which needs none."""

    def _find_columns(self) -> None:
        state = self.state
        self._active = [self.weights, *state.columns.values()]
        weights, *slots = (column.tensor for column in self._active)
        self.columns = Columns(weights, slots, tuple(e.format for e in state.encodings))
        self.columns.seed_source = None if state.seed is None else int64_at(state.seed)
        self.backend = _backends.select(self.columns, by_row=True)
        self.shape, self._template = weights.shape, weights.new_empty(0)
        # The CPU back end reads in one native call, which no signal handler can come between.
        self._reads_at_once = self.backend is _backends.cpu and self.dtype in FLOATS

    def attach(self, state: State) -> None:
        """Make `state` the one that moves the rows, once they have caught up under the last."""
        with Uninterrupted(LOCK):
            same = state.columns == self.state.columns and state.encodings == self.state.encodings
            self.flush()
            if not same:
                self.keep(None)
                self.lent = True
                self.forget_changes("it was given other optimizer state")
            if self.cohort is not None:
                self.cohort.size, self.cohort = self.cohort.size - 1, None
            self.state = state
            self._find_columns()
            self.columns.prepared = None if self.lent else {}

    def let_go_of_state(self) -> None:
        """Bring every row up to date, and drop state that no optimizer or later save needs."""
        with LOCK:
            self.flush()
            if not self.state.is_in_use() and not isinstance(self.changes, Journal):
                self.attach(State())

    def moves(self, column: Column) -> bool:
        """Tell whether catching up reads or writes a column. Any other is always current."""
        return column in self._active

    @property
    def backlog(self) -> Backlog | None:
        return self.cohort.backlog if self.behind and self.cohort is not None else None

    # Reading

    def read(self, ids: Tensor) -> Tensor:
        """Return the current weights of some rows, and write nothing. The ids are `plain` int64."""
        out = self._template.new_empty(ids.shape + self.row_shape)
        with LOCK:
            backlog = self.cohort.backlog if self.behind else None  # type: ignore[union-attr]
            needs_no_replay = backlog is None or backlog.catch_up is not None
            if needs_no_replay and self._reads_at_once:
                self.backend.read_rows(self.columns, backlog, ids, out)
                return out
            with Uninterrupted():
                real = as_real(out) if out.is_complex() else out
                self.backend.read_rows(self.columns, self._backlog_to_read(ids), ids, real)
        return out

    def pool(self, ids: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return the sum of each bag's current rows, in the working dtype, and each id's bag."""
        shape = (bags.offsets.numel(), self.columns.width)
        out = self._template.new_zeros(shape, dtype=working_dtype(self.dtype))
        with LOCK if self._reads_at_once else Uninterrupted(LOCK):
            backlog = self._backlog_to_read(ids)
            return out, self.backend.pool_rows(self.columns, backlog, ids, bags, out)

    def export(self, rows: Tensor) -> list[Tensor]:
        """Return a copy of some rows of each of `columns.tensors`, brought up to date."""
        with Uninterrupted(LOCK):
            self.catch_up(rows)
            return [tensor.index_select(0, rows) for tensor in self.columns.tensors]

    def _backlog_to_read(self, ids: Tensor) -> Backlog | None:
        self.columns.check_memory()
        if (backlog := self.backlog) is None or backlog.catch_up is not None:
            return backlog
        self.catch_up(ids)  # A replay is too much work to do again in the step.
        return None

    # Catching up

    def catch_up(self, rows: Tensor | range) -> None:
        """Bring some rows, and their state, up to date in memory. A bad id is an `IndexError`."""
        self._catch_up_places(rows)

    def _catch_up_places(self, rows: Tensor | range) -> None:
        with Uninterrupted(LOCK), _for_real():
            self.columns.check_memory()
            chosen: Any = [rows]
            if isinstance(rows, Tensor):
                ids = rows.reshape(-1).to(self.device)
                chosen = self.backend.group("lookup", [ids], [self.columns.rows])
            if (backlog := self.backlog) is not None:
                if self.snapshot is not None:
                    self.snapshot.before_catch_up(self._as_ids(rows))
                self.backend.catch_up_rows([self.columns], backlog, chosen)
                if self.rounded is not None and self.state.seed is not None:
                    self._note_rounded(rows if isinstance(rows, range) else chosen.ids())

    def _note_rounded(self, rows: Tensor | range) -> None:
        self.rounded_count += len(rows)
        if self.rounded is None or self.rounded_count > self.columns.rows:
            self.rounded = None
        elif len(rows):
            self.rounded.append(self._as_ids(rows).clone())

    def flush(self, cause: str | None = None) -> None:
        """Bring every row up to date. Give a `cause` unless the user asked for this."""
        with LOCK:
            if not self.behind or self.cohort is None:
                return
            start = time.perf_counter()
            with Uninterrupted(), _for_real():
                self.cohort.flush([self] * self.behind)  # A signal's handler may have done it.
            if cause is not None:
                self.sweeps[cause] += 1
                if self.costs is not None and not self.is_quiet:
                    self.costs.note_sweep(cause, self.shape, start)

    def make_current(self, rows: Tensor | range | None, cause: str | None) -> None:
        """Bring some rows up to date in memory, or all of them for None."""
        if self.lent:
            self.columns.check_memory()
        if rows is None:
            self.flush(cause)
        elif self.behind or isinstance(rows, Tensor):
            self.catch_up(rows)

    def skip(self, steps: Sequence[Skipped]) -> None:
        """Take steps whose gradients list no row, outside any optimizer."""
        with Uninterrupted(LOCK), _for_real():
            ids = torch.empty(0, dtype=torch.int64, device=self.device)
            groups = self.backend.group("skip", [ids], [self.columns.rows])
            for skipped in steps:
                ((cohort, tables),) = Cohort.gather([self])
                cohort.step(tables, None, skipped, groups, [])

    # Lending the memory

    def lend(self, cause: str | None) -> None:
        """Keep every row current from now on, until `reclaim` finds that nobody else can look."""
        with Uninterrupted(LOCK), _for_real():
            self.flush(cause)
            self.keep(None)
            if not self.lent and self.changes and not self.changes.lent(self.columns):
                self.forget_changes("its memory was freed")
            self.lent, self.columns.prepared = True, None

    def lend_if_held(self, column: Column, cause: str) -> None:
        """Call this after an operator has had a column, of which it may have kept a view."""
        if not self.lent and self.moves(column) and column.is_held(self._own_views(column)):
            self.lend(cause)

    def _own_views(self, column: Column) -> int:
        return int(self.columns.tensors[self._active.index(column)] is not column.tensor)

    def reclaim(self) -> Fallback | None:
        """Take lent memory back, so that rows may fall behind, or else say why that can't be."""
        self.columns.check_memory()
        for column in self._active:
            if (fallback := column.fallback(self._own_views(column))) is not None:
                return fallback
        self.check_lent_memory()
        self.lent, self.columns.prepared = False, {}
        return None

    def check_lent_memory(self) -> None:
        """Forget the `changes` if lent memory has been written."""
        if self.lent and self.changes and not self.changes.is_as_lent(self.columns):
            self.forget_changes("it was written through NumPy or another holder of its memory")

    # Writing

    def keep(self, rows: Tensor | range | None) -> None:
        """Let a background save copy rows that are about to be written. None stands for all."""
        if self.snapshot is not None:
            with Uninterrupted(LOCK), _for_real():
                if self.snapshot is not None:
                    self.snapshot.keep(None if rows is None else self._as_ids(rows))

    def forget_changes(self, cause: str) -> None:
        if isinstance(self.changes, Journal):
            self.why_unknown = cause
        self.changes = None

    def note_edit(self, rows: Tensor | range | None) -> None:
        """Call this before current rows are written outside a step. None stands for all."""
        self.keep(rows)
        if self.changes is None:
            return
        known = rows is not None and not self.lent
        if not known or not self.changes.edited(self.columns, self._as_ids(rows)):
            self.forget_changes("it was edited as a whole, or while something held its memory")

    def _as_ids(self, rows: Any) -> Tensor:
        if isinstance(rows, range):
            rows = torch.arange(rows.start, rows.stop)
        return rows.reshape(-1).to(self.device, torch.int64)

    def note_step(self, rows: Tensor, skipped: Skipped | None) -> None:
        if self.changes and not self.changes.stepped(self.columns, rows, skipped):
            self.forget_changes("it has taken too many steps since the last save")

    def note_removal(self, ids: Tensor) -> None:
        if self.changes and not self.changes.removed(ids):
            self.forget_changes("too many of its ids were removed since the last save")

    def write(self, ids: Tensor, contents: Iterable[Tensor]) -> None:
        """Overwrite distinct rows of each of `columns.tensors`. They are then current."""
        with Uninterrupted(LOCK), _for_real(), torch.no_grad():
            pairs = list(zip(self._active, contents, strict=True))
            for part, places in self.places(ids, self._active):
                for column, rows in pairs:
                    column.tensor[places] = rows[part].to(self.device, column.tensor.dtype)

    def places(self, rows: Tensor, columns: Iterable[Column]) -> Iterator[tuple[slice, Tensor]]:
        """Yield parts of some distinct rows, each with where it lies in the columns' tensors.

        The caller holds the lock, and overwrites those `columns`. The rows are then current.
        """
        self.columns.check_memory()
        self.keep(rows)
        yield slice(None), rows
        if self.cohort is not None:
            self.cohort.stamp(self, rows)
        self.note_edit(rows)

    def resident(self, caller: str, ids: Tensor) -> Tensor:
        """Return where the rows that a step will write lie in `columns`."""
        return ids

    def column_for(self, tensor: Tensor) -> Column:
        """Return a new column for a piece of state."""
        return Column(tensor, self.storage)

    def grow(self, rows: int) -> None:
        """Lengthen the weights and all state, with no sweep, or raise and change nothing."""
        with Uninterrupted(LOCK):
            named = {self.weights: "weight"}
            states = {self.state, *self.states}
            for state in states:
                named |= {column: name for name, column in state.columns.items()}
            before, longer = self.columns, self.storage.longer
            tensors = [longer(name, column.tensor, rows) for column, name in named.items()]
            stamps = longer("stamps", before.stamps, rows) if hasattr(before, "stamps") else None
            for column, tensor in zip(named, tensors, strict=True):
                column.grow(tensor, lent=self.lent)
            self._find_columns()
            self.columns.seed, self.columns.noise = before.seed, before.noise
            self.columns.prepared = None if self.lent else {}
            if stamps is not None:
                self.columns.stamps = stamps
            if self.cohort is not None:
                self.cohort.stamp(self, slice(before.rows, rows))
            for state in states:
                state.on_growth()
