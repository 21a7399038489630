"""The modules that hold tables. An optimizer is given only parameters, and asks here."""

import functools
import operator
import weakref
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from leanstep._tables import gradient, weight
from leanstep._tables.weight import Weight

_MODULES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def is_table_module(module: nn.Module) -> bool:
    """Tell whether a module is one of torch's tables or of ours, with a `sparse` attribute."""
    ours = any(cls.__module__.startswith("leanstep.") for cls in type(module).__mro__)
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or (
        ours and hasattr(module, "sparse")
    )


def table_weights(module: nn.Module) -> list[Tensor]:
    """Return a table module's tables. A subclass of torch's may hold dense layers besides."""
    is_torchs = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return [param for name, param in module.named_parameters() if name == "weight" or not is_torchs]


def sparse_modules() -> dict[int, nn.Module]:
    """Return the living modules that have `sparse=True`, by the `id` of each of their tables."""
    modules = [module for module in list(_MODULES.values()) if getattr(module, "sparse", False)]
    return {id(param): module for module in modules for param in table_weights(module)}


def own_tables(module: nn.Module) -> None:
    """Have a table module's weights own their tables, where they can."""
    _MODULES[id(module)] = module
    for param in table_weights(module) if gradient.is_sparsified(module) else ():
        _seem_dense(param)
    if any([weight.own(param) for param in table_weights(module)]):  # noqa: C419
        vars(module)["__prepare_scriptable__"] = _BeforeScripting(module)


class _BeforeScripting:
    """Called by `torch.jit.script`. A script can be saved only if its tensors have memory."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        _MODULES[id(module)] = module

    def __call__(self) -> nn.Module | None:
        module = self._module()
        for param in () if module is None else table_weights(module):
            if isinstance(param, Weight):
                weight.expose(param, "torch.jit.script")
        return module

    def __deepcopy__(self, memo: dict[int, Any]) -> "_BeforeScripting":
        module = self._module()
        return _BeforeScripting(memo.get(id(module), module))  # type: ignore[arg-type]

    def __reduce__(self) -> Any:
        """A pickled module has plain weights, and loads where leanstep isn't installed."""
        return functools.partial, (operator.getitem, [self._module()], 0)


def _note(module: nn.Module, name: str, param: Any) -> None:
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        _MODULES[id(module)] = module
        if name == "weight" and param is not None and gradient.is_sparsified(module):
            _seem_dense(param)


def _seem_dense(param: Tensor) -> None:
    gradient.mark_as_sparsified(param)
    if not isinstance(param, Weight):
        gradient.wrap_sparse_gradients(param)


register_module_parameter_registration_hook(_note)
