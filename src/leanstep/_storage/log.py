"""A file of records, one for each of some rows, that is only ever written in long runs.

The file is cut into *segments*. Records collect in memory until they fill one, and a row's new
record leaves its old one dead. When the file is large enough, the next segment is the one with the
fewest live records, which move to its front. So the file stays under twice its live records, and
cleaning costs each write a fixed share, with no pause.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from leanstep._storage.files import Bytes, File
from leanstep._storage.growing import with_room
from leanstep._storage.id_map import IdMap, Int64s

_PAGE = 4096

# The file grows while it has fewer than so many records for each live one. A segment is not
# cleaned while more than this share of it is live.
_MOST_RECORDS, _MOST_LIVE = 1.75, 0.55
_CLEANED_SOON = 4


class Log:
    """Holds records of `size` bytes, each of which begins with its row as an int64.

    Args:
        file: An empty file.
        size: A multiple of 8.
        buffer: About the bytes in a segment.
    """

    def __init__(self, file: File, size: int, buffer: int) -> None:
        self._file, self._size, self._length = file, size, max(1, buffer // size)
        # A write of whole pages spares the system from reading those at its ends.
        unit = _PAGE if buffer >= 16 * _PAGE else 8
        self._segment = np.zeros(-(-self._length * size // unit) * unit, np.uint8)
        self._records = self._segment[: self._length * size].reshape(self._length, size)
        self._open, self._filled, self._count = 0, 0, 1
        self._live = np.zeros(1, np.int32)  # for each segment
        self._map = IdMap()  # Its time of last use serves as a record's number, counted from 1.

    def __len__(self) -> int:
        return len(self._map)

    def rows(self) -> Int64s:
        return self._map.ids[self._map.live_rows()]

    def find(self, rows: Int64s) -> Int64s:
        """Return the number of each row's record, or -1."""
        return self._map.last_used[self._map.find(rows)] - 1

    def _offsets(self, numbers: Int64s) -> Int64s:
        segments, places = np.divmod(numbers, self._length)
        return segments * len(self._segment) + places * self._size

    def read(self, numbers: Int64s) -> Bytes:
        """Return the records with some ascending numbers."""
        out, first = np.empty((len(numbers), self._size), np.uint8), self._open * self._length
        start, stop = np.searchsorted(numbers, [first, first + self._length])
        out[start:stop] = self._records[numbers[start:stop] - first]
        for part in (slice(0, start), slice(stop, None)):
            if len(numbers[part]):
                self._file.read(self._offsets(numbers[part]), self._size, out[part])
        return out

    def prefetch(self, numbers: Int64s) -> None:
        self._file.prefetch(self._offsets(np.sort(numbers)), self._size)

    def append(self, records: Bytes) -> None:
        """Take the records of distinct rows. If this raises, it may have taken some."""
        while len(records):
            if self._filled == self._length:
                self._open_another()
            room = self._length - self._filled
            self._add(records[:room])
            records = records[room:]

    def _add(self, records: Bytes) -> None:
        rows, count = _rows_of(records), len(records)
        self._records[self._filled : self._filled + count] = records
        marks = self._open * self._length + self._filled + 1 + np.arange(count)
        entries = self._map.find(rows)
        is_known = entries > 0
        self._bury(entries[is_known])
        self._map.last_used[entries[is_known]] = marks[is_known]
        self._map.add(rows[~is_known], marks[~is_known])
        self._live[self._open] += count
        self._filled += count

    def _bury(self, entries: Int64s) -> None:
        np.subtract.at(self._live, (self._map.last_used[entries] - 1) // self._length, np.int32(1))

    def discard(self, rows: Int64s) -> None:
        entries = self._map.find(rows)
        self._bury(entries := entries[entries > 0])
        self._map.remove(entries)

    def _open_another(self) -> None:
        with self._explained():
            self._file.write(self._open * len(self._segment), self._segment)
        emptiest = int(self._live[: self._count].argmin())
        live = self._live[emptiest]
        may_grow = (self._count + 1) * self._length <= _MOST_RECORDS * len(self)
        if live > _MOST_LIVE * self._length or (live and may_grow):
            self._live = with_room(self._live, self._count + 1)
            self._open, self._filled, self._count = self._count, 0, self._count + 1
            return
        numbers = emptiest * self._length + np.arange(self._length if live else 0)
        records = self.read(numbers)
        self._open, self._filled = emptiest, 0
        if live:
            self._add(records[self.find(_rows_of(records)) == numbers])
            # The next to be cleaned can be read while this one fills.
            soon = np.argpartition(self._live[: self._count], min(_CLEANED_SOON, self._count - 1))
            starts = np.sort(soon[:_CLEANED_SOON]) * len(self._segment)
            self._file.prefetch(starts, len(self._segment))

    def reserve(self, count: int) -> None:
        """Have the disk set aside the room for so many records."""
        with self._explained():
            self._file.reserve(count * self._size)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"{error.strerror}: a table can't write its rows to {self._file.path.parent}. It "
                "has lost none, but a load or an edit may be only partly done. Free some space "
                "there and try again, or save to another disk",
            ) from None


def _rows_of(records: Bytes) -> Int64s:
    return records.view(np.int64)[:, 0].copy()
