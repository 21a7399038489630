"""The Numba loops. They serve every rule and dtype, by calling a *body* from bodies.py.

A body takes the address of a *job*, which describes the work on one table: the fields of `JOB`,
and then the address of each tensor. A *task* is one launch, over jobs that are laid end to end.
Threads take chunks of it from a shared counter, so a slow one holds nobody up.
"""

from typing import Any

import numpy as np

from leanstep._history.history import RECENT_WIDTH, TERMS, write_coefficients
from leanstep._history.layout import ENTRY, HEADER
from leanstep._jit import Kernel, call, fetch_add, helper, prefetch, struct, view

_, JOB = struct(
    # Bodies: for rows that are current, for those that are behind, and one that prefetches.
    "fresh behind fetch "
    # The number of elements, or of rows. These are `ids`, or without them a range from `start`.
    "count ids start stamps scalars noise "
    # The gradient or the buffer; the rows' places in it, unless those are in order; the next place
    # of each id in a gradient; the ids' weights in their bags; the bytes in a plane of the buffer.
    "values places links weights plane"
)
FIELD = {name: i for i, name in enumerate(JOB.names or ())}
TENSORS = len(FIELD)
_VALUES, _PLANE, _SCALARS, _NOISE = (FIELD[n] for n in ("values", "plane", "scalars", "noise"))

LINE = 64  # bytes in a cache line
_LEAD = 24  # A row's stamp and first lines are prefetched so many rows ahead,
_AHEAD = 8  # and the rest of it so many.
_HASHED_AHEAD = 32
_RECENT_TERMS = (RECENT_WIDTH - TERMS) // 2
_ENTRY_SIZE = ENTRY.itemsize

#: What a row task's `fault` becomes, unless it is 1 plus the position of an id out of range.
BAD_OFFSETS = -1

# `taken` comes first in these, since its address is the task's. `size` is a job's bytes.
DenseTask, _DENSE = struct("taken chunk jobs count size")
RowTask, _ROWS = struct(
    "taken chunk jobs count size history min_age new_stamp recent ages limit offsets bags fault"
)
ReplayTask, _REPLAY = struct(
    "taken chunk job size min_age now mask width planes plane step scalars stride keys"
)
GroupTask, _GROUPING = struct("taken lists count plan total")
_, ID_LIST = struct("ids count rows start found")


@Kernel
def over_elements(address: int) -> None:
    """Call `fresh(job, start, stop)` on pieces of the jobs' elements."""
    task = view(address, 1, _DENSE)[0]
    number, offset = 0, 0
    while number < task.count:
        start = fetch_add(address, task.chunk)
        stop = start + task.chunk
        while number < task.count and offset < stop:
            at = task.jobs + number * task.size
            job = view(at, 1, JOB)[0]
            low, high = max(start - offset, 0), min(stop - offset, job.count)
            if low < high:
                call(job.fresh, at, low, high, 0, 0)
            if offset + job.count > stop:
                break
            number, offset = number + 1, offset + (job.count + LINE - 1) // LINE * LINE


@Kernel
def over_rows(address: int) -> None:
    """Call `fresh` or `behind` as `body(job, row, place, coefficients, position)` on each row.

    `recent` and `ages` are what `History.recent` returned. Ids are checked against `limit`, unless
    it is negative. With `offsets`, chunks are counted in bags, and an id's place is its bag.
    """
    task = view(address, 1, _ROWS)[0]
    scratch = np.empty(TERMS + 32)
    number, passed = 0, 0
    first = fetch_add(address, task.chunk)
    while number < task.count:
        at = task.jobs + number * task.size
        job = view(at, 1, JOB)[0]
        count = task.bags if task.offsets else job.count
        if first - passed >= count:
            number, passed = number + 1, passed + -(-count // task.chunk) * task.chunk
            continue
        first, last = first - passed, min(first - passed + task.chunk, count)
        if task.offsets:
            first, last = _place_in_bags(task, job, first, last)
        if task.limit >= 0:
            bad = _out_of_range(view(job.ids, last, np.int64), first, last, task.limit)
            if bad >= 0:
                task.fault = bad + 1
                return
        while first < last:
            first, needed = _some_rows(task, at, first, last, scratch.ctypes.data, len(scratch))
            if needed > len(scratch):
                scratch = np.empty(2 * needed)
            scratch[0] = 0  # Keeps it alive across the call.
        first = fetch_add(address, task.chunk)


@helper
def _out_of_range(ids: Any, first: int, last: int, rows: int) -> int:
    """Return the position of an id that names no row, or -1."""
    for i in range(first, last):
        if np.uint64(ids[np.uint64(i)]) >= np.uint64(rows):
            return i
    return -1


@helper
def _place_in_bags(task: Any, job: Any, first: int, last: int) -> tuple[int, int]:
    """Note the bag of each id in a range of bags, and return the range of those ids."""
    offsets, places = view(task.offsets, task.bags, np.int64), view(job.places, job.count, np.int64)
    start = stop = offsets[first]
    for bag in range(first, last):
        low, stop = stop, offsets[bag + 1] if bag + 1 < task.bags else job.count
        if not 0 <= low <= stop <= job.count or (bag == 0 and low != 0):
            task.fault = BAD_OFFSETS
            return 0, 0
        for i in range(low, stop):
            places[np.uint64(i)] = bag
    return start, stop


@helper
def _fetch_coefficients(task: Any, header: Any, stamp: int) -> None:
    """Prefetch what a row's catch-up will look up. The rows streaming past keep evicting it."""
    age = (header.now - stamp) & (header.size - 1)
    tabulated = task.recent + 8 * (age - 1) * RECENT_WIDTH
    start = tabulated if age <= task.ages else header.entries + stamp * _ENTRY_SIZE
    prefetch(start)
    prefetch(start + LINE)


@helper
def _some_rows(
    task: Any, at: int, first: int, last: int, scratch: int, room: int
) -> tuple[int, int]:
    """Work through rows until one's coefficients need more room. Return where, and how much.

    The scratch space comes as an address, or Numba would count references to it for every row.
    """
    job = view(at, 1, JOB)[0]
    ids, places = view(job.ids, last, np.int64), view(job.places, last, np.int64)
    stamps, header = view(job.stamps, 1 << 62, np.int32), view(task.history, 1, HEADER)[0]
    listed, placed, aged = job.ids != 0, job.places != 0, task.history != 0
    coefficients, described = view(np.int64(scratch), room, np.float64), -1
    recent = view(task.recent, task.ages * RECENT_WIDTH, np.float64)
    for i in range(first, min(first + _LEAD, last) if listed else 0):
        row = ids[np.uint64(i)]
        if job.stamps:
            prefetch(job.stamps + 4 * row)
        call(job.fetch, at, ids[np.uint64(first + (i - first) % _AHEAD)], 0, row, 0)
    for i in range(first, last):
        row = job.start + i
        if listed:
            row, soon = ids[np.uint64(i)], np.uint64(min(i + _AHEAD, last - 1))
            later = ids[np.uint64(min(i + _LEAD, last - 1))]
            if job.stamps:
                prefetch(job.stamps + 4 * later)
            call(job.fetch, at, ids[soon], places[soon] if placed else np.int64(soon), later, 0)
            if aged:
                _fetch_coefficients(task, header, stamps[np.uint64(ids[soon])])
        place = places[np.uint64(i)] if placed else i
        stamp = stamps[np.uint64(row)] if aged else 0
        age = (header.now - stamp) & (header.size - 1) if aged else 0
        if age < task.min_age:
            continue
        entry = (age - 1) * RECENT_WIDTH
        if age == 0:
            call(job.fresh, at, row, place, 0, i)
        elif age <= task.ages and recent[np.uint64(entry + TERMS - 1)] <= _RECENT_TERMS:
            call(job.behind, at, row, place, task.recent + 8 * entry, i)
        else:
            if stamp != described:
                described = stamp
                needed = write_coefficients(header, stamp, coefficients)
                if needed > room:
                    return i, needed
            call(job.behind, at, row, place, np.int64(scratch), i)
        if task.new_stamp >= 0:
            stamps[np.uint64(row)] = task.new_stamp
    return last, 0


@Kernel
def replay(address: int) -> None:
    """Play the steps that one job's rows have missed, a chunk of rows at a time.

    `behind` unpacks the rows into a buffer that stays in the cache, oldest first. Each step is then
    a dense one over those that missed it, and `fresh` packs them again. So the processor has many
    vectors in flight, however narrow the rows. `scalars` and `keys` are the latest step's.
    """
    task = view(address, 1, _REPLAY)[0]
    job = view(task.job, 1, JOB)[0]
    ids, stamps = view(job.ids, job.count, np.int64), view(job.stamps, 1 << 62, np.int32)
    buffer = np.empty(task.planes * task.plane + LINE, np.uint8)
    moving, stepping = np.empty(task.size // 8, np.int64), np.zeros(TENSORS + task.planes, np.int64)
    for k in range(len(moving)):
        moving[k] = view(task.job, len(moving), np.int64)[k]
    moving[_VALUES], moving[_PLANE] = (np.int64(buffer.ctypes.data) + LINE - 1) & -LINE, task.plane
    for k in range(task.planes):
        stepping[TENSORS + k] = moving[_VALUES] + k * task.plane
    rows, ages = np.empty(task.chunk, np.int64), np.empty(task.chunk, np.int64)
    while True:
        first, count = fetch_add(address, task.chunk), 0
        if first >= job.count:
            return
        for i in range(first, min(first + task.chunk, job.count)):
            row = ids[i] if job.ids else job.start + i
            age = (task.now - stamps[row]) & task.mask
            if age >= task.min_age:
                call(job.fetch, task.job, row, 0, row, 0)
                k, count = count, count + 1
                while k > 0 and ages[k - 1] < age:
                    rows[k], ages[k] = rows[k - 1], ages[k - 1]
                    k -= 1
                rows[k], ages[k] = row, age
        for k in range(count):
            call(job.behind, np.int64(moving.ctypes.data), rows[k], k, 0, 0)
        due = 0
        for age in range(ages[0] if count else 0, 0, -1):
            while due < count and ages[due] >= age:
                due += 1
            stepping[_SCALARS] = task.scalars - (age - 1) * task.stride
            if task.keys:
                stepping[_NOISE] = view(task.keys - 8 * (age - 1), 1, np.int64)[0]
            call(task.step, np.int64(stepping.ctypes.data), 0, due * task.width, 0, 0)
        for k in range(count):
            call(job.fresh, np.int64(moving.ctypes.data), rows[k], k, 0, 0)
            stamps[rows[k]] = task.now
        buffer[0] = buffer[0]  # Keeps it alive until here.


@Kernel
def group(address: int) -> None:
    """Check each list of ids, and chain each id to the next position that holds it too.

    The plan is three arrays of `total` items, in which a list's part begins at its `start`: the
    `found` distinct ids, their first positions, and the chains. If an id is out of range, `found`
    becomes -1 minus its position.
    """
    task = view(address, 1, _GROUPING)[0]
    lists, plan = view(task.lists, task.count, ID_LIST), view(task.plan, 3 * task.total, np.int64)
    while True:
        number = fetch_add(address, 1)
        if number >= task.count:
            return
        own = lists[number]
        ids = view(own.ids, own.count, np.int64)
        own.found = -1 - _out_of_range(ids, 0, own.count, own.rows)
        if own.found == 0:
            distinct, firsts = plan[own.start :], plan[task.total + own.start :]
            own.found = _chain(ids, own.rows, distinct, firsts, plan[2 * task.total + own.start :])


@helper
def _chain(ids: Any, rows: int, distinct: Any, firsts: Any, links: Any) -> int:
    count, bits = len(ids), 2
    while 1 << bits < 3 * min(count, rows):
        bits += 1
    # An open-addressed hash table of positions. Going backwards leaves the chains ascending.
    heads, mask = np.full(1 << bits, -1, np.int32), (1 << bits) - 1
    is_first = np.ones(count + 1, np.uint8)
    for i in range(count - 1, -1, -1):
        if i >= _HASHED_AHEAD:
            prefetch(np.int64(heads.ctypes.data) + 4 * _hash(ids[i - _HASHED_AHEAD], bits))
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
    return found


@helper
def _hash(row: int, bits: int) -> Any:
    return np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
