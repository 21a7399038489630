"""Sees to it that every replica's gradient is averaged, however the model was called.

`DistributedDataParallel` averages only after a call of the wrapper, and only the parameters that
were trainable when it was made. The rest is averaged here, at the end of each backward pass.
"""

import itertools
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from leanstep import _torch
from leanstep._tables.elements import as_tables
from leanstep._tables.state import SEED
from leanstep._tables.weight import Weight
from leanstep.distributed import _comm_hooks, _group, _replicas, _rounding, _stepping
from leanstep.distributed._sharded import find_shards

_HEARD_BY_DDP = "leanstep.heard_by_ddp"

#: The averager of each model. A later `parallelize` of the same model replaces it.
_AVERAGERS: weakref.WeakKeyDictionary[nn.Module, "Averager"] = weakref.WeakKeyDictionary()


class Averager:
    """Listens to all of a model's parameters, so that a rank that skipped some still takes part.

    The parameters' hooks keep it alive, and it refers to the model and its wrapper weakly.

    Args:
        wrapper: What `parallelize` returns, or torch's own DDP.
        reduced: The parameters that DDP averages, if the wrapper is a DDP.
        is_plain_ddp: Whether the wrapper is torch's, whose rule then holds: the model is on its
            own, except between a call of the wrapper and the next step.
    """

    _hooks: list[Any]

    def __init__(self, wrapper: Any, reduced: list[Tensor], *, is_plain_ddp: bool = False) -> None:
        model = wrapper.module
        self._wrapper, self._model = weakref.ref(wrapper), weakref.ref(model)
        self._world = weakref.ref(dist.group.WORLD)
        self._group = weakref.ref(getattr(wrapper, "process_group", dist.group.WORLD))
        self._is_plain_ddp, self._is_active = is_plain_ddp, not is_plain_ddp
        self._known = weakref.WeakValueDictionary({id(p): p for p in model.parameters()})
        self._reduced, self._reduced_as = {id(p) for p in reduced}, _describe(reduced)
        self._delayed = {id(param) for param in _torch.delayed_by_ddp(wrapper)}
        #: Whether the wrapper's last call, if no backward pass has followed, was outside `no_sync`.
        self._called_to_sync: bool | None = None
        #: Whether DDP waits for a backward pass, and whether the present one has reached it.
        self._ddp_waits = self._ddp_reached = False
        self._queued: int | None = None  # the backward pass at whose end `_finish` will run
        self._averages, self._averaged_last = 0, False
        self._averages_at_step: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._progress = _replicas.Progress()
        #: The tables that this rank rounds stochastically, and those that every rank does. They
        #: differ under ZeRO, where only a table's owner steps it.
        self._rounded_here: set[int] = set()
        self._rounded: set[int] = set()
        _rounding.watch(self._replicas(model).values())

        for param in reduced:
            get_gradient_edge(param).node.metadata[_HEARD_BY_DDP] = True  # type: ignore[index]
        # DDP starts each bucket as soon as it is full. On ranks that take different branches, that
        # is at different points among the lookups' collectives, and NCCL may deadlock. And a rank
        # that uses only parameters which DDP doesn't know would never tell it of the unused ones.
        has_others = any(p.requires_grad and id(p) not in self._reduced for p in model.parameters())
        may_miss = has_others and getattr(wrapper, "find_unused_parameters", False)
        self._has_shards = bool(find_shards(model))
        others = (p for p in self._replicas(model).values() if id(p) not in self._reduced)
        has_tables = any(p.requires_grad or isinstance(p, Weight) for p in others)
        self._must_check_hook = self._has_shards or has_tables
        if self._has_shards or may_miss or not reduced:
            self._take_over(wrapper)
        if earlier := _AVERAGERS.get(model):
            for hook in earlier._hooks:
                hook.remove()
        learners = filter(_torch.can_learn, model.parameters())
        self._hooks = [_torch.add_accumulation_hook(param, self._on_gradient) for param in learners]
        _AVERAGERS[model] = self
        _stepping.before_every_step(_before_step)

    def _take_over(self, wrapper: Any) -> None:
        _torch.stop_reducing(wrapper)
        self._reduced, self._reduced_as = set(), {}

    def _check_hook(self, wrapper: Any) -> None:
        if self._must_check_hook and _torch.comm_hook(wrapper) and self._in_its_group():
            with _group.using(self._group()):
                _comm_hooks.require_averaging(wrapper)
            self._must_check_hook = False

    def before_forward(self, wrapper: Any) -> None:
        """Note a call of the wrapper with gradients on."""
        if _torch.is_joining(wrapper):
            raise RuntimeError(
                "DistributedDataParallel.join: a rank that has run out of batches would not take "
                "part in the tables' exchanges. Give every rank as many batches, even empty ones."
            )
        if wrapper.require_backward_grad_sync:
            self._check_hook(wrapper)
        if not self._reduced_as:
            _torch.forget_graph(wrapper)
        else:
            reduced = [p for p in wrapper.module.parameters() if id(p) in self._reduced]
            # DDP would wait for ever for a frozen parameter, and would miss one that was moved.
            if _describe(reduced) != self._reduced_as:
                self._take_over(wrapper)
        self._called_to_sync = syncs = bool(wrapper.require_backward_grad_sync)
        self._ddp_waits |= syncs
        self._is_active = True
        self._progress.skipped += syncs  # until a backward pass shows otherwise

    def after_forward(self, output: object) -> None:
        """Arrange to hear of a backward pass through the wrapper's last call."""
        progress, is_counted = self._progress, bool(self._called_to_sync)

        def reached(_: object) -> None:
            nonlocal is_counted
            progress.skipped, is_counted = progress.skipped - is_counted, False

        for tensor in _torch.tensors_for_ddp(output) if is_counted else ():
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(reached)

    def _on_gradient(self, param: Tensor) -> None:
        if not self._is_active:
            self._averaged_last = False
            return
        if id(param) in self._reduced:
            # A move to another device and back gives it a new node, to which DDP doesn't listen.
            if _HEARD_BY_DDP in _torch.running_node().metadata:
                self._ddp_reached = True
            else:
                self._reduced.remove(id(param))
        self._queue()

    def _queue(self) -> None:
        if self._queued != (current := _torch.current_backward()):
            self._queued = current
            _torch.after_backward(self._finish)

    def _finish(self) -> None:
        if _torch.defer_to_outer_backward(self._queue):
            return
        wrapper, model, sync = self._wrapper(), self._model(), self._called_to_sync
        if sync is None:
            sync = wrapper is None or wrapper.require_backward_grad_sync
        by_ddp = self._reduced if self._ddp_waits and self._ddp_reached else set()
        self._ddp_waits &= not self._ddp_reached
        self._called_to_sync, self._ddp_reached, self._averaged_last = None, False, False
        if model is None or not sync or not self._in_its_group():
            return
        replicas = {n: p for n, p in self._replicas(model).items() if id(p) not in by_ddp}
        for name, param in replicas.items():
            if param.requires_grad and id(param) not in self._known:
                raise RuntimeError(
                    f"The parameter {name!r} was added or replaced after the model was wrapped, so "
                    "it may differ between the ranks. Wrap the model again, as with parallelize."
                )
        self._check_hook(wrapper)  # The model itself may have been called.
        progress, self._progress = self._progress, _replicas.Progress()
        if by_ddp or any(param.requires_grad for param in replicas.values()):
            hooked = wrapper if _torch.comm_hook(wrapper) and not by_ddp else None
            own = list(replicas.values())
            flags = [id(param) in self._rounded_here or _rounding.rounds(param) for param in own]
            with _group.using(self._group()), as_tables(own) as params:
                flags = _replicas.average(params, progress, flags, hooked)
            self._rounded.update(itertools.compress(map(id, own), flags))
        self._averages, self._averaged_last = self._averages + 1, True

    def _in_its_group(self) -> bool:
        return _group.has_peers() and self._world() is dist.group.WORLD and bool(self._group())

    def _replicas(self, model: nn.Module) -> dict[str, Tensor]:
        left = {id(table.weight) for table in find_shards(model).values()} | self._delayed
        ignored = set(_torch.ignored_by_ddp(model))
        named = model.named_parameters()
        return {name: p for name, p in named if id(p) not in left and name not in ignored}

    def before_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Refuse gradients that no backward pass has averaged, unless the ranks' are equal."""
        groups = optimizer.param_groups
        if not any(id(param) in self._known for group in groups for param in group["params"]):
            return
        before = self._averages_at_step.get(optimizer, 0)
        self._averages_at_step[optimizer] = self._averages
        is_averaged = self._averaged_last and before != self._averages
        if is_averaged or not self._is_plain_ddp:
            self._round_alike(optimizer)
        if self._is_plain_ddp:
            self._progress.has_stepped |= self._is_active
            # A step may come between a call and its backward pass, or in Lightning, inside a call.
            self._is_active &= self._called_to_sync is not None or _torch.inside_ddp()
            return
        if is_averaged:
            _torch.require_reduced(self._wrapper())
        if (self._has_shards or not is_averaged) and self._in_its_group():
            stepped = {id(param) for group in groups for param in group["params"]}
            replicas = {n: p for n, p in self._replicas(model).items() if id(p) in stepped}
            check = _replicas.require_equal_gradients
            if is_averaged:  # But the user may have clipped them by a measure of one shard.
                check = _replicas.require_equal_scaling
            if any(param.grad is not None for param in replicas.values()):
                check(f"{type(optimizer).__name__}.step", replicas)
        self._progress.has_stepped = True

    def _round_alike(self, optimizer: torch.optim.Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        tables = (param for param in params if isinstance(param, Weight))
        self._rounded_here.update(id(p) for p in tables if SEED in optimizer.state.get(p, ()))
        if (rounded := [p for p in params if id(p) in self._rounded]) and self._in_its_group():
            with _group.using(self._group()):
                _rounding.round_alike(f"{type(optimizer).__name__}.step", rounded)


def _describe(params: list[Tensor]) -> dict[int, object]:
    """Return the properties of its parameters that DDP assumes never to change."""
    return {id(param): (param.requires_grad, param.dtype, param.device) for param in params}


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    for model, averager in list(_AVERAGERS.items()):
        averager.before_step(model, optimizer)


@_torch.eager
def before_forward(wrapper: Any) -> None:
    """Tell a model's averager, if it has one, that its wrapper is being called."""
    if torch.is_grad_enabled() and (averager := _AVERAGERS.get(wrapper.module)):
        averager.before_forward(wrapper)


@_torch.eager
def after_forward(wrapper: Any, output: object) -> None:
    """Tell a model's averager, if it has one, what its wrapper has returned."""
    if torch.is_grad_enabled() and (averager := _AVERAGERS.get(wrapper.module)):
        averager.after_forward(output)
