"""Several lookups in one exchange give what torch's tables give, called one by one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanstep import optim
from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag, look_up, parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, position, randn
from tests.distributed.ranks import watching_traffic

IDS = torch.tensor([1, 2, 3])


def assorted_tables(rows_cls, bags_cls):
    return nn.ModuleList(
        [
            rows_cls.from_pretrained(randn(9001, 3, seed=0), freeze=False, padding_idx=2),
            bags_cls.from_pretrained(randn(23, 5, seed=1), freeze=False, padding_idx=1),
            rows_cls.from_pretrained(randn(7, 2, seed=2), freeze=True),
            rows_cls.from_pretrained(randn(2, 1, seed=3).float(), freeze=False),
            nn.Embedding.from_pretrained(randn(5, 2, seed=4)),
            bags_cls.from_pretrained(randn(11, 4, seed=5), freeze=False, mode="sum"),
        ]
    )


def assorted_calls(tables, rank, many):
    """Rank 0 has its owners sum the long bag, and rank 2 has no ids. One table is called twice."""
    generator, count = torch.Generator().manual_seed(rank), [6, 2, 0][rank]

    def draw(index, *shape):
        table = tables[index]
        ids = torch.randint(table.num_embeddings, shape, generator=generator)
        return table, ids.to(table.weight.device)

    weights = randn(count, seed=rank).to(tables[5].weight.device)
    return [
        draw(0, count * many),
        draw(1, count // 2, 1 if rank else 30),
        draw(2, count, 2),
        draw(3, count),
        draw(4, count),
        (*draw(5, count), torch.arange(0, count, 2, device=weights.device), weights),
        draw(0, count),
    ]


def score(results):
    # The float32 table's gradient is exact, at any number of ranks up to 3.
    return sum((x.sin() if x.dtype == torch.float64 else 6 * x).sum() for x in results)


def check_many(device="cpu"):
    rank, ranks = position()
    for many in (1, 1500):  # Short requests ride along in the first message.
        tables = assorted_tables(ShardedEmbedding, ShardedEmbeddingBag).to(device)
        found = look_up(assorted_calls(tables, rank, many))
        score(found).backward()
        plain = assorted_tables(nn.Embedding, nn.EmbeddingBag)
        for other in range(ranks):
            wanted = [table(*arguments) for table, *arguments in assorted_calls(plain, other, many)]
            (score(wanted) / ranks).backward()
            if other == rank:
                assert_close([x.cpu() for x in found], wanted)
                assert [x.requires_grad for x in found] == [x.requires_grad for x in wanted]
        for table, whole in zip(tables, plain, strict=True):
            if whole.weight.grad is None:
                assert table.weight.grad is None
            else:
                assert_close(table.weight.grad.to_dense().cpu(), whole.weight.grad[rank::ranks])


@pytest.mark.parametrize("count", [1, 2, 3])
def test_assorted_lookups_match_torch(ranks, count):
    ranks(count, check_many)


class Joint(Model):
    def __init__(self, recomputed):
        super().__init__("sharded")
        self.recomputed = recomputed

    def features(self, items, words):
        first, second = look_up([(self.items, items), (self.words, words)])
        return first + second.tanh()

    def forward(self, *ids):
        if self.recomputed:
            return self.head(checkpoint(self.features, *ids, use_reentrant=False)).squeeze(1)
        return self.head(self.features(*ids)).squeeze(1)


def run_joint(recomputed):
    model = parallelize(Joint(recomputed))
    models.train(model, models.ours("AdamW", model), range(14))
    return models.weights(model)


@pytest.mark.parametrize("recomputed", [False, True])
def test_training_matches_one_process(ranks, recomputed):
    for found in ranks(3, run_joint, recomputed):
        assert_close(found, models.expected("AdamW", range(14)))


def leave_results_out():
    tables = [ShardedEmbedding(10, width) for width in range(1, 9)]
    with watching_traffic() as traffic:
        look_up((table, IDS) for table in tables)[dist.get_rank()].sum().backward()
    assert all(table.weight.grad is None for table in tables[2:])
    return len(traffic), torch.stack([table.weight.grad.to_dense().sum() for table in tables[:2]])


def test_tables_share_three_collectives_whichever_results_a_rank_uses(ranks):
    (count, first), (_, second) = ranks(2, leave_results_out)
    assert count == 3
    assert (first + second).tolist() == [1.5, 3]


def train_tables_in_turn():
    kinds = (ShardedEmbedding, ShardedEmbedding, ShardedEmbeddingBag)
    tables = nn.ModuleList(kind.from_pretrained(randn(20, 2, seed=0), False) for kind in kinds)
    optimizer = optim.AdamW(tables.parameters(), lr=0.1, weight_decay=0.5)
    for step in range(9):  # Later steps leave out tables that have rows behind.
        optimizer.zero_grad()
        look_up((table, IDS[None] + step) for table in tables)[step % 3].sin().sum().backward()
        optimizer.step()
    return [table.full_weight() for table in tables]


def test_a_table_that_no_rank_uses_takes_no_step(ranks):
    for found in ranks(2, train_tables_in_turn):
        assert_close(found, train_tables_in_turn())


class Doubling(ShardedEmbedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def look_up_altered_tables():
    tables = [Doubling(10, 2), *(ShardedEmbedding(10, 2) for _ in range(3))]
    tables[1].register_forward_hook(lambda table, ids, rows: -rows)
    tables[2].forward = tables[0].forward
    assert_identical(look_up((table, IDS) for table in tables), [table(IDS) for table in tables])
    with nn.modules.module.register_module_forward_hook(lambda table, ids, rows: -rows):
        assert_identical(look_up([(tables[3], IDS)]), [-tables[3].full_weight()[IDS]])


def test_hooks_and_overrides_still_run(ranks):
    ranks(2, look_up_altered_tables)


def go_wrong():
    rank, model = dist.get_rank(), nn.ModuleList(ShardedEmbedding(10, 2) for _ in range(2))
    first, second = parallelize(model).module
    with pytest.raises(IndexError, match="ShardedEmbedding '1': index 10 is out of range"):
        look_up([(first, IDS), (second, IDS + 7 * rank)])
    for calls in ([(first, IDS)], [(second, IDS), (first, IDS)]):
        with pytest.raises(RuntimeError, match="not making the same lookup"):
            look_up(calls if rank else [(first, IDS), (second, IDS)])
    with first.register_forward_hook(lambda *_: None) as hook:
        if rank:
            hook.remove()
        with pytest.raises(RuntimeError, match=r"hook .* must be on every rank"):
            look_up([(first, IDS), (second, IDS)])
    assert_identical(look_up([(second, IDS)]), [second.full_weight()[IDS]])


def test_one_ranks_mistake_raises_on_all(ranks):
    ranks(2, go_wrong)


def test_calls_must_be_tuples_that_start_with_a_table():
    table = ShardedEmbedding(10, 2)
    for calls in ((table, IDS), [(IDS, table)], [()], {table: IDS}):
        with pytest.raises(TypeError, match=r"calls\[0\] .* starts with a table"):
            look_up(calls)
    assert look_up([]) == []
