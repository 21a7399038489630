"""The CPU back end: Numba loops around vector code, on torch's threads."""

import platform
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from leanstep._backends.base import Backlog, Groups, Table, plain, working_dtype
from leanstep._backends.cpu import loops, threads
from leanstep._backends.cpu.bodies import body, fetcher, host_features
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
    plan = torch.empty((3, count), dtype=torch.int64, device="cpu")
    start = plan.data_ptr()
    task = loops.Grouping(distinct=start, firsts=start + 8 * count, links=start + 16 * count)
    _check(caller, ids, rows, task)
    return Groups(plan[0, : task.found], task)


def sum_duplicates(groups: Groups, values: Tensor) -> Tensor:
    shape = (len(groups.ids), *values.shape[1:])
    sums = Table(values.new_empty(shape, dtype=working_dtype(values.dtype)))
    task = loops.Rows(count=sums.rows, places=groups.plan.firsts, new_stamp=-1)
    task.fresh = body(_SUM, values.dtype, "sum", sums.width)
    _run(task, sums, [], plain(values), links=groups.plan.links)
    return sums.weights


class DenseJobs:
    """Flat tables of one dtype, to be stepped together for as long as they stay where they are."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._dtype, self._count = tables[0].dtype, len(tables)
        self._fields = loops.TENSORS + len(tables[0].tensors)
        self._size = sum(table.size for table in tables)
        self._jobs = array("q")
        for table in tables:
            self._jobs.extend((table.size, 0, table.noise, 0, *table.addresses()))

    def step(self, update: Update, gradients: Sequence[int]) -> None:
        """Play an elementwise update, given where gradients lie in the tables' layout."""
        jobs, fields, scalars = self._jobs, self._fields, array("d", update.scalars)
        jobs[loops.SCALARS :: fields] = array("q", scalars.buffer_info()[:1]) * self._count
        jobs[loops.VALUES :: fields] = array("q", gradients)
        count = threads.count_for(self._size)
        task = loops.Dense(
            chunk=min(max(self._size // (8 * count), 4096), 2**17) & -loops.LINE,
            body=body(update.tape, self._dtype, "dense"),
            jobs=jobs.buffer_info()[0],
            count=self._count,
            fields=fields,
        )
        threads.run(loops.over_elements, task, count)


def step_dense(update: Update, work: Sequence[tuple[Table, Tensor]]) -> None:
    if update.tape.is_elementwise:
        grads = [_lying_like(table, grad) for table, grad in work]
        DenseJobs([table for table, _ in work]).step(update, [grad.data_ptr() for grad in grads])
        return
    for table, grad in work:
        task = loops.Rows(count=table.rows, new_stamp=-1)
        task.fresh = body(update.tape, table.dtype, "whole", table.width)
        _run(task, table, update.scalars, plain(grad))


def _lying_like(table: Table, grad: Tensor) -> Tensor:
    fits = grad.is_contiguous() if table.contiguous else grad.stride() == table.weights.stride()
    if fits and not grad.is_neg() and grad.data_ptr():
        return grad
    return torch.empty_like(table.weights).copy_(grad)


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
    job = array("q", [links, numbers.buffer_info()[0], table.noise, values_at, *addresses])
    streams = array("q")
    if backlog is not None:
        task.stamps, task.history = backlog.stamps.data_ptr(), backlog.history.address
        streams.extend((task.stamps, 4))
        if task.ids and task.count >= 1024:
            task.recent, task.ages = backlog.history.recent(task.count // 8)
    if task.ids:
        task.fetch = fetcher(table.row_sizes)
        for pair in zip(addresses, table.row_sizes, strict=True):
            streams.extend(pair)
    task.job, task.streams = job.buffer_info()[0], streams.buffer_info()[0]
    task.stream_count = len(streams) // 2
    count = threads.count_for(task.count * (table.width + 32))  # Each row has a fixed cost too.
    task.chunk = task.count if count == 1 else min(max(task.count // (16 * count), 1), 4096)
    threads.run(loops.over_rows, task, count)
