"""Tensors in main memory that get longer where they lie.

Each reserves far more addresses than it uses. The system gives a page memory when it is first
written, so growing is only a matter of making a longer tensor at the same address.
"""

import contextlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# Addresses run out too, so only a tensor that has outgrown the small reservation gets a large one.
_UNRESERVED, _SMALL, _LARGE = 2**18, 2**25, 2**38
_HUGE_PAGE = 2**21
MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_reservations: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


def tensor_over(memory: mmap.mmap, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """See the start of a mapping as a tensor, which keeps the mapping alive."""
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape)).view(*shape).data


def _reserve(size: int) -> mmap.mmap:
    installed = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    if size > installed:  # A reservation would succeed, and the process be killed later.
        raise MemoryError(
            f"A dynamic table needs a tensor of {size:,} bytes, and the machine has {installed:,}. "
            "Give the table a `directory`, or a `max_rows`."
        )
    wanted = _SMALL if size < _SMALL else max(min(installed, _LARGE), 2 * size)
    flags = mmap.MAP_PRIVATE | MAP_NORESERVE
    try:
        memory = mmap.mmap(-1, wanted, flags=flags)
    except OSError:  # The process's addresses are limited.
        memory = mmap.mmap(-1, size + size // 2, flags=flags)
    # Huge pages spare random access most of its page-table walks, but would bloat a small tensor.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        memory.madvise(mmap.MADV_HUGEPAGE, _HUGE_PAGE if size < _SMALL else 0)
    return memory


@torch.inference_mode(False)
def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeros that `grow` can lengthen."""
    size = math.prod(shape) * dtype.itemsize
    if size < _UNRESERVED or os.name != "posix":
        return torch.zeros(shape, dtype=dtype, device="cpu")
    memory = _reserve(size)
    tensor = tensor_over(memory, shape, dtype)
    _reservations[tensor.data_ptr()] = memory
    return tensor


def holds(tensor: Tensor) -> bool:
    """Tell whether a tensor lies in one of the reservations."""
    return tensor.data_ptr() in _reservations


@torch.inference_mode(False)
def grow(tensor: Tensor, rows: int) -> Tensor:
    """Return a tensor of `rows` rows: those of `tensor`, and then zeros.

    It shares their memory if that has room. Otherwise they are copied, once, to where there is.
    """
    shape = (rows, *tensor.shape[1:])
    memory = _reservations.get(tensor.data_ptr())
    if memory is not None and math.prod(shape) * tensor.itemsize <= len(memory):
        return tensor_over(memory, shape, tensor.dtype)
    longer = zeros(shape, tensor.dtype)
    longer[: len(tensor)] = tensor
    return longer


def with_room(array: NDArray[Any], length: int) -> NDArray[Any]:
    """Return `array`, or if it is shorter than `length`, a longer one with a little to spare."""
    if length <= len(array):
        return array
    spare = max(length // 16, min(length, 2**13))  # A short one is copied each time.
    return grow(torch.from_numpy(array), length + spare).numpy()
