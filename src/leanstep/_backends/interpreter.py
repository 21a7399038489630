"""Plays a tape in torch's own operations, for the portable back end."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from leanstep._backends.base import Backlog, Columns, working_dtype
from leanstep._history import History
from leanstep._history.history import TERMS
from leanstep._rules.rule import Kind
from leanstep._rules.tape import DRIFTS, LEAVES, ON_WORDS, REDUCTIONS, Tape

#: Some rows: distinct int64 ids, or a range.
Index: TypeAlias = Tensor | slice

#: A tensor, some of its rows, and their new contents.
Change: TypeAlias = tuple[Tensor, Index, Tensor | int]


def take(tensor: Tensor, rows: Index) -> Tensor:
    if isinstance(rows, Tensor):
        return tensor.index_select(0, rows)
    return tensor if rows.start is None else tensor[rows]


class Interpreter:
    """Computes a tape's values for some rows of a table. It writes nothing.

    `inputs` are those rows of the gradient, or of each plane of the buffer.
    """

    def __init__(
        self,
        table: Columns,
        rows: Index,
        scalars: Sequence[float] = (),
        inputs: Sequence[Tensor] = (),
        backlog: Backlog | None = None,
    ) -> None:
        self._table, self._rows, self._scalars, self._inputs = table, rows, scalars, inputs
        self._working = working_dtype(table.dtype)
        # Values that are held per row have this dtype and shape.
        self._wide = torch.float32 if table.device.type == "mps" else torch.float64
        self._column = (-1, *[1] * (len(table.shape) - 1))
        if backlog is not None and isinstance(backlog.history, History):
            stamps, self._places = table.stamps[rows].unique(return_inverse=True)
            self._history, self._stamps = backlog.history, stamps.cpu().numpy()
            self._found: dict[bool, Tensor] = {}

    def ids(self) -> Tensor:
        if isinstance(self._rows, Tensor):
            return self._rows
        return torch.arange(*self._rows.indices(self._table.rows), device=self._table.device)

    def changes(self, tape: Tape) -> list[Change]:
        """Return the new contents of each tensor that the tape writes, ready to be stored."""
        values = self._play(tape)
        changes: list[Change] = []
        for i, at in tape.writes.items():
            target, value = self._table.tensors[i], values[at]
            if not isinstance(value, Tensor):
                value = torch.tensor(value, dtype=self._wide, device=target.device)
            elif tape.ops[at][0] in ("tensor", "ftz"):  # It may be a view of what is overwritten.
                value = value.clone()
            if tape.kinds[i] is not Kind.ELEMENT:
                value = value.reshape(-1)
            elif target.dtype is torch.uint8:
                value = value.view(torch.int32)
            changes.append((target, self._rows, value.to(target.dtype)))
        return changes

    def exports(self, tape: Tape) -> list[Tensor]:
        values = self._play(tape)
        return [values[at] for at in tape.exports]

    def _play(self, tape: Tape) -> dict[int, Any]:
        values: dict[int, Any] = {}
        for at, finished in _schedule(tape):
            name, *operands = tape.ops[at]
            if name in LEAVES:
                values[at] = self._leaf(tape, name, *operands)
            else:
                dtype = self._wide if tape.per_row[at] and name not in REDUCTIONS else self._working
                values[at] = self._apply(name, [_cast(values[i], dtype) for i in operands])
            for i in finished:
                del values[i]
        return values

    def _shape(self) -> tuple[int, ...]:
        rows, table = self._rows, self._table
        count = len(rows) if isinstance(rows, Tensor) else len(range(*rows.indices(table.rows)))
        return count, *table.shape[1:]

    def _leaf(self, tape: Tape, name: str, number: Any) -> Any:
        table = self._table
        match name:
            case "scalar":
                return self._scalars[number]
            case "constant":
                return torch.full((), number, dtype=self._wide, device=table.device)
            case "span" | "average_span":
                return self._coefficient(name, number)
            case "grad" | "buffer":
                return self._inputs[number].to(self._working)
            case "zero":
                return torch.zeros(self._shape(), dtype=self._working, device=table.device)
            case "word" | "key":
                word = number if name == "word" else table.noise
                return _as_words(torch.full((), word, device=table.device))
            case "index":
                columns = torch.arange(table.width, device=table.device)
                rows = self.ids() if table.numbers is None else table.numbers[self.ids()]
                return _as_words(rows[:, None] * table.width + columns).view(self._shape())
        value = take(table.tensors[number], self._rows)
        if tape.kinds[number] is not Kind.ELEMENT:
            return value.to(self._wide).reshape(self._column)
        return _as_words(value) if value.dtype is torch.uint8 else value.to(self._working)

    def _coefficients(self, operation: str) -> Tensor:
        """Return the weights' coefficients for each stamp, or the average's."""
        if (of_average := operation.startswith("average")) not in self._found:
            found = self._history.coefficients(self._stamps, of_average=of_average)
            self._found[of_average] = torch.from_numpy(found).to(self._table.device, self._wide)
        return self._found[of_average]

    def _coefficient(self, operation: str, number: int) -> Tensor:
        return self._coefficients(operation)[self._places, number].view(self._column)

    def _apply(self, name: str, operands: list[Any]) -> Tensor:
        if name in ON_WORDS:
            words = (_cast(x, torch.float32, truths=True).view(torch.int32) for x in operands)
            return _OPERATIONS[name](*words).view(torch.float32)
        if name in REDUCTIONS:
            shape = self._shape()
            rows = operands[0].expand(shape).reshape(shape[0], self._table.width)
            reduced = rows.mean(1) if name == "row_mean" else rows.amax(1)
            return reduced.to(self._wide).view(self._column)
        if name in DRIFTS:
            root, total = operands[0], torch.zeros_like(operands[0])
            for k in range(TERMS, self._coefficients(name).shape[1], 2):
                a, b = (self._coefficient(name, k + i).to(self._working) for i in (0, 1))
                total += a / (1 + b * root)
            return total
        return _OPERATIONS[name](*operands)


@functools.cache
def _schedule(tape: Tape) -> list[tuple[int, list[int]]]:
    """List the operations to run, each with the values that can be freed after it."""
    order, results = tape.needed, {*tape.writes.values(), *tape.exports}
    last_use = {i: at for at in order if tape.ops[at][0] not in LEAVES for i in tape.ops[at][1:]}
    return [(at, [i for i in last_use if last_use[i] == at and i not in results]) for at in order]


def _as_words(integers: Tensor) -> Tensor:
    return integers.int().view(torch.float32)


def _cast(x: Any, dtype: torch.dtype, *, truths: bool = False) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) and (truths or x.dtype is not torch.bool) else x


def _where(condition: Tensor, yes: Tensor | float, no: Tensor | float) -> Tensor:
    if not isinstance(yes, Tensor) and not isinstance(no, Tensor):  # Else it would be float32.
        wide = torch.float32 if condition.is_mps else torch.float64
        yes = condition.new_full((), yes, dtype=wide)
    return torch.where(condition.bool(), yes, no)


def _extreme(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Any, Any], Tensor]:
    def apply(a: Any, b: Any) -> Tensor:
        a, b = (a, b) if isinstance(a, Tensor) else (b, a)
        return function(a, b if isinstance(b, Tensor) else a.new_full((), b))

    return apply


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "xor")},
    **{name: getattr(torch, name) for name in ("sqrt", "sign", "exp", "log")},
    "div": operator.truediv,
    "maximum": _extreme(torch.maximum),
    "minimum": _extreme(torch.minimum),
    "where": _where,
    "ftz": lambda x: x,
    "iadd": operator.add,
    "imul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": lambda x, bits: x >> bits & ~(-1 << 32 - bits),  # Torch's own shift keeps the sign.
}
