"""The tables of a collection that are keyed by raw ids."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._torch import eager
from leanstep.nn._batches import joined_offsets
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
            index.initialize(index.distribution)

    @eager
    def forward(self, inputs: Inputs) -> dict[int, Tensor]:
        """Return the result of each feature that reads these tables, by its column."""
        if isinstance(inputs, Tensor):
            inputs = list(map(Field, inputs.unbind(1)))
        elif any(inputs[column].offsets is not None for column in self._modes):
            numbers = torch.arange(len(self._modes), device=inputs[0].ids.device)
            joined_offsets([inputs[column] for column in self._modes], numbers, self._label)
        results = {}
        for name, columns in self._readers.items():
            table = self.table(name)
            fields = [_prepared(table, inputs[c], self._modes[c]) for c in columns]
            # One call, so that an id which is admitted has its row in all of the features.
            rows = table(torch.cat([field.ids.flatten() for field in fields]))
            parts = rows.split([field.ids.numel() for field in fields])
            for column, field, part in zip(columns, fields, parts, strict=True):
                results[column] = _pooled(part, field, self._modes[column])
        return results


def _make(name: str, config: TableConfig, device: Any, dtype: Any) -> DynamicEmbedding:
    options = {"padding_idx": config.padding_idx, **config.dynamic_options}
    try:
        table = DynamicEmbedding(config.width, device=device, dtype=dtype, **options)
    except (TypeError, ValueError) as error:
        refuse(f"in the table {name!r}, {str(error).partition(': ')[2].rstrip('.')}", type(error))
    table._name = name
    return table


def _prepared(table: DynamicEmbedding, field: Field, mode: str | None) -> Field:
    """Return a field whose ids are 1-d beside offsets, or else need no pooling."""
    ids, offsets, weights = field
    if mode is None or (ids.dim() == 1 and offsets is None and weights is None):
        return Field(ids.long())
    if offsets is None:
        offsets = torch.arange(len(ids), device=ids.device) * ids.shape[1:].numel()
    weights = None if weights is None else weights.flatten().to(table.weight.dtype)
    return Field(*table._without_padding(ids.flatten().long(), offsets.long(), weights))


def _pooled(rows: Tensor, field: Field, mode: str) -> Tensor:
    """Pool a row for each of a field's ids."""
    if field.offsets is None:
        return rows.unflatten(0, field.ids.shape)
    places = torch.arange(len(rows), device=rows.device)
    return F.embedding_bag(places, rows, field.offsets, mode=mode, per_sample_weights=field.weights)
