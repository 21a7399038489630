"""The hooks of tensors, nodes, modules and optimizers."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer

from leanstep._torch.names import private

_F = TypeVar("_F", bound=Callable[..., Any])
_global_pre_hooks = private("torch.optim.optimizer._global_optimizer_pre_hooks")
_global_post_hooks = private("torch.optim.optimizer._global_optimizer_post_hooks")
_has_any_global_hook = private("torch.nn.modules.module._has_any_global_hook")

#: The attributes that hold a tensor's hooks. Setting one registers its hooks with C++.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")

#: Gives the dictionaries of a tensor's hooks, or None for a kind that it has never had.
hook_tables = attrgetter(*HOOK_TABLES)


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(param: Tensor) -> list[Any]:
    """Return the hooks that run once a gradient has been added to a parameter's `.grad`."""
    hooks: Any = param._post_accumulate_grad_hooks
    return list(hooks.values()) if hooks else []


def can_learn(param: Tensor) -> bool:
    return (param.is_floating_point() or param.is_complex()) and not param.is_inference()


def add_accumulation_hook(param: Tensor, hook: Callable[[Tensor], None]) -> Any:
    """Register one even on a frozen parameter. Torch refuses that, but keeps one from before."""
    learns = param.requires_grad
    handle = param.requires_grad_().register_post_accumulate_grad_hook(hook)
    param.requires_grad_(learns)
    return handle


def has_hooks(node: Any) -> bool:
    """Tell whether a node of the autograd graph has a hook that was written in Python."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


def has_module_hooks(module: nn.Module) -> bool:
    """Tell whether hooks, its own or every module's, surround a module's two passes."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return bool(forward or backward or _has_any_global_hook())


def global_module_hooks() -> list[dict[int, Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    own = vars(optimizer)
    tables = (own["_optimizer_step_pre_hooks"], own["_optimizer_step_post_hooks"])
    return [hook for table in tables for hook in table.values()]


def optimizer_step(step: _F) -> _F:
    """Wrap an optimizer's `step` as torch would, but skip the wrapper while it has nothing to do.

    It runs the hooks and tells the profiler, which costs as much as a small model's update.
    """
    observed = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_pre_hooks
            or _global_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (observed if watched else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(_F, wrapper)
