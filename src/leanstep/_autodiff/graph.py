"""One captured step, and the conditions under which it stands for the function."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from leanstep._autodiff import internals, program
from leanstep._autodiff.backward import form_of, user_hooks
from leanstep._autodiff.capture import Capture, NeedsValues
from leanstep._autodiff.conditions import assign
from leanstep._autodiff.tape import Call, Kind
from leanstep._torch import unguarded

_traits = attrgetter("requires_grad", "dtype", "shape", "device")
_placing = attrgetter("shape", "device")


class Graph:
    """Captures a call. Nothing is run for real until `program` is.

    Attributes:
        calls: How many times it has been chosen.
        compiled: Whether Inductor has been given it.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, values: bool
    ) -> None:
        try:
            (capture := Capture(values=values)).rehearse(function, args, kwargs)
        except NeedsValues:
            (capture := Capture(values=True)).rehearse(function, args, kwargs)
        self._tape = tape = capture.recorder.tape
        self._conditions, assignments, repeatable = capture.watch.outcome()
        if assignments:
            tape.calls.append(Call(Kind.EFFECT, functools.partial(assign, assignments), ()))
        self.reusable = capture.reusable and repeatable
        self.calls, self.compiled = 0, False
        self.program = program.build(tape, compiled=False)
        operators = (call for call in tape.calls if isinstance(call.function, internals.Operator))
        fixed = capture.fixed.union(*(call.inputs for call in operators))
        self._arguments = [
            (i, (slot.layout.shape, slot.layout.device), slot.layout.stride, slot in fixed)
            for i, slot in enumerate(tape.arguments)
            if slot.layout is not None
        ]
        self._state = [slot.state for slot in tape.state if slot.state is not None]
        self._targets = [t for t in self._state if id(t) in capture.gradients.targets]
        self._grads = capture.gradients.assumed
        self._described = self._describe_state()
        self._hooks = self._describe_hooks()

    def compile(self) -> None:
        self.program, self.compiled = program.build(self._tape, compiled=True), True

    def _describe_state(self) -> tuple[Any, ...]:
        with unguarded():
            return *map(_traits, self._state), *map(Tensor.stride, self._state)

    def _describe_hooks(self) -> list[Any]:
        with unguarded():
            return [
                hook
                for target in filter(internals.has_hooks, self._targets)
                for hook in user_hooks(target) + internals.accumulation_hooks(target)
            ]

    def misfit(self, tensors: list[Tensor]) -> str | None:
        """Say why the graph doesn't fit a call with these arguments, or return None if it does."""
        for i, placing, stride, fixed in self._arguments:
            tensor = tensors[i]
            if tensor.layout is not torch.strided:
                return "an argument's layout changed"
            if (_placing(tensor) != placing or tensor.stride() != stride) and (
                fixed
                or tensor.dim() != len(stride)
                or len(stride) != 1
                or tensor.device != placing[1]
            ):
                return "an argument's shape, strides or device changed"
        if (changed := self._conditions.broken()) is not None:
            return f"{changed} changed"
        if self._describe_state() != self._described:
            return "a parameter or buffer was frozen, thawed, converted or resized"
        if self._describe_hooks() != self._hooks:
            return "a tensor's hooks changed"
        for tensor, form in self._grads:
            if form_of(tensor) is not form:
                return "a .grad that the function reads was set or cleared"
        return None
