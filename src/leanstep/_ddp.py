"""Notices each `DistributedDataParallel` that is being built, since trainers make their own."""

import importlib
import weakref

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

_WRAPPERS: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()


def living_wrappers() -> list[DistributedDataParallel]:
    return [wrapper for wrapper in _WRAPPERS if hasattr(wrapper, "module")]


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
        importlib.import_module("leanstep.distributed._plain_ddp").serve(parent, model)


register_module_module_registration_hook(_notice)
