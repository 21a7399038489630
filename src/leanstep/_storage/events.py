"""What has happened to all the rows of an offloaded table, and how a row makes up for it.

Nothing is ever done to every row on disk. It is listed as an *event*, and a row goes through the
events that it has missed when it is next read. A row that was never touched has missed them all,
beginning with the one that reads it from the source.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import Backlog, Columns
from leanstep._rules.stored import Formats
from leanstep._storage.files import Bytes
from leanstep._storage.id_map import Int64s
from leanstep._storage.source import Source


@dataclass(frozen=True, eq=False)
class Field:
    """One row's part of the weights, or of a piece of state."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @torch.inference_mode(False)
    def tensor(self, rows: Bytes) -> Tensor:
        """View contiguous rows of bytes as this field."""
        if not len(rows):
            return torch.empty((0, *self.shape), dtype=self.dtype, device="cpu")
        return torch.from_numpy(rows).view(self.dtype).view(len(rows), *self.shape)


class Rows(NamedTuple):
    """Copies of some rows: their distinct `numbers`, their fields and their stamps."""

    numbers: Int64s
    fields: dict[Field, Bytes]
    stamps: NDArray[np.int32]

    @classmethod
    def blank(cls, numbers: Int64s, fields: Iterable[Field]) -> "Rows":
        arrays = {field: np.zeros((len(numbers), field.size), np.uint8) for field in fields}
        return cls(numbers, arrays, np.zeros(len(numbers), np.int32))

    def columns(self, fields: Sequence[Field], formats: Formats) -> Columns:
        """Return some fields as kernels take them. The first is the weights."""
        weights, *slots = (field.tensor(self.fields[field]) for field in fields)
        columns = Columns(weights, slots, formats)
        with torch.inference_mode(False):
            columns.stamps, columns.numbers = map(torch.from_numpy, (self.stamps, self.numbers))
        return columns

    def put(self, places: Any, other: "Rows", chosen: Any = slice(None)) -> None:
        """Copy the `chosen` of some other rows over those at `places`."""
        for field in self.fields.keys() & other.fields.keys():
            self.fields[field][places] = other.fields[field][chosen]
        self.stamps[places] = other.stamps[chosen]


class Assign(NamedTuple):
    """In every row, a field takes the `value` of another, or one fixed value, or a source's."""

    target: Field
    value: Field | Tensor | Source

    def needs(self, wanted: set[Field]) -> set[Field] | None:
        """Return the fields needed before it for those `wanted` after, or None if it is moot."""
        if self.target not in wanted:
            return None
        return wanted - {self.target} | ({self.value} if isinstance(self.value, Field) else set())

    def apply(self, rows: Rows, count: int) -> None:
        """Change the first `count` rows."""
        value, target = self.value, self.target.tensor(rows.fields[self.target][:count])
        if isinstance(value, Source):
            order = np.argsort(rows.numbers[:count])
            known = order[rows.numbers[order] < value.shape[0]]  # The table may have grown.
            target.zero_()
            if len(known):
                target[torch.from_numpy(known)] = value.read(rows.numbers[known]).to(target.dtype)
        elif isinstance(value, Field):
            target.copy_(value.tensor(rows.fields[value][:count]))
        else:
            target.copy_(value)


class CatchUp(NamedTuple):
    """Every row takes the steps of a `backlog` that came after its stamp.

    Attributes:
        seed, noise: As in `Columns`.
        steps: The same steps as a checkpoint stores them, if one will need them.
    """

    fields: tuple[Field, ...]
    formats: Formats
    backlog: Backlog
    seed: int
    noise: int
    steps: Any = None

    def needs(self, wanted: set[Field]) -> set[Field] | None:
        return None if wanted.isdisjoint(self.fields) else wanted | set(self.fields)

    def apply(self, rows: Rows, count: int) -> None:
        columns = rows.columns(self.fields, self.formats)
        columns.seed, columns.noise = self.seed, self.noise
        _backends.select(columns, by_row=True).catch_up_rows(
            [columns], self.backlog, [range(count)]
        )
        rows.stamps[:count] = 0


class ClearStamps:
    """What is left of a `CatchUp` whose fields have all been overwritten or dropped since."""

    def needs(self, wanted: set[Field]) -> None:
        return None

    def apply(self, rows: Rows, count: int) -> None:
        rows.stamps[:count] = 0


Event = Assign | CatchUp | ClearStamps


def needed(
    events: Mapping[int, Event], wanted: Collection[Field]
) -> tuple[dict[int, Event], set[Field]]:
    """Return the numbered events that matter to some fields' values, and the fields they use."""
    fields, used, kept = set(wanted), set(wanted), list[tuple[int, Event]]()
    for number, event in reversed([*events.items()]):
        if (before := event.needs(fields)) is not None:
            kept.append((number, event))
            used |= (fields := before)
        elif not isinstance(event, Assign) and not (kept and type(kept[-1][1]) is ClearStamps):
            kept.append((number, ClearStamps()))
    return dict(reversed(kept)), used


@torch.no_grad()
def bring_up_to_date(rows: Rows, seen: Int64s, events: Mapping[int, Event]) -> None:
    """Take rows through the events that they have missed. `seen` counts the others, ascending."""
    counts = np.searchsorted(seen, list(events), side="right").tolist()
    for event, count in zip(events.values(), counts, strict=True):
        if count:
            event.apply(rows, count)
