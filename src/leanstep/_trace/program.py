"""A tape as a Python function. Its source is also what the user is shown."""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from leanstep import _nest
from leanstep._torch import tracing
from leanstep._trace import inductor, runtime, schedule
from leanstep._trace.schedule import Stretch
from leanstep._trace.tape import Call, Slot, Tape, slots_in


class Program(NamedTuple):
    """`run` takes the tensors among the arguments, with gradients and autocast off."""

    run: Callable[..., Any]
    source: str


def build(tape: Tape, *, compiled: bool) -> Program:
    tape, writer = schedule.pruned(tape), _Writer()
    steps: list[Call] = tape.calls
    listings = []
    if compiled:
        state = {slot.layout.storage for slot in tape.state if slot.layout is not None}
        compilable = functools.partial(inductor.is_compilable, state=state)
        steps = []
        for step in schedule.in_stretches(tape, compilable):
            if isinstance(step, Call):
                steps.append(step)
            elif inductor.is_worth_compiling(step) and (run := inductor.compile_stretch(step)):
                steps += _calls_of(step, run)
                name = writer.constant(run, "compiled")
                listings.append(writer.function(name, step.inputs, step.calls, step.outputs))
            else:
                steps += step.calls
    main = writer.function("replay", tape.arguments, steps, tape.result)
    exec(compile(main, "<leanstep.trace>", "exec"), writer.scope)
    used = [slot for slot in tape.state if slot.name in writer.scope]
    legend = "".join(f"# {slot.name}: {slot.layout}\n" for slot in (*tape.arguments, *used))
    run = writer.scope.pop("replay")  # Left there, it would make a cycle that holds the model.
    return Program(run, legend + "\n\n".join([main, *listings]))


def _calls_of(stretch: Stretch, run: inductor.Compiled) -> list[Call]:
    inputs, kind = tuple(stretch.inputs), stretch.calls[0].kind
    state = tuple(slot for slot in inputs if slot.state is not None)
    call = Call(kind, run, inputs, results=stretch.outputs)
    return [Call(kind, runtime.current, state), call] if state else [call]


def _rebuild(template: Any, *values: Any) -> Any:
    given = iter(values)
    return _nest.transform(template, lambda x: next(given) if isinstance(x, Slot) else x)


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

    def function(self, name: str, inputs: Sequence[Slot], calls: list[Call], result: Any) -> str:
        lines, alive = [f"return {self._value(result)}"], set(slots_in(result))
        for call in reversed(calls):
            # Each value is let go after its last use, as autograd lets go of what it has saved.
            dead = dict.fromkeys(s for s in (*call.inputs, *call.outputs) if s not in alive)
            alive.update(dead)
            names = ", ".join(s.name for s in dead if s.state is None and s not in inputs)
            shapes = ", ".join(str(s.layout) for s in call.outputs if s.layout is not None)
            line = self._call(call) + (f"; del {names}" if names else "")
            lines.append(f"{line}  # {shapes}" if shapes else line)
        body = "".join(f"    {line}\n" for line in reversed(lines))
        return f"def {name}({', '.join(slot.name for slot in inputs)}):\n{body}"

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
        if results is None or isinstance(results, Slot):
            return "_" if results is None else results.name
        return f"[{', '.join(map(self._target, results))}]"

    def _value(self, value: Any) -> str:
        kind = type(value)
        if isinstance(value, Slot):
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
        return f"{rebuild}({', '.join(map(self._value, slots_in(value)))})"
