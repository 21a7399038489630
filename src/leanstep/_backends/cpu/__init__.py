"""The CPU back end: Numba loops around vector code, on torch's threads."""

import functools
import itertools
import platform
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import (
    Backlog,
    BagRows,
    Bags,
    Columns,
    DenseStep,
    Groups,
    Layout,
    OffsetsError,
    Selection,
    plain,
    with_strides_of,
    working_dtype,
)
from leanstep._backends.cpu import bodies, loops, threads
from leanstep._backends.cpu.loops import FIELD, LINE, TENSORS
from leanstep._history import History, Replay
from leanstep._jit import host_features
from leanstep._rows import out_of_range
from leanstep._rules import stored
from leanstep._rules.encoding import Format
from leanstep._rules.rule import Kind
from leanstep._rules.tape import Tape, Update
from leanstep._torch import read_only_address

_MOST_IDS = 2**31 - 1  # Positions are hashed as int32.
_LIST_FIELDS = loops.ID_LIST.itemsize // 8

# Waiting for a listed row to come from memory costs as much as working on this many elements.
_WAIT = 192

# A lookup of fewer elements than this, `_WAIT` included, runs on the calling thread.
_WORTH_SHARING = 2**17

# In a launch of this many rows, ages recur, so each age's coefficients are worked out just once.
_WORTH_TABULATING = 1024

_ALL = 2**40  # a chunk that holds every row

# Positions in the launch of a lookup.
_TASK = {name: position for position, (name, _) in enumerate(loops.RowTask._fields_)}
_JOB = len(_TASK)
_COUNT, _IDS, _VALUES, _NOISE = (_JOB + FIELD[n] for n in ("count", "ids", "values", "noise"))

# The most elements and rows in a replay's buffer, which should fit in the L1 cache.
_REPLAYED_ELEMENTS, _REPLAYED_ROWS = 2048, 256

#: The first three fields of a job.
_Bodies = tuple[int, int, int]


def supports(dtype: torch.dtype) -> bool:
    """Tell whether this processor can load and store the dtype."""
    return (
        dtype != torch.float16
        or "+f16c" in host_features()
        or platform.machine() in ("arm64", "aarch64")
    )


def _address(words: "array[int] | array[float]") -> int:
    return words.buffer_info()[0]


def _all_plain(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[int]]:
    """Return `plain` versions of tensors that are only to be read, and their addresses."""
    addresses = list(map(read_only_address, tensors))
    if (
        all(addresses)
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
    ):
        return tensors, addresses
    tensors = list(map(plain, tensors))
    return tensors, list(map(read_only_address, tensors))


def _gradients(values: Sequence[Any]) -> tuple[Sequence[Tensor], list[int], list[int]]:
    """Like `_all_plain`, and also return the address of the bags of each that is `BagRows`."""
    if BagRows not in map(type, values):
        return *_all_plain(values), [0] * len(values)
    bags = [own.bags.data_ptr() if type(own) is BagRows else 0 for own in values]
    return *_all_plain([own.values if type(own) is BagRows else own for own in values]), bags


def _memory_of(table: Columns) -> list[int]:
    """Return the end of a job on rows: its last field, and the address of each tensor."""
    return [0 if table.numbers is None else table.numbers.data_ptr(), *table.addresses()]


def _records(*fields: Iterable[int]) -> "array[int]":
    """Lay records end to end, given each field's value in all of them."""
    return array("q", list(itertools.chain.from_iterable(zip(*fields, strict=False))))


def group(caller: str, ids: Sequence[Tensor], rows: Sequence[int]) -> Groups:
    ids, addresses = _all_plain(list(map(Tensor.long, ids)))
    lengths = list(map(Tensor.numel, ids))
    *starts, total = itertools.accumulate(lengths, initial=0)
    lists = _records(addresses, lengths, rows, starts, lengths)
    if total > _MOST_IDS:
        raise ValueError(f"{caller}: {total} ids are too many for one step. Use a smaller batch.")
    plan = ids[0].new_empty(3 * total)
    task = loops.GroupTask(0, _address(lists), len(ids), plan.data_ptr(), total)
    threads.run(loops.group, task, min(len(ids), threads.count_for(16 * total)))
    counts = lists[_LIST_FIELDS - 1 :: _LIST_FIELDS]
    if (worst := min(counts)) < 0:
        number = counts.index(worst)
        raise out_of_range(caller, int(ids[number][-1 - worst]), rows[number])
    return Groups(plan, starts, counts, task)


def shift_ids(ids: Tensor, firsts: Tensor, rows: Tensor) -> Tensor | None:
    """Add each table's first row to its ids, or return None if one isn't less than its `rows`.

    The ids are (tables,), (samples, tables) or (samples, tables, bag), and there are some.
    """
    (ids, firsts, rows), (source, *limits) = _all_plain([ids.long(), firsts, rows])
    out, size = ids.new_empty(ids.shape), ids.shape[2] if ids.ndim == 3 else 1
    samples, tables = len(ids) if ids.ndim > 1 else 1, len(rows)
    loops.shift(task := loops.ShiftTask(source, out.data_ptr(), samples, tables, size, *limits))
    return None if task.fault else out


def sum_duplicates(groups: Groups, values: Sequence[Tensor]) -> list[Tensor]:
    jobs, sums, gradients = array("q"), [], _gradients(values)
    plan, total = groups.plan.plan, groups.plan.total
    for own, at, bags, start, count in zip(*gradients, groups.starts, groups.counts, strict=True):
        sums.append(own.new_empty((count, *own.shape[1:]), dtype=working_dtype(own.dtype)))
        body = bodies.body(stored.SUM, "row", (sums[-1].dtype,), own.dtype, own.shape[1:].numel())
        firsts, links = (plan + 8 * (start + part * total) for part in (1, 2))
        jobs.extend((body, 0, 0, count, 0, 0, 0, 0, 0, at, firsts, links, 0, 0, bags, 0))
        jobs.append(sums[-1].data_ptr())
    _launch(loops.RowTask(new_stamp=-1, limit=-1), jobs, len(values), sum(groups.counts), 64)
    return sums


def sums_of_squares(values: Sequence[Tensor]) -> list[float]:
    values = list(map(plain, values))
    sizes = np.fromiter(map(Tensor.numel, values), np.int64)
    pieces = sizes // bodies.PIECE + 1
    starts, sums = pieces.cumsum() - pieces, np.zeros(pieces.sum())
    jobs = np.zeros((len(values), TENSORS + 1), np.int64)
    jobs[:, FIELD["fresh"]], jobs[:, FIELD["count"]] = bodies.squares(values[0].dtype), sizes
    jobs[:, FIELD["values"]] = list(map(Tensor.data_ptr, values))
    jobs[:, TENSORS] = sums.ctypes.data + 8 * starts
    _launch_dense(jobs.ctypes.data, len(values), TENSORS + 1, int(sizes.sum()))
    return np.add.reduceat(sums, starts).tolist()


@functools.cache
def _dense_body(layout: Layout, update: Tape) -> int:
    tape, dtypes = stored.writing(layout.formats, update), layout.dtypes
    if tape.is_elementwise:
        return bodies.body(tape, "dense", dtypes, dtypes[0], 0)
    return bodies.body(tape, "whole", dtypes, dtypes[0], layout.width or 1)


def prepare_dense(tables: Sequence[Columns]) -> DenseStep:
    count, fields = len(tables), TENSORS + len(tables[0].tensors)
    size, template = sum(table.size for table in tables), array("q")
    for table in tables:
        template.extend((0, 0, 0, table.size, *[0] * (TENSORS - 4), *table.addresses()))
    rounds = any(form is not Format.FULL for form in tables[0].layout.formats)
    played: dict[Tape, array[int]] = {}

    def step(update: Update, grads: Sequence[Tensor]) -> None:
        jobs, code = template[:], played.get(update.tape)  # Threads may step at once.
        if code is None:
            code = array("q", [_dense_body(table.layout, update.tape) for table in tables])
            played[update.tape] = code
        scalars = array("d", update.scalars)
        jobs[FIELD["fresh"] :: fields] = code
        jobs[FIELD["scalars"] :: fields] = array("q", _scalars_of_each(scalars, update, count))
        jobs[FIELD["values"] :: fields] = array("q", list(map(Tensor.data_ptr, grads)))
        if rounds:
            jobs[FIELD["noise"] :: fields] = array("q", [table.noise for table in tables])
        _launch_dense(_address(jobs), count, fields, size)

    return step


def _scalars_of_each(scalars: "array[float]", update: Update, tables: int) -> Sequence[int]:
    start, stride = _address(scalars), 8 * update.stride
    return range(start, start + tables * stride, stride) if stride else [start] * tables


def _launch_dense(jobs: int, count: int, fields: int, size: int) -> None:
    workers = threads.count_for(size)
    chunk = min(max(size // (8 * workers), 4096), 2**17) & -LINE
    threads.run(loops.over_elements, loops.DenseTask(0, chunk, jobs, count, 8 * fields), workers)


def step_dense(update: Update, tables: Sequence[Columns], grads: Sequence[Tensor]) -> None:
    prepare_dense(tables)(update, list(map(with_strides_of, tables, grads)))


def _row_sizes(layout: Layout, tape: Tape) -> tuple[tuple[int, int], ...]:
    """Pair the number of each tensor that a tape touches with its bytes per row."""
    widths = [layout.width if kind is Kind.ELEMENT else 1 for kind in tape.kinds]
    return tuple((i, widths[i] * layout.dtypes[i].itemsize) for i in tape.touches)


def _row_bodies(
    layout: Layout, fresh: Tape | None, behind: Tape | None, values: torch.dtype
) -> _Bodies:
    first, second = (
        0 if tape is None else bodies.body(tape, "row", layout.dtypes, values, layout.width)
        for tape in (fresh, behind)
    )
    widest = behind or fresh
    assert widest is not None
    sizes, outside = _row_sizes(layout, widest), layout.width * values.itemsize
    return first, second, bodies.fetcher(sizes, outside * bool(fresh))


@functools.cache
def _stepping(layout: Layout, catch_up: Tape | None, update: Tape | None) -> _Bodies:
    fresh = update and stored.writing(layout.formats, update)
    behind = catch_up and stored.writing(layout.formats, *filter(None, (catch_up, update)))
    return _row_bodies(layout, fresh, behind, layout.dtypes[0])


@functools.cache
def _reading(layout: Layout, catch_up: Tape | None, pooling: str) -> _Bodies:
    fresh = stored.reading(layout.formats, None, pooling)
    behind = catch_up and stored.reading(layout.formats, catch_up, pooling)
    dtype = layout.dtypes[0]
    return _row_bodies(layout, fresh, behind, working_dtype(dtype) if pooling else dtype)


def step_rows(
    update: Update,
    tables: Sequence[Columns],
    groups: Groups,
    values: Sequence[Tensor],
    backlog: Backlog | None,
) -> None:
    task, catch_up = loops.RowTask(new_stamp=-1, limit=-1), None
    if backlog is not None:
        task.new_stamp, catch_up = backlog.history.following, backlog.catch_up
        if catch_up is None:
            catch_up_rows(tables, backlog, groups)
    (_held, *gradients), scalars = _gradients(values), array("d", update.scalars)
    plan, part, key = groups.plan.plan, 8 * groups.plan.total, (catch_up, update.tape, not backlog)
    each = _scalars_of_each(scalars, update, len(tables))
    words: list[int] = []
    for table, grad, bags, start, count, numbers in zip(
        tables, *gradients, groups.starts, groups.counts, each, strict=True
    ):
        prepared = {} if table.prepared is None else table.prepared
        if key not in prepared:
            stamps = 0 if backlog is None else table.stamps.data_ptr()
            prepared[key] = _stepping(table.layout, *key[:2]), stamps, _memory_of(table)
        (code, stamps, tensors), ids = prepared[key], plan + 8 * start
        words += (*code, count, ids, 0, stamps, numbers, table.noise)
        words += (grad, ids + part, ids + 2 * part, 0, 0, bags, *tensors)
    jobs, cost = array("q", words), tables[0].width + _WAIT
    _launch(task, jobs, len(tables), sum(groups.counts), cost, backlog)


def _reader(table: Columns, backlog: Backlog | None, pooling: str) -> tuple[Any, "array[int]"]:
    """Return the backlog, and a launch that reads the table: a task, and then its one job."""
    given = backlog
    if backlog is not None and 0 not in backlog.catch_up.writes:  # type: ignore[union-attr]
        backlog = None  # Only the state is behind.
    history = 0 if backlog is None else backlog.history.address  # type: ignore[union-attr]
    size = 8 * (TENSORS + len(table.tensors))
    task = loops.RowTask(0, _ALL, 0, 1, size, history, 0, -1, table.rows)
    job = [*_reading(table.layout, backlog and backlog.catch_up, pooling), *[0] * (TENSORS - 4)]
    job[FIELD["stamps"]] = 0 if backlog is None else table.stamps.data_ptr()
    return given, array("q", bytes(task)) + array("q", job + _memory_of(table))


def read_rows(
    table: Columns,
    backlog: Backlog | None,
    ids: Tensor,
    out: Tensor,
    pooling: str = "",
    fields: Iterable[tuple[int, int]] = (),
) -> None:
    """For `pooling`, the further `fields` are positions in the launch, each with its value."""
    prepared = {} if table.prepared is None else table.prepared
    if pooling not in prepared or (reader := prepared[pooling])[0] is not backlog:
        prepared[pooling] = reader = _reader(table, backlog, pooling)
    launch, count = reader[1][:], ids.numel()
    launch[_COUNT], launch[_IDS], launch[_VALUES] = count, ids.data_ptr(), out.data_ptr()
    launch[_NOISE], address = table.noise, launch.buffer_info()[0]
    launch[_TASK["jobs"]] = address + 8 * _JOB
    for position, value in fields:
        launch[position] = value
    if count * (table.width + _WAIT) < _WORTH_SHARING:
        loops.over_rows.call(address)
    else:
        _share_out(
            loops.RowTask.from_buffer(launch),
            count,
            table.width + _WAIT,
            backlog if launch[_TASK["history"]] else None,
        )
    if fault := launch[_TASK["fault"]]:
        if fault == loops.BAD_OFFSETS:
            raise OffsetsError
        raise out_of_range("lookup", int(ids.view(-1)[fault - 1]), table.rows)


def pool_rows(
    table: Columns, backlog: Backlog | None, ids: Tensor, bags: Bags, out: Tensor
) -> Tensor:
    offsets, places = plain(bags.offsets.long()), ids.new_empty(ids.numel())
    weights = None if bags.weights is None else plain(bags.weights)
    fields = [
        (_TASK["offsets"], offsets.data_ptr()),
        (_TASK["bags"], offsets.numel()),
        (_JOB + FIELD["places"], places.data_ptr()),
        (_JOB + FIELD["weights"], 0 if weights is None else weights.data_ptr()),
    ]
    read_rows(table, backlog, ids, out, "sum" if weights is None else "weighted", fields)
    return places


def catch_up_rows(
    tables: Sequence[Columns], backlog: Backlog, rows: Selection, min_age: int = 1
) -> None:
    if isinstance(rows, Groups):
        parts = [(n, rows.plan.plan + 8 * at, 0) for n, at in zip(rows.counts, rows.starts)]  # noqa: B905
    else:
        parts = [(len(part), 0, part.start) for part in rows]
    fields = [
        (*part, table.stamps.data_ptr(), 0, table.noise, *[0] * 6, *_memory_of(table))
        for table, part in zip(tables, parts, strict=True)
    ]
    if isinstance(backlog.history, Replay):
        for table, own in zip(tables, fields, strict=True):
            _replay(table, backlog.history, own, min_age)
        return
    code = [_stepping(table.layout, backlog.catch_up, None) for table in tables]
    jobs = array("q", itertools.chain.from_iterable(map(tuple.__add__, code, fields)))
    task = loops.RowTask(min_age=min_age, new_stamp=backlog.history.now, limit=-1)
    cost = tables[0].width + (_WAIT if isinstance(rows, Groups) else 32)
    _launch(task, jobs, len(tables), sum(part[0] for part in parts), cost, backlog)


def _launch(
    task: loops.RowTask,
    jobs: "array[int]",
    count: int,
    rows: int,
    cost: int,
    backlog: Backlog | None = None,
) -> None:
    """Run `count` row jobs, which have `rows` rows in all. Each row costs `cost` elements."""
    if backlog is not None and isinstance(backlog.history, History):
        task.history = backlog.history.address
    task.jobs, task.count, task.size = _address(jobs), count, 8 * len(jobs) // count
    _share_out(task, rows, cost, backlog if jobs[FIELD["ids"]] else None)


def _share_out(task: loops.RowTask, rows: int, cost: int, backlog: Backlog | None) -> None:
    """Run a task on as many threads as it is worth. With a `backlog`, its rows are listed."""
    if rows >= _WORTH_TABULATING and backlog is not None and isinstance(backlog.history, History):
        backlog.history.tabulate(rows // 4)
    workers = threads.count_for(rows * cost)
    chunk = min(max(rows // (16 * workers), -(-threads.GRAIN // cost)), 4096)
    task.chunk = _ALL if workers == 1 else max(1, chunk * (task.bags or rows) // rows)
    threads.run(loops.over_rows, task, workers)


@functools.cache
def _replaying(layout: Layout, update: Tape) -> tuple[_Bodies, int, int]:
    """Return a replay's row bodies, its step's body, and the number of planes in its buffer."""
    unpack, step, pack = stored.replaying(layout.formats, update)
    working, planes = working_dtype(layout.dtypes[0]), len(unpack.exports)
    fresh, behind = (
        bodies.body(t, "row", layout.dtypes, working, layout.width) for t in (pack, unpack)
    )
    code = fresh, behind, bodies.fetcher(_row_sizes(layout, unpack), 0)
    return code, bodies.body(step, "dense", (working,) * planes, working, 0), planes


def _replay(table: Columns, history: Replay, fields: Sequence[int], min_age: int) -> None:
    code, step, planes = _replaying(table.layout, history.tape)
    job, scalars = array("q", (*code, *fields)), history.scalars()
    chunk = min(max(_REPLAYED_ELEMENTS // max(table.width, 1), 1), _REPLAYED_ROWS)
    # Planes that lay a power of two apart would compete for the same lines of the cache.
    plane = (chunk * table.width * working_dtype(table.dtype).itemsize + 5 * LINE) & -LINE
    task = loops.ReplayTask(0, chunk, _address(job), 8 * len(job), min_age, history.now)
    task.mask, task.width, task.planes, task.plane = history.size - 1, table.width, planes, plane
    task.step, task.stride = step, scalars.strides[0]
    task.scalars = scalars.ctypes.data + (len(scalars) - 1) * task.stride
    if table.layout.formats[0] is not Format.FULL:
        keys = history.keys(table.seed)
        task.keys = keys.ctypes.data + 8 * (len(keys) - 1)
    threads.run(loops.replay, task, threads.count_for(fields[0] * table.width * len(scalars) // 8))
