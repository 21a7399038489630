"""A matrix that has a column for each id, as the A of a LoRA adapter on an embedding has.

A column isn't one piece of memory, and laying the matrix out anew would mislead torch's fused
optimizers. So its table has a row for each element. The parameter, its state and its gradient keep
their shapes and strides: they are views of that table's flat tensors.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._interrupts import Uninterrupted
from leanstep._registry import BY_COLUMNS
from leanstep._rules.rule import Kind
from leanstep._tables import gradient, weight
from leanstep._tables.encoded import Encoded
from leanstep._tables.lock import LOCK
from leanstep._tables.storage import FIXED, Column
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight
from leanstep._tables.wrapper import Geometry, memory_of


def can_hold(encodings: Iterable[Encoded]) -> bool:
    """Tell whether some state means the same however its parameter is cut into rows."""
    return all(e.slot.kind is Kind.ELEMENT and not e.format.has_scales for e in encodings)


def flatten(tensors: tuple[Tensor, ...], encodings: Iterable[Encoded]) -> list[Column] | None:
    """Give a parameter that is looked up by columns a table of elements, if its state allows.

    `tensors` are the parameter and then its state. Returns the columns of the state.
    """
    param, *state = tensors
    if BY_COLUMNS not in vars(param) or not isinstance(param, Weight):
        return None
    can_move = all(t.is_contiguous() and not weight.why_not_a_weight(t) for t in tensors)
    with Uninterrupted(LOCK):
        if not (can_hold(encodings) and can_move and param._table.storage is FIXED):
            if param.is_flattened():
                _move(param, Table(memory_of(param, "an optimizer with state for each row")))
            return None
        if not param.is_flattened():
            _move(param, Table(memory_of(param, "a new optimizer").view(-1)))
        for tensor in state:
            if not isinstance(tensor, Weight) or tensor._table is not param._table:
                memory = memory_of(tensor, "moving state to another parameter")
                column = Column(memory.data.view(-1), FIXED)
                del memory
                _move(tensor, param._table, column)
        return [tensor._column for tensor in state]  # type: ignore[attr-defined]


def _move(tensor: Any, table: Table, column: Column | None = None) -> None:
    """Make a tensor a view, in the shape that it has, of a column: by default, the weights."""
    geometry = Geometry.of(tensor)
    weight.become(tensor, table, column or table.weights)
    tensor._reshape(geometry, table.device)
    tensor._note_whether_readable()


def as_flat(transposed: Tensor) -> Weight | None:
    """Given the transpose of such a parameter, return the view that is its table, row for row."""
    if not isinstance(transposed, Weight) or not transposed.is_flattened():
        return None
    if transposed.stride() != (1, len(transposed)):
        return None
    return transposed.t().view(-1)  # type: ignore[return-value]


@contextlib.contextmanager
def as_tables(params: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Put a flat view in place of each such parameter, for code that replaces gradients by rows."""
    views: dict[Tensor, Tensor]
    views = {p: p.detach().view(-1) for p in params if isinstance(p, Weight) and p.is_flattened()}
    for param, view in views.items():
        gradient.mark_as_sparsified(view)
        view.grad = None if param.grad is None else param.grad.reshape(-1)
    yield [views.get(param, param) for param in params]
    for param, view in views.items():
        param.grad = None if view.grad is None else view.grad.view(param.shape)


def of_columns(ids: Tensor, columns: int, height: int) -> Tensor:
    """Return the table's rows that hold some columns of the matrix, shaped `(height, len(ids))`."""
    return torch.arange(0, height * columns, columns, device=ids.device)[:, None] + ids
