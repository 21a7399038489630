"""The CPU back end: Numba loops around vector code, on torch's threads."""

import platform
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._backends.base import (
    HALF,
    Backlog,
    DenseStep,
    Groups,
    Table,
    lying_like,
    plain,
    working_dtype,
)
from leanstep._backends.cpu import loops, threads
from leanstep._backends.cpu.bodies import body, fetchers, host_features
from leanstep._rows import out_of_range
from leanstep._rules.rule import Kind
from leanstep._rules.tape import Tape, Update, chain

_COPY = Tape((("tensor", 0),), (0,), (Kind.ELEMENT,))
_SUM = Tape((("grad", 0),), (0,), (Kind.ELEMENT,))
_MOST_IDS = 2**31 - 1  # Positions are hashed as int32.


def supports(dtype: torch.dtype) -> bool:
    """Tell whether this processor can load and store the dtype."""
    return (
        dtype != torch.float16
        or "+f16c" in host_features()
        or platform.machine() in ("arm64", "aarch64")
    )


def group(caller: str, ids: Tensor, rows: int) -> Groups:
    count = ids.numel()
    if count > _MOST_IDS:
        raise ValueError(f"{caller}: {count} ids are too many for one step. Use a smaller batch.")
    plan = ids.new_empty(3 * count, dtype=torch.int64)
    start = plan.data_ptr()
    task = loops.Grouping(distinct=start, firsts=start + 8 * count, links=start + 16 * count)
    _check(caller, ids, rows, task)
    return Groups(plan, task.found, task)


def sum_duplicates(groups: Groups, values: Tensor) -> Tensor:
    shape = (groups.distinct, *values.shape[1:])
    sums = Table(values.new_empty(shape, dtype=working_dtype(values.dtype)))
    task = loops.Rows(count=sums.rows, places=groups.plan.firsts, new_stamp=-1)
    task.fresh = body(_SUM, values.dtype, "sum", sums.width)
    _run(task, sums, [], plain(values), links=groups.plan.links)
    return sums.weights


def prepare_dense(tables: Sequence[Table]) -> DenseStep:
    dtype, fields = tables[0].dtype, loops.TENSORS + len(tables[0].tensors)
    size, template = sum(table.size for table in tables), array("q")
    for table in tables:
        template.extend((table.size, 0, 0, 0, 0, *table.addresses()))
    played: dict[Tape, array[int]] = {}

    def step(update: Update, grads: Sequence[Tensor]) -> None:
        jobs, bodies = template[:], played.get(update.tape)  # Threads may step at once.
        scalars, count = array("d", update.scalars), threads.count_for(size)
        jobs[loops.SCALARS :: fields] = array("q", scalars.buffer_info()[:1]) * len(tables)
        jobs[loops.VALUES :: fields] = array("q", map(Tensor.data_ptr, grads))
        if dtype in HALF:
            jobs[loops.NOISE :: fields] = array("q", [table.noise for table in tables])
        if bodies is None:
            bodies = played[update.tape] = array("q", [_dense_body(update.tape, t) for t in tables])
        jobs[loops.BODY :: fields] = bodies
        task = loops.Dense(jobs=jobs.buffer_info()[0], count=len(tables), fields=fields)
        task.chunk = min(max(size // (8 * count), 4096), 2**17) & -loops.LINE
        threads.run(loops.over_elements, task, count)

    return step


def _dense_body(tape: Tape, table: Table) -> int:
    if tape.is_elementwise:
        return body(tape, table.dtype, "dense")
    return body(tape, table.dtype, "whole", table.width or 1)


def step_dense(update: Update, work: Sequence[tuple[Table, Tensor]]) -> None:
    prepare_dense([table for table, _ in work])(update, [lying_like(*pair) for pair in work])


def step_rows(
    update: Update, table: Table, groups: Groups, values: Tensor, backlog: Backlog | None
) -> None:
    plan = groups.plan
    task = loops.Rows(count=plan.found, ids=plan.distinct, places=plan.firsts, new_stamp=-1)
    task.fresh = body(update.tape, table.dtype, "update", table.width)
    if backlog is not None:
        update = chain(backlog.catch_up, update)
        task.behind = body(update.tape, table.dtype, "update", table.width)
        task.new_stamp = backlog.history.following
    _run(task, table, update.scalars, plain(values), backlog, plan.links)


def read_rows(table: Table, backlog: Backlog, ids: Tensor, out: Tensor) -> None:
    ids = _check("lookup", ids, table.rows, loops.Grouping())
    task = loops.Rows(count=ids.numel(), ids=ids.data_ptr(), new_stamp=-1)
    task.fresh = body(_COPY, table.dtype, "read", table.width)
    task.behind = body(backlog.catch_up.tape, table.dtype, "read", table.width)
    _run(task, table, backlog.catch_up.scalars, out, backlog)


def settle_rows(table: Table, backlog: Backlog, rows: Groups | range, min_age: int = 1) -> None:
    task = loops.Rows(min_age=min_age, new_stamp=backlog.history.now)
    if isinstance(rows, Groups):
        task.count, task.ids = rows.plan.found, rows.plan.distinct
    else:
        task.count, task.start = len(rows), rows.start
    task.behind = body(backlog.catch_up.tape, table.dtype, "update", table.width)
    _run(task, table, backlog.catch_up.scalars, None, backlog)


def _check(caller: str, ids: Tensor, rows: int, task: loops.Grouping) -> Tensor:
    """Run a grouping task over the ids, and return them as it saw them."""
    ids = plain(ids if ids.dtype is torch.int64 else ids.long())
    task.ids, task.count, task.rows = ids.data_ptr(), ids.numel(), rows
    loops.group(task)
    if task.bad >= 0:
        raise out_of_range(caller, int(ids[task.bad]), rows)
    return ids


def _run(
    task: loops.Rows,
    table: Table,
    scalars: list[float],
    values: Tensor | None,
    backlog: Backlog | None = None,
    links: int = 0,
) -> None:
    if not task.count:
        return
    addresses, numbers = table.addresses(), array("d", scalars)
    values_at = 0 if values is None else values.data_ptr()
    job = array("q", [links, 0, numbers.buffer_info()[0], table.noise, values_at, *addresses])
    if backlog is not None:
        task.stamps, task.history = backlog.stamps.data_ptr(), backlog.history.address
        if task.ids and task.count >= 1024:
            task.recent, task.ages = backlog.history.recent(task.count // 8)
    if task.ids:
        task.open, task.fetch = fetchers(table.row_sizes)
    task.job = job.buffer_info()[0]
    # A listed row has to be waited for, which costs as much as many elements.
    cost = table.width + (192 if task.ids else 32)
    count = threads.count_for(task.count * cost)
    share = min(max(task.count // (16 * count), -(-threads.GRAIN // cost)), 4096)
    task.chunk = task.count if count == 1 else share
    threads.run(loops.over_rows, task, count)
