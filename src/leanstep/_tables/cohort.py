"""Tables that step together, with one history and one launch."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor

from leanstep._backends.base import Backend, Backlog, Columns, Groups
from leanstep._history import History, Replay
from leanstep._rules.rule import Idle
from leanstep._rules.tape import Update
from leanstep._tables.changes import Skipped
from leanstep._tables.snapshot import Snapshot
from leanstep._tables.storage import Storage

_T = TypeVar("_T", bound="Member")

# A bigger table gets a longer history, so that few of its rows grow too old in any one step.
_ROWS_PER_ENTRY, _SHORTEST_HISTORY, _LONGEST_HISTORY = 64, 2**10, 2**17

# Every row is replayed once in so many steps. The arithmetic is the same whenever it is done. More
# often would cost more memory traffic, and less often would make lookups and sweeps stall.
_REPLAY_ROUND = 128

# Old rows with a closed form are looked for once in so many steps, to spread a launch's overhead.
_STEPS_BETWEEN_CHECKS = 16


def record(history: Any, skipped: Skipped) -> None:
    """Add a step to a `History` or a `Replay`."""
    if isinstance(skipped.effect, Idle):
        history.advance(skipped.effect)
    else:
        history.advance(skipped.effect, skipped.steps)


class Member:
    """A table, as far as its cohort knows it.

    Attributes:
        columns: Its memory.
        backend: What works on its rows.
        behind: Whether any row may be behind. If so, the `cohort` has the steps that it missed.
        snapshot: What a background save is reading. It must be told before any row is written.
    """

    columns: Columns
    backend: Backend
    storage: Storage
    behind = False
    cohort: "Cohort | None" = None
    snapshot: Snapshot | None = None

    @property
    def rows_in_memory(self) -> range:
        return range(self.columns.rows)

    def note_skipped(self, skipped: Skipped) -> None:
        """Hear of a step that has been added to its history."""

    def note_swept(self, backlog: Backlog) -> None:
        """Hear that all its rows in memory have caught up with a backlog."""

    def clear_stamps(self) -> None:
        """Give every row the stamp 0."""
        columns = self.columns
        with torch.inference_mode(False):  # They are written later, in any mode.
            if hasattr(columns, "stamps"):
                columns.stamps.zero_()
            else:
                rows, device = (columns.rows,), columns.device
                columns.stamps = self.storage.zeros("stamps", rows, torch.int32, device)


_cohort, _behind, _columns = map(attrgetter, ("cohort", "behind", "columns"))


class Cohort:
    """Tables of one kind that have missed the same steps since they were last all current.

    It doesn't list them, so that each can be freed by itself. Whoever steps them names them all.

    Attributes:
        size: How many tables took its latest step, and haven't left since.
        backlog: The steps missed, or None before the first.
    """

    def __init__(self, tables: Sequence[Member], backlog: Backlog | None = None) -> None:
        self.size, self.backlog = len(tables), backlog
        self._round: dict[int, int] = {}  # each table's rows when the round of checks began
        for table in tables:
            if table.cohort is not None:
                table.cohort.size -= 1
            table.cohort = self

    @staticmethod
    def gather(tables: list[_T]) -> list[tuple["Cohort", list[_T]]]:
        """Sort tables that are about to take one step into cohorts that hold no others.

        A table that sits the step out keeps its cohort, and the rest take a copy of the history.
        """
        usual, count = tables[0].cohort, len(tables)
        if usual and usual.size == count == list(map(_cohort, tables)).count(usual):
            return [(usual, tables)]
        parts: dict[Cohort | None, list[_T]] = {}
        for table in tables:
            parts.setdefault(table.cohort, []).append(table)
        cohorts, current = [], []
        for old, members in parts.items():
            if old is None or not any(map(_behind, members)):
                current += members
            else:
                cohorts.append((old if old.size == len(members) else old._fork(members), members))
        return [*cohorts, (Cohort(current), current)] if current else cohorts

    def _fork(self, tables: Sequence[Member]) -> "Cohort":
        assert self.backlog is not None
        other = Cohort(tables, self.backlog._replace(history=self.backlog.history.copy()))
        other._round = self._round
        return other

    def step(
        self,
        tables: Sequence[Member],
        update: Update | None,
        skipped: Skipped,
        groups: Groups,
        values: Sequence[Tensor],
    ) -> None:
        """Update the listed rows of all its tables, and note that every other has missed a step."""
        if not self._continues_with(tables, skipped):
            self._restart(tables, skipped)
        self._retire_old_rows(tables)
        assert self.backlog is not None
        history, columns = self.backlog.history, list(map(_columns, tables))
        for number, table in enumerate(tables):
            if table.snapshot is not None:
                table.snapshot.before_step(groups.ids(number))
            table.behind = True
        for own in columns if columns[0].seed_source is not None else ():
            own.choose_noise(skipped.steps)
        stamp = history.following
        try:
            if update is not None:
                tables[0].backend.step_rows(update, columns, groups, values, self.backlog)
            record(history, skipped)
        except BaseException:
            stamped = (own.stamps[groups.ids(i)[:1]] == stamp for i, own in enumerate(columns))
            if history.now != stamp and any(map(torch.any, stamped)):  # The rows were written.
                record(history, skipped)
            raise
        finally:
            if history.now == stamp:  # A table on disk has a cohort to itself.
                tables[0].note_skipped(skipped)

    def _continues_with(self, tables: Sequence[Member], skipped: Skipped) -> bool:
        if self.backlog is None or self.backlog.catch_up is not skipped.catch_up:
            return False
        history: Any = self.backlog.history  # Equal catch-ups go with one kind of history.
        return any(map(_behind, tables)) and history.accepts(skipped.effect)

    def _restart(self, tables: Sequence[Member], skipped: Skipped) -> None:
        """Start afresh, so that a run rounds after a checkpoint just as its resumed copy does."""
        self.flush([table for table in tables if table.behind])
        leader, history = tables[0], self.backlog and self.backlog.history
        size = 1 << (max(t.columns.rows for t in tables) // _ROWS_PER_ENTRY).bit_length()
        size = min(max(size, _SHORTEST_HISTORY), _LONGEST_HISTORY)
        if leader.storage.on_disk:
            size = _SHORTEST_HISTORY
        elif any(table.storage.grows for table in tables):
            size = _LONGEST_HISTORY
        averaged = isinstance(skipped.effect, Idle) and skipped.effect.decay is not None
        if not isinstance(skipped.effect, Idle):
            longest = None if leader.storage.on_disk else 2 * _REPLAY_ROUND + 1
            history = Replay(skipped.effect.tape, longest)
        # An average takes steps of which no back end hears, so a mirror could miss the restart.
        elif (
            isinstance(history, History)
            and history.size == size
            and not (averaged or history.averaged)
        ):
            history.restart()
        else:
            history = History(size, double=leader.columns.dtype is torch.float64, averaged=averaged)
        for table in tables:
            table.clear_stamps()
        self.backlog = Backlog(history, skipped.catch_up)

    def _retire_old_rows(self, tables: Sequence[Member]) -> None:
        """Keep every stamp within the history, without ever stalling for a whole table.

        A slice of the rows is checked at a time. With a closed form, a round of such checks takes a
        quarter of the history, and catches up rows that are older than half of it.
        """
        assert self.backlog is not None
        history = self.backlog.history
        if tables[0].storage.on_disk:  # A round would read the whole file, so the history grows.
            if isinstance(history, History) and history.steps + 2 >= history.size:
                self.backlog = self.backlog._replace(history=history.copy(2 * history.size))
            return
        replays = isinstance(history, Replay)
        length, min_age = (_REPLAY_ROUND, 1) if replays else (history.size // 4, history.size // 2)
        stride = 1 if replays else _STEPS_BETWEEN_CHECKS
        if history.steps < min_age or history.steps % stride:
            return
        phase, parts = (history.steps - min_age) % length, []
        if phase == 0:
            self._round = {id(table): table.columns.rows for table in tables}
        for table in tables:
            rows = self._round[id(table)]
            parts.append(range(rows * phase // length, rows * (phase + stride) // length))
            if table.snapshot is not None:
                first, stamps = parts[-1].start, table.columns.stamps
                ages = (history.now - stamps[first : parts[-1].stop]) % history.size
                table.snapshot.before_catch_up(first + (ages >= min_age).nonzero()[:, 0])
        if any(parts):
            tables[0].backend.catch_up_rows(
                list(map(_columns, tables)), self.backlog, parts, min_age
            )

    def flush(self, tables: Sequence[Member]) -> None:
        """Bring every row of some of the tables up to date."""
        if tables and self.backlog is not None:
            for snapshot in filter(None, (table.snapshot for table in tables)):
                snapshot.before_catch_up(None)
            columns, rows = list(map(_columns, tables)), [t.rows_in_memory for t in tables]
            tables[0].backend.catch_up_rows(columns, self.backlog, rows)
            for table in tables:
                table.behind = False
                table.note_swept(self.backlog)

    def stamp(self, table: Member, rows: Tensor | slice) -> None:
        """Mark some of a table's rows as current."""
        if self.backlog is not None:
            table.columns.stamps[rows] = self.backlog.history.now
