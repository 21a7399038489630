"""CPU loops that do in one pass over memory what takes torch up to seven.

They give the very bits that `grid` and `observers` get from torch's operators, which serve every
tensor that `can_take` turns down. Only a moving average may differ, in its last bit.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._jit import Kernel, fetch_add, helper, struct, view
from leanstep._torch.quantizing import is_plain_memory

# A small model would spend longer on loading the loops than they save.
_LEAST_ELEMENTS = 2**14
_BLOCK = 2**14  # About how many elements a thread takes at a time.

# `taken` counts the rows or elements that threads have claimed. It is first, so it has the job's
# own address. All after `width` are addresses.
_Job, _JOB = struct("taken rows width x out passes scale low high")
# All the integers after `symmetric` are addresses.
_Range, _RANGE = struct(
    "rows bits symmetric seen_low seen_high low high batches scale first last",
    "momentum least most min_scale",
)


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


def follow_range(
    seen: tuple[Tensor, Tensor], state: tuple[Tensor, Tensor, Tensor], **settings: float
) -> tuple[Tensor, ...]:
    """Do all that lies between finding a tensor's extremes and rounding it.

    That takes torch some 40 operators on single numbers, which cost more than the rounding.

    Args:
        seen: The extremes.
        state: A `MovingAverageObserver`'s `low`, `high` and `batches`, which are updated.
        settings: Its `momentum`, `cover`'s `bits` and `symmetric`, the bounds `least` and `most`,
            and `min_scale`.

    Returns:
        The scale, and the least and the greatest number of steps that aren't clipped.
    """
    results = torch.empty_like(state[0]), torch.empty_like(state[0]), torch.empty_like(state[0])
    names = ("seen_low", "seen_high", "low", "high", "batches", "scale", "first", "last")
    addresses = {n: x.data_ptr() for n, x in zip(names, (*seen, *state, *results), strict=True)}
    _follow_range(_Range(rows=state[0].numel(), **addresses, **settings))
    return results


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


@helper
def _towards(start: Any, end: Any, weight: Any) -> Any:
    if weight < 0.5:
        return start + weight * (end - start)
    return end - (end - start) * (np.float32(1) - weight)


@Kernel
def _follow_range(address: int) -> None:
    job = view(address, 1, _RANGE)[0]
    real, rows = np.float32, job.rows
    seen_low, seen_high = view(job.seen_low, rows, real), view(job.seen_high, rows, real)
    lows, highs = view(job.low, rows, real), view(job.high, rows, real)
    batches, least, most = view(job.batches, 1, np.int64), real(job.least), real(job.most)
    is_finite = True
    for i in range(rows):
        is_finite &= abs(seen_high[i] - seen_low[i]) < np.inf
    weight = max(real(1) / real(batches[0] + 1), real(job.momentum))
    batches[0] += is_finite
    steps = real((1 << (job.bits - job.symmetric)) - 1)
    for i in range(rows):
        if is_finite:
            lows[i] = _towards(lows[i], min(max(seen_low[i], least), most), weight)
            highs[i] = _towards(highs[i], min(max(seen_high[i], least), most), weight)
        low, high = min(lows[i], real(0)), max(highs[i], real(0))
        scale = max(high, -low) / steps if job.symmetric else high / steps - low / steps
        scale = max(scale, real(job.min_scale))
        first = -steps if job.symmetric else np.rint(low / scale)
        last = steps if job.symmetric else first + steps
        # Torch divides a number by a tensor through the tensor's reciprocal.
        below = max(first - real(0.5), real(1) / scale * least)
        above = min(last + real(0.5), real(1) / scale * most)
        view(job.scale, rows, real)[i] = scale
        view(job.first, rows, real)[i] = np.nextafter(below, above)
        view(job.last, rows, real)[i] = np.nextafter(above, below)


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
