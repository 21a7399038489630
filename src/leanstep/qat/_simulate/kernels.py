"""CPU loops that do in one pass over memory what takes torch up to seven.

They give the very bits that `_grid` and `_observers` get from torch's operators, which serve every
tensor that `can_take` turns down.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._jit import Kernel, fetch_add, helper, struct, view
from leanstep.qat._torch import is_plain_memory

# A small model would spend longer on loading the loops than they save.
_LEAST_ELEMENTS = 2**14
_BLOCK = 2**14  # About how many elements a thread takes at a time.

# `taken` counts the rows or elements that threads have claimed. It is first, so it has the job's
# own address. All after `width` are addresses.
_Job, _JOB = struct("taken rows width x out passes scale low high")


def can_take(x: Tensor, *others: Tensor) -> bool:
    """Tell whether the loops can work on `x`, with these tensors of one value for each row."""
    return (
        all(is_plain_memory(t) and t.is_cpu and t.dtype == torch.float32 for t in (x, *others))
        and x.numel() >= _LEAST_ELEMENTS
        and (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last))
        and all(t.is_contiguous() and t.numel() == others[0].numel() for t in others)
        and (not others or others[0].numel() in (1, len(x)))
    )


def row_extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's least and greatest value. One of them is NaN if the row holds NaN."""
    low, high = x.new_empty(len(x)), x.new_empty(len(x))
    _run(_find_extremes, len(x), x, low=low, high=high)
    return low, high


def round_to_steps(
    x: Tensor, scale: Tensor, *ends: Tensor, inplace: bool
) -> tuple[Tensor, Tensor | None]:
    """Return `round(clamp(x / scale, *ends)) * scale`, and with ends, 1 where they didn't clip."""
    out = x if inplace else torch.empty_like(x)
    if not ends:
        _run(_round, scale.numel(), x, out=out, scale=scale)
        return out, None
    passes = torch.empty_like(x, dtype=torch.int8)
    _run(_round, scale.numel(), x, out=out, scale=scale, passes=passes, low=ends[0], high=ends[1])
    return out, passes


def masked(x: Tensor, passes: Tensor) -> Tensor:
    """Return `x * passes`, for an int8 mask with the strides of `x`."""
    out = torch.empty_like(x)
    _run(_multiply, 1, x, out=out, passes=passes)
    return out


def _run(kernel: Kernel, rows: int, x: Tensor, **others: Tensor) -> None:
    addresses = {name: tensor.data_ptr() for name, tensor in others.items()}
    job = _Job(rows=rows, width=x.numel() // rows, x=x.data_ptr(), **addresses)
    threads.run(kernel, job, threads.count_for(x.numel()))


@helper
def _claim(address: int, count: int, total: int) -> tuple[int, int]:
    """Take the next `count` of `total` items for this thread. The range is empty at the end."""
    start = fetch_add(address, count)
    return start, min(start + count, total)


@helper
def _in_order(bits: Any) -> Any:
    """Turn a float's bits into an integer that sorts as the float does, or turn that back.

    A minimum of integers is vectorised, and one of floats that may be NaN is not.
    """
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@Kernel
def _find_extremes(address: int) -> None:
    job = view(address, 1, _JOB)[0]
    while True:
        first, stop = _claim(address, _BLOCK // job.width + 1, job.rows)
        if first >= stop:
            return
        for row in range(first, stop):
            bits = view(job.x + 4 * row * job.width, job.width, np.int32)
            low = high = _in_order(bits[0])
            for i in range(len(bits)):
                low, high = min(low, _in_order(bits[i])), max(high, _in_order(bits[i]))
            view(job.low, job.rows, np.int32)[row] = _in_order(low)
            view(job.high, job.rows, np.int32)[row] = _in_order(high)


@numba.njit(inline="always")  # Before LLVM sees it, so that it knows when `out` is `x`.
def _round_run(job: Any, row: int, start: int, x: Any, out: Any) -> None:
    """Round the elements of one row that begin at `start`."""
    scale = view(job.scale, job.rows, np.float32)[row]
    if not job.passes:
        for i in range(len(x)):
            out[i] = np.rint(x[i] / scale) * scale
        return
    low, high = view(job.low, job.rows, np.float32)[row], view(job.high, job.rows, np.float32)[row]
    passes = view(job.passes + start, len(x), np.int8)
    for i in range(len(x)):
        raw = x[i] / scale
        steps = low if raw < low else raw  # NaN stays NaN.
        steps = high if steps > high else steps
        out[i], passes[i] = np.rint(steps) * scale, np.int8(steps == raw)


@Kernel
def _round(address: int) -> None:
    job = view(address, 1, _JOB)[0]
    while True:
        start, stop = _claim(address, _BLOCK, job.rows * job.width)
        if start >= stop:
            return
        while start < stop:
            row = start // job.width
            count = min(stop, (row + 1) * job.width) - start
            x = view(job.x + 4 * start, count, np.float32)
            if job.out == job.x:  # Arrays that may overlap get a loop that isn't vectorised.
                _round_run(job, row, start, x, x)
            else:
                _round_run(job, row, start, x, view(job.out + 4 * start, count, np.float32))
            start += count


@Kernel
def _multiply(address: int) -> None:
    job = view(address, 1, _JOB)[0]
    while True:
        start, stop = _claim(address, _BLOCK, job.width)
        if start >= stop:
            return
        count = stop - start
        x = view(job.x + 4 * start, count, np.float32)
        out = view(job.out + 4 * start, count, np.float32)
        passes = view(job.passes + start, count, np.int8)
        for i in range(count):
            out[i] = x[i] * np.float32(passes[i])
