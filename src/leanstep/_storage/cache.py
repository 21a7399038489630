"""A table's rows on disk, with those that were used last in memory."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leanstep._rows import out_of_range
from leanstep._storage import events
from leanstep._storage.budget import Budget
from leanstep._storage.directory import Directory
from leanstep._storage.events import Assign, CatchUp, Event, Field, Rows
from leanstep._storage.files import Bytes
from leanstep._storage.id_map import MOST_ROWS, NONE, IdMap, Int64s, distinct
from leanstep._storage.log import Log
from leanstep._storage.source import Source

# What a row in the cache takes besides its fields: its entry in the map, number, stamp and flag.
_BOOKKEEPING = 48

# A row is taken to have at most so many pieces of state, of 4 bytes for each of its elements.
_MOST_SLOTS = 4

# A log's segments have at most so many bytes, and at most this share of the cache's.
_LONGEST_SEGMENT, _SEGMENT_SHARE = 2**20, 16

_MOVED_AT_ONCE = 2**22  # bytes

#: How a record begins: its row, the number of events that it has been through, and its stamp.
_HEAD = np.dtype([("row", np.int64), ("seen", np.int32), ("stamp", np.int32)])


class _Records(NamedTuple):
    """A log whose records hold the same fields, each at its offset."""

    log: Log
    size: int
    offsets: dict[Field, int]

    def pack(self, rows: Rows, slots: Int64s, seen: int) -> Bytes:
        records = np.zeros((len(slots), self.size), np.uint8)
        head = _head_of(records)
        head["row"], head["seen"], head["stamp"] = rows.numbers[slots], seen, rows.stamps[slots]
        for field, offset in self.offsets.items():
            records[:, offset : offset + field.size] = rows.fields[field].take(slots, 0)
        return records

    def read(self, numbers: Int64s) -> tuple[Rows, Int64s]:
        """Return the rows in some ascending records, and how many events each has been through."""
        head = _head_of(records := self.log.read(numbers))
        fields = {f: records[:, at : at + f.size] for f, at in self.offsets.items()}
        return Rows(head["row"], fields, head["stamp"]), head["seen"].astype(np.int64)


def _head_of(records: Bytes) -> Any:
    return records[:, : _HEAD.itemsize].view(_HEAD)[:, 0]


def _aligned(count: int, size: int) -> Bytes:
    """Return rows that start at a cache line, and take no memory until they are written."""
    memory = np.zeros(count * size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][: count * size].reshape(count, size)


class RowCache:
    """Gives each row in use a *slot*, and writes the changed ones that lose theirs to a log.

    Args:
        directory: For its files.
        budget: That from which its memory comes.
        length: The table's number of rows.
        most_bytes: What it would take to hold the whole table.

    Attributes:
        slots: The rows in memory. Slot 0 is unused. It is replaced when the fields change.
        capacity: How many there can be.
        rows_read: How many it has had to get from disk.
        events: What has been done to every row and still matters, by number.
        event_count: The number of the next event.
    """

    def __init__(self, directory: Directory, budget: Budget, length: int, most_bytes: int) -> None:
        self.directory, self.length, self._budget = directory, length, budget
        self.events: dict[int, Event] = {}
        self._holders: weakref.WeakValueDictionary[Field, Any] = weakref.WeakValueDictionary()
        self._logs: dict[tuple[Field, ...], _Records] = {}
        self._clock = self.rows_read = self.event_count = self._last_written = 0
        budget.join(self, most_bytes)
        self._allocate()

    @staticmethod
    def most_bytes(length: int, weights: Field) -> int:
        state = _MOST_SLOTS * max(weights.size, 4 * weights.size // weights.dtype.itemsize)
        return 2 * length * (weights.size + state + _BOOKKEEPING)

    def _allocate(self) -> None:
        """Start with no row in memory, and room for the fields that anything still holds."""
        fields, self._version = list(self._holders), self._budget.version
        self._share = share = self._budget.share(self)
        self._segment = min(share // _SEGMENT_SHARE, _LONGEST_SEGMENT)
        self.row_size = sum(field.size for field in fields) + _BOOKKEEPING
        self.capacity = min(max((share - self._segment) // self.row_size, 1), MOST_ROWS)
        count = self.capacity + 1
        arrays = {field: _aligned(count, field.size) for field in fields}
        self.slots = Rows(np.zeros(count, np.int64), arrays, np.zeros(count, np.int32))
        self._map, self._is_changed = IdMap(), np.zeros(count, bool)
        self.events, self._used = events.needed(self.events, fields)
        self._last = NONE, NONE

    @property
    def slots_used(self) -> int:
        return self._map.top

    # Events

    def record(self, new: Sequence[Event], holders: Mapping[Field, Any] | None = None) -> None:
        """Do something to every row. A new field lasts as long as its holder."""
        self._write_back(np.flatnonzero(self._is_changed[: self._map.top]))
        self.events.update(enumerate(new, self.event_count))
        self.event_count += len(new)
        self._holders.update(holders or {})
        self._allocate()

    def note_caught_up(self, event: CatchUp) -> None:
        """Record an event that the rows in memory have been through already."""
        self.events[self.event_count] = event
        self.event_count += 1
        self.slots.stamps[: self._map.top] = 0
        self.events, self._used = events.needed(self.events, self.slots.fields)

    def undo(self, count: int, field: Field) -> bool:
        """Go back to the first `count` events, and drop a field, unless a row has changed since."""
        if self._last_written > count or self._is_changed[: self._map.top].any():
            return False
        self.events = {number: event for number, event in self.events.items() if number < count}
        self.event_count = count
        del self._holders[field]
        self._allocate()
        return True

    # Rows in memory

    def fit(self) -> None:
        """Make the cache anew, if fields have gone or its share of the budget has changed."""
        self.directory.check_process()
        if self._version != self._budget.version:
            self._version = self._budget.version
            if self._budget.share(self) < self._share:
                self.record([])
        if len(self._holders) != len(self.slots.fields):
            self.record([])

    def slots_of(
        self, caller: str, rows: Int64s, *, blank: bool = False
    ) -> tuple[Int64s | None, int]:
        """Bring rows into memory, and return the slot of each, and how many weren't there.

        There are no slots if the cache can't hold them all. Rows that will be wholly overwritten
        may come `blank`. The caller must not change `rows` or the slots.
        """
        if np.array_equal(rows, self._last[0]):  # A step has the ids of the lookup before it.
            return self._last[1], 0
        self._clock, self._last = self._clock + 1, (NONE, NONE)
        if self.length <= self.capacity or 2 * len(self._map) < self.capacity:
            slots, are_there = self._map.find(rows), False  # Recency matters only to evictions.
        else:
            slots, are_there = self._map.find_and_touch(rows, self._clock)
        misses = 0 if are_there else len(rows) - int(np.count_nonzero(slots))
        if misses and not self._bring(caller, rows, slots, blank):
            return None, misses
        self._last = rows, slots
        return slots, misses

    def _bring(self, caller: str, rows: Int64s, slots: Int64s, blank: bool) -> bool:
        """Fill in the slots that are 0, or return False if there are too few."""
        is_missing = slots == 0
        missing, places = np.unique(rows[is_missing], return_inverse=True)
        self.check(caller, missing)
        kept = distinct(slots[~is_missing]) if len(rows) > self.capacity else NONE
        if len(missing) + len(kept) > self.capacity:
            return False
        self._map.touch(slots, self._clock)
        parts = [Rows.blank(missing, self.slots.fields)] if blank else self._load(missing)
        self._evict(len(self._map) + len(missing) - self.capacity)
        given = self._map.add(missing, self._clock)
        self.slots.numbers[given] = missing
        for part in parts:
            self.slots.put(given[np.searchsorted(missing, part.numbers)], part)
        slots[is_missing] = given[places]
        return True

    def check(self, caller: str, rows: Int64s) -> None:
        """Raise `IndexError` if one of some ascending rows is out of range."""
        if len(rows) and (rows[0] < 0 or rows[-1] >= self.length):
            raise out_of_range(caller, int(rows[0] if rows[0] < 0 else rows[-1]), self.length)

    def mark_changed(self, slots: Int64s) -> None:
        self._is_changed[slots] = True

    def _evict(self, count: int) -> None:
        if count <= 0:
            return
        slots = self._map.evict(count, self._clock, self._clock)
        try:
            self._write_back(slots[self._is_changed[slots]])
        except BaseException:
            self._map.add(self.slots.numbers[slots], self._clock)  # Each gets its slot again.
            raise

    def _write_back(self, slots: Int64s) -> None:
        if not len(slots):
            return
        own, self._last_written = self._records(), self.event_count
        count = max(1, _MOVED_AT_ONCE // own.size)
        for part in np.split(slots, range(count, len(slots), count)):
            own.log.append(own.pack(self.slots, part, self.event_count))
            self._is_changed[part] = False
            for fields, other in list(self._logs.items()):
                if other is not own:
                    other.log.discard(self.slots.numbers[part])
                    if not len(other.log):
                        del self._logs[fields]

    def _records(self) -> _Records:
        """Return the log that takes rows with the present fields."""
        if (fields := tuple(self.slots.fields)) not in self._logs:
            *offsets, end = np.cumsum([_HEAD.itemsize, *(field.size for field in fields)]).tolist()
            log = Log(self.directory.new_file("rows"), size := end + -end % 8, self._segment)
            self._logs[fields] = _Records(log, size, dict(zip(fields, offsets, strict=True)))
        return self._logs[fields]

    def grow(self, length: int) -> None:
        """Lengthen the table, or raise if the disk has no room for it."""
        self._records().log.reserve(length)
        self.length = length

    # Rows on disk

    def _load(self, rows: Int64s) -> list[Rows]:
        """Read ascending rows that have no slot. They come in several parts, each in any order."""
        parts, self.rows_read = [], self.rows_read + len(rows)
        for records in self._logs.values():
            numbers = records.log.find(rows)
            if len(found := np.sort(numbers[numbers >= 0])):
                parts.append(self._up_to_date(*records.read(found)))
                rows = rows[numbers < 0]
        if len(rows):
            parts.append(self._up_to_date(Rows.blank(rows, ()), np.zeros_like(rows)))
        return parts

    def _up_to_date(self, rows: Rows, seen: Int64s) -> Rows:
        if seen.min() == self.event_count:
            return rows
        order = np.argsort(seen, kind="stable")
        ordered = Rows.blank(rows.numbers[order], self._used)
        ordered.put(slice(None), rows, order)
        events.bring_up_to_date(ordered, seen[order], self.events)
        return ordered

    def copy(self, rows: Int64s, fields: Collection[Field]) -> Rows:
        """Return a copy of some ascending rows. That writes nothing, so a full disk allows it."""
        self.directory.check_process()
        copied, slots = Rows.blank(rows, fields), self._map.find(rows)
        copied.put(slots > 0, self.slots, slots[slots > 0])
        for part in self._load(rows[slots == 0]):
            copied.put(np.searchsorted(rows, part.numbers), part)
        return copied

    def prefetch(self, rows: Int64s) -> None:
        rows = distinct(rows[self._map.find(rows) == 0])
        rows = rows[(rows >= 0) & (rows < self.length)]
        for records in self._logs.values():
            numbers = records.log.find(rows)
            records.log.prefetch(numbers[numbers >= 0])
            rows = rows[numbers < 0]
        if (source := self.source) is not None:
            source.prefetch(rows[rows < source.shape[0]])

    @property
    def source(self) -> Source | None:
        """Where the rows that were never touched still come from."""
        values = (event.value for event in self.events.values() if isinstance(event, Assign))
        return next((value for value in values if isinstance(value, Source)), None)

    def touched_rows(self) -> Int64s:
        """Return, in ascending order, the rows that aren't what the events alone make of them."""
        changed = self.slots.numbers[np.flatnonzero(self._is_changed[: self._map.top])]
        return distinct(changed, *(records.log.rows() for records in self._logs.values()))
