"""The Numba loops. They serve every rule and dtype, by calling a *body* from bodies.py.

A body takes the address of a *job*, which describes the work on one table: the fields of `JOB`,
and then the address of each tensor. A *task* is one launch, over jobs that are laid end to end.
Threads take chunks of it from a shared counter, so a slow one holds nobody up.
"""

from typing import Any

import numpy as np

from leanstep._history.history import TERMS, write_coefficients
from leanstep._history.layout import ENTRY, HEADER
from leanstep._jit import (
    Kernel,
    allocate,
    call,
    fetch_add,
    free,
    helper,
    int64,
    prefetch,
    struct,
    view,
)

_, JOB = struct(
    # Bodies: for rows that are current, for those that are behind, and one that prefetches.
    "fresh behind fetch "
    # The number of elements, or of rows. These are `ids`, or without them a range from `start`.
    "count ids start stamps scalars noise "
    # The gradient or the buffer; the rows' places in it, unless those are in order; the next place
    # of each id in a gradient; the ids' weights in their bags; the bytes in a plane of the buffer.
    "values places links weights plane "
    # The bag of each place, if the gradient has a row for each bag.
    "bags "
    # `Columns.numbers`, if there are any.
    "numbers"
)
FIELD = {name: i for i, name in enumerate(JOB.names or ())}
TENSORS = len(FIELD)
_VALUES, _PLANE, _SCALARS, _NOISE = (FIELD[n] for n in ("values", "plane", "scalars", "noise"))

LINE = 64  # bytes in a cache line
_LEAD = 32  # A row's stamp and first cache lines are prefetched this many rows ahead.
_AHEAD = 16  # The rest of a row is prefetched this many rows ahead.
_HASHED_AHEAD = 32
_ENTRY = ENTRY.itemsize

#: What a row task's `fault` becomes, unless it is 1 plus the position of an id out of range.
BAD_OFFSETS = -1

# `taken` comes first in these, since its address is the task's. `size` is a job's bytes.
DenseTask, _DENSE = struct("taken chunk jobs count size")
RowTask, _ROWS = struct(
    "taken chunk jobs count size history min_age new_stamp limit offsets bags fault"
)
ReplayTask, _REPLAY = struct(
    "taken chunk job size min_age now mask width planes plane step scalars stride keys"
)
GroupTask, _GROUPING = struct("taken lists count plan total")
ShiftTask, _SHIFTING = struct("ids out samples tables size firsts rows fault")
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

    Ids are checked against `limit`, unless it is negative. With `offsets`, chunks are counted in
    bags, and an id's place is its bag.
    """
    task = view(address, 1, _ROWS)[0]
    room = int64(TERMS + 32)
    scratch = allocate(8 * room)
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
                break
        while first < last:
            first, needed = _some_rows(task, at, first, last, scratch, room)
            if needed > room:
                free(scratch)
                scratch, room = allocate(16 * needed), 2 * needed
        first = fetch_add(address, task.chunk)
    free(scratch)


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
def _some_rows(
    task: Any, at: int, first: int, last: int, scratch: int, room: int
) -> tuple[int, int]:
    """Work through rows until one's coefficients need more room. Return where, and how much."""
    job, header = view(at, 1, JOB)[0], view(task.history, 1, HEADER)[0]
    ids, places = view(job.ids, last, np.int64), view(job.places, last, np.int64)
    # The bodies could write anywhere, for all that the compiler knows, so fields are read once.
    fresh, behind, fetch, start, stamps_at = job.fresh, job.behind, job.fetch, job.start, job.stamps
    bags, pooled = view(job.bags, 1 << 62, np.int64), job.bags != 0
    listed, placed, aged = job.ids != 0, job.places != 0, task.history != 0
    stamps, min_age, new_stamp = view(stamps_at, 1 << 62, np.int32), task.min_age, task.new_stamp
    now = mask = ages = recent = entries = size = 0
    if aged:
        now, mask, ages = header.now, header.size - 1, header.ages
        size = 8 * header.width
        recent, entries = header.recent - size, header.entries  # Ages start at 1.
    described = -1
    for i in range(first, min(first + _LEAD, last) if listed else 0):
        row = ids[np.uint64(i)]
        prefetch(stamps_at + 4 * row)
        call(fetch, at, ids[np.uint64(first + (i - first) % _AHEAD)], 0, row, 0)
    for i in range(first, last):
        row = start + i
        if listed:
            row, soon = ids[np.uint64(i)], np.uint64(min(i + _AHEAD, last - 1))
            later = ids[np.uint64(min(i + _LEAD, last - 1))]
            place = places[soon] if placed else int64(soon)
            call(fetch, at, ids[soon], bags[np.uint64(place)] if pooled else place, later, 0)
            if stamps_at:
                prefetch(stamps_at + 4 * later)
            if aged:  # The rows streaming past keep evicting what a catch-up will look up.
                stamp = int64(stamps[np.uint64(ids[soon])])
                age = (now - stamp) & mask
                ahead = recent + size * age if age <= ages else entries + stamp * _ENTRY
                prefetch(ahead)
                prefetch(ahead + LINE)
                if size > 2 * LINE:  # A moving average's coefficients follow.
                    prefetch(ahead + 2 * LINE)
        place = places[np.uint64(i)] if placed else i
        stamp = int64(stamps[np.uint64(row)]) if aged else 0
        age = (now - stamp) & mask
        if age < min_age:
            continue
        known = recent + size * age
        if age == 0:
            call(fresh, at, row, place, 0, i)
        elif age <= ages and view(known, TERMS, np.float64)[TERMS - 1] >= 0:
            call(behind, at, row, place, known, i)
        else:
            if stamp != described:
                described = stamp
                needed = write_coefficients(header, stamp, scratch, room, new_stamp >= 0)
                if needed > room:
                    return i, needed
            call(behind, at, row, place, scratch, i)
        if new_stamp >= 0:
            stamps[np.uint64(row)] = new_stamp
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
    moving[_VALUES], moving[_PLANE] = (int64(buffer.ctypes.data) + LINE - 1) & -LINE, task.plane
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
            call(job.behind, int64(moving.ctypes.data), rows[k], k, 0, 0)
        due = 0
        for age in range(ages[0] if count else 0, 0, -1):
            while due < count and ages[due] >= age:
                due += 1
            stepping[_SCALARS] = task.scalars - (age - 1) * task.stride
            if task.keys:
                stepping[_NOISE] = view(task.keys - 8 * (age - 1), 1, np.int64)[0]
            call(task.step, int64(stepping.ctypes.data), 0, due * task.width, 0, 0)
        for k in range(count):
            call(job.fresh, int64(moving.ctypes.data), rows[k], k, 0, 0)
            stamps[rows[k]] = task.now
        buffer[0] = buffer[0]  # Keeps it alive until here.


@Kernel
def shift(address: int) -> None:
    """Add to ids, shaped (samples, tables, size), their tables' first rows, and check them."""
    task = view(address, 1, _SHIFTING)[0]
    tables, size, signs = task.tables, task.size, 0
    firsts, rows = view(task.firsts, tables, np.int64), view(task.rows, tables, np.int64)
    for start in range(0, 8 * task.samples * tables * size, 8 * tables * size):
        ids, out = view(task.ids + start, 0, np.int64), view(task.out + start, 0, np.int64)
        for k in range(size):
            for table in range(tables):
                at, own = np.uint64(table * size + k), np.uint64(table)
                out[at] = ids[at] + firsts[own]
                signs |= ids[at] | (rows[own] - 1 - ids[at])
    task.fault = signs < 0


@Kernel
def group(address: int) -> None:
    """Check each list of ids, and chain each id to the next position that holds it too.

    The plan is three arrays of `total` items, in which a list's part begins at its `start`: the
    `found` distinct ids, their first positions, and the chains. If an id is out of range, `found`
    becomes -1 minus its position.
    """
    task = view(address, 1, _GROUPING)[0]
    lists = view(task.lists, task.count, ID_LIST)
    while True:
        number = fetch_add(address, 1)
        if number >= task.count:
            return
        own = lists[number]
        ids = view(own.ids, own.count, np.int64)
        own.found = -1 - _out_of_range(ids, 0, own.count, own.rows)
        if own.found == 0:
            own.found = _chain(ids, own.rows, task.plan + 8 * own.start, 8 * task.total)


@helper
def _chain(ids: Any, rows: int, plan: int, part: int) -> int:
    count, bits = len(ids), int64(2)
    distinct, firsts = view(plan, count, np.int64), view(plan + part, count, np.int64)
    links = view(plan + 2 * part, count, np.int64)
    while 1 << bits < 4 * min(count, rows):
        bits += 1
    # An open-addressed hash table of positions, which count from 1 so that 0 is none. Going
    # backwards leaves the chains ascending.
    memory, mask = allocate((4 << bits) + count + 1), (1 << bits) - 1
    heads, is_later = view(memory, mask, np.int32), view(memory + (4 << bits), count, np.uint8)
    for i in range(count - 1, -1, -1):
        if i >= _HASHED_AHEAD:
            prefetch(memory + 4 * _hash(ids[np.uint64(i - _HASHED_AHEAD)], bits))
        row = ids[np.uint64(i)]
        slot = _hash(row, bits)
        head = int64(heads[np.uint64(slot)])
        while head and ids[np.uint64(head - 1)] != row:
            slot = (slot + 1) & mask
            head = int64(heads[np.uint64(slot)])
        links[np.uint64(i)], is_later[np.uint64(head)] = head - 1, 1
        heads[np.uint64(slot)] = i + 1
    found = 0
    for i in range(count):
        distinct[np.uint64(found)], firsts[np.uint64(found)] = ids[np.uint64(i)], i
        found += 1 - int64(is_later[np.uint64(i + 1)])
    free(memory)
    return found


@helper
def _hash(row: int, bits: int) -> Any:
    return int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
