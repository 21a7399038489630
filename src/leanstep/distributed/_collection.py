"""What `parallelize` makes of a collection whose tables it shards."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from leanstep._torch import eager
from leanstep.distributed import _group
from leanstep.distributed._cut_table import Reading
from leanstep.distributed._sharded import CUT_TABLES, Shard, before_exchange, exchange, find_shards
from leanstep.nn import EmbeddingCollection
from leanstep.nn._batches import Lookup

_CALLER = "EmbeddingCollection"


class ShardedEmbeddingCollection(EmbeddingCollection):
    """A collection that fetches the rows of all its sharded tables in one exchange."""

    @eager
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with before_exchange(_CALLER, self._shards()):
            return super().forward(*args, **kwargs)

    def _shards(self) -> Iterator[Shard]:
        yield from find_shards(self).values()  # That is put off until there is an error.

    def _look_up(self, lookups: list[Lookup]) -> list[Tensor]:
        if not _group.has_peers():
            return super()._look_up(lookups)
        tables, calls = vars(self.weights).get(CUT_TABLES, {}), {}
        for i, (key, ids, offsets, weights, mode, padding) in enumerate(lookups):
            if key in tables:
                reader = tables[key].reader(Reading(padding, mode=mode))
                calls[i] = (reader, ids) if mode is None else (reader, ids, offsets, weights)
        others = iter(super()._look_up([x for i, x in enumerate(lookups) if i not in calls]))
        fetched = iter(exchange(_CALLER, [*calls.values()]) if calls else ())
        return [next(fetched if i in calls else others) for i in range(len(lookups))]
