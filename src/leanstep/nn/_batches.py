"""Turns a collection's batch into a few lookups in its parameters, and their results back.

The number of operations here doesn't depend on the number of features.
"""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leanstep._torch import is_observed
from leanstep.nn._config import FeatureConfig, TableConfig
from leanstep.nn._inputs import Field, Inputs
from leanstep.nn._shifts import shift_ids, shift_offsets


class Stack:
    """The tables of one width, which lie end to end in one parameter.

    Attributes:
        firsts: Each table's first row in the parameter.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, int]], width: int) -> None:
        self.width = width
        self.names = [name for name, shape in shapes.items() if shape[1] == width]
        self.rows = [shapes[name][0] for name in self.names]
        self.firsts = [0, *itertools.accumulate(self.rows[:-1])]


class Lookup(NamedTuple):
    """What to read from one of a collection's parameters, as `F.embedding_bag` takes it."""

    key: str  # the parameter's name in `weights`
    ids: Tensor  # row numbers in it, checked
    offsets: Tensor | None
    weights: Tensor | None
    mode: str | None  # None gives each id's row, as `F.embedding` does.
    padding: int | None


class Batch(NamedTuple):
    """A group's lookup, and how its result is laid out."""

    lookup: Lookup
    features: int
    by_feature: bool = False  # whether one feature's bags come first, rather than one sample's
    shapes: list[torch.Size] | None = None  # those of the ids, for sequences that differ in them

    def by_sample(self, found: Tensor) -> Tensor:
        """Shape the lookup's result as `(batch, features, ..., width)`."""
        size = found.shape[0] // self.features
        if self.by_feature:
            return found.unflatten(0, (self.features, size)).transpose(0, 1)
        return found.unflatten(0, (size, self.features))

    def split(self, found: Tensor) -> Sequence[Tensor]:
        """Return each feature's part of the lookup's result."""
        if self.shapes is not None:
            parts = found.split([math.prod(shape) for shape in self.shapes])
            return [p.unflatten(0, shape) for p, shape in zip(parts, self.shapes, strict=True)]
        return [found] if self.features == 1 else self.by_sample(found).unbind(1)


class _Constants(NamedTuple):
    """A number for each of a group's features."""

    firsts: Tensor
    rows: Tensor
    paddings: Tensor
    numbers: Tensor
    columns: Tensor


class Group:
    """The features that one lookup serves: they have one stack and one mode.

    Attributes:
        columns: Each feature's position in the collection.
        padding: The row that stands for the padding of all their tables.
    """

    def __init__(
        self,
        stack: Stack,
        names: list[str],
        features: Mapping[str, FeatureConfig],
        tables: Mapping[str, TableConfig],
    ) -> None:
        self.key, self.mode = str(stack.width), features[names[0]].mode
        self.columns = list(map(list(features).index, names))
        read = [features[name].table for name in names]
        self.label = json.dumps(list(zip(names, read, strict=True)))  # Operators take no lists.
        self._firsts = [stack.firsts[stack.names.index(table)] for table in read]
        self._rows = [tables[table].rows for table in read]
        self._paddings = [
            -1 if (padding := tables[table].padding_idx) is None else first + padding
            for first, table in zip(self._firsts, read, strict=True)
        ]
        distinct = set(self._paddings) - {-1}
        self.padding, self._merges_paddings = min(distinct, default=None), len(distinct) > 1
        self._constants: dict[torch.device, _Constants] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_constants": {}}

    def _constants_on(self, device: torch.device) -> _Constants:
        if is_observed():
            return self._make_constants(device)
        if device not in self._constants:
            with torch.inference_mode(False):
                self._constants[device] = self._make_constants(device)
        return self._constants[device]

    def _make_constants(self, device: torch.device) -> _Constants:
        numbers = list(range(len(self.columns)))
        lists = self._firsts, self._rows, self._paddings, numbers, self.columns
        return _Constants(*(torch.tensor(values, device=device) for values in lists))

    def batch(self, inputs: Inputs, dtype: torch.dtype) -> Batch:
        """Check the values of the group's part of `inputs`, and return its lookup."""
        if isinstance(inputs, Tensor):
            if len(self.columns) < inputs.shape[1]:
                inputs = inputs.index_select(1, self._constants_on(inputs.device).columns)
            return self._from_columns(inputs)
        fields = [inputs[column] for column in self.columns]
        if _are_alike(fields):
            return self._from_columns(torch.stack([field.ids for field in fields], 1))
        return self._from_fields(fields, dtype)

    def _rows_of(self, ids: Tensor, *for_each_id: Tensor) -> Tensor:
        firsts, rows, paddings, numbers = for_each_id
        ids = shift_ids(ids, firsts, rows, numbers, self.label)
        if self.padding is not None and self._merges_paddings:
            return ids.masked_fill(ids == paddings, self.padding)
        return ids

    def _from_columns(self, ids: Tensor) -> Batch:
        constants, shape = list(self._constants_on(ids.device)[:4]), ids.shape
        if ids.dim() > 2:
            ids, constants = ids.flatten(2), [values[:, None] for values in constants]
        ids = self._rows_of(ids, *constants).flatten(0, 1)
        mode: Any = self.mode
        offsets = None
        if mode is None:
            ids = ids.unflatten(1, shape[2:]) if len(shape) > 3 else ids
        elif ids.dim() == 1:
            ids, mode = (ids, None) if self.padding is None else (ids[:, None], mode)
        elif ids.shape[1] == 0:  # Torch takes empty bags only by their offsets.
            ids, offsets = ids.flatten(), ids.new_zeros(ids.shape[0])
        return Batch(Lookup(self.key, ids, offsets, None, mode, self.padding), len(self.columns))

    def _from_fields(self, fields: list[Field], dtype: torch.dtype) -> Batch:
        ids = torch.cat([field.ids.flatten() for field in fields])
        *constants, numbers, _ = self._constants_on(ids.device)
        offsets, counts = joined_offsets(fields, numbers, self.label)
        numbers = positions(counts, ids.shape[0])
        firsts, rows, paddings = constants
        paddings = paddings[numbers] if self._merges_paddings else paddings
        ids = self._rows_of(ids, firsts[numbers], rows[numbers], paddings, numbers)
        if self.mode is None:
            lookup = Lookup(self.key, ids, None, None, None, self.padding)
            return Batch(lookup, len(fields), shapes=[field.ids.shape for field in fields])
        mode: Any = self.mode
        lookup = Lookup(self.key, ids, offsets, _joined_weights(fields, dtype), mode, self.padding)
        return Batch(lookup, len(fields), by_feature=True)


def groups_of(
    stack: Stack, features: Mapping[str, FeatureConfig], tables: Mapping[str, TableConfig]
) -> list[Group]:
    alike: dict[object, list[str]] = {}
    for name, feature in features.items():
        if feature.table in stack.names:
            # A sequence shows its own table's padding row, which no other can stand for.
            is_apart = feature.mode is None and tables[feature.table].padding_idx is not None
            alike.setdefault((feature.mode, feature.table if is_apart else None), []).append(name)
    return [Group(stack, names, features, tables) for names in alike.values()]


def _are_alike(fields: list[Field]) -> bool:
    """Tell whether fields can be the columns of one tensor."""
    if any(field.offsets is not None or field.weights is not None for field in fields):
        return False
    if all(field.ids.dim() == 1 for field in fields):
        return True
    # A recorded graph may be given bags of other sizes.
    return not is_observed() and all(field.ids.shape == fields[0].ids.shape for field in fields)


def joined_offsets(fields: list[Field], numbers: Tensor, label: str) -> tuple[Tensor, Tensor]:
    """Check offsets. Return those of all the fields' ids end to end, and how many ids each has."""
    device, size = numbers.device, fields[0].batch_size
    lengths, sizes = [f.ids.numel() for f in fields], [math.prod(f.ids.shape[1:]) for f in fields]
    counts, bag_sizes = torch.tensor([lengths, sizes], device=device)
    offsets: list[Any] = [field.offsets for field in fields]
    if any(own is None for own in offsets):
        regular = (bag_sizes[:, None] * torch.arange(size, device=device)).unbind()
        offsets = [r if own is None else own for own, r in zip(offsets, regular, strict=True)]
    firsts = counts.cumsum(0) - counts
    return shift_offsets(torch.stack(offsets), firsts, counts, numbers, label).flatten(), counts


def _joined_weights(fields: list[Field], dtype: torch.dtype) -> Tensor | None:
    if all(field.weights is None for field in fields):
        return None
    parts = [
        torch.ones_like(f.ids, dtype=dtype) if f.weights is None else f.weights for f in fields
    ]
    return torch.cat([part.flatten() for part in parts]).to(dtype)


def positions(counts: Tensor, total: int) -> Tensor:
    """Repeat each position in `counts` that many times, in operators that ONNX has too."""
    marks = counts.new_zeros(total + 1).scatter_add(0, counts.cumsum(0), torch.ones_like(counts))
    return marks.cumsum(0)[:-1]
