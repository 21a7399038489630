"""Stand-ins for a group's options, so that a rule is recorded once and not on every step.

Arithmetic on a stand-in gives a formula, which later steps evaluate with their own options.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from leanstep._rules.rule import Hyper

Function: TypeAlias = Callable[[Hyper], list[Any]]


def as_function(formulas: Iterable[Formula | float]) -> Function:
    """Return one function of the options that gives the value of each formula."""
    source = f"lambda h: [{', '.join(map(_expression, formulas))}]"
    return eval(source, {"inf": math.inf, "nan": math.nan})


def _expression(number: Formula | float) -> str:
    return number._expression if isinstance(number, Formula) else f"({float(number)})"


def _operation(symbol: str, *, reflected: bool = False) -> Any:
    def method(self: Formula, other: Any) -> Any:
        if not isinstance(other, Formula | int | float):
            return NotImplemented
        left, right = map(_expression, (other, self) if reflected else (self, other))
        return Formula(self._options, f"({left} {symbol} {right})")

    return method


class Formula:
    """A number that depends on the options, kept as a Python expression in `h`."""

    def __init__(self, options: Options, expression: str) -> None:
        self._options, self._expression = options, expression

    __add__ = __radd__ = _operation("+")
    __mul__ = __rmul__ = _operation("*")
    __sub__, __rsub__ = _operation("-"), _operation("-", reflected=True)
    __pow__, __rpow__ = _operation("**"), _operation("**", reflected=True)
    __truediv__, __rtruediv__ = _operation("/"), _operation("/", reflected=True)
    __lt__, __le__, __gt__, __ge__ = map(_operation, ("<", "<=", ">", ">="))
    __eq__, __ne__ = _operation("=="), _operation("!=")

    def __neg__(self) -> Formula:
        return self * -1

    def __bool__(self) -> bool:
        condition = Formula(self._options, f"bool({self._expression})")
        self._options.conditions.append(condition)
        return as_function([condition])(self._options.values)[0]


class Options:
    """Stands in for `h`.

    Attributes:
        conditions: Those that the rule has tested.
    """

    def __init__(self, values: Hyper) -> None:
        self.values = values
        self.conditions: list[Formula] = []

    def __getattr__(self, name: str) -> Formula:
        getattr(self.values, name)  # An option that the group lacks is an `AttributeError`.
        return Formula(self, f"h.{name}")
