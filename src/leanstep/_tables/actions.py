"""The writes of a step, which `step.py` has checked and planned."""

import ctypes
from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import Columns, Groups, as_real
from leanstep._rules import average
from leanstep._rules.tape import Update
from leanstep._tables.binding import Binding, TableBinding
from leanstep._tables.changes import Skipped
from leanstep._tables.cohort import Cohort
from leanstep._tables.table import Table

_columns = attrgetter("columns")


def store_totals(targets: Sequence[ctypes.c_double], values: Sequence[float]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.value = value


def average_alone(binding: Binding, decay: float) -> None:
    columns = binding.columns
    pair = Columns(columns.weights, [columns.tensors[len(binding.encodings)]])
    _backends.select(pair, by_row=False).step_dense(
        average.average_only(decay), [pair], [pair.weights]
    )


def step_lazily(tables: list[Table], update: Update, groups: Groups, values: list[Tensor]) -> None:
    for number, table in enumerate(tables):
        if table.snapshot is not None:
            table.keep(groups.ids(number))
    tables[0].backend.step_rows(update, list(map(_columns, tables)), groups, values, None)
    _report(tables, groups, None)


def step_cohort(
    cohort: Cohort,
    tables: list[Table],
    update: Update | None,
    skipped: Skipped,
    groups: Groups,
    values: list[Tensor],
    swept: set[Table],
) -> None:
    try:
        cohort.step(tables, update, skipped, groups, values)
    except BaseException:
        for table in tables:
            table.forget_changes("a step failed")
        raise
    finally:
        if swept:
            cohort.flush([table for table in tables if table in swept and table.behind])
    _report(tables, groups, skipped)


def _report(tables: list[Table], groups: Groups, skipped: Skipped | None) -> None:
    for number, table in enumerate(tables):
        if table.changes is not None:
            table.note_step(groups.ids(number), skipped)


def step_entries(binding: TableBinding, update: Update, indices: Tensor, values: Tensor) -> None:
    """Update single elements, by way of a copy that has one of them in each row."""
    table, where = binding.table, tuple(indices)
    tensors = [column.tensor for column in (table.weights, *binding.rows.columns.values())]
    copies = [tensor[where].contiguous() for tensor in tensors]
    columns = Columns(copies[0], copies[1:], table.columns.layout.formats[1:])
    columns.noise = table.columns.noise
    table.backend.step_dense(update, [columns], [as_real(values)])
    for tensor, copy in zip(tensors, copies, strict=True):
        tensor[where] = copy
