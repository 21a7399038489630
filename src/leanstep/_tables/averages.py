"""An optimizer's moving average, outside the steps that update it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from leanstep._dtensors import local
from leanstep._tables.cached import CachedTable
from leanstep._tables.storage import FIXED, Column
from leanstep._tables.table import State
from leanstep._tables.weight import copy_all, current_memory, table_of


@dataclass
class Averaging:
    """What an optimizer shares with its `EMA`. The averages themselves are a slot of its state."""

    decay: float
    is_applied: bool = False
    #: Whether the averages are still the first copy: neither stepped nor loaded.
    is_new: bool = True

    def refuse_if_applied(self, caller: str) -> None:
        if self.is_applied:
            raise _applied(caller)


def refuse_if_shown(caller: str, param: Tensor) -> None:
    """Refuse a change to a table that leaving `applied()` would undo, or only half undo."""
    if (table := table_of(param)) is not None and table.shows_average:
        raise _applied(caller)


def _applied(caller: str) -> RuntimeError:
    return RuntimeError(
        f"{caller}: inside `with ema.applied()` the parameters hold their averages, not the "
        "trained weights. Leave that block first. Nothing was changed."
    )


@torch.inference_mode(False)
def show(param: Tensor, average: Tensor) -> Callable[[], None]:
    """Write an average over its parameter, and return what undoes that.

    Neither counts as an edit, for autograd or for the next incremental save.
    """
    table, trained = table_of(param), State()
    kept: Column
    if isinstance(table, CachedTable):
        kept, put_back = table.set_weights_aside()
    elif table is not None and table.storage.grows:
        zeros = table.storage.zeros("trained", param.shape, param.dtype, param.device)
        kept = Column(zeros.copy_(current_memory(param)), table.storage)
    else:
        kept = Column(current_memory(local(param)).clone(), FIXED)
    if table is not None and table.storage.grows:
        # As state, the copy grows with the table, and is told of rows that go to new ids.
        trained.columns["weight"], trained.fresh = kept, [None]
        table.states.add(trained)
    copy_all(local(param), local(average))
    torch.clear_autocast_cache()
    changes = table and table.changes
    if table is not None:
        table.shows_average = True

    def restore() -> None:
        if isinstance(table, CachedTable):
            put_back()
        else:
            current_memory(local(param)).copy_(kept.tensor)
        torch.clear_autocast_cache()
        if table is not None:
            table.states.discard(trained)
            table.shows_average = False
        if (now := table_of(param)) is not None and now.changes is not changes:
            now.changes = None

    return restore
