"""The GPU back end: two Triton kernels, specialised for each tape. Importing it imports Triton.

Work is queued on the current stream. The host waits only to check ids: once in `group`, and once
in `read_rows`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._backends.base import (
    Backlog,
    DenseStep,
    Groups,
    Table,
    lying_like,
    plain,
    working_dtype,
)
from leanstep._backends.gpu import grouping, history, selfcheck, streams
from leanstep._backends.gpu.grouping import LONGEST_RUN, Runs
from leanstep._backends.gpu.program import lower
from leanstep._backends.gpu.tasks import DEVICE_TYPE, Elements, Flat, Rows, is_aligned
from leanstep._rows import check_ids
from leanstep._rules.rule import Kind
from leanstep._rules.tape import Tape, Update

_SUM = Update(Tape((("grad", 0),), (0,), (Kind.ELEMENT,)), [])


def serves(device: torch.device) -> bool:
    """Tell whether the kernels can reach a device's memory."""
    return device.type == DEVICE_TYPE


def group(caller: str, ids: Tensor, rows: int) -> Groups:
    return grouping.group(caller, ids, rows)


def sum_duplicates(groups: Groups, values: Tensor) -> Tensor:
    return _sum(*_shorten(groups.plan, plain(values)))


def prepare_dense(tables: Sequence[Table]) -> DenseStep:
    together, aligned = Flat(tables), all(is_aligned(table.tensors) for table in tables)

    def step(update: Update, grads: Sequence[Tensor]) -> None:
        if update.tape.is_elementwise and aligned and is_aligned(grads):
            _run(Elements(update, together, grads, aligned=True))
        else:
            step_dense(update, list(zip(tables, grads, strict=True)))

    return step


def step_dense(update: Update, work: Sequence[tuple[Table, Tensor]]) -> None:
    if not update.tape.is_elementwise:
        for table, grad in work:
            _run_rows(Rows("whole", update, table, range(table.rows), plain(grad)))
        return
    by_alignment: dict[bool, list[tuple[Table, Tensor]]] = {}
    for table, grad in work:
        if table.size:
            grad = lying_like(table, grad)
            by_alignment.setdefault(is_aligned([*table.tensors, grad]), []).append((table, grad))
    for aligned, part in by_alignment.items():
        tables, grads = zip(*part, strict=True)
        _run(Elements(update, Flat(tables), grads, aligned))


def step_rows(
    update: Update, table: Table, groups: Groups, values: Tensor, backlog: Backlog | None
) -> None:
    if backlog is not None:  # The device's copy must see every step, even one with no launch.
        history.follow(backlog.history, values.device)
        streams.note_step(backlog.history, values.device)
    runs, values = _shorten(groups.plan, plain(values))
    _run_rows(Rows("update", update, table, groups.ids, values, runs, backlog))


def read_rows(table: Table, backlog: Backlog, ids: Tensor, out: Tensor) -> None:
    streams.note_read(backlog.history, out.device)
    check_ids("lookup", ids, table.rows)
    _run_rows(Rows("read", backlog.catch_up, table, plain(ids.long()), out, None, backlog))


def settle_rows(table: Table, backlog: Backlog, rows: Groups | range, min_age: int = 1) -> None:
    chosen = rows.ids if isinstance(rows, Groups) else rows
    task = Rows("settle", backlog.catch_up, table, chosen, table.weights, None, backlog, min_age)
    with streams.alone(backlog.history, task.device):
        _run_rows(task)


def _shorten(runs: Runs, values: Tensor) -> tuple[Runs, Tensor]:
    """Add up long runs as a tree, whose shape depends on the ids alone."""
    while runs.longest > LONGEST_RUN:
        pieces, runs = runs.split()
        values = _sum(pieces, values)
    return runs, values


def _sum(runs: Runs, values: Tensor) -> Tensor:
    shape = (len(runs.edges) - 1, *values.shape[1:])
    sums = Table(values.new_empty(shape, dtype=working_dtype(values.dtype)))
    _run_rows(Rows("sum", _SUM, sums, range(sums.rows), values, runs))
    return sums.weights


def _run_rows(task: Rows) -> None:
    if len(task.rows) and task.table.width:
        _run(task)


def _run(task: Elements | Rows) -> None:
    variant = task.variant
    if selfcheck.passes(task, variant):
        task.launch(lower(variant))
    else:
        task.run_portably()
