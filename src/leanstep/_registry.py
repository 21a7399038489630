"""Notes torch's tables as they are made. An optimizer is given only their parameters."""

import copy
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

#: The living modules that hold tables, by `id`.
TABLE_MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

#: The living `optim.EMA`s. Each began as a copy of its own rank's weights.
AVERAGES: weakref.WeakSet[Any] = weakref.WeakSet()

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


class _Marks(dict[str, dict[str, Any]]):
    """The attributes for a module's parameters, by name. A copy of a parameter would lose them."""

    def __init__(self, parameters: dict[str, Any], marks: Any = ()) -> None:
        super().__init__(marks)
        self._parameters = parameters  # the module's own dict
        for name, param in parameters.items():
            _mark(self, name, param)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Marks":
        return _Marks(copy.deepcopy(self._parameters, memo), self)

    def __reduce__(self) -> Any:
        """A pickle keeps its parameters' attributes, and loads where leanstep isn't installed."""
        return dict, (dict(self),)


def mark_parameters(module: nn.Module, name: str, attributes: dict[str, Any]) -> None:
    """Set attributes on a module's parameter of some name, and on any that takes its place."""
    own = vars(module)
    own[_MARKS] = _Marks(own["_parameters"], {**own.get(_MARKS, {}), name: attributes})


def _mark(marks: dict[str, dict[str, Any]], name: str, param: nn.Parameter | None) -> None:
    if param is not None:
        vars(param).update(marks.get(EVERY_NAME, {}) | marks.get(name, {}))


def _note(module: nn.Module, name: str, param: Any) -> None:
    if _MARKS in vars(module):
        _mark(vars(module)[_MARKS], name, param)
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        TABLE_MODULES[id(module)] = module
        if name == "weight" and param is not None and SPARSIFIED in vars(module):
            setattr(param, SPARSIFIED, True)
            for follow in ON_NEW_WEIGHT:
                follow(param)
        if name.startswith("weight_"):  # `weight_norm` and pruning add such.
            _note_computed_weight(module, "parametrizations", None)


def _note_computed_weight(module: nn.Module, name: str, _: Any) -> None:
    """Undo `sparsify` if a weight is to be computed: few operators take a sparse gradient."""
    if name == "parametrizations" and SPARSIFIED in vars(module):
        module.sparse = False  # type: ignore[assignment]


register_module_parameter_registration_hook(_note)
register_module_module_registration_hook(_note_computed_weight)
