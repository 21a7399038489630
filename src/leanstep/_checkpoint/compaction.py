"""Decides when a chain gives way to a new base.

A chain may take twice a whole checkpoint's space, and a few times as long to load. Time is
estimated as *work*, in bytes read at about 1 GB/s. The constants come from timing each piece on a
CPU, and lean high. `python -m benchmarks.checkpoints` measures the outcome.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from leanstep._checkpoint.manifest import Listing
from leanstep._tables.changes import Skipped

# The bytes around a block's numbers, with the index: at least in a base, at most in an increment.
_LEAST_WRAPPING, _MOST_WRAPPING = 1000, 800

# A listed row costs for each of its bytes, and a cache miss in each column.
_LISTED_BYTE, _LISTED_COLUMN = 2.0, 64

# A sweep's arithmetic goes with the weights, however narrowly their state is stored.
_SWEPT_WEIGHT, _SWEPT_ROW, _SWEEPS_PER_REPLAYED_STEP = 2.5, 12, 0.25

# Whatever the size. Each step also catches up some old rows, to keep the history short.
_PART, _BLOCK, _STEP, _ROWS_PER_STEP = 2**20, 2**16, 2**15, 128

#: A small table loads in no time, so its increments may take this much: about 0.1 s.
_ALLOWANCE = 2**26


class Estimate(NamedTuple):
    """Some tensors that a save may write."""

    nbytes: int = 0
    blocks: int = 0
    work: float = 0

    @staticmethod
    def total(estimates: Sequence["Estimate"]) -> "Estimate":
        return Estimate(*map(sum, zip(*estimates, strict=True)))


class Size(NamedTuple):
    """A table, with all of its shards."""

    rows: int
    width: int
    columns: int
    row_bytes: int

    def sweep(self) -> float:
        """Estimate the work of bringing every row up to date."""
        return self.rows * (_SWEPT_ROW + _SWEPT_WEIGHT * self.width)

    def visit(self, rows: int) -> float:
        """Estimate the work of reading and writing some scattered rows."""
        return rows * (_LISTED_BYTE * self.row_bytes + _LISTED_COLUMN * self.columns)


def listed_rows(table: Size, rows: int, nbytes: int, blocks: int) -> float:
    """Estimate the work of loading rows that take `nbytes`, with their ids and the like."""
    other_bytes = nbytes - rows * table.row_bytes
    return table.visit(rows) + _LISTED_BYTE * other_bytes + _BLOCK * blocks


def catching_up(table: Size, steps: Sequence[Skipped], ranks: int) -> float:
    """Estimate the work of taking a table's other rows through some steps."""
    replayed = sum(step.catch_up is None for step in steps)
    restarts = sum(a.catch_up is not b.catch_up for a, b in itertools.pairwise(steps))
    each = _STEP + table.visit(min(_ROWS_PER_STEP, table.rows // 512))
    sweeps = replayed * _SWEEPS_PER_REPLAYED_STEP + restarts
    return len(steps) * each * ranks + sweeps * table.sweep()


def work_of(increment: Estimate, ranks: int) -> int:
    return int(increment.work + _PART * ranks)


def has_room(
    chain: Sequence[Listing],
    increment: Estimate,
    whole: Estimate,
    sweep: float,
    ranks: int,
    tables: int,
) -> bool:
    """Tell whether a chain may grow. `sweep` is the work of the one that ends a load."""
    size = sum(part.size for part in chain) + increment.nbytes + _MOST_WRAPPING * increment.blocks
    work = sum(part.work for part in chain) + work_of(increment, ranks) + sweep
    small = size <= 2 * (whole.nbytes + _LEAST_WRAPPING * whole.blocks) - 250 * len(chain)
    return small and work <= whole.nbytes + max(whole.nbytes, _ALLOWANCE * max(ranks, tables))
