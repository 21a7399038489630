"""A table's rows as they were at one moment, while the table goes on changing."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends import memory
from leanstep._backends.base import Backlog, Columns
from leanstep._rules.stored import Formats
from leanstep._tables.lock import LOCK

_COPIED_AT_ONCE = 2**20  # bytes. Steps and lookups wait for one such copy at most.

_UNCHANGED, _UNWANTED = 0, -1  # Any other place is a kept row's position, plus 1.


def catch_up_copies(
    tensors: Sequence[Tensor], formats: Formats | None, stamps: Tensor, backlog: Backlog
) -> None:
    """Take copies of some rows, with their state and stamps, through the steps that they missed."""
    columns = Columns(tensors[0], tensors[1:], formats)
    columns.stamps = stamps
    _backends.select(columns, by_row=True).catch_up_rows([columns], backlog, [range(columns.rows)])


class Snapshot:
    """Copies a row only when the table is about to change it. Reading it changes no result.

    Args:
        table: A table whose memory is not lent, or else `keep(None)` must follow at once.
        backlogs: The copies of histories that have been made for this moment, by cohort.
    """

    def __init__(self, table: Any, backlogs: dict[Any, Backlog]) -> None:
        self._table, self._backlog, self._has_stepped = table, None, False
        if (backlog := table.backlog) is not None:
            if table.cohort not in backlogs:
                backlogs[table.cohort] = backlog._replace(history=backlog.history.copy())
            self._backlog = backlogs[table.cohort]
        columns = table.columns
        self._rows, self._rounding = columns.rows, (columns.seed, columns.noise)
        self._places = memory.zeros((self._rows,), torch.int32, table.device)
        self._likes = [tensor.new_empty((0, *tensor.shape[1:])) for tensor in columns.tensors]
        row_bytes = sum(like.shape[1:].numel() * like.itemsize for like in self._likes)
        self._block = max(1, _COPIED_AT_ONCE // max(1, row_bytes))
        self._kept: list[Tensor] = []
        self._count = 0
        table.snapshot = self

    @torch.inference_mode()
    def keep(self, rows: Tensor | None) -> None:
        """Call this under the lock, before some rows change. None stands for all of them."""
        if rows is None:
            for start in range(0, self._rows, self._block):
                self.keep(torch.arange(start, start + self._block, device=self._places.device))
            self._detach()
            return
        rows = rows[rows < self._rows]
        rows = rows[self._places[rows] == _UNCHANGED].unique()
        if not len(rows):
            return
        self._kept = (
            self._kept
            or [  # Only the pages that get written take up memory.
                like.new_empty((self._rows, *like.shape[1:]), device="cpu") for like in self._likes
            ]
        )
        start, stop = self._count, self._count + len(rows)
        for kept, values in zip(self._kept, self._read(rows), strict=True):
            kept[start:stop] = values
        self._places[rows] = torch.arange(start + 1, stop + 1).to(self._places)
        self._count = stop

    def before_step(self, rows: Tensor) -> None:
        self.keep(rows)
        self._has_stepped = True

    def before_catch_up(self, rows: Tensor | None) -> None:
        """Like `keep`. Until the next step, catching up only does what `export` would have to."""
        if self._has_stepped:
            self.keep(rows)
        elif rows is None:
            self._backlog = None

    def _read(self, rows: Tensor) -> list[Tensor]:
        """Return rows that haven't changed, brought up to the snapshot's moment."""
        live, backend = self._table.columns, self._table.backend
        copies = [tensor.index_select(0, rows) for tensor in live.tensors]
        if self._backlog is None:
            return copies
        stamps = live.stamps[rows]
        if live.seed_source is None:
            catch_up_copies(copies, live.layout.formats[1:], stamps, self._backlog)
            return copies
        # Stochastic rounding depends on a row's place, so it is caught up there, and put back.
        columns = copy.copy(live)
        columns.prepared, (columns.seed, columns.noise) = None, self._rounding
        backend.catch_up_rows([columns], self._backlog, backend.group("save", [rows], [live.rows]))
        current = [tensor.index_select(0, rows) for tensor in live.tensors]
        for tensor, values in zip((*live.tensors, live.stamps), (*copies, stamps), strict=True):
            tensor.index_copy_(0, rows, values)
        return current

    @torch.inference_mode()
    def narrow(self, rows: Tensor) -> None:
        """Stop keeping any row but these."""
        with LOCK:
            places = self._places[rows]
            self._places.fill_(_UNWANTED)[rows] = places

    @torch.inference_mode()
    def export(self, rows: Tensor) -> list[Tensor]:
        """Like `Table.export` at the snapshot's moment. Each row can be had once."""
        found = [like.new_empty((len(rows), *like.shape[1:])) for like in self._likes]
        for own, *outs in zip(*(t.split(self._block) for t in (rows, *found)), strict=True):
            with LOCK:
                places = self._places[own]
                self._places[own] = _UNWANTED
                kept, rest = (places > 0).nonzero()[:, 0], (places <= 0).nonzero()[:, 0]
                unchanged = self._read(own[rest]) if len(rest) else self._likes
            for number, out in enumerate(outs):
                out.index_copy_(0, rest, unchanged[number])
                if len(kept):
                    out[kept] = self._kept[number][places[kept].cpu() - 1].to(out.device)
        return found

    def _detach(self) -> None:
        if self._table.snapshot is self:
            self._table.snapshot = None

    def close(self) -> None:
        with LOCK:
            self._detach()
            self._kept, self._backlog = [], None
