"""The private names of PyTorch's that only this package needs.

A test in tests/distributed fails when a new torch changes one of them.
"""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.parallel import DistributedDataParallel

_IGNORED = "_ddp_params_and_buffers_to_ignore"


class OwnerMark(torch.Tensor):
    """A tensor that torch.distributed.checkpoint refuses, and that is pickled as a plain one.

    It goes in a state dict beside a shard, which would otherwise be taken for a replica.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise TypeError(
            "torch.distributed.checkpoint would take a sharded table's `weight` for a replica, and "
            "keep only one rank's rows. Use leanstep.distributed.save and load."
        )

    __create_chunk_list__ = __create_write_items__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "OwnerMark":
        return self.clone().as_subclass(OwnerMark)


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` run when all of its gradients are in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def retains_graph() -> bool:
    """From within a backward pass, tell whether it can be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_ddp() -> bool:
    """Tell whether a DistributedDataParallel module is running its forward pass."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def ddp_without(model: nn.Module, names: Iterable[str], **options: Any) -> DistributedDataParallel:
    """Wrap a model in DDP, which is to leave the named parameters alone."""
    earlier = ignored_by_ddp(model)
    # DDP's reducer spells the name of a top-level parameter with a leading dot.
    setattr(model, _IGNORED, [*earlier, *(dot + name for name in names for dot in ("", "."))])
    try:
        return DistributedDataParallel(model, **options)
    finally:
        setattr(model, _IGNORED, earlier)


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """Return the names that the user has told DDP to leave alone."""
    return list(getattr(model, _IGNORED, ()))


def has_hooks(module: nn.Module) -> bool:
    """Tell whether hooks, its own or every module's, surround a module's two passes."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return bool(forward or backward or _has_any_global_hook())


def group_timeout(device: torch.device) -> timedelta:
    """Return how long the default process group waits for a collective."""
    group: Any = dist.group.WORLD
    return group._get_backend(device).options._timeout


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module that was given to `torch.compile`, or else `model` itself."""
    inner = model._modules.get("_orig_mod")
    return model if inner is None else inner
