"""A parameter of the user's model that has been cut down to this rank's shard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from leanstep import _shards
from leanstep._backends import memory
from leanstep._tables.lookup import gather
from leanstep.distributed import _exchange, _group
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._shard_weights import owner
from leanstep.distributed._sharded import OWNER_SUFFIX, ShardedTable, own_rows
from leanstep.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag

_DEALT_AT_ONCE = 2**20  # elements


class LookupOptions(NamedTuple):
    """The options of one lookup. `mode` is None unless rows are pooled."""

    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    mode: str | None = None
    include_last_offset: bool = False


class ShardedParameter(ShardedEmbedding):
    """Looks rows up in a shard of any shape, which other modules hold. No model lists this one.

    Attributes:
        shape: That of the whole table.
        holders: The `_parameters` of each module that holds the shard, and its name there.
    """

    def __init__(self, name: str, shape: torch.Size, shard: nn.Parameter) -> None:
        super().__init__(shape[0], shape[1:].numel(), device="meta")
        self.shape, self._name = shape, name
        self.holders: list[tuple[dict[str, Any], str]] = []
        self._readers: dict[LookupOptions, ShardedTable] = {}
        _serve_from(self, shard)

    def _caller(self) -> str:
        return f"the sharded table {self._name!r}"

    def _mark(self) -> None:
        super()._mark()
        if "shape" in vars(self):
            _shards.mark_as_cut(self.weight, self._layout.rows)

    def _check_shard(self, caller: str) -> None:
        super()._check_shard(caller)
        if any(parameters.get(name) is not self.weight for parameters, name in self.holders):
            raise RuntimeError(
                f"{caller}: the parameter {self._name!r} was replaced after it was sharded, as by "
                "pruning, a parametrization or functional_call. Write to it in place instead."
            )

    def reader(self, lookup: LookupOptions) -> ShardedTable:
        """Return a sharded module that looks rows up in this table, with some options."""
        self._check_shard(self._caller())
        if lookup == LookupOptions():
            return self
        if lookup not in self._readers:
            options = lookup._asdict()
            cls: Any = ShardedEmbeddingBag
            if lookup.mode is None:
                cls = ShardedEmbedding
                del options["mode"], options["include_last_offset"]
            reader = cls(*self.shape, **options, device="meta")
            reader._name = self._name
            self._readers[lookup] = _serve_from(reader, self.weight)
        return self._readers[lookup]

    def fetch(self, ids: Tensor) -> Tensor:
        """Return some rows of the whole table. Every rank must call this."""
        self._check_shard(self._caller())
        if not _group.has_peers():
            return gather(self.weight, ids)
        return self.forward(ids).view(ids.shape + self.shape[1:])

    def _serve(self, incoming: _exchange.IncomingRequests) -> Tensor:
        if len(self.shape) == 2:
            return super()._serve(incoming)
        return gather(self.weight, incoming.ids).reshape(len(incoming.ids), self.embedding_dim)


def _serve_from(table: ShardedTable, shard: nn.Parameter) -> ShardedTable:
    table._parameters["weight"], table._was_given, table._is_synchronized = shard, True, True
    table._mark()
    return table


@torch.no_grad()
def scatter_from_rank_0(caller: str, whole: Tensor, layout: RowSharding) -> Tensor:
    """Return this rank's rows of rank 0's table. Every rank must call this."""
    shard = memory.zeros((layout.own_rows, *whole.shape[1:]), whole.dtype, whole.device)
    ranks, length = layout.ranks, max(1, _DEALT_AT_ONCE // layout.ranks // whole.shape[1:].numel())
    for start in range(0, layout.rows, length * ranks):
        block, part = whole[start : start + length * ranks], shard[start // ranks :][:length]
        hands = [block[rank::ranks] if layout.rank == 0 else block[:0] for rank in range(ranks)]
        take = [len(part)] + [0] * (ranks - 1)
        _group.all_to_all(caller, torch.cat(hands), [*map(len, hands)], take, out=part)
    return shard


class StateDictHooks(NamedTuple):
    """Has a module's state dict say whose shard one of its parameters is, and take whole tables."""

    table: ShardedParameter
    name: str

    def after_saving(self, _: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state[prefix + self.name + OWNER_SUFFIX] = owner(self.table._layout)

    def before_loading(
        self, _: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Sequence[Any]
    ) -> None:
        key, caller = prefix + self.name, self.table._caller()
        saved_by = state.pop(key + OWNER_SUFFIX, None)
        if key not in state:
            return
        if metadata.get("assign_to_params_buffers"):
            raise ValueError(f"{caller} can't be replaced. Load it without assign=True.")
        state[key] = own_rows(caller, key, state[key], saved_by, self.table._layout)
