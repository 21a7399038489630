"""Notes torch's tables as they are made. An optimizer is given only their parameters."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

#: The living modules that hold tables, by `id`.
TABLE_MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

#: Marks a module or a parameter that was dense until `sparsify`. Its gradient must still seem so.
SPARSIFIED = "_leanstep_sparsified"

#: What is done to a new weight of such a module.
ON_NEW_WEIGHT: list[Callable[[nn.Parameter], None]] = []


def _note(module: nn.Module, name: str, param: Any) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        TABLE_MODULES[id(module)] = module
        if name == "weight" and param is not None and SPARSIFIED in vars(module):
            setattr(param, SPARSIFIED, True)
            for follow in ON_NEW_WEIGHT:
                follow(param)


register_module_parameter_registration_hook(_note)
