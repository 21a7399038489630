"""The sum of the `Drift`s of all steps from any stamp until now, in a few terms.

Per unit of `m`, each missed step moves a weight by `a / (1 + b * root)`, where `a` and `b` depend
on the schedule alone. That is `a / b` times a logistic curve in `log b`, so their sum is an
integral of that curve, and a few Gauss nodes give it for every `root` at once.

Each entry sums the steps that follow it in this way: its *panel*. A panel grows until the
momentum has died out, or until another step would cost accuracy. The entry at which it stopped
then carries on, so a fast-changing schedule takes more terms but is no less exact.
"""

import math
from typing import Any

import numpy as np

from leanstep._history import quadrature, spans
from leanstep._history.layout import (
    AVERAGE_ENTRY,
    DRAFT,
    ENTRY,
    LONGEST_PANEL,
    NODES,
    SPAN,
    STEP,
    WORK,
)
from leanstep._jit import helper, int64, view

# How far `log b` may move within a panel. It keeps the moments well conditioned.
_WIDEST = 2.0

_WORK_SIZE, _MOMENTS = 8 * math.prod(WORK), 2 * NODES + 1


@helper
def has_died(header: Any, momentum: float, root: float) -> bool:
    """Tell whether all later steps together move a weight by a negligible part of one step."""
    if header.cautious:  # The root may yet decay faster than m, and so revive it.
        return momentum < 1e-45
    return momentum < 0.1 * header.tolerance * root


@helper
def extend(header: Any, step: Any) -> None:
    """Add the step that leads from `header.now` to the next position."""
    entries = view(header.entries, header.size, ENTRY)
    drafts = view(header.drafts, LONGEST_PANEL, DRAFT)
    following = (header.now + 1) & (header.size - 1)

    newest, draft = entries[header.now], drafts[header.now % LONGEST_PANEL]
    newest.momentum = newest.root = 1.0
    newest.end, newest.count = following, 0
    draft.open = step[SPAN + 2] > 0
    for j in range(2 * NODES + 1):
        draft.moments[j] = 0.0
    if header.averages:
        view(header.averages, header.size, AVERAGE_ENTRY)[header.now].count = 0
        moments = _average_moments(header, header.now)
        for j in range(2 * NODES + 1):
            moments[j] = 0.0
    if not draft.open:
        newest.momentum = 0.0
        header.growing += 1
        return
    reach, header.growing = min(header.growing + 1, LONGEST_PANEL), 0
    for age in range(reach):
        at = (header.now - age) & (header.size - 1)
        entry, draft = entries[at], drafts[at % LONGEST_PANEL]
        if draft.open:
            draft.open = _grow(header, at, entry, draft, step)
            if draft.open:
                entry.end, header.growing = following, age + 1
                draft.open = not has_died(header, entry.momentum, entry.root)


@helper
def _average_moments(header: Any, at: int) -> Any:
    """Return the moments of the moving average's panel at a position."""
    address = header.average_drafts + 8 * _MOMENTS * (at % LONGEST_PANEL)
    return view(address, _MOMENTS, np.float64)


@helper
def _grow(header: Any, at: int, entry: Any, draft: Any, step: Any) -> bool:
    """Add a step to a panel, or return False and leave the entry as it was."""
    shrink, gain, eps = step[0], step[SPAN], step[SPAN + 2]
    momentum, root = entry.momentum * step[3], max(entry.root * step[SPAN + 1], 1e-100)
    moments = draft.moments
    if moments[0] == 0:
        draft.origin = root / eps
    elif shrink < 0 or gain < 0 or moments[0] < 0:  # Only a lone term is exact at any sign.
        return False
    u = math.log(root / eps / draft.origin) if gain else 0.0
    if abs(u) > _WIDEST:
        return False
    term = gain * momentum / root
    for j in range(2 * NODES + 1):
        moments[j] = moments[j] * shrink + term
        term *= u
    count = _solve(moments, header.tolerance, header.work)
    if count < 0:
        return False
    if header.averages:
        averaged, decay = _average_moments(header, at), step[STEP - 1]
        for j in range(2 * NODES + 1):
            averaged[j] = decay * averaged[j] + (1 - decay) * moments[j]
        work = header.work + _WORK_SIZE
        found = _solve(averaged, header.tolerance, work)
        if found < 0:
            return False
        own = view(header.averages, header.size, AVERAGE_ENTRY)[at]
        _keep(own, found, averaged[0], draft.origin, work)
    _keep(entry, count, moments[0], draft.origin, header.work)
    entry.momentum, entry.root = momentum, root
    return True


@helper
def _solve(moments: Any, tolerance: float, work: int) -> int:
    """Return how many terms a panel takes, or -1 if it would take too many."""
    if moments[0] == 0:
        return 0
    count = quadrature.solve(moments, tolerance, work)
    return count if count else -1


@helper
def _keep(entry: Any, count: int, mass: float, origin: float, work: int) -> None:
    """Make the quadrature that lies in `work` an entry's terms."""
    nodes, shares = quadrature.row_of(work, 0), quadrature.row_of(work, 1)
    for k in range(count):
        entry.b[k] = origin * math.exp(nodes[k])
        entry.a[k] = mass * shares[k] * entry.b[k]
    entry.count = count


@helper
def add_terms(entry: Any, scale: float, root: float, tiny: float, terms: Any, count: int) -> int:
    """Write those of an entry's terms that fit after `count` others, and count them all."""
    for k in range(entry.count):
        if 2 * count + 1 < len(terms):
            terms[2 * count] = entry.a[k] * scale
            # Never 0 in float32, since an overflowed root times 0 would be NaN.
            terms[2 * count + 1] = max(entry.b[k] * root, tiny)
        count += 1
    return count


@helper
def since(header: Any, stamp: int, terms: Any) -> int:
    """Count the drift's terms from `stamp` until now, and write those that fit, as (a, b)."""
    entries = view(header.entries, header.size, ENTRY)
    count, momentum, root = 0, 1.0, 1.0
    while stamp != header.now and not has_died(header, momentum, root):
        entry = entries[stamp]
        stamp = int64(entry.end)
        scale = momentum * spans.since(header, stamp)[0]
        count = add_terms(entry, scale, root, header.tiny, terms, count)
        momentum, root = momentum * entry.momentum, max(root * entry.root, 1e-100)
    return count
