"""The tables of a model that is being loaded: each one's way through the chain of parts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from leanstep._checkpoint import index, moments, origins, records, tensors, watching
from leanstep._checkpoint.chain import Chain
from leanstep._checkpoint.contents import ModelContents, misfit
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.manifest import damaged, understanding
from leanstep._checkpoint.records import Record, SavedAs
from leanstep._checkpoint.tensors import Entry
from leanstep._rules.rule import Kind
from leanstep._storage.events import Assign
from leanstep._tables import offloaded, schedule
from leanstep._tables.binding import TableBinding
from leanstep._tables.cached import CachedTable
from leanstep._tables.changes import Changes, Journal, Skipped
from leanstep._tables.table import Table
from leanstep._tables.weight import storage_for, table_of
from leanstep.distributed import _group
from leanstep.distributed._dynamic import ShardedDynamicTable


class Incoming:
    """A table that is being loaded.

    Attributes:
        record: Its record in the last part.
        kept: The table that is there already, if any.
        follows: Whether that is as an earlier load of this chain left it, and can go on from there.
        first: The number of the first part that it needs.
    """

    def __init__(
        self,
        chain: Chain,
        key: str,
        param: Tensor,
        contents: ModelContents,
        trained: dict[int, TableBinding] | None,
    ) -> None:
        """`trained` has the optimizer's bindings, if that is to get this table's state."""
        self._chain, self._key, self.record = chain, key, chain.records(chain.last)[key]
        self.dynamic, self.is_optimizers = contents.dynamic.get(key), trained is not None
        self.param = param
        self._layout = None if self.dynamic else contents.entries[key].layout
        self._steps: dict[int, list[Skipped]] = {}
        self.follows = self._is_trimmed = False
        self._changes: Any = None
        self._recent: moments.Recent | None = None
        self.first, self._with_state = 0, self.is_optimizers or self.record.moves
        self._binding = None if trained is None else trained.get(id(param))
        table = table_of(param)
        is_another_optimizers = table is not None and table.state.is_in_use() is not self._binding
        is_unbound = self.is_optimizers and self._binding is None
        self.kept = None if is_another_optimizers or is_unbound else table

    def find_position(self) -> int | None:
        """Return the number of the part that the table is equal to, if it is to any."""
        table, names = self.kept, self._chain.names
        changes = None if table is None else table.changes
        if table is None or changes is None or not changes.is_as_loaded:
            return None
        clock = self.dynamic._index.vocabulary.clock if self.dynamic else 0
        if changes.since not in names or changes.clock != clock:
            return None
        is_light = changes.recent is not None and not self.is_optimizers
        if self._with_state and not is_light and not self.can_use(table):
            return None
        intact = watching.changes_of(table) is changes
        return names.index(changes.since) if intact else None

    def plan(self, position: int | None) -> None:
        """Go back along the chain, to the part after `position` or to one that has all its rows."""
        chain, self.first = self._chain, self._chain.last + 1
        while self.first - 1 != position:
            self.first -= 1
            record = chain.records(self.first).get(self._key)
            if record is None or not (record.whole or self.first) or not self._is_like(record):
                fault = f"lacks the rows of {self._key} that the next part builds on"
                raise damaged(chain.part(self.first).directory, fault)
            if record.whole:
                break
        else:
            self.follows, self._changes = True, self.kept and self.kept.changes

    def is_as_planned(self) -> bool:
        """Tell whether the table can still go on from where `plan` found it."""
        if not self.follows or self.kept is None:
            return True
        is_same = table_of(self.param) is self.kept and self.kept.changes is self._changes
        return is_same and bool(self._changes and self._changes.is_as_loaded)

    def _is_like(self, other: Record) -> bool:
        chain, ours = self._chain, self.record
        if (other.columns, other.slots, other.rows) != (ours.columns, ours.slots, ours.rows):
            return False
        a, b = chain.part(self.first).tensors[other.column(0)], self.stored(0)
        fits = other.is_listed or other.rows == a.shape[0]
        return fits and (a.shape[1:], a.dtype) == (b.shape[1:], b.dtype)

    def stored(self, column: int) -> index.Stored:
        return self._chain.part(self._chain.last).tensors[self.record.column(column)]

    def read_schedules(self) -> None:
        """Read and check all that isn't rows, before anything is overwritten."""
        kinds = (Kind.ELEMENT, *(encoded.slot.kind for encoded in self.record.encodings))
        for number in range(self.first, self._chain.last + 1):
            part, which = self._chain.part(number), self._chain.records(number)[self._key].schedule
            if which is not None:
                with understanding(part.directory / index.NAME):
                    steps = torch.cat([*part.read_all(records.schedule_key(which))])
                    encoded = schedule.Schedule(part.schedules[which], steps)
                    self._steps[number] = schedule.decode(encoded, kinds)
        if not self.follows and self._chain.records(self.first)[self._key].source is not None:
            self._read_origin(
                self._chain.part(self.first), self._chain.records(self.first)[self._key]
            )

    def _read_origin(self, part: Part, record: Record) -> None:
        table = offloaded.offloaded_table(self.param)
        if table is None or table.fingerprint != record.source:
            found = "has no source" if not (table and table.fingerprint) else "has another source"
            raise misfit(
                f"the checkpoint has only the trained rows of {self._key}. The others are in the "
                f"source with the fingerprint {record.source!r}, and the table here {found}",
                "Offload it from the same files, in the same shape. leanstep.save_pretrained then "
                "writes a model that needs no source",
            )
        with understanding(part.directory / index.NAME):
            stored = torch.cat([*part.read_all(record.key(records.ORIGIN))])
            self._origin = origins.decode(stored, table.source, len(record.columns))

    def set_moments_aside(self) -> None:
        """Spare a follower the state that moves its rows, where `moments.py` can."""
        before, numbers = (
            self._changes and self._changes.recent,
            range(self.first, self._chain.last + 1),
        )
        is_sharded = self.dynamic._is_sharded if self.dynamic else self._layout is not None
        if self.is_optimizers or not self._with_state or (self.follows and before is None):
            return
        if (is_sharded and _group.has_peers()) or storage_for(self.param).on_disk:
            return
        steps = [self._steps.get(number, []) for number in numbers]
        if not moments.can_be_set_aside(self.record, [step for own in steps for step in own]):
            self._changes = False  # If it has been light so far, the load must start again.
            if self.follows and self.kept is not None:
                self.kept.changes = None
            return
        parts = [
            (self._chain.part(number), self._chain.records(number)[self._key], own)
            for number, own in zip(numbers, steps, strict=True)
        ]
        self._recent = moments.advance(before or (), parts, self.param.nbytes) if parts else before
        self._steps = {number: moments.decay_of(own) for number, own in self._steps.items()}
        self._with_state = False

    def make_room(self) -> None:
        """Grow a dynamic table to the size of a whole part now, in case the disk is full."""
        if self.dynamic is not None and not self.follows:
            record = self._chain.records(self.first)[self._key]
            ids = self._chain.part(self.first).tensors[record.key(records.IDS)].shape[0]
            ranks = _group.position()[1] if self.dynamic._is_sharded else 1
            self.dynamic._index.reserve(self.dynamic.weight, ids // ranks + 1)

    def kept_state(self) -> dict[str, Tensor]:
        assert self._binding is not None
        return dict(zip(self._binding.names, self._binding.tensors[1:], strict=True))

    def can_use(self, table: Table) -> bool:
        """Tell whether a table has just the state that this load needs, in the same formats."""
        needed = self.record.slots if self._with_state else []
        return records.describe_slots(table.state.encodings) == needed

    def prepare(self, state: dict[str, Tensor]) -> Table:
        """Return the table, with the state that it needs as the checkpoint has it.

        Any of that which `state` lacks is added to it.
        """
        record, table = self.record, watching.table_for(self.param)
        with torch.inference_mode(False):  # It is written later, in any mode.
            for encoded in record.encodings if self._with_state else ():
                shapes, dtypes = encoded.shapes(self.param), encoded.dtypes(self.param)
                for name, shape, dtype in zip(encoded.names, shapes, dtypes, strict=True):
                    if table.storage.on_disk and getattr(state.get(name), "dtype", None) != dtype:
                        state[name] = offloaded.zeros_for(self.param, shape, dtype)
                    elif name not in state:
                        state[name] = table.storage.zeros(name, shape, dtype, table.device)
                    state[name] = state[name].to(dtype)
        watching.attach(table, state, record.encodings if self._with_state else ())
        return table

    def apply(self, table: Table) -> None:
        """Take a table through the parts that it needs. Every rank must call this."""
        table.changes, dynamic = None, self.dynamic
        self._binding = self._changes = None
        if table.state.seed is not None and self.record.seed:
            table.state.seed.fill_(self.record.seed)
        for number in range(self.first, self._chain.last + 1):
            part, record = self._chain.part(number), self._chain.records(number)[self._key]
            if not record.is_listed:
                table.flush()
                table.keep(None)
                columns = zip(record.columns, watching.tensors_of(table), strict=False)
                tensors.fill(part, {key: Entry(column, self._layout) for key, column in columns})
                continue
            _group.together("load", self._begin_part, table, number)
            self._read_rows(table, part, record)
            if dynamic is not None:
                _group.together("load", self._read_rest, part, record)
        if self._recent is not None and self.first <= self._chain.last:
            _group.together("load", self._write_recent, table, self._recent)
        if dynamic is not None:
            held = len(dynamic._index.vocabulary.admitted)
            dynamic._trim()
            self._is_trimmed = len(dynamic._index.vocabulary.admitted) < held
        torch.autograd.graph.increment_version(self.param)

    def _write_recent(self, table: Table, recent: moments.Recent) -> None:
        for ids, weights, *_ in recent:
            if self.dynamic is None:
                table.write(ids.to(table.device), [weights])
            else:  # An id may have lost its row to `max_rows`.
                rows = torch.from_numpy(self.dynamic._index.vocabulary.admitted.find(ids.numpy()))
                table.write(rows[rows > 0], [weights[rows > 0]])

    def _begin_part(self, table: Table, number: int) -> None:
        part, record = self._chain.part(number), self._chain.records(number)[self._key]
        if self.dynamic is not None and record.whole:
            self.dynamic._clear()
        elif record.whole and isinstance(table, CachedTable):
            events, fields = vars(self).pop("_origin")
            table.record([*events, *map(Assign, table.fields, fields)])
        elif self.dynamic is not None:
            for ids in part.read_all(record.key(records.REMOVED)):
                self.dynamic._drop(ids)
        table.skip(self._steps.pop(number, []))

    def _read_rest(self, part: Part, record: Record) -> None:
        assert self.dynamic is not None
        clock = torch.cat([*part.read_all(record.key(records.CLOCK))]).max()
        for waiting in part.read_all(record.key(records.WAITING)):
            self.dynamic._set_rest({"clock": clock, "waiting": waiting})

    def _read_rows(self, table: Table, part: Part, record: Record) -> None:
        dynamic, layout = self.dynamic, self._layout
        keys = [record.key(records.IDS), *([record.key(records.LAST_USED)] if dynamic else [])]
        keys += map(record.column, range(len(table.columns.tensors)))

        def write(ids: Tensor, *columns: Tensor) -> None:
            if dynamic is not None:
                table.write(dynamic._place(ids, columns[0]), columns[1:])
            else:
                rows = ids if layout is None else ids // layout.ranks
                table.write(rows.to(table.device), columns)

        def write_all() -> None:
            for number in _filled_blocks(part, keys[0]):
                write(*_read_block(part, keys, number))

        owners: Callable[[Tensor], Tensor] | None = None
        if _group.has_peers() and layout is not None:
            owners = functools.partial(torch.remainder, other=layout.ranks)
        elif _group.has_peers() and isinstance(dynamic, ShardedDynamicTable):
            owners = dynamic._owner_of
        if owners is None:
            _group.together("load", write_all)
        else:
            for block in _routed_blocks(part, keys, owners):
                _group.together("load", write, *block)

    def follow(self, table: Table, keys: list[str]) -> None:
        """Leave the table so that the next load, or the next save, can start from here.

        `keys` are all those that its weights have in the checkpoint.
        """
        since = self._chain.names[-1]
        clock = self.dynamic._index.vocabulary.clock if self.dynamic else 0
        changes = Changes(since, clock, self._recent)
        if (self.is_optimizers or not self.record.slots) and not self._is_trimmed:
            shape, dtype, _ = self.stored(0)
            saved_as = SavedAs(keys, (shape[1:], dtype), self.record)
            changes = Journal(table.columns, since, clock, saved_as)
        watching.watch(self.param, table, changes)


def _read_block(part: Part, keys: list[str], number: int) -> list[Tensor]:
    """Return one block of each of some tensors, or no rows of each if there is no such block."""
    stored = [part.tensors[key] for key in keys]
    if number >= len(stored[0].blocks):
        return [torch.empty((0, *s.shape[1:]), dtype=s.dtype, device="cpu") for s in stored]
    return [part.read(key, s.blocks[number]) for key, s in zip(keys, stored, strict=True)]


def _filled_blocks(part: Part, key: str) -> list[int]:
    return [number for number, block in enumerate(part.tensors[key].blocks) if block.rows]


def _routed_blocks(
    part: Part, keys: list[str], owners_of: Callable[[Tensor], Tensor]
) -> Iterator[list[Tensor]]:
    """Have each rank read one block a turn, and yield the rows that are this rank's own."""
    (rank, ranks), numbers = _group.position(), _filled_blocks(part, keys[0])
    numbers += [len(part.tensors[keys[0]].blocks)] * (-len(numbers) % ranks)
    for number in numbers[rank::ranks]:
        columns = _group.together("load", _read_block, part, keys, number)
        owners = owners_of(columns[0])
        order, give = owners.argsort(stable=True), owners.bincount(minlength=ranks)
        take = _group.all_to_all("load", give, [1] * ranks, [1] * ranks).tolist()
        yield [_group.all_to_all("load", rows[order], give.tolist(), take) for rows in columns]
