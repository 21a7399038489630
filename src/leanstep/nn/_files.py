"""Tensors in memory-mapped files, in a directory that one table owns.

The system's page cache decides what is in memory. Disk space is allocated before it is mapped, so
a full disk is an error here, and not a signal at some later write.
"""

import collections
import contextlib
import ctypes
import errno
import gc
import math
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from leanstep.nn import _loops
from leanstep.nn._id_map import Int64s
from leanstep.nn._memory import MAP_NORESERVE, tensor_over

_SUFFIX = ".leanstep-rows"
_ROOM = 8  # how many times its file's length a new mapping has
_FIXED = 0x10  # Linux's MAP_FIXED
_MOST_PREFETCHES = 16  # that may wait for their turn


class _File:
    """An open file, which is deleted with this object."""

    def __init__(self, directory: Path, name: str) -> None:
        self.descriptor, self.path = tempfile.mkstemp(_SUFFIX, f"{name}-", directory)
        weakref.finalize(self, _delete, self.descriptor, self.path, os.getpid())

    def allocate(self, size: int) -> None:
        """Make sure that the file's first `size` bytes have their place on the disk."""
        held = os.fstat(self.descriptor).st_size
        try:
            if size > held:
                os.posix_fallocate(self.descriptor, held, size - held)
        except OSError as error:
            os.ftruncate(self.descriptor, held)
            raise OSError(
                error.errno,
                f"{error.strerror}: a dynamic table needs {size - held:,} more bytes in "
                f"{Path(self.path).parent}. Free some space, or set max_rows. Nothing was changed",
            ) from None

    def map(self) -> "_Mapping":
        """Map the file with room to grow, since every page of a new mapping has to fault again."""
        size = os.fstat(self.descriptor).st_size
        try:
            with contextlib.suppress(OSError):  # Python maps no more than a file's length.
                os.ftruncate(self.descriptor, _ROOM * size)
            mapping = _Mapping(self.descriptor, 0)
        finally:
            os.ftruncate(self.descriptor, size)
        mapping.file = self
        mapping.madvise(mmap.MADV_RANDOM)  # Else each miss would read its neighbours too.
        return mapping


def _delete(descriptor: int, path: str, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)


class _Mapping(mmap.mmap):
    file: _File


#: Every mapping in this process, by its address.
_MAPPED: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()


def _make_mappings_private() -> None:
    """Have all that a forked child writes, by whatever route, stay out of its parent's files."""
    for address, mapping in list(_MAPPED.items()):
        libc, place = ctypes.CDLL(None), (ctypes.c_void_p(address), ctypes.c_size_t(len(mapping)))
        libc.mmap.restype = ctypes.c_void_p
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _FIXED | MAP_NORESERVE
        if libc.mmap(*place, access, flags, mapping.file.descriptor, ctypes.c_long(0)) != address:
            libc.mprotect(*place, mmap.PROT_READ)


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_make_mappings_private)


class Directory:
    """Locks a directory until this object dies, and makes tensors in it."""

    def __init__(self, path: Path) -> None:
        if sys.platform != "linux":
            raise OSError(errno.ENOTSUP, "A table can be kept in a `directory` on Linux only")
        self.path, self.owner = path.absolute(), os.getpid()
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(descriptor, self.path)
            refuse_others(self.path, f"*{_SUFFIX}")
            _sweep(descriptor)  # A process that was killed has left these behind.
        except BaseException:
            os.close(descriptor)
            raise
        weakref.finalize(self, _vacate, descriptor, self.owner)
        self._mappings: weakref.WeakValueDictionary[int, _Mapping] = weakref.WeakValueDictionary()
        self._reader = ThreadPoolExecutor(1, "leanstep-prefetch")
        self._reads: collections.deque[Future[None]] = collections.deque()
        self._faults = 0

    def check_process(self) -> None:
        if self.owner != os.getpid():
            raise RuntimeError(
                f"A dynamic table's files in {self.path} belong to another process, from which "
                "this one was forked, and which may be changing them. Use and save the table in "
                "that one, or give this one a table of its own, from a checkpoint."
            )

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros in a new file."""
        self.check_process()
        return self._extend(_File(self.path, name), None, shape, dtype)

    def holds(self, tensor: Tensor) -> bool:
        return tensor.data_ptr() in self._mappings

    def grow(self, tensor: Tensor, rows: int) -> Tensor:
        """Lengthen the file of a tensor that this holds, and return a new tensor over it."""
        self.check_process()
        mapping = self._mappings[tensor.data_ptr()]
        return self._extend(mapping.file, mapping, (rows, *tensor.shape[1:]), tensor.dtype)

    @torch.inference_mode(False)
    def _extend(
        self, file: _File, mapping: _Mapping | None, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        file.allocate(size)
        if mapping is None or len(mapping) < size:
            mapping = file.map()
        tensor = tensor_over(mapping, shape, dtype)
        self._mappings[tensor.data_ptr()] = _MAPPED[tensor.data_ptr()] = mapping
        return tensor

    def is_missing_pages(self) -> bool:
        """Tell whether this thread has had to wait for the disk since it last asked."""
        import resource  # Windows lacks it.

        before, self._faults = self._faults, resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
        return self._faults != before

    def prefetch(self, tensors: Sequence[Tensor], rows: Int64s) -> None:
        """Have another thread start to read some rows of those tensors that this holds."""
        while self._reads and (self._reads[0].done() or len(self._reads) >= _MOST_PREFETCHES):
            self._reads.popleft().cancel()
        places = [
            (self._mappings[tensor.data_ptr()], tensor.data_ptr(), tensor.nbytes // len(tensor))
            for tensor in tensors
            if self.holds(tensor)
        ]
        self._reads.append(self._reader.submit(_read_ahead, places, rows.copy()))


def _read_ahead(places: list[tuple[_Mapping, int, int]], rows: Int64s) -> None:
    """Each place is a mapping, which has to stay alive, its address and the size of a row."""
    rows = np.sort(rows)
    madvise = ctypes.cast(ctypes.CDLL(None).madvise, ctypes.c_void_p).value
    for _, address, row_size in places:
        task = _loops.Advice(madvise, mmap.MADV_WILLNEED, address, row_size, mmap.PAGESIZE)
        task.rows, task.count = rows.ctypes.data, len(rows)
        _loops.advise(task)


def _lock(descriptor: int, path: Path) -> None:
    import fcntl  # Windows lacks it.

    for last_try in (False, True):
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if last_try:
                raise OSError(
                    errno.EBUSY,
                    f"Another dynamic table is using {path}. Give each table a directory of its "
                    "own, or delete the other table and its optimizer. Nothing was changed",
                ) from None
            gc.collect()  # The other table may be garbage.


def is_working_space(path: Path) -> bool:
    """Tell whether a directory holds a dynamic table's files."""
    return any(path.glob(f"*{_SUFFIX}"))


def refuse_others(path: Path, pattern: str) -> None:
    """Raise `FileExistsError` if a directory holds anything whose name doesn't fit a pattern."""
    others = [e.name for e in path.iterdir() if not e.match(pattern) and e.name != "lost+found"]
    if others:
        raise FileExistsError(
            errno.EEXIST,
            f"{path} holds other files, such as {min(others)!r}. A dynamic table's directory is "
            "its working space, so give it a new or empty one. Nothing was changed",
        )


def _sweep(descriptor: int) -> None:
    """Delete the files of a locked directory. By now its path may lead to another table's."""
    for name in os.listdir(descriptor):
        if name.endswith(_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=descriptor)


def _vacate(descriptor: int, owner: int) -> None:
    import fcntl

    if os.getpid() == owner:
        _sweep(descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Forked children hold the descriptor too.
    os.close(descriptor)
