"""The product of the `Span`s of all steps from any stamp until now.

Dividing one running product by another would underflow, and divide by zero. Instead the ring
is cut into blocks. An entry holds the product up to the end of its block (or until now, in the
newest block), and a block the product from its end to the start of the newest. So any range is
at most three factors, and nothing is ever inverted.

A moving average's factors (see averages.py) lie in a second ring, which is walked with the first. A
*place* is the address of a span, and that of the factors which go with it.
"""

from typing import Any

import numpy as np

from leanstep._history.layout import AVERAGE_ENTRY, BLOCK, ENTRY, FACTORS, SPAN, STEP
from leanstep._jit import helper, view

# An entry begins with its span, and an average's with its factors.
_ENTRY_SIZE, _AVERAGE_SIZE = ENTRY.itemsize, AVERAGE_ENTRY.itemsize


@helper
def _then(a: Any, b: Any) -> Any:
    """The span of `a` followed by `b`."""
    return (
        b[0] * a[0] + b[1] * a[2],
        b[0] * a[1] + b[1] * a[3],
        b[2] * a[0] + b[3] * a[2],
        b[2] * a[1] + b[3] * a[3],
        b[4] * a[4],
        b[5] * a[5],
    )


@helper
def _factors_then(a: Any, span: Any, b: Any) -> Any:
    """The factors of `a`, during which the weights went through `span`, followed by `b`."""
    return (
        b[2] * a[0] + b[0] * span[0] + b[1] * span[2],
        b[2] * a[1] + b[0] * span[1] + b[1] * span[3],
        b[2] * a[2],
    )


@helper
def _entry(header: Any, at: int) -> tuple[int, int]:
    return header.entries + at * _ENTRY_SIZE, header.averages + at * _AVERAGE_SIZE


@helper
def _block(header: Any, at: int) -> tuple[int, int]:
    return header.blocks + at // BLOCK * 8 * SPAN, header.average_blocks + at // BLOCK * 8 * FACTORS


@helper
def _span(place: Any) -> Any:
    span = view(place[0], SPAN, np.float64)
    return span[0], span[1], span[2], span[3], span[4], span[5]


@helper
def _factors(place: Any) -> Any:
    factors = view(place[1], FACTORS, np.float64)
    return factors[0], factors[1], factors[2]


@helper
def _store(address: int, values: Any) -> None:
    target = view(address, len(values), np.float64)
    for i in range(len(values)):
        # Flushed long before a product of three could turn denormal, and slow.
        target[i] = 0.0 if abs(values[i]) < 1e-100 else values[i]


@helper
def _append(header: Any, place: Any, span: Any, factors: Any) -> None:
    if header.averages:
        _store(place[1], _factors_then(_factors(place), _span(place), factors))
    _store(place[0], _then(_span(place), span))


@helper
def _empty(header: Any, place: Any) -> None:
    if header.averages:
        _store(place[1], (0.0, 0.0, 1.0))
    _store(place[0], (1.0, 0.0, 0.0, 1.0, 1.0, 1.0))


@helper
def extend(header: Any) -> None:
    """Add the step that leads from `header.now` to the next position."""
    start, span = header.now & -BLOCK, _span((header.step, 0))
    decay = view(header.step, STEP, np.float64)[STEP - 1]
    factors = (1 - decay) * span[0], (1 - decay) * span[1], decay
    for at in range(start, header.now + 1):
        _append(header, _entry(header, at), span, factors)
    if header.now == start + BLOCK - 1:
        first = _entry(header, start)
        span, factors = _span(first), _factors(first) if header.averages else factors
        for at in range(0, header.size, BLOCK):
            _append(header, _block(header, at), span, factors)
        _empty(header, _block(header, start))
    _empty(header, _entry(header, (header.now + 1) & (header.size - 1)))


@helper
def since(header: Any, stamp: int) -> Any:
    """Return the span from `stamp` until now."""
    start, span = header.now & -BLOCK, _span(_entry(header, stamp))
    if stamp & -BLOCK == start:
        return span
    return _then(_then(span, _span(_block(header, stamp))), _span(_entry(header, start)))


@helper
def factors_since(header: Any, stamp: int) -> Any:
    """Return the average's factors from `stamp` until now."""
    start, own, block = header.now & -BLOCK, _entry(header, stamp), _block(header, stamp)
    if stamp & -BLOCK == start:
        return _factors(own)
    later = _factors_then(_factors(block), _span(block), _factors(_entry(header, start)))
    return _factors_then(_factors(own), _span(own), later)
