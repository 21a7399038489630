"""One call of an operator: checks its parameter and gradient, then plays a rule on them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import HALF, Columns, as_real, refuse_capture, working_dtype
from leanstep._interrupts import Uninterrupted
from leanstep._rows import ID_DTYPES, sum_of_squares
from leanstep._rules.encoding import noise_key
from leanstep._rules.recorder import record_update
from leanstep._rules.rule import Hyper, Rule
from leanstep.ops._operands import Array, Operands

FLOATS = (torch.float32, torch.float64, *HALF)

#: In place of indices: the operator is a dense one.
DENSE: Any = object()


class Call(Operands):
    """Take the state with `state` or `take`, then `prepare`, then `apply`."""

    def __init__(self, caller: str, param: Array, grad: Array, indices: Array) -> None:
        super().__init__(caller)
        refuse_capture(caller)
        self.param = self.take("param", param, FLOATS, written=True)
        self.ids: Tensor | None = None
        shape = self.param.shape
        if indices is not DENSE:
            if not shape:
                raise self.error("param is 0-d, so it has no rows. Give it the shape (1,)")
            self.ids = self.take("indices", indices, ID_DTYPES)
            shape = torch.Size([*self.ids.shape, *shape[1:]])
        self.grad = self.take("grad", grad, [self.param.dtype], [shape])

    def state(self, name: str, array: Array, *shapes: Sequence[int]) -> Tensor:
        """Take a moment. Unless `shapes` says otherwise, it has the parameter's shape."""
        dtype = working_dtype(self.param.dtype)
        return self.take(name, array, [dtype], shapes or [self.param.shape], written=True)

    def prepare(self, *state: Tensor) -> None:
        """Make the last checks: of aliasing, and of the indices' range."""
        self.check_aliasing()
        self._table = table = Columns(self.param, state)
        self._backend = _backends.select(table, by_row=self.ids is not None)
        self._values = as_real(self.grad)
        if self.ids is not None:
            self._groups = self._backend.group(self.caller, [self.ids.reshape(-1)], [table.rows])
            self._values = self.grad.reshape(self.ids.numel(), *table.shape[1:])

    def sum_of_squares(self) -> float:
        """Return the gradient's, once its duplicates have been summed."""
        if self.ids is None:
            return sum_of_squares(self._values)
        return sum_of_squares(self._backend.sum_duplicates(self._groups, [self._values])[0])

    def apply(self, rule: Rule, h: Hyper, *extras: tuple[Tensor, Any, float]) -> None:
        """Play the rule, and for each of the `extras` do `target[index] = value`."""
        update, table = record_update(rule, rule.slots, h), self._table
        table.noise = noise_key(torch.initial_seed(), h.step)
        with Uninterrupted():
            if self.ids is None:
                self._backend.step_dense(update, [table], [self._values])
            else:
                self._backend.step_rows(update, [table], self._groups, [self._values], None)
            for target, index, value in extras:
                target[index] = value
            self.finish()
