"""Many embedding tables at the cost of one."""

import contextlib
import json
import operator
import zlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._tables.lock import LOCK
from leanstep._tables.modules import own_tables
from leanstep._tables.offloaded import prefetch_rows
from leanstep._torch import eager
from leanstep.nn import _config, _from_modules, _inputs
from leanstep.nn._batches import Lookup, Stack, groups_of
from leanstep.nn._config import FeatureConfig, TableConfig, refuse
from leanstep.nn._inputs import Ids, Inputs
from leanstep.nn._loaders import Inbox, is_vacancy
from leanstep.nn._raw_tables import RawTables


class EmbeddingCollection(torch.nn.Module):
    """Named tables that are looked up, back-propagated and updated together.

    It gives what an `nn.EmbeddingBag` for each feature would, with their outputs side by side.
    Tables of one width lie end to end in one parameter, `weights[str(width)]`, whose gradient is
    sparse. So a step's overhead goes with the number of distinct widths, and not of tables. Each
    table that is keyed by raw ids is a `DynamicEmbedding` inside it.

    Call it with one of:

    - a `(batch, features)` tensor of ids, with a column for each feature in order;
    - a `(batch, features, bag)` tensor;
    - a mapping from each name to `ids`, `(ids, offsets)` or `(ids, offsets, weights)`, as
      `nn.EmbeddingBag` takes them. Ids alone are `(batch,)` or `(batch, bag)`;
    - TorchRec's `KeyedJaggedTensor`.

    The result is `(batch, sum of the widths)`. An empty bag gives zeros. With `as_dict=True` it is
    a tensor for each feature: `(batch, width)`, or `ids.shape + (width,)` for a sequence.

    Every table takes part in every step, if only with a gradient of zeros. There is no `max_norm`
    or max pooling: for a maximum, make the feature a sequence and pool it yourself. A state dict
    loads only into a collection with the same names, sizes and order. `torch.export` and
    `torch.jit.trace` can record a collection, but `torch.jit.script` can't compile one.

    Args:
        tables: Each table's `(rows, width)` or `TableConfig`, by name. Weights start as N(0, 1).
        features: Each input's table or `FeatureConfig`, by name. By default, one for each table.
        mode: How a bag's rows are pooled: "sum" or "mean". Only "sum" takes weights.
        device: Where the weights live.
        dtype: Their dtype.

    Examples:
        >>> import torch, leanstep
        >>> tables = leanstep.nn.EmbeddingCollection({"user": (1000, 8), "tags": (50, 4)})
        >>> tables(torch.tensor([[3, 7], [999, 0]])).shape
        torch.Size([2, 12])
        >>> tags = torch.tensor([1, 2, 3]), torch.tensor([0, 3])  # Three tags, and then none.
        >>> tables({"user": torch.tensor([3, 999]), "tags": tags})[1, 8:].tolist()
        [0.0, 0.0, 0.0, 0.0]
    """

    sparse = True
    _is_offloaded = False  # If so, its weights stay on the host, and ids may be on any device.

    def __init__(
        self,
        tables: Mapping[str, tuple[int | None, int] | TableConfig],
        *,
        features: Mapping[str, str | FeatureConfig] | None = None,
        mode: Literal["sum", "mean"] = "sum",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.mode = mode
        self._plan(tables, features)
        self.weights = torch.nn.ParameterDict()
        for stack in self._stacks:
            weights = torch.empty(sum(stack.rows), stack.width, device=device, dtype=dtype)
            self.weights[str(stack.width)] = torch.nn.Parameter(weights)
        self._draw_weights()
        if len(self._shapes) < len(self._tables):
            self.raw = RawTables(self._tables, self._features, device, dtype)
        self._open_inbox()
        own_tables(self)

    def _plan(self, tables: Any, features: Any) -> None:
        """Check the configuration, and work out where rows lie and which lookups read them."""
        self._tables = tables = _config.checked_tables(tables)
        self._features = features = _config.checked_features(features, tables, self.mode)
        self._sequences = [name for name, feature in features.items() if feature.mode is None]
        self._shapes = {name: (t.rows, t.width) for name, t in tables.items() if t.rows is not None}
        widths = dict.fromkeys(width for _, width in self._shapes.values())
        self._stacks = [Stack(self._shapes, width) for width in widths]
        self._groups = [g for stack in self._stacks for g in groups_of(stack, features, tables)]

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        own_tables(self)  # They may have left the meta device.
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_features" not in state:  # It was pickled when each table was its own feature.
            self._plan(self._shapes, None)
        self._open_inbox()
        own_tables(self)

    def _open_inbox(self) -> None:
        """Let Accelerate, which knows only parameters and buffers, deliver the extra state."""
        vars(self)["_buffers"] = Inbox(self, ("_extra_state",))

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32

    def _receive(self, name: str, value: Tensor) -> None:
        if not is_vacancy(value):
            self.set_extra_state(value)

    @classmethod
    def from_modules(
        cls, modules: Mapping[str, torch.nn.Embedding | torch.nn.EmbeddingBag]
    ) -> Self:
        """Make a collection with a feature for each module, and a copy of their weights.

        Modules that share their weights share a table, which is named after the first of them.
        """
        tables, features, mode = _from_modules.describe(modules)
        weight = next(iter(modules.values())).weight
        self = cls(tables, features=features, mode=mode, device="meta")
        self.to(weight.dtype).to_empty(device=weight.device)
        with torch.no_grad():
            for name in tables:
                self.table(name).copy_(modules[name].weight)
        return self.requires_grad_(weight.requires_grad)

    def reset_parameters(self) -> None:
        """Draw every weight afresh, table by table. A raw id's row goes back to its start."""
        self._draw_weights()
        if len(self._shapes) < len(self._tables):
            self.raw.restart()

    def _draw_weights(self) -> None:
        for name in self._shapes:
            torch.nn.init.normal_(self.table(name))
            if (padding := self._tables[name].padding_idx) is not None:
                torch.nn.init.zeros_(self.table(name)[padding])

    def table(self, name: str) -> Any:
        """Return one table's current weights, as a `(rows, width)` view that can be written to.

        For a table that is keyed by raw ids, return its `DynamicEmbedding`. Keep a view out of the
        loss: torch can't pass a sparse gradient through it, so all tables of its width turn dense.
        """
        if name not in self._tables:
            refuse(f"no table is named {name!r}. There are {list(self._tables)}")
        if name not in self._shapes:
            return self.raw.table(name)
        (stack,) = (stack for stack in self._stacks if name in stack.names)
        first = stack.firsts[stack.names.index(name)]
        return self.weights[str(stack.width)][first : first + self._shapes[name][0]]

    def _tables_in(self, param: Tensor) -> dict[range, str]:
        """Return the names of the tables that lie in a parameter, by their rows."""
        return {
            range(first, first + rows): name
            for stack in self._stacks
            if self.weights[str(stack.width)] is param
            for name, first, rows in zip(stack.names, stack.firsts, stack.rows, strict=True)
        }

    def forward(self, ids: Ids, as_dict: bool = False) -> Any:
        if self._sequences and not as_dict:
            refuse(
                f"the features {self._sequences} are sequences, which can't lie side by side with "
                "others. Call it with as_dict=True"
            )
        like = self.weights[self._groups[0].key] if self._groups else self.raw.like()
        inputs = self._checked(ids, like.device)
        batches = [group.batch(inputs, like.dtype) for group in self._groups]
        # Raw ids are admitted here, so all that could be refused comes first.
        raw, found = self._look_up(inputs, [batch.lookup for batch in batches])
        if len(batches) + len(raw) == 1 and not as_dict:
            return (raw[0][1] if raw else batches[0].by_sample(found[0])).flatten(1)
        parts: dict[int, Tensor] = {}
        for columns, rows in raw:
            each = rows.unbind(1) if len(columns) > 1 else [rows.squeeze(1)]
            parts.update(zip(columns, each, strict=True))
        for group, batch, rows in zip(self._groups, batches, found, strict=True):
            parts.update(zip(group.columns, batch.split(rows), strict=True))
        ordered = [parts[column] for column in range(len(parts))]
        return dict(zip(self._features, ordered, strict=True)) if as_dict else torch.cat(ordered, 1)

    @eager
    def prefetch(self, ids: Ids) -> None:
        """Start to read the rows of a coming batch from disk. See `leanstep.prefetch`."""
        like = self.weights[self._groups[0].key] if self._groups else self.raw.like()
        inputs = self._checked(ids, like.device)
        for group in self._groups:
            prefetch_rows(self.weights[group.key], group.batch(inputs, like.dtype).lookup.ids)
        if len(self._shapes) < len(self._tables):
            self.raw.prefetch(inputs)

    def _checked(self, ids: Ids, device: torch.device) -> Inputs:
        device = _inputs.device_of(ids, device) if self._is_offloaded else device
        return _inputs.checked(ids, self._features, device)

    def _look_up(self, inputs: Inputs, lookups: list[Lookup]) -> tuple[list[Any], list[Tensor]]:
        """Read the raw-id tables, and the parameters. A forward pass does so here alone."""
        # The lock keeps a `load` from coming between two tables.
        with contextlib.nullcontext() if torch.compiler.is_compiling() else LOCK:
            raw = self.raw(inputs) if len(self._shapes) < len(self._tables) else []
            return raw, [read(self.weights[lookup.key], lookup) for lookup in lookups]

    def get_extra_state(self) -> Tensor:
        """Sum up which rows are whose, which the parameters' shapes don't show.

        The checksum's bits are floats, so that they survive code that averages or casts a whole
        state dict.
        """
        stacked = [[stack.names, stack.rows] for stack in sorted(self._stacks, key=_width)]
        stacked += [[name] for name in sorted(self._tables.keys() - self._shapes.keys())]
        checksum = zlib.crc32(json.dumps(stacked).encode())
        bits = [checksum >> place & 1 for place in range(32)]
        return torch.tensor(bits, dtype=torch.float32, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        # Torch's `set_model_state_dict` passes a stand-in if this entry is in another file.
        if type(state).__name__ == "_EXTRA_STATE" or state.is_meta:
            return
        if (state > state.max() / 2).tolist() != self.get_extra_state().tolist():
            raise ValueError(
                "EmbeddingCollection: the state dict is from a collection whose tables have other "
                f"names, sizes or order than these: {self._sizes()}. Its weights were not loaded."
            )

    def _sizes(self) -> dict[str, tuple[int | None, int]]:
        return {name: (table.rows, table.width) for name, table in self._tables.items()}

    def extra_repr(self) -> str:
        shown = f"{self._sizes()}, mode={self.mode!r}"
        paddings = {n: t.padding_idx for n, t in self._tables.items() if t.padding_idx is not None}
        if self._features != _config.checked_features(None, self._tables, self.mode):
            shown += f", features={ {n: (f.table, f.mode) for n, f in self._features.items()} }"
        return f"{shown}, padding_idx={paddings}" if paddings else shown


def read(weight: Tensor, lookup: Lookup) -> Tensor:
    _, ids, offsets, weights, mode, padding = lookup
    if mode is None and padding is not None and torch.compiler.is_compiling():
        # Torch's sparse gradient drops the padding by an operator that a graph can't hold.
        rows = F.embedding(ids, weight, sparse=True)
        return rows.where((ids != padding)[..., None], rows.detach())
    if mode is None:
        return F.embedding(ids, weight, padding, sparse=True)
    options: dict[str, Any] = {"per_sample_weights": weights, "padding_idx": padding}
    return F.embedding_bag(ids, weight, offsets, mode=mode, sparse=True, **options)


_width = operator.attrgetter("width")
