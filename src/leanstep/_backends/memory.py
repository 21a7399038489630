"""Allocates state, and finds out whether memory is shared."""

import ctypes
import math
import mmap
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep._torch import is_ordinary, owns_its_memory, storage_of

_LINUX = sys.platform == "linux"
_HUGE_PAGE = 2**21
_MADV_COLLAPSE = 25  # since Linux 6.1
_PROMOTED_AT_ONCE = 16 * _HUGE_PAGE


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.zeros`, but on Linux a big CPU tensor costs nothing until it is written.

    It also lies on huge pages, which spare random access most of its page-table walks.
    """
    if device.type != "cpu" or math.prod(shape) * dtype.itemsize < _HUGE_PAGE or not _LINUX:
        return torch.zeros(shape, dtype=dtype, device=device)
    tensor = torch.empty(shape, dtype=dtype, device=device)
    start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    first, last = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE, stop // mmap.PAGESIZE * mmap.PAGESIZE
    _madvise(first, last - first, mmap.MADV_HUGEPAGE)
    if _madvise(first, last - first, mmap.MADV_DONTNEED):  # The heap's pages then read as zeros.
        return tensor.zero_()
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, stop - last)
    return tensor


def _madvise(start: int, length: int, advice: int) -> int:
    return ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def move_to_huge_pages(table: Tensor) -> Iterator[bool]:
    """Move a big table that torch allocated onto huge pages, a piece at each `next`.

    Its address and contents stay as they are. Where the system declines, nothing happens.
    """
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not (table.is_cpu and table.nbytes >= 2 * _HUGE_PAGE and table.is_contiguous()):
        return
    if not is_ordinary(table) or not table.untyped_storage().resizable() or table.is_shared():
        return
    try:
        # Under any other setting, huge pages are either forbidden or in use already.
        if "[madvise]" not in setting.read_text():
            return
    except OSError:
        return
    first = -(-table.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
    last = (table.data_ptr() + table.nbytes) // _HUGE_PAGE * _HUGE_PAGE
    for start in range(first, last, _PROMOTED_AT_ONCE):
        yield True
        _madvise(start, min(_PROMOTED_AT_ONCE, last - start), _MADV_COLLAPSE)


def region(tensor: Tensor) -> NDArray[Any]:
    """Describe a tensor's addresses, on any device, to NumPy. The result must never be read."""
    if not tensor.data_ptr():
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def share_elements(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors have an element in the same memory."""
    # On other devices, such as MPS, `data_ptr` is an offset from a handle, and not an address.
    comparable = a.device.type in ("cpu", "cuda") or storage_of(a) == storage_of(b)
    return a.device == b.device and comparable and np.shares_memory(region(a), region(b))


def overlapping(tensors: Iterable[Tensor]) -> set[int]:
    """Return the `id`s of the tensors that share an element with another of them."""
    found: set[int] = set()
    reaching: list[tuple[int, Tensor]] = []  # the earlier tensors, with where each ends
    usable = (t for t in tensors if is_ordinary(t) and t.numel() and t.data_ptr())
    for tensor in sorted(usable, key=Tensor.data_ptr):
        start = tensor.data_ptr()
        reaching = [(end, other) for end, other in reaching if end > start]
        for _, other in reaching:
            if share_elements(other, tensor):
                found |= {id(other), id(tensor)}
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        reaching.append((start + (last + 1) * tensor.itemsize, tensor))
    return found


def _mapping_of(tensor: Tensor) -> tuple[bool, bytes] | None:
    """Tell whether a tensor's pages are shared, and whose file they are. Only Linux can say."""
    maps, address = Path("/proc/self/maps"), tensor.data_ptr()
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        extent, permissions, _, _, _, *name = line.split(maxsplit=5)
        start, stop = (int(end, 16) for end in extent.split(b"-"))
        if start <= address < stop:
            return permissions.endswith(b"s"), b"".join(name)
    return None


def _is_torchs(tensor: Tensor) -> bool:
    """Tell whether a tensor's memory is known to come from one of torch's own allocators."""
    if tensor.is_cpu and tensor.is_shared():
        return False
    return tensor.untyped_storage().resizable() or not tensor.nbytes or owns_its_memory(tensor)


def is_shared(tensor: Tensor) -> bool:
    """Tell whether another process may see writes to a tensor."""
    if not tensor.is_cpu or _is_torchs(tensor):
        return False
    if torch.cuda.is_initialized() and tensor.is_pinned():  # It's shared with the driver only.
        return False
    # Torch calls any file that it has mapped shared, even if writes stay in this process.
    mapping = _mapping_of(tensor)
    return tensor.is_shared() if mapping is None else mapping[0]


def is_borrowed(tensor: Tensor) -> bool:
    """Tell whether a tensor's memory may have holders that torch doesn't count, such as NumPy.

    A file that torch has mapped has none. Python and NumPy keep a file open while they map it.
    """
    if _is_torchs(tensor) or (torch.cuda.is_initialized() and tensor.is_pinned()):
        return False
    mapping = _mapping_of(tensor) if tensor.is_cpu else None
    if mapping is None or not mapping[1].startswith(b"/"):
        return not (tensor.is_cpu and tensor.is_shared())
    return os.fsdecode(mapping[1]) in map(os.path.realpath, Path("/proc/self/fd").iterdir())
