"""Refuses an optimizer whose state would neither grow with a dynamic table nor follow its ids."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from leanstep._tables.index import Index
from leanstep._tables.weight import index_of

_unclaimed: weakref.WeakSet[Index] = weakref.WeakSet()
_hooks: list[RemovableHandle] = []


def watch(index: Index) -> bool:
    """Tell whether a table has an optimizer of ours. While any has none, check every step."""
    if not (is_claimed := bool(index.optimizers)):
        _unclaimed.add(index)
        if not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(_check))
    elif _hooks:
        _unclaimed.discard(index)
        if not _unclaimed:
            _hooks.pop().remove()
    return is_claimed


def _check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for group in optimizer.param_groups:
        if type(optimizer) is torch.optim.SGD and not group["momentum"]:
            continue  # It keeps no state.
        for param in group["params"]:
            index = index_of(param)
            if index is not None and not index.optimizers and param.requires_grad:
                kind = type(optimizer)
                raise RuntimeError(
                    f"{kind.__module__}.{kind.__name__} can't train a dynamic table: its state "
                    "would not grow with the table, and a new id would inherit an old one's. Give "
                    "the table to a class from leanstep.optim. Nothing was updated."
                )
