"""How a history lies in memory, where compiled loops read it.

It is a ring with an entry per step. A row's *stamp* is the position of the entry for the step
at which the row was last current.
"""

import numpy as np

from leanstep._jit import struct

#: The floats in a `Span`.
SPAN = 6

#: What stands for a span in the history of a moving average. See averages.py.
FACTORS = 3

#: Entries per block. See spans.py.
BLOCK = 64

#: The most terms that stand for a panel's drift, and the most steps in a panel. See panels.py.
NODES = 4
LONGEST_PANEL = 512

Header, HEADER = struct(
    # `size` is a power of two, and `now` a position. No panel but the newest `growing` is open.
    # The coefficients of the first `ages` ages are tabulated, in `width` floats each.
    "size now cautious growing ages width "
    # Addresses. The last three are 0 unless there is a moving average.
    "recent entries blocks drafts step work averages average_blocks average_drafts",
    # The relative error allowed in the drift, and the factor below which state counts as gone.
    "tolerance tiny",
)

ENTRY = np.dtype(
    [
        ("span", np.float64, SPAN),
        ("end", np.int32),  # The position at which this entry's panel ends.
        ("count", np.int32),  # The panel's drift is the sum, over k < count, of
        ("a", np.float64, NODES),  # a[k] / (1 + b[k] * root).
        ("b", np.float64, NODES),
        ("momentum", np.float64),  # The decay of m across the panel.
        ("root", np.float64),  # The decay of the root across the panel.
    ]
)

AVERAGE_ENTRY = np.dtype(
    [
        ("factors", np.float64, FACTORS),
        ("count", np.int64),
        ("a", np.float64, NODES),
        ("b", np.float64, NODES),
    ]
)

#: What a panel needs only while it still grows.
DRAFT = np.dtype(
    [("open", np.int64), ("origin", np.float64), ("moments", np.float64, 2 * NODES + 1)]
)

#: The shape of the scratch space in which a quadrature is worked out.
WORK = (NODES + 5, 2 * NODES + 1)

#: The step being recorded: a `Span`, then a `Drift`, whose `eps` is 0 if there is none, and then
#: the decay of any moving average.
STEP = SPAN + 4
