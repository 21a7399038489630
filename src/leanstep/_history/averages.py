"""What the steps from any stamp until now do to a moving average `e` of the weights.

Each step is `e = decay * e + (1 - decay) * p`, so `e` is linear in the same terms as `p` is. A
history with an average has a second ring, whose entries and blocks go with those of the first.

Its *factors* are the shares that `e` has taken of the `p`, `m` and `e` at the start of a span. Its
panels end where the weights' do, and sum what the drift has done to `e` by then. From there on
that fades as `e` does, while what the drift has done to `p` is taken up as any weight is.
"""

from typing import Any

from leanstep._history import panels, spans
from leanstep._history.layout import AVERAGE_ENTRY, ENTRY
from leanstep._jit import helper, int64, view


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
        taken, _, kept = spans.factors_since(header, stamp)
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
