"""The bytes that one load reads, kept within its reach though a save removes their files."""

import contextlib
import mmap
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, NamedTuple

from leanstep._checkpoint.location import Local, Location
from leanstep._checkpoint.manifest import damaged

_MOST_OPEN_FILES, _LONGEST_REQUEST, _REQUESTS_AT_ONCE = 256, 2**23, 8

# Files are mapped a window at a time, so that they hardly add to the resident memory.
_WINDOW = 2**24

#: A block's numbers start at a multiple of the first. Linux caches what is written in multiples of
#: the second in huge pages, which are mapped in a fraction of the time.
ALIGNMENT, HUGE_PAGE = 64, 2**21


class Extent(NamedTuple):
    """A run of bytes in one of a part's files."""

    file: str
    start: int
    length: int
    checksum: int | None  # None in format 1, which has one for each file instead


@contextlib.contextmanager
def needing(file: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise damaged(file, "is missing") from error


def check_length(file: Location, found: int | None, length: int) -> None:
    if found != length:
        fault = f"has {found} bytes, not the {length} that were saved"
        raise damaged(file, "is missing" if found is None else fault)


class Reader(contextlib.ExitStack):
    """Holds local files open. Extents of others, or of too many, are copied to a temporary file."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[tuple[Location, str], IO[bytes]] = {}
        self._copies: IO[bytes] | None = None
        self._copied: dict[tuple[Location, Extent], int] = {}
        self._window: tuple[IO[bytes] | None, int, memoryview] = None, 0, memoryview(b"")
        self.callback(delattr, self, "_window")

    def hold(self, directory: Location, extents: Iterable[Extent]) -> None:
        """Make sure of some extents of a part."""
        new = [e for e in extents if e.length and (directory, e) not in self._copied]
        for run in _runs(sorted(new, key=lambda extent: extent[:3])):
            if (key := (directory, run[0].file)) not in self._open:
                with needing(file := directory / run[0].file):
                    if isinstance(file, Local) and len(self._open) < _MOST_OPEN_FILES:
                        self._open[key] = self.enter_context(file.path.open("rb"))
                    else:
                        shift = self._copy(file, run[0].start, run[-1].start + run[-1].length)
                        self._copied |= {(directory, e): e.start + shift for e in run}

    def _copy(self, file: Location, start: int, end: int) -> int:
        """Copy some of a file's bytes, and return how much further on they lie in the copy."""
        copies = self._copies = self._copies or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shift, lock = copies.seek(0, os.SEEK_END) - start, threading.Lock()
        shift += -shift % ALIGNMENT

        def fetch(first: int) -> None:
            content = file.read(first, last := min(first + _LONGEST_REQUEST, end))
            check_length(file, len(content), last - first)
            with lock:
                copies.seek(first + shift)
                copies.write(content)

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(fetch, range(start, end, _LONGEST_REQUEST)))
        copies.flush()
        return shift

    def view(self, directory: Location, extent: Extent) -> memoryview:
        """Map an extent into memory, for as long as the view lives."""
        if not extent.length:
            return memoryview(b"")
        if (stream := self._open.get((directory, extent.file))) is None:
            self.hold(directory, [extent])
            stream = self._open.get((directory, extent.file), self._copies)
        assert stream is not None
        start = self._copied[directory, extent] if stream is self._copies else extent.start
        end, (source, first, window) = start + extent.length, self._window
        if source is not stream or start < first or end > first + len(window):
            first, descriptor = start - start % HUGE_PAGE, stream.fileno()
            last = min(max(first + _WINDOW, end + -end % HUGE_PAGE), os.fstat(descriptor).st_size)
            window = memoryview(
                mmap.mmap(descriptor, last - first, access=mmap.ACCESS_COPY, offset=first)
            )
            self._window = stream, first, window
        return window[start - first : end - first]


def _runs(extents: list[Extent]) -> list[list[Extent]]:
    """Group sorted extents that follow each other without a gap."""
    runs: list[list[Extent]] = []
    end = None
    for extent in extents:
        if (extent.file, extent.start) != end:
            runs.append([])
        runs[-1].append(extent)
        end = extent.file, extent.start + extent.length
    return runs
