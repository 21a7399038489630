"""Allocates state, and finds out whether memory is shared with other processes."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from leanstep._torch import is_ordinary

_HUGE_PAGE = 2**21


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.zeros`, but on Linux a big CPU tensor costs nothing until it is written.

    It also lies on huge pages, which spare random access most of its page-table walks.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = -(-size // _HUGE_PAGE)
    memory = mmap.mmap(-1, pages * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel was built without them.
        memory.madvise(mmap.MADV_HUGEPAGE, 0, size - size % _HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape).data


def zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`zeros` in the layout of another tensor."""
    if is_ordinary(tensor) and tensor.is_contiguous():
        return zeros(tensor.shape, dtype, tensor.device)
    return torch.zeros_like(tensor.data, dtype=dtype)


def is_shared(tensor: Tensor) -> bool:
    """Tell whether another process may see writes to a CPU tensor."""
    if not tensor.is_cpu:
        return False
    if tensor.is_shared():
        return True
    if torch.cuda.is_initialized() and tensor.is_pinned():  # It's shared with the driver only.
        return False
    maps = Path("/proc/self/maps")
    if tensor.untyped_storage().resizable() or not maps.exists():
        return False
    # Torch didn't allocate it. It may come from numpy.memmap or multiprocessing.shared_memory.
    address = tensor.data_ptr()
    for line in maps.read_bytes().splitlines():
        extent, permissions = line.split()[:2]
        start, stop = (int(end, 16) for end in extent.split(b"-"))
        if start <= address < stop:
            return permissions.endswith(b"s")
    return False
