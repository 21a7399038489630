"""The Numba loops. They serve every rule and dtype, by calling a *body* from bodies.py.

A body takes the address of a *job*: int64s, laid out as the constants below say.
Threads take chunks of work from a shared counter, so a slow one holds nobody up.
"""

from typing import Any

import numpy as np

from leanstep._history.history import TERMS, write_coefficients
from leanstep._history.layout import HEADER
from leanstep._jit import Kernel, call, fetch_add, helper, prefetch, struct, view

# A job's fields. EXTENT is a dense job's number of elements. In a row job, LINKS is the address
# of each gradient row's next duplicate. VALUES is the gradient, or where a read puts its rows.
EXTENT = LINKS = 0
SCALARS, NOISE, VALUES, TENSORS = 1, 2, 3, 4

LINE = 64  # bytes in a cache line
_AHEAD = 8  # how many rows early to prefetch
_PREFETCHED = 8 * LINE  # Further into a row, the hardware has seen the pattern.

# `taken` comes first in these, since its address is the record's.
Dense, _DENSE = struct("taken chunk body jobs count fields")
Rows, _ROWS = struct(
    "taken chunk fresh behind job count ids start places stamps history min_age new_stamp "
    "streams stream_count"
)
Grouping, _GROUPING = struct("ids count rows distinct firsts links found bad")


@Kernel
def over_elements(address: int) -> None:
    """Call `body(job, start, stop, 0)` on pieces of dense jobs, which are laid end to end."""
    task = view(address, 1, _DENSE)[0]
    jobs = view(task.jobs, task.count * task.fields, np.int64)
    job, offset = 0, 0
    while job < task.count:
        start = fetch_add(address, task.chunk)
        stop = start + task.chunk
        while job < task.count and offset < stop:
            extent = jobs[job * task.fields + EXTENT]
            low, high = max(start - offset, 0), min(stop - offset, extent)
            if low < high:
                call(task.body, task.jobs + 8 * job * task.fields, low, high, 0)
            if offset + extent > stop:
                break
            job, offset = job + 1, offset + (extent + LINE - 1) // LINE * LINE


@helper
def _prefetch_row(task: Any, row: int) -> None:
    streams = view(task.streams, 2 * task.stream_count, np.int64)
    for k in range(task.stream_count):
        size = streams[2 * k + 1]
        start = streams[2 * k] + row * size
        for line in range(start & -LINE, start + min(size, _PREFETCHED), LINE):
            prefetch(line)


@helper
def _describe(header: Any, stamp: int, coefficients: Any) -> Any:
    """Fill the array with a stamp's coefficients, or a longer one if they don't fit."""
    needed = write_coefficients(header, stamp, coefficients)
    if needed <= len(coefficients):
        return coefficients
    longer = np.empty(2 * needed)
    write_coefficients(header, stamp, longer)
    return longer


@Kernel
def over_rows(address: int) -> None:
    """Call `fresh` or `behind` as `body(job, row, place, coefficients)` on each row.

    The rows are `ids`, or without them a range from `start`. `places` are their positions among
    the job's values. `streams` holds the address and the bytes per row of all to prefetch.
    """
    task = view(address, 1, _ROWS)[0]
    count, chunk, min_age, new_stamp = task.count, task.chunk, task.min_age, task.new_stamp
    ids, places = view(task.ids, count, np.int64), view(task.places, count, np.int64)
    stamps, header = view(task.stamps, 1 << 62, np.int32), view(task.history, 1, HEADER)[0]
    listed, placed, stamped = task.ids != 0, task.places != 0, task.stamps != 0
    coefficients, described = np.empty(TERMS + 32), -1
    while True:
        first = fetch_add(address, chunk)
        if first >= count:
            return
        last = min(first + chunk, count)
        if listed:
            for i in range(first, min(first + _AHEAD, last)):
                _prefetch_row(task, ids[i])
        for i in range(first, last):
            if listed and i + _AHEAD < last:
                _prefetch_row(task, ids[i + _AHEAD])
            row = ids[i] if listed else task.start + i
            place = places[i] if placed else i
            age = (header.now - stamps[row]) & (header.size - 1) if stamped else 0
            if age < min_age:
                continue
            if age == 0:
                call(task.fresh, task.job, row, place, 0)
            else:
                if stamps[row] != described:
                    described = stamps[row]
                    coefficients = _describe(header, described, coefficients)
                call(task.behind, task.job, row, place, np.int64(coefficients.ctypes.data))
            if new_stamp >= 0:
                stamps[row] = new_stamp


@Kernel
def group(address: int) -> None:
    """Check the ids, and unless `links` is 0, chain each to the next position that holds it too.

    `bad` becomes the position of an id that is out of range, or -1. `distinct` and `firsts` get
    the `found` different ids and their first positions.
    """
    task = view(address, 1, _GROUPING)[0]
    count, rows = task.count, task.rows
    ids = view(task.ids, count, np.int64)
    task.bad = -1
    for i in range(count):
        if np.uint64(ids[i]) >= np.uint64(rows):
            task.bad = i
            return
    if task.links == 0:
        return
    distinct, firsts = view(task.distinct, count, np.int64), view(task.firsts, count, np.int64)
    links = view(task.links, count, np.int64)

    bits = 2
    while 1 << bits < 4 * min(count, rows):
        bits += 1
    # An open-addressed hash table of positions. Going backwards leaves the chains ascending.
    heads, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    is_first = np.ones(count + 1, np.uint8)
    for i in range(count - 1, -1, -1):
        if i >= 4 * _AHEAD:
            prefetch(np.int64(heads.ctypes.data) + 4 * _hash(ids[i - 4 * _AHEAD], bits))
        slot = _hash(ids[i], bits)
        while heads[slot] >= 0 and ids[heads[slot]] != ids[i]:
            slot = (slot + 1) & mask
        links[i] = heads[slot]
        is_first[heads[slot] + 1] = 0
        heads[slot] = i
    found = 0
    for i in range(count):
        distinct[found], firsts[found] = ids[i], i
        found += is_first[i + 1]
    task.found = found


@helper
def _hash(row: int, bits: int) -> Any:
    return np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
