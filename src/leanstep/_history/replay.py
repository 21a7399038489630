"""The latest steps of a rule whose missed steps have no closed form, kept to be played again."""

import copy

import numpy as np
from numpy.typing import NDArray

from leanstep._rules.encoding import noise_key
from leanstep._rules.tape import Tape, Update


class Replay:
    """Steps that share a tape. A row's stamp is how many of them it has had, modulo `size`.

    Args:
        tape: The rule's update.
        longest: The most steps that a row will miss, or None for no limit.

    Attributes:
        steps: How many have been recorded.
    """

    size = 2**30

    def __init__(self, tape: Tape, longest: int | None) -> None:
        self.tape, self._longest, self.steps = tape, longest, 0
        width = sum(op[0] == "scalar" for op in tape.ops)
        self._records = np.empty((16, 1 + width))  # each step's count, and then its scalars
        self._kept = 0

    def copy(self) -> "Replay":
        other = copy.copy(self)
        other._records = self._records.copy()
        return other

    @property
    def now(self) -> int:
        """The stamp of a row that is current."""
        return self.steps % self.size

    @property
    def following(self) -> int:
        """What `now` will be after the next step."""
        return (self.steps + 1) % self.size

    def accepts(self, update: Update) -> bool:
        """Tell whether `advance` can take this step."""
        return update.tape is self.tape

    def advance(self, update: Update, count: int) -> None:
        """Record a step, before which the tables had taken `count`."""
        if self._kept == len(self._records):
            needed = self._records[-(self._longest or self._kept) :]
            self._records, self._kept = np.concatenate([needed, needed]), len(needed)
        self._records[self._kept] = count, *update.scalars
        self._kept, self.steps = self._kept + 1, self.steps + 1

    def latest(self) -> Update:
        """Return the step that was recorded last."""
        return Update(self.tape, self.scalars()[-1].tolist())

    def scalars(self) -> NDArray[np.float64]:
        """Return a row for each step that a row may have missed, the latest last."""
        return self._records[: self._kept, 1:]

    def keys(self, seed: int) -> NDArray[np.int64]:
        """Return the key with which each of those steps rounded a table's weights."""
        return noise_key(seed, self._records[: self._kept, 0].astype(np.uint64)).astype(np.int64)
