"""What the sharded tables have in common: a shard that knows its place, and fetching rows."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep._backends import memory
from leanstep._rows import check_id_tensor
from leanstep._tables.modules import own_tables
from leanstep._tables.offloaded import offloaded_table, prefetch_rows
from leanstep._torch import is_recording
from leanstep.distributed import _exchange, _group, _handshake, _shard_weights
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._routing import Request

#: The key under which torch puts `get_extra_state()` in a state dict.
OWNER_KEY = "_extra_state"
#: For a table that was sharded in place, that entry has the parameter's key, followed by this.
OWNER_SUFFIX = "_shard"
#: On a module that holds such tables: each one's `ShardedParameter`, by the parameter's name.
CUT_TABLES = "_leanstep_cut_tables"

_GATHERED_AT_ONCE = 2**22  # elements


class Query(NamedTuple):
    """A lookup that is ready to be sent."""

    request: Request
    finish: Callable[[Tensor], Tensor]  # makes its result from the owners' answers


class Shard(nn.Module):
    """A module whose `weight` is this rank's part of a table, and that takes part in exchanges."""

    weight: nn.Parameter
    embedding_dim: int
    _layout: RowSharding
    _name: str | None  # its name in the model, once `parallelize` has seen it

    #: Given a caller and the arguments of `forward`, checks them and works out what to fetch.
    _ask: Callable[..., Query]
    #: Returns all that ranks must agree on for a lookup.
    _facts: Callable[..., tuple[object, ...]]
    #: Given the ranks' requests, returns the rows that they want from this shard.
    _serve: Callable[..., Tensor]
    _fits_int32: bool  # whether every number in a request fits in an int32
    _words_per_row = 1
    _may_refuse = False  # whether `_serve` can raise on one rank alone
    #: Given a caller, settles what a rank can't know by itself. All ranks call it together.
    _synchronize: Callable[..., None]
    _is_synchronized = False  # whether a lookup has called `_synchronize`

    def _caller(self) -> str:
        return f"{type(self).__name__} {self._name!r}" if self._name else type(self).__name__

    def get_extra_state(self) -> Tensor:
        """Say in a state dict whose shard it holds, since the shape alone doesn't."""
        return _shard_weights.owner(self._layout)

    def set_extra_state(self, state: Tensor) -> None:
        """Do nothing: `_load_from_state_dict` has checked it before any row was written."""

    def _check_shard(self, caller: str) -> None:
        """Refuse a table whose rows would be taken for a replica's, or for another rank's."""
        self._layout.check(caller)
        if "weight" not in self._parameters:
            raise ValueError(
                f"{caller}: the weight of a {type(self).__name__} is computed from other tensors, "
                "as after pruning or a parametrization, and those wouldn't be known as shards. "
                "Transform the rows that it returns instead. Nothing was changed."
            )


class ShardedTable(Shard):
    """A table of which this rank holds the rows `rank::ranks`, as `weight`.

    Its arguments are those of `nn.Embedding`.
    """

    _was_given = False  # whether its rows came from a whole table or a checkpoint

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        caller, rows, width, whole = type(self).__name__, num_embeddings, embedding_dim, _weight
        if rows < 0 or width < 1:
            raise ValueError(
                f"{caller}: a table can't have {rows} rows of {width} elements. num_embeddings "
                "must be 0 or more, and embedding_dim 1 or more."
            )
        if padding_idx is not None and not -rows <= padding_idx < rows:
            raise ValueError(
                f"{caller}: padding_idx={padding_idx} names no row of a table of {rows}. It must "
                f"lie in [{-rows}, {rows})."
            )
        if scale_grad_by_freq:
            raise ValueError(
                f"{caller}: scale_grad_by_freq=True needs each id's count over all ranks, and only "
                "distinct ids are sent. Leave it off, as torch requires for sparse gradients."
            )
        if whole is not None and whole.shape != (rows, width):
            raise ValueError(
                f"{caller}: the given weight has shape {tuple(whole.shape)}. Pass the whole table, "
                f"of shape {(rows, width)}, on every rank."
            )
        self.num_embeddings, self.embedding_dim = rows, width
        self.padding_idx = None if padding_idx is None else padding_idx % rows
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self._layout = layout = RowSharding(rows, *_group.position())
        self._name, self._fits_int32 = None, rows <= layout.ranks << 31

        like = torch.empty(0) if whole is None else whole.new_empty(0)
        like = like.to(device=device, dtype=dtype)
        shape = (layout.own_rows, width)
        self.weight = nn.Parameter(memory.zeros(shape, like.dtype, like.device), not _freeze)
        if whole is None:
            self.reset_parameters()
        else:
            self.weight.detach().copy_(whole.detach()[layout.rank :: layout.ranks])
            self._was_given = True

    def _synchronize(self, caller: str) -> None:
        if self._layout.ranks > 1:
            _shard_weights.refuse_copies(caller, self.weight, self._layout, self._was_given)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw every row from N(0, 1). Shards differ even if the ranks were seeded alike."""
        if self.weight.is_meta:
            return
        self.weight.normal_(generator=_shard_weights.generator_for(self.weight, self._layout))
        if (place := self._layout.place_of(self.padding_idx)) is not None:
            self.weight[place] = 0

    @torch.no_grad()
    def full_weight(self) -> Tensor:
        """Return a copy of the whole table. Every rank must call this, and have room for it."""
        layout, caller = self._layout, f"{type(self).__name__}.full_weight"
        layout.check(caller)
        shard = self.weight.detach()
        if not _group.has_peers():
            return shard.clone()
        whole = shard.new_empty((layout.rows, self.embedding_dim))
        length = max(1, _GATHERED_AT_ONCE // (layout.ranks * self.embedding_dim))
        for start in range(0, layout.rows, length * layout.ranks):
            block = whole[start : start + length * layout.ranks]
            part = shard[start // layout.ranks :][:length]
            part = F.pad(part, (0, 0, 0, -(-len(block) // layout.ranks) - len(part)))
            block.copy_(_group.all_gather(caller, part).transpose(0, 1).flatten(0, 1)[: len(block)])
        return whole

    def prefetch(self, ids: Tensor) -> None:
        """Have their owners start to read some rows from disk. Every rank must call this."""
        if offloaded_table(self.weight) is not None:
            own = ids.to("cpu", torch.int64).flatten().unique()
            asked, layout = torch.cat(_group.gather_objects("prefetch", own)), self._layout
            prefetch_rows(self.weight, asked[asked % layout.ranks == layout.rank] // layout.ranks)

    def _check_call(self, caller: str, ids: Tensor) -> None:
        """Check all that any lookup needs, but for the range of the ids."""
        self._layout.check(caller)
        check_id_tensor(caller, "the ids", ids, self.weight.device)

    def _facts(self) -> tuple[object, ...]:
        learning = self.weight.requires_grad and torch.is_grad_enabled()
        table = self._name, self.num_embeddings, self.embedding_dim, self.weight.dtype
        return *table, self.padding_idx, self.max_norm, learning

    def _serve(self, incoming: _exchange.IncomingRequests) -> Tensor:
        options = self._options(self._layout.place_of(self.padding_idx))
        if incoming.offsets is None:
            return F.embedding(incoming.ids, self.weight, **options)
        return F.embedding_bag(incoming.ids, self.weight, incoming.offsets, mode="sum", **options)

    def _options(self, padding_idx: int | None) -> dict[str, Any]:
        """Return the options for torch's lookups in the shard."""
        return {
            "padding_idx": padding_idx,
            "max_norm": self.max_norm,
            "norm_type": self.norm_type,
            "sparse": self.sparse,
        }

    # Clipping and Storm look for a mark on the parameter, and each of these can replace it.

    def _mark(self) -> None:
        weight = self._parameters.get("weight")
        if weight is not None and (self.sparse or self._layout.ranks > 1):
            own_tables(self)
        if weight is not None and _group.has_peers():
            _shard_weights.mark(weight, self._layout)
            _shard_weights.seed_per_shard(weight, self._layout)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        shape = (self._layout.own_rows, self.embedding_dim)
        if name == "weight" and param is not None and param.shape != shape:
            raise ValueError(
                f"{type(self).__name__}: `weight` is this rank's shard, of shape {shape}, and "
                f"can't become a tensor of shape {tuple(param.shape)}. To start from a whole "
                "table, use from_pretrained or load_state_dict."
            )
        super().register_parameter(name, param)
        self._mark()

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (key := f"{prefix}weight") in state_dict:
            caller, owner = type(self).__name__, state_dict.get(prefix + OWNER_KEY)
            state_dict[key] = own_rows(caller, key, state_dict[key], owner, self._layout)
        state_dict[prefix + OWNER_KEY] = self.get_extra_state()
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._was_given = True
        self._mark()

    def extra_repr(self) -> str:
        defaults = {"padding_idx": None, "max_norm": None, "sparse": True}
        options = [f"{k}={getattr(self, k)}" for k, v in defaults.items() if getattr(self, k) != v]
        place = f"rank {self._layout.rank} of {self._layout.ranks}"
        return ", ".join([str(self.num_embeddings), str(self.embedding_dim), *options, place])


def own_rows(
    caller: str, key: str, saved: Tensor, owner: Tensor | None, layout: RowSharding
) -> Tensor:
    """Return this rank's shard from a state dict's table, which is whole or else its `owner`'s."""
    rank, ranks = (0, 1) if owner is None else owner.tolist()
    if (rank, ranks) == (layout.rank, layout.ranks):
        return saved
    if ranks != 1 or len(saved) != layout.rows:
        raise ValueError(
            f"{caller}: '{key}' holds {len(saved)} rows, saved by rank {rank} of {ranks}. Rank "
            f"{layout.rank} of {layout.ranks} needs its own shard, or all {layout.rows} rows. Use "
            "leanstep.save and load, which work at any number of ranks. The table was "
            "not changed."
        )
    return saved[layout.rank :: layout.ranks].clone(memory_format=torch.contiguous_format)


def exchange(caller: str, calls: Sequence[Sequence[Any]]) -> list[Tensor]:
    """Make lookups, each a table and its arguments, in tables of one dtype and device.

    If one rank's arguments are bad, every rank raises.
    """
    if is_recording():
        raise RuntimeError(
            f"{caller}: a sharded lookup can't be traced, since what it sends depends on the "
            "ids. Call it outside the traced function, as torch.compile does by itself. To export "
            "the model, load its checkpoint into one with plain tables."
        )
    tables: list[Shard] = [call[0] for call in calls]
    if tables[0].weight.is_cpu and torch.cuda.is_initialized():
        # Autograd would serve the host and the GPU from two threads, which race to the collectives.
        torch.autograd.set_multithreading_enabled(False)
    with before_exchange(caller, tables):
        queries = [table._ask(table._caller(), *arguments) for table, *arguments in calls]
    synchronized = all(table._is_synchronized for table in tables)
    stepped = any([_shard_weights.was_stepped(table.weight) for table in tables])  # noqa: C419
    tag = _handshake.tag_of([table._facts() for table in tables], (synchronized, stepped))
    narrow = all(table._fits_int32 for table in tables)
    requests = [query.request for query in queries]
    incoming = _exchange.send(caller, tag, requests, torch.int32 if narrow else torch.int64)
    for table in () if synchronized else tables:
        table._synchronize(table._caller())
        table._is_synchronized = True
    served, fetched = (
        [[n // t._words_per_row for n in counts] for t, counts in zip(tables, side, strict=True)]
        for side in ([o.served for o in incoming], [request.fetched for request in requests])
    )
    if any(table._may_refuse for table in tables):
        answers = _deliver_or_raise(caller, tables, incoming, served, fetched)
    else:
        rows = [table._serve(asked) for table, asked in zip(tables, incoming, strict=True)]
        answers = _exchange.RowExchange.apply(caller, served, fetched, *rows)
    return [query.finish(answer) for query, answer in zip(queries, answers, strict=True)]


@contextlib.contextmanager
def before_exchange(caller: str, tables: Iterable[Shard]) -> Iterator[None]:
    """If this rank raises before its next exchange, have the others raise at that exchange.

    The ranks are then still in step, and can carry on.
    """
    sent = _handshake.exchange_log().openings if _group.has_peers() else None
    try:
        yield
    except Exception as error:
        if sent is not None and sent == _handshake.exchange_log().openings:
            weights = [table.weight for table in tables]
            for weight in weights:
                _shard_weights.was_stepped(weight)  # Reset the flag, as the other ranks have.
            _handshake.refuse(caller, error, weights[0].device)
        raise


def _deliver_or_raise(
    caller: str,
    tables: Sequence[Shard],
    incoming: Sequence[_exchange.IncomingRequests],
    served: _exchange.Counts,
    fetched: _exchange.Counts,
) -> Sequence[Tensor]:
    """Send the rows with a flag, by which every rank learns if an owner is full."""
    failure, like, ones = None, tables[0].weight, [1] * len(served[0])
    try:
        rows = [table._serve(asked) for table, asked in zip(tables, incoming, strict=True)]
    except Exception as error:
        sizes = [(sum(n), table.embedding_dim) for n, table in zip(served, tables, strict=True)]
        failure, rows = error, [like.new_zeros(size) for size in sizes]
    rows.append(like.new_full((len(ones), 1), failure is not None))
    *answers, failed = _exchange.RowExchange.apply(caller, [*served, ones], [*fetched, ones], *rows)
    if failed.any():
        _group.raise_together(caller, failure)
    return answers


def find_shards(model: nn.Module) -> dict[str, Shard]:
    """Find a model's sharded tables of every kind, under every prefix in its state dict.

    A bare parameter's prefix is its own name.
    """
    found: dict[str, Shard] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        if isinstance(module, Shard):
            found[prefix] = module
        for name, table in vars(module).get(CUT_TABLES, {}).items():
            found[prefix if name == "weight" else f"{prefix}{name}."] = table
    return found


def sharded_tables(model: nn.Module) -> dict[str, ShardedTable]:
    """Like `find_shards`, for the tables of a fixed size."""
    return {prefix: t for prefix, t in find_shards(model).items() if isinstance(t, ShardedTable)}
