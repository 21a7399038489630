"""Records a rule as a list of operations, which any back end can play.

A rule is run again on every step, with stand-ins for its tensors and real numbers for its
options. So scalar arithmetic happens in Python, in float64, and an `if` on an option is an
ordinary `if`. A number that meets a stand-in becomes an argument of the tape, not part of it:
a new learning rate gives the same tape, and needs no new kernel.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from leanstep._rules.rule import Hyper, Kind, Rule, Slot, Span

#: A name and its operands. A leaf's one operand says which tensor (the parameter, then the
#: state), scalar or field of a `Span` it is. Other operands are positions of earlier operations.
Op: TypeAlias = tuple[Any, ...]

LEAVES = frozenset({"tensor", "grad", "scalar", "span"})
UNARY = frozenset({"neg", "abs", "sqrt", "sign", "exp", "log"})
BINARY = frozenset(
    {"add", "sub", "mul", "div", "pow", "maximum", "minimum", "lt", "le", "gt", "ge"}
)


@dataclass(frozen=True, eq=False)
class Tape:
    """A straight-line program. Equal tapes are one object, so they hash by identity.

    Attributes:
        ops: The operations, each after its operands.
        outputs: For each tensor, the position of its new value.
        kinds: For each tensor, its kind.
    """

    ops: tuple[Op, ...]
    outputs: tuple[int, ...]
    kinds: tuple[Kind, ...]

    @functools.cached_property
    def per_row(self) -> tuple[bool, ...]:
        """For each operation, whether its value is the same for all of a row's elements."""
        flags: list[bool] = []
        for name, *operands in self.ops:
            if name == "tensor":
                flags.append(self.kinds[operands[0]] is not Kind.ELEMENT)
            elif name in ("scalar", "span", "row_mean"):
                flags.append(True)
            else:
                flags.append(name not in ("grad", "drift") and all(flags[i] for i in operands))
        return tuple(flags)

    @functools.cached_property
    def writes(self) -> dict[int, int]:
        """The tensors that change, each with the position of its new value."""
        return {i: at for i, at in enumerate(self.outputs) if self.ops[at] != ("tensor", i)}

    @functools.cached_property
    def touches(self) -> list[int]:
        """The tensors that change, and those on which the changes depend."""
        ops = (self.ops[at] for at in self.needed_for(self.writes.values()))
        return sorted({*self.writes, *(op[1] for op in ops if op[0] == "tensor")})

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether the tape may be played over flat memory, with no notion of rows."""
        return all(kind is Kind.ELEMENT for kind in self.kinds) and not any(
            op[0] == "row_mean" for op in self.ops
        )

    def needed_for(self, positions: Iterable[int]) -> list[int]:
        """List, in order, the operations that the given ones depend on, themselves included."""
        needed = set(positions)
        for at in reversed(range(len(self.ops))):
            if at in needed and self.ops[at][0] not in LEAVES:
                needed.update(self.ops[at][1:])
        return sorted(needed)


_intern = functools.cache(Tape)


class Update(NamedTuple):
    """One step of a rule, ready to play."""

    tape: Tape
    scalars: list[float]


def _operation(name: str, *, reflected: bool = False) -> Callable[..., Value]:
    def unary(self: Value) -> Value:
        return self._recorder.apply(name, (self,))

    def binary(self: Value, other: Value | float) -> Value:
        # This is `apply`, unrolled for the common operands: rules are recorded on every step.
        recorder = self._recorder
        ops, kind = recorder.ops, type(other)
        if kind is Value:
            at = other._at  # type: ignore[union-attr]
        elif kind is float:
            at = len(ops)
            ops.append(("scalar", len(recorder.scalars)))
            recorder.scalars.append(other)  # type: ignore[arg-type]
        else:
            at = recorder.position(other)
        ops.append((name, at, self._at) if reflected else (name, self._at, at))
        return Value(recorder, len(ops) - 1)

    return binary if name in BINARY else unary


class Value:
    """Stands in for a tensor, with those of its methods that every back end can play."""

    __slots__ = ("_at", "_recorder")
    __array_ufunc__ = None  # So that NumPy's scalars defer to the reflected operators.

    def __init__(self, recorder: _Recorder, at: int) -> None:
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
    _row_mean, _drift = map(_operation, ("row_mean", "drift"))

    def __pow__(self, exponent: Value | float) -> Value:
        if not isinstance(exponent, Value) and exponent in (2, 0.5):
            return self * self if exponent == 2 else self.sqrt()
        return self._recorder.apply("pow", (self, exponent))

    pow = __pow__

    def square(self) -> Value:
        return self * self

    def rsqrt(self) -> Value:
        return 1 / self.sqrt()

    def clamp(self, min: Value | float | None = None, max: Value | float | None = None) -> Value:
        value = self if min is None else self.maximum(min)
        return value if max is None else value.minimum(max)

    def where(self, condition: Value, other: Value | float) -> Value:
        return self._recorder.apply("where", (condition, self, other))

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
            return recorder.apply("where", args)
        first = Value(recorder, recorder.position(args[0]))
        return getattr(first, func.__name__)(*args[1:], **(kwargs or {}))


def row_mean(value: Value) -> Value:
    """The mean over each row."""
    return value._row_mean()


def drift(root: Value) -> Value:
    """In a catch-up, how far the missed steps' `Drift` moves a weight, per unit of `m`."""
    return root._drift()


class _Recorder:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.scalars: list[float] = []

    def leaf(self, name: str, number: int = 0) -> Value:
        self.ops.append((name, number))
        return Value(self, len(self.ops) - 1)

    def position(self, operand: Any) -> int:
        if type(operand) is Value:
            return operand._at
        if getattr(operand, "ndim", 0):
            raise TypeError("A rule can use its arguments and numbers, but no other tensor.")
        self.ops.append(("scalar", len(self.scalars)))
        self.scalars.append(float(operand))
        return len(self.ops) - 1

    def apply(self, name: str, operands: Iterable[Any]) -> Value:
        self.ops.append((name, *map(self.position, operands)))
        return Value(self, len(self.ops) - 1)

    def state(self, rule: Rule, slots: Sequence[Slot]) -> list[Value | None]:
        numbers = itertools.count(1)
        return [self.leaf("tensor", next(numbers)) if s in slots else None for s in rule.slots]

    def finish(self, rule: Rule, slots: Sequence[Slot], results: Any) -> Update:
        results = results if isinstance(results, tuple | list) else (results,)
        kept = [result for result in results if result is not None]
        if len(results) != 1 + len(rule.slots) or len(kept) != 1 + len(slots):
            names = ", ".join(["the weight", *(slot.name for slot in rule.slots)])
            raise TypeError(f"A rule must return the new values of {names}, in that order.")
        outputs = tuple(map(self.position, kept))
        kinds = (Kind.ELEMENT, *[slot.kind for slot in slots])
        return Update(_intern(tuple(self.ops), outputs, kinds), self.scalars)


def record_update(rule: Rule, slots: Sequence[Slot], h: Hyper) -> Update:
    """Record one step of `rule`, for a parameter that has the given slots."""
    recorder = _Recorder()
    p, g = recorder.leaf("tensor"), recorder.leaf("grad")
    if getattr(h, "maximize", False):
        g = -g
    return recorder.finish(rule, slots, rule.update(p, g, *recorder.state(rule, slots), h))


def record_catch_up(rule: Rule, slots: Sequence[Slot]) -> Update:
    """Record how `rule` makes up for missed steps."""
    if rule.catch_up is None:
        raise TypeError("A rule whose idle steps change anything needs a catch_up.")
    recorder = _Recorder()
    p = recorder.leaf("tensor")
    span = Span(*(recorder.leaf("span", i) for i in range(len(Span._fields))))
    return recorder.finish(rule, slots, rule.catch_up(p, *recorder.state(rule, slots), span))


def chain(first: Update, second: Update) -> Update:
    """Join two updates. The scalars of `second` come first, so it can be played alone on them."""
    tape = _chain(first.tape, second.tape, len(second.scalars))
    return Update(tape, second.scalars + first.scalars)


@functools.cache
def _chain(first: Tape, second: Tape, shift: int) -> Tape:
    ops = [("scalar", op[1] + shift) if op[0] == "scalar" else op for op in first.ops]
    moved: list[int] = []
    for name, *operands in second.ops:
        if name == "tensor":
            moved.append(first.outputs[operands[0]])
        else:
            moved.append(len(ops))
            ops.append((name, *(operands if name in LEAVES else (moved[i] for i in operands))))
    return _intern(tuple(ops), tuple(moved[at] for at in second.outputs), second.kinds)
