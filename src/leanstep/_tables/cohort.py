"""Tables that step together, with one history and one launch."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._backends.base import Backlog, Groups
from leanstep._history import History, Replay
from leanstep._rules.rule import Idle
from leanstep._rules.tape import Update
from leanstep._tables.changes import Skipped

if TYPE_CHECKING:
    from leanstep._tables.table import Table

# A bigger table gets a longer history, so that few of its rows grow too old in any one step.
_ROWS_PER_ENTRY, _SHORTEST_HISTORY, _LONGEST_HISTORY = 64, 2**10, 2**17

# Every row is replayed once in so many steps. The arithmetic is the same whenever it is done. More
# often would cost more memory traffic, and less often would make lookups and sweeps stall.
_REPLAY_ROUND = 128

# Old rows with a closed form are looked for once in so many steps, to spread a launch's overhead.
_STEPS_BETWEEN_CHECKS = 16


def _record(history: Any, skipped: Skipped) -> None:
    if isinstance(skipped.effect, Idle):
        history.advance(skipped.effect)
    else:
        history.advance(skipped.effect, skipped.steps)


class Cohort:
    """The tables are of one kind, and have missed the same steps since they were last all current.

    Attributes:
        backlog: Those steps, or None before the first.
    """

    def __init__(self, tables: list["Table"], backlog: Backlog | None = None) -> None:
        self.tables, self.backlog = tables, backlog
        self._round: dict[int, int] = {}  # each table's rows when the round of checks began
        for table in tables:
            table.cohort = self

    @staticmethod
    def gather(tables: list["Table"]) -> list["Cohort"]:
        """Return cohorts that hold these tables, which are about to take one step, and no others.

        A table that sits the step out parts from the rest of its cohort.
        """
        if (usual := tables[0].cohort) is not None and usual.tables == tables:
            return [usual]
        parts: dict[Cohort | None, list[Table]] = {}
        for table in tables:
            parts.setdefault(table.cohort, []).append(table)
        cohorts: list[Cohort] = []
        for old, members in parts.items():
            if old is None:
                continue
            staying = [table for table in old.tables if table not in members]
            if not any(table.behind for table in members):
                old.tables = staying
            elif staying:
                old.tables = staying
                cohorts.append(old.fork(members))
            else:
                cohorts.append(old)
        current = [table for table in tables if table.cohort not in cohorts]
        return [*cohorts, Cohort(current)] if current else cohorts

    def fork(self, tables: list["Table"]) -> "Cohort":
        """Return a cohort of tables that are leaving this one, with a copy of the history."""
        assert self.backlog is not None
        other = Cohort(tables, self.backlog._replace(history=self.backlog.history.copy()))
        other._round = self._round
        return other

    def step(
        self, update: Update | None, skipped: Skipped, groups: Groups, values: Sequence[Tensor]
    ) -> None:
        """Update the listed rows, and note that every other row has missed a step."""
        tables = self.tables
        if not self._continues_with(skipped):
            self._restart(skipped)
        self._retire_old_rows()
        assert self.backlog is not None
        history = self.backlog.history
        for table in tables:
            table.behind = True
            table.choose_noise(skipped.steps)
        stamp = history.following
        try:
            if update is not None:
                columns = [table.columns for table in tables]
                tables[0].by_row.step_rows(update, columns, groups, values, self.backlog)
            _record(history, skipped)
        except BaseException:
            stamped = (t.columns.stamps[groups.ids(i)[:1]] == stamp for i, t in enumerate(tables))
            if history.now != stamp and any(map(torch.any, stamped)):  # The rows were written.
                _record(history, skipped)
            raise

    def _continues_with(self, skipped: Skipped) -> bool:
        if self.backlog is None or self.backlog.catch_up is not skipped.catch_up:
            return False
        history: Any = self.backlog.history  # Equal catch-ups go with one kind of history.
        return any(table.behind for table in self.tables) and history.accepts(skipped.effect)

    def _restart(self, skipped: Skipped) -> None:
        """Start afresh, so that a run rounds after a checkpoint just as its resumed copy does."""
        self.flush([table for table in self.tables if table.behind])
        leader, history = self.tables[0], self.backlog and self.backlog.history
        size = 1 << (max(t.columns.rows for t in self.tables) // _ROWS_PER_ENTRY).bit_length()
        size = (
            _LONGEST_HISTORY if leader.home else min(max(size, _SHORTEST_HISTORY), _LONGEST_HISTORY)
        )
        if not isinstance(skipped.effect, Idle):
            history = Replay(skipped.effect.tape, None if self._on_disk else 2 * _REPLAY_ROUND + 1)
        elif isinstance(history, History) and history.size == size:
            history.restart()
        else:
            history = History(size, double=leader.columns.dtype is torch.float64)
        for table in self.tables:
            table.clear_stamps()
        self.backlog = Backlog(history, skipped.catch_up)

    @property
    def _on_disk(self) -> bool:
        home = self.tables[0].home
        return home is not None and home.on_disk

    def _retire_old_rows(self) -> None:
        """Keep every stamp within the history, without ever stalling for a whole table.

        A slice of the rows is checked at a time. With a closed form, a round of such checks takes a
        quarter of the history, and catches up rows that are older than half of it.
        """
        assert self.backlog is not None
        history = self.backlog.history
        if self._on_disk:  # A round would read the whole file, so the history grows instead.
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
            self._round = {id(table): table.columns.rows for table in self.tables}
        for table in self.tables:
            rows = self._round[id(table)]
            parts.append(range(rows * phase // length, rows * (phase + stride) // length))
        if any(parts):
            columns = [table.columns for table in self.tables]
            self.tables[0].by_row.settle_rows(columns, self.backlog, parts, min_age)

    def flush(self, tables: Sequence["Table"]) -> None:
        """Bring every row of some of the tables up to date."""
        if tables and self.backlog is not None:
            columns = [table.columns for table in tables]
            tables[0].by_row.settle_rows(columns, self.backlog, [range(c.rows) for c in columns])
            for table in tables:
                table.behind = False

    def stamp(self, table: "Table", rows: Tensor | slice) -> None:
        """Mark some of a table's rows as current."""
        if self.backlog is not None:
            table.columns.stamps[rows] = self.backlog.history.now
