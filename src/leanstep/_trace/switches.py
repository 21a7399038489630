"""Torch's switches: those under which a graph was made, and those that its body flips."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch

from leanstep._torch import tracing
from leanstep._trace.recording import Call, Kind, Recording
from leanstep._trace.refusal import refusal

_GETTERS = (*(getter for getter, _ in tracing.KERNEL_SWITCHES), *tracing.OTHER_SWITCHES)


def unchanged() -> Callable[[], bool]:
    """Return a test that all of torch's switches are as they are now."""
    guard, values = tracing.guard_global_state(), [getter() for getter in _GETTERS]
    return lambda: guard() and [*map(operator.call, _GETTERS)] == values


def _kernels() -> list[Any]:
    return [getter() for getter, _ in tracing.KERNEL_SWITCHES]


def _set_kernels(values: list[Any]) -> None:
    for (_, setter), value in zip(tracing.KERNEL_SWITCHES, values, strict=True):
        setter(value)


def switched(values: list[Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator with the kernels that the body had chosen for it."""
    before = _kernels()
    _set_kernels(values)
    try:
        return function(*args, **kwargs)
    finally:
        _set_kernels(before)


class Switches:
    """Follows the switches through one dry run."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self.as_at_first = recording, unchanged()
        self._grad, self._dtype = torch.is_grad_enabled(), torch.get_default_dtype()
        self._precisions = tracing.precisions()
        self._marks = [(0, _kernels())]  # from each place in the recording on

    def note(self) -> None:
        """Look at the switches, ahead of a torch function."""
        if (kernels := _kernels()) != self._marks[-1][1]:
            self._marks.append((len(self._recording.calls), kernels))
        if tracing.precisions() != self._precisions:
            raise refusal(
                "the function changes the precision of float32 products",
                "Set it outside the function",
            )

    def finish(self) -> list[Call]:
        """Have operators replay under the switches that they ran under, and return those."""
        if not self.as_at_first():
            raise refusal(
                "the function leaves a switch of torch's flipped, as later calls would not",
                "Flip it in a `with` block, or outside the function",
            )
        calls, wrapped = self._recording.calls, []
        ends = [start for start, _ in self._marks[1:]] + [len(calls)]
        for (start, kernels), end in zip(self._marks, ends, strict=True):
            for i in range(start, end) if kernels != self._marks[0][1] else ():
                if isinstance(calls[i].function, tracing.Operator):
                    args = (kernels, calls[i].function, *calls[i].args)
                    calls[i] = dataclasses.replace(
                        calls[i], kind=Kind.EFFECT, function=switched, args=args
                    )
                    wrapped.append(calls[i])
        return wrapped

    def undo(self) -> None:
        torch.set_grad_enabled(self._grad)
        torch.set_default_dtype(self._dtype)
        _set_kernels(self._marks[0][1])
