"""What a model's own code finds in place of a table that was sharded in place.

It has the whole table's shape, and no memory. A lookup in it is an exchange between the ranks. Any
other operator is given the rows that it reaches, fetched from their owners, so none can mistake
one rank's shard for the table.
"""

import copy
import zlib
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._nest import map_tensors
from leanstep._tables.lookup import gather, needs_grad
from leanstep._tables.rows_named import is_ids, rows_named, wrapped
from leanstep._tables.wrapper import Geometry, Wrapper, call_with
from leanstep._torch import eager, without_overrides, written_arguments
from leanstep._warnings import warn_dense_cost
from leanstep.distributed import _group, _handshake
from leanstep.distributed._sharded_parameter import LookupOptions, ShardedParameter

aten = torch.ops.aten

_FILLS = (aten.copy_, aten.fill_, aten.zero_)

#: Attributes and methods that a stand-in passes on to the shard.
_OF_THE_SHARD = frozenset(
    {
        *(Tensor.grad.__get__, Tensor.grad.__set__),  # type: ignore[union-attr]
        *(Tensor.requires_grad.__get__, Tensor.requires_grad.__set__),  # type: ignore[attr-defined]
        *(Tensor.dtype.__get__, Tensor.device.__get__),  # type: ignore[attr-defined]
        *(Tensor.requires_grad_, Tensor.register_post_accumulate_grad_hook),
    }
)
#: Refusing `is_leaf` keeps a stand-in out of an optimizer, which would never step it.
_REFUSED = frozenset({Tensor.is_leaf.__get__, Tensor.register_hook})  # type: ignore[attr-defined]


class StandIn(Wrapper):
    """A view of a whole sharded table.

    Attributes:
        _is_root: Whether it is the one that modules hold. Each use of that one goes to a new view,
            which follows the shard's dtype, device and `requires_grad`.
        _whole: How the whole table lay when this view of it was taken.
    """

    _shortcuts: ClassVar = {}
    _cut: ShardedParameter
    _whole: Geometry
    _is_root = False

    @classmethod
    def _of(cls, table: ShardedParameter, whole: Geometry, geometry: Geometry) -> "StandIn":
        self = cls._make(geometry, table.weight.device)
        vars(self).update(_cut=table, _whole=whole)
        return self

    def _alias(self, geometry: Geometry) -> "StandIn":
        return self._of(self._cut, self._whole, geometry)

    def _prefetch(self, ids: Tensor) -> None:
        self._cut.prefetch(ids)

    def _capacity(self) -> int:
        return self._whole.shape.numel() * self._whole.dtype.itemsize

    def _is_whole(self) -> bool:
        return self._is_root or Geometry.of(self) == self._whole

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _call(func, args, kwargs or {})

    @classmethod
    def _run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _writes_each_element(func, args, kwargs):
            return _write_shard(func, args, kwargs)
        written: list[tuple[ShardedParameter, range, Tensor]] = []
        _, ids = rows_named(func, args, kwargs) or (None, None)

        def fetched(view: StandIn, is_written: bool) -> Tensor:
            table, own, whole = view._cut, Geometry.of(view), view._whole
            if whole.dtype != table.weight.dtype:
                raise RuntimeError(f"{table._caller()} has been cast. Take a new view of it.")
            block = own.rows_in(whole)
            with torch.no_grad():
                rows = table.fetch(torch.arange(block.start, block.stop, device=view.device))
            if is_written:
                _require_same_write(table, block, ids)
                written.append((table, block, rows))
            skipped = block.start * whole.shape[1:].numel() * whole.dtype.itemsize
            offset = max(0, own.offset - skipped // own.dtype.itemsize)
            return own._replace(offset=offset).over(rows.untyped_storage())

        result = call_with(StandIn, fetched, func, args, kwargs)
        for table, block, rows in written:
            table._layout.own_part(table.weight.detach(), [block]).copy_(
                table._layout.split_by_owner(rows, block)[table._layout.rank]
            )
        return result

    def _assign(self, data: Tensor) -> None:
        if not self._is_root or (data.shape, data.dtype) != (self.shape, self.dtype):
            self._refuse("can't be resized or replaced", "Write to it in place, as with copy_")
        self.detach().copy_(data.detach())

    def _lend(self, cause: str | None) -> NoReturn:
        self._refuse(f"has no memory for {cause}", "Take a copy with .clone(), on every rank")

    def _refuse(self, fault: str, repair: str) -> NoReturn:
        raise RuntimeError(f"{self._cut._caller()} {fault}. {repair}.")

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # A write would not reach the table.
        return array

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<{tuple(self.shape)} of {self._cut._caller()}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (stand_in_for, (self._cut,)) if self._is_root else self._lend("pickle or torch.save")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return stand_in_for(copy.deepcopy(self._cut, memo)) if self._is_root else self.clone()


def stand_in_for(table: ShardedParameter) -> StandIn:
    """Return the tensor for a table's modules to hold."""
    root = _view_of(table)

    def refuse(_: Tensor) -> None:
        if table.weight.requires_grad:
            raise RuntimeError(
                f"{table._caller()} was passed straight to an autograd.Function, whose gradient "
                "can't reach the shards. Pass it the rows that it needs, as table[ids]."
            )

    if table.weight.is_floating_point() or table.weight.is_complex():
        with without_overrides():
            root.requires_grad_().register_hook(refuse)
    root._is_root = True
    return root


def _view_of(table: ShardedParameter) -> StandIn:
    whole = Geometry.of(torch.empty(table.shape, dtype=table.weight.dtype, device="meta"))
    return StandIn._of(table, whole, whole)


class _Whole(torch.autograd.Function):
    """A view of the whole table, whose gradient is averaged over the ranks and dealt to them."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, table: ShardedParameter) -> Tensor:
        ctx.table = table
        return _view_of(table)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        table, grad = ctx.table, grad.to_dense()
        if _group.has_peers():
            caller, ranks = f"{table._caller()} (backward)", table._layout.ranks
            parts = [
                part.reshape(-1) for part in table._layout.split_by_owner(grad, range(len(grad)))
            ]
            tag, sizes = _handshake.tag_of(caller), [*map(len, parts)]
            shares, _ = _handshake.exchange(caller, tag, torch.cat(parts), sizes)
            grad = shares.view(ranks, *table.weight.shape).mean(0)
        warn_dense_cost(
            f"The loss uses {table._caller()} other than by a lookup, so every rank holds a "
            "gradient for all of its rows, and sends it. Read it as table[ids] or with "
            "F.embedding, or don't shard it."
        )
        return grad, None


class _ViewOfRows(torch.autograd.Function):
    """A view of some rows, whose gradient goes to a fetched copy of them."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, view: StandIn) -> Tensor:
        return view._alias(Geometry.of(view))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to_dense(), None


@eager
def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    with without_overrides():
        if isinstance(first, StandIn) and first._is_root:
            if func in _OF_THE_SHARD:
                result = func(first._cut.weight, *args[1:], **kwargs)
                return first if result is first._cut.weight else result
            if func in _REFUSED:
                first._refuse(
                    "is not itself a parameter, as an optimizer or a hook needs",
                    "Take this rank's shard from parameters() or named_parameters()",
                )
        lookup = _LOOKUPS.get(func)
        if lookup is not None and (result := lookup(*args, **kwargs)) is not None:
            return result
        args, kwargs = map_tensors(StandIn, _current, (args, kwargs))
        return func(*args, **kwargs)


def _current(view: StandIn) -> Tensor:
    if not view._is_root:
        return view
    table = view._cut
    return _Whole.apply(table.weight, table) if needs_grad(table.weight) else _view_of(table)


# Writes


def _writes_each_element(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether an operator writes all of a table, and needs no other rank's rows for that."""
    tags = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}
    if func.overloadpacket not in _FILLS and tags.isdisjoint(func.tags):
        return False
    alone = not any(isinstance(other, StandIn) for other in (*args[1:], *kwargs.values()))
    return alone and written_arguments(func) == [(0, "self")] and args[0]._is_whole()


def _write_shard(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    table = args[0]._cut
    _, rank, ranks = table._layout

    def own_rows(other: Tensor) -> Tensor:
        return other.expand(table.shape)[rank::ranks] if other.dim() else other

    rest, kwargs = map_tensors(Tensor, own_rows, (args[1:], kwargs))
    func(table.weight.detach(), *rest, **kwargs)
    return args[0]


def _require_same_write(table: ShardedParameter, block: range, ids: Tensor | None) -> None:
    """Each rank keeps only its own rows of a write, so the rest of one that differs is lost."""
    named = "" if ids is None else f" (checksum {zlib.crc32(ids.numpy(force=True).tobytes()):08x})"
    _group.require_same(
        table._caller(),
        [f"a write to rows in {block}{named}"],
        "Make the same write on every rank. The table was not changed.",
    )


# Lookups. Each returns None for a call that is not one in the whole table.


def _read(weight: Any, read: Callable[[ShardedParameter], Tensor]) -> Tensor | None:
    if not isinstance(weight, StandIn) or not weight._is_whole():
        return None
    learns = torch.is_grad_enabled() and (weight._is_root or weight.requires_grad)
    with torch.set_grad_enabled(learns):
        return read(weight._cut)


def _read_matrix(
    weight: Any, lookup: LookupOptions, by_frequency: bool, *inputs: Any
) -> Tensor | None:
    if by_frequency and isinstance(weight, StandIn):
        weight._refuse("can't count an id over all ranks", "Turn scale_grad_by_freq off")
    if weight.dim() != 2:
        return None
    return _read(weight, lambda table: table.reader(lookup).forward(*inputs))


def _functional(ids: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    """Serve `F.embedding` or `F.embedding_bag`, which hand on all their options, by name."""
    lookup = LookupOptions(**{k: v for k, v in options.items() if k in LookupOptions._fields})
    bags = [options[name] for name in ("offsets", "per_sample_weights") if name in options]
    return _read_matrix(weight, lookup, options["scale_grad_by_freq"], ids, *bags)


def _torch_embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    lookup = LookupOptions(None if padding_idx < 0 else padding_idx)
    return _read_matrix(weight, lookup, scale_grad_by_freq, indices)


def _gather(param: Tensor, indices: Tensor) -> Tensor | None:
    return _read(param, lambda table: table.fetch(indices.to(table.weight.device)))


def _index_select(input: Tensor, dim: int, index: Tensor) -> Tensor | None:
    along_rows = dim in (0, -input.dim()) and index.dim() <= 1
    return _gather(input, index.reshape(-1)) if along_rows else None


def _getitem(weight: Tensor, key: Any) -> Tensor | None:
    ids, *rest = key if isinstance(key, tuple) and key else (key,)
    if not isinstance(weight, StandIn) or not weight.dim():
        return None
    if not all(type(part) in (int, slice) or part is ... for part in rest):
        return None
    learns = needs_grad(weight._cut.weight if weight._is_root else weight)
    place = ids
    if learns and type(ids) is slice and ids != slice(None):
        ids = torch.arange(*ids.indices(len(weight))) if range(len(weight))[ids] else None
    elif (learns and type(ids) is int) or (type(ids) is list and {*map(type, ids)} == {int}):
        ids = torch.tensor(ids)
    rows = _gather(weight, wrapped(ids, len(weight))) if is_ids(ids) else None
    if rows is not None and type(place) in (int, slice):  # It may be written to.
        rows = _ViewOfRows.apply(rows, _current(weight).detach()[place])
    return rows[(slice(None),) * ids.dim() + (*rest,)] if rows is not None and rest else rows


_LOOKUPS: dict[Any, Callable[..., Tensor | None]] = {
    F.embedding: _functional,
    torch.embedding: _torch_embedding,
    F.embedding_bag: _functional,
    gather: _gather,
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
    Tensor.__getitem__: _getitem,
}
