"""Keeps offloaded tables where they are when their model is moved to a device."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._tables.offloaded import offloaded_table
from leanstep.nn import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable


def keep_on_host(model: nn.Module) -> None:
    """Have `to`, `cuda`, `to_empty` and their like pass over a model's offloaded tables."""
    for module in model.modules():
        if _tables_in(module):
            vars(module)["_apply"] = _ApplyToTheRest(module)
            if isinstance(module, EmbeddingCollection):
                module._is_offloaded = True


def _tables_in(model: nn.Module) -> list[tuple[nn.Module, str, Any]]:
    return [
        (module, name, param)
        for module in model.modules()
        if not isinstance(module, DynamicTable)  # It stays on the host by itself.
        for name, param in module._parameters.items()
        if param is not None and offloaded_table(param)
    ]


class _ApplyToTheRest:
    """One module's `_apply`, through which torch converts its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A circle would keep the directory locked.

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module: Any = self._module()
        tables = [table for table in _tables_in(module) if recurse or table[0] is module]
        for _, _, param in tables:
            probe = fn(torch.empty(1, dtype=param.dtype, device="cpu"))
            if probe.is_cpu and probe.is_shared():
                raise RuntimeError(
                    "An offloaded table can't be shared between processes, since each would have "
                    "a cache of its own. Use leanstep.distributed. Nothing was changed."
                )
            if (dtype := probe.dtype) != param.dtype:
                raise RuntimeError(
                    f"An offloaded table of shape {tuple(param.shape)} can't be cast from "
                    f"{param.dtype} to {dtype}. Cast the model before leanstep.offload, or use "
                    "torch.autocast. Nothing was changed."
                )
        own = {name: param for holder, name, param in tables if holder is module}
        module._parameters.update(dict.fromkeys(own))  # Torch skips a parameter that is None.
        try:
            return type(module)._apply(module, fn, recurse)
        finally:
            module._parameters.update(own)

    def __reduce__(self) -> Any:
        """A copy or a pickle of the module has its tables in memory, and needs only torch."""
        module: Any = self._module()
        return functools.partial, (type(module)._apply, module)
