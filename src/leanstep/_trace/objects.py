"""Modules, optimizers and schedulers in a traced body.

Operators don't say whose they are. So, for the length of a capture, these classes report their
attributes' reads: however the body came by a module, we learn which of its settings mattered.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from leanstep import _torch
from leanstep._torch import tracing
from leanstep._trace import runtime
from leanstep._trace.backward import Gradients
from leanstep._trace.lines import unobserved
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import Kind
from leanstep._trace.refusal import refusal
from leanstep._trace.source import Origin, origin_of
from leanstep._trace.watch import Watch
from leanstep.optim import Optimizer
from leanstep.qat import FakeQuantize

_PARALLEL = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule")
_BETWEEN_STEPS = ("state", "state_dict", "load_state_dict", "add_param_group")
_one_at_a_time = threading.Lock()


class Objects:
    """Watches modules, stands in for optimizers' methods, and refuses what can't be replayed.

    Attributes:
        asking: The quantizer that is asking whether it has a range yet, if one is. That is the one
            read of a tensor's value that is allowed: the quantizer remembers a yes in a flag, which
            the graph's guards include, and asks no more.
    """

    def __init__(self, recorder: OperatorRecorder, gradients: Gradients, watch: Watch) -> None:
        self._recorder, self._gradients, self._watch = recorder, gradients, watch
        self._thread: int | None = threading.get_ident()
        self.asking: FakeQuantize | None = None
        self._seen: dict[int, Any] = {}
        self._born: dict[int, nn.Module] = {}  # made by the body, as in `nn.MSELoss()(x, y)`
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        readers: dict[Any, Callable[[Any, str], Any]] = {
            nn.Module: self._module,
            torch.optim.Optimizer: self._optimizer,
            LRScheduler: self._scheduler,
            GradScaler: self._scaler,
        }
        with _one_at_a_time, contextlib.ExitStack() as stack:
            for kind, reader in readers.items():
                kind.__getattribute__ = self._reporter(reader)
                stack.callback(delattr, kind, "__getattribute__")
            stack.callback(setattr, nn.Module, "__init__", nn.Module.__init__)
            nn.Module.__init__ = self._noting(nn.Module.__init__)  # type: ignore[method-assign]
            stack.callback(setattr, nn.Module, "__setattr__", nn.Module.__setattr__)
            nn.Module.__setattr__ = self._reading(nn.Module.__setattr__)  # type: ignore[method-assign]
            stack.enter_context(register_optimizer_step_pre_hook(self._unseen_step))
            for hooks in _torch.global_module_hooks():
                self._watch.items(hooks)
            yield

    def _noting(self, initialise: Callable[..., None]) -> Any:
        def init(module: nn.Module, *args: Any, **kwargs: Any) -> None:
            if threading.get_ident() == self._thread:
                self._born[id(module)] = module
            initialise(module, *args, **kwargs)

        return init

    def _reading(self, assign: Callable[..., None]) -> Any:
        """Count an assignment as a read: one that changes nothing now may on a later call."""

        def set_attribute(module: nn.Module, name: str, value: Any) -> None:
            if name in vars(module):
                getattr(module, name)
            assign(module, name, value)

        return set_attribute

    def _reporter(self, reader: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        stand_ins: dict[tuple[int, str], tuple[Any, Any]] = {}  # The owner is kept, for its id.

        def get(owner: Any, name: str) -> Any:
            stand_in = None
            if threading.get_ident() == self._thread:
                if (id(owner), name) not in stand_ins:
                    with self._unreported():
                        stand_ins[id(owner), name] = reader(owner, name), owner
                stand_in = stand_ins[id(owner), name][0]
                caller = sys._getframe(1).f_globals.get("__name__")
                if caller != __name__ and origin_of(caller) is not Origin.FOLLOWED:
                    self._watch.names.used.add(name)  # No line that we have seen names it.
                    self._watch.names.fed.add(name)
                if name == "calibrated" and isinstance(owner, FakeQuantize):
                    return self._ask(owner, name)
            return object.__getattribute__(owner, name) if stand_in is None else stand_in

        return get

    def _ask(self, quantizer: FakeQuantize, name: str) -> bool:
        self.asking = quantizer
        try:
            return object.__getattribute__(quantizer, name)
        finally:
            self.asking = None

    @contextlib.contextmanager
    def _unreported(self) -> Iterator[None]:
        thread, self._thread = self._thread, None
        try:
            with unobserved():
                yield
        finally:
            self._thread = thread

    def _is_new(self, owner: Any) -> bool:
        new = id(owner) not in self._seen
        self._seen[id(owner)] = owner
        return new

    def _module(self, module: nn.Module, name: str) -> Any:
        own, watch = vars(module), self._watch
        if id(module) in self._born:
            watch.attribute(type(module), name)
            watch.follow(type(module))
            return None
        if self._is_new(module):
            if any(kind.__name__ in _PARALLEL for kind in type(module).__mro__):
                raise refusal(
                    f"the model is wrapped in {type(module).__name__}, whose hooks a graph "
                    "would skip, leaving each process with its own gradients",
                    "Trace the unwrapped model and all-reduce in a GradManager callback, or "
                    "leave this step untraced",
                )
            if isinstance(module, torch.jit.ScriptModule):
                raise refusal(
                    "the function uses a TorchScript module, whose settings (train or eval, "
                    "say) a graph can't follow",
                    "Use the module that it was made from, or call it outside the function",
                )
            watch.object_is_used(module)
            for member in tracing.MODULE_MEMBERS:
                watch.items(own.get(member, {}))
        is_member = any(name in own.get(member, ()) for member in tracing.MODULE_MEMBERS)
        is_torchs = name.startswith("_") and hasattr(nn.Module, name)
        if not is_torchs or name in own or _is_overridden(type(module), name):
            watch.attribute(module, name, optional=not is_member)
        watch.follow()
        if name == "zero_grad" and type(module).zero_grad is nn.Module.zero_grad:
            return lambda set_to_none=True: self._gradients.clear(
                list(module.parameters()), set_to_none=set_to_none
            )
        return None

    def _optimizer(self, optimizer: torch.optim.Optimizer, name: str) -> Any:
        if name == "__class__":
            return None
        if not isinstance(optimizer, Optimizer):
            kind = type(optimizer)
            raise refusal(
                f"{kind.__module__}.{kind.__name__} is not one of leanstep's optimizers",
                "Use one from leanstep.optim, or call this one outside the function",
            )
        if name in (*_BETWEEN_STEPS, "auxiliary_parameters") or not vars(optimizer):
            raise refusal(
                f"the function makes an optimizer or uses its `{name}`",
                "Do that outside the function, between calls",
            )
        groups = optimizer.param_groups
        if self._is_new(optimizer):
            self._groups += [(group, dict(group)) for group in groups]
        if name == "step":
            return functools.partial(self._step, optimizer, groups)
        if name == "flush":
            return functools.partial(self._recorder.call, Kind.EFFECT, optimizer.flush)
        if name in ("zero_grad", "clear_grad"):
            return functools.partial(self._clear, name, optimizer, groups)
        self._watch.attribute(optimizer, name, optional=True)  # It may compute with an option.
        self._watch.follow()
        return None

    def _step(self, optimizer: Optimizer, groups: Any, closure: Any = None, **options: Any) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.check_options()  # The body may put them back afterwards.
        self._recorder.call(Kind.EFFECT, runtime.step, optimizer, **options)
        with self._unreported():
            for later in (type(optimizer).step, *_torch.step_hooks(optimizer)):
                self._watch.runs_later(later)
        # Autograd must refuse a backward pass through the old weights.
        with _torch.without_overrides():
            known = [p for p in _parameters(groups) if id(p) in self._gradients.targets]
            torch.autograd.graph.increment_version(known)
        return loss

    def _clear(self, name: str, optimizer: Optimizer, groups: Any, *args: Any, **kw: Any) -> None:
        """The method is called as the body called it, since a subclass may have its own."""
        self._recorder.call(Kind.EFFECT, getattr(runtime, name), optimizer, *args, **kw)
        if all((*args, kw.get("set_to_none", True))):
            self._gradients.forget(_parameters(groups))

    def _unseen_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            self._optimizer(optimizer, "defaults")
            raise refusal(
                "an optimizer is stepped through a method that was looked up beforehand",
                "Write `optimizer.step()` in the function",
            )

    def _scheduler(self, scheduler: LRScheduler, name: str) -> None:
        if name != "__class__":
            raise refusal(
                f"the function uses a learning-rate scheduler ({type(scheduler).__name__}), "
                "which is Python and would run on the first call only",
                "Call scheduler.step() after the function: the new rate takes effect at once",
            )

    def _scaler(self, scaler: GradScaler, name: str) -> None:
        if name != "__class__" and scaler.is_enabled():
            raise refusal(
                "GradScaler decides from the gradients' values whether to step",
                "Use autocast with bfloat16, which needs no scaler",
            )

    def check_options(self) -> None:
        for group, before in self._groups:
            for name, value in group.items():
                if before.get(name) is not value:
                    raise refusal(
                        f"the function sets {name!r} in an optimizer's param_groups, as a "
                        "scheduler does, and that would happen on the first call only",
                        "Set it outside the function: the new value takes effect at once",
                    )

    def restore_options(self) -> None:
        for group, before in self._groups:
            group.clear()
            group.update(before)


def _is_overridden(kind: type, name: str) -> bool:
    classes = (base for base in kind.__mro__ if origin_of(base.__module__) is Origin.FOLLOWED)
    return any(name in vars(base) for base in classes)


def _parameters(groups: list[dict[str, Any]]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]
