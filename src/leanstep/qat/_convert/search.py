"""Finding raw ids among a fixed set.

An id's key is its product with an odd constant, so keys are distinct and spread evenly. They are
sorted, and a directory says where those with the same leading bits begin.
"""

import numpy as np
import torch
from torch import Tensor

from leanstep._jit import Kernel, prefetch, struct, view
from leanstep._torch.quantizing import is_plain_memory

_SPREAD = 0x9E3779B97F4A7C15 - 2**64  # 2^64 over the golden ratio. Saved keys depend on it.
_AHEAD = 16  # How many ids ahead keys are fetched.

# All after `count` are addresses.
_Job, _JOB = struct("bits known count keys directory ids rows")


def keys_of(ids: Tensor) -> Tensor:
    return ids * _SPREAD


def directory_of(keys: Tensor) -> Tensor:
    """Return where each run of some 2 to 4 keys begins, and where the last ends."""
    bits = max(len(keys).bit_length() - 2, 1)
    runs = torch.bincount((keys >> (64 - bits)) + 2 ** (bits - 1) + 1, minlength=2**bits + 1)
    return runs.cumsum(0)


def find(keys: Tensor, directory: Tensor, ids: Tensor) -> Tensor:
    """Return the position of each of these contiguous int64 ids, counted from 1, or else 0."""
    if keys.shape[0] == 0:
        return torch.zeros_like(ids)
    if torch.compiler.is_compiling() or not (ids.is_cpu and is_plain_memory(ids)):
        rows = torch.searchsorted(keys, wanted := keys_of(ids), right=True)
        return rows * (keys[rows - 1] == wanted)
    rows, bits = torch.empty_like(ids), directory.shape[0].bit_length() - 1
    addresses = (x.data_ptr() for x in (keys, directory, ids, rows))
    _find(_Job(bits, keys.shape[0], ids.numel(), *addresses))
    return rows


@Kernel
def _find(address: int) -> None:
    job = view(address, 1, _JOB)[0]
    count, shift, half = job.count, 64 - job.bits, 1 << (job.bits - 1)
    keys, directory = (
        view(job.keys, job.known, np.int64),
        view(job.directory, 2 * half + 1, np.int64),
    )
    ids, rows = view(job.ids, count, np.int64), view(job.rows, count, np.int64)
    for i in range(count):
        far, near = ids[min(i + 2 * _AHEAD, count - 1)], ids[min(i + _AHEAD, count - 1)]
        prefetch(job.directory + 8 * ((far * _SPREAD >> shift) + half))
        prefetch(job.keys + 8 * directory[(near * _SPREAD >> shift) + half])
        key, row = ids[i] * _SPREAD, 0
        run = (key >> shift) + half
        for place in range(directory[run], directory[run + 1]):
            row = place + 1 if keys[place] == key else row
        rows[i] = row
