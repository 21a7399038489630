"""One captured step, and the guards under which it stands for the function."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from leanstep import _torch
from leanstep._tables.gradient_hooks import users_accumulation_hooks
from leanstep._torch import tracing
from leanstep._trace import runtime
from leanstep._trace.backward import form_of
from leanstep._trace.capture import Capture, NeedsUnaliasedArguments, NeedsValues
from leanstep._trace.guards import assign
from leanstep._trace.program import Program, build
from leanstep._trace.recording import Call, Kind, TensorMeta, storages_of
from leanstep._trace.refusal import TraceError, ValueNeeded
from leanstep._trace.snapshot import Outcome

_OTHER_ARGUMENT = "an argument's shape, strides, layout or device changed"
_DEPTH_OF_INIT = 5  # the frames from `Graph.__init__` up to the user's call


def _fits(tensor: Tensor, meta: TensorMeta, fixed: bool) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return False
    if tensor.device != meta.device:
        return False
    if not fixed:
        return tensor.dim() == 1
    return tensor.shape == meta.shape and tensor.stride() == meta.stride


@contextlib.contextmanager
def _captured(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, values: bool
) -> Iterator[tuple[Capture, Outcome]]:
    asked_for_values, unaliased = values, tuple[Tensor, ...]()
    while True:
        with contextlib.closing(Capture(values=values, unaliased=unaliased)) as capture:
            try:
                outcome = capture.dry_run(function, args, kwargs)
            except NeedsValues:
                values = True
            except NeedsUnaliasedArguments as request:
                unaliased += request.args
            except ValueNeeded as error:
                if asked_for_values and _passes_without_values(function, args, kwargs):
                    raise TraceError(
                        f"{error} With symbolic=True it can be traced as it is: that code leaves "
                        "tensors without values alone."
                    ) from error
                raise
            else:
                yield capture, outcome
                return


def _passes_without_values(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Libraries often skip their checks of values when they see that they are being compiled."""
    with contextlib.closing(Capture(values=False)) as capture:
        try:
            capture.dry_run(function, args, kwargs)
        except (Exception, NeedsValues, NeedsUnaliasedArguments):
            return False
        capture.undo()
        return True


class Graph:
    """Captures a call. Nothing is run for real until `program` is.

    Attributes:
        calls: How many times it has been chosen.
        compiled: Whether Inductor has been given it.
        unrepeatable: The names of what the body changes in ways that a replay can't.
    """

    def __init__(
        self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any], *, values: bool
    ) -> None:
        with _captured(function, args, kwargs, values=values) as (capture, outcome):
            capture.warn(outcome, stacklevel=_DEPTH_OF_INIT)
            self._recording = recording = capture.recorder.recording
            self.reusable = capture.reusable and not outcome.unrepeatable
            fixed, targets = capture.fixed, capture.gradients.targets
            self._grads = capture.gradients.assumed
            self._known, self._switches = capture.known, capture.switches.as_at_first
            self._first = capture.operators.first_recording()
        self._guards, assignments, _, self.unrepeatable = outcome
        for each in filter(None, (recording, self._first)) if assignments else ():
            each.calls.append(Call(Kind.EFFECT, functools.partial(assign, assignments), ()))
        self.calls, self.compiled = 1, False
        operators = (c for c in recording.calls if isinstance(c.function, tracing.Operator))
        fixed = fixed.union(*(call.inputs for call in operators))
        self._arguments = [var.meta for var in recording.arguments if var.meta]
        self._is_fixed = [
            var in fixed or len(meta.shape) != 1
            for var, meta in zip(recording.arguments, self._arguments, strict=True)
        ]
        self._of_any_length = [i for i, is_fixed in enumerate(self._is_fixed) if not is_fixed]
        self._state = [var.state for var in recording.state if var.state is not None]
        self._targets = [t for t in self._state if id(t) in targets]
        # Compiled code takes what it writes to overlap nothing else, unless it did in this call.
        storages = storages_of((*recording.state, *recording.arguments))
        written = {storage for call in recording.calls for storage in call.writes}
        self._written = [
            i for i in range(len(self._state)) if storages[i] in written and not values
        ]
        self._overlaps = self._overlaps_among(storages)
        with _torch.without_overrides():
            self._traits, self._hooks = self._describe_state(), self._describe_hooks()
        # A quick test that the tensors are just as they were when the graph last fitted them.
        self._as_last_time: Callable[..., bool] = lambda *_: False
        self._last_hooks: list[Any] = []
        # The number of arguments, or None if `matches_last_call` can't be used.
        self._plain_arguments: int | None = None

    @functools.cached_property
    def program(self) -> Program:
        return build(self._recording, compiled=False)

    def first_run(self) -> Callable[..., Any]:
        """Return the function that takes the step which was captured."""
        first, self._first = self._first, None
        return (self.program if first is None else build(first, compiled=False)).run

    def compile(self) -> None:
        self.program, self.compiled = build(self._recording, compiled=True), True

    def guard_failure(self, tensors: list[Tensor]) -> str | None:
        """Say why the graph doesn't fit a call with these arguments, or return None if it does."""
        if not self._switches():
            return "a switch of torch's changed"
        for i in self._of_any_length:
            if not _fits(tensors[i], self._arguments[i], fixed=False):
                return _OTHER_ARGUMENT
        with _torch.without_overrides():
            if not (
                self._as_last_time(*compress(tensors, self._is_fixed), *self._state)
                and list(map(_torch.hook_tables, self._targets)) == self._last_hooks
            ):
                if cause := self._tensor_failure(tensors):
                    return cause
                self._remember(tensors)
            if cause := self._known.broken(tensors):
                return cause
        return self._other_failure(tensors)

    def matches_last_call(self, args: tuple[Any, ...]) -> bool:
        """Tell quickly whether these are distinct tensors, like those that fitted last time."""
        return (
            len(args) == self._plain_arguments
            and self._as_last_time(*args, *self._state)
            and self._switches()
            and [*map(_torch.hook_tables, self._targets)] == self._last_hooks
            and len({*map(id, args)}) == len(args)
            and not (self._known.broken(args) or self._other_failure(args))
        )

    def _other_failure(self, tensors: Sequence[Tensor]) -> str | None:
        if self._written:
            storages = [*map(runtime.storage_key, (*self._state, *tensors))]
            if self._overlaps_among(storages) != self._overlaps:
                return "a tensor came to share memory with a buffer, or ceased to"
        if (changed := self._guards.broken()) is not None:
            return f"{changed} changed"
        for tensor, form in self._grads:
            if form_of(tensor) is not form:
                return "a .grad that the function reads was set or cleared"
        return None

    def _overlaps_among(self, storages: list[int]) -> list[int | None]:
        """Return for each storage the index of a written state tensor that shares it, or None."""
        return [*map({storages[i]: i for i in self._written}.get, storages)]

    def _tensor_failure(self, tensors: list[Tensor]) -> str | None:
        if not all(map(_fits, tensors, self._arguments, self._is_fixed)):
            return _OTHER_ARGUMENT
        if self._describe_state() != self._traits:
            return "a parameter or buffer was frozen, thawed, converted or resized"
        if self._describe_hooks() != self._hooks:
            return "a tensor's hooks changed"
        return None

    def _remember(self, tensors: list[Tensor]) -> None:
        self._as_last_time = _torch.resemblance([*compress(tensors, self._is_fixed), *self._state])
        overridden = any(_torch.overrides_functions(type(tensor)) for tensor in self._state)
        self._plain_arguments = len(tensors) if all(self._is_fixed) and not overridden else None
        self._last_hooks = [
            tuple(map(copy.copy, _torch.hook_tables(target))) for target in self._targets
        ]

    def _describe_state(self) -> list[Any]:
        return [(t.requires_grad, t.dtype, t.device, t.shape, t.stride()) for t in self._state]

    def _describe_hooks(self) -> list[Any]:
        return [(_torch.gradient_hooks(t), users_accumulation_hooks(t)) for t in self._targets]
