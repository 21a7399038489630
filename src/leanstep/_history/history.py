"""The history as its owner and the back ends see it."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leanstep._history import averages, panels, spans
from leanstep._history.layout import (
    AVERAGE_ENTRY,
    BLOCK,
    DRAFT,
    ENTRY,
    FACTORS,
    HEADER,
    LONGEST_PANEL,
    SPAN,
    STEP,
    WORK,
    Header,
)
from leanstep._jit import Kernel, helper, struct, view
from leanstep._rules.rule import Idle, Span

#: A row's *coefficients* are its `Span`, the number of terms in its drift, and the terms. Those of
#: a moving average are laid out alike, with its factors and its share of the drift for a span.
TERMS = SPAN + 1

#: The floats that `History.tabulate` keeps for an age, without and with a moving average. If they
#: are too few, the number of terms is given as -1.
_RECENT_WIDTH, _RECENT_WIDTH_WITH_AVERAGE = 16, 32
_MOST_RECENT = 2048

_Query, _QUERY = struct("header stamps count out width needed of_average")


@helper
def write_coefficients(header: Any, stamp: int, address: int, room: int, both: bool) -> int:
    """Describe the steps since `stamp`. Return the floats needed, which may be more than fit.

    With `both`, the coefficients of any moving average follow those of the weights.
    """
    span, out = spans.since(header, stamp), view(address, TERMS, np.float64)
    for i in range(SPAN):
        out[i] = 0.0 if abs(span[i]) < header.tiny else span[i]
    count = panels.since(header, stamp, view(address + 8 * TERMS, room - TERMS, np.float64))
    out[SPAN], needed = count, TERMS + 2 * count
    if both and header.averages:
        if needed + TERMS > room:
            return 3 * needed
        needed += _write_average(header, stamp, address + 8 * needed, room - needed)
    return needed


@helper
def _write_average(header: Any, stamp: int, address: int, room: int) -> int:
    factors, out = spans.factors_since(header, stamp), view(address, TERMS, np.float64)
    for i in range(FACTORS):
        out[i] = 0.0 if abs(factors[i]) < header.tiny else factors[i]
    terms = view(address + 8 * TERMS, room - TERMS, np.float64)
    count, share = averages.terms_since(header, stamp, terms)
    out[FACTORS], out[SPAN] = share, count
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
    # With no stamps, the query is for the latest steps, newest first.
    stamps = view(query.stamps, query.count, np.int64)
    for i in range(query.count):
        stamp = stamps[i] if query.stamps else (header.now - 1 - i) & (header.size - 1)
        out = query.out + 8 * i * query.width
        if query.of_average:
            needed = _write_average(header, stamp, out, query.width)
        else:
            needed = write_coefficients(header, stamp, out, query.width, query.stamps == 0)
        if needed > query.width:
            view(out, TERMS, np.float64)[SPAN] = -1
        query.needed = max(query.needed, needed)


class History:
    """The last `size` steps. Its owner must catch rows up before their stamps are reused.

    Args:
        size: A power of two, no less than `LONGEST_PANEL`.
        double: Whether the weights need float64's accuracy, rather than float32's.
        averaged: Whether the rows have a moving average. Each step must then give its decay.

    Attributes:
        steps: How many have been recorded since the last restart.
    """

    def __init__(self, size: int, *, double: bool, averaged: bool = False) -> None:
        self.size, self._double, self.averaged = size, double, averaged
        self._entries = np.zeros(size, ENTRY)
        self._blocks = np.zeros((size // BLOCK, SPAN))
        self._drafts = np.zeros(LONGEST_PANEL, DRAFT)
        self._step = (ctypes.c_double * STEP)()
        self._averages = np.zeros(size * averaged, AVERAGE_ENTRY)
        self._average_blocks = np.zeros((size // BLOCK * averaged, FACTORS))
        self._average_drafts = np.zeros((LONGEST_PANEL * averaged, *DRAFT["moments"].shape))
        width = _RECENT_WIDTH_WITH_AVERAGE if averaged else _RECENT_WIDTH
        self._recent = np.empty((min(size // 2, _MOST_RECENT), width))
        self._work = np.empty((2, *WORK))
        self._header = Header(
            size=size,
            width=width,
            entries=self._entries.ctypes.data,
            blocks=self._blocks.ctypes.data,
            drafts=self._drafts.ctypes.data,
            recent=self._recent.ctypes.data,
            work=self._work.ctypes.data,
            step=ctypes.addressof(self._step),
            averages=self._averages.ctypes.data * averaged,
            average_blocks=self._average_blocks.ctypes.data * averaged,
            average_drafts=self._average_drafts.ctypes.data * averaged,
            tolerance=1e-13 if double else 1e-7,
            # State that has decayed further would soon be denormal, and slow.
            tiny=1e-99 if double else 1e-30,
        )
        self.address = ctypes.addressof(self._header)
        self.restart()
        _ = _advance.address, _describe.address  # Compile now, not halfway through a step.

    def copy(self, size: int | None = None) -> "History":
        """Return a copy. It may be given a larger `size` if the ring has yet to be filled."""
        other = History(size or self.size, double=self._double, averaged=self.averaged)
        for name in ("_entries", "_averages"):
            getattr(other, name)[: self.steps + 1][: self.size] = vars(self)[name][: self.steps + 1]
        for name in ("_blocks", "_drafts", "_average_blocks", "_average_drafts"):
            getattr(other, name)[: len(vars(self)[name])] = vars(self)[name]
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
        self._averages["factors"][:1] = 0.0, 0.0, 1.0
        self._header.now = self._header.cautious = self._header.growing = 0

    def accepts(self, idle: Idle) -> bool:
        """Tell whether `advance` can take this step. After `restart` it can take any."""
        return bool(self._header.cautious) or not _revives_momentum(idle)

    def advance(self, idle: Idle) -> None:
        """Record a step. An interrupt comes either before it or after it."""
        if _revives_momentum(idle):
            self._header.cautious = 1
        self._step[:] = [*idle.span, *(idle.drift or (0.0, 0.0, 0.0)), idle.decay or 0.0]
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
            _describe(_Query(self.address, 0, ages, header.recent, header.width))
            header.ages = ages

    def coefficients(
        self, stamps: NDArray[np.int64], *, of_average: bool = False
    ) -> NDArray[np.float64]:
        """Return a row of coefficients per stamp, padded with terms that add nothing."""
        stamps = np.ascontiguousarray(stamps, np.int64)
        query = _Query(
            self.address, stamps.ctypes.data, len(stamps), needed=TERMS + 8, of_average=of_average
        )
        while query.needed > query.width:
            out = np.zeros((len(stamps), query.needed))
            out[:, TERMS + 1 :: 2] = 1.0
            query.out, query.width, query.needed = out.ctypes.data, query.needed, TERMS
            _describe(query)
        return out[:, : query.needed]


def _revives_momentum(idle: Idle) -> bool:
    """Tell whether m / root grows in this step, so that drift written off as dead may not be."""
    return idle.drift is not None and idle.span.m > idle.drift.root_decay
