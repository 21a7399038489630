"""The tables of a model that is being saved: which rows each has to write, and writing them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep._checkpoint import compaction, records, tensors, watching
from leanstep._checkpoint.compaction import Estimate
from leanstep._checkpoint.contents import ModelContents
from leanstep._checkpoint.records import Record
from leanstep._checkpoint.tensors import Entry
from leanstep._checkpoint.writer import Writer
from leanstep._tables import schedule
from leanstep._tables.binding import TableBinding
from leanstep._tables.changes import Journal
from leanstep._tables.modules import is_table_module, table_weights
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight, own
from leanstep.distributed import _group
from leanstep.optim import Optimizer

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)


class Report(NamedTuple):
    """What a rank tells the others of its share of a table."""

    rows: int  # that are in use
    changed: int | None  # None if it doesn't know which
    schedule: int = 0  # a checksum
    other_bytes: int = 0  # of a dynamic table's waiting ids
    other_changed_bytes: int = 0


class Outgoing:
    """A table that is being saved.

    Attributes:
        keys: Those of its weights in the checkpoint. Tied weights have several.
        record: What the index is to say of it.
        journal: Its changes since the last part of the chain, if they are known.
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
        self.keys = [key for key, other in contents.params.items() if other is param]
        self.layout, self.dynamic = contents.layouts.get(param), contents.dynamic.get(self.keys[0])
        self.is_sharded = self.dynamic._is_sharded if self.dynamic else self.layout is not None
        self.is_optimizers = binding is not None
        self.journal: Journal | None = None
        self.schedule: schedule.Schedule | None = None
        self._changed = torch.empty(0)

        # Before the first step there is no telling whether rows will move by themselves.
        trainer: Any = table.state.is_in_use()
        moves = incremental and (table.cohort is not None or not (trainer and trainer.count.value))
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
        self._columns = table.columns.tensors[: len(self.record.columns)]
        self._row_bytes = sum(
            column.shape[1:].numel() * column.itemsize for column in self._columns
        )

    def entries(self) -> dict[str, Entry]:
        """Return the columns of a table of fixed size. Their rows may be behind."""
        pairs = zip(self.record.columns, self._columns, strict=True)
        return {} if self.dynamic else {key: Entry(column, self.layout) for key, column in pairs}

    def report(self, last_part: str | None) -> Report:
        """Find what has changed since the chain's last part."""
        rows, waiting = self.table.columns.rows, 0
        if self.dynamic:  # Asking for its vocabulary has it drop its idle ids.
            vocabulary = self.dynamic._index.vocabulary
            rows, waiting = len(vocabulary.admitted), 24 * len(vocabulary.waiting)
        changes = self.table.changes
        if not (
            isinstance(changes, Journal)
            and not self.table.shows_average
            and (changes.since, changes.saved_as) == (last_part, self.keys + self.record.columns)
            and watching.changes_of(self.table)
        ):
            return Report(rows, None, 0, waiting)
        self.journal, self._changed, other = changes, changes.rows(), 0
        if self.dynamic:
            self._changed = self.dynamic._rows_to_save(self._changed, since=changes.clock)
            other = self.dynamic._rest(changes.clock)["waiting"].nbytes
            other += sum(ids.nbytes for ids in changes.removals)
        self.schedule = schedule.encode(changes.steps) if changes.steps else None
        checksum = self.schedule.checksum() if self.schedule else 0
        return Report(rows, len(self._changed), checksum, waiting, other)

    def _shares(self, reports: list[Report]) -> list[Report]:
        return reports if self.is_sharded else reports[:1]

    def size(self, reports: list[Report]) -> compaction.Size:
        rows, width = sum(report.rows for report in self._shares(reports)), self.table.columns.width
        return compaction.Size(rows, width, len(self._columns), self._row_bytes)

    def estimate(self, reports: list[Report]) -> tuple[Estimate, Estimate | None]:
        """Return the cost of writing it whole, and of writing its changes if that can be done."""
        table, shares, lists = self.size(reports), self._shares(reports), 2 if self.dynamic else 1
        size = table.rows * (self._row_bytes + 8 * lists * bool(self.dynamic))
        size += sum(report.other_bytes for report in shares)
        whole = Estimate(size, len(self._columns), size)
        if any(r.changed is None or r.schedule != reports[0].schedule for r in reports):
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
        return whole, Estimate(size, blocks, work) if size < whole.nbytes else None

    def write_rows(self, writer: Writer) -> None:
        """Write what isn't in `entries`: the changed rows, or all of a dynamic table's."""
        record, dynamic, table = self.record, self.dynamic, self.table
        if record.whole:
            table.flush()
            if dynamic is None:
                return
            rows = dynamic._live_rows()
        else:
            table.settle(rows := self._changed)  # Every replica does so, and so rounds alike.
        if not self.is_sharded and _group.position()[0] != 0:
            return
        for block in tensors.cut_list(len(rows), len(rows) * (self._row_bytes + 16)):
            chosen = rows[block.start : block.stop]
            for name, values in self._identify(chosen):
                writer.add(record.key(name), values)
            for number, values in enumerate(table.export(chosen)[: len(self._columns)]):
                writer.add(record.column(number), values, copy=False)
        if dynamic is not None:
            journal = None if record.whole else self.journal
            rest = dynamic._rest(journal.clock if journal else 0)
            writer.add(record.key(records.WAITING), rest["waiting"])
            writer.add(record.key(records.CLOCK), rest["clock"][None])
            removals = journal.removals if journal else []
            writer.add(record.key(records.REMOVED), torch.cat([rows[:0], *removals]))

    def _identify(self, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        if self.dynamic is not None:
            yield from zip((records.IDS, records.LAST_USED), self.dynamic._keys(rows), strict=True)
        elif self.layout is not None:
            yield records.IDS, rows * self.layout.ranks + self.layout.rank
        else:
            yield records.IDS, rows

    def restart(self, part: str) -> None:
        """Record the changes from now on, as those since a part that has been published."""
        if self.table.shows_average:  # The trained weights will come back unseen.
            return
        clock = self.dynamic._index.vocabulary.clock if self.dynamic else 0
        journal = Journal(self.table.columns, part, clock, self.keys + self.record.columns)
        watching.watch(self.param, self.table, journal)


def embeddings(model: nn.Module) -> set[Tensor]:
    """Find the parameters whose gradients will be sparse, if they get any."""
    tables = filter(is_table_module, model.modules())
    return {p for t in tables for p in table_weights(t) if t.sparse or not p.requires_grad}


def find_tables(contents: ModelContents, optimizer: Any, *, incremental: bool) -> list[Outgoing]:
    """List the tables that are to be saved by rows."""
    dynamic = {module.weight for module in contents.dynamic.values()}
    known = embeddings(contents.module) if incremental else set()
    theirs = {p for group in optimizer.param_groups for p in group["params"]} if optimizer else ()
    is_ours = isinstance(getattr(optimizer, "optimizer", optimizer), Optimizer)
    tables: dict[Tensor, Table] = {}
    for param in dict.fromkeys(contents.params.values()):
        by_rows = param in known or (incremental and isinstance(param, Weight))
        unseen = not is_ours and param.requires_grad and param in theirs
        by_rows = by_rows and param.dim() > 0 and param.dtype in _DTYPES and not unseen
        if (by_rows or param in dynamic) and (table := own(param)) is not None:
            tables[param] = table
    bindings = watching.bindings_of(optimizer, tables)
    return [
        Outgoing(param, table, contents, bindings.get(id(param)), incremental=incremental)
        for param, table in tables.items()
    ]
