"""The back end for any device and any layout, in plain torch operations."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import rounding
from leanstep._backends.base import HALF, Backlog, DenseStep, Groups, Table, working_dtype
from leanstep._history.history import TERMS
from leanstep._rows import check_ids
from leanstep._rules.rule import Kind
from leanstep._rules.tape import LEAVES, Tape, Update, chain

Rows = Tensor | slice


def group(caller: str, ids: Tensor, rows: int) -> Groups:
    check_ids(caller, ids, rows)
    distinct, numbers = ids.long().unique(return_inverse=True)
    return Groups(distinct, len(distinct), numbers)


def sum_duplicates(groups: Groups, values: Tensor) -> Tensor:
    values = values.to(working_dtype(values.dtype))
    sums = values.new_zeros((groups.distinct, *values.shape[1:]))
    # Each of these is the deterministic one on its kind of device.
    if values.is_cpu:
        return sums.index_add_(0, groups.plan, values)
    return sums.index_put_((groups.plan,), values, accumulate=True)


def step_dense(update: Update, work: Sequence[tuple[Table, Tensor]]) -> None:
    for table, grad in work:
        for rows in _chunks(table, range(table.rows)):
            _commit(_changes(update, table, rows, _take(grad, rows), None), rows)


def prepare_dense(tables: Sequence[Table]) -> DenseStep:
    return lambda update, grads: step_dense(update, list(zip(tables, grads, strict=True)))


def step_rows(
    update: Update, table: Table, groups: Groups, values: Tensor, backlog: Backlog | None
) -> None:
    grad = sum_duplicates(groups, values)
    if backlog is None:
        _commit(_changes(update, table, groups.ids, grad, None), groups.ids)
        return
    changes = _changes(chain(backlog.catch_up, update), table, groups.ids, grad, backlog)
    _commit([*changes, (backlog.stamps, backlog.history.following)], groups.ids)


def read_rows(table: Table, backlog: Backlog, ids: Tensor, out: Tensor) -> None:
    check_ids("lookup", ids, table.rows)
    ids = ids.long()
    (current,) = _play(backlog.catch_up, table, ids, None, backlog, [0])
    out.copy_(current)


def settle_rows(table: Table, backlog: Backlog, rows: Groups | range, min_age: int = 1) -> None:
    history, stamps = backlog.history, backlog.stamps
    for part in [rows.ids] if isinstance(rows, Groups) else _chunks(table, rows):
        ids = _numbers(table, part)
        ids = ids[(history.now - stamps[part]) % history.size >= min_age]
        if len(ids):
            changes = _changes(backlog.catch_up, table, ids, None, backlog)
            _commit([*changes, (stamps, history.now)], ids)


def _chunks(table: Table, rows: range) -> Iterator[slice]:
    """Cut a range of rows into pieces whose temporaries are small."""
    if not table.ordinary:  # Slicing a DTensor, say, would move data.
        yield slice(None)
        return
    step = max(1, (2**17 if table.weights.is_cpu else 2**23) // max(1, table.width))
    for start in range(rows.start, rows.stop, step):
        yield slice(start, min(start + step, rows.stop))


def _take(tensor: Tensor, rows: Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return tensor.index_select(0, rows)
    return tensor if rows.start is None else tensor[rows]


def _numbers(table: Table, rows: Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    return torch.arange(*rows.indices(table.rows), device=table.weights.device)


def _changes(
    update: Update, table: Table, rows: Rows, grad: Tensor | None, backlog: Backlog | None
) -> list[tuple[Tensor, Tensor]]:
    """Pair each tensor that the update changes with the new contents of its rows."""
    written = list(update.tape.writes)
    results = _play(update, table, rows, grad, backlog, written)
    return [(table.tensors[i], result) for i, result in zip(written, results, strict=True)]


def _commit(changes: Sequence[tuple[Tensor, Tensor | int]], rows: Rows) -> None:
    """Write all the changes. Writing twice is harmless, so an interrupted commit starts over."""

    def write() -> None:
        for target, value in changes:
            if isinstance(rows, Tensor) or not isinstance(value, Tensor):
                target[rows] = value
            else:
                _take(target, rows).copy_(value)

    try:
        write()
    except BaseException:
        write()
        raise


def _play(
    update: Update,
    table: Table,
    rows: Rows,
    grad: Tensor | None,
    backlog: Backlog | None,
    wanted: Sequence[int],
) -> list[Tensor]:
    """Compute the new values of the `wanted` tensors at some rows, each ready to be stored."""
    tape, device, dtype = update.tape, table.weights.device, working_dtype(table.dtype)
    wide = torch.float32 if device.type == "mps" else torch.float64  # for values held per row
    column = (-1, *[1] * (len(table.shape) - 1))
    if backlog is not None:
        stamps, places = backlog.stamps[rows].unique(return_inverse=True)
        found = backlog.history.coefficients(stamps.cpu().numpy())
        coefficients = torch.from_numpy(found).to(device, wide)

    def coefficient(number: int) -> Tensor:
        return coefficients[places, number].view(column)

    def leaf(name: str, number: int) -> Any:
        if name == "scalar":
            return update.scalars[number]
        if name == "span":
            return coefficient(number)
        value = grad if name == "grad" and grad is not None else _take(table.tensors[number], rows)
        if name == "tensor" and tape.kinds[number] is not Kind.ELEMENT:
            return value.to(wide).reshape(column)
        return value.to(dtype)

    def drift(root: Tensor) -> Tensor:
        total = torch.zeros_like(root)
        for k in range(TERMS, coefficients.shape[1], 2):
            total += coefficient(k).to(dtype) / (1 + coefficient(k + 1).to(dtype) * root)
        return total

    def row_mean(value: Tensor) -> Tensor:
        return value.reshape(len(value), table.width).mean(1).to(wide).view(column)

    special: dict[str, Callable[..., Tensor]] = {"drift": drift, "row_mean": row_mean}
    outputs = tuple(tape.outputs[i] for i in wanted)
    values: dict[int, Any] = {}
    for at, finished in _schedule(tape, outputs):
        name, *operands = tape.ops[at]
        if name in LEAVES:
            values[at] = leaf(name, *operands)
        else:
            inputs = _cast((values[i] for i in operands), wide if tape.per_row[at] else dtype)
            values[at] = (special.get(name) or _OPERATIONS[name])(*inputs)
        for i in finished:
            del values[i]

    results = []
    for i, at in zip(wanted, outputs, strict=True):
        target, value = table.tensors[i], values[at]
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=wide, device=device)
        elif tape.ops[at][0] == "tensor":  # It may be a view of what is about to be overwritten.
            value = value.clone()
        if tape.kinds[i] is not Kind.ELEMENT:
            value = value.reshape(-1)
        elif target.dtype in HALF:
            value = _round_stochastically(value.float(), table, _numbers(table, rows))
        results.append(value.to(target.dtype))
    return results


@functools.cache
def _schedule(tape: Tape, outputs: tuple[int, ...]) -> list[tuple[int, list[int]]]:
    """List the operations to run, each with the values that can be freed after it."""
    order = tape.needed_for(outputs)
    last_use = {i: at for at in order if tape.ops[at][0] not in LEAVES for i in tape.ops[at][1:]}
    return [(at, [i for i in last_use if last_use[i] == at and i not in outputs]) for at in order]


def _cast(operands: Iterable[Any], dtype: torch.dtype) -> list[Any]:
    return [
        x.to(dtype) if isinstance(x, Tensor) and x.dtype not in (dtype, torch.bool) else x
        for x in operands
    ]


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
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: getattr(torch, name) for name in ("sqrt", "sign", "exp", "log")},
    "div": operator.truediv,
    "maximum": _extreme(torch.maximum),
    "minimum": _extreme(torch.minimum),
    "where": _where,
}


def _round_stochastically(value: Tensor, table: Table, ids: Tensor) -> Tensor:
    """Round float32 rows to numbers that the table's dtype holds exactly. See rounding.py."""
    noise = ids[:, None] * table.width + torch.arange(table.width, device=ids.device)
    noise = (noise.view(len(ids), *table.shape[1:]) + table.noise) & 0xFFFFFFFF
    for shift, factor in rounding.HASH:
        noise = (noise ^ noise >> shift) * factor & 0xFFFFFFFF
    dropped, lift = rounding.DROPPED_BITS_BFLOAT16, torch.zeros_like(value)
    if table.dtype == torch.float16:
        dropped, smallest = rounding.DROPPED_BITS_FLOAT16, rounding.SMALLEST_NORMAL_FLOAT16
        lift = (value.abs() < smallest) * smallest
    bits = (value.abs() + lift).view(torch.int32) + (noise >> 32 - dropped).int()
    rounded = (bits >> dropped << dropped).view(torch.float32) - lift
    return rounded.copysign(value).where(value == value, value)
