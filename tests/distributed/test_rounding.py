"""Replicas in fewer than 32 bits stay equal, whatever one rank reads by itself."""

import io
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep.distributed import parallelize

ROWS = 2048

READS = {
    "save": lambda model: torch.save(model.state_dict(), io.BytesIO()),
    "slice": lambda model: model.first.weight[100:900].sum(),
    "many slices": lambda model: [model.first.weight[:1500].sum() for _ in range(2)],
    "rows": lambda model: model.first.weight[torch.arange(0, ROWS, 2), 0],
    "lookup": lambda model: model(torch.arange(0, ROWS, 2)),
    "held": lambda model: model.first.weight.untyped_storage(),
    "flush": lambda model: leanstep.flush(model.first),
}


class Model(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.first, self.second = (nn.Embedding(ROWS, 8, dtype=dtype) for _ in range(2))

    def forward(self, ids):
        return (self.first(ids) * self.second(ids)).float().sin().sum()


def train(wrap, dtype, bits):
    warnings.simplefilter("ignore", leanstep.DenseCostWarning)
    results = {}
    for case, read in READS.items():
        model = leanstep.sparsify(Model(dtype))
        wrapped = wrap(model)
        optimizer = leanstep.optim.AdamW(model.parameters(), lr=0.05, state_bits=bits)
        kept = []
        for step in range(5):
            optimizer.zero_grad()
            wrapped(torch.randint(ROWS, (200,))).backward()
            if (step, dist.get_rank()) == (3, 1):
                with torch.no_grad():
                    kept.append(read(model))
            optimizer.step()
            if (step, dist.get_rank()) == (1, 0):
                with torch.no_grad():
                    read(model)
        results[case] = [param.detach().clone() for param in model.parameters()]
    return results


@pytest.mark.parametrize(
    "setup",
    [
        (DistributedDataParallel, torch.bfloat16, 32),
        (parallelize, torch.float32, 8),
    ],
    ids=["bfloat16", "8-bit state"],
)
def test_one_rank_may_read_alone(ranks, setup):
    torch.testing.assert_close(*ranks(2, train, *setup), rtol=0, atol=0)
