"""The GPU back end: Triton kernels, specialised for each tape. Importing it imports Triton.

Work is queued on the current stream, in launches that each cover any number of tables. The host
waits only to check ids and offsets.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._backends import portable
from leanstep._backends.base import (
    Backlog,
    Bags,
    Columns,
    DenseStep,
    Groups,
    OffsetsError,
    Selection,
    plain,
    with_strides_of,
    working_dtype,
)
from leanstep._backends.gpu import grouping, history, selfcheck, streams
from leanstep._backends.gpu.grouping import LONGEST_RUN, Runs
from leanstep._backends.gpu.program import lower
from leanstep._backends.gpu.tasks import DEVICE_TYPE, Elements, Flat, Rows, is_aligned
from leanstep._history import History, Replay
from leanstep._rows import check_ids
from leanstep._rules import stored
from leanstep._rules.tape import Update
from leanstep._torch import norms


def serves(device: torch.device) -> bool:
    """Tell whether the kernels can reach a device's memory."""
    return device.type == DEVICE_TYPE


def group(caller: str, ids: Sequence[Tensor], rows: Sequence[int]) -> Groups:
    return grouping.group(caller, ids, rows)


def sum_duplicates(groups: Groups, values: Sequence[Tensor]) -> list[Tensor]:
    return list(_sum(*_shorten(groups.plan, values)).split(list(groups.counts)))


def sums_of_squares(values: Sequence[Tensor]) -> list[float]:
    return torch.stack(norms(values, torch.float64)).square().tolist()


def prepare_dense(tables: Sequence[Columns]) -> DenseStep:
    together, aligned = Flat(tables), all(is_aligned(table.tensors) for table in tables)

    def step(update: Update, grads: Sequence[Tensor]) -> None:
        if _is_elementwise(update, tables[0]) and aligned and is_aligned(grads):
            _run(Elements(update, together, grads, aligned=True))
        else:
            step_dense(update, tables, grads)

    return step


def _is_elementwise(update: Update, table: Columns) -> bool:
    return stored.writing(table.layout.formats, update.tape).is_elementwise


def step_dense(update: Update, tables: Sequence[Columns], grads: Sequence[Tensor]) -> None:
    grads, elementwise = (
        list(map(with_strides_of, tables, grads)),
        _is_elementwise(update, tables[0]),
    )
    launches: dict[tuple[bool, int], list[int]] = {}
    for i, table in enumerate(tables):
        if table.size:
            key = is_aligned([*table.tensors, grads[i]]), 0 if elementwise else table.width
            launches.setdefault(key, []).append(i)
    for (aligned, _), numbers in launches.items():
        part, values, own = [tables[i] for i in numbers], [grads[i] for i in numbers], update
        if update.stride:
            own = update._replace(scalars=[x for i in numbers for x in update.of_table(i).scalars])
        if elementwise:
            _run(Elements(own, Flat(part), values, aligned))
        else:
            _run_rows(Rows("whole", own, part, [range(table.rows) for table in part], values))


def step_rows(
    update: Update,
    tables: Sequence[Columns],
    groups: Groups,
    values: Sequence[Tensor],
    backlog: Backlog | None,
) -> None:
    if backlog is not None:
        # The device's copy of the history must see every step, even one with no launch.
        if isinstance(backlog.history, History):
            history.follow(backlog.history, tables[0].device)
        elif backlog.history.steps:
            catch_up_rows(tables, backlog, groups)
        streams.note_step(backlog.history, tables[0].device)
    runs, joined = _shorten(groups.plan, values)
    _run_rows(Rows("update", update, tables, groups, [joined] * len(tables), runs, backlog))


def _listed(table: Columns, backlog: Backlog | None, ids: Tensor) -> Groups:
    if backlog is not None:
        streams.note_read(backlog.history, table.device)
    check_ids("lookup", ids, table.rows)
    return Groups(plain(ids.long()).view(-1), [0], [ids.numel()], None)


def read_rows(table: Columns, backlog: Backlog | None, ids: Tensor, out: Tensor) -> None:
    rows = _listed(table, backlog, ids)
    if backlog is None:
        torch.index_select(
            table.weights, 0, rows.listed, out=out.view(ids.numel(), *table.shape[1:])
        )
    else:
        _run_rows(Rows("read", None, [table], rows, [out], None, backlog))


def pool_rows(
    table: Columns, backlog: Backlog | None, ids: Tensor, bags: Bags, out: Tensor
) -> Tensor:
    listed = _listed(table, backlog, ids)
    places, bad = portable.find_bags(bags.offsets, ids.numel())
    if bad:
        raise OffsetsError
    edges = F.pad(bags.offsets.long(), (0, 1), value=ids.numel())
    bags = Bags(edges, None if bags.weights is None else plain(bags.weights))
    _run_rows(Rows("pool", None, [table], listed, [out], None, backlog, bags=bags))
    return places


def catch_up_rows(
    tables: Sequence[Columns], backlog: Backlog, rows: Selection, min_age: int = 1
) -> None:
    replays, unused = isinstance(backlog.history, Replay), [table.weights for table in tables]
    task = Rows(
        "replay" if replays else "catch_up", None, tables, rows, unused, None, backlog, min_age
    )
    with streams.alone(backlog.history, task.device):
        _run_rows(task)


def _shorten(runs: Runs, parts: Sequence[Tensor]) -> tuple[Runs, Tensor]:
    """Join tables' values, and add up long runs as a tree, whose shape depends on the ids alone."""
    values = plain(parts[0] if len(parts) == 1 else torch.cat(list(parts)))
    while runs.longest > LONGEST_RUN:
        pieces, runs = runs.split()
        values = _sum(pieces, values)
    return runs, values


def _sum(runs: Runs, values: Tensor) -> Tensor:
    shape = (len(runs.edges) - 1, *values.shape[1:])
    sums = values.new_empty(shape, dtype=working_dtype(values.dtype))
    _run_rows(Rows("sum", None, [Columns(sums)], [range(len(sums))], [values], runs))
    return sums


def _run_rows(task: Rows) -> None:
    if any(task.counts) and task.tables[0].width:
        _run(task)


def _run(task: Elements | Rows) -> None:
    variant = task.variant
    # The device has no copy of a moving average's history.
    if not variant.tape.uses("average_span") and selfcheck.passes(task, variant):
        task.launch(lower(variant))
    else:
        task.run_portably()
