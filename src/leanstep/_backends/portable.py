"""The back end for any device and any layout, in plain torch operations."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from leanstep._backends.base import (
    Backlog,
    Bags,
    Columns,
    DenseStep,
    Groups,
    OffsetsError,
    Selection,
    working_dtype,
)
from leanstep._backends.interpreter import Change, Index, Interpreter, take
from leanstep._bags import are_bad, edges_of
from leanstep._history import Replay
from leanstep._rows import check_ids, sum_of_squares
from leanstep._rules import stored
from leanstep._rules.tape import Update


def group(caller: str, ids: Sequence[Tensor], rows: Sequence[int]) -> Groups:
    for own, limit in zip(ids, rows, strict=True):
        check_ids(caller, own, limit)
    distinct, numbers = zip(*(own.long().unique(return_inverse=True) for own in ids), strict=True)
    counts = list(map(len, distinct))
    return Groups(torch.cat(distinct), [0, *itertools.accumulate(counts[:-1])], counts, numbers)


def _add_rows(sums: Tensor, numbers: Tensor, values: Tensor) -> Tensor:
    # Each of these is the deterministic one on its kind of device.
    if values.is_cpu:
        return sums.index_add_(0, numbers, values.to(sums.dtype))
    return sums.index_put_((numbers,), values.to(sums.dtype), accumulate=True)


def sum_duplicates(groups: Groups, values: Sequence[Tensor]) -> list[Tensor]:
    return [
        _add_rows(own.new_zeros((n, *own.shape[1:]), dtype=working_dtype(own.dtype)), numbers, own)
        for own, n, numbers in zip(values, groups.counts, groups.plan, strict=True)
    ]


def sums_of_squares(values: Sequence[Tensor]) -> list[float]:
    return list(map(sum_of_squares, values))


def step_dense(update: Update, tables: Sequence[Columns], grads: Sequence[Tensor]) -> None:
    for number, (table, grad) in enumerate(zip(tables, grads, strict=True)):
        tape = stored.writing(table.layout.formats, update.tape)
        for rows in _chunks(table, range(table.rows)):
            scalars = update.of_table(number).scalars
            _commit(Interpreter(table, rows, scalars, [take(grad, rows)]).changes(tape))


def prepare_dense(tables: Sequence[Columns]) -> DenseStep:
    return lambda update, grads: step_dense(update, tables, grads)


def step_rows(
    update: Update,
    tables: Sequence[Columns],
    groups: Groups,
    values: Sequence[Tensor],
    backlog: Backlog | None,
) -> None:
    catch_up = backlog and backlog.catch_up
    if backlog is not None and catch_up is None:
        catch_up_rows(tables, backlog, groups)
    changes: list[Change] = []
    for number, (table, grad) in enumerate(
        zip(tables, sum_duplicates(groups, values), strict=True)
    ):
        ids, scalars = groups.ids(number), update.of_table(number).scalars
        tape = stored.writing(table.layout.formats, *filter(None, (catch_up, update.tape)))
        changes += Interpreter(table, ids, scalars, [grad], backlog).changes(tape)
        if backlog is not None:
            changes.append((table.stamps, ids, backlog.history.following))
    _commit(changes)


def _current(table: Columns, backlog: Backlog | None, ids: Tensor) -> Tensor:
    check_ids("lookup", ids, table.rows)
    tape = stored.reading(table.layout.formats, backlog and backlog.catch_up)
    return Interpreter(table, ids.reshape(-1).long(), backlog=backlog).exports(tape)[0]


def read_rows(table: Columns, backlog: Backlog | None, ids: Tensor, out: Tensor) -> None:
    out.view(ids.numel(), *table.shape[1:]).copy_(_current(table, backlog, ids))


def find_bags(offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the bag of each of `count` ids, and whether the offsets are bad, without waiting."""
    positions = torch.arange(count, device=offsets.device)
    bad = are_bad(edges_of(offsets, count))
    return torch.searchsorted(offsets.contiguous(), positions, right=True) - 1, bad


def pool_rows(
    table: Columns, backlog: Backlog | None, ids: Tensor, bags: Bags, out: Tensor
) -> Tensor:
    places, bad = find_bags(bags.offsets, ids.numel())
    if bad:
        raise OffsetsError
    rows = _current(table, backlog, ids)
    _add_rows(out, places, rows if bags.weights is None else rows * bags.weights[:, None])
    return places


def catch_up_rows(
    tables: Sequence[Columns], backlog: Backlog, rows: Selection, min_age: int = 1
) -> None:
    history, catch_up = backlog
    for number, table in enumerate(tables):
        parts = [rows.ids(number)] if isinstance(rows, Groups) else _chunks(table, rows[number])
        for part in parts:
            ages = (history.now - table.stamps[part]) % history.size
            ids, ages = Interpreter(table, part).ids()[ages >= min_age], ages[ages >= min_age]
            if not len(ids):
                continue
            if isinstance(history, Replay):
                changes = _replay(table, history, ids, ages)
            else:
                tape = stored.writing(table.layout.formats, catch_up)
                changes = Interpreter(table, ids, backlog=backlog).changes(tape)
            _commit([*changes, (table.stamps, ids, history.now)])


def _replay(table: Columns, history: Replay, ids: Tensor, ages: Tensor) -> list[Change]:
    """Take dense steps in a copy of the rows, in which those that missed a step come first."""
    unpack, step, pack = stored.replaying(table.layout.formats, history.tape)
    ages, order = ages.sort(descending=True)
    ids, due = ids[order], ages.bincount().flip(0).cumsum(0).tolist()[:-1]
    weights, *state = (plane.clone() for plane in Interpreter(table, ids).exports(unpack))
    buffer = Columns(weights, state)
    steps = (
        numbers[-len(due) :].tolist() for numbers in (history.scalars(), history.keys(table.seed))
    )
    for count, scalars, buffer.noise in zip(due, *steps, strict=True):
        _commit(Interpreter(buffer, slice(0, count), scalars).changes(step))
    return Interpreter(table, ids, inputs=buffer.tensors).changes(pack)


def _chunks(table: Columns, rows: range) -> Iterator[Index]:
    """Cut a range of rows into pieces whose temporaries are small."""
    if not table.ordinary:  # Slicing a tensor of another class may move data.
        yield slice(None)
        return
    step = max(1, (2**17 if table.weights.is_cpu else 2**23) // max(1, table.width))
    for start in range(rows.start, rows.stop, step):
        yield slice(start, min(start + step, rows.stop))


def _commit(changes: Sequence[Change]) -> None:
    """Write all the changes. Writing twice is harmless, so an interrupted commit starts over."""

    def write() -> None:
        for target, rows, value in changes:
            if isinstance(rows, Tensor) or not isinstance(value, Tensor):
                target[rows] = value
            else:
                take(target, rows).copy_(value)

    try:
        write()
    except BaseException:
        write()
        raise
