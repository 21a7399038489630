"""One launch's worth of work, which a kernel or the portable back end can do."""

import itertools
import threading
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from leanstep._backends import portable
from leanstep._backends.base import Backlog, Groups, Table
from leanstep._backends.gpu import grouping, history, kernels, transfer
from leanstep._backends.gpu.program import TILE, WARPS, Mode, Program, Variant
from leanstep._rules.tape import Update, chain

# Triton's own functions are made for the compiler or for the interpreter when it is first imported,
# and ours when they are. If TRITON_INTERPRET changed in between, neither will work.
_COMPILED = {isinstance(function, triton.JITFunction) for function in (tl.sum, kernels.over_rows)}

#: The kind of device whose memory the kernels can reach, if any.
DEVICE_TYPE = None if len(_COMPILED) > 1 else "cuda" if True in _COMPILED else "cpu"

OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False, "sanitize_overflow": False}

_interpreter = threading.Lock()  # It keeps its state in globals.


class Flat:
    """Flat tables of one dtype, and the part of their dense job that stays the same."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables = tables
        tiles = (-(-table.size // TILE) for table in tables)
        *firsts, self.programs = itertools.accumulate(tiles, initial=0)
        self._head = array("q", [len(tables), *firsts])
        self._records = array("q")
        for table in tables:
            self._records.extend((table.size, 0, *table.addresses(), 0))

    def job(self, grads: Sequence[Tensor], scalars: Sequence[float]) -> "array[int]":
        records, length = self._records[:], len(self._records) // len(self.tables)
        records[1::length] = array("q", [table.noise for table in self.tables])
        records[length - 1 :: length] = array("q", map(Tensor.data_ptr, grads))
        return self._head + records + transfer.as_words(scalars)


class Elements(NamedTuple):
    """A dense step over flat tables, each with a gradient that lies in memory as it does."""

    update: Update
    flat: Flat
    grads: Sequence[Tensor]
    aligned: bool

    @property
    def device(self) -> torch.device:
        return self.flat.tables[0].device

    @property
    def variant(self) -> Variant:
        dtype = self.flat.tables[0].dtype
        return Variant("dense", self.update.tape, dtype, dtype, 0, False, self.aligned)

    def launch(self, program: Program) -> None:
        job = self.flat.job(self.grads, self.update.scalars)
        _launch(kernels.over_elements, self.flat.programs, job, program, self.device)

    def run_portably(self) -> None:
        portable.prepare_dense(self.flat.tables)(self.update, self.grads)


class Rows(NamedTuple):
    """Work on some rows of one contiguous table.

    Attributes:
        update: The step, or the catch-up if there is no step.
        rows: Contiguous int64 ids, all in range, and distinct unless they are only read.
        values: The gradient, or what a read fills. It is contiguous.
        runs: Which values belong to each row, in the modes that add up duplicates.
    """

    mode: Mode
    update: Update
    table: Table
    rows: Tensor | range
    values: Tensor
    runs: grouping.Runs | None = None
    backlog: Backlog | None = None
    min_age: int = 0

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def variant(self) -> Variant:
        table, aligned = self.table, is_aligned([*self.table.tensors, self.values])
        tape, stamped = self._whole_update().tape, self.backlog is not None
        return Variant(
            self.mode, tape, table.dtype, self.values.dtype, table.width, stamped, aligned
        )

    def _whole_update(self) -> Update:
        if self.mode == "update" and self.backlog is not None:
            return chain(self.backlog.catch_up, self.update)
        return self.update

    def launch(self, program: Program) -> None:
        rows, runs, backlog = self.rows, self.runs, self.backlog
        job = [len(rows), self.table.noise]
        job += (0, rows.start) if isinstance(rows, range) else (rows.data_ptr(), 0)
        job += (0, 0) if runs is None else (runs.order.data_ptr(), runs.edges.data_ptr())
        if backlog is None:
            job += [0] * (3 + history.WORDS)
        else:
            past = backlog.history
            stamp = past.following if self.mode == "update" else past.now
            job += (backlog.stamps.data_ptr(), self.min_age, stamp)
            job += history.describe(past, self.device)
        job += (*self.table.addresses(), self.values.data_ptr())
        job += transfer.as_words(self._whole_update().scalars)
        _launch(kernels.over_rows, -(-len(rows) // program.rows), job, program, self.device)

    def run_portably(self) -> None:
        mode, update, table, rows, values, runs, backlog, min_age = self
        if runs is not None:
            ids = rows if isinstance(rows, Tensor) else torch.arange(len(rows), device=self.device)
            groups = grouping.as_portable(ids, runs)
            if mode == "sum":
                table.weights.copy_(portable.sum_duplicates(groups, values))
            else:
                portable.step_rows(update, table, groups, values, backlog)
        elif backlog is None:
            portable.step_dense(update, [(table, values)])
        elif isinstance(rows, range):
            portable.settle_rows(table, backlog, rows, min_age)
        elif mode == "settle":
            portable.settle_rows(table, backlog, Groups(rows, len(rows), None), min_age)
        else:
            portable.read_rows(table, backlog, rows, values)


def is_aligned(tensors: Iterable[Tensor]) -> bool:
    """Tell whether tensors can be moved 16 bytes at a time. A view into a bucket may not be."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def _launch(
    kernel: Any, programs: int, job: Sequence[int], program: Program, device: torch.device
) -> None:
    words = transfer.upload(job, device)
    if DEVICE_TYPE == "cpu":
        with _interpreter, np.errstate(all="ignore"):  # Lanes that are masked off still compute.
            kernel[(programs,)](words, program)
    else:
        with torch.cuda.device(device.index):
            kernel[(programs,)](words, program, **OPTIONS)
