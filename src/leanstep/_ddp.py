"""Notices each `DistributedDataParallel` that is being built, since trainers make their own."""

import functools
import importlib
import weakref
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from leanstep._registry import AVERAGES

_WRAPPERS: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def living_wrappers() -> list[DistributedDataParallel]:
    return [wrapper for wrapper in _WRAPPERS if hasattr(wrapper, "module")]


def restart_averages(model: nn.Module) -> None:
    """Call this once a model has been given rank 0's weights. It needs no other rank."""
    for average in list(AVERAGES):
        average._start_again(model)


def _after_broadcast(ddp: Any, in_front: Any, *arguments: Any) -> None:
    """Stand in, once, for the method that DDP calls next, or for what was `in_front` of that."""
    restart_averages(ddp.module)
    if in_front is None:
        del ddp._ddp_init_helper
    (in_front or ddp._ddp_init_helper)(*arguments)


def _has_tables(model: nn.Module) -> bool:
    # `import leanstep` runs this module, so nothing slow is imported until a DDP is built.
    from leanstep._tables.gradient import is_sparsified
    from leanstep._tables.modules import is_table_module
    from leanstep._tables.weight import Weight

    is_sparse = any(is_table_module(module) and module.sparse for module in model.modules())
    return is_sparse or any(isinstance(p, Weight) or is_sparsified(p) for p in model.parameters())


def _notice(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    is_new = isinstance(parent, DistributedDataParallel) and not hasattr(parent, "reducer")
    if not is_new or name != "module" or model is None:
        return
    _WRAPPERS.add(parent)  # type: ignore[arg-type]
    if _has_tables(model):
        plain_ddp = importlib.import_module("leanstep.distributed._plain_ddp")
        plain_ddp.take_over_tables(parent, model)
    if AVERAGES:
        in_front = vars(parent).get("_ddp_init_helper")
        vars(parent)["_ddp_init_helper"] = functools.partial(_after_broadcast, parent, in_front)


register_module_module_registration_hook(_notice)
