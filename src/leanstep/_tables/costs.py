"""Tells the user when steps cost as much as whole tables: once for each cause."""

import collections
import math
import time
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from leanstep._warnings import warn_dense_cost

# Sweeps are judged so many steps' worth at a time.
_SWEEPS = 5

#: A smaller table's dense step costs little more than a sparse one, and its sweep takes too little
#: time to be told from a busy machine's hiccups.
SMALLEST_TOLD_OF = 2**18


class Fallback(NamedTuple):
    """Why a table's rows can't be left behind, and what the user can do about it."""

    cause: str
    repair: str = ""


class Use(NamedTuple):
    """An operator of torch's that was given a table with gradients on, so that they may be dense.

    Attributes:
        is_whole: Whether it needed every row.
        is_square: Whether it was given the table twice, as in `weight * weight`.
        with_sparse: Whether it was also given a sparse tensor.
        span: The rows that it was given, if they were a slice of the table.
    """

    operator: str
    is_whole: bool
    is_square: bool
    with_sparse: bool
    span: range | None


class _Sweeps(NamedTuple):
    """The sweeps that came after one step: when the first began, and each cause's time."""

    step: int
    start: float
    seconds: dict[str, float]


class Costs:
    """One optimizer's account.

    Args:
        caller: The name to put in messages.
        lazy: The option with which its steps would leave other rows alone.

    Attributes:
        steps: How many steps it has taken.
    """

    def __init__(self, caller: str, lazy: str = "lazy=True") -> None:
        self._caller, self._lazy, self.steps = caller, lazy, 0
        self._told: set[str] = set()
        self._window: collections.deque[_Sweeps] = collections.deque(maxlen=_SWEEPS)
        self._uses: weakref.WeakKeyDictionary[Any, tuple[int, dict[Use, None]]]
        self._uses = weakref.WeakKeyDictionary()  # by column: the latest step with any, and those

    def note_use(self, column: Any, func: Any, args: Sequence[Any], rows: Any) -> None:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        is_square = len(tensors) == 2 and tensors[0] is tensors[1]
        with_sparse = any(tensor.layout is not torch.strided for tensor in tensors)
        span = rows if isinstance(rows, range) else None
        if self._uses.get(column, (None,))[0] != self.steps:
            self._uses[column] = self.steps, {}
        use = Use(str(func.overloadpacket), rows is None, is_square, with_sparse, span)
        self._uses[column][1][use] = None

    def uses(self, column: Any) -> list[Use]:
        """Return the uses of a table's weights since the last step."""
        step, uses = self._uses.get(column, (None, {}))
        return list(uses) if step == self.steps else []

    def warn(self, cause: str, message: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            warn_dense_cost(message)

    def warn_every_row(self, fallback: Fallback, shapes: Sequence[Sequence[int]]) -> None:
        """Say that each step updates all the rows of parameters of the given shapes."""
        cause, repair = fallback
        largest = tuple(max(shapes, key=math.prod))
        which = "a parameter" if len(shapes) == 1 else f"{len(shapes)} parameters, the largest"
        self.warn(
            cause,
            f"{self._caller}: each step will update every row of {which} of shape {largest}, "
            f"because {cause}. {repair + ', or pass' if repair else 'Pass'} {self._lazy} to "
            "update only the rows that a batch touched, which gives other results.",
        )

    def note_dense_uses(self, uses: dict[str, float], shape: Sequence[int]) -> None:
        """Count as sweeps the uses of a gradient that needed every row, and forget them."""
        while uses:
            cause, seconds = uses.popitem()
            if math.prod(shape) >= SMALLEST_TOLD_OF:
                self.note_sweep(f"{cause} of .grad", shape, time.perf_counter() - seconds)

    def note_sweep(self, cause: str, shape: Sequence[int], start: float) -> None:
        """Count a sweep that has just ended. Warn if they come on every step, or take most time."""
        seconds = time.perf_counter() - start if math.prod(shape) >= SMALLEST_TOLD_OF else 0.0
        if not self._window or self._window[-1].step != self.steps:
            self._window.append(_Sweeps(self.steps, start, collections.defaultdict(float)))
        self._window[-1].seconds[cause] += seconds
        if len(self._window) < _SWEEPS:
            return
        *earlier, newest = self._window
        spent = sum(sum(sweeps.seconds.values()) for sweeps in earlier)
        if earlier[0].step == newest.step - _SWEEPS + 1:
            how = "after every step, so each step costs a sweep of the table"
        elif (share := spent / (newest.start - earlier[0].start)) > 0.5:
            how = f"so often that it takes {share:.0%} of the time"
        else:
            return
        # Only the first reader after a step sweeps, so one that came once can hide the usual one.
        counts = collections.Counter(name for sweeps in self._window for name in sweeps.seconds)
        if counts[cause] > _SWEEPS // 2:
            who = f"`{cause}`"
        elif max(counts.values()) <= _SWEEPS // 2:
            cause, who = "several readers", "One of " + ", ".join(f"`{name}`" for name in counts)
        else:
            return
        self.warn(
            cause,
            f"{who} needs every row of a table of shape {tuple(shape)} {how}. Do it less often, or "
            "look up only the rows that you need (weight[ids], leanstep.gather). Passing "
            f"{self._lazy} to the optimizer also avoids it, but gives other results.",
        )
