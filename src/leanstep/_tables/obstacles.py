"""Decides whether a step may leave a table's rows behind."""

from leanstep._backends import memory
from leanstep._rules.rule import Idle, L2DecayError, NoClosedFormError
from leanstep._tables import guard
from leanstep._tables.costs import Obstacle
from leanstep._tables.guard.aliases import Census
from leanstep._tables.table import Table
from leanstep._torch import overrides_functions

# A smaller table stays in the cache, where a replay's arithmetic is all that a dense step costs.
_SMALLEST_REPLAYED = 2**14

_ALIASED = Obstacle("it shares memory with another parameter", "Clone one, unless you mean it")
_OVERRIDDEN = Obstacle("its class overrides torch's operators, so reads can't be guarded")
_SHARED = Obstacle(
    "it is in shared memory, where other processes would see old rows. Spawning DataLoader workers "
    "moves it there, if their dataset or collate_fn refers to the model",
    "Unless you mean to share it, keep the model out of the workers, and take a table back with "
    "weight.data = weight.data.clone()",
)
_UNSEEN = Obstacle(
    "its gradient comes from a read that leanstep can't see (in TorchScript, say). The first such "
    "read may have got rows that were out of date"
)


def guard_or_explain(
    table: Table, idle: Idle | NoClosedFormError, census: Census
) -> Obstacle | None:
    """Guard all that can read a table, or else say why each step has to bring it up to date."""
    if table.aliased:
        return _ALIASED
    if table.home is not None:
        table.protect()
        return None
    if not isinstance(idle, Idle) and idle.args and table.columns.size < _SMALLEST_REPLAYED:
        repair = "Use AdamW, whose decay has one" if isinstance(idle, L2DecayError) else ""
        return Obstacle(f"{idle} leaves no closed form for the steps that a row misses", repair)
    if not table.guarding:
        if not table.columns.ordinary or overrides_functions(guard.plain_class(table.param)):
            return _OVERRIDDEN
        if table.shared is None:
            table.shared = any(map(memory.is_shared, table.columns.tensors))
        if table.shared:
            return _SHARED
    obstacle = table.aliases.review(table, census, thoroughly=table.protect())
    return obstacle or (_UNSEEN if table.audit.persists else None)


def may_be_read_unseen(table: Table, idle: Idle | NoClosedFormError) -> bool:
    """Tell whether a read that passes the guard by is likely enough to sweep after this step."""
    if table.home is not None:
        return False
    # At the first step the guard has yet to see whether there are such reads. With no momentum so
    # far, only decay leaves rows behind.
    decays = not isinstance(idle, Idle) or idle.span.p != 1 or idle.span.m_from_p != 0
    return table.audit.unseen or (decays and table.count.value == 0)
