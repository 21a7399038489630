"""Reading many small records of a file at once."""

import collections
import ctypes
import os
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanstep._jit import Kernel, ask, struct, view
from leanstep._storage.id_map import Int64s

Bytes = NDArray[np.uint8]

# Where the system takes advice, a native loop has many reads in flight. Elsewhere they take turns.
_TAKES_ADVICE = hasattr(os, "posix_fadvise")

_MOST_PREFETCHES = 4096  # that may wait for their turn. A batch has one for each file.

_Reads, _READS = struct("advise advice read descriptor starts lengths count out done")


@Kernel
def _read_runs(address: int) -> None:
    """Announce every run of bytes, and then read them, end to end, until one comes up short."""
    task = view(address, 1, _READS)[0]
    starts = view(task.starts, task.count, np.int64)
    lengths = view(task.lengths, task.count, np.int64)
    for i in range(task.count if task.count > 1 or not task.out else 0):
        ask(task.advise, task.descriptor, starts[i], lengths[i], task.advice)
    for i in range(task.count if task.out else 0):
        if ask(task.read, task.descriptor, task.out, lengths[i], starts[i]) != lengths[i]:
            return
        task.out, task.done = task.out + lengths[i], i + 1


def _runs(offsets: Int64s, size: int) -> tuple[Int64s, Int64s]:
    """Join neighbouring records. Return where each run starts, and its bytes."""
    firsts = np.flatnonzero(np.diff(offsets, prepend=-size - 1) != size)
    return offsets[firsts], np.diff(firsts, append=len(offsets)) * size


class File:
    """A file that stays open as long as this object lives.

    It is never mapped: its pages would count as the process's memory, and a file that had been cut
    short would crash the process.
    """

    def __init__(self, path: Path, mode: str = "rb") -> None:
        self.path, self._file = path, path.open(mode, buffering=0)
        self.close = weakref.finalize(self, self._file.close)
        self._seeking = threading.Lock()
        if _TAKES_ADVICE:  # Else each read would bring its neighbours too.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def stat(self) -> os.stat_result:
        return os.fstat(self._file.fileno())

    def read(self, offsets: Int64s, size: int, out: Bytes) -> None:
        """Fill contiguous `out` with the records of `size` bytes at some ascending offsets."""
        starts, lengths = _runs(offsets, size)
        done = self._run(starts, lengths, out.ctypes.data) if _TAKES_ADVICE else 0
        room = out.reshape(-1)[lengths[:done].sum() :].data
        with self._seeking:  # This also finds out why the native loop has stopped.
            for start, length in zip(starts[done:].tolist(), lengths[done:].tolist(), strict=True):
                self._file.seek(start)
                while length:
                    if not (count := self._file.readinto(room[:length])):  # type: ignore[attr-defined]
                        raise EOFError(
                            f"{self.path} ends at byte {self.stat().st_size:,}, before the rows "
                            "that it should hold. It has been cut short. Put the whole file back."
                        )
                    room, length = room[count:], length - count

    def _run(self, starts: Int64s, lengths: Int64s, out: int) -> int:
        task = _Reads(_libc("posix_fadvise"), os.POSIX_FADV_WILLNEED, _libc("pread"))
        task.descriptor, task.count, task.out = self._file.fileno(), len(starts), out
        task.starts, task.lengths = starts.ctypes.data, lengths.ctypes.data
        _read_runs(task)
        return task.done

    def prefetch(self, offsets: Int64s, size: int) -> None:
        """Have another thread bring records into the system's cache, for a later `read`."""
        while _waiting and (_waiting[0].done() or len(_waiting) >= _MOST_PREFETCHES):
            _waiting.popleft().cancel()
        if len(offsets) and _TAKES_ADVICE:
            _waiting.append(_reader.submit(self._run, *_runs(offsets, size), 0))
        elif len(offsets):
            scratch = np.empty(len(offsets) * size, np.uint8)
            _waiting.append(_reader.submit(self.read, offsets, size, scratch))

    def write(self, offset: int, data: Bytes) -> None:
        left = data.reshape(-1).data
        with self._seeking:
            self._file.seek(offset)
            while len(left):
                left = left[self._file.write(left) :]

    def reserve(self, size: int) -> None:
        """Have the disk set aside the file's first `size` bytes, if the system can."""
        if hasattr(os, "posix_fallocate") and size > (held := self.stat().st_size):
            try:
                os.posix_fallocate(self._file.fileno(), held, size - held)
            except OSError:
                self._file.truncate(held)
                raise


def _libc(name: str) -> int:
    return ctypes.cast(getattr(_LIBC, name), ctypes.c_void_p).value or 0


_LIBC: Any = ctypes.CDLL(None) if _TAKES_ADVICE else None
_reader = ThreadPoolExecutor(1, "leanstep-prefetch")
_waiting: collections.deque[Future[Any]] = collections.deque()
