"""Tells the user when steps cost as much as whole tables: once for each cause."""

import collections
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from leanstep._warnings import warn_dense_cost

# Sweeps are judged so many steps' worth at a time.
_SWEEPS = 5

#: A smaller table's dense step costs little more than a sparse one, and its sweep takes too little
#: time to be told from a busy machine's hiccups.
SMALLEST_TOLD_OF = 2**18


class Obstacle(NamedTuple):
    """Why a table's rows can't be left behind, and what the user can do about it."""

    cause: str
    repair: str = ""


class _Sweeps(NamedTuple):
    """The sweeps that came after one step: when the first began, and each cause's time."""

    step: int
    start: float
    seconds: collections.Counter[str]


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

    def warn(self, cause: str, message: str) -> None:
        if cause not in self._told:
            self._told.add(cause)
            warn_dense_cost(message)

    def warn_every_row(self, obstacle: Obstacle, shapes: Sequence[Sequence[int]]) -> None:
        """Say that each step updates all the rows of parameters of the given shapes."""
        cause, repair = obstacle
        largest = tuple(max(shapes, key=math.prod))
        which = "a parameter" if len(shapes) == 1 else f"{len(shapes)} parameters, the largest"
        self.warn(
            cause,
            f"{self._caller}: each step will update every row of {which} of shape {largest}, "
            f"because {cause}. {repair + ', or pass' if repair else 'Pass'} {self._lazy} to "
            "update only the rows that a batch touched, which gives other results.",
        )

    def note_sweep(self, cause: str, shape: Sequence[int], start: float) -> None:
        """Count a sweep that has just ended. Warn if they come on every step, or take most time."""
        seconds, how = time.perf_counter() - start, ""
        if not self._window or self._window[-1].step != self.steps:
            self._window.append(_Sweeps(self.steps, start, collections.Counter()))
        if math.prod(shape) >= SMALLEST_TOLD_OF:
            self._window[-1].seconds[cause] += seconds  # type: ignore[assignment]
        if len(self._window) < _SWEEPS:
            return
        oldest, *others, newest = self._window
        spent = sum((sweeps.seconds for sweeps in others), oldest.seconds)
        if oldest.step == newest.step - _SWEEPS + 1:
            how = "after every step, so each step costs a sweep of the table"
        elif (share := spent.total() / (newest.start - oldest.start)) > 0.5:
            cause, how = (
                spent.most_common(1)[0][0],
                f"so often that it takes {share:.0%} of the time",
            )
        if how:
            self.warn(
                cause,
                f"`{cause}` needs every row of a table of shape {tuple(shape)} {how}. Do it less "
                "often, look up only the rows that you need (weight[ids], leanstep.gather), or "
                f"pass {self._lazy} to the optimizer.",
            )
