"""A moving average of sharded and replicated tables is that of one process."""

import functools
import pickle

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep.distributed import ShardedDynamicEmbedding, ShardedEmbedding, parallelize
from tests.distributed.models import position, randn

IDS = torch.arange(60)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharded = ShardedEmbedding.from_pretrained(randn(900, 4, seed=0), freeze=False)
        self.copied = nn.Embedding.from_pretrained(randn(900, 4, seed=1), freeze=False, sparse=True)
        self.dynamic = ShardedDynamicEmbedding(4, seed=0, dtype=torch.float64)

    def forward(self, ids):
        return self.sharded(ids) + self.copied(ids) + self.dynamic(ids)


def start():
    model = parallelize(Model()) if position()[1] > 1 else Model()
    optimizer = leanstep.optim.AdamW(model.parameters(), lr=0.05)
    return model, optimizer, leanstep.optim.EMA(optimizer, 0.8)


def averaged(model, ema):
    with ema.applied(), torch.no_grad():
        return model(IDS)


def train(path):
    (rank, ranks), (model, optimizer, ema) = position(), start()
    for step in range(9):
        ids = torch.randint(60, (6,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(ids[rank::ranks]).sin().sum() * ranks).backward()
        optimizer.step()
        if step % 4 == 0:
            leanstep.save(path, model, [optimizer, ema], incremental=True)
    ema.load_state_dict(ema.state_dict())
    return averaged(model, ema)


def test_two_ranks_average_as_one_does(ranks, tmp_path):
    expected = train(tmp_path / "one")
    found = ranks(2, train, tmp_path / "two")
    model, optimizer, ema = start()
    leanstep.load(tmp_path / "two", model, [optimizer, ema])
    for values in (*found, averaged(model, ema)):
        torch.testing.assert_close(values, expected, rtol=0, atol=1e-10)


def start_before_wrapping(path):
    sharding = functools.partial(parallelize, shard="0")
    for wrap in (DistributedDataParallel, parallelize, sharding):
        for sparse, load in ((False, None), (True, None), (True, "dict"), (True, "checkpoint")):
            model = nn.Sequential(nn.Embedding(60, 2, sparse=sparse), nn.Linear(2, 2))
            optimizer = leanstep.optim.SGD(model.parameters(), lr=0.1)
            ema = leanstep.optim.EMA(optimizer)
            if load is not None:
                state = ema.state_dict()
                for entry in state["state"].values():
                    next(iter(entry.values())).zero_()
            if load == "dict":
                ema.load_state_dict(state)
            elif load == "checkpoint":
                leanstep.save(path, model, [optimizer, ema])
                leanstep.load(path, model, [optimizer, ema])
            wrapped = wrap(model)
            expected = torch.zeros(60, 2) if load else model(IDS)
            torch.testing.assert_close(averaged(model, ema), expected, rtol=0, atol=0)
            if not sparse and wrap is DistributedDataParallel:
                pickle.dumps(wrapped)


def test_an_average_from_before_wrapping_starts_at_rank_0s_weights_unless_loaded(ranks, tmp_path):
    ranks(2, start_before_wrapping, tmp_path / "saved")
