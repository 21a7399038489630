"""`DynamicEmbedding` and `DynamicEmbeddingBag`."""

import os

import torch
from torch import Tensor

from leanstep._bags import check_bags, check_mode
from leanstep._tables.lock import LOCK
from leanstep._torch import eager
from leanstep.nn._dynamic_table import DynamicTable


class DynamicEmbedding(DynamicTable):
    """An `nn.Embedding` for which any int64 is an id, and which gives ids their rows as they come.

    Ids are admitted in `train()` mode with gradients on. Any other id reads as zeros and gets no
    gradient. Two ids never share a row. Train it with an optimizer of leanstep's, which may be
    made while the table is still empty.

    **Initializers.** `normal_`, `uniform_`, `constant_` and those built on them, applied to all of
    `weight`, also set how the ids to come will start. So does arithmetic with a number before the
    first lookup. An initializer that reads the shape sees one row in a new table.

    **Eviction and counts.** An id with a gradient pending is never evicted, so it is an error if
    one step's ids don't fit in `max_rows`. Counts for `min_count` are exact for the 2^20 waiting
    ids seen most recently, or for as many as the table has rows, so an id may be admitted late but
    never early. To train the rows that you have and admit no more, put the table alone in `eval()`
    mode. Reentrant activation checkpointing hides a `no_grad()` inside it, so ids are admitted
    there.

    **Memory.** Besides its row and state, an id costs about 28 bytes, and a table holds up to 2^31
    - 2 of them. Freed rows are reused but not given back. A large table reserves addresses so that
    it can grow without a copy, which shows as virtual size. On Windows, growth copies.

    **`weight`** has the rows in no useful order, so it can't be indexed, tied or replaced, and a
    copy of it can't be written back once the ids have changed. `AveragedModel`, and in-place
    arithmetic such as `lerp_` between two tables, match rows by id. After a load, `AveragedModel`
    needs a `multi_avg_fn`.

    **State dicts** have copies of the live entries under `row_ids` and `rows`, with their recency,
    the waiting ids and the seed. With a smaller `max_rows`, the most recently trained are loaded.
    Rows from elsewhere load as `ids` and `weight`, with `strict=False`. Loading may move rows, so a
    run with stochastic rounding resumes only up to that noise.

    Args:
        embedding_dim: The length of a row.
        max_rows: The most ids that may have a row. The least recently trained make room.
        min_count: An id is admitted when it has occurred this many times.
        max_idle: An id loses its row when this many steps have not trained it.
        std: A row starts from N(0, std^2), unless `nn.init` says otherwise.
        seed: A row's start depends on this and on its id, and on nothing else. By default it is
            drawn from torch's generator, and loading a saved table brings that table's.
        padding_idx: An id that is never admitted, and so always reads as zeros.
        directory: Keep the rows and their optimizer state in files here. It must be
            new or empty. The files are working space, and are deleted with the table.
        memory: With a `directory`, the bytes of its cache. See `leanstep.offload`.
        device: Where results go. The table itself stays in host memory.
        dtype: The dtype of the rows.

    Examples:
        >>> import torch, leanstep
        >>> table = leanstep.nn.DynamicEmbedding(4, max_rows=1000)
        >>> optimizer = leanstep.optim.AdamW(table.parameters())
        >>> table(torch.tensor([-7, 2**62, -7])).sum().backward()
        >>> optimizer.step()
        >>> table.ids().tolist()
        [-7, 4611686018427387904]
        >>> table.eval()(torch.tensor([5])).tolist()
        [[0.0, 0.0, 0.0, 0.0]]
    """

    @eager
    def forward(self, input: Tensor) -> Tensor:
        """Return the rows of some ids, shaped `input.shape + (embedding_dim,)`."""
        with LOCK:
            return self._read(self._rows_of(input)).to(self._device)


class DynamicEmbeddingBag(DynamicTable):
    """An `nn.EmbeddingBag` for which any int64 is an id. See `DynamicEmbedding`.

    An id without a row is a row of zeros: it counts in a mean, and can be a maximum. There is no
    `include_last_offset`, so of offsets such as TorchRec's, pass `offsets[:-1]`.

    Args:
        embedding_dim: The length of a row.
        mode: How a bag's rows are pooled: "sum", "mean" or "max".
        max_rows: The most ids that may have a row. The least recently trained make room.
        min_count: An id is admitted when it has occurred this many times.
        max_idle: An id loses its row when this many steps have not trained it.
        std: A row starts from N(0, std^2), unless `nn.init` says otherwise.
        seed: A row's start depends on this and on its id, and on nothing else. By default it is
            drawn from torch's generator, and loading a saved table brings that table's.
        padding_idx: An id that is never admitted, and is left out of its bag.
        directory: Keep the rows and their optimizer state in files here.
        memory: With a `directory`, the bytes of its cache. See `leanstep.offload`.
        device: Where results go. The table itself stays in host memory.
        dtype: The dtype of the rows.

    Examples:
        >>> import torch
        >>> from leanstep.nn import DynamicEmbeddingBag, hash_ids
        >>> table = DynamicEmbeddingBag(8, min_count=2)
        >>> words = hash_ids("to be or not to be".split())
        >>> table(words, offsets=torch.tensor([0, 2])).shape, table.num_embeddings
        (torch.Size([2, 8]), 2)
    """

    def __init__(
        self,
        embedding_dim: int,
        *,
        mode: str = "mean",
        max_rows: int | None = None,
        min_count: int = 1,
        max_idle: int | None = None,
        std: float = 1.0,
        seed: int | None = None,
        padding_idx: int | None = None,
        directory: str | os.PathLike[str] | None = None,
        memory: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_mode(type(self).__name__, mode)
        super().__init__(
            embedding_dim,
            max_rows=max_rows,
            min_count=min_count,
            max_idle=max_idle,
            std=std,
            seed=seed,
            padding_idx=padding_idx,
            directory=directory,
            memory=memory,
            device=device,
            dtype=dtype,
        )
        self.mode = mode

    @eager
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool each bag: each row of a 2-d `input`, or each run of a 1-d one from its offset on."""
        ids, offsets, weights = self._checked_bags(input, offsets, per_sample_weights)
        with LOCK:
            return self._pool(self._rows_of(ids), offsets, weights, self.mode).to(self._device)

    def _checked_bags(self, *given: Tensor | None) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Bring the arguments of `forward` to the host, and check them before any is admitted."""
        ids = self._as_ids(given[0])
        offsets, weights = (x.cpu() if isinstance(x, Tensor) else x for x in given[1:])
        check_bags(self._caller(), ids, offsets, weights, self.mode, self.weight.dtype)
        return self._without_padding(ids, offsets, weights)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
