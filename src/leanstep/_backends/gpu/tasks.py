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
from leanstep._backends.base import Backlog, Bags, Columns, Groups, Selection
from leanstep._backends.gpu import grouping, history, kernels, transfer
from leanstep._backends.gpu.program import TILE, WARPS, KernelSpec, Mode, Variant
from leanstep._history import History, Replay
from leanstep._rules import stored
from leanstep._rules.tape import Update

# Triton's own functions are made for the compiler or for the interpreter when it is first imported,
# and ours when they are. If TRITON_INTERPRET changed in between, neither will work.
_COMPILED = {isinstance(function, triton.JITFunction) for function in (tl.sum, kernels.over_rows)}

#: The kind of device whose memory the kernels can reach, if any.
DEVICE_TYPE = None if len(_COMPILED) > 1 else "cuda" if True in _COMPILED else "cpu"

OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False, "sanitize_overflow": False}

_interpreter = threading.Lock()  # It keeps its state in globals.


def _head(programs: Iterable[int]) -> tuple["array[int]", int]:
    """Return the start of a job, and the size of its launch, given each table's programs."""
    *firsts, total = itertools.accumulate(programs, initial=0)
    return array("q", [len(firsts), *firsts]), total


class Flat:
    """Flat tables that differ only in size, and the part of their dense job that stays the same."""

    def __init__(self, tables: Sequence[Columns]) -> None:
        self.tables = tables
        self._head, self.programs = _head(-(-table.size // TILE) for table in tables)
        self._records = array("q")
        for table in tables:
            self._records.extend((table.size, 0, 0, *table.addresses(), 0))

    def job(self, grads: Sequence[Tensor], update: Update) -> "array[int]":
        records, count = self._records[:], len(self.tables)
        length, end = len(records) // count, len(self._head) + len(records)
        records[1::length] = array("q", [table.noise for table in self.tables])
        records[2::length] = array("q", [end + i * update.stride for i in range(count)])
        records[length - 1 :: length] = array("q", map(Tensor.data_ptr, grads))
        return self._head + records + transfer.as_words(update.scalars)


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
        layout = self.flat.tables[0].layout
        tape = stored.writing(layout.formats, self.update.tape)
        return Variant("dense", tape, layout.dtypes, layout.dtypes[0], 0, False, self.aligned)

    def launch(self, program: KernelSpec) -> None:
        job = self.flat.job(self.grads, self.update)
        _launch(kernels.over_elements, self.flat.programs, job, program, self.device)

    def run_portably(self) -> None:
        portable.step_dense(self.update, self.flat.tables, self.grads)


class Rows(NamedTuple):
    """Work on some rows of contiguous tables that have one layout.

    Attributes:
        update: The step, in the modes that take one.
        rows: Its ids are all in range, and distinct unless they are only read.
        values: For each table, the gradient or what a read fills. It is contiguous.
        runs: Which values belong to each row, in the modes that add up duplicates.
        bags: Its offsets end with the number of ids.
    """

    mode: Mode
    update: Update | None
    tables: Sequence[Columns]
    rows: Selection
    values: Sequence[Tensor]
    runs: grouping.Runs | None = None
    backlog: Backlog | None = None
    min_age: int = 0
    bags: Bags | None = None

    @property
    def device(self) -> torch.device:
        return self.values[0].device

    @property
    def counts(self) -> Sequence[int]:
        if self.bags is not None:
            return [len(self.bags.offsets) - 1]
        return self.rows.counts if isinstance(self.rows, Groups) else list(map(len, self.rows))

    @property
    def variant(self) -> Variant:
        layout, backlog, replaying = self.tables[0].layout, self.backlog, None
        catch_up = backlog and backlog.catch_up
        if self.mode == "sum":
            tape = stored.SUM
        elif self.mode in ("read", "pool"):
            pooling = (
                "" if self.bags is None else "sum" if self.bags.weights is None else "weighted"
            )
            tape = stored.reading(layout.formats, catch_up, pooling)
        elif self.update is None and backlog and isinstance(backlog.history, Replay):
            replaying = stored.replaying(layout.formats, backlog.history.tape)
            tape = replaying.pack
        else:
            tapes = filter(None, (catch_up, self.update and self.update.tape))
            tape = stored.writing(layout.formats, *tapes)
        aligned = is_aligned([*(t for table in self.tables for t in table.tensors), *self.values])
        fixed = (layout.dtypes, self.values[0].dtype, layout.width, backlog is not None, aligned)
        return Variant(self.mode, tape, *fixed, replaying)

    def launch(self, program: KernelSpec) -> None:
        rows, runs, bags, counts = self.rows, self.runs, self.bags, self.counts
        job, programs = _head(-(-count // program.rows) for count in counts)
        end = len(job) + len(counts) * (kernels.ROW_FIELDS + len(program.stored))
        past, stamp = self.backlog and self.backlog.history, 0
        scalars, stride = ((), 0) if self.update is None else self.update[1:]
        if self.mode == "replay" and isinstance(past, Replay):
            scalars = past.scalars()[::-1].ravel().tolist()
        tail = transfer.as_words(scalars)
        if past is not None:
            stamp = past.following if self.mode == "update" else past.now
        if isinstance(past, History):
            tail.extend(history.describe(past, self.device))
        for i, (table, values) in enumerate(zip(self.tables, self.values, strict=True)):
            first, words = rows.starts[i] if isinstance(rows, Groups) else 0, end + len(scalars)
            if isinstance(past, Replay):
                words = end + len(tail)
                tail.extend((past.size - 1, past.scalars().shape[1]))
                tail.extend(past.keys(table.seed)[::-1].tolist() if self.mode == "replay" else ())
            job.extend((counts[i], table.noise, end + i * stride))
            if isinstance(rows, Groups):
                job.extend((rows.listed.data_ptr() + 8 * first, 0))
            else:
                job.extend((0, rows[i].start))
            if runs is not None:
                job.extend((runs.order.data_ptr(), runs.edges.data_ptr() + 8 * first, 0))
            else:
                job.extend((0, *(0 if t is None else t.data_ptr() for t in bags or (None, None))))
            job.extend((0 if past is None else table.stamps.data_ptr(), self.min_age, stamp, words))
            job.extend((*table.addresses(), values.data_ptr()))
        kernel = kernels.over_bags if self.mode == "pool" else kernels.over_rows
        _launch(kernel, programs, job + tail, program, self.device)

    def run_portably(self) -> None:
        mode, update, tables, rows, values, runs, backlog, min_age, bags = self
        if runs is not None:
            sums = grouping.sum_portably(runs, values[0])
            if update is None or not isinstance(rows, Groups):
                tables[0].weights.copy_(sums)
                return
            in_order = [torch.arange(count, device=self.device) for count in rows.counts]
            parts = sums.split(list(rows.counts))
            portable.step_rows(update, tables, rows._replace(plan=in_order), parts, backlog)
        elif update is not None:
            portable.step_dense(update, tables, values)
        elif mode in ("catch_up", "replay") and backlog is not None:
            portable.catch_up_rows(tables, backlog, rows, min_age)
        elif bags is not None and isinstance(rows, Groups):
            bags = bags._replace(offsets=bags.offsets[:-1])
            portable.pool_rows(tables[0], backlog, rows.listed, bags, values[0])
        elif isinstance(rows, Groups):
            portable.read_rows(tables[0], backlog, rows.listed, values[0])


def is_aligned(tensors: Iterable[Tensor]) -> bool:
    """Tell whether tensors can be moved 16 bytes at a time. A view into a bucket may not be."""
    return not any(tensor.data_ptr() % 16 for tensor in tensors)


def _launch(
    kernel: Any, programs: int, job: Sequence[int], program: KernelSpec, device: torch.device
) -> None:
    words = transfer.upload(job, device)
    if DEVICE_TYPE == "cpu":
        with _interpreter, np.errstate(all="ignore"):  # Lanes that are masked off still compute.
            kernel[(programs,)](words, program)
    else:
        with torch.cuda.device(device.index):
            kernel[(programs,)](words, program, **OPTIONS)
