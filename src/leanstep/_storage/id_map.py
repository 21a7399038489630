"""A map from int64 ids to row numbers, which knows the rows that were used least recently.

It is a chained hash table that grows by linear hashing (Litwin, 1980): each new id splits a bucket
or two, so there is never a pause to rehash, nor a second copy. An id costs 26 bytes: itself (8),
the time of its last use (8), the next row in its chain (4), and a bucket and a half (6).

Row 0 is never given out. It stands for "none", at the end of a chain and in results.
"""

import secrets
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from leanstep._backends.cpu import threads
from leanstep._jit import Kernel
from leanstep._storage import id_loops
from leanstep._storage.growing import with_room

Int64s = NDArray[np.int64]

NONE: Int64s = np.empty(0, np.int64)
MOST_ROWS = 2**31 - 2

_QUEUE_SHARE, _SHORTEST_QUEUE, _SAMPLES = 32, 2**12, 2**12


def to_array(tensor: torch.Tensor) -> Int64s:
    """Copy int64s on the host for the map.

    Torch can never resize memory that NumPy has seen, yet does so when it adds sparse gradients.
    """
    return tensor.clone(memory_format=torch.contiguous_format).numpy().reshape(-1)


def distinct(*parts: Int64s) -> Int64s:
    """Return the values in some arrays, ascending. `np.unique` takes ten times as long to hash."""
    values = np.sort(np.concatenate(parts))
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


class IdMap:
    """The map. Its methods take contiguous 1-d int64 arrays.

    Attributes:
        top: The first row that has never been given out.
        history: How often this map, and each that it is a copy of, has added ids, by their names.
    """

    def __init__(self) -> None:
        self._entries, self.top = np.zeros((1, 2), np.int64), 1
        self._chain, self._heads, self._buckets = np.zeros(1, np.int32), np.zeros(1, np.int32), 1
        self._free, self._free_count = np.zeros(1, np.int32), 0
        # No result depends on the salt. It keeps outsiders from choosing ids that collide.
        self._salt = secrets.randbits(63)
        self._name = secrets.randbits(63)
        self.history: dict[int, int] = {}
        self._locate()
        self.forget_order()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"history": {}} | state, _name=secrets.randbits(63))
        self._locate()

    @property
    def layout(self) -> tuple[int, int]:
        """A mark that no other map has, and that changes whenever a row is given to an id."""
        return self._name, self.history.get(self._name, 0)

    def has_had_all_of(self, other: "IdMap") -> bool:
        """Tell whether each of another map's ids is in this one, or is known to have been."""
        is_ahead = all(self.history.get(name, 0) >= n for name, n in other.history.items())
        return is_ahead or bool(self.find(other.ids[other.live_rows()]).all())

    def _locate(self) -> None:
        self._addresses = [a.ctypes.data for a in (self._heads, self._chain, self._entries)]

    @property
    def ids(self) -> Int64s:
        """The id in each row."""
        return self._entries[:, 0]

    @property
    def last_used(self) -> Int64s:
        """The time at which each row was last used, which is positive. A free row has 0."""
        return self._entries[:, 1]

    def __len__(self) -> int:
        return self.top - 1 - self._free_count

    def live_rows(self) -> Int64s:
        return np.flatnonzero(self.last_used[: self.top])

    def live_rows_from(self, start: int, count: int) -> Int64s:
        """Return the first `count` rows in use from `start` on, without a pass over them all."""
        parts, length = [NONE], max(count, _SAMPLES)
        while count and start < self.top:
            parts.append(start + np.flatnonzero(self.last_used[start : start + length])[:count])
            start, count = start + length, count - len(parts[-1])
        return np.concatenate(parts)

    def sample(self, count: int, generator: torch.Generator | None) -> Int64s:
        """Draw ids uniformly, with replacement. There must be some."""

        def draw(low: int, high: int, size: int) -> Int64s:
            return torch.randint(low, high, (size,), generator=generator, device="cpu").numpy()

        if self._free_count and count > len(self):  # Listing the rows takes less than retrying.
            return self.ids[self.live_rows()[draw(0, len(self), count)]]
        rows = NONE
        while len(rows) < count:
            drawn = draw(1, self.top, (count - len(rows)) * (self.top - 1) // len(self))
            rows = np.concatenate([rows, drawn[self.last_used[drawn] > 0]])
        return self.ids[rows[:count]]

    def free_rows(self) -> NDArray[np.int32]:
        """Return the rows below `top` that have no id. The last are reused first."""
        return self._free[: self._free_count]

    def find(self, ids: Int64s) -> Int64s:
        """Return the row of each id, or 0."""
        rows = np.empty_like(ids)
        self._run(id_loops.find, rows, threads.count_for(16 * len(ids)), keys=ids.ctypes.data)
        return rows

    def find_and_touch(self, ids: Int64s, now: int) -> tuple[Int64s, bool]:
        """Return what `find` does, and whether every id has a row. Only then are they touched."""
        if threads.count_for(16 * len(ids)) == 1:
            rows = np.empty_like(ids)
            return rows, self._run(id_loops.use, rows, keys=ids.ctypes.data, clock=now).clock > 0
        if are_known := np.count_nonzero(rows := self.find(ids)) == len(ids):
            self.touch(rows, now)
        return rows, bool(are_known)

    def touch(self, rows: Int64s, now: int) -> None:
        """Note that rows are being used. Those that are free stay so."""
        self._run(id_loops.touch, rows, clock=now)

    def top_after(self, added: int, removed: int, busy: Int64s) -> int:
        """Tell what `top` will be after a `remove` and an `add` of so many rows."""
        held = distinct(busy[self.last_used[busy] == 0]) if self._free_count else NONE
        reusable = self._free_count - int(np.count_nonzero(held)) + removed
        return self.top + max(0, added - reusable)

    def reserve(self, top: int) -> None:
        """Allocate all that the map needs until `top` passes the given value."""
        if top > len(self._chain) or top * 3 // 2 > len(self._heads):
            entries, chain = with_room(self._entries, top), with_room(self._chain, top)
            heads = with_room(self._heads, top * 3 // 2)
            self._entries, self._chain, self._heads = entries, chain, heads
            self._locate()

    def add(self, ids: Int64s, now: int | Int64s, busy: Int64s = NONE) -> Int64s:
        """Give rows to distinct ids that have none. Free rows are reused, unless `busy`."""
        reused = self._take_free(len(ids), busy)
        top = self.top + len(ids) - len(reused)
        self.reserve(top)
        rows = np.concatenate([reused, np.arange(self.top, top)])
        self.ids[rows], self.last_used[rows], self.top = ids, now, top
        if len(ids):
            self.history[self._name] = self.layout[1] + 1
        self._buckets = self._run(id_loops.link, rows, wanted_buckets=top * 3 // 2).buckets
        return rows

    def _take_free(self, count: int, busy: Int64s) -> Int64s:
        held = busy[self.last_used[busy] == 0] if self._free_count else NONE
        last = self._free[max(0, self._free_count - count - len(held)) : self._free_count]
        if len(held):  # These go beneath the others.
            skipped = np.isin(last, held)
            last[:] = np.concatenate([last[skipped], last[~skipped]])
            last = last[np.count_nonzero(skipped) :]
        taken = last[max(0, len(last) - count) :].astype(np.int64)
        self._free_count -= len(taken)
        return taken

    def remove(self, rows: Int64s) -> None:
        """Free distinct rows that are in use."""
        self._free = with_room(self._free, self._free_count + len(rows))
        self._run(id_loops.unlink, rows)
        self.last_used[rows] = 0
        self._free[self._free_count : self._free_count + len(rows)] = rows
        self._free_count += len(rows)

    # Eviction is exact, yet a use costs one write. The queue holds, in order, every row that was
    # last used at or before the horizon. A row that has been used since is skipped in its turn.

    def forget_order(self) -> None:
        """Call this after giving rows a time that lies in the past."""
        self._queue, self._horizon = np.empty(0, np.int32), 0

    def evict(self, count: int, before: int, now: int, busy: Int64s = NONE) -> Int64s:
        """Free the `count` least recently used rows, or all that were last used before `before`.

        Whichever are fewer go, and are returned. `busy` rows stay. Ties are broken by id, so that
        the choice doesn't depend on where the rows lie. No later use may come before `now`.
        """
        gone, spared = [NONE], []
        while count > 0:
            if not len(self._queue):
                if self._horizon >= before - 1:
                    break
                self._refill(count if before == now else 0, before if before < now else 0, now)
            front = self._queue[: min(2 * count + 16, _SHORTEST_QUEUE)].astype(np.int64)
            times = self.last_used[front]
            queued = (times > 0) & (times <= self._horizon)
            held = busy[self.last_used[busy] <= self._horizon]
            free_to_go = queued & ~np.isin(front, held) if len(held) else queued
            stops = queued & (times >= before) | (np.cumsum(free_to_go) > count)
            end = int(stops.argmax()) if stops.any() else len(front)
            gone.append(front[:end][free_to_go[:end]])
            spared += front[:end][(queued & ~free_to_go)[:end]].tolist()
            self.remove(gone[-1])
            count, self._queue = count - len(gone[-1]), self._queue[end:]
            if end < len(front):
                break
        if spared:
            self._queue = np.concatenate([spared, self._queue], dtype=np.int32)
        return np.concatenate(gone)

    def _refill(self, count: int, before: int, now: int) -> None:
        """Move the horizon on, past about `count` rows at least, and all that precede `before`.

        That takes a pass over the times, so a fixed share of the rows is queued in any case.
        """
        times, stride = self.last_used[: self.top], max(1, self.top // _SAMPLES)
        old = self._horizon
        sample = np.sort(times[::stride][times[::stride] > old])
        place = max(count, self.top // _QUEUE_SHARE, _SHORTEST_QUEUE) // stride
        estimate = int(sample[place]) if place < len(sample) else now
        self._horizon = new = min(max(estimate, before - 1), now - 1)
        blocks = ((start, times[start : start + 2**16]) for start in range(0, self.top, 2**16))
        rows = np.concatenate([i + np.flatnonzero((t > old) & (t <= new)) for i, t in blocks])
        rows = rows[np.argsort(id_loops.scramble(self.ids[rows]))]
        self._queue = rows[np.argsort(times[rows], kind="stable")].astype(np.int32)

    def _run(self, kernel: Kernel, rows: Int64s, thread_count: int = 1, **more: int) -> Any:
        """Run a kernel over a batch, and return its task as it left it."""
        batch = rows.ctypes.data, len(rows)
        task = id_loops.Batch(0, *self._addresses, self._buckets, self._salt, *batch, **more)
        threads.run(kernel, task, thread_count)
        return task
