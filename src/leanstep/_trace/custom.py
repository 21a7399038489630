"""Custom operators in a dry run. One may keep state of its own, so it runs once for each call."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep import _nest, _torch
from leanstep._torch import tracing
from leanstep._torch.tracing import Operator
from leanstep._trace import runtime
from leanstep._trace.draws import Draws
from leanstep._trace.recorder import OperatorRecorder
from leanstep._trace.recording import Kind, Recording, storages_of
from leanstep._trace.refusal import refusal

_STATELESS = ("aten", "prims", "quantized", "leanstep")


def placeholder_storages(recording: Recording) -> set[int]:
    """Return the storages whose values in a dry run are not those of the real step."""
    storages: set[int] = set()
    for call in recording.calls:
        variables = call.outputs
        if call.function is runtime.step:
            variables = [
                var for var in recording.state if isinstance(var.state, torch.nn.Parameter)
            ]
        is_held_back = call.kind is Kind.EFFECT and not isinstance(call.function, Operator)
        if is_held_back or storages.intersection(storages_of(call.inputs)):
            storages.update(call.writes, storages_of(variables))
    return storages


class _Done(NamedTuple):
    """All that one call of an operator did, to be done again without it."""

    operator: Operator
    results: Any
    written: list[Tensor]
    generators: list[tuple[torch.Generator, Tensor]]

    def repeat(self, *args: Any, **kwargs: Any) -> Any:
        for target, value in zip(_written(self.operator, args, kwargs), self.written, strict=True):
            target.copy_(value)
        for generator, state in self.generators:
            generator.set_state(state)
        return self.results


class Operators(Draws):
    """Runs a dry run's operators, and keeps what the custom ones did for the first replay."""

    def __init__(self, recorder: OperatorRecorder) -> None:
        super().__init__()
        self._recording, self._storage, self._is_inside = (
            recorder.recording,
            recorder.storage,
            False,
        )
        self._done: dict[int, _Done] = {}  # by the call's place in the recording

    def run(self, func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func.namespace in _STATELESS or self._is_inside:
            return super().run(func, args, kwargs)
        if placeholder_storages(self._recording).intersection(
            map(self._storage, _nest.tensors_in((args, kwargs)))
        ):
            return self._blank(func, args, kwargs)
        before, self._is_inside = self.states(), True
        try:
            results = super().run(func, args, kwargs)
        finally:
            self._is_inside = False
        drawn = [
            (generator, state)
            for key, (generator, state) in self.states().items()
            if not torch.equal(state, before[key][1] if key in before else generator.get_state())
        ]
        kept, written = _nest.transform((results, _written(func, args, kwargs)), _copy)
        self._done[len(self._recording.calls)] = _Done(func, kept, written, drawn)
        return results

    def _blank(self, func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            with tracing.FakeTensorMode(allow_fallback_kernels=False) as mode:
                args, kwargs = _nest.transform(
                    (args, kwargs), lambda x: mode.from_tensor(x) if isinstance(x, Tensor) else x
                )
                fakes = func(*args, **kwargs)
        except RuntimeError as error:
            raise refusal(
                f"{func} is given gradients or stepped weights, which a capture doesn't have, and "
                "the shapes of its results are not known",
                "Describe them with torch.library.register_fake, or call it outside the function",
            ) from error
        return _nest.transform(fakes, _zeros)

    def first_recording(self) -> Recording | None:
        """Return the recording for the captured call, if that differs from later calls'."""
        calls = list(self._recording.calls)
        for i, done in self._done.items():
            args = calls[i].args if calls[i].function is done.operator else calls[i].args[2:]
            calls[i] = dataclasses.replace(calls[i], function=done.repeat, args=args)
        return dataclasses.replace(self._recording, calls=calls) if self._done else None


def _written(func: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    named = _torch.named_arguments(func, args, kwargs)
    return list(_nest.tensors_in(tracing.written_values(func, named)))


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _zeros(fake: Any) -> Any:
    if not isinstance(fake, Tensor):
        return fake
    return torch.empty_strided(
        fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
    ).zero_()
