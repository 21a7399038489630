"""The tables of a collection that are keyed by raw ids."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._backends.base import working_dtype
from leanstep._storage.id_map import Int64s, to_array
from leanstep._torch import eager, is_observed
from leanstep.nn import _joint
from leanstep.nn._batches import joined_offsets, positions
from leanstep.nn._config import FeatureConfig, TableConfig, refuse
from leanstep.nn._dynamic import DynamicEmbedding
from leanstep.nn._inputs import Field, Inputs


class RawTables(nn.Module):
    """Holds a `DynamicEmbedding` for each, and serves the features that read them."""

    def __init__(
        self,
        tables: Mapping[str, TableConfig],
        features: Mapping[str, FeatureConfig],
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._keys: dict[str, str] = {}  # each table's name as a submodule
        self._readers: dict[str, list[int]] = {}  # the columns of each table's features
        self._modes: dict[int, Any] = {}
        named = []
        for column, (name, feature) in enumerate(features.items()):
            if tables[feature.table].rows is None:
                self._readers.setdefault(feature.table, []).append(column)
                self._modes[column] = feature.mode
                named.append((name, feature.table))
        self._label = json.dumps(named)
        for name in sorted(self._readers, key=list(tables).index):
            key = name.replace(".", "_")
            while not key or hasattr(self, key):
                key += "_"
            self._keys[name] = key
            self.add_module(key, _make(name, tables[name], device, dtype))

    def table(self, name: str) -> Any:
        return self._modules[self._keys[name]]

    def like(self) -> Tensor:
        """Return a tensor with the device and dtype of the results."""
        table: Any = next(self.children())
        return torch.empty(0, dtype=table.weight.dtype, device=table._device)

    def restart(self) -> None:
        for name in self._keys:
            index = self.table(name)._index
            index.reseed()
            index.initialize(index.distribution)

    @eager
    def forward(
        self, inputs: Inputs, fetched: Mapping[str, Tensor] | None = None
    ) -> list[tuple[list[int], Tensor]]:
        """Return the columns of some features, with their results stacked along dimension 1.

        `fetched` has the results of those `calls` that have been made already.
        """
        tables = {name: self.table(name) for name in self._readers}
        self._check(tables, inputs)
        results, joint = [], dict[tuple[int, torch.dtype], list[str]]()
        is_watched = is_observed()
        for name, table in tables.items():
            if not is_watched and _is_plain(table) and self._has_one_bag(name, inputs):
                joint.setdefault(
                    (table.embedding_dim, table._parameters["weight"].dtype), []
                ).append(name)
            else:
                results += self._call(name, inputs, fetched or {})
        for names in joint.values():
            columns = [self._readers[name][0] for name in names]
            found = self._look_up_jointly([tables[name] for name in names], columns, inputs)
            results.append((columns, found))
        return results

    def _check(self, tables: dict[str, Any], inputs: Inputs) -> None:
        """Find what would be refused after another table had admitted its ids."""
        if isinstance(inputs, list) and any(inputs[c].offsets is not None for c in self._modes):
            numbers = torch.arange(len(self._modes), device=inputs[0].ids.device)
            joined_offsets([inputs[column] for column in self._modes], numbers, self._label)
        for name, table in tables.items():
            admits = isinstance(table, DynamicEmbedding)  # A converted model's tables don't.
            if admits and table._limits.max_rows is not None and len(tables) > 1:
                table._check_room(self._ids(name, inputs))

    def _has_one_bag(self, name: str, inputs: Inputs) -> bool:
        """Tell whether just one feature reads a table, and pools its rows without weights."""
        column, *others = self._readers[name]
        is_weighted = isinstance(inputs, list) and inputs[column].weights is not None
        return not others and self._modes[column] is not None and not is_weighted

    def calls(self, inputs: Inputs) -> dict[str, tuple[Any, Tensor]]:
        """Check a batch, and return each table with the ids that it is to be called with."""
        tables = {name: self.table(name) for name in self._readers}
        self._check(tables, inputs)
        return {name: (table, self._ids(name, inputs)) for name, table in tables.items()}

    def prefetch(self, inputs: Inputs) -> None:
        for name in self._readers:
            self.table(name).prefetch(self._ids(name, inputs))

    def _ids(self, name: str, inputs: Inputs) -> Tensor:
        return torch.cat([_field(inputs, column).ids.flatten() for column in self._readers[name]])

    def _call(self, name: str, inputs: Inputs, fetched: Mapping[str, Tensor]) -> list[Any]:
        """Call a table once, so that an id which it admits has its row in all of the features."""
        table, columns = self.table(name), self._readers[name]
        fields = [_field(inputs, column) for column in columns]
        rows = fetched[name] if name in fetched else table(self._ids(name, inputs))
        parts = rows.split([field.ids.numel() for field in fields])
        return [
            ([column], _pooled(part, field, self._modes[column], table.padding_idx)[:, None])
            for column, field, part in zip(columns, fields, parts, strict=True)
        ]

    def _look_up_jointly(self, tables: list[Any], columns: list[int], inputs: Inputs) -> Tensor:
        bags: list[tuple[Any, Tensor | None]]
        if isinstance(inputs, Tensor) and inputs.dim() == 2:
            by_column = inputs.numpy(force=True).T[columns].astype(np.int64, "C", copy=False)
            bags = [(ids, None) for ids in by_column]
        else:
            bags = [_on_host(t, _field(inputs, c)) for t, c in zip(tables, columns, strict=True)]
        found = _joint.look_up(tables, bags)
        means = [
            (place, offsets.diff(append=offsets.new_full((1,), len(ids))))
            for place, (ids, offsets) in enumerate(bags)
            if offsets is not None and self._modes[columns[place]] == "mean"
        ]
        if means:
            sizes = torch.ones(found.shape[:2], dtype=torch.int64, device="cpu")
            for place, own in means:
                sizes[:, place] = own.clamp_(min=1)
            found = found / sizes[..., None]
        return found.to(tables[0]._device)


def _make(name: str, config: TableConfig, device: Any, dtype: Any) -> DynamicEmbedding:
    options = {"padding_idx": config.padding_idx, **config.dynamic_options}
    try:
        table = DynamicEmbedding(config.width, device=device, dtype=dtype, **options)
    except (TypeError, ValueError) as error:
        refuse(f"in the table {name!r}, {str(error).partition(': ')[2].rstrip('.')}", type(error))
    table._name = name
    return table


def _field(inputs: Inputs, column: int) -> Field:
    return Field(inputs[:, column]) if isinstance(inputs, Tensor) else inputs[column]


def _is_plain(table: Any) -> bool:
    """Tell whether calling a table would do nothing but our own lookup."""
    has_hooks = table._forward_hooks or table._forward_pre_hooks or table._backward_hooks
    is_ours = type(table) is DynamicEmbedding and "forward" not in vars(table)
    return is_ours and not (has_hooks or table._backward_pre_hooks)


def _offsets(field: Field) -> Tensor:
    ids = field.ids
    if field.offsets is not None:
        return field.offsets.long()
    return torch.arange(ids.shape[0], device=ids.device) * math.prod(ids.shape[1:])


def _on_host(table: DynamicEmbedding, field: Field) -> tuple[Int64s, Tensor | None]:
    """Return a field's ids, and unless each sample has one, their offsets."""
    ids, offsets = field.ids.to("cpu", torch.int64), None
    if ids.dim() > 1 or field.offsets is not None:
        ids, offsets, _ = table._without_padding(ids.flatten(), _offsets(field).cpu(), None)
    return to_array(ids), offsets


def _pooled(rows: Tensor, field: Field, mode: Any, padding: int | None) -> Tensor:
    """Pool a row for each of a field's ids. Those of its padding are zeros."""
    ids, offsets, weights = field
    if weights is not None:
        rows = rows * weights.to(rows.dtype).reshape(-1, 1)
    if mode is None or (offsets is None and ids.dim() == 1):
        return rows.unflatten(0, ids.shape)
    counts = torch.ones_like(ids) if padding is None else (ids.long() != padding).long()
    if offsets is None:
        sums, sizes = rows.unflatten(0, ids.shape).sum(1), counts.sum(1)
    else:
        edges = torch.cat([offsets.long(), ids.new_full((1,), ids.shape[0], dtype=torch.int64)])
        samples = positions(edges[1:] - edges[:-1], ids.shape[0])
        wide = rows.to(working_dtype(rows.dtype))
        sums = wide.new_zeros(offsets.shape[0], rows.shape[1])
        sums = sums.scatter_add(0, samples[:, None].expand_as(wide), wide).to(rows.dtype)
        sizes = counts.new_zeros(offsets.shape[0]).scatter_add(0, samples, counts)
    return sums / sizes.clamp(min=1)[:, None] if mode == "mean" else sums
