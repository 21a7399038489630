"""The tables of a model that is being saved: which rows each has to write, and writing them."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.base import FLOATS
from leanstep._checkpoint import compaction, origins, records, tensors, watching, whole_saves
from leanstep._checkpoint.compaction import Estimate
from leanstep._checkpoint.contents import ModelContents
from leanstep._checkpoint.records import Record, SavedAs
from leanstep._checkpoint.tensors import Entry
from leanstep._checkpoint.writer import Writer
from leanstep._storage.id_map import distinct
from leanstep._tables import schedule
from leanstep._tables.binding import TableBinding
from leanstep._tables.cached import CachedTable
from leanstep._tables.changes import Journal
from leanstep._tables.snapshot import Snapshot
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight, own, reclaim, storage_for
from leanstep.distributed import _group
from leanstep.optim import Optimizer


class Report(NamedTuple):
    """What a rank tells the others of its share of a table."""

    rows: int  # that are in use
    changed: int | None  # None if it doesn't know which
    schedule: int = 0  # a checksum
    other_bytes: int = 0  # of a dynamic table's waiting ids
    other_changed_bytes: int = 0
    origin: int | None = None  # a checksum, if only its touched rows need be written


class Outgoing:
    """A table that is being saved.

    Attributes:
        keys: Those of its weights in the checkpoint. Tied weights have several.
        record: What the index is to say of it.
        journal: Its changes since its last incremental save, if they are known.
        why_whole: What keeps this save from writing only those, if anything does.
    """

    def __init__(
        self,
        param: Tensor,
        table: Table,
        contents: ModelContents,
        binding: TableBinding | None,
        *,
        incremental: bool,
    ) -> None:
        """`binding` is that of the optimizer which is being saved, if that trains the table."""
        self.param, self.table, self.name = param, table, contents.names[param]
        self.keys = contents.keys_of[param]
        self.layout, self.dynamic = contents.layouts.get(param), contents.dynamic.get(self.keys[0])
        self.is_sharded = self.dynamic._is_sharded if self.dynamic else self.layout is not None
        self.is_optimizers = binding is not None
        self.schedule: schedule.Schedule | None = None
        self._changed = torch.empty(0)
        self._snapshot: Snapshot | None = None
        self._next_journal: Journal | None = None
        self._rows, self._clock = table.shape[0], 0
        if self.dynamic:  # Asking for its vocabulary has it drop its idle ids.
            vocabulary = self.dynamic._index.vocabulary
            admitted, self._clock = vocabulary.admitted, vocabulary.clock
            self._rows, self._waiting = len(admitted), torch.from_numpy(vocabulary.list_waiting())
            self._keys = admitted.ids[: admitted.top], admitted.last_used[: admitted.top]
        changes = watching.changes_of(table) if incremental and not table.shows_average else None
        self.journal = changes if isinstance(changes, Journal) else None
        self.why_whole = None if self.journal else table.why_unknown or whole_saves.LOADED

        # Before the first step there is no telling whether rows will move by themselves.
        trainer: Any = table.state.is_in_use()
        has_moved = table.cohort is not None or bool(self.journal and self.journal.steps)
        moves = incremental and (has_moved or not (trainer and trainer.count.value))
        encodings = table.state.encodings if moves or self.is_optimizers else []
        prefix = "optimizer" if self.is_optimizers else "state"
        slots = table.state.columns if encodings else ()
        self.record = Record(
            [self.keys[0], *(f"{prefix}.{self.name}.{slot}" for slot in slots)],
            records.describe_slots(encodings),
            None if self.dynamic else contents.entries[self.keys[0]].shape[0],
            self.is_optimizers,
            moves,
            0 if table.state.seed is None else int(table.state.seed),
        )
        self._columns: Sequence[Tensor] = table.columns.tensors[: len(self.record.columns)]
        self._origin: Tensor | None = None
        if isinstance(table, CachedTable):
            self._columns = watching.tensors_of(table)[: len(self._columns)]
            if table.fingerprint is not None:
                table.check_lent_memory()
                self._origin = origins.encode(table, len(self._columns))
                self._touched = torch.from_numpy(table.cache.touched_rows())
                self._rows = len(self._touched)
                self.record = self.record._replace(source=table.fingerprint)
        self._row_bytes = sum(
            column.shape[1:].numel() * column.itemsize for column in self._columns
        )

    def entries(self) -> dict[str, Entry]:
        """Return the columns of a table of fixed size. Their rows may be behind."""
        pairs = zip(self.record.columns, self._columns, strict=True)
        return {} if self.dynamic else {key: Entry(column, self.layout) for key, column in pairs}

    def _saved_as(self) -> SavedAs:
        return SavedAs(self.keys, (torch.Size(self.table.row_shape), self.table.dtype), self.record)

    def restart(self) -> None:
        """Record the changes from now on, for the save after this one."""
        if not self.table.shows_average:  # The trained weights would come back unseen.
            self._next_journal = Journal(self.table.columns, "", self._clock, None)
            self._next_journal.is_as_loaded = False
            watching.watch(self.param, self.table, self._next_journal)

    def freeze(self, backlogs: dict[Any, Any]) -> None:
        """From now on, go by the table as it is at this moment."""
        if self.dynamic:
            self._keys = self._keys[0].copy(), self._keys[1].copy()
        self._snapshot = Snapshot(self.table, backlogs)
        if self.table.lent and reclaim(self.table, [self.param]) is not None:
            self.table.keep(None)

    def finish(self, part: str | None) -> None:
        """End the save, which has published `part`, or else has failed."""
        self._close()
        if (journal := self._next_journal) is None or self.table.changes is not journal:
            return
        if part is not None:
            journal.since, journal.saved_as = part, self._saved_as()
        elif self.journal is not None:
            journal.prepend(self.journal, self.table.columns)
        else:
            self.table.forget_changes("the save before failed")

    def report(self, last_part: str | None) -> Report:
        """Find what has changed since the chain's last part."""
        journal, waiting = self.journal, self._waiting.nbytes if self.dynamic else 0
        origin = None if self._origin is None else zlib.crc32(self._origin.numpy().data)
        if journal is not None and journal.since != last_part:
            self.why_whole = whole_saves.ELSEWHERE
        elif journal is not None and not self._saved_as().is_like(journal.saved_as):
            self.why_whole = whole_saves.UNLIKE
        if journal is None or self.why_whole:
            return Report(self._rows, None, 0, waiting, 0, origin)
        self._changed, other = journal.rows(), 0
        if self.dynamic:  # A lookup changes an id's time, even if no step follows.
            times = self._keys[1]
            rows = distinct(self._changed.numpy(), np.flatnonzero(times > journal.clock))
            rows = rows[rows < len(times)]
            self._changed = torch.from_numpy(rows[times[rows] > 0])
            other = self._waiting_since(journal.clock).nbytes
            other += sum(ids.nbytes for ids in journal.removals)
        self.schedule = schedule.encode(journal.steps) if journal.steps else None
        checksum = self.schedule.checksum() if self.schedule else 0
        return Report(self._rows, len(self._changed), checksum, waiting, other, origin)

    def _waiting_since(self, clock: int) -> Tensor:
        return self._waiting[self._waiting[:, 2] > clock]

    def _shares(self, reports: list[Report]) -> list[Report]:
        return reports if self.is_sharded else reports[:1]

    def size(self, reports: list[Report]) -> compaction.Size:
        rows, width = sum(report.rows for report in self._shares(reports)), self.table.columns.width
        return compaction.Size(rows, width, len(self._columns), self._row_bytes)

    def estimate(self, reports: list[Report]) -> tuple[Estimate, Estimate | None]:
        """Return the cost of writing it whole, and of writing its changes if that can be done."""
        if len({report.origin for report in self._shares(reports)}) > 1:  # They hold one for all.
            self.record = self.record._replace(source=None)
        table, shares, lists = self.size(reports), self._shares(reports), 2 if self.dynamic else 1
        size = table.rows * (self._row_bytes + 8 * lists * self.record.is_listed)
        size += sum(report.other_bytes for report in shares)
        whole = Estimate(size, len(self._columns), size)
        if any(r.changed is None or r.schedule != reports[0].schedule for r in reports):
            self.why_whole = self.why_whole or whole_saves.OTHER_RANK
            return whole, None
        assert self.journal is not None
        counts, row_bytes = [report.changed or 0 for report in shares], self._row_bytes + 8 * lists
        blocks = sum(len(tensors.cut_list(n, n * row_bytes)) for n in counts)
        size = sum(counts) * row_bytes + sum(report.other_changed_bytes for report in shares)
        blocks = blocks * (table.columns + lists) + 3 * len(shares) * bool(self.dynamic) + 1
        work = compaction.listed_rows(table, sum(counts), size, blocks)
        if self.schedule is not None:
            size += self.schedule.steps.nbytes + len(self.schedule.describe())
            work += compaction.catching_up(table, self.journal.steps, len(reports))
        if size >= whole.nbytes:
            self.note_too_costly()
        return whole, Estimate(size, blocks, work) if size < whole.nbytes else None

    def note_too_costly(self) -> None:
        is_replayed = self.journal and any(step.catch_up is None for step in self.journal.steps)
        self.why_whole = whole_saves.REPLAYED if is_replayed else whole_saves.TOO_MANY

    def write_as_increment(self) -> None:
        assert self.journal is not None
        moves = self.record.moves or self.journal.saved_as.record.moves  # A load redoes all parts.
        self.record = self.record._replace(whole=False, moves=moves)
        if self._snapshot is not None:
            self._snapshot.narrow(self._changed)

    @property
    def is_copied(self) -> bool:
        """Whether its rows can be had only as copies: from a snapshot, or from disk."""
        return self._snapshot is not None or self.table.storage.on_disk

    def _export(self, rows: Tensor) -> list[Tensor]:
        return (self._snapshot or self.table).export(rows)[: len(self._columns)]

    def write_rows(self, writer: Writer) -> None:
        """Write what needs no other rank: the rows, if they are listed."""
        if not self.is_copied:  # Every replica does so, and so rounds alike.
            self.table.make_current(None if self.record.whole else self._changed, None)
        if self.record.is_listed:
            self._write_listed(writer)
            self._close()

    def _close(self) -> None:
        if self._snapshot is not None:
            self._snapshot.close()

    def write_copies(self, writer: Writer) -> None:
        """Write all rows as `tensors.write` would, a block a rank. Every rank must call this."""
        (rank, ranks), length = _group.position(), self.record.rows or 0
        blocks = tensors.cut_list(length, length * self._row_bytes)

        def add(block: range | None, columns: Sequence[Tensor] | None) -> None:
            if block is not None:
                columns = columns or self._export(self._ids(block.start, block.stop))
                for key, values in zip(self.record.columns, columns, strict=True):
                    writer.add(key, values, block.start)

        for first in range(0, len(blocks), ranks):
            turn, columns = blocks[first : first + ranks], None
            if self.layout is not None:  # A turn is laid out like a small table of its own.
                start, layout = turn[0].start, self.layout
                small = layout._replace(rows=turn[-1].stop - start)
                rows = self._ids(start // ranks, start // ranks + small.own_rows)
                within = [range(block.start - start, block.stop - start) for block in turn]
                own_rows = _group.together("save", self._export, rows)
                columns = [next(small.gather_blocks("save", own, within)) for own in own_rows]
            _group.together("save", add, turn[rank] if rank < len(turn) else None, columns)
        self._close()

    def _ids(self, start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=self.table.device)

    def _write_listed(self, writer: Writer) -> None:
        """Write the changed rows, or all that a dynamic table has or its source hasn't."""
        record, journal = self.record, None if self.record.whole else self.journal
        if not self.is_sharded and _group.position()[0] != 0:
            return
        if journal is not None:
            rows = self._changed
        elif self.dynamic is not None:
            rows = torch.from_numpy(np.flatnonzero(self._keys[1]))
        else:
            rows = self._touched
            if _group.position()[0] == 0 and self._origin is not None:
                writer.add(record.key(records.ORIGIN), self._origin)
        for block in tensors.cut_list(len(rows), len(rows) * (self._row_bytes + 16)):
            chosen = rows[block.start : block.stop]
            for name, values in self._identify(chosen):
                writer.add(record.key(name), values)
            for number, values in enumerate(self._export(chosen)):
                writer.add(record.column(number), values)
        if self.dynamic is not None:
            waiting = self._waiting_since(journal.clock if journal else 0)
            writer.add(record.key(records.WAITING), waiting)
            writer.add(record.key(records.CLOCK), waiting.new_tensor([self._clock]))
            removals = journal.removals if journal else []
            writer.add(record.key(records.REMOVED), torch.cat([rows[:0], *removals]))

    def _identify(self, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self.dynamic is not None:
            for name, values in zip((records.IDS, records.LAST_USED), self._keys, strict=True):
                yield name, torch.from_numpy(values[rows.numpy()])
        elif self.layout is not None:
            yield records.IDS, rows * self.layout.ranks + self.layout.rank
        else:
            yield records.IDS, rows


def find_tables(
    contents: ModelContents, optimizers: Sequence[Any], *, incremental: bool, background: bool
) -> list[Outgoing]:
    """List the tables that are to be read by rows."""
    dynamic = {module.weight for module in contents.dynamic.values()}
    known = {
        p for p, is_sparse in contents.embeddings().items() if is_sparse or not p.requires_grad
    }
    others = (o for o in optimizers if not isinstance(getattr(o, "optimizer", o), Optimizer))
    unseen = {p for o in others for g in o.param_groups for p in g["params"] if p.requires_grad}
    tables: dict[Tensor, Table] = {}
    for param in dict.fromkeys(contents.params.values()):
        by_rows = (incremental or background) and (param in known or isinstance(param, Weight))
        by_rows = by_rows and param.dim() > 0 and param.dtype in FLOATS and param not in unseen
        if (by_rows or param in dynamic or storage_for(param).on_disk) and (
            table := own(param)
        ) is not None:
            tables[param] = table
    bindings = watching.bindings_of(optimizers, tables)
    return [
        Outgoing(param, table, contents, bindings.get(id(param)), incremental=incremental)
        for param, table in tables.items()
    ]
