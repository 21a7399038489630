"""Pruning a tape, and grouping its operators into stretches that can be compiled."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tag

from leanstep import _nest
from leanstep._trace.tape import Call, Kind, Slot, Tape, slots_in

_T = torch.ops.aten.t.default


@dataclass(eq=False)
class Stretch:
    """Consecutive operators, with the values that they take from and give to the rest."""

    calls: list[Call]
    outputs: list[Slot] = field(default_factory=list)

    @property
    def inputs(self) -> list[Slot]:
        made = {slot for call in self.calls for slot in call.outputs}
        used = dict.fromkeys(slot for call in self.calls for slot in call.inputs)
        return [slot for slot in used if slot not in made]

    @property
    def writes(self) -> set[int]:
        return {storage for call in self.calls for storage in call.writes}


def pruned(tape: Tape) -> Tape:
    """Drop autograd's detaches and double transposes, and operators whose results nobody uses."""
    same: dict[Any, Slot] = {}

    def resolve(value: Any) -> Any:
        return _nest.transform(value, lambda x: same.get(x, x) if isinstance(x, Slot) else x)

    # If a shape changes in place, a tensor and its alias can be told apart.
    aliases_matter = any(Tag.inplace_view in getattr(c.function, "tags", ()) for c in tape.calls)
    calls, transposed, kept_apart = [], dict[Slot, Slot](), {*tape.arguments, *tape.holders}
    for call in tape.calls:
        call = replace(call, args=resolve(call.args), kwargs=resolve(call.kwargs))
        is_alias = call.function is torch.ops.aten.detach.default and not aliases_matter
        if not tape.holders.isdisjoint(call.outputs) and call.kind is Kind.OPERATOR:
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
    result = resolve(tape.result)
    needed, kept = set(slots_in(result)), []
    for call in reversed(calls):
        if call.pinned or needed.intersection(call.outputs):
            needed.update(call.inputs)
            kept.append(call)
    return replace(tape, calls=kept[::-1], result=result)


def in_stretches(tape: Tape, compilable: Callable[[Call], bool]) -> list[Call | Stretch]:
    """Group operators, moving lookups ahead of them so that forward and backward stay whole."""
    steps: list[Call | Stretch] = []
    open_calls: list[Call] = []
    for call in tape.calls:
        if call.kind is Kind.OPERATOR and compilable(call):
            open_calls.append(call)
            continue
        first = _needed_first(call, open_calls) if call.kind is Kind.LOOKUP else open_calls
        steps += (Stretch(first), call)
        open_calls = [other for other in open_calls if other not in first]
    steps.append(Stretch(open_calls))
    needed = set(slots_in(tape.result))
    for step in reversed(steps):
        if isinstance(step, Stretch):
            step.outputs = [slot for call in step.calls for slot in call.outputs if slot in needed]
        needed.update(step.inputs)
    return [step for step in steps if isinstance(step, Call) or step.calls]


def _needed_first(lookup: Call, earlier: list[Call]) -> list[Call]:
    """Return the earlier operators that have to run before a lookup."""
    needed, chosen = set(lookup.inputs), []
    for call in reversed(earlier):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            chosen.append(call)
    read = {slot.layout.storage for slot in needed if slot.layout is not None}
    if any(call.pinned for call in chosen) or read & Stretch(earlier).writes:
        return earlier
    return chosen[::-1]
