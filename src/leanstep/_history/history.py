"""The history as its owner and the back ends see it."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanstep._history import panels, spans
from leanstep._history.layout import (
    BLOCK,
    DRAFT,
    ENTRY,
    HEADER,
    LONGEST_PANEL,
    SPAN,
    STEP,
    WORK,
    Header,
)
from leanstep._jit import Kernel, helper, struct, view
from leanstep._rules.rule import Idle, Span

#: A row's *coefficients* are its `Span`, the number of terms in its drift, and the terms.
TERMS = SPAN + 1

#: The floats that `History.tabulate` keeps for an age. Of terms that don't fit it keeps the count.
RECENT_WIDTH = 16
_MOST_RECENT = 2048

_Query, _QUERY = struct("header stamps count out width needed")


@helper
def write_coefficients(header: Any, stamp: int, address: int, room: int) -> int:
    """Describe the steps since `stamp`. Return the floats needed, which may be more than fit."""
    span, out = spans.since(header, stamp), view(address, TERMS, np.float64)
    for i in range(SPAN):
        out[i] = 0.0 if abs(span[i]) < header.tiny else span[i]
    count = panels.since(header, stamp, view(address + 8 * TERMS, room - TERMS, np.float64))
    out[SPAN] = count
    return TERMS + 2 * count


@Kernel
def _advance(address: int) -> None:
    header = view(address, 1, HEADER)[0]
    panels.extend(header, view(header.step, STEP, np.float64))
    spans.extend(header)
    header.now, header.ages = (header.now + 1) & (header.size - 1), 0


@Kernel
def _describe(address: int) -> None:
    query = view(address, 1, _QUERY)[0]
    header = view(query.header, 1, HEADER)[0]
    stamps = view(query.stamps, query.count, np.int64)  # Without them: the latest, newest first.
    for i in range(query.count):
        stamp = stamps[i] if query.stamps else (header.now - 1 - i) & (header.size - 1)
        needed = write_coefficients(header, stamp, query.out + 8 * i * query.width, query.width)
        query.needed = max(query.needed, needed)


class History:
    """The last `size` steps. Its owner must catch rows up before their stamps are reused.

    Args:
        size: A power of two, no less than `LONGEST_PANEL`.
        double: Whether the weights need float64's accuracy, rather than float32's.

    Attributes:
        steps: How many have been recorded since the last restart.
    """

    def __init__(self, size: int, *, double: bool) -> None:
        self.size, self._double = size, double
        self._entries = np.zeros(size, ENTRY)
        self._blocks = np.zeros((size // BLOCK, SPAN))
        self._drafts = np.zeros(LONGEST_PANEL, DRAFT)
        self._step = (ctypes.c_double * STEP)()
        self._recent = np.empty((min(size // 2, _MOST_RECENT), RECENT_WIDTH))
        self._work = np.empty(WORK)
        self._header = Header(
            size=size,
            entries=self._entries.ctypes.data,
            blocks=self._blocks.ctypes.data,
            drafts=self._drafts.ctypes.data,
            recent=self._recent.ctypes.data,
            work=self._work.ctypes.data,
            step=ctypes.addressof(self._step),
            tolerance=1e-13 if double else 1e-7,
            # State that has decayed further would soon be denormal, and slow.
            tiny=1e-99 if double else 1e-30,
        )
        self.address = ctypes.addressof(self._header)
        self.restart()
        _ = _advance.address, _describe.address  # Compile now, not halfway through a step.

    def copy(self, size: int | None = None) -> "History":
        """Return a copy. It may be given a larger `size` if the ring has yet to be filled."""
        other = History(size or self.size, double=self._double)
        other._entries[: self.steps + 1][: self.size] = self._entries[: self.steps + 1]
        other._blocks[: len(self._blocks)] = self._blocks
        other._drafts[:] = self._drafts
        for name in ("now", "cautious", "growing"):
            setattr(other._header, name, getattr(self._header, name))
        other.steps = self.steps
        return other

    @property
    def now(self) -> int:
        """The stamp of a row that is current."""
        return self._header.now

    @property
    def following(self) -> int:
        """What `now` will be after the next step."""
        return (self._header.now + 1) % self.size

    def restart(self) -> None:
        """Forget every step, and return to stamp 0."""
        self.steps = self._asked = self._header.ages = 0
        self._drafts["open"] = 0
        self._entries["span"][0] = Span()
        self._header.now = self._header.cautious = self._header.growing = 0

    def accepts(self, idle: Idle) -> bool:
        """Tell whether `advance` can take this step. After `restart` it can take any."""
        return bool(self._header.cautious) or not _revives_momentum(idle)

    def advance(self, idle: Idle) -> None:
        """Record a step. An interrupt comes either before it or after it."""
        if _revives_momentum(idle):
            self._header.cautious = 1
        self._step[:] = [*idle.span, *(idle.drift or (0.0, 0.0, 0.0))]
        _advance.call(self.address)
        self.steps += 1
        if asked := self._asked:  # Lookups need as many as the step, however small each one is.
            self.tabulate(asked)
            self._asked = 0

    def tabulate(self, ages: int) -> None:
        """Work out the coefficients of ages 1 to about `ages`, for a batch in which many recur.

        The table lies at the header's `recent`, and holds until the next step.
        """
        header, self._asked = self._header, max(self._asked, ages)
        if (ages := min(ages, self.steps, len(self._recent))) > header.ages:
            _describe(_Query(self.address, 0, ages, header.recent, RECENT_WIDTH))
            header.ages = ages

    def coefficients(self, stamps: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return a row of coefficients per stamp, padded with terms that add nothing."""
        stamps = np.ascontiguousarray(stamps, np.int64)
        query = _Query(self.address, stamps.ctypes.data, len(stamps), needed=TERMS + 8)
        while query.needed > query.width:
            out = np.zeros((len(stamps), query.needed))
            out[:, TERMS + 1 :: 2] = 1.0
            query.out, query.width, query.needed = out.ctypes.data, query.needed, TERMS
            _describe(query)
        return out[:, : query.needed]


def _revives_momentum(idle: Idle) -> bool:
    """Tell whether m / root grows in this step, so that drift written off as dead may not be."""
    return idle.drift is not None and idle.span.m > idle.drift.root_decay
