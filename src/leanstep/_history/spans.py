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
def _store(target: Any, span: Any) -> None:
    for i in range(SPAN):
        # Flushed long before a product of three could turn denormal, and slow.
        target[i] = 0.0 if abs(span[i]) < 1e-100 else span[i]


@helper
def _block(header: Any, number: int) -> Any:
    return view(header.blocks + number * SPAN * 8, SPAN, np.float64)


@helper
def extend(header: Any, step: Any) -> None:
    """Add the step that leads from `header.now` to the next position."""
    entries = view(header.entries, header.size, ENTRY)
    start = header.now - header.now % BLOCK
    for at in range(start, header.now + 1):
        _store(entries[at].span, _then(entries[at].span, step))
    if header.now == start + BLOCK - 1:
        for number in range(header.size // BLOCK):
            _store(_block(header, number), _then(_block(header, number), entries[start].span))
        _store(_block(header, start // BLOCK), _IDENTITY)
    _store(entries[(header.now + 1) % header.size].span, _IDENTITY)


@helper
def since(header: Any, stamp: int) -> Any:
    """Return the span from `stamp` until now."""
    entries = view(header.entries, header.size, ENTRY)
    start = header.now & -BLOCK
    if stamp & -BLOCK == start:
        return _then(entries[stamp].span, _IDENTITY)
    return _then(_then(entries[stamp].span, _block(header, stamp // BLOCK)), entries[start].span)
