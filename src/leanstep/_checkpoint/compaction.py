"""Decides when a chain gives way to a new base.

A chain may take twice a whole checkpoint's space, and twice its time to load. Time is estimated as
*work*: the bytes of a base that take as long to load. The constants come from timing each piece on
a CPU, and lean high. `python -m benchmarks.checkpoints` measures the outcome.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from leanstep._checkpoint.manifest import Listing
from leanstep._tables.changes import Skipped

# The bytes around a block's numbers, in its file and in the index.
_LEAST_WRAPPING, _MOST_WRAPPING = 1000, 2500

# For each byte of a table.
_LISTED, _SWEEP, _REPLAYED_STEP = 2.0, 0.3, 0.05

# Whatever the size. Each step also catches up some old rows, to keep the history short.
_PART, _BLOCK, _STEP, _ROWS_PER_STEP = 2**19, 2**18, 2**15, 128

#: A small checkpoint loads in no time, so its increments may take this much: about 0.1 s.
_ALLOWANCE = 2**26


class Estimate(NamedTuple):
    """Some tensors that a save may write."""

    nbytes: int = 0
    blocks: int = 0
    work: float = 0

    @staticmethod
    def total(estimates: Sequence["Estimate"]) -> "Estimate":
        return Estimate(*map(sum, zip(*estimates, strict=True)))


def listed_rows(nbytes: int, blocks: int) -> Estimate:
    return Estimate(nbytes, blocks, _LISTED * nbytes + _BLOCK * blocks)


def catching_up(steps: Sequence[Skipped], rows: int, row_bytes: int, ranks: int) -> float:
    """Estimate the work of taking a table's other rows through some steps."""
    replayed = sum(step.catch_up is None for step in steps)
    restarts = sum(a.catch_up is not b.catch_up for a, b in itertools.pairwise(steps))
    sweeps = replayed * _REPLAYED_STEP + restarts * _SWEEP
    each = _STEP + _LISTED * row_bytes * min(_ROWS_PER_STEP, rows // 512)
    return len(steps) * each * ranks + sweeps * rows * row_bytes


def work_of(increment: Estimate, ranks: int) -> int:
    return int(increment.work + _PART * ranks)


def has_room(
    chain: Sequence[Listing], increment: Estimate, whole: Estimate, moving: int, ranks: int
) -> bool:
    """Tell whether a chain may grow. `moving` is the size of the tables that a load must sweep."""
    size = sum(part.size for part in chain) + increment.nbytes + _MOST_WRAPPING * increment.blocks
    work = sum(part.work for part in chain) + work_of(increment, ranks) + _SWEEP * moving
    small = size <= 2 * (whole.nbytes + _LEAST_WRAPPING * whole.blocks) - 250 * len(chain)
    return small and work <= whole.nbytes + max(whole.nbytes, _ALLOWANCE * ranks)
