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

#: Marks a matrix that has a column for each id. See `_tables/elements.py`.
BY_COLUMNS = "_leanstep_by_columns"

#: Holds the name of a big parameter that `sparsify` wasn't told of, in case it is a table.
UNNAMED = "_leanstep_unnamed"

#: Stands for all of a module's parameters in `mark_parameters`. None can have this name.
EVERY_NAME = "."

_MARKS = "_leanstep_marks"

#: What is done to a new weight of such a module.
ON_NEW_WEIGHT: list[Callable[[nn.Parameter], None]] = []


def mark_parameters(module: nn.Module, name: str, marks: dict[str, Any]) -> None:
    """Set attributes on a module's parameter of some name, and on any that takes its place."""
    vars(module).setdefault(_MARKS, {}).setdefault(name, {}).update(marks)
    for own_name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        _mark(module, own_name, param)


def _mark(module: nn.Module, name: str, param: nn.Parameter) -> None:
    for key in (EVERY_NAME, name):
        vars(param).update(vars(module)[_MARKS].get(key, {}))


def _note(module: nn.Module, name: str, param: Any) -> None:
    if param is not None and _MARKS in vars(module):
        _mark(module, name, param)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        TABLE_MODULES[id(module)] = module
        if name == "weight" and param is not None and SPARSIFIED in vars(module):
            setattr(param, SPARSIFIED, True)
            for follow in ON_NEW_WEIGHT:
                follow(param)


register_module_parameter_registration_hook(_note)
