"""Lets a follower of an Adam run hold the weights alone.

Soon after a row was last trained its momentum has died out, and from then on the row only decays.
So the table takes just the decay of each part's steps. The *recent* rows, whose momentum is alive,
are set aside with their state. Each load takes them through its steps, and overwrites them.
"""

import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import Backlog, working_dtype
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.records import IDS, REMOVED, Record
from leanstep._history import History
from leanstep._history.layout import LONGEST_PANEL
from leanstep._rules.adam import ADAM
from leanstep._rules.average import AVERAGE
from leanstep._rules.encoding import Format
from leanstep._rules.recorder import record_catch_up
from leanstep._rules.rule import Idle, Span
from leanstep._rules.sgd import SGD
from leanstep._tables.changes import Skipped
from leanstep._tables.encoded import Encoded
from leanstep._tables.snapshot import catch_up_copies
from leanstep._tables.state import convert

_NAMES = [slot.name for slot in ADAM.slots]

#: Momentum is dead below this share of the root of the second moment. All later steps together
#: then move a weight by ten times this share of the learning rate, at the usual betas.
_DEAD = {torch.float32: 1e-7, torch.float64: 1e-14}

_WEIGHTS_AT_ONCE = 2**17

#: Some parts of a chain, each with a table's record and steps.
_Parts = Sequence[tuple[Part, Record, Sequence[Any]]]


def can_be_set_aside(record: Record, steps: Sequence[Skipped]) -> bool:
    """Tell whether some steps are Adam's, in closed form, and revive no momentum."""
    names = [name for name, _, _ in record.slots if name != AVERAGE.name]
    return names in (_NAMES[:2], _NAMES) and all(
        isinstance(idle, Idle)
        and catch_up is steps[0].catch_up
        and idle.drift is not None
        and idle.span.m <= idle.drift.root_decay
        for idle, catch_up, _ in steps
    )


def decay_of(steps: Sequence[Any]) -> list[Skipped]:
    """Return what some steps do to a row that has no momentum, as one step at most."""
    factor = math.prod(step.effect.span.p for step in steps)
    return [Skipped(Idle(Span(p=factor)), record_catch_up(SGD, ()), 0)] if factor != 1 else []


class Recent:
    """Blocks of ids, weights and state. What exceeds `room` bytes goes to a temporary file."""

    def __init__(self, blocks: Iterable[list[Tensor]], room: int) -> None:
        self._room = room
        self._held: list[list[Tensor]] = []
        self._written: list[list[tuple[Any, ...]]] = []
        self._file: IO[bytes] | None = None
        small, size = [], 0  # Blocks shrink as their rows die, so they are joined.
        for block in blocks:
            small.append(block)
            size += sum(tensor.nbytes for tensor in block)
            if size >= min(room // 4, 2**22):
                self._add(small)
                small, size = [], 0
        if small:
            self._add(small)

    def _add(self, blocks: list[list[Tensor]]) -> None:
        block = list(map(torch.cat, zip(*blocks, strict=True)))
        self._room -= sum(tensor.nbytes for tensor in block)
        if self._room >= 0:
            self._held.append(block)
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._written.append([])
        for array in map(Tensor.numpy, block):
            self._written[-1].append((array.dtype, "c", self._file.tell(), array.shape))
            self._file.write(array.data)
        self._file.flush()

    def __iter__(self) -> Iterator[list[Tensor]]:
        yield from self._held
        for places in self._written:
            yield [torch.from_numpy(np.memmap(self._file, *place)) for place in places]  # type: ignore[arg-type]


def advance(before: Iterable[list[Tensor]], parts: _Parts, table_bytes: int) -> Recent:
    """Return the recent rows after some parts, each with its steps, given those `before` them."""
    return Recent(_advanced(before, parts), max(table_bytes // 32, 2**18))


def _advanced(before: Iterable[list[Tensor]], parts: _Parts) -> Iterator[list[Tensor]]:
    backlog, stamps = _backlog(parts)
    ids, last_listed = _last_listed(parts)
    sources = [before, *(_blocks(part, record) for part, record, _ in parts)]
    for number, (blocks, stamp) in enumerate(zip(sources, stamps, strict=True)):
        for block in blocks:
            own, _, momentum, squares, *_ = block
            excess = momentum.mul(1 / _DEAD[momentum.dtype]).square_().sub_(squares)
            rows = excess.reshape(len(own), -1).amax(1).clamp_(min=0).nonzero()[:, 0]
            places = torch.searchsorted(ids, own[rows], right=True) - 1
            rows = rows[(ids[places] != own[rows]) | (last_listed[places] <= number)]
            if len(rows):
                chosen = [tensor.index_select(0, rows) for tensor in block]
                if backlog is not None:
                    stamped = torch.full(rows.shape, stamp, dtype=torch.int32, device="cpu")
                    catch_up_copies(chosen[1:], None, stamped, backlog)
                yield chosen


def _backlog(parts: _Parts) -> tuple[Backlog | None, list[int]]:
    """Return all the parts' steps, and the stamps of the moments before and after each part."""
    steps, stamps = [step for _, _, own in parts for step in own], [0]
    for _, _, own in parts:
        stamps.append(stamps[-1] + len(own))
    if not steps:
        return None, stamps
    part, record, _ = parts[0]
    history = History(
        max(2 * LONGEST_PANEL, 2 << len(steps).bit_length()),
        double=part.tensors[record.column(0)].dtype is torch.float64,
        averaged=steps[0].effect.decay is not None,
    )
    for step in steps:
        history.advance(step.effect)
    return Backlog(history, steps[0].catch_up), stamps


def _last_listed(parts: _Parts) -> tuple[Tensor, Tensor]:
    """Sort the ids that increments list or remove, each with its part's number, counted from 1."""
    lists = [(torch.zeros(1, dtype=torch.int64, device="cpu"), 0)]
    for number, (part, record, _) in enumerate(parts, 1):
        for name in () if record.whole else (IDS,) if record.rows is not None else (IDS, REMOVED):
            lists += [(ids.clone(), number) for ids in part.read_all(record.key(name))]
    ids, order = torch.cat([ids for ids, _ in lists]).sort(stable=True)
    return ids, torch.cat([torch.full_like(ids, number) for ids, number in lists])[order]


def _blocks(part: Part, record: Record) -> Iterator[list[Tensor]]:
    """Yield a part's ids, with their weights and state in full precision, a few at a time."""
    stored = part.tensors[record.column(0)]
    length = max(1, _WEIGHTS_AT_ONCE // max(1, stored.shape[1:].numel()))
    is_listed = record.rows is None or not record.whole
    keys = [record.column(number) for number in range(len(record.columns))]
    columns = [_pieces(part, key, length) for key in keys + [record.key(IDS)] * is_listed]
    for number, (weights, *rest) in enumerate(zip(*columns, strict=True)):
        ids = (
            rest.pop() if is_listed else number * length + torch.arange(len(weights), device="cpu")
        )
        state = dict(zip(record.state_names, rest, strict=True))
        for held in record.encodings:
            if held.format is not Format.FULL:
                convert(held, Encoded(held.slot, Format.FULL), weights, state)
        weights = weights.to(working_dtype(weights.dtype))
        yield [ids, weights, *(state[name] for name, _, _ in record.slots)]


def _pieces(part: Part, key: str, length: int) -> Iterator[Tensor]:
    """Cut a tensor into pieces of so many rows, whatever its blocks are."""
    held: list[Tensor] = []
    for block in part.read_all(key):
        start = 0
        while start < len(block):
            held.append(block[start : start + length - sum(map(len, held))])
            start += len(held[-1])
            if sum(map(len, held)) == length:
                yield torch.cat(held) if len(held) > 1 else held[0]
                held = []
    if held:
        yield torch.cat(held)
