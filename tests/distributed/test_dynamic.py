"""Sharded and replicated dynamic tables give, on any number of ranks, what one process gives."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from leanstep import optim
from leanstep.distributed import (
    ShardedDynamicEmbedding,
    ShardedDynamicEmbeddingBag,
    ShardedEmbedding,
    look_up,
    parallelize,
)
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag
from tests.distributed.models import position
from tests.distributed.ranks import watching_traffic
from tests.nn.helpers import IDS, WIDTH, read, stream, table_of

SHARDED = ShardedDynamicEmbedding, ShardedDynamicEmbeddingBag
PLAIN = DynamicEmbedding, DynamicEmbeddingBag


class Model(nn.Module):
    def __init__(self, rows_cls, bags_cls, directory=None, max_rows=None):
        super().__init__()
        torch.manual_seed(0)
        self.rows = table_of(rows_cls, min_count=2, max_idle=4, directory=directory)
        self.means = table_of(bags_cls, min_count=3, seed=1, max_rows=max_rows)
        self.maxima = table_of(bags_cls, mode="max", seed=2)
        self.head = nn.Linear(WIDTH, 1, dtype=torch.float64)

    def forward(self, ids):
        calls = [(self.rows, ids[:, 0]), (self.means, ids), (self.maxima, ids)]
        return self.head(sum(look_up(calls))).sin().sum()


def train(model, make_optimizer, rank=0, ranks=1, steps=range(12)):
    """A step has two batches of 6 bags. The third rank gets none."""
    inner, optimizer = getattr(model, "module", model), make_optimizer(model.parameters(), lr=0.05)
    for i in steps:
        optimizer.zero_grad()
        for places in stream(2, size=10, seed=i, start=i):
            own = IDS[places].view(6, 2)[
                slice(0) if rank == 2 else slice(rank, None, min(ranks, 2))
            ]
            inner.rows.prefetch(own)
            (model(own) * ranks).backward()
        optim.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if i == 6:
            inner.maxima.remove(IDS[rank:40:ranks])
    return [
        (table.ids(), read(table, IDS[:, None]).view(-1, WIDTH))
        for table in (inner.rows, inner.means, inner.maxima)
    ]


def train_in_parallel(classes, make_optimizer, options, wrap=parallelize):
    return train(wrap(Model(*classes, **options)), make_optimizer, *position())


@pytest.mark.parametrize(("count", "make_optimizer"), [(2, optim.AdamW), (3, optim.Storm)])
def test_shards_equal_one_process(ranks, tmp_path, count, make_optimizer):
    results = ranks(count, train_in_parallel, SHARDED, make_optimizer, {"directory": tmp_path})
    for (ids, rows), *shards in zip(train(Model(*PLAIN), make_optimizer), *results, strict=True):
        assert torch.cat([own for own, _ in shards]).sort().values.equal(ids)
        assert all(0 < len(own) < len(ids) for own, _ in shards)
        for _, fetched in shards:
            torch.testing.assert_close(fetched, rows, rtol=0, atol=1e-9)


@pytest.mark.parametrize("wrap", [parallelize, DistributedDataParallel])
def test_replicas_equal_one_process(ranks, wrap):
    expected = train(Model(*PLAIN, max_rows=18), optim.AdamW)
    first, *others = ranks(3, train_in_parallel, PLAIN, optim.AdamW, {"max_rows": 18}, wrap)
    assert len(expected[1][0]) == 18
    torch.testing.assert_close(first, expected, rtol=0, atol=1e-9)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_without_a_process_group():
    results = [train(parallelize(Model(*classes)), optim.AdamW) for classes in (SHARDED, PLAIN)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def start_from_other_seeds():
    rank, _ = position()
    tables = [table_of(cls, seed=7 + rank) for cls in (ShardedDynamicEmbedding, *[PLAIN[0]] * 2)]
    wrapped = tables[0], parallelize(tables[1]), DistributedDataParallel(tables[2])
    return [table(IDS).detach() for table in wrapped]


def test_all_ranks_use_rank_0s_seed(ranks):
    rows = table_of(seed=7)(IDS).detach()
    torch.testing.assert_close(ranks(2, start_from_other_seeds), [[rows] * 3] * 2, rtol=0, atol=0)


def check_traffic():
    static = ShardedEmbedding(10, 2, dtype=torch.float64)
    tables = table_of(ShardedDynamicEmbedding), table_of(ShardedDynamicEmbeddingBag, mode="sum")
    weights = torch.rand(4, dtype=torch.float64)
    calls = [(tables[0], IDS[:9]), (static, torch.tensor([3]))]
    with watching_traffic() as sent:
        rows, _, sums = look_up([*calls, (tables[1], IDS[:4], torch.tensor([0]), weights)])
        (rows.sum() + sums.sum()).backward()
    assert len(sent) == 3  # ids, rows, gradients
    torch.testing.assert_close(sums[0], weights @ rows[:4])


def test_dynamic_tables_join_the_one_exchange(ranks):
    ranks(2, check_traffic)


def check_refusals():
    rank, _ = position()
    table = table_of(ShardedDynamicEmbedding, max_rows=9)
    everyone = table_of(ShardedDynamicEmbedding)
    everyone(IDS)
    with pytest.raises(RuntimeError, match="room for 4"):  # Only rank 1 is overfull.
        table(everyone.ids()[: 5 * rank])
    for call in (table, table.remove):
        with pytest.raises(TypeError, match="tensor of integers"):
            call(IDS.double() if rank else IDS)
    with pytest.raises(RuntimeError, match="not making the same lookup"):
        table_of(ShardedDynamicEmbedding, std=1 + rank)(IDS)
    for part in IDS.split(3):
        table(part)
    assert table.num_embeddings == 5 - rank

    replica = table_of()
    replica(IDS[rank])
    with pytest.raises(ValueError, match="checksum"):
        parallelize(replica)
    with pytest.raises(ValueError, match="checksum"):
        DistributedDataParallel(replica)


def test_all_ranks_refuse_together(ranks):
    ranks(2, check_refusals)


def check_state_dicts():
    rank, _ = position()
    whole, table = table_of(), table_of(ShardedDynamicEmbedding, seed=5)
    expected = whole(IDS).detach()
    table.load_state_dict(whole.state_dict())
    table.load_state_dict(saved := table.state_dict())
    assert torch.equal(read(table, IDS), expected)
    assert 100 < table.num_embeddings < 200
    with pytest.raises(ValueError, match="needs its own"):
        table.load_state_dict(saved | {"_extra_state": torch.tensor([1 - rank, 2])})


def test_a_shard_loads_its_own_state_dict_or_a_whole_one(ranks):
    ranks(2, check_state_dicts)
