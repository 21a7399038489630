"""The bytes that one load reads, kept within its reach though a save removes their files.

No file is mapped: touching a page that has been truncated, or removed on NFS, kills the process.
"""

import contextlib
import errno
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NamedTuple

import torch

from leanstep._checkpoint.location import Local, Location
from leanstep._checkpoint.manifest import damaged

_MOST_OPEN_FILES, _LONGEST_REQUEST, _REQUESTS_AT_ONCE = 256, 2**23, 8
_BYTES_PER_THREAD, _MOST_THREADS = 2**24, 8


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


def in_threads(work: Callable[[Any], None], items: Sequence[Any], nbytes: int) -> None:
    """Call `work` on shares of some items, as many at once as their size is worth."""
    threads = min(2 * torch.get_num_threads(), _MOST_THREADS, 1 + nbytes // _BYTES_PER_THREAD)
    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(work, [items[i::threads] for i in range(1, threads)])
        work(items[::threads])
        list(others)


class Reader(contextlib.ExitStack):
    """Holds local files open. Extents of others, or of too many, are copied to a temporary file."""

    def __init__(self) -> None:
        super().__init__()
        self._open: dict[tuple[Location, str], IO[bytes]] = {}
        self._copies: IO[bytes] | None = None
        self._copied: dict[tuple[Location, Extent], int] = {}
        self._position, self._holding = threading.Lock(), threading.Lock()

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
        shift = copies.seek(0, os.SEEK_END) - start

        def fetch(first: int) -> None:
            content = file.read(first, last := min(first + _LONGEST_REQUEST, end))
            check_length(file, len(content), last - first)
            with self._position:
                copies.seek(first + shift)
                copies.write(content)

        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            list(pool.map(fetch, range(start, end, _LONGEST_REQUEST)))
        copies.flush()
        return shift

    def read(self, directory: Location, extent: Extent, offset: int, out: memoryview) -> None:
        """Fill `out` from `offset` bytes into an extent. Any thread may call this."""
        stream: Any = self._open.get((directory, extent.file))
        start = extent.start + offset
        if stream is None and out:
            with self._holding:
                self.hold(directory, [extent])
            stream = self._open.get((directory, extent.file), self._copies)
            start = self._copied.get((directory, extent), extent.start) + offset
        while out:
            if hasattr(os, "preadv"):
                count = os.preadv(stream.fileno(), [out[:_LONGEST_REQUEST]], start)
            else:
                with self._position:
                    stream.seek(start)
                    count = stream.readinto(out)
            if not count:
                raise OSError(errno.ESTALE, f"{directory / extent.file} was cut short meanwhile")
            start, out = start + count, out[count:]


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
