"""A collection of tables is replicated by `parallelize`, as its separate tables would be."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import leanstep
from leanstep.distributed import parallelize
from leanstep.nn import EmbeddingCollection
from tests.distributed.models import assert_close, assert_identical, position, randn

SHAPES = {"user": (40, 4), "tags": (9, 2), "item": (30, 4)}


class Separate(nn.ModuleDict):
    def forward(self, ids):
        return torch.cat([table(ids[:, i]) for i, table in enumerate(self.values())], 1)

    def table(self, name):
        return self[name].weight


def dense_only(group, bucket):
    assert not bucket.buffer().is_sparse  # NCCL has no sparse all-reduce.
    return allreduce_hook(group, bucket)


def train(collected, with_head):
    """Each rank starts from other weights, so it must be given rank 0's."""
    rank, ranks = position()
    starts = {name: randn(*shape, seed=rank + shape[0]) for name, shape in SHAPES.items()}
    tables = Separate({k: nn.EmbeddingBag.from_pretrained(w, False) for k, w in starts.items()})
    if collected:
        tables = EmbeddingCollection.from_modules(tables)
    head = nn.PReLU(dtype=torch.float64) if with_head else nn.Identity()
    model = parallelize(nn.Sequential(tables, head))
    if collected and with_head:
        model.register_comm_hook(None, dense_only)
    family = leanstep.optim if collected else torch.optim
    optimizer = family.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    for step in range(6):
        ids = torch.randint(9, (6, 3, 2), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        model(ids[rank::ranks]).square().mean().backward()
        assert all(weight.grad.is_sparse == collected for weight in tables.parameters())
        optimizer.step()
    return {name: tables.table(name).detach().clone() for name in SHAPES}


@pytest.mark.parametrize("with_head", [False, True])
def test_replicas_match_torchs_tables_in_one_process(ranks, with_head):
    first, second = ranks(2, train, True, with_head)
    assert_identical(first, second)
    assert_close(first, train(False, with_head))


def wrap_other_tables():
    rows = (5, 7) if position()[0] else (7, 5)
    with pytest.raises(ValueError, match="Build the same model on every rank"):
        parallelize(EmbeddingCollection({"user": (rows[0], 4), "item": (rows[1], 4)}))


def test_ranks_whose_tables_differ_within_one_parameter_are_refused(ranks):
    ranks(2, wrap_other_tables)
