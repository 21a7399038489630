"""The compiled loops that give a dynamic table's new rows their first values."""

import math
from typing import Any

import numpy as np

from leanstep._jit import Kernel, helper, prefetch, struct, view
from leanstep._storage.id_loops import claim, mix

Starts, _STARTS = struct("taken keys count width seed out double", "std")
Scatter, _SCATTER = struct("taken rows count target row_size source stride")


@helper
def _draw_row(key: int, task: Any, points: Any, row: Any) -> None:
    """Use Marsaglia's polar method, on a SplitMix64 stream that starts from the seed and key."""
    state, kept = mix(np.uint64(key) + mix(~np.uint64(task.seed))), 0
    while kept < len(row):  # Points in the square are kept if they lie in the unit circle.
        state += np.uint64(0x9E3779B97F4A7C15)
        bits = np.int64(mix(state))
        x, y = ((bits >> 32) + 0.5) / 2**31, ((bits << 32 >> 32) + 0.5) / 2**31
        points[kept], points[kept + 1] = x, y
        kept += 2 * int(x * x + y * y < 1)
    for j in range(0, len(row), 2):
        square = points[j] * points[j] + points[j + 1] * points[j + 1]
        scale = task.std * math.sqrt(-2 * math.log(square) / square)
        row[min(j + 1, len(row) - 1)] = points[j + 1] * scale
        row[j] = points[j] * scale


@Kernel
def draw_starts(address: int) -> None:
    """Fill a float32 or float64 row for each key from N(0, std^2)."""
    task = view(address, 1, _STARTS)[0]
    keys, width = view(task.keys, task.count, np.int64), task.width
    points = np.empty(width + 1)
    while True:
        start, stop = claim(address, task.count, 32)
        if start == stop:
            return
        for i in range(start, stop):
            if task.double:
                _draw_row(keys[i], task, points, view(task.out + 8 * i * width, width, np.float64))
            else:
                _draw_row(keys[i], task, points, view(task.out + 4 * i * width, width, np.float32))


@Kernel
def scatter(address: int) -> None:
    """Copy rows of bytes, which lie `stride` apart in `source`, to `rows` of `target`."""
    task = view(address, 1, _SCATTER)[0]
    rows, size = view(task.rows, task.count, np.int64), task.row_size
    while True:
        start, stop = claim(address, task.count, 32)
        if start == stop:
            return
        for i in range(start, stop):
            for offset in range(0, min(size, 512), 64):
                prefetch(task.target + rows[i] * size + offset)
        for i in range(start, stop):
            source = view(task.source + i * task.stride, size, np.uint8)
            target = view(task.target + rows[i] * size, size, np.uint8)
            for j in range(size):
                target[j] = source[j]
