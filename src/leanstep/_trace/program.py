"""A recording as a Python function. Its source is also what the user is shown."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from leanstep import _nest
from leanstep._torch import tracing
from leanstep._trace import inductor, runtime, schedule
from leanstep._trace.recording import Call, Recording, Variable, storages_of, variables_in
from leanstep._trace.schedule import Segment


class Program(NamedTuple):
    """`run` takes the tensors among the arguments, with gradients and autocast off."""

    run: Callable[..., Any]
    source: str


def build(recording: Recording, *, compiled: bool) -> Program:
    recording, writer = schedule.pruned(recording), _Writer()
    steps: list[Call] = recording.calls
    listings = []
    if compiled:
        state = set(storages_of(recording.state))
        compilable = functools.partial(inductor.is_compilable, state=state)
        steps = []
        for step in schedule.in_segments(recording, compilable):
            if isinstance(step, Call):
                steps.append(step)
            elif inductor.is_worth_compiling(step) and (run := inductor.compile_segment(step)):
                steps += _calls_of(step, run)
                name = writer.constant(run, "compiled")
                listings.append(writer.function(name, step.inputs, step.calls, step.outputs))
            else:
                steps += step.calls
    main = writer.function("replay", recording.arguments, steps, recording.result)
    exec(compile(main, "<leanstep.trace>", "exec"), writer.scope)
    used = [var for var in recording.state if var.name in writer.scope]
    legend = "".join(f"# {var.name}: {var.meta}\n" for var in (*recording.arguments, *used))
    run = writer.scope.pop("replay")  # Left there, it would make a cycle that holds the model.
    return Program(run, legend + "\n\n".join([main, *listings]))


def _calls_of(segment: Segment, run: inductor.Compiled) -> list[Call]:
    inputs, kind = tuple(segment.inputs), segment.calls[0].kind
    state = tuple(var for var in inputs if var.state is not None)
    call = Call(kind, run, inputs, results=segment.outputs)
    return [Call(kind, runtime.current, state), call] if state else [call]


def _rebuild(template: Any, *values: Any) -> Any:
    given = iter(values)
    return _nest.transform(template, lambda x: next(given) if isinstance(x, Variable) else x)


class _Writer:
    """Writes source, and keeps the objects that it names."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {"torch": torch}
        self._names: dict[int, str] = {}

    def constant(self, value: Any, hint: str) -> str:
        if id(value) not in self._names:
            name = stem = re.sub(r"\W+", "_", hint).strip("_")
            number = 1
            while name in self.scope or re.fullmatch(r"[svx]\d+|replay", name):
                number += 1
                name = f"{stem}_{number}"
            self._names[id(value)], self.scope[name] = name, value
        return self._names[id(value)]

    def function(
        self, name: str, inputs: Sequence[Variable], calls: list[Call], result: Any
    ) -> str:
        lines, alive = [f"return {self._value(result)}"], set(variables_in(result))
        for call in reversed(calls):
            # Each value is let go after its last use, as autograd lets go of what it has saved.
            dead = dict.fromkeys(s for s in (*call.inputs, *call.outputs) if s not in alive)
            alive.update(dead)
            names = ", ".join(s.name for s in dead if s.state is None and s not in inputs)
            shapes = ", ".join(str(s.meta) for s in call.outputs if s.meta is not None)
            line = self._call(call) + (f"; del {names}" if names else "")
            lines.append(f"{line}  # {shapes}" if shapes else line)
        body = "".join(f"    {line}\n" for line in reversed(lines))
        return f"def {name}({', '.join(variable.name for variable in inputs)}):\n{body}"

    def _call(self, call: Call) -> str:
        function = call.function
        if isinstance(function, tracing.Operator):
            hint = str(function).removesuffix(".default")
            name = self.constant(tracing.entry_point(function), hint)
        else:
            inner = getattr(function, "func", function)
            name = self.constant(function, getattr(inner, "__name__", "compiled"))
        named = (f"{key}={self._value(value)}" for key, value in call.kwargs.items())
        text = f"{name}({', '.join([*map(self._value, call.args), *named])})"
        return f"{self._target(call.results)} = {text}" if call.outputs else text

    def _target(self, results: Any) -> str:
        if results is None or isinstance(results, Variable):
            return "_" if results is None else results.name
        return f"[{', '.join(map(self._target, results))}]"

    def _value(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Variable):
            if value.state is not None:
                self.scope[value.name] = value.state
            return value.name
        if kind in (type(None), bool, int, str) or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind in (torch.dtype, torch.layout, torch.memory_format):
            return repr(value)
        if kind is list:
            return f"[{', '.join(map(self._value, value))}]"
        if kind is tuple:
            return f"({', '.join(map(self._value, value))}{',' * (len(value) == 1)})"
        if _nest.transform(value, lambda x: x) is value:
            return self.constant(value, f"the_{kind.__name__}")
        rebuild = self.constant(functools.partial(_rebuild, value), f"make_{kind.__name__}")
        return f"{rebuild}({', '.join(map(self._value, variables_in(value)))})"
