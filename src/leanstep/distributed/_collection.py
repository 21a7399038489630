"""What `parallelize` makes of a collection whose tables it shards."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from leanstep._torch import eager
from leanstep.distributed._look_up import look_up
from leanstep.distributed._sharded import CUT_TABLES, Shard, before_exchange, find_shards
from leanstep.distributed._sharded_parameter import LookupOptions
from leanstep.nn import EmbeddingCollection
from leanstep.nn._batches import Lookup
from leanstep.nn._collection import read
from leanstep.nn._inputs import Inputs


class ShardedEmbeddingCollection(EmbeddingCollection):
    """A collection that fetches the rows of all its sharded tables in one exchange."""

    @eager
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with before_exchange("EmbeddingCollection", self._shards()):
            return super().forward(*args, **kwargs)

    def _shards(self) -> Iterator[Shard]:
        yield from find_shards(self).values()  # As a generator, this searches only on an error.

    def _look_up(self, inputs: Inputs, lookups: list[Lookup]) -> tuple[list[Any], list[Tensor]]:
        has_raw, cut = len(self._shapes) < len(self._tables), vars(self.weights).get(CUT_TABLES, {})
        # `calls` is keyed by name for raw-id tables, and by position in `lookups` for the others.
        raw = self.raw.calls(inputs) if has_raw else {}
        calls: dict[Any, Any] = {name: c for name, c in raw.items() if isinstance(c[0], Shard)}
        for place, (key, ids, offsets, weights, mode, padding) in enumerate(lookups):
            if key in cut:
                reader = cut[key].reader(LookupOptions(padding, mode=mode))
                calls[place] = (reader, ids) if mode is None else (reader, ids, offsets, weights)
        fetched = dict(zip(calls, look_up(calls.values()), strict=True))
        found = [
            fetched[place] if place in fetched else read(self.weights[lookup.key], lookup)
            for place, lookup in enumerate(lookups)
        ]
        return self.raw(inputs, fetched) if has_raw else [], found
