"""The sharded counterparts of `nn.Embedding` and `nn.EmbeddingBag`."""

import functools
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._backends.base import HALF
from leanstep._bags import check_bags, check_mode, edges_of
from leanstep._rows import check_ids
from leanstep._torch import eager
from leanstep.distributed import _group
from leanstep.distributed._routing import ask_for_rows, ask_for_sums
from leanstep.distributed._sharded import Query, ShardedTable, exchange


def _shape_of(caller: str, embeddings: Tensor) -> tuple[int, int]:
    if embeddings.dim() != 2:
        raise ValueError(
            f"{caller}.from_pretrained: the embeddings have shape {tuple(embeddings.shape)}. "
            "Pass a matrix, with one row for each id."
        )
    return embeddings.shape[0], embeddings.shape[1]


class ShardedEmbedding(ShardedTable):
    """`nn.Embedding` with its rows spread over the ranks: `weight` is the rows `rank::ranks`.

    Each rank looks up its own ids. Every rank must make the call, if only with empty ids, and
    run backward through it. Gradients are averaged over the ranks, as DDP's are.

    Args:
        num_embeddings: The number of rows in the whole table.
        embedding_dim: The length of a row.
        padding_idx: A row that starts at zero and gets no gradient.
        max_norm: Rows that are looked up are first scaled, in place, to at most this norm.
        norm_type: The order of that norm.
        scale_grad_by_freq: Must be false.
        sparse: Whether the shard's gradient is sparse. Unlike torch's, it is by default.
        device: Where this rank's shard lives.
        dtype: The dtype of the rows.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedEmbedding
        >>> table = ShardedEmbedding.from_pretrained(torch.arange(8.0).view(4, 2))
        >>> table(torch.tensor([3, 0]))
        tensor([[6., 7.],
                [0., 1.]])
        >>> table.full_weight().shape
        torch.Size([4, 2])
    """

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = True,
    ) -> Self:
        """Copy this rank's rows out of a whole table, which may be memory-mapped.

        Every rank passes the same `embeddings`. As in torch, the table learns only if `freeze`
        is false. The other arguments are the constructor's.
        """
        rows, width = _shape_of(cls.__name__, embeddings)
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return cls(rows, width, *options, embeddings, freeze)

    @eager
    def forward(self, input: Tensor) -> Tensor:
        """Return the rows that `input` names, shaped `input.shape + (embedding_dim,)`."""
        caller = self._caller()
        if _group.has_peers():
            return exchange(caller, [(self, input)])[0]
        self._check_call(caller, input)
        check_ids(caller, input, self.num_embeddings)
        # Torch's sparse backward pass fails on a 0-d id if there is a padding row.
        rows = F.embedding(input.reshape(-1), self.weight, **self._options(self.padding_idx))
        return rows.view(*input.shape, self.embedding_dim)

    def _ask(self, caller: str, ids: Tensor) -> Query:
        self._check_call(caller, ids)
        request, places = ask_for_rows(caller, ids, self._layout)
        return Query(request, lambda rows: F.embedding(places, rows, sparse=True))


class ShardedEmbeddingBag(ShardedTable):
    """`nn.EmbeddingBag` with its rows spread over the ranks: `weight` is the rows `rank::ranks`.

    Each rank passes its own bags. Every rank must make the call, if only with no bags, and run
    backward through it. Gradients are averaged over the ranks, as DDP's are.

    Args:
        num_embeddings: The number of rows in the whole table.
        embedding_dim: The length of a row.
        max_norm: Rows that are looked up are first scaled, in place, to at most this norm.
        norm_type: The order of that norm.
        scale_grad_by_freq: Must be false.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        sparse: Whether the shard's gradient is sparse. Unlike torch's, it is by default, and it
            can be with any mode.
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: A row that starts at zero, counts in no bag and gets no gradient.
        device: Where this rank's shard lives.
        dtype: The dtype of the rows.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedEmbeddingBag
        >>> table = ShardedEmbeddingBag.from_pretrained(torch.arange(8.0).view(4, 2), mode="sum")
        >>> table(torch.tensor([3, 1, 1]), offsets=torch.tensor([0, 2]))
        tensor([[ 8., 10.],
                [ 2.,  3.]])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_mode(type(self).__name__, mode)
        options = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight)
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = True,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Self:
        """Copy this rank's rows out of a whole table, which may be memory-mapped.

        Every rank passes the same `embeddings`. As in torch, the table learns only if `freeze`
        is false. The other arguments are the constructor's.
        """
        rows, width = _shape_of(cls.__name__, embeddings)
        options = (max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        table = cls(rows, width, *options, embeddings, include_last_offset, padding_idx)
        table.weight.requires_grad_(not freeze)
        return table

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag: each row of a 2-d `input`, or each run of a 1-d one from its offset on."""
        caller, weights = self._caller(), per_sample_weights
        if _group.has_peers():
            return exchange(caller, [(self, input, offsets, weights)])[0]
        self._check_bags(caller, input, offsets, weights)
        check_ids(caller, input, self.num_embeddings)
        options = self._options(self.padding_idx)
        if self.mode != "max":
            return self._pool(input, self.weight, offsets, weights, options)
        # Torch has no sparse gradient for a maximum, so it is taken over a copy of the rows.
        distinct, places = input.unique(return_inverse=True)
        rows = F.embedding(distinct, self.weight, **options)
        return self._pool_copies(input, places, offsets, weights, rows)

    def _ask(
        self, caller: str, ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None
    ) -> Query:
        self._check_bags(caller, ids, offsets, weights)
        request, places = ask_for_rows(caller, ids, self._layout)
        bags = len(ids) if offsets is None else len(offsets) - self.include_last_offset
        if weights is None and self._owners_should_pool(bags, len(request.words)):
            return self._ask_for_sums(ids, offsets, bags)
        return Query(request, functools.partial(self._pool_copies, ids, places, offsets, weights))

    def _pool_copies(
        self,
        ids: Tensor,
        places: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        rows: Tensor,
    ) -> Tensor:
        """Pool a copy of the distinct `rows`, in which `ids` have the given `places`."""
        padding = None
        if self.padding_idx is not None and len(found := places[ids == self.padding_idx]):
            padding = int(found[0])
        options = {"padding_idx": padding, "sparse": self.mode != "max"}
        return self._pool(places, rows, offsets, weights, options)

    def _pool(
        self,
        ids: Tensor,
        rows: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        if offsets is None and ids.shape[1] == 1 and weights is None and self.padding_idx is None:
            return F.embedding(ids[:, 0], rows, **options)  # Its backward pass copies nothing.
        return F.embedding_bag(
            ids,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            **options,
        )

    def _owners_should_pool(self, bags: int, distinct: int) -> bool:
        """Tell whether a sum of each bag from each owner is less to send than the distinct rows."""
        # Half-precision sums would be rounded once for each owner.
        exact = self.mode != "max" and self.weight.dtype not in HALF
        return exact and 0 < bags * self._layout.ranks < distinct

    def _ask_for_sums(self, ids: Tensor, offsets: Tensor | None, bags: int) -> Query:
        if offsets is None:
            offsets = torch.arange(0, ids.numel(), ids.shape[1], device=ids.device)
        ids = ids.reshape(-1)
        edges = edges_of(offsets[:bags], len(ids))

        def finish(shares: Tensor) -> Tensor:
            sums = shares.view(self._layout.ranks, bags, self.embedding_dim).sum(0)
            if self.mode == "sum":
                return sums
            counted = edges
            if self.padding_idx is not None:  # The owners have left it out of the sums.
                counted = F.pad((ids != self.padding_idx).cumsum(0), (1, 0))[edges]
            return sums / counted.diff().clamp(min=1)[:, None]

        return Query(ask_for_sums(ids, edges.diff(), self._layout), finish)

    def _check_bags(
        self, caller: str, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> None:
        """Find now what torch would refuse on this rank alone, once the others had moved on."""
        self._check_call(caller, ids)
        dtype = self.weight.dtype
        check_bags(caller, ids, offsets, weights, self.mode, dtype, self.include_last_offset)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
