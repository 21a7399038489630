"""Dynamic tables whose ids are dealt to the ranks by hash, and those that every rank holds."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from leanstep._storage.directory import refuse_others
from leanstep._storage.id_loops import scramble
from leanstep._storage.id_map import Int64s
from leanstep._tables.lock import LOCK
from leanstep._tables.weight import Weight, storage_for
from leanstep._torch import eager
from leanstep.distributed import _exchange, _group, _handshake, _shard_weights
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._routing import Request
from leanstep.distributed._sharded import OWNER_KEY, Query, Shard, before_exchange, exchange
from leanstep.nn import _dynamic_state
from leanstep.nn._dynamic import DynamicEmbedding, DynamicEmbeddingBag
from leanstep.nn._dynamic_table import DynamicTable, Sharing, distinct_rows
from leanstep.nn._pending import replace_node
from leanstep.nn._vocabulary import Limits, Vocabulary


def _owners(hashes: Any, ranks: int) -> Int64s:
    """Cut the range of hashes into equal parts, one for each rank."""
    return ((hashes >> np.uint64(32)) * np.uint64(ranks) >> np.uint64(32)).astype(np.int64)


def _exchange_ids(caller: str, parts: list[Int64s]) -> list[Int64s]:
    """Send `parts[r]` to each rank `r`, and return what each has sent."""
    words = torch.from_numpy(np.concatenate(parts).view(np.int32))
    tag, counts = _handshake.tag_of(caller), [2 * len(part) for part in parts]
    received = _handshake.exchange_by_rank(caller, tag, words, counts, is_lookup=True)
    return [part.numpy().copy().view(np.int64) for part in received]


def share(caller: str, *arrays: Int64s) -> list[Int64s]:
    """Join each array with those of the other ranks, in the order of the ranks."""
    if not _group.has_peers():
        return list(arrays)
    message = np.concatenate([np.cumsum([len(array) for array in arrays]), *arrays])
    received, count = _exchange_ids(caller, [message] * _group.position()[1]), len(arrays)
    pieces = [np.split(theirs[count:], theirs[: count - 1]) for theirs in received]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


class _SharingIn:
    """Calls `share` in a user's process group. A group can't be pickled, so a copy is None."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def __call__(self, caller: str, *arrays: Int64s) -> list[Int64s]:
        with _group.using(self._group):
            return share(caller, *arrays)

    def __reduce__(self) -> Any:
        return type(None), ()


def sharing() -> Sharing:
    """Return `share` for the process group in use."""
    return share if _group.current() is dist.group.WORLD else _SharingIn(_group.current())


def take_first_seed(caller: str, table: DynamicTable) -> None:
    """Have every rank start its rows from rank 0's seed."""
    table._index.seed = _group.gather_objects(caller, table._index.seed)[0]
    table._index.is_seed_shared = True


def describe_replica(name: str, table: DynamicTable) -> str:
    """State all that must be equal for replicas to give the same rows to the same ids."""
    index = table._index
    return (
        f"the dynamic table {name!r} with {table._limits}, std={index.std} and "
        f"{table.num_embeddings} ids (checksum {index.vocabulary.checksum():08x})"
    )


class ShardedDynamicTable(Shard, DynamicTable):
    """A dynamic table of which this rank holds the ids that hash to it."""

    _is_sharded = _may_refuse = _fits_int32 = True

    def _own_part(self, directory: Path | None) -> tuple[Limits, Path | None]:
        self._layout = layout = RowSharding(self._limits.max_rows or 0, *_group.position())
        # An id is sent as two int32s, and its number of occurrences as a third if that matters.
        self._words_per_row = 3 if self._limits.min_count > 1 else 2
        limits = self._limits
        if limits.max_rows is not None:
            if limits.max_rows < layout.ranks:
                raise ValueError(
                    f"{self._caller()}: max_rows={limits.max_rows} is divided among "
                    f"{layout.ranks} ranks, and leaves one with none. Raise it."
                )
            limits = limits._replace(max_rows=layout.own_rows)
        if directory is not None and directory.exists():
            refuse_others(directory, "rank-[0-9]*")
        return limits, directory and directory / f"rank-{layout.rank}"

    def _adopt_weight(self) -> None:
        super()._adopt_weight()
        if _group.has_peers():
            _shard_weights.mark(self.weight, self._layout)

    def _synchronize(self, caller: str) -> None:
        take_first_seed(caller, self)

    def _owner_of(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(_owners(scramble(ids.numpy(force=True)), self._layout.ranks))

    def _owns(self, ids: Tensor) -> Tensor:
        return (self._owner_of(ids) == self._layout.rank) & super()._owns(ids)

    def _to_owners(self, method: str, ids: Tensor) -> Tensor:
        """Send ids to their owners, and return those that have come to this rank."""
        caller, ranks = f"{self._caller()}.{method}", self._layout.ranks
        self._layout.check(caller)
        if ranks == 1:
            return ids
        with before_exchange(caller, [self]):
            flat = self._as_array(ids)
        return torch.from_numpy(np.concatenate(self._send(caller, flat)[1]))

    def _send(self, caller: str, ids: Int64s) -> tuple[list[Int64s], list[Int64s]]:
        """Return the places in `ids` of those sent to each rank, and the ids that each has sent."""
        self._layout.check(caller)
        owners = _owners(scramble(ids), self._layout.ranks)
        places = [np.flatnonzero(owners == rank) for rank in range(self._layout.ranks)]
        return places, _exchange_ids(caller, [ids[part] for part in places])

    @eager
    def contains(self, ids: Tensor) -> Tensor:
        """Tell which of some ids have a row on any rank. Every rank must call this."""
        caller, contains = f"{self._caller()}.contains", super().contains
        if not _group.has_peers():
            return contains(ids)
        with before_exchange(caller, [self]):
            places, asked = self._send(caller, self._as_array(ids))
        answers = _exchange_ids(
            caller, [contains(torch.from_numpy(x)).long().numpy() for x in asked]
        )
        found = np.empty(ids.numel(), bool)
        found[np.concatenate(places)] = np.concatenate(answers)
        return torch.from_numpy(found.reshape(ids.shape)).to(ids.device)

    @eager
    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Set the rows of the ids that any rank lists. Every rank must call this."""
        with before_exchange(f"{self._caller()}.assign", [self]):
            super().assign(ids, rows)

    def _assign(self, caller: str, ids: Int64s, values: Tensor) -> None:
        if _group.has_peers():
            places, received = self._send(caller, ids)
            give, take = [*map(len, places)], [*map(len, received)]
            values = _group.all_to_all(caller, values[np.concatenate(places)], give, take)
            ids, values = _group.together(
                caller, distinct_rows, caller, np.concatenate(received), values
            )
        _group.together(caller, super()._assign, caller, ids, values)

    @eager
    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Draw `n` of all ranks' ids, uniformly and with replacement. Every rank must call this."""
        caller, sample = f"{self._caller()}.sample", super().sample
        if not _group.has_peers():
            return sample(n, generator)
        with before_exchange(caller, [self]):
            if not isinstance(n, int) or n < 0:
                sample(n, generator)  # This raises the usual error for a bad `n`.
            sizes, wanted = share(caller, np.array([self.num_embeddings]), np.array([n]))
        if not sizes.any():
            return sample(int(wanted.max()), generator)
        places = torch.randint(int(sizes.sum()), (n,), generator=generator, device="cpu").numpy()
        owners = np.searchsorted(sizes.cumsum(), places, side="right")
        asked = _exchange_ids(caller, list(np.bincount(owners, minlength=len(sizes))[:, None]))
        drawn = _exchange_ids(
            caller, [sample(int(count[0]), generator).cpu().numpy() for count in asked]
        )
        ids = np.empty(n, np.int64)
        ids[owners.argsort()] = np.concatenate(drawn)
        return torch.from_numpy(ids).to(self._device)

    @eager
    def remove(self, ids: Tensor) -> None:
        """Forget the ids that any rank lists. Every rank must call this."""
        super().remove(self._to_owners("remove", ids))

    @eager
    def prefetch(self, ids: Tensor) -> None:
        """Have their owners start to read some ids' rows from disk. Every rank must call this."""
        super().prefetch(
            self._to_owners("prefetch", ids) if storage_for(self.weight).on_disk else ids
        )

    def _rows_of(self, ids: Tensor) -> Tensor:
        if _group.has_peers():
            raise RuntimeError(
                f"{self._caller()} is sharded, and the unsharded class's forward would see only "
                "this rank's ids. In a subclass, call super().forward."
            )
        return super()._rows_of(ids)

    def _facts(self) -> tuple[object, ...]:
        options = self.embedding_dim, self.weight.dtype, self._limits, self._index.std
        return self._name, *options, self.padding_idx, self._is_learning(), self._is_admitting()

    def _ask_for(self, ids: Tensor, finish: Callable[[Tensor, Tensor], Tensor]) -> Query:
        """Return a query for the rows of the distinct `ids`.

        `finish` is called with each id's position among the distinct ones, and with their rows.
        """
        self._layout.check(self._caller())
        flat = self._as_array(ids)
        hashes, places, counts = np.unique(scramble(flat), return_inverse=True, return_counts=True)
        distinct = np.empty(len(hashes), np.int64)
        distinct[places] = flat
        words = np.empty((len(distinct), self._words_per_row), np.int32)
        words[:, :2] = distinct.view(np.int32).reshape(-1, 2)
        words[:, 2:] = counts[:, None]
        shares = np.bincount(_owners(hashes, self._layout.ranks), minlength=self._layout.ranks)
        request = Request(torch.from_numpy(words).view(-1), (shares * words.shape[1]).tolist())
        shaped = torch.from_numpy(places.reshape(ids.shape))
        return Query(request, lambda rows: finish(shaped, rows).to(self._device))

    def _serve(self, incoming: _exchange.IncomingRequests) -> Tensor:
        words = incoming.ids.numpy().reshape(-1, self._words_per_row)
        ids = words[:, :2].astype(np.int32).view(np.int64).reshape(-1)
        occurrences = words[:, 2] if self._words_per_row == 3 else None
        with LOCK:
            return self._read(self._rows_of_array(ids, ids.shape, occurrences))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        owner, layout = state_dict.get(prefix + OWNER_KEY), self._layout
        rank, ranks = (0, 1) if owner is None else owner.tolist()
        if ranks != 1 and (rank, ranks) != (layout.rank, layout.ranks):
            raise ValueError(
                f"{self._caller()}: '{prefix}ids' are those of rank {rank} of {ranks}. Rank "
                f"{layout.rank} of {layout.ranks} needs its own, or all. Use leanstep.save and "
                "load, which work at any number of ranks. The table was not changed."
            )
        state_dict[prefix + OWNER_KEY] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._is_synchronized = False  # It may have been saved with this rank's own seed.

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank {self._layout.rank} of {self._layout.ranks}"


def keep_own_ids(caller: str, table: ShardedDynamicTable, *, sync: bool) -> None:
    """Make a shard of a table that was whole: of rank 0's if `sync`. Every rank must call this."""
    index, weight, is_source = table._index, cast(Weight, table.weight), _group.position()[0] == 0
    saved = {k: v.as_subclass(Tensor) for k, v in _dynamic_state.export(table).items()}
    del saved["weight"]
    if sync and _group.has_peers():
        shapes = _group.gather_objects(caller, {k: v.shape for k, v in saved.items()})[0]
        for name, shape in shapes.items():
            saved[name] = saved[name] if is_source else saved[name].new_empty(shape)
            _group.broadcast(caller, saved[name])
    with LOCK:
        index._stand_alone()
        table._share, index.limits = None, table._own_part(None)[0]
        index.vocabulary.limits = index.limits
        is_trained = index.steps and index.optimizers
        if not (is_trained or weight._table.storage.on_disk):  # Nothing is worth keeping in place.
            index._vocabulary = Vocabulary(index.limits)
            with index.own_use():
                weight.data = index.storage.zeros("weight", (1, table.embedding_dim), weight.dtype)
            replace_node(weight)
        table._adopt_weight()
        _dynamic_state.receive(table, saved, assign=False)


class ShardedDynamicEmbedding(ShardedDynamicTable, DynamicEmbedding):
    """`leanstep.nn.DynamicEmbedding` with its ids dealt to the ranks by hash.

    Each rank looks up its own ids. Every rank must make the call, if only with empty ids, and
    run backward through it. Gradients are averaged over the ranks, as DDP's are.

    The arguments are those of `DynamicEmbedding`. Occurrences count over all ranks. Each rank gets
    an equal share of `max_rows`, and a subdirectory of `directory`. `num_embeddings`, `ids()`
    and `items()` describe this rank's shard. Each rank evicts by itself, so near `max_rows`, which
    ids go depends on the number of ranks.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedDynamicEmbedding
        >>> table = ShardedDynamicEmbedding(8, max_rows=10**6)
        >>> table(torch.tensor([-1, 2**60])).shape
        torch.Size([2, 8])
    """

    @eager
    def forward(self, input: Tensor) -> Tensor:
        """Return the rows of some ids, shaped `input.shape + (embedding_dim,)`."""
        if _group.has_peers():
            return exchange(self._caller(), [(self, input)])[0]
        self._layout.check(self._caller())
        return super().forward(input)

    def _ask(self, caller: str, ids: Tensor) -> Query:
        return self._ask_for(ids, lambda places, rows: F.embedding(places, rows, sparse=True))


class ShardedDynamicEmbeddingBag(ShardedDynamicTable, DynamicEmbeddingBag):
    """`leanstep.nn.DynamicEmbeddingBag` with its ids dealt to the ranks by hash.

    Each rank passes its own bags. The arguments are those of `DynamicEmbeddingBag`, and the rest is
    as for `ShardedDynamicEmbedding`.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedDynamicEmbeddingBag
        >>> table = ShardedDynamicEmbeddingBag(8, mode="sum")
        >>> table(torch.tensor([[-1, 2**60, 5]])).shape
        torch.Size([1, 8])
    """

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag: each row of a 2-d `input`, or each run of a 1-d one from its offset on."""
        if _group.has_peers():
            return exchange(self._caller(), [(self, input, offsets, per_sample_weights)])[0]
        self._layout.check(self._caller())
        return super().forward(input, offsets, per_sample_weights)

    def _ask(
        self, caller: str, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Query:
        ids, offsets, weights = self._checked_bags(ids, offsets, weights)
        options: dict[str, Any] = {"mode": self.mode, "sparse": self.mode != "max"}

        def pool(places: Tensor, rows: Tensor) -> Tensor:
            return F.embedding_bag(places, rows, offsets, per_sample_weights=weights, **options)

        return self._ask_for(ids, pool)
