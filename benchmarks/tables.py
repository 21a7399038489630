"""The workload that the table benchmarks share: look ids up, back-propagate, update."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn

import leanstep
from benchmarks.harness import Step

ROWS, WIDTH, IDS = 2_000_000, 64, 8192

Factory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

#: Torch's two choices and ours, each with whether its table gives sparse gradients.
CONTENDERS: dict[str, tuple[Factory, bool]] = {
    "leanstep AdamW": (leanstep.optim.AdamW, True),
    "torch SparseAdam": (torch.optim.SparseAdam, True),
    "torch AdamW, fused": (partial(torch.optim.AdamW, fused=True), False),
}


def batches(rows: int, count: int = IDS, *, zipf: bool = False) -> Tensor:
    """Draw enough batches of ids that the rows of one have left the caches before it recurs."""
    shape = (max(4, min(2**23 // count, 2**16)), count)
    generator = torch.Generator().manual_seed(0)
    if not zipf:
        return torch.randint(rows, shape, generator=generator)
    # The k-th most popular row has a probability proportional to 1 / k, and lies anywhere.
    shares = (1 / torch.arange(1, rows + 1, dtype=torch.float64)).cumsum(0)
    draws = torch.rand(shape, dtype=torch.float64, generator=generator) * shares[-1]
    return torch.randperm(rows, generator=generator)[torch.searchsorted(shares, draws)]


def fbgemm_tables(rule: str, rows: int, width: int, count: int = 1) -> nn.Module:
    """FBGEMM's table-batched operator, which updates its tables during backward."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    spec = (rows, width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * count, optimizer=getattr(EmbOptimType, rule)
    )


class Trainer:
    """A table and its optimizer, after every row has been touched once."""

    def __init__(
        self,
        make: Factory,
        sparse: bool = True,
        rows: int = ROWS,
        width: int = WIDTH,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        weights = torch.empty(rows, width, dtype=dtype).uniform_(-1, 1)
        self.table = nn.Embedding.from_pretrained(weights, freeze=False, sparse=sparse)
        del weights  # While it is held, it has to be kept current, at dense cost.
        self.optimizer = make(self.table.parameters())
        self._upstream = torch.empty(0)
        # A dense step costs the same however many rows it touches, so one will do.
        for ids in torch.randperm(rows).split(max(IDS, rows // 256) if sparse else rows):
            self.step(ids)

    def step(self, ids: Tensor) -> None:
        if len(self._upstream) != len(ids):
            weight = self.table.weight
            self._upstream = torch.randn(len(ids), weight.shape[1], dtype=weight.dtype) / 100
        self.optimizer.zero_grad()
        self.table(ids).backward(self._upstream)
        self.optimizer.step()

    def on(self, ids: Tensor) -> Step:
        """Return a function that takes a step on the next of the given batches."""
        supply = itertools.cycle(ids.unbind())
        return lambda: self.step(next(supply))
