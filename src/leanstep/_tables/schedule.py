"""The steps between two saves, as the rows that they didn't list need them.

A schedule is a list of formulas and a float64 matrix with a line for each step: the number of its
formula, the step count before it, and its arguments. A formula is a tape, which is arithmetic on a
row. One from a file is checked here, operation by operation, before anything is compiled from it.
"""

import json
import zlib
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._history.layout import FACTORS
from leanstep._rules.rule import Drift, Idle, Kind, Span
from leanstep._rules.tape import BINARY, DRIFTS, UNARY, Tape, Update, intern
from leanstep._tables.changes import Skipped

_SPAN, _DRIFT = len(Span._fields), len(Drift._fields)
_ARITY = dict.fromkeys(UNARY, 1) | dict.fromkeys(BINARY, 2) | {"ftz": 1, "where": 3}


class Schedule(NamedTuple):
    formulas: list[dict[str, Any]]
    steps: Tensor

    def checksum(self) -> int:
        return zlib.crc32(self.steps.numpy().tobytes(), zlib.crc32(self.describe()))

    def describe(self) -> bytes:
        return json.dumps(self.formulas).encode()


class Steps:
    """Collects steps as the lines of a schedule, which take far less memory."""

    def __init__(self, steps: Iterable[Skipped] = ()) -> None:
        self._numbers: dict[tuple[Tape | None, bool], int] = {}
        self._values, self._widths = array("d"), array("q")
        for skipped in steps:
            self.append(skipped)

    def append(self, skipped: Skipped) -> None:
        effect, catch_up, count = skipped
        if isinstance(effect, Idle):
            formula, arguments = (catch_up, True), [*effect.span, *(effect.drift or [0] * _DRIFT)]
            arguments += [] if effect.decay is None else [effect.decay]
        else:
            formula, arguments = (effect.tape, False), [*effect.scalars]
        self._values.extend([self._numbers.setdefault(formula, len(self._numbers)), count])
        self._values.extend(arguments)
        self._widths.append(2 + len(arguments))

    def schedule(self) -> Schedule:
        widths = np.array(self._widths)
        lines = np.zeros((len(widths), widths.max(initial=0)))
        lines[np.arange(lines.shape[1]) < widths[:, None]] = self._values
        formulas = [
            {"closed": closed, "operations": tape.ops, "outputs": tape.outputs}
            for tape, closed in self._numbers
            if tape is not None
        ]
        return Schedule(formulas, torch.from_numpy(lines))


def encode(steps: Iterable[Skipped]) -> Schedule:
    return Steps(steps).schedule()


def decode(schedule: Schedule, kinds: tuple[Kind, ...]) -> list[Skipped]:
    """Return the steps of a table whose weights and slots are of the given kinds."""
    formulas = dict(enumerate(_check(kinds, **formula) for formula in schedule.formulas))
    averaged = {number: tape.uses("average_span") for number, (tape, _) in formulas.items()}
    steps = []
    for number, count, *arguments in schedule.steps.tolist():
        tape, scalars = formulas[number]
        if not (0 <= count < 2**53 and len(arguments) >= (scalars or 0)):
            raise ValueError(f"the step after {count} is incomplete")
        if scalars is None:
            drift = Drift(*arguments[_SPAN : _SPAN + _DRIFT])
            decay = arguments[_SPAN + _DRIFT] if averaged[number] else None
            idle = Idle(Span(*arguments[:_SPAN]), drift if drift.eps else None, decay)
            steps.append(Skipped(idle, tape, int(count)))
        else:
            steps.append(Skipped(Update(tape, arguments[:scalars]), None, int(count)))
    return steps


def _check(
    kinds: tuple[Kind, ...], closed: bool, operations: list[list[Any]], outputs: list[int]
) -> tuple[Tape, int | None]:
    """Return a formula's tape, and its number of scalars unless it is a closed form."""
    scalars = sum(name == "scalar" for name, *_ in operations)
    leaves = (
        {"span": _SPAN, "average_span": FACTORS + 1} if closed else {"scalar": scalars, "grad": 1}
    )
    leaves["tensor"] = len(kinds)
    arity = _ARITY | dict.fromkeys(DRIFTS if closed else ["row_mean"], 1)
    for at, (name, *operands) in enumerate(operations):
        if name == "constant":
            sound = len(operands) == 1 and type(operands[0]) is float
        else:
            count, limit = (1, leaves[name]) if name in leaves else (arity[name], at)
            sound = len(operands) == count and _all_below(operands, limit)
        if not sound:
            raise ValueError(f"{name!r} can't take {operands}")
    if len(outputs) != len(kinds) or not _all_below(outputs, len(operations)):
        raise ValueError(f"a formula can't have the outputs {outputs}")
    tape = intern(tuple(map(tuple, operations)), tuple(outputs), kinds, ())
    return tape, None if closed else scalars


def _all_below(numbers: list[Any], limit: int) -> bool:
    return all(type(number) is int and 0 <= number < limit for number in numbers)
