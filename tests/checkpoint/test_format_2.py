"""The saved sample of format 2, which stands for users' checkpoints. It must always load."""

from pathlib import Path
from unittest import mock

import torch
from torch import nn

import leanstep
from leanstep._checkpoint import compaction
from leanstep.distributed import ShardedDynamicEmbedding, ShardedEmbedding
from tests.checkpoint.runs import Run, parts
from tests.distributed.models import assert_close, randn

#: What `save_sample` wrote on two ranks.
FORMAT_2 = Path(__file__).parent / "data" / "format-2"


class Sample(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.table = ShardedEmbedding.from_pretrained(randn(150, 2, seed=0), freeze=False)
        self.stream = ShardedDynamicEmbedding(
            2, min_count=2, max_idle=7, seed=seed, dtype=torch.float64
        )
        self.head = nn.Parameter(randn(2, seed=1))

    def forward(self, ids):
        return (self.table(ids % 150) + self.stream(ids % 200)) @ self.head


def start(seed=0):
    """One table's idle steps have a closed form, and the other's are replayed."""
    run = Run(model=Sample(seed))
    closed = {"params": [run.module.table.weight, run.module.head], "decoupled_weight_decay": True}
    groups = [closed, {"params": [run.module.stream.weight]}]
    run.optimizer = leanstep.optim.Adam(groups, lr=0.05, weight_decay=0.1)
    run.model(torch.arange(120).repeat(2))
    return run


def save_sample(path):
    with mock.patch.object(compaction, "has_room", return_value=True):
        start().save(path, 3, steps=2)


def contents(run):
    with torch.no_grad():
        return run.module(torch.arange(600)), run.module.stream.ids()


def test_format_2_loads():
    assert len(parts(FORMAT_2)) == 3
    loaded, wanted = start(seed=None).load(FORMAT_2), start().train(6)
    assert_close(contents(loaded), contents(wanted))
    assert_close(contents(loaded.train()), contents(wanted.train()))
