"""Has the replicas of a table round the same rows between two steps.

In fewer than 32 bits, a row is rounded whenever it catches up in memory, and a read on one rank
alone can make it do that. Catching up at the same step gives the same bits. So before each step,
every rank catches up the rows that any has.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from leanstep._tables.lock import LOCK
from leanstep._tables.weight import Weight
from leanstep.distributed import _group, _handshake

# Row counts that mean that every row was caught up. A restarted table has also left the history
# that it shared with other tables.
_SWEPT, _RESTARTED = -1, -2


def watch(params: Iterable[Tensor]) -> None:
    """Have the tables among some parameters list the rows that they round from now on."""
    for param in params:
        if isinstance(param, Weight):
            param._table.rounded, param._table.rounded_count = [], 0


def rounds(param: Tensor) -> bool:
    """Tell whether a parameter is a table whose rows are rounded as they catch up."""
    return isinstance(param, Weight) and param._table.state.seed is not None


def round_alike(caller: str, params: Sequence[Tensor]) -> None:
    """Catch up each row that any rank has caught up since the last step. All must call this."""
    with LOCK:
        own = list(map(_rounded_rows, params))
        watch(params)
    counts = [len(rows) if isinstance(rows, Tensor) else rows for rows in own]
    columns = zip(*_handshake.announce(caller, "rounding", counts), strict=True)
    for param, rows, column in zip(params, own, columns, strict=True):
        if not isinstance(param, Weight):
            continue
        table = param._table
        if _RESTARTED in column and table.cohort is not None:
            table.attach(table.state)
        elif min(column) < 0:
            table.flush()
        elif max(column) > 0:
            assert isinstance(rows, Tensor)
            sent = rows.repeat(len(column))
            table.catch_up(_group.all_to_all(caller, sent, [len(rows)] * len(column), column))
            watch([param])


def _rounded_rows(param: Tensor) -> Tensor | int:
    if not isinstance(param, Weight) or param._table.cohort is None:
        return _RESTARTED
    table = param._table
    if not table.behind or table.rounded is None:
        return _SWEPT
    return torch.cat([torch.empty(0, dtype=torch.int64, device=table.device), *table.rounded])
