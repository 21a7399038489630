"""Following a forward pass through an unedited model.

Each module's `forward` is wrapped, on the instance, to say where the pass is, and a
`TorchFunctionMode` sees the functions in between. A `Session` puts the two together, and hands
its subclass each call with its place. Tracing, simulating and exporting are its three subclasses.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.overrides import TorchFunctionMode

from leanstep._torch.quantizing import attention_with
from leanstep.qat._ops import Call, Kind, classify
from leanstep.qat._place.plan import Anchor, Key, Plan
from leanstep.qat._simulate.branches import calling_frame, match

# The operations that have quantizers but no module of their own.
_BARE = (Kind.RELU, Kind.ADD, Kind.CAT, Kind.POOL)


@dataclass
class Position:
    """Where a pass has got to."""

    anchor: Anchor = field(default_factory=lambda: Anchor("", -1, False))
    counts: dict[Kind, int] = field(default_factory=dict)
    calls: dict[str, int] = field(default_factory=dict)
    stack: tuple[tuple[str, int, nn.Module], ...] = ()

    def copy(self) -> "Position":
        return replace(self, counts=dict(self.counts), calls=dict(self.calls))


class ModuleCall(NamedTuple):
    """One call of a module's own `forward`."""

    run: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.run(self.args, self.kwargs)


class _Active(threading.local):
    session: "Session | None" = None


_active = _Active()


def active_session() -> "Session | None":
    return _active.session


_attention = attention_with(lambda *given: _active.session._project(*given))  # type: ignore[union-attr]


class Session(TorchFunctionMode, ABC):
    """One forward pass of one model, on one thread."""

    def __init__(self, plan: Plan, position: Position | None = None) -> None:
        super().__init__()
        self.plan = plan
        self.position = position or Position()
        self.projection = ""  # The name of the attention's projection that is running.
        self._placing = True

    @abstractmethod
    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        """Return the result of a call. Extra calls, and the kinds MOVE and OTHER, have no key."""

    def take_inputs(self, inputs: list[Tensor]) -> None:
        """Called with the tensors of an example, before the model runs on it."""

    def before_step(self) -> None:
        """Called whenever the position is about to change."""

    @contextmanager
    def running(self) -> Iterator[None]:
        outer, _active.session = _active.session, self
        try:
            with self:
                yield
        finally:
            _active.session = outer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        if _active.session is not self:  # Another prepared model is running inside this one.
            return call.run()
        if func is F.multi_head_attention_forward and self._placing:
            with self, self._places(False):
                return _attention(*call.args, **call.kwargs)
        kind = classify(call) if self._placing else Kind.OTHER
        if kind in (Kind.MOVE, Kind.OTHER):
            return self.handle(call, kind, None)
        self.before_step()
        done = self.position.counts.get(kind, 0)
        nth = self.place(kind, done) if kind in _BARE else done
        if nth is None:
            return self.handle(call, kind, None)
        self.position.counts[kind] = nth + 1
        return self.handle(call, kind, Key(self.position.anchor, kind, nth))

    def place(self, kind: Kind, done: int) -> int | None:
        """Return which of the example's bare operations since the anchor this is, if any."""
        return match(calling_frame(), self.plan.lines.get((self.position.anchor, kind), []), done)

    @contextmanager
    def _places(self, placing: bool) -> Iterator[None]:
        """Say whether the calls within have places. Those that don't are all of the kind OTHER."""
        outer, self._placing = self._placing, placing
        try:
            yield
        finally:
            self._placing = outer

    def _project(self, name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        self.projection = name
        try:
            with self._places(True):
                return F.linear(x, weight, bias)
        finally:
            self.projection = ""

    def visit(self, name: str, module: nn.Module, forward: ModuleCall) -> Any:
        """Run one call of a module between its two anchors."""
        if not self._placing or _only_makes_a_weight(module):
            with self._places(False):
                return forward()
        self.before_step()
        at = self.position
        call = self.number(name, at.calls.get(name, 0))
        at.calls[name] = at.calls.get(name, 0) + 1
        before = at.anchor, at.counts, at.stack
        at.anchor, at.counts = Anchor(name, call, True), {}
        at.stack = (*at.stack, (name, call, module))
        try:
            return forward()
        finally:
            # A module that the example never called, such as a head for training only, is no
            # anchor: what follows it keeps its place.
            at.anchor, at.counts, at.stack = before
            if call >= 0:
                at.anchor, at.counts = Anchor(name, call, False), {}

    def number(self, name: str, call: int) -> int:
        """Return which of the example's calls this one stands for: its last, if it made fewer."""
        return min(call, self.plan.calls.get(name, 0) - 1)


def _only_makes_a_weight(module: nn.Module) -> bool:
    """Tell whether this is a parametrization, whose removal must leave every place as it was."""
    if not isinstance(module, ParametrizationList):
        return False
    return not any(isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d) for part in module.modules())


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in `eval()`, and afterwards give every module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])  # An override of train() may have more to undo than the flags.
        for module, training in modes:
            module.training = training
