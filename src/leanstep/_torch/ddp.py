"""`DistributedDataParallel`'s reducer, its communication hook and its calls."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from leanstep._torch.autograd import in_backward
from leanstep._torch.modes import never_compiled

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_TAKEN = "_leanstep_taken"  # on a DDP: the names that a `DDPInterceptor` has had it ignore


def inside_ddp() -> bool:
    """Tell whether a DistributedDataParallel module is running its forward pass."""
    return DistributedDataParallel._get_active_ddp_module() is not None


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


def named_for_ddp(model: nn.Module) -> dict[str, nn.Parameter]:
    """DDP uses two spellings, which differ if a wrapper hides itself, as a checkpoint's does."""
    named = dict(nn.Module.named_parameters(model, remove_duplicate=False))
    return named | dict(model.named_parameters(remove_duplicate=False))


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
    if isinstance(wrapper, DistributedDataParallel) and not in_backward():
        wrapper._check_reducer_finalized()


def is_joining(wrapper: nn.Module) -> bool:
    """Tell whether a DDP has been put in a `Join`, for uneven inputs."""
    return isinstance(wrapper, DistributedDataParallel) and wrapper._join_config.enable


def tensors_for_ddp(output: object) -> Iterable[Tensor]:
    """Return the tensors that DDP finds in a model's result."""
    return _find_tensors(output)


class DDPInterceptor:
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
            _pre_forward=functools.partial(DDPInterceptor._pre_forward, self),
            _post_forward=functools.partial(DDPInterceptor._post_forward, self),
        )

    def __reduce__(self) -> Any:
        return type(self), (self._ddp(),)

    def _list_parameters(self) -> tuple[list[Tensor], list[bool]]:
        ddp = self._ddp()
        del ddp._build_params_for_reducer
        ddp.parameters_to_ignore = set(ddp.parameters_to_ignore) - vars(ddp).pop(_TAKEN, set())
        taken, broadcast = self.take(ddp)
        named = named_for_ddp(ddp.module)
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
