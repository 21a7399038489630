"""Stand-ins for a group's options, so that a rule is recorded once and not on every step.

Arithmetic on a stand-in gives a formula, which later steps evaluate with their own options.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from leanstep._rules.rule import Hyper

Function: TypeAlias = Callable[[Hyper], Any]


def _operation(apply: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def method(self: Formula, other: Any) -> Any:
        if not isinstance(other, Formula | int | float):
            return NotImplemented
        a, b = map(Formula.function_of, (other, self) if reflected else (self, other))
        return Formula(self._options, lambda h: apply(a(h), b(h)))

    return method


class Formula:
    """A number that depends on the options."""

    def __init__(self, options: Options, function: Function) -> None:
        self._options, self._function = options, function

    @staticmethod
    def function_of(number: Formula | float) -> Function:
        return number._function if isinstance(number, Formula) else lambda h: number

    __add__ = __radd__ = _operation(operator.add)
    __mul__ = __rmul__ = _operation(operator.mul)
    __sub__, __rsub__ = _operation(operator.sub), _operation(operator.sub, reflected=True)
    __pow__, __rpow__ = _operation(operator.pow), _operation(operator.pow, reflected=True)
    __truediv__ = _operation(operator.truediv)
    __rtruediv__ = _operation(operator.truediv, reflected=True)
    __lt__, __le__ = _operation(operator.lt), _operation(operator.le)
    __gt__, __ge__ = _operation(operator.gt), _operation(operator.ge)
    __eq__, __ne__ = _operation(operator.eq), _operation(operator.ne)

    def __neg__(self) -> Formula:
        return self * -1

    def __bool__(self) -> bool:
        outcome = bool(self._function(self._options.values))
        self._options.branches.append((self._function, outcome))
        return outcome


class Options:
    """Stands in for `h`.

    Attributes:
        branches: Each condition that the rule has tested, with its outcome for `values`.
    """

    def __init__(self, values: Hyper) -> None:
        self.values = values
        self.branches: list[tuple[Function, bool]] = []

    def __getattr__(self, name: str) -> Formula:
        getattr(self.values, name)  # An option that the group lacks is an `AttributeError`.
        return Formula(self, operator.attrgetter(name))
