"""Pruning a recording, and grouping its operators into segments that can be compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tag

from leanstep import _nest
from leanstep._trace.recording import Call, Kind, Recording, Variable, storages_of, variables_in

_T = torch.ops.aten.t.default


@dataclass(eq=False)
class Segment:
    """Consecutive operators, with the values that they take from and give to the rest."""

    calls: list[Call]
    outputs: list[Variable] = field(default_factory=list)

    @property
    def inputs(self) -> list[Variable]:
        made = {var for call in self.calls for var in call.outputs}
        used = dict.fromkeys(var for call in self.calls for var in call.inputs)
        return [var for var in used if var not in made]

    @property
    def writes(self) -> set[int]:
        return {storage for call in self.calls for storage in call.writes}


def pruned(recording: Recording) -> Recording:
    """Drop autograd's detaches and double transposes, and operators whose results nobody uses."""
    same: dict[Any, Variable] = {}

    def resolve(value: Any) -> Any:
        return _nest.transform(value, lambda x: same.get(x, x) if isinstance(x, Variable) else x)

    # If a shape changes in place, a tensor and its alias can be told apart.
    aliases_matter = any(
        Tag.inplace_view in getattr(c.function, "tags", ()) for c in recording.calls
    )
    calls, transposed, kept_apart = (
        [],
        dict[Variable, Variable](),
        {*recording.arguments, *recording.holders},
    )
    for call in recording.calls:
        call = replace(call, args=resolve(call.args), kwargs=resolve(call.kwargs))
        is_alias = call.function is torch.ops.aten.detach.default and not aliases_matter
        if not recording.holders.isdisjoint(call.outputs) and call.kind is Kind.OPERATOR:
            calls.append(replace(call, kind=Kind.EFFECT))
        elif is_alias and call.args[0].state is None:
            same[call.results] = call.args[0]
        elif call.function is _T and call.args[0] in transposed and not aliases_matter:
            same[call.results] = transposed[call.args[0]]
        else:
            if (
                call.function is _T
                and call.args[0].state is None
                and call.args[0] not in kept_apart
            ):
                transposed[call.results] = call.args[0]
            calls.append(call)
    result = resolve(recording.result)
    needed, kept = set(variables_in(result)), []
    for call in reversed(calls):
        if call.pinned or needed.intersection(call.outputs):
            needed.update(call.inputs)
            kept.append(call)
    return replace(recording, calls=kept[::-1], result=result)


def in_segments(recording: Recording, compilable: Callable[[Call], bool]) -> list[Call | Segment]:
    """Group operators, moving lookups ahead of them so that forward and backward stay whole."""
    steps: list[Call | Segment] = []
    open_calls: list[Call] = []
    for call in recording.calls:
        if call.kind is Kind.OPERATOR and compilable(call):
            open_calls.append(call)
            continue
        first = _needed_first(call, open_calls) if call.kind is Kind.LOOKUP else open_calls
        steps += (Segment(first), call)
        open_calls = [other for other in open_calls if other not in first]
    steps.append(Segment(open_calls))
    needed = set(variables_in(recording.result))
    for step in reversed(steps):
        if isinstance(step, Segment):
            step.outputs = [var for call in step.calls for var in call.outputs if var in needed]
        needed.update(step.inputs)
    return [step for step in steps if isinstance(step, Call) or step.calls]


def _needed_first(lookup: Call, earlier: list[Call]) -> list[Call]:
    """Return the earlier operators that have to run before a lookup."""
    needed, chosen = set(lookup.inputs), []
    for call in reversed(earlier):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            chosen.append(call)
    read = set(storages_of(needed))
    if any(call.pinned for call in chosen) or read & Segment(earlier).writes:
        return earlier
    return chosen[::-1]
