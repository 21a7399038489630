"""The private names of PyTorch's that only this package needs.

A test in tests/distributed fails when a new torch changes one of them.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _has_any_global_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from leanstep._torch import never_compiled

#: What `checkpoint_wrapper` adds to the names of modules, but not to the keys of a state dict.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_TAKEN = "_leanstep_taken"  # on a DDP: the names that a `Guest` has had it ignore


class _NoReplica:
    """What torch.distributed.checkpoint refuses, and what is pickled as a plain value.

    One goes in a state dict beside a shard, which would otherwise be taken for a replica.
    """

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise TypeError(
            "torch.distributed.checkpoint would take a sharded table's `weight` or state for a "
            "replica, and keep only one rank's rows. Use leanstep.distributed.save and load."
        )

    __create_chunk_list__ = __create_write_items__


class OwnerMark(_NoReplica, torch.Tensor):
    """For a module's state dict, which holds only tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "OwnerMark":
        return self.clone().as_subclass(OwnerMark)


class OwnerPair(_NoReplica, tuple[int, ...]):
    """For an optimizer's parameter groups, which programs compare and print."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Size, (tuple(self),)  # `weights_only` loading can't call `tuple`.

    def __deepcopy__(self, memo: Any) -> "OwnerPair":
        return self


def after_backward(callback: Callable[[], None]) -> None:
    """From within a backward pass, have `callback` run when all of its gradients are in."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_pass() -> int:
    """From within a backward pass, return a number that no other pass has. Otherwise, -1."""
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


def stop_reducing(wrapper: nn.Module) -> None:
    """Have a DDP no longer touch gradients. It goes on broadcasting buffers."""
    if isinstance(wrapper, DistributedDataParallel):
        wrapper._remove_autograd_hooks()
        forget_graph(wrapper)


def forget_graph(wrapper: nn.Module) -> None:
    """Have a DDP that no longer reduces stop looking for unused parameters."""
    if isinstance(wrapper, DistributedDataParallel):
        wrapper.find_unused_parameters = wrapper.static_graph = False


def require_reduced(wrapper: nn.Module | None) -> None:
    """Raise now, as DDP would at its next call, if it still waits for some gradients."""
    if isinstance(wrapper, DistributedDataParallel) and backward_pass() < 0:
        wrapper._check_reducer_finalized()


def is_joining(wrapper: nn.Module) -> bool:
    """Tell whether a DDP has been put in a `Join`, for uneven inputs."""
    return isinstance(wrapper, DistributedDataParallel) and wrapper._join_config.enable


def tensors_in(output: object) -> Iterable[Tensor]:
    """Return the tensors that DDP finds in a model's result."""
    return _find_tensors(output)


class Guest:
    """Takes some parameters off one DDP whose reducer is yet to be built, and hears of its calls.

    DDP has no hooks for this, so attributes of that one object stand in front of its methods.
    Copying or pickling it calls `type(guest)(copy)` before the copy builds its own reducer.
    """

    #: Given the DDP, returns the parameters to take, and those of them that it may broadcast.
    take: Callable[..., tuple[set[Tensor], set[Tensor]]]
    #: Given the DDP, once it has a reducer, and the parameters that it has kept.
    start: Callable[..., None]
    before_forward: Callable[..., None]  # given the DDP
    after_forward: Callable[..., None]  # given the DDP and the model's result

    def __init__(self, ddp: Any) -> None:
        self._ddp: Any = weakref.ref(ddp)
        vars(ddp).update(
            _build_params_for_reducer=self._list_parameters,
            _build_debug_param_to_name_mapping=self._name_parameters,
            _ddp_init_helper=self._build_reducer,
            _pre_forward=functools.partial(Guest._pre_forward, self),
            _post_forward=functools.partial(Guest._post_forward, self),
        )

    def __reduce__(self) -> Any:
        return type(self), (self._ddp(),)

    def _list_parameters(self) -> tuple[list[Tensor], list[bool]]:
        ddp = self._ddp()
        del ddp._build_params_for_reducer
        ddp.parameters_to_ignore = set(ddp.parameters_to_ignore) - vars(ddp).pop(_TAKEN, set())
        taken, broadcast = self.take(ddp)
        named = dict(nn.Module.named_parameters(ddp.module, remove_duplicate=False))
        named.update(ddp.module.named_parameters(remove_duplicate=False))
        names = {name for name, param in named.items() if param in taken}
        vars(ddp)[_TAKEN] = {dot + name for name in names for dot in ("", ".")}
        ddp.parameters_to_ignore |= vars(ddp)[_TAKEN]
        self._kept, are_sparse = ddp._build_params_for_reducer()
        ddp._module_parameters = [p for p in ddp._module_parameters if p not in taken]
        # DDP's first broadcast, if it was asked for, comes between this method and the next.
        ddp.parameters_to_ignore -= {name for name in names if named[name] in broadcast}
        if self._kept:
            return self._kept, are_sparse
        return [torch.zeros(1, device=ddp.device, requires_grad=True)], [False]  # It needs one.

    def _name_parameters(self, params: list[Tensor]) -> dict[int, str]:
        ddp = self._ddp()
        del ddp._build_debug_param_to_name_mapping
        ddp.parameters_to_ignore |= vars(ddp)[_TAKEN]
        return ddp._build_debug_param_to_name_mapping(params) if self._kept else {0: "placeholder"}

    def _build_reducer(self, *arguments: Any) -> None:
        ddp = self._ddp()
        del ddp._ddp_init_helper
        ddp._ddp_init_helper(*arguments)
        self.start(ddp, vars(self).pop("_kept"))

    @never_compiled
    def _pre_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        self.before_forward(ddp := self._ddp())
        return type(ddp)._pre_forward(ddp, *args, **kwargs)

    @never_compiled
    def _post_forward(self, output: Any) -> Any:
        self.after_forward(ddp := self._ddp(), output)
        return type(ddp)._post_forward(ddp, output)


def comm_hook(wrapper: nn.Module | None) -> Any:
    """Return what `register_comm_hook` was given, or None. DDP takes only one."""
    return next((hook for hook, _ in getattr(wrapper, "_comm_hooks", ())), None)


def empty_buckets(ddp: Any) -> list[Any]:
    """Return buckets like DDP's own, but full of zeros."""
    return ddp.reducer._get_zeros_like_grad_buckets()


def run_comm_hook(ddp: Any, buckets: list[Any]) -> None:
    """Replace the contents of some buckets by what DDP's communication hook makes of them."""
    futures = [ddp.reducer._run_comm_hook(bucket) for bucket in buckets]
    for bucket, future in zip(buckets, futures, strict=True):
        bucket.set_buffer(future.wait())


def through_comm_hook(ddp: Any, grads: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Pass gradients, by their parameters' ids, through DDP's buckets and its communication hook.

    Returns the result for each parameter that has a place in a bucket.
    """
    buckets = empty_buckets(ddp)
    results: dict[int, Tensor] = {}
    for bucket in buckets:
        for param, place in zip(bucket.parameters(), bucket.gradients(), strict=True):
            if id(param) in grads:
                place.copy_(grads[id(param)])
    run_comm_hook(ddp, buckets)
    for bucket in buckets:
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


def has_gradient_hooks(param: Tensor) -> bool:
    """Tell whether `register_hook` has been called on a tensor."""
    return bool(param._backward_hooks)


def fans_being_used(tensor: Tensor) -> tuple[int, ...]:
    """If `nn.init` is filling a tensor now, return the dimensions whose sizes set the scale."""
    frame = inspect.currentframe()
    while frame is not None:
        name = frame.f_code.co_name
        is_init = frame.f_globals is vars(nn.init) and name.startswith(("xavier_", "kaiming_"))
        if is_init and frame.f_locals["tensor"] is tensor:
            mode = frame.f_locals.get("mode", "").lower()
            return {"fan_in": (1,), "fan_out": (0,)}.get(mode, (0, 1))
        frame = frame.f_back
    return ()


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the module that was given to `torch.compile`, or else `model` itself."""
    is_compiled = any(cls.__name__ == "OptimizedModule" for cls in type(model).__mro__)
    return model.get_submodule("_orig_mod") if is_compiled else model
