"""The compiled loops of the hash table that `id_map.py` explains."""

from typing import Any

import numpy as np

from leanstep._jit import Kernel, fetch_add, helper, prefetch, struct, view

#: An id map's arrays and sizes, and a batch of `count` keys (ids) and their rows.
Batch, _BATCH = struct(
    "taken heads chain entries buckets salt rows count keys clock wanted_buckets"
)

#: What the map holds for each row. A lookup reads one field and writes the other.
ENTRY = np.dtype([("id", np.int64), ("last_used", np.int64)])

_WALKED_TOGETHER = 256
_AHEAD = 16  # how many items ahead of its use memory is prefetched
_ANY = 1 << 40  # the length of an array whose end doesn't matter


def _mix(bits: Any) -> Any:
    """Scramble uint64s one to one, with the finalizer of SplitMix64 (Steele et al., 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


mix = helper(_mix)


def scramble(ids: Any) -> Any:
    """Return a uint64 hash of each int64 id, the same in every process and release."""
    return _mix(ids.view(np.uint64))


@helper
def _mask(buckets: int) -> int:
    """Return the fewest one bits that can number every bucket."""
    mask = 0
    while mask < buckets - 1:
        mask = 2 * mask + 1
    return mask


@helper
def _bucket(key: int, salt: int, buckets: int, mask: int) -> Any:
    bucket = np.int64(mix(np.uint64(key ^ salt))) & mask
    return bucket if bucket < buckets else bucket & (mask >> 1)


@helper
def _arrays(task: Any) -> tuple[Any, Any, Any, Any]:
    heads, chain = view(task.heads, _ANY, np.int32), view(task.chain, _ANY, np.int32)
    return heads, chain, view(task.entries, _ANY, ENTRY), view(task.rows, task.count, np.int64)


@helper
def claim(address: int, count: int, size: int) -> tuple[int, int]:
    """Take this thread's next share of a task whose first field counts the items taken."""
    start = min(fetch_add(address, size), count)
    return start, min(start + size, count)


@helper
def _find(address: int) -> None:
    """Walk many chains together, a link in each round, so that their cache misses overlap."""
    task = view(address, 1, _BATCH)[0]
    heads, chain, entries, rows = _arrays(task)
    keys, mask = view(task.keys, task.count, np.int64), _mask(task.buckets)
    walking = np.empty(_WALKED_TOGETHER, np.int64)
    while True:
        start, stop = claim(address, task.count, _WALKED_TOGETHER)
        if start == stop:
            return
        for i in range(start, stop):
            rows[i] = _bucket(keys[i], task.salt, task.buckets, mask)
            prefetch(task.heads + 4 * rows[i])
        for i in range(start, stop):
            rows[i], walking[i - start] = heads[rows[i]], i
            prefetch(task.entries + 16 * rows[i])
        count = stop - start
        while count:
            left = 0
            for i in walking[:count]:  # No branch here depends on a miss.
                wrong = (entries[rows[i]].id != keys[i]) & (rows[i] != 0)
                prefetch(task.chain + 4 * rows[i] * wrong)
                walking[left] = i
                left += wrong
            count = left
            for i in walking[:count]:
                rows[i] = chain[rows[i]]
                prefetch(task.entries + 16 * rows[i])


@Kernel
def find(address: int) -> None:
    """Set `rows` to the rows of `keys`, or to 0."""
    _find(address)


@Kernel
def use(address: int) -> None:
    """Like `find`, on one thread. Stamp the rows with `clock`, or if one is 0, clear `clock`."""
    _find(address)
    task = view(address, 1, _BATCH)[0]
    _, _, entries, rows = _arrays(task)
    for row in rows:
        if row == 0:
            task.clock = 0
            return
    for row in rows:
        entries[row].last_used = task.clock


@Kernel
def touch(address: int) -> None:
    """Stamp those of `rows` that are in use with `clock`."""
    task = view(address, 1, _BATCH)[0]
    _, _, entries, rows = _arrays(task)
    for i in range(task.count):
        prefetch(task.entries + 16 * rows[min(i + 2 * _AHEAD, task.count - 1)])
        if entries[rows[i]].last_used:
            entries[rows[i]].last_used = task.clock


@helper
def _buckets_of(task: Any) -> Any:
    """Return the bucket of each row's id, and start loading them."""
    _, _, entries, rows = _arrays(task)
    buckets, mask = np.empty(task.count, np.int64), _mask(task.buckets)
    for i in range(task.count):
        buckets[i] = _bucket(entries[rows[i]].id, task.salt, task.buckets, mask)
        prefetch(task.heads + 4 * buckets[i])
    return buckets


@Kernel
def link(address: int) -> None:
    """Split buckets until there are `wanted_buckets`, and then put `rows` into their chains."""
    task = view(address, 1, _BATCH)[0]
    heads, chain, entries, rows = _arrays(task)
    mask = _mask(task.buckets)
    while task.buckets < task.wanted_buckets:
        if task.buckets > mask:
            mask = 2 * mask + 1
        split = task.buckets & (mask >> 1)
        task.buckets += 1
        ahead = heads[min(split + _AHEAD, task.buckets - 1)]
        prefetch(task.entries + 16 * ahead)
        prefetch(task.chain + 4 * ahead)
        row, heads[split] = heads[split], 0
        while row:
            bucket, following = _bucket(entries[row].id, task.salt, task.buckets, mask), chain[row]
            chain[row], heads[bucket] = heads[bucket], row
            row = following
    for i, bucket in enumerate(_buckets_of(task)):
        chain[rows[i]], heads[bucket] = heads[bucket], rows[i]


@Kernel
def unlink(address: int) -> None:
    """Take `rows` out of their chains."""
    task = view(address, 1, _BATCH)[0]
    heads, chain, _, rows = _arrays(task)
    buckets = _buckets_of(task)
    for i, bucket in enumerate(buckets):
        ahead = min(i + _AHEAD, task.count - 1)
        prefetch(task.chain + 4 * rows[ahead])
        prefetch(task.chain + 4 * heads[buckets[ahead]])
        before = heads[bucket]
        if before == rows[i]:
            heads[bucket] = chain[rows[i]]
        else:
            while before and chain[before] != rows[i]:
                before = chain[before]
            if before:
                chain[before] = chain[rows[i]]
