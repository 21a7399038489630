"""What `parallelize` makes of a collection whose tables it shards."""

from typing import Any

from torch import Tensor

from leanstep._torch import eager
from leanstep.distributed import _group
from leanstep.distributed._cut_table import Reading
from leanstep.distributed._sharded import CUT_TABLES, exchange, find_shards, refuse_exchange
from leanstep.nn import EmbeddingCollection
from leanstep.nn._batches import Lookup


class ShardedEmbeddingCollection(EmbeddingCollection):
    """A collection that fetches the rows of all its sharded tables in one exchange."""

    _has_asked = False  # whether the present call has come to its exchange

    @eager
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._has_asked = False
        try:
            return super().forward(*args, **kwargs)
        except Exception as error:
            if _group.has_peers() and not self._has_asked:  # The others are waiting for this rank.
                refuse_exchange("EmbeddingCollection", [*find_shards(self).values()], error)
            raise

    def _look_up(self, lookups: list[Lookup]) -> list[Tensor]:
        if not _group.has_peers():
            return super()._look_up(lookups)
        tables, calls = vars(self.weights).get(CUT_TABLES, {}), {}
        for i, (key, ids, offsets, weights, mode, padding) in enumerate(lookups):
            if key in tables:
                reader = tables[key].reader(Reading(padding, mode=mode))
                calls[i] = (reader, ids) if mode is None else (reader, ids, offsets, weights)
        others = iter(super()._look_up([x for i, x in enumerate(lookups) if i not in calls]))
        self._has_asked = True
        fetched = iter(exchange("EmbeddingCollection", [*calls.values()]))
        return [next(fetched if i in calls else others) for i in range(len(lookups))]
