"""The bytes that one load reads, kept within its reach though a save removes their files."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from leanstep._checkpoint.location import Local, Location, Remote
from leanstep._checkpoint.manifest import damaged

_MOST_OPEN_FILES, _LONGEST_REQUEST = 128, 2**25

# Files are mapped a window at a time, so that they hardly add to the resident memory.
_WINDOW, _HUGE_PAGE = 2**24, 2**21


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
    """Holds local files open, and downloads the extents of others into one temporary file."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[Location, IO[bytes]] = {}
        self._downloads: IO[bytes] | None = None
        self._downloaded: dict[tuple[Location, Extent], int] = {}
        self._window: tuple[object, int, memoryview] = None, 0, memoryview(b"")
        self.callback(delattr, self, "_window")

    def hold(self, directory: Location, extents: Iterable[Extent]) -> None:
        """Make sure of some extents of a part."""
        if isinstance(directory, Remote):
            new = {extent for extent in extents if (directory, extent) not in self._downloaded}
            for run in _runs(sorted(new, key=lambda extent: extent[:3])):
                self._download(directory, run)
        elif isinstance(directory, Local):
            for file in {directory / name for name in {extent.file for extent in extents}}:
                if file not in self._open and len(self._open) < _MOST_OPEN_FILES:
                    with needing(file):
                        self._open[file] = self.enter_context(file.path.open("rb"))

    def _download(self, directory: Remote, run: list[Extent]) -> None:
        if self._downloads is None:
            self._downloads = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        file, start, end = directory / run[0].file, run[0].start, run[-1].start + run[-1].length
        offset = self._downloads.seek(start % 64 - self._downloads.tell() % 64 + 64, os.SEEK_CUR)
        for first in range(start, end, _LONGEST_REQUEST):
            last = min(first + _LONGEST_REQUEST, end)
            with needing(file):
                check_length(file, self._downloads.write(file.read(first, last)), last - first)
        self._downloads.flush()
        self._downloaded |= {(directory, e): offset + e.start - start for e in run}

    def view(self, directory: Location, extent: Extent) -> memoryview:
        """Map an extent into memory, for as long as the view lives."""
        start = extent.start
        if isinstance(directory, Remote):
            self.hold(directory, [extent])
            start = self._downloaded[directory, extent]
        source, first, window = self._window
        if (
            source != (directory, extent.file)
            or not 0 <= start - first <= len(window) - extent.length
        ):
            first = start - start % _HUGE_PAGE
            window = self._map(directory / extent.file, first, start + extent.length)
            self._window = (directory, extent.file), first, window
        return window[start - first : start - first + extent.length]

    def _map(self, file: Location, start: int, end: int) -> memoryview:
        held = self._downloads if isinstance(file, Remote) else self._open.get(file)
        with (
            needing(file),
            contextlib.nullcontext(held) if held else open(str(file), "rb") as stream,
        ):
            length = max(_WINDOW, end - start + -end % _HUGE_PAGE)
            length = min(length, os.fstat(stream.fileno()).st_size - start)
            if length <= 0:
                return memoryview(b"")
            return memoryview(
                mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
            )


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
