"""Sums of 4-bit rows on the CPU.

Torch's kernel takes each row's scale and offset in float16. That is not what training simulated,
and it loses rows whose values are very small or large.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._jit import Kernel, fetch_add, prefetch, struct, view

_BAGS_AT_ONCE = 128
_AHEAD = 16  # How many ids ahead rows are fetched.

# `taken` counts the bags that threads have claimed. It is first, so it has the job's own address.
# All after `count` are addresses.
_Job, _JOB = struct("taken failed rows bags count table ids offsets weights out")


def sum_bags(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each run of `ids` from its offset on. All tensors must be contiguous, and ids int64."""
    rows, size = table.shape
    bags, count = offsets.numel(), ids.numel()
    out = torch.empty(bags, 2 * (size - 8), dtype=torch.float32, device="cpu")
    job = _Job(
        rows=rows,
        bags=bags,
        count=count,
        table=table.data_ptr(),
        ids=ids.data_ptr(),
        offsets=offsets.data_ptr(),
        weights=0 if weights is None else weights.data_ptr(),
        out=out.data_ptr(),
    )
    threads.run(_kernel(size - 8), job, threads.count_for(count * size))
    if job.failed:
        raise IndexError(
            f"An id is out of range for a table of {rows} rows, or the offsets don't rise from 0 "
            f"to at most {count}."
        )
    return out


#: `sum_bags` for a compiled graph. An eager call is quicker without the operator around it.
sum_bags_op = torch.library.custom_op("leanstep::sum_nibble_bags", sum_bags, mutates_args=())


@sum_bags_op.register_fake
def _(table: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    return table.new_empty(offsets.shape[0], 2 * (table.shape[1] - 8), dtype=torch.float32)


@functools.cache
def _kernel(half: int) -> Kernel:
    """Return the loop for rows of `half` bytes of integers. A fixed length lets it be unrolled."""

    def sum_nibbles(address: int) -> None:
        job = view(address, 1, _JOB)[0]
        rows, bags, count, table, weights = job.rows, job.bags, job.count, job.table, job.weights
        ids, offsets = view(job.ids, count, np.int64), view(job.offsets, bags, np.int64)
        while True:
            first = fetch_add(address, _BAGS_AT_ONCE)
            if first >= bags:
                return
            for bag in range(first, min(first + _BAGS_AT_ONCE, bags)):
                start, stop = offsets[bag], offsets[bag + 1] if bag + 1 < bags else count
                if not 0 <= start <= stop <= count or (bag == 0 and start != 0):
                    job.failed = 1
                    return
                out = view(job.out + 8 * half * bag, 2 * half, np.float32)
                for j in range(2 * half):
                    out[j] = 0
                for i in range(start, stop):
                    if not 0 <= ids[i] < rows:
                        job.failed = 1
                        return
                    ahead = table + ids[min(i + _AHEAD, count - 1)] * (half + 8)
                    for line in range(0, half + 71, 64):
                        prefetch(ahead + min(line, half + 7))
                    row = table + ids[i] * (half + 8)
                    weight = view(weights, count, np.float32)[i] if weights else np.float32(1)
                    scale = weight * view(row + half, 2, np.float32)[0]
                    low = weight * view(row + half, 2, np.float32)[1]
                    pairs = view(row, half, np.uint8)
                    for j in range(half):
                        pair = pairs[j]
                        out[j] += np.float32(np.int32(pair & 15)) * scale + low
                        out[half + j] += np.float32(np.int32(pair >> 4)) * scale + low

    sum_nibbles.__name__ += f"_{half}"  # Each length has its own file in the cache.
    return Kernel(sum_nibbles)
