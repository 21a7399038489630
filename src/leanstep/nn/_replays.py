"""Lets activation checkpointing read the same rows again, whatever has been admitted since."""

import collections
import dataclasses
import weakref
from collections.abc import Callable

import xxhash

from leanstep import _torch
from leanstep._storage.id_map import Int64s

_MOST_KEPT = 4096


@dataclasses.dataclass(eq=False)
class _Pass:
    """A lookup that may be repeated.

    Attributes:
        digest: A hash of its ids.
        position: The number that autograd was about to give to its next node.
        region: Returns the hook that stands for its non-reentrant checkpoint, if it is in one.
    """

    digest: int
    rows: Int64s
    position: int
    region: Callable[[], object] | None


class Replays:
    """The lookups since the last step that the backward pass may ask for again."""

    def __init__(self) -> None:
        self._passes: collections.deque[_Pass] = collections.deque(maxlen=_MOST_KEPT)
        self._run, self._repeated = (-1, -1), set[_Pass]()
        self._has_forgotten = False

    def clear(self) -> None:
        self._passes.clear()
        self._repeated.clear()
        self._has_forgotten = False

    def note(self, ids: Int64s, rows: Int64s) -> None:
        """Remember a lookup, if it is inside a checkpoint."""
        hook, is_reentrant = _torch.saving_hook(), _torch.inside_function()
        if hook is None and not is_reentrant:
            return
        while self._passes and (region := self._passes[0].region) and region() is None:
            self._passes.popleft()
        self._has_forgotten |= len(self._passes) == _MOST_KEPT
        region = None if is_reentrant else _refer_to(hook)
        self._passes.append(_Pass(_digest(ids), rows, _torch.next_node(), region))

    def recall(self, ids: Int64s) -> Int64s | None:
        """Return the rows that the first pass found, if this lookup repeats one."""
        node = _torch.running_node_number()
        if node is None or not (self._passes or self._has_forgotten):
            return None
        if self._has_forgotten:
            raise RuntimeError(
                f"A dynamic table was called over {_MOST_KEPT} times inside activation checkpoints "
                "since its last step, and no longer knows what the first calls read. Look the ids "
                "up outside the checkpoints, or in fewer calls."
            )
        digest = _digest(ids)
        alike = [p for p in self._passes if p.digest == digest and (not p.region or p.region())]
        # A reentrant checkpoint's node is made before its lookups. The node that makes the other
        # kind run again lies inside it, after any lookup that matters.
        found = [p for p in alike if p.position > node and p.region is None]
        before = [p.region for p in alike if p.position <= node and p.region]
        if before and _torch.saving_hook() is not None:
            found = [p for p in alike if p.region and p.region() is before[-1]()]
        if not (found := found or alike):
            return None
        if self._run != (run := (_torch.current_backward(), node)):
            self._run, self._repeated = run, set()
        first = next((p for p in found if p not in self._repeated), found[0])
        self._repeated.add(first)
        if first.region is None and not _torch.retains_graph():
            self._passes.remove(first)
        return first.rows

    def rows(self) -> list[Int64s]:
        """Return the rows that will get a gradient, though no graph shows it yet."""
        return [p.rows for p in self._passes if p.region is None]


def _digest(ids: Int64s) -> int:
    return xxhash.xxh3_128_intdigest(ids.data)


def _refer_to(hook: object) -> Callable[[], object]:
    try:
        return weakref.ref(hook)
    except TypeError:
        return lambda: hook
