"""What the steps from any stamp until now do to a moving average `e` of the weights.

Each step is `e = decay * e + (1 - decay) * p`, so `e` is linear in the same terms as `p` is. A
history with an average has a second ring, whose entries and blocks go with those of the first.

Its *factors* are the shares that `e` has taken of the `p`, `m` and `e` at the start of a span. Its
panels end where the weights' do, and sum what the drift has done to `e` by then. From there on
that fades as `e` does, while what the drift has done to `p` is taken up as any weight is.
"""

from typing import Any

import numpy as np

from leanstep._history import panels, spans
from leanstep._history.layout import AVERAGE_ENTRY, BLOCK, ENTRY, FACTORS, SPAN, STEP
from leanstep._jit import helper, int64, view

# An entry begins with its factors, as the weights' does with its span.
_ENTRY_SIZE, _BLOCK_SIZE = AVERAGE_ENTRY.itemsize, 8 * FACTORS
_WEIGHTS_ENTRY_SIZE, _WEIGHTS_BLOCK_SIZE = ENTRY.itemsize, 8 * SPAN

_IDENTITY = (0.0, 0.0, 1.0)


@helper
def _then(a: Any, span: Any, b: Any) -> Any:
    """The factors of `a`, during which the weights went through `span`, followed by `b`."""
    return (
        b[2] * a[0] + b[0] * span[0] + b[1] * span[2],
        b[2] * a[1] + b[0] * span[1] + b[1] * span[3],
        b[2] * a[2],
    )


@helper
def _load(address: int) -> Any:
    factors = view(address, FACTORS, np.float64)
    return factors[0], factors[1], factors[2]


@helper
def _store(address: int, factors: Any) -> None:
    target = view(address, FACTORS, np.float64)
    for i in range(FACTORS):
        target[i] = 0.0 if abs(factors[i]) < 1e-100 else factors[i]


@helper
def extend(header: Any) -> None:
    """Add the step that leads from `header.now` to the next position, before `spans.extend`."""
    step = view(header.step, STEP, np.float64)
    decay, start = step[STEP - 1], header.now & -BLOCK
    own = ((1 - decay) * step[0], (1 - decay) * step[1], decay)
    for at in range(start, header.now + 1):
        entry = header.averages + at * _ENTRY_SIZE
        span = spans.load(header.entries + at * _WEIGHTS_ENTRY_SIZE)
        _store(entry, _then(_load(entry), span, own))
    if header.now == start + BLOCK - 1:
        newest = _load(header.averages + start * _ENTRY_SIZE)
        for number in range(header.size // BLOCK):
            block = header.average_blocks + number * _BLOCK_SIZE
            span = spans.load(header.blocks + number * _WEIGHTS_BLOCK_SIZE)
            _store(block, _then(_load(block), span, newest))
        _store(header.average_blocks + start // BLOCK * _BLOCK_SIZE, _IDENTITY)
    _store(header.averages + ((header.now + 1) & (header.size - 1)) * _ENTRY_SIZE, _IDENTITY)


@helper
def factors_since(header: Any, stamp: int) -> Any:
    """Return the factors from `stamp` until now."""
    start, own = header.now & -BLOCK, _load(header.averages + stamp * _ENTRY_SIZE)
    if stamp & -BLOCK == start:
        return own
    later = _then(
        _load(header.average_blocks + stamp // BLOCK * _BLOCK_SIZE),
        spans.load(header.blocks + stamp // BLOCK * _WEIGHTS_BLOCK_SIZE),
        _load(header.averages + start * _ENTRY_SIZE),
    )
    return _then(own, spans.load(header.entries + stamp * _WEIGHTS_ENTRY_SIZE), later)


@helper
def terms_since(header: Any, stamp: int, terms: Any) -> tuple[int, float]:
    """Like `panels.since`, for what the drift has done to the average.

    That is the terms, plus a share of the weights' own drift, which is returned too. The share is
    the one that spares the first panel's terms from being evaluated twice.
    """
    entries = view(header.entries, header.size, ENTRY)
    averages = view(header.averages, header.size, AVERAGE_ENTRY)
    count, momentum, root, share, first = 0, 1.0, 1.0, 0.0, True
    while stamp != header.now and not panels.has_died(header, momentum, root):
        entry, own = entries[stamp], averages[stamp]
        stamp = int64(entry.end)
        taken, _, kept = factors_since(header, stamp)
        left = spans.since(header, stamp)[0]
        if first and left > 1e-3:
            share = taken / left
        elif taken != share * left:
            scale = momentum * (taken - share * left)
            count = panels.add_terms(entry, scale, root, header.tiny, terms, count)
        first = False
        if kept > 0.1 * header.tolerance * abs(taken):
            count = panels.add_terms(own, momentum * kept, root, header.tiny, terms, count)
        momentum, root = momentum * entry.momentum, max(root * entry.root, 1e-100)
    return count, share
