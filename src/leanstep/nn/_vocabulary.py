"""Which ids have a row: admission by count, and eviction by size and by idleness."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leanstep._storage.growing import with_room
from leanstep._storage.id_map import MOST_ROWS, NONE, IdMap, Int64s, distinct

#: The clock counts steps in its high bits, and the step's training lookups in these low ones.
LOOKUP_BITS = 24

#: So many waiting ids are remembered, or as many as there are admitted ones, if those are more.
LEAST_WAITING = 2**20


class Limits(NamedTuple):
    max_rows: int | None
    min_count: int
    max_idle: int | None

    @property
    def most_rows(self) -> int:
        return MOST_ROWS if self.max_rows is None else min(self.max_rows, MOST_ROWS)


class Admission(NamedTuple):
    """The ids that a lookup admitted, their rows, and the ids that made room."""

    ids: Int64s
    rows: Int64s
    evicted: Int64s


class Vocabulary:
    """The ids that have a row, and those that wait for one. It knows nothing of rows' contents.

    Attributes:
        admitted: The ids that have a row in the table.
        waiting: The ids that have been seen too seldom, each with a row in `counts`.
        is_frozen: Whether the last lookup with gradients on was in `eval()` mode.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits, self.clock, self.is_frozen = limits, 0, False
        self.admitted, self.waiting = IdMap(), IdMap()
        self.counts = np.zeros(1, np.int64)

    def use(self, ids: Int64s) -> tuple[Int64s, bool]:
        """Return each id's row or 0, and whether all have one. If so, they count as trained."""
        self.clock += 1  # First, so that no row is ever ahead of the clock.
        rows, are_known = self.admitted.find_and_touch(ids, self.clock)
        if are_known:
            self.is_frozen = False
        else:
            self.clock -= 1
        return rows, are_known

    def admit(
        self,
        caller: str,
        ids: Int64s,
        rows: Int64s,
        occurrences: Int64s | None,
        busy: Callable[[], Int64s],
        reserve: Callable[[int], None],
    ) -> Admission:
        """Like `use`, but first count the ids without a row, and admit those that have earned one.

        Nothing has changed if this raises.

        Args:
            caller: The name to put in messages.
            ids: The ids, which may repeat.
            rows: What `admitted.find` gave for them. New rows are filled in.
            occurrences: How many times each entry counts, if not once.
            busy: Returns the rows that have a gradient pending. They are not given to other ids.
            reserve: Makes the table at least so many rows long.
        """
        missing = np.flatnonzero(rows == 0)
        strangers, places = np.unique(ids[missing], return_inverse=True)
        ready = np.ones(len(strangers), bool)
        if self.limits.min_count > 1:
            seats = self.waiting.find(strangers)
            weights = None if occurrences is None else occurrences[missing]
            counts = self.counts[seats] + np.bincount(places, weights).astype(np.int64)
            ready = counts >= self.limits.min_count
        new_ids = strangers[ready]
        pinned = busy() if len(new_ids) else NONE
        excess = self._excess(caller, len(new_ids), rows, pinned)
        top = self.admitted.top_after(len(new_ids), excess, pinned)
        self.admitted.reserve(top)
        reserve(top)

        self.clock, self.is_frozen = self.clock + 1, False
        self.admitted.touch(rows, self.clock)
        now, evicted = self.clock, NONE
        if excess:
            evicted = self.admitted.ids[self.admitted.evict(excess, now, now, pinned)]
        given = np.zeros_like(strangers)
        given[ready] = new_rows = self.admitted.add(new_ids, now, pinned)
        rows[missing] = given[places]
        if self.limits.min_count > 1:
            self.waiting.remove(seats[ready & (seats > 0)])
            self._count(strangers[~ready], counts[~ready], now)
            self._trim_waiting()
        return Admission(new_ids, new_rows, evicted)

    def check_room(self, caller: str, ids: Int64s, busy: Int64s) -> None:
        """Raise if `admit` would for want of room, and change nothing."""
        if len(ids) + len(busy) > self.limits.most_rows:
            rows = self.admitted.find(ids)
            strangers, counts = np.unique(ids[rows == 0], return_counts=True)
            counts += self.counts[self.waiting.find(strangers)] * (self.limits.min_count > 1)
            if added := int(np.count_nonzero(counts >= self.limits.min_count)):
                self._excess(caller, added, rows, busy)

    def _excess(self, caller: str, added: int, rows: Int64s, busy: Int64s) -> int:
        """Tell how many rows must go for `added` to come, if `rows` and `busy` all stay."""
        most = self.limits.most_rows
        excess = max(0, len(self.admitted) + added - most)
        if excess and len(rows) + len(busy) > most:
            needed = added + np.count_nonzero(self.admitted.last_used[distinct(rows, busy)])
            if needed > most:
                raise RuntimeError(
                    f"{caller}: this step needs rows for {needed} ids, counting those whose "
                    f"gradient is pending, but max_rows leaves room for {most}. Raise max_rows, "
                    "take smaller steps, or look up under no_grad() what isn't to be trained. "
                    "Nothing was changed."
                )
        return excess

    def _count(self, ids: Int64s, counts: Int64s, times: int | Int64s) -> None:
        seats = _place(self.waiting, ids, times)[0]
        self.counts = with_room(self.counts, self.waiting.top)
        self.counts[seats] = counts

    def _trim_waiting(self) -> None:
        excess = len(self.waiting) - max(LEAST_WAITING, len(self.admitted))
        self.waiting.evict(excess, self.clock + 1, self.clock + 1)

    def step(self, count: int) -> Int64s:
        """Count steps of the optimizer, and return the ids that have now been idle too long."""
        if self.is_frozen and not self.clock % 2**LOOKUP_BITS:
            return NONE  # These steps made no id recent, so even the ids that they train would go.
        steps = (self.clock >> LOOKUP_BITS) + count
        self.clock = steps << LOOKUP_BITS
        if self.limits.max_idle is None or steps <= self.limits.max_idle:
            return NONE
        before = (steps - self.limits.max_idle) << LOOKUP_BITS
        return self.admitted.ids[self.admitted.evict(MOST_ROWS, before, self.clock + 1)]

    def trim(self) -> Int64s:
        """After loading, keep what fits. Return the ids that lost their rows."""
        excess = len(self.admitted) - self.limits.most_rows
        evicted = self.admitted.evict(excess, self.clock + 1, self.clock + 1)
        self._trim_waiting()
        return self.admitted.ids[evicted]

    def remove(self, ids: Int64s) -> None:
        """Forget all about some ids."""
        self.waiting.remove(_rows_of(self.waiting, ids))
        self.admitted.remove(_rows_of(self.admitted, ids))

    def clear(self, keep: Int64s, busy: Int64s) -> None:
        """Forget the clock, all counts, and every id but those in `keep`."""
        admitted = self.admitted
        rows = np.setdiff1d(admitted.live_rows(), distinct(admitted.find(keep)), assume_unique=True)
        admitted.remove(rows)
        if not len(admitted) and not len(busy):  # Rows will be given out in order again.
            self.admitted = IdMap()
        self.clock, self.is_frozen, self.waiting = 0, False, IdMap()

    def restore(
        self, ids: Int64s, times: Int64s, busy: Int64s, reserve: Callable[[int], None]
    ) -> tuple[Int64s, Int64s]:
        """Admit distinct ids as last used at given times. Return their rows, and the new ones."""
        reserve(self.admitted.top_after(int(np.sum(self.admitted.find(ids) == 0)), 0, busy))
        self.waiting.remove(_rows_of(self.waiting, ids))
        self.admitted.forget_order()
        return _place(self.admitted, ids, times, busy)

    def checksum(self) -> int:
        """Return a number that differs if another vocabulary could give out other rows."""
        admitted, total = self.admitted, zlib.crc32(str(self.clock).encode())
        columns = (admitted.ids[: admitted.top], admitted.last_used[: admitted.top])
        for array in (*columns, admitted.free_rows(), self.list_waiting()):
            total = zlib.crc32(array.tobytes(), total)
        return total

    def list_waiting(self, since: int = 0) -> Int64s:
        """Return the id, count and time of each waiting id that was seen after `since`."""
        seats = np.flatnonzero(self.waiting.last_used > since)
        columns = (self.waiting.ids, self.counts, self.waiting.last_used)
        return np.stack([column[seats] for column in columns], axis=1)

    def restore_waiting(self, lines: Int64s, clock: int) -> None:
        """Merge in what `list_waiting` gave, and set the clock."""
        self.clock = clock
        self.admitted.forget_order()
        if self.limits.min_count > 1:  # Otherwise no id waits, and `admit` ignores the counts.
            lines = lines[self.admitted.find(lines[:, 0].copy()) == 0]
            self._count(*lines.T.copy())
            self.waiting.forget_order()


def _place(
    id_map: IdMap, ids: Int64s, times: int | Int64s, busy: Int64s = NONE
) -> tuple[Int64s, Int64s]:
    """Find or add distinct ids, and set their times. Return their rows, and the new ones."""
    rows = id_map.find(ids)
    missing = rows == 0
    rows[missing] = new_rows = id_map.add(ids[missing], 1, busy)
    id_map.last_used[rows] = times
    return rows, new_rows


def _rows_of(id_map: IdMap, ids: Int64s) -> Int64s:
    """Return the distinct rows of those ids that have one."""
    rows = id_map.find(ids)
    return distinct(rows[rows > 0])
