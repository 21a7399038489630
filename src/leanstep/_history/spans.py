"""The product of the `Span`s of all steps from any stamp until now.

Dividing one running product by another would underflow, and divide by zero. Instead the ring
is cut into blocks. An entry holds the product up to the end of its block (or until now, in the
newest block), and a block the product from its end to the start of the newest. So any range is
at most three factors, and nothing is ever inverted.
"""

from typing import Any

import numpy as np

from leanstep._history.layout import BLOCK, ENTRY, SPAN
from leanstep._jit import helper, view

# An entry begins with its span.
_ENTRY_SIZE, _BLOCK_SIZE = ENTRY.itemsize, 8 * SPAN

_IDENTITY = (1.0, 0.0, 0.0, 1.0, 1.0, 1.0)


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
def load(address: int) -> Any:
    span = view(address, SPAN, np.float64)
    return span[0], span[1], span[2], span[3], span[4], span[5]


@helper
def _store(address: int, span: Any) -> None:
    target = view(address, SPAN, np.float64)
    for i in range(SPAN):
        # Flushed long before a product of three could turn denormal, and slow.
        target[i] = 0.0 if abs(span[i]) < 1e-100 else span[i]


@helper
def extend(header: Any) -> None:
    """Add the step that leads from `header.now` to the next position."""
    start = header.now & -BLOCK
    first, step = header.entries + start * _ENTRY_SIZE, load(header.step)
    for entry in range(first, header.entries + (header.now + 1) * _ENTRY_SIZE, _ENTRY_SIZE):
        _store(entry, _then(load(entry), step))
    if header.now == start + BLOCK - 1:
        for number in range(header.size // BLOCK):
            block = header.blocks + number * _BLOCK_SIZE
            _store(block, _then(load(block), load(first)))
        _store(header.blocks + start // BLOCK * _BLOCK_SIZE, _IDENTITY)
    _store(header.entries + ((header.now + 1) & (header.size - 1)) * _ENTRY_SIZE, _IDENTITY)


@helper
def since(header: Any, stamp: int) -> Any:
    """Return the span from `stamp` until now."""
    start, span = header.now & -BLOCK, load(header.entries + stamp * _ENTRY_SIZE)
    if stamp & -BLOCK == start:
        return span
    span = _then(span, load(header.blocks + stamp // BLOCK * _BLOCK_SIZE))
    return _then(span, load(header.entries + start * _ENTRY_SIZE))
