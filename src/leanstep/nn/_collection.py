"""Many embedding tables at the cost of one."""

import itertools
import json
import operator
import zlib
from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._tables.modules import own_tables
from leanstep.nn._batches import Ids, Lookup, Stack, split_batch
from leanstep.nn._loaders import Inbox, is_vacancy


class EmbeddingCollection(torch.nn.Module):
    """Named tables that are looked up, back-propagated and updated together.

    It gives what an `nn.EmbeddingBag` for each table would, with their outputs side by side. Tables
    of one width lie end to end in one parameter, `weights[str(width)]`, whose gradient is sparse.
    So a step's overhead goes with the number of distinct widths, and not of tables.

    Call it with one of:

    - a `(batch, tables)` tensor of ids, with a column for each table in order;
    - a `(batch, tables, bag)` tensor;
    - a mapping from each name to `ids`, `(ids, offsets)` or `(ids, offsets, weights)`, as
      `nn.EmbeddingBag` takes them. Ids alone are `(batch,)` or `(batch, bag)`.

    The result is `(batch, sum of the widths)`. An empty bag gives zeros.

    Args:
        tables: Each table's `(rows, width)`, by name. Weights start as N(0, 1), as in torch.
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

    def __init__(
        self,
        tables: Mapping[str, tuple[int, int]],
        *,
        mode: Literal["sum", "mean"] = "sum",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean"):
            raise ValueError(f"EmbeddingCollection: mode={mode!r} is invalid. Use 'sum' or 'mean'.")
        if not isinstance(tables, Mapping) or not tables:
            raise ValueError(
                f"EmbeddingCollection: tables is {tables!r}. Pass {{name: (rows, width)}} with at "
                "least one table."
            )
        self.mode = mode
        self._shapes = {name: _shape(name, shape) for name, shape in tables.items()}
        self._stacks, self.weights = [], torch.nn.ParameterDict()
        for width in dict.fromkeys(width for _, width in self._shapes.values()):
            self._stacks.append(stack := Stack(self._shapes, width))
            weights = torch.empty(sum(stack.rows), width, device=device, dtype=dtype)
            self.weights[str(width)] = torch.nn.Parameter(weights)
        self.reset_parameters()
        self._open_inbox()
        own_tables(self)

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        own_tables(self)  # They may have left the meta device.
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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
        """Make a collection with a copy of each module's weights, and with the bags' mode."""
        for name, module in modules.items():
            _check_module(name, module)
        weights = [module.weight for module in modules.values()]
        bags = [module for module in modules.values() if isinstance(module, torch.nn.EmbeddingBag)]
        shared: dict[str, set[Any]] = {"mode": {bag.mode for bag in bags} or {"sum"}}
        for option in ("dtype", "device", "requires_grad"):
            shared[option] = {getattr(weight, option) for weight in weights}
        for option, values in shared.items():
            if len(values) > 1:
                raise ValueError(
                    f"EmbeddingCollection.from_modules: the modules differ in {option} "
                    f"({', '.join(sorted(map(str, values)))}). Make a collection for each."
                )
        if len(set(map(id, weights))) < len(weights):
            raise ValueError(
                "EmbeddingCollection.from_modules: two modules share their weights, and copies "
                "would be trained apart. Keep a shared table outside the collection."
            )
        shapes = {name: (len(w), w.shape[1]) for name, w in zip(modules, weights, strict=True)}
        self = cls(shapes, mode=shared["mode"].pop(), device="meta")
        self.to(weights[0].dtype).to_empty(device=weights[0].device)
        with torch.no_grad():
            for name, weight in zip(modules, weights, strict=True):
                self.table(name).copy_(weight)
        return self.requires_grad_(weights[0].requires_grad)

    def reset_parameters(self) -> None:
        """Draw every weight afresh, table by table."""
        for name in self._shapes:
            torch.nn.init.normal_(self.table(name))

    def table(self, name: str) -> Tensor:
        """Return one table's current weights, as a `(rows, width)` view that can be written to."""
        if name not in self._shapes:
            raise ValueError(
                f"EmbeddingCollection: no table is named {name!r}. There are {list(self._shapes)}."
            )
        (stack,) = (stack for stack in self._stacks if name in stack.names)
        first = stack.firsts[stack.names.index(name)]
        return self.weights[str(stack.width)][first : first + self._shapes[name][0]]

    def forward(self, ids: Ids) -> Tensor:
        weights = [self.weights[str(stack.width)] for stack in self._stacks]
        batches = split_batch(ids, list(self._shapes), self._stacks, weights[0], self.mode)
        found = self._look_up(
            [b.lookup(s, self.mode) for b, s in zip(batches, self._stacks, strict=True)]
        )
        parts = [batch.by_sample(rows) for batch, rows in zip(batches, found, strict=True)]
        if len(parts) == 1:
            return parts[0].flatten(1)
        columns = list(itertools.chain.from_iterable(stack.columns for stack in self._stacks))
        pieces = dict(zip(columns, (p for part in parts for p in part.unbind(1)), strict=True))
        return torch.cat([pieces[column] for column in range(len(pieces))], 1)

    def _look_up(self, lookups: list[Lookup]) -> list[Tensor]:
        """Read the parameters. A forward pass does so in one call of this, and nowhere else."""
        return [_read(self.weights[lookup.key], lookup) for lookup in lookups]

    def get_extra_state(self) -> Tensor:
        """Sum up which rows are whose, which the parameters' shapes don't show.

        The checksum's bits are floats, so that they survive code that averages or casts a whole
        state dict.
        """
        stacked = [[stack.names, stack.rows] for stack in sorted(self._stacks, key=_width)]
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
                f"names, sizes or order than these: {self._shapes}. Its weights were not loaded."
            )

    def extra_repr(self) -> str:
        return f"{self._shapes}, mode={self.mode!r}"


def _read(weight: Tensor, lookup: Lookup) -> Tensor:
    _, ids, offsets, weights, mode, padding = lookup
    if mode is None:
        return F.embedding(ids, weight, padding, sparse=True)
    options: dict[str, Any] = {"per_sample_weights": weights, "padding_idx": padding}
    return F.embedding_bag(ids, weight, offsets, mode=mode, sparse=True, **options)


_width = operator.attrgetter("width")


def _shape(name: Any, shape: Any) -> tuple[int, int]:
    try:
        rows, width = map(operator.index, shape)
    except (TypeError, ValueError):
        rows = width = 0
    if not isinstance(name, str) or rows < 1 or width < 1:
        raise ValueError(
            f"EmbeddingCollection: the table {name!r} has the size {shape!r}. A name must be a "
            "string, and a size two whole numbers, (rows, width), of at least 1."
        )
    return rows, width


def _check_module(name: str, module: Any) -> None:
    if not isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag):
        raise TypeError(
            f"EmbeddingCollection.from_modules: {name!r} is a {type(module).__name__}. Pass "
            "nn.Embedding and nn.EmbeddingBag modules."
        )
    for option in ("padding_idx", "max_norm", "scale_grad_by_freq", "include_last_offset"):
        value = getattr(module, option, None)
        if value is not None and value is not False:
            raise ValueError(
                f"EmbeddingCollection.from_modules: {name!r} has {option}={value}, which a "
                "collection can't follow. Leave that table outside it."
            )
