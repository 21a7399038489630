"""A table whose rows lie on disk. The usual kernels run in a cache of them."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Backlog, Bags, Columns, working_dtype
from leanstep._interrupts import Uninterrupted
from leanstep._storage.budget import require_memory
from leanstep._storage.cache import RowCache
from leanstep._storage.events import Assign, CatchUp, Event, Field
from leanstep._storage.id_map import to_array
from leanstep._storage.source import Source, bytes_of
from leanstep._tables.changes import Skipped
from leanstep._tables.index import Index
from leanstep._tables.loans import Loan, blocks
from leanstep._tables.lock import LOCK
from leanstep._tables.schedule import Steps
from leanstep._tables.storage import Column, Storage
from leanstep._tables.table import State, Table
from leanstep._tables.wrapper import Geometry
from leanstep._torch import untraced


class CachedStorage(Storage):
    on_disk = True

    def __init__(self, cache: RowCache, *, grows: bool) -> None:
        self.cache, self.grows = cache, grows

    def zeros(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """State is made in memory only on its way in from a state dict, or to another width."""
        size = torch.Size(shape).numel() * dtype.itemsize
        require_memory(size, f"The state {name!r} of an offloaded table")
        return super().zeros(name, shape, dtype, device)

    def check_process(self) -> None:
        self.cache.directory.check_process()


class CachedColumn(Column):
    """One field of all the rows. Its `tensor` is only the cache's part."""

    def __init__(self, cache: RowCache, field: Field) -> None:
        self._cache, self.field = cache, field

    @property
    def tensor(self) -> Tensor:  # type: ignore[override]
        return self.field.tensor(self._cache.slots.fields[self.field])

    @property
    def geometry(self) -> Geometry:  # type: ignore[override]
        shape = torch.Size((self._cache.length, *self.field.shape))
        strides = tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
        return Geometry(shape, strides, 0, self.field.dtype)

    @property
    def capacity(self) -> int:
        return self._cache.length * self.field.size

    def fallback(self, own_views: int) -> None:
        """Nothing but the table ever sees the cache."""


class CachedTable(Table):
    """Its `columns` are the cache, so kernels are given slots in place of rows.

    A sweep visits only the cache. The other rows catch up when they are next read, by way of the
    cache's events. An operator of torch's gets a `Loan`.

    Attributes:
        fingerprint: Its source's, if a checkpoint need hold only the rows that were touched.
        is_state: Whether its weights are a copy of some of another table's state.
        lookups, misses: How many ids have been looked up, and how many of them were not in memory.
    """

    weights: CachedColumn
    storage: CachedStorage
    loans: list[Loan]
    lookups = misses = 0
    is_state = False

    def __init__(self, cache: RowCache, field: Field, source: Source, index: Index | None) -> None:
        self.cache, self.loans, self._steps = cache, [], Steps()
        weights = CachedColumn(cache, field)
        cache.record([Assign(field, source)], {field: weights})
        self.source, self.fingerprint = source, None if index else source.fingerprint
        super().__init__(weights, CachedStorage(cache, grows=index is not None), index)

    def _find_columns(self) -> None:
        before, self._slots = vars(self).get("columns"), self.cache.slots
        super()._find_columns()
        columns, self.lent = self.columns, False
        with torch.inference_mode(False):
            columns.stamps = torch.from_numpy(self._slots.stamps)
            columns.numbers = torch.from_numpy(self._slots.numbers)
        if before is not None:
            columns.seed, columns.noise = before.seed, before.noise
        columns.prepared, self.shape = {}, self.weights.geometry.shape

    @contextlib.contextmanager
    def _working(self, *, writes: bool = False) -> Iterator[None]:
        """Have the table and its loans agree, before and after some work."""
        with Uninterrupted(LOCK), untraced(), torch.no_grad():
            self._make_ready()
            try:
                yield
            finally:
                if writes:
                    self.fill_loans()

    def _make_ready(self) -> None:
        self.cache.fit()
        if self._slots is not self.cache.slots:
            self._find_columns()
        if self.loans and (written := [loan for loan in self.loans if loan.find_writes()]):
            self._take_writes(written)

    def _take_writes(self, loans: list[Loan]) -> None:
        if any(a.clashes_with(b) for a, b in itertools.combinations(loans, 2)):
            self.fill_loans()
            raise RuntimeError(
                "Two overlapping views of an offloaded table were written at once. Each is a copy, "
                "so one would undo the other. Write through one view. Both writes were dropped."
            )
        for loan in loans:
            loan.hand_in(self)
        self.fill_loans()

    @property
    def fields(self) -> list[Field]:
        """Those of the weights, and of the state that moves them."""
        return [column.field for column in self._active]  # type: ignore[attr-defined]

    # Reading

    def _slots_of(self, caller: str, ids: Tensor, *, counts: bool = False) -> Tensor | None:
        """Bring rows into the cache, and return their slots, or None if they are too many."""
        if self.loans:  # An address has only ever held until the table was next trained.
            self.loans = [loan for loan in self.loans if loan.is_held()]
        slots, misses = self.cache.slots_of(caller, to_array(ids))
        if counts:
            self.lookups, self.misses = self.lookups + ids.numel(), self.misses + misses
        return None if slots is None else torch.from_numpy(slots)

    def _to_read(self, ids: Tensor) -> tuple[Columns, Backlog | None, Tensor]:
        """Return memory that has some rows, the steps that they have missed, and their places."""
        self._make_ready()
        if (slots := self._slots_of("lookup", ids, counts=True)) is None:
            rows, places = ids.reshape(-1).unique(return_inverse=True)
            return Columns(self.copy_rows(self.weights.field, rows)), None, places
        if (backlog := self.backlog) is not None and backlog.catch_up is None:
            self._catch_up_places(slots)  # A replay is too much work to do again in the step.
            backlog = None
        return self.columns, backlog, slots

    def read(self, ids: Tensor) -> Tensor:
        require_memory(ids.numel() * self.weights.field.size, "A lookup in an offloaded table")
        out = self._template.new_empty(ids.shape + self.row_shape)
        with Uninterrupted(LOCK):
            self.backend.read_rows(*self._to_read(ids), out)
        return out

    def pool(self, ids: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        shape = (bags.offsets.numel(), self.columns.width)
        out = self._template.new_zeros(shape, dtype=working_dtype(self.dtype))
        with Uninterrupted(LOCK):
            return out, self.backend.pool_rows(*self._to_read(ids), bags, out)

    def export(self, rows: Tensor) -> list[Tensor]:
        with self._working():
            return self._copy(rows, self.fields)

    def copy_rows(self, field: Field, rows: Tensor) -> Tensor:
        """Return the current values of one field in some rows, and leave the cache as it is."""
        out = torch.empty((len(rows), *field.shape), dtype=field.dtype, device="cpu")
        for places in blocks(field, range(len(rows))):
            out[places] = self._copy(rows[places], [field])[0]
        return out

    def _copy(self, rows: Tensor, fields: Sequence[Field]) -> list[Tensor]:
        distinct, places = np.unique(to_array(rows), return_inverse=True)
        self.cache.check("lookup", distinct)
        backlog = None if {*fields}.isdisjoint(self.fields) else self.backlog
        copied = self.cache.copy(distinct, {*fields, *(self.fields if backlog else ())})
        if backlog is not None and len(distinct):
            self._catching_up(backlog).apply(copied, len(distinct))
        return [field.tensor(copied.fields[field].take(places, 0)) for field in fields]

    def prefetch(self, ids: Tensor) -> None:
        with LOCK:
            self.storage.check_process()
            self.cache.prefetch(to_array(ids))

    # Steps

    def resident(self, caller: str, ids: Tensor) -> Tensor:
        self._make_ready()
        if (slots := self._slots_of(caller, ids.long())) is None:
            count, cache = len(ids.unique()), self.cache
            hint = "Use a smaller batch" if count < self.shape[0] else "Don't use all its rows"
            raise ValueError(
                f"{caller}: a step has {count:,} different rows of an offloaded table of shape "
                f"{tuple(self.shape)}, and its cache holds {cache.capacity:,}. {hint}, or raise "
                f"`memory`: each row takes {cache.row_size:,} bytes. Nothing was updated."
            )
        self.cache.mark_changed(slots.numpy())
        return slots

    def note_step(self, rows: Tensor, skipped: Skipped | None) -> None:
        super().note_step(self.columns.numbers[rows], skipped)  # type: ignore[index]

    def note_skipped(self, skipped: Skipped) -> None:
        if self.fingerprint is not None:
            self._steps.append(skipped)

    def skip(self, steps: Sequence[Skipped]) -> None:
        with self._working(writes=True):
            super().skip(steps)

    def catch_up(self, rows: Tensor | range) -> None:
        """No row need be current in the cache, since whoever reads gets a copy that is."""

    @property
    def rows_in_memory(self) -> range:
        return range(self.cache.slots_used)

    def _catching_up(self, backlog: Backlog, steps: Steps | None = None) -> CatchUp:
        columns = self.columns
        formats = columns.layout.formats[1:]
        return CatchUp(tuple(self.fields), formats, backlog, columns.seed, columns.noise, steps)

    def note_swept(self, backlog: Backlog) -> None:
        kept = backlog._replace(history=backlog.history.copy())
        self.cache.note_caught_up(self._catching_up(kept, self._steps))
        self._steps = Steps()

    def clear_stamps(self) -> None:
        """They are 0 whenever no row is behind."""

    def events(self) -> dict[int, Event]:
        """Return all that has happened to the rows that were never touched."""
        latest = [] if self.backlog is None else [self._catching_up(self.backlog, self._steps)]
        return self.cache.events | dict(enumerate(latest, self.cache.event_count))

    # Writing

    def places(self, rows: Tensor, columns: Iterable[Column]) -> Iterator[tuple[slice, Tensor]]:
        with self._working(writes=True):
            yield from self._places(rows, {column.field for column in columns})  # type: ignore[attr-defined]

    def _places(self, rows: Tensor, fields: set[Field]) -> Iterator[tuple[slice, Tensor]]:
        cache, count = self.cache, min(self.cache.capacity, 2**14)
        for first in range(0, len(rows), count):
            own, blank = to_array(rows[first : first + count]), fields >= cache.slots.fields.keys()
            slots = cache.slots_of("a write", own, blank=blank)[0]
            assert slots is not None
            cache.mark_changed(slots)
            if not fields.issuperset(self.fields):
                self._catch_up_places(torch.from_numpy(slots))
            cache.slots.stamps[slots] = self.backlog.history.now if self.backlog else 0
            yield slice(first, first + count), torch.from_numpy(slots)
        self.note_edit(rows)

    def put_changed(self, field: Field, rows: Tensor, values: Tensor) -> None:
        """Write one field. A row that has that value already is left untouched."""
        differs = (bytes_of(values) != bytes_of(self.copy_rows(field, rows))).any(1)
        values, target = values[differs], field.tensor(self.cache.slots.fields[field])
        for part, slots in self._places(rows[differs], {field}) if len(values) else ():
            target[slots] = values[part]

    def record(self, events: Sequence[Event], new: Iterable[CachedColumn] = ()) -> None:
        """Do something to every row, at no cost for those on disk."""
        with self._working(writes=True):
            self.flush()
            self.cache.record(events, {column.field: column for column in new})
            self._find_columns()

    def new_column(self, like: Field, value: Field | Tensor) -> CachedColumn:
        """Add a column that starts as another does now, or with one value in every row."""
        column = CachedColumn(self.cache, Field(like.dtype, like.shape))
        self.record([Assign(column.field, value)], [column])
        return column

    def column_for(self, tensor: Tensor) -> CachedColumn:
        """Return a new column with a tensor's values."""
        field = Field(tensor.dtype, tuple(tensor.shape[1:]))
        zeros = torch.zeros(field.shape, dtype=field.dtype, device="cpu")  # as in untouched rows
        self.overwrite(column := self.new_column(field, zeros), tensor)
        return column

    def overwrite(self, column: CachedColumn, tensor: Tensor) -> None:
        with self._working(writes=True):
            for rows in blocks(column.field, range(len(tensor))):
                values = tensor[int(rows[0]) : int(rows[-1]) + 1].detach()
                self.put_changed(column.field, rows, values.to("cpu", copy=True))

    def edit(self, rows: Tensor | range, change: Callable[[Tensor], None]) -> None:
        """Have a function change the weights of some distinct rows, a block at a time."""
        with self._working(writes=True):
            for block in blocks(field := self.weights.field, rows):
                change(values := self.copy_rows(field, block))
                self.put_changed(field, block, values)

    def set_weights_aside(self) -> tuple[CachedColumn, Callable[[], None]]:
        """Return a copy of the weights, and what puts it back after one `copy_column` over them.

        If nothing else has happened by then, no event is left for later misses to go through.
        """
        with self._working():
            self.cache.record([])  # No row on disk is then ahead of `count`.
            count, cohort, steps, behind = (
                self.cache.event_count,
                self.cohort,
                self._steps,
                self.behind,
            )
            kept = self.new_column(self.weights.field, self.weights.field)
            expected = self.cache.event_count + 1

        def put_back() -> None:
            with self._working(writes=True):
                is_same = self.cohort is cohort and not self.behind
                is_same = is_same and self.cache.event_count == expected
                if is_same and self.cache.undo(count, kept.field):
                    self._steps, self.behind = steps, behind
                    self._find_columns()
                else:
                    self.copy_column(self.weights, kept)

        return kept, put_back

    def copy_column(self, target: Column, source: Column) -> None:
        self.record([Assign(target.field, source.field)])  # type: ignore[attr-defined]

    def cast(self, dtype: torch.dtype) -> None:
        """Give the weights another dtype, and so another column."""
        with self._working():
            self.attach(State())
            old = self.weights.field
            self.weights = self.new_column(Field(dtype, old.shape), old)
            self.dtype, self.changes, self.version = dtype, None, self.version + 1
            self._find_columns()

    def grow(self, rows: int) -> None:
        with self._working():
            self.cache.grow(rows)
            self.shape = self.weights.geometry.shape
            for state in {self.state, *self.states}:
                state.on_growth()

    # Lending copies

    def borrow(self, column: Any, rows: Tensor | range | None, cause: str) -> Loan:
        """Return a copy of some of a column's rows, or of all, that is kept in step with them."""
        with self._working():
            if isinstance(rows, Tensor):
                self.cache.check(cause, (rows := rows.unique().long()).numpy())
            rows = range(self.cache.length) if rows is None else rows
            for loan in self.loans:
                if loan.covers(column.field, rows):
                    return loan
            (loan := Loan(column, rows, self.cache.length, cause)).fill(self)
            self.loans.append(loan)
            return loan

    def lend_if_held(self, column: Column, cause: str) -> None:
        try:
            self.check_lent_memory()
        finally:
            self.loans = [loan for loan in self.loans if loan.is_addressed or loan.is_held()]
            for loan in self.loans:
                loan.may_change = True

    def check_lent_memory(self) -> None:
        with self._working():
            pass

    def fill_loans(self) -> None:
        for loan in self.loans:
            start = time.perf_counter()
            loan.fill(self)
            if self.costs is not None and len(loan.rows) == self.shape[0]:
                self.costs.note_sweep(loan.cause, self.shape, start)


class CachedRows:
    """One column, for an operator that names its rows. A `Loan` would need addresses for all."""

    def __init__(self, table: CachedTable, column: CachedColumn) -> None:
        self._table, self._field = table, column.field
        self.shape, self.device = column.geometry.shape, table.device

    def read(self, rows: Tensor) -> Tensor:
        require_memory(len(rows) * self._field.size, "Indexing an offloaded table")
        with self._table._working():
            return self._table.copy_rows(self._field, rows)

    def write(self, rows: Tensor, values: Tensor) -> None:
        with self._table._working(writes=True):
            if len(rows):
                self._table.put_changed(self._field, rows, values)
