"""The Numba loops. They serve every rule and dtype, by calling a *body* from bodies.py.

A body takes the address of a *job*: int64s, laid out as the constants below say.
Threads take chunks of work from a shared counter, so a slow one holds nobody up.
"""

from typing import Any

import numpy as np

from leanstep._history.history import RECENT_WIDTH, TERMS, write_coefficients
from leanstep._history.layout import ENTRY, HEADER
from leanstep._jit import Kernel, call, fetch_add, helper, prefetch, struct, view

# A job's fields. EXTENT is a dense job's number of elements, and BODY its body. In a row job, LINKS
# is the address of each gradient row's next duplicate. VALUES is the gradient, or where a read puts
# its rows.
EXTENT = LINKS = 0
BODY, SCALARS, NOISE, VALUES, TENSORS = 1, 2, 3, 4, 5

LINE = 64  # bytes in a cache line
_BURST = 32  # The first lines of so many rows are prefetched together,
_LEAD = 16  # starting so many rows ahead.
_AHEAD = 3  # The rest of a row is prefetched so many rows ahead.
_RECENT_TERMS = (RECENT_WIDTH - TERMS) // 2
_ENTRY_SIZE = ENTRY.itemsize

# `taken` comes first in these, since its address is the record's.
Dense, _DENSE = struct("taken chunk jobs count fields")
Rows, _ROWS = struct(
    "taken chunk open fetch fresh behind job count ids start places stamps history min_age "
    "new_stamp recent ages"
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
                body = jobs[job * task.fields + BODY]
                call(body, task.jobs + 8 * job * task.fields, low, high, 0)
            if offset + extent > stop:
                break
            job, offset = job + 1, offset + (extent + LINE - 1) // LINE * LINE


@Kernel
def over_rows(address: int) -> None:
    """Call `fresh` or `behind` as `body(job, row, place, coefficients)` on each row.

    The rows are `ids`, or without them a range from `start`. `places` are their positions among
    the job's values. `open` and `fetch` prefetch listed rows.
    `recent` and `ages` are what `History.recent` returned.
    """
    task = view(address, 1, _ROWS)[0]
    scratch = np.empty(TERMS + 32)
    while True:
        first = fetch_add(address, task.chunk)
        if first >= task.count:
            return
        last = min(first + task.chunk, task.count)
        while first < last:
            first, needed = _some_rows(task, first, last, scratch.ctypes.data, len(scratch))
            if needed > len(scratch):
                scratch = np.empty(2 * needed)
            scratch[0] = 0  # Keeps it alive across the call.


@helper
def _open_rows(task: Any, ids: Any, first: int, last: int) -> None:
    """Prefetch the first line of each of a burst of rows.

    A prefetch stalls the processor until its address is translated, and in a big table each row is
    on another page. Side by side, those translations overlap.
    """
    if task.stamps:
        for i in range(first, last):
            prefetch(task.stamps + 4 * ids[np.uint64(i)])
    call(task.open, task.job, task.ids, first, last)


@helper
def _fetch_coefficients(task: Any, header: Any, stamp: int) -> None:
    """Prefetch what a row's catch-up will look up. The rows streaming past keep evicting it."""
    age = (header.now - stamp) & (header.size - 1)
    tabulated = task.recent + 8 * (age - 1) * RECENT_WIDTH
    start = tabulated if age <= task.ages else header.entries + stamp * _ENTRY_SIZE
    prefetch(start)
    prefetch(start + LINE)


@helper
def _some_rows(task: Any, first: int, last: int, scratch: int, room: int) -> tuple[int, int]:
    """Work through rows until one's coefficients need more room. Return where, and how much.

    The scratch space comes as an address, or Numba would count references to it for every row.
    """
    ids, places = view(task.ids, last, np.int64), view(task.places, last, np.int64)
    stamps, header = view(task.stamps, 1 << 62, np.int32), view(task.history, 1, HEADER)[0]
    listed, placed, stamped = task.ids != 0, task.places != 0, task.stamps != 0
    coefficients, described = view(np.int64(scratch), room, np.float64), -1
    recent = view(task.recent, task.ages * RECENT_WIDTH, np.float64)
    if listed:
        _open_rows(task, ids, first, min(first + _LEAD, last))
    for i in range(first, last):
        row = task.start + i
        if listed:
            if (i - first) & (_BURST - 1) == 0:
                _open_rows(task, ids, i + _LEAD, min(i + _LEAD + _BURST, last))
            row, soon = ids[np.uint64(i)], np.uint64(min(i + _AHEAD, last - 1))
            call(task.fetch, task.job, ids[soon], places[soon] if placed else -1, 0)
            if stamped:
                _fetch_coefficients(task, header, stamps[np.uint64(ids[soon])])
        place = places[np.uint64(i)] if placed else i
        stamp = stamps[np.uint64(row)] if stamped else 0
        age = (header.now - stamp) & (header.size - 1) if stamped else 0
        if age < task.min_age:
            continue
        entry = (age - 1) * RECENT_WIDTH
        if age == 0:
            call(task.fresh, task.job, row, place, 0)
        elif age <= task.ages and recent[np.uint64(entry + TERMS - 1)] <= _RECENT_TERMS:
            call(task.behind, task.job, row, place, task.recent + 8 * entry)
        else:
            if stamp != described:
                described = stamp
                needed = write_coefficients(header, stamp, coefficients)
                if needed > room:
                    return i, needed
            call(task.behind, task.job, row, place, np.int64(scratch))
        if task.new_stamp >= 0:
            stamps[np.uint64(row)] = task.new_stamp
    return last, 0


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
    while 1 << bits < 3 * min(count, rows):
        bits += 1
    # An open-addressed hash table of positions. Going backwards leaves the chains ascending.
    heads, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    is_first = np.ones(count + 1, np.uint8)
    for i in range(count - 1, -1, -1):
        if i >= _BURST:
            prefetch(np.int64(heads.ctypes.data) + 4 * _hash(ids[i - _BURST], bits))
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
