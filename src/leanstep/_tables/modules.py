"""The modules that hold tables, and what becomes of them once their weights own those."""

import functools
import operator
import weakref
from typing import Any

from torch import Tensor, nn

from leanstep._registry import ON_NEW_WEIGHT, TABLE_MODULES
from leanstep._tables import gradient, gradient_hooks, weight
from leanstep._tables.weight import Weight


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
    modules = [
        module for module in list(TABLE_MODULES.values()) if getattr(module, "sparse", False)
    ]
    return {id(param): module for module in modules for param in table_weights(module)}


def is_meant_to_be_sparse(param: Tensor) -> bool:
    """Tell whether a parameter is a sparse module's table, or one that `sparsify` was told of."""
    holders = [m for m in list(TABLE_MODULES.values()) if any(p is param for p in table_weights(m))]
    if any(getattr(module, "sparse", False) for module in holders):
        return True
    # A sparsified module with `sparse=False` is one whose cost the user has accepted.
    return gradient.is_sparsified(param) and not any(map(gradient.is_sparsified, holders))


def own_tables(module: nn.Module) -> None:
    """Have a table module's weights own their tables, where they can."""
    TABLE_MODULES[id(module)] = module
    for param in table_weights(module) if gradient.is_sparsified(module) else ():
        gradient.mark_as_sparsified(param)
    if any([weight.own(param) for param in table_weights(module)]):  # noqa: C419
        vars(module)["__prepare_scriptable__"] = _BeforeScripting(module)
    for param in table_weights(module) if gradient.is_sparsified(module) else ():
        _keep_gradient_dense(param)


def own_bare_tables(model: nn.Module) -> set[Tensor]:
    """Return the trainable parameters that `sparsify` took, once they own their tables."""
    marked = [p for p in model.parameters() if p.requires_grad and gradient.is_sparsified(p)]
    return {param for param in marked if isinstance(param, Weight) or weight.own(param)}


def _keep_gradient_dense(param: Tensor) -> None:
    if not isinstance(param, Weight):
        gradient_hooks.wrap_sparse_gradients(param)


ON_NEW_WEIGHT.append(_keep_gradient_dense)


class _BeforeScripting:
    """Called by `torch.jit.script`. A script can be saved only if its tensors have memory."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        TABLE_MODULES[id(module)] = module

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
