"""The private names of PyTorch's that only this package needs.

A test in tests/distributed fails when a new torch changes one of them.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.parallel import DistributedDataParallel

#: What `checkpoint_wrapper` adds to the names of modules, but not to the keys of a state dict.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."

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


def backward_pass() -> int:
    """From within a backward pass, return a number that no other pass has."""
    return torch._C._current_graph_task_id()


def running_node() -> Any:
    """Return the node of the autograd graph that is being run, or None."""
    return torch._C._current_autograd_node()


def defer_to_outer_backward(callback: Callable[[], None]) -> bool:
    """At the end of a backward pass, tell whether it ran inside another, which will then call back.

    Reentrant activation checkpointing nests passes like that.
    """
    outer = running_node()

    def once(_: object) -> None:
        for hook in hooks:
            hook.remove()
        callback()

    following = () if outer is None else outer.next_functions
    hooks = [node.register_prehook(once) for node, _ in following if node is not None]
    return bool(hooks)


@contextlib.contextmanager
def hidden_from_ddp(model: nn.Module, names: Iterable[str]) -> Iterator[None]:
    """Have a DDP that is made meanwhile leave the named parameters alone."""
    earlier = ignored_by_ddp(model)
    # DDP's reducer spells the name of a top-level parameter with a leading dot.
    setattr(model, _IGNORED, [*earlier, *(dot + name for name in names for dot in ("", "."))])
    try:
        yield
    finally:
        setattr(model, _IGNORED, earlier)


def reduced_by_ddp(wrapper: nn.Module) -> list[Tensor]:
    """Return the parameters whose gradients a new wrapper averages by itself."""
    if not isinstance(wrapper, DistributedDataParallel):
        return []
    return wrapper._build_params_for_reducer()[0]


def delayed_by_ddp(wrapper: nn.Module) -> list[Tensor]:
    """Return `delay_all_reduce_named_params`, which DDP averages however the model is called."""
    return getattr(wrapper, "_delay_all_reduce_params", [])


def stop_reducing(ddp: DistributedDataParallel) -> None:
    """Have DDP no longer touch gradients. It goes on broadcasting buffers."""
    ddp._remove_autograd_hooks()
    ddp.find_unused_parameters = ddp.static_graph = False


def has_comm_hook(wrapper: nn.Module | None) -> bool:
    """Tell whether `register_comm_hook` has been called."""
    return bool(getattr(wrapper, "_comm_hooks", None))


def through_comm_hook(ddp: Any, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Pass gradients, by their parameters' ids, through DDP's buckets and its communication hook.

    Returns the result for each parameter that has a place in a bucket.
    """
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    results: dict[int, Tensor] = {}
    for bucket in buckets:
        for param, place in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if id(param) in grads:
                place.copy_(grads[id(param)])
    futures = [ddp.reducer._run_comm_hook(bucket) for bucket in buckets]
    for bucket, future in zip(buckets, futures, strict=True):
        bucket.set_buffer(future.wait())
        results.update(zip(map(id, bucket.parameters()), bucket.gradients(), strict=True))
    return results


def ignored_by_ddp(model: nn.Module) -> list[str]:
    """Return the names that the user has told DDP to leave alone."""
    return list(getattr(model, _IGNORED, ()))


def has_hooks(module: nn.Module) -> bool:
    """Tell whether hooks, its own or every module's, surround a module's two passes."""
    forward = module._forward_pre_hooks or module._forward_hooks
    backward = module._backward_pre_hooks or module._backward_hooks
    return bool(forward or backward or _has_any_global_hook())


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module that was given to `torch.compile`, or else `model` itself."""
    return dict(model.named_children()).get("_orig_mod", model)
