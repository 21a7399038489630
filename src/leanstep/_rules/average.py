"""A moving average of the weights, as one more slot that any rule's tapes can be made to keep."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

from leanstep._rules.recorder import Recorder, Value
from leanstep._rules.rule import Drift, Idle, Kind, Rule, Slot
from leanstep._rules.tape import Op, Tape, Update, intern

#: It comes after the rule's own slots, starts as the weights, and is never narrowed.
AVERAGE = Slot("ema")


@functools.cache
def with_slot(rule: Rule) -> Rule:
    """Return a rule with the average as its last slot. Use it only to describe the state."""
    return dataclasses.replace(rule, slots=(*rule.slots, AVERAGE))


def _towards(e: Value, p: Value, share: Value, extra: Value | None = None) -> Value:
    """Move `e` a share of the way to `p`. One rounding of `e` keeps the error from being biased."""
    gap = p - e
    move = share * gap if extra is None else share * gap + extra
    return (e + move).where(gap.abs() < e._recorder.leaf("constant", math.inf), e + p)


def _tensors(recorder: Recorder, kinds: Sequence[Kind]) -> tuple[list[Value], Value]:
    *own, average = (recorder.leaf("tensor", i) for i in range(len(kinds) + 1))
    return own, average


@functools.cache
def _stepping(tape: Tape, can_pause: bool) -> Tape:
    recorder, scalars = Recorder(), sum(op[0] == "scalar" for op in tape.ops)
    old, e = _tensors(recorder, tape.kinds)
    new = recorder.splice(tape, {("tensor", i): value for i, value in enumerate(old)})
    share = recorder.leaf("scalar", scalars)
    if can_pause:
        moves = recorder.leaf("scalar", scalars + 1) > recorder.leaf("constant", 0.0)
        new = [after.where(moves, before) for after, before in zip(new, old, strict=True)]
    return recorder.finish([*new, _towards(e, new[0], share)], (*tape.kinds, Kind.ELEMENT))


def averaging(update: Update, decay: float, *, can_pause: bool = False) -> Update:
    """Return a step that also updates the average.

    A step that is replayed needs `can_pause`, so that `pause` can use its tape.
    """
    scalars = [*update.scalars, 1 - decay, *[1.0] * can_pause]
    return Update(_stepping(update.tape, can_pause), scalars)


def average_only(decay: float) -> Update:
    """Return the step of weights that stand still, and have no slot but their average."""
    return averaging(Update(intern((("tensor", 0),), (0,), (Kind.ELEMENT,), ()), ()), decay)


def without_averaging(update: Update) -> Update:
    """Return one table's `averaging` step at a decay of 1, which leaves the average as it is."""
    return Update(update.tape, [*update.scalars[:-1], 0.0])


class _CatchUp(Recorder):
    """Records a catch-up, with no operation twice.

    While `for_average` is set, `drift` gives the drift's effect on the average, not on the weights.
    """

    for_average = False

    def apply(self, name: str, *operands: Any) -> Value:
        op = (name, *map(self.position, operands))
        value = (
            Value(self, self.ops.index(op)) if op in self.ops else super().apply(name, *operands)
        )
        if name == "drift" and self.for_average:
            return self.leaf("average_span", 3) * value + self.apply("average_drift", *operands)
        return value


@functools.cache
def catching_up(catch_up: Tape | None, kinds: tuple[Kind, ...]) -> Tape:
    """Extend a rule's catch-up to the average. Without one, the weights have stood still.

    The average is a linear function of the same things as the weights are. So the part that comes
    from their momentum is the rule's own formula, at a weight of 0, with the average's factors.
    """
    recorder = _CatchUp()
    old, e = _tensors(recorder, kinds)
    from_p, from_m, kept = (recorder.leaf("average_span", i) for i in range(3))
    lost = recorder.leaf("constant", 1.0) - kept
    new, extra = old, None
    if catch_up is not None:
        leaves: dict[Op, Value] = {("tensor", i): value for i, value in enumerate(old)}
        new = recorder.splice(catch_up, leaves)
        recorder.for_average = True
        leaves |= {("tensor", 0): recorder.leaf("constant", 0.0), ("span", 1): from_m}
        coasted = recorder.splice(catch_up, leaves)[0]
        extra = (from_p - lost) * old[0] + coasted
    return recorder.finish([*new, _towards(e, old[0], lost, extra)], (*kinds, Kind.ELEMENT))


def pause(like: Tape | Update, decay: float) -> Idle | Update:
    """Return a step that moves the average alone, and suits a catch-up or a replayed update."""
    if isinstance(like, Update):
        return Update(like.tape, [*like.scalars[:-2], 1 - decay, 0.0])
    return Idle(drift=Drift(0.0, 1.0, 1.0) if like.uses("drift") else None, decay=decay)
