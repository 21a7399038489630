"""What a part's index says of each table that is saved by rows, and where those rows are.

A table of fixed size that is written whole is stored like any other tensor. Otherwise its rows are
listed: its columns, and the tensors that `Record.key` names, are then cut into the same blocks.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from leanstep._checkpoint import index
from leanstep._checkpoint.index import Part, Stored
from leanstep._checkpoint.manifest import understanding
from leanstep._checkpoint.reader import Extent
from leanstep._rules.encoding import Format
from leanstep._rules.rule import Kind, Slot
from leanstep._tables.encoded import Encoded, stored_names
from leanstep.distributed import _group

_CHANGED = "changed."

#: The tensors beside a table's columns. All but the first are a dynamic table's.
IDS, LAST_USED, REMOVED, WAITING, CLOCK = "ids", "last_used", "removed", "waiting", "clock"


#: Beside the listed rows of a table with a source. See `origins.py`.
ORIGIN = "origin"


class Record(NamedTuple):
    """A table in one part.

    Attributes:
        columns: The keys of its weights, and of each tensor of its state.
        slots: The name, kind and format of each piece of that state.
        rows: How many the table has, or None if it is dynamic.
        is_optimizers: Whether its state is that of the optimizer that was saved.
        moves: Whether steps may change rows that they don't list, which takes the state to redo.
        seed: That of its stochastic rounding.
        whole: Whether the part has all of its rows, or only those that have changed.
        schedule: The number of the schedule that the other rows have gone through, if any.
        source: The fingerprint of the file from which a whole part's unlisted rows come, if any.
    """

    columns: list[str]
    slots: list[list[str]]
    rows: int | None
    is_optimizers: bool
    moves: bool
    seed: int
    whole: bool = True
    schedule: int | None = None
    source: str | None = None

    @property
    def is_listed(self) -> bool:
        """Whether the part has ids for its rows, rather than all of them in order."""
        return self.rows is None or not self.whole or self.source is not None

    @property
    def encodings(self) -> list[Encoded]:
        return [Encoded(Slot(name, Kind[kind]), Format[form]) for name, kind, form in self.slots]

    @property
    def state_names(self) -> list[str]:
        return stored_names(self.encodings)

    def column(self, number: int) -> str:
        """Return the key under which the part has a column's rows."""
        return self.columns[number] if self.whole else _CHANGED + self.columns[number]

    def key(self, name: str) -> str:
        """Return the key of one of the tensors beside the columns."""
        return f"{self.column(0)}.{name}"


class SavedAs(NamedTuple):
    """How a part has a table. An increment can follow only a part that has it alike."""

    keys: list[str]
    row: tuple[torch.Size, torch.dtype]
    record: Record

    def is_like(self, other: "SavedAs") -> bool:
        return self[:2] == other[:2] and self.record[:3] == other.record[:3]


def describe_slots(encodings: list[Encoded]) -> list[list[str]]:
    return [[slot.name, slot.kind.name, form.name] for slot, form in encodings]


def schedule_key(number: int | str) -> str:
    return f"schedule.{number}"


def read(part: Part) -> dict[str, Record]:
    """Return a part's records, by their weights' keys, if its tensors bear them out."""
    with understanding(part.directory / index.NAME):
        return {key: _check(part, Record(**fields)) for key, fields in part.tables.items()}


def _check(part: Part, record: Record) -> Record:
    weights, *state = (part.tensors[record.column(i)] for i in range(len(record.columns)))
    like = torch.empty(weights.shape, dtype=weights.dtype, device="meta")
    needed: dict[str, Any] = {}
    for encoded in record.encodings:
        layouts = zip(encoded.shapes(like), encoded.dtypes(like), strict=True)
        needed |= zip(encoded.names, layouts, strict=True)
    if [needed[name] for name in record.state_names] != [column[:2] for column in state]:
        raise ValueError(f"the state of {record.columns[0]} doesn't fit its weights")
    if record.is_listed:
        lists = [part.tensors[record.key(IDS)]]
        lists += [part.tensors[record.key(LAST_USED)]] if record.rows is None else []
        cuts = {tuple(block.rows for block in t.blocks) for t in (weights, *state, *lists)}
        if len(cuts) > 1 or any(t[:2] != (weights.shape[:1], torch.int64) for t in lists):
            raise ValueError(f"the ids of {record.columns[0]} don't match its rows")
    return record._replace(seed=int(record.seed))


def own_extents(part: Part, extents: list[Extent], sharded: Collection[str]) -> list[Extent]:
    """Leave out the blocks that other ranks read, given the keys of the sharded weights."""
    (rank, ranks), theirs = _group.position(), set[Extent]()
    for key, tensor in part.tensors.items() if sharded else ():
        name = "model." + key.removeprefix(_CHANGED).partition(".")[2]
        weight, _, suffix = name.rpartition(".")
        is_by_row = weight in sharded and suffix not in (REMOVED, WAITING, CLOCK, ORIGIN)
        if (name in sharded or is_by_row) and key != schedule_key(suffix):
            filled = [block.extent for block in tensor.blocks if block.rows]
            theirs |= {*filled} - {*filled[rank::ranks]}
    return [extent for extent in extents if extent not in theirs]


def catalog(part: Part, records: dict[str, Record]) -> dict[str, Stored]:
    """List the model's and the optimizer's tensors, as they are once the chain has been applied.

    That leaves out dynamic tables, whose length is their own affair.
    """
    tensors = {key: t for key, t in part.tensors.items() if not key.startswith(_CHANGED)}
    for key, record in records.items():
        for number, column in [(0, key), *enumerate(record.columns)]:
            shape, dtype, _ = part.tensors[record.column(number)]
            if record.rows is None:
                tensors.pop(column, None)
            else:
                tensors[column] = Stored(torch.Size((record.rows, *shape[1:])), dtype, [])
        for name in (IDS, LAST_USED, REMOVED, WAITING, CLOCK, ORIGIN):
            tensors.pop(record.key(name), None)
    return tensors
