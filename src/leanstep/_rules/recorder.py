"""Records a rule as a tape, by running it on stand-ins for its tensors.

Scalar arithmetic happens in Python, in float64, and an `if` on an option is an ordinary `if`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from leanstep._rules.formulas import Formula, Function, Options, as_function
from leanstep._rules.rule import Hyper, Kind, Rule, Slot, Span
from leanstep._rules.tape import BINARY, LEAVES, Op, Tape, Update, intern


def _operation(name: str, *, reflected: bool = False) -> Callable[..., Value]:
    def unary(self: Value) -> Value:
        return self._recorder.apply(name, self)

    def binary(self: Value, other: Value | float) -> Value:
        return self._recorder.apply(name, *((other, self) if reflected else (self, other)))

    return binary if name in BINARY else unary


class Value:
    """Stands in for a tensor, with those of its methods that every back end can play."""

    __slots__ = ("_at", "_recorder")
    __array_ufunc__ = None  # So that NumPy's scalars defer to the reflected operators.

    def __init__(self, recorder: Recorder, at: int) -> None:
        self._recorder = recorder
        self._at = at

    __add__ = __radd__ = _operation("add")
    __mul__ = __rmul__ = _operation("mul")
    __sub__, __rsub__ = _operation("sub"), _operation("sub", reflected=True)
    __truediv__, __rtruediv__ = _operation("div"), _operation("div", reflected=True)
    __rpow__ = _operation("pow", reflected=True)
    __neg__ = neg = _operation("neg")
    __abs__ = abs = _operation("abs")
    __lt__, __le__, __gt__, __ge__ = map(_operation, ("lt", "le", "gt", "ge"))
    sqrt, sign, exp, log = map(_operation, ("sqrt", "sign", "exp", "log"))
    maximum, minimum = map(_operation, ("maximum", "minimum"))

    def __pow__(self, exponent: Value | float) -> Value:
        if not isinstance(exponent, Value) and exponent in (2, 0.5):
            return self * self if exponent == 2 else self.sqrt()
        return self._recorder.apply("pow", self, exponent)

    pow = __pow__

    def square(self) -> Value:
        return self * self

    def rsqrt(self) -> Value:
        return 1 / self.sqrt()

    def clamp(self, min: Value | float | None = None, max: Value | float | None = None) -> Value:
        value = self if min is None else self.maximum(min)
        return value if max is None else value.minimum(max)

    def where(self, condition: Value, other: Value | float) -> Value:
        return self._recorder.apply("where", condition, self, other)

    def __bool__(self) -> bool:
        raise TypeError(
            "A rule can't branch on a weight, a gradient or state: it is recorded once for all "
            "elements. Use torch.where. Branching on an option in `h` is fine."
        )

    def __eq__(self, other: object) -> bool:
        raise TypeError("A rule can compare tensors with <, <=, > and >= only.")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"A rule can't use `{name}`. It has arithmetic, <, <=, >, >=, and abs, clamp, exp, "
            "log, maximum, minimum, neg, pow, rsqrt, sign, sqrt, square and where, none in place."
        )

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Value:
        recorder = next((arg._recorder for arg in args if isinstance(arg, Value)), None)
        if recorder is None:
            raise TypeError(f"A rule must pass tensors to torch.{func.__name__} by position.")
        if func.__name__ == "where":
            return recorder.apply("where", *args)
        first = Value(recorder, recorder.position(args[0]))
        return getattr(first, func.__name__)(*args[1:], **(kwargs or {}))


def apply(name: str, value: Value, *others: Any) -> Value:
    """Record one of the operations that users' rules don't have."""
    return value._recorder.apply(name, value, *others)


def row_mean(value: Value) -> Value:
    """The mean over each row."""
    return apply("row_mean", value)


def drift(root: Value) -> Value:
    """In a catch-up, how far the missed steps' `Drift` moves a weight, per unit of `m`."""
    return apply("drift", root)


def with_l2(g: Value, p: Value, h: Hyper) -> Value:
    """Add an L2 penalty's gradient.

    An adaptive rule drives unused weights down to denormal numbers with it, and some processors
    take a hundred times as long over those. So they may count as zero.
    """
    return apply("ftz", g + h.weight_decay * p) if h.weight_decay else g


class Recorder:
    """Collects operations. A number among their operands becomes one of the tape's scalars."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.scalars: list[Any] = []

    def leaf(self, name: str, number: float = 0) -> Value:
        self.ops.append((name, number))
        return Value(self, len(self.ops) - 1)

    def position(self, operand: Any) -> int:
        if type(operand) is Value:
            return operand._at
        if getattr(operand, "ndim", 0):
            raise TypeError("A rule can use its arguments and numbers, but no other tensor.")
        self.scalars.append(operand if type(operand) is Formula else float(operand))
        return self.leaf("scalar", len(self.scalars) - 1)._at

    def apply(self, name: str, *operands: Any) -> Value:
        self.ops.append((name, *map(self.position, operands)))
        return Value(self, len(self.ops) - 1)

    def splice(self, tape: Tape, leaves: Mapping[Op, Value]) -> list[Value]:
        """Record another tape, with some of its leaves replaced. Return its outputs."""
        values: list[Value] = []
        for op in tape.ops:
            if op[0] in LEAVES:
                values.append(leaves[op] if op in leaves else self.leaf(*op))
            else:
                values.append(self.apply(op[0], *(values[i] for i in op[1:])))
        return [values[at] for at in tape.outputs]

    def finish(
        self, outputs: Iterable[Any], kinds: Iterable[Kind], exports: Iterable[Value] = ()
    ) -> Tape:
        written, exported = (tuple(map(self.position, values)) for values in (outputs, exports))
        return intern(tuple(self.ops), written, tuple(kinds), exported)


def _record(
    rule: Rule, slots: Sequence[Slot], run: Callable[[Recorder, Value, list[Any]], Any]
) -> Update:
    """Record `run(recorder, p, state)`, in which a slot that isn't in use is None."""
    recorder, numbers = Recorder(), itertools.count(1)
    p = recorder.leaf("tensor")
    state = [recorder.leaf("tensor", next(numbers)) if s in slots else None for s in rule.slots]
    results = run(recorder, p, state)
    results = results if isinstance(results, tuple | list) else (results,)
    kept = [result for result in results if result is not None]
    if len(results) != 1 + len(rule.slots) or len(kept) != 1 + len(slots):
        names = ", ".join(["the weight", *(slot.name for slot in rule.slots)])
        raise TypeError(f"A rule must return the new values of {names}, in that order.")
    tape = recorder.finish(kept, (Kind.ELEMENT, *[slot.kind for slot in slots]))
    return Update(tape, recorder.scalars)


def _record_update(rule: Rule, slots: Sequence[Slot], h: Hyper) -> Update:
    def run(recorder: Recorder, p: Value, state: list[Any]) -> Any:
        g = recorder.leaf("grad")
        return rule.update(p, -g if getattr(h, "maximize", False) else g, *state, h)

    return _record(rule, slots, run)


class _Recording(NamedTuple):
    """A rule's tape and scalars, for any options under which it takes the same branches."""

    conditions: Function
    outcomes: list[bool]
    tape: Tape
    scalars: Function


_recordings: dict[tuple[Rule, tuple[Slot, ...], bool], list[_Recording]] = {}


def record_update(rule: Rule, slots: tuple[Slot, ...], h: Hyper) -> Update:
    """Return one step of `rule`, for a parameter that has the given slots."""
    if not rule.pure:
        return _record_update(rule, slots, h)
    known = _recordings.setdefault((rule, slots, hasattr(h, "maximize")), [])
    for conditions, outcomes, tape, scalars in known:
        if conditions(h) == outcomes:
            return Update(tape, scalars(h))
    options = Options(h)
    tape, formulas, _ = _record_update(rule, slots, options)
    conditions = as_function(options.conditions)
    known.append(_Recording(conditions, conditions(h), tape, as_function(formulas)))
    return record_update(rule, slots, h)


@functools.cache
def record_catch_up(rule: Rule, slots: tuple[Slot, ...]) -> Tape:
    """Record how `rule` makes up for missed steps. The tape has no scalars."""
    if (catch_up := rule.catch_up) is None:
        raise TypeError("A rule whose idle steps change anything needs a catch_up.")

    def run(recorder: Recorder, p: Value, state: list[Any]) -> Any:
        span = Span(*(recorder.leaf("span", i) for i in range(len(Span._fields))))
        return catch_up(p, *state, span)

    tape, scalars, _ = _record(rule, slots, run)
    ops = (("constant", scalars[op[1]]) if op[0] == "scalar" else op for op in tape.ops)
    return intern(tuple(ops), tape.outputs, tape.kinds, ())
