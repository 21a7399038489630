"""Lookups in a table through our own kernels, with row-sparse gradients."""

import weakref
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from leanstep._backends.base import Bags, Columns, check_memory, working_dtype
from leanstep._rows import Lookup, RowGradient, RowSource, as_sparse
from leanstep._rules import stored
from leanstep._rules.tape import Update
from leanstep._torch import current_backward, quick_apply

if TYPE_CHECKING:
    from leanstep._tables.table import Table

# A lookup's gradient goes to a collector if it has so many elements, and an id for every few rows.
_SMALLEST_COLLECTED, _ROWS_PER_ID = 2**17, 8


class Source(RowSource, Protocol):
    """A `Table`, or what stands in for one."""

    def pool(self, ids: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
        """Return the sum of each bag's current rows, in the working dtype, and each id's bag."""


def needs_grad(param: Tensor) -> bool:
    return param.requires_grad and torch.is_grad_enabled()


def look_up(table: Source, param: Tensor, ids: Tensor, padding: int | None = None) -> Tensor:
    """Return the current rows of `param`, whose weights are the table's."""
    check_memory("the ids", ids)
    if not needs_grad(param):
        return table.read(ids)
    origin, source = _route(table, param, ids)
    return _look_up(origin, ids, source, padding)


def pool(table: Source, param: Tensor, ids: Tensor, bags: Bags, *, mean: bool) -> Tensor:
    """Return the sum or the mean of each bag's rows. The weights must not need a gradient."""
    check_memory("the ids", ids)
    dtype = param.dtype
    if bags.weights is not None:
        bags = Bags(bags.offsets, bags.weights.to(working_dtype(dtype)))
    if needs_grad(param):
        sums = _pool(*_route(table, param, ids), ids, bags)
    else:
        sums = table.pool(ids, bags)[0]
    if mean:
        sizes = bags.offsets.diff(append=bags.offsets.new_full((1,), ids.numel()))
        sums = sums / sizes.clamp_(min=1)[:, None]
    return sums if sums.dtype is dtype else sums.to(dtype)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor, source: Source, ids: Tensor, bags: Bags) -> Tensor:
        sums, ctx.places = source.pool(ids, bags)
        ctx.save_for_backward(ids, bags.weights)
        ctx.set_materialize_grads(False)
        ctx.source, ctx.shape, ctx.dtype = source, param.shape, param.dtype
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        ids, weights = ctx.saved_tensors
        if weights is None:
            values = grad.to(ctx.dtype).contiguous().index_select(0, ctx.places)
        else:
            values = grad.contiguous().index_select(0, ctx.places).mul_(weights[:, None])
        return ctx.source.gradient(ids, values.to(ctx.dtype), ctx.shape), None, None, None


class _Collector:
    """Stands between a table and lookups that together have about as many ids as it has rows.

    Autograd would join their gradients end to end, and copy them all at each addition. They are
    left here instead, and summed into one row for each id when all have come.
    """

    def __init__(self, table: "Table", param: Tensor) -> None:
        self.read, self.pool = table.read, table.pool
        parts: dict[int, list[RowGradient]] = {}  # for each backward pass
        self._parts, self.origin = parts, _collect(param, table, parts)

    def gradient(self, ids: Tensor, values: Tensor, shape: torch.Size) -> None:
        part = RowGradient(ids.reshape(-1), values.reshape(ids.numel(), *shape[1:]))
        self._parts.setdefault(current_backward(), []).append(part)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: Tensor, table: "Table", parts: dict[int, Any]) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.table, ctx.parts, ctx.shape = table, parts, param.shape
        return param.new_empty(()).expand(param.shape)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, None, None]:
        table, parts = ctx.table, ctx.parts.pop(current_backward(), None)
        if parts is None:
            return None, None, None
        if len(parts) == 1 or torch.is_grad_enabled():  # A kernel's sum has no derivative.
            joined = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
            return table.gradient(*joined, ctx.shape), None, None
        listed = torch.zeros(ctx.shape[0], dtype=torch.bool, device=table.device)
        for ids, _values in parts:
            listed[ids] = True
        distinct, numbers = listed.nonzero()[:, 0], listed.cumsum(0) - 1
        sums = listed.new_zeros((len(distinct), *ctx.shape[1:]), dtype=table.dtype)
        columns, backend = Columns(sums), table.by_row
        for ids, values in parts:
            groups = backend.group("backward", [numbers[ids]], [len(sums)])
            backend.step_rows(Update(stored.ADD, ()), [columns], groups, [values], None)
        table.audit.credit(len(distinct))
        return as_sparse(distinct, sums, ctx.shape), None, None


_look_up, _pool, _collect = map(quick_apply, (Lookup, _Pool, _Collect))

#: Each table's latest collector, which lives as long as a graph uses it, and what it was made for.
_collectors: "weakref.WeakKeyDictionary[Table, tuple[Any, Any]]" = weakref.WeakKeyDictionary()


def _route(table: Any, param: Tensor, ids: Tensor) -> tuple[Tensor, Any]:
    """Choose where a lookup's gradient goes: return its input in the graph, and its source."""
    count, columns = ids.numel(), getattr(table, "columns", None)
    if columns is None:
        return param, table
    many = count * columns.width >= _SMALLEST_COLLECTED and count * _ROWS_PER_ID >= columns.rows
    if not many or table.dtype not in (torch.float32, torch.float64):
        return param, table
    version, collector = _collectors.get(table, (None, lambda: None))
    found = collector() if version == (table.count.value, id(param), param.shape) else None
    if found is None:
        found = _Collector(table, param)
        _collectors[table] = (table.count.value, id(param), param.shape), weakref.ref(found)
    return found.origin, found
