"""Sharded lookups against torch's, option by option, and what each rank holds and sends."""

import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag, _routing, _sharded
from leanstep.distributed._layout import RowSharding
from tests.distributed.models import assert_close, assert_identical, position, randn
from tests.distributed.ranks import watching_traffic

WIDTH = 3


def compare(cls, plain_cls, rows, options, inputs_of, device):
    """Check outputs, gradients and weights against one table that sees every rank's input."""
    rank, ranks = position()
    whole = randn(rows, WIDTH, seed=0)
    table = cls.from_pretrained(whole.to(device), freeze=False, **options)
    plain = plain_cls.from_pretrained(whole.clone(), freeze=False, **options)
    for other in range(ranks):
        inputs = inputs_of(other)
        wanted = plain(*inputs)
        grad = randn(*wanted.shape[:-1], 2 * WIDTH, seed=other)
        grad = grad[..., ::2] if other == 1 else grad[..., :WIDTH]  # Neither is contiguous.
        wanted.backward(grad / ranks)
        if other == rank:
            own = inputs_of(rank)
            found = table(*(part if part is None else part.to(device) for part in own))
            found.backward(grad.to(device))
            assert_close(found.cpu(), wanted)
            if len(own) == 3:
                assert_close(own[2].grad / ranks, inputs[2].grad)
    assert table.weight.grad.is_sparse
    assert_close(table.weight.grad.to_dense().cpu(), plain.weight.grad[rank::ranks])
    assert_close(table.full_weight().cpu(), plain.weight.detach())


def draw(rows, shape, seed):
    return torch.randint(rows, shape, generator=torch.Generator().manual_seed(seed))


def check_embeddings(device="cpu"):
    shapes = [[(5,), (0,), (2, 3)], [(), (4, 0), (1,)], [(0,)] * 3, [(9000,), (3,), (0,)]]
    options = [{}, {"padding_idx": -1}, {"padding_idx": 0}, {"max_norm": 0.7, "norm_type": 1.0}]
    for rows, shape, option in itertools.product([1, 2, 11, 9001], shapes, options):

        def inputs_of(rank, rows=rows, shape=shape):
            return (draw(rows, shape[rank], rank).to(torch.int32 if rank == 1 else torch.int64),)

        compare(ShardedEmbedding, nn.Embedding, rows, option, inputs_of, device)


def check_bags(device="cpu"):
    # Long bags are summed by their owners and short ones fetched. Each rank chooses for itself.
    lengths = [
        [[2, 0, 1], [], [0, 0]],
        [[30, 0, 25], [1, 1], [40]],
        [[0, 3000], [20, 20], []],
        [(4, 1), (2, 30), (0, 2)],
    ]
    options = [{}, {"padding_idx": 4}, {"include_last_offset": True}, {"max_norm": 0.7}]
    modes = ["sum", "mean", "max", "weighted"]
    for bags, option, mode in itertools.product(lengths, options, modes):

        def inputs_of(rank, bags=bags, option=option, mode=mode):
            if isinstance(bags[rank], tuple):
                ids, offsets = draw(23, bags[rank], rank), None
            else:
                ids = draw(23, (sum(bags[rank]),), rank)
                offsets = torch.tensor([0, *itertools.accumulate(bags[rank])])
                offsets = offsets if option.get("include_last_offset") else offsets[:-1]
            if mode != "weighted":
                return ids, offsets
            return ids, offsets, randn(*ids.shape, seed=rank).requires_grad_()

        option = option | {"mode": "sum" if mode == "weighted" else mode}
        compare(ShardedEmbeddingBag, nn.EmbeddingBag, 23, option, inputs_of, device)


def on_backend(name, check):
    with mock.patch.dict(os.environ, LEANSTEP_BACKEND=name):
        check()


@pytest.mark.parametrize("check", [check_embeddings, check_bags])
@pytest.mark.parametrize(("count", "name"), [(1, "cpu"), (2, "cpu"), (3, "cpu"), (2, "portable")])
def test_lookups_match_torch(ranks, count, name, check):
    ranks(count, on_backend, name, check)


@pytest.mark.parametrize("name", ["cpu", "portable"])
@given(st.data(), st.sampled_from([1, 7, 1000, 2**40]), st.integers(1, 70))
def test_routing_names_each_row_once(name, data, rows, count):
    ids = torch.tensor(data.draw(st.lists(st.integers(0, rows - 1))), dtype=torch.int64)
    with mock.patch.dict(os.environ, LEANSTEP_BACKEND=name):
        request, places = _routing.ask_for_rows("test", ids, RowSharding(rows, 0, count))
    owners = torch.arange(count).repeat_interleave(torch.tensor(request.counts))
    assert len(request.words) == len(ids.unique())
    assert torch.equal((request.words * count + owners)[places], ids)


def look_up_far_rows():
    # The shards are mapped but never touched, apart from these rows.
    rank, rows = dist.get_rank(), 2**32 + 10
    with mock.patch.object(ShardedEmbedding, "reset_parameters"):
        table = ShardedEmbedding(rows, 1, dtype=torch.bfloat16)
    with torch.no_grad():
        table.weight[-1] = rank + 1
    return table(torch.tensor([rows - 1, 0, rows - 2])).flatten().tolist()


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux's lazy mappings")
def test_ids_beyond_32_bits(ranks):
    assert ranks(2, look_up_far_rows) == [[2, 0, 1]] * 2


def train_with_an_empty_shard():
    table = ShardedEmbedding.from_pretrained(randn(2, WIDTH, seed=0), freeze=False)
    for optimizer in (leanstep.optim.AdamW, leanstep.optim.Storm):
        optimizer = optimizer(table.parameters())
        for step in range(3):
            optimizer.zero_grad()
            table(torch.tensor([step % 2])).square().sum().backward()
            leanstep.optim.clip_grad_norm_(table.parameters(), 0.1)
            optimizer.step()
    return table.full_weight()


def test_a_table_may_have_fewer_rows_than_there_are_ranks(ranks):
    assert_close(ranks(3, train_with_an_empty_shard)[2], train_with_an_empty_shard())


def make_seeded_alike():
    torch.manual_seed(0)
    table = ShardedEmbedding(3001, 8, padding_idx=4)
    with mock.patch.object(_sharded, "_GATHERED_AT_ONCE", 1000):
        whole = table.full_weight()
    assert_identical(whole[dist.get_rank() :: 3], table.weight.detach())
    return whole, torch.rand(1)


def test_rows_start_normal_and_distinct_on_ranks_seeded_alike(ranks):
    (whole, draw), *others = ranks(3, make_seeded_alike)
    assert len(whole.unique(dim=0)) == len(whole)
    assert abs(whole.mean()) < 0.03
    assert abs(whole.std() - 1) < 0.03
    assert not whole[4].any()
    for other in others:  # The global generators are still in step, too.
        assert_identical(other, (whole, draw))


def count_traffic():
    """Gradients this wide don't ride in the message that opens their exchange."""
    table, wide = ShardedEmbedding(100_000, 8), ShardedEmbedding(100, 800)
    bags = ShardedEmbeddingBag(500, 800)
    with watching_traffic() as repeated:
        wide(torch.tensor([5, 6, 7]).repeat(1000)).sum().backward()
    with watching_traffic() as skewed, torch.no_grad():
        table((100_000 ** torch.rand(20_000) - 1).long())
    with watching_traffic() as pooled:
        bags(torch.arange(500).view(5, 100)).sum().backward()
    return repeated, skewed[-1][0] // 8, pooled


def test_traffic_is_deduplicated_pooled_and_balanced(ranks):
    results = ranks(3, count_traffic)
    for repeated, _, pooled in results:
        assert repeated[1::2] == [(3 * 800, 3 * 800)] * 2
        assert pooled[1::2] == [(15 * 800, 15 * 800)] * 2
    served = [rows for _, rows, _ in results]
    assert max(served) < 1.05 * min(served)


def vary_the_batch(sizes):
    table, counts = ShardedEmbedding(200_000, 1), []
    whole = table.full_weight()
    for size in sizes:
        ids = torch.arange(size if dist.get_rank() else 1)
        with watching_traffic() as calls:
            assert_identical(table(ids), whole[ids])
        counts.append((len(calls), calls[0][0]))
    return counts


def test_requests_ride_in_the_first_message_once_their_size_is_known(ranks):
    sizes = [9000, 9000, 9500, 200_000, 200_000, 10, 10]
    first, second = ranks(2, vary_the_batch, sizes)
    assert first == second
    assert [count for count, _ in first] == [3, 3, 2, 3, 3, 3, 2]
    assert max(size for _, size in first) < 1.2 * 9500
    assert first[-1][1] < 30


def kilobytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure_memory(path, cls):
    def live(rows):
        Path("/proc/self/clear_refs").write_text("5")
        before = kilobytes("VmRSS")
        table = cls(rows, 64, sparse=True)
        optimizer = leanstep.optim.AdamW(table.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            table(torch.randint(rows, (500,))).sum().backward()
            optimizer.step()
        trained = kilobytes("VmHWM") - before
        leanstep.save(path, table, optimizer)
        optimizer = leanstep.optim.AdamW(table.parameters())
        leanstep.load(path, table, optimizer)
        whole = 3 * rows * 64 * 4 / 1024
        return trained / whole, (kilobytes("VmHWM") - before) / whole

    live(100)  # Loads the code.
    return live(200_000 * dist.get_world_size())


needs_proc = pytest.mark.skipif(
    not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc"
)


@needs_proc
def test_a_rank_holds_its_share_and_little_more(ranks, tmp_path):
    for training, with_checkpoint in ranks(2, measure_memory, tmp_path, ShardedEmbedding):
        assert training < 1.1 / 2
        assert with_checkpoint < 1.25 / 2


@needs_proc
def test_a_checkpoint_takes_no_second_copy_of_a_plain_table(ranks, tmp_path):
    ((_, with_checkpoint),) = ranks(1, measure_memory, tmp_path, nn.Embedding)
    assert with_checkpoint < 1.25


def load_state_dicts():
    rank, plain = dist.get_rank(), nn.Embedding.from_pretrained(randn(10, WIDTH, seed=0))
    table = ShardedEmbedding(10, WIDTH, dtype=torch.float64)
    table.load_state_dict(plain.state_dict())
    states = [None, None]
    dist.all_gather_object(states, table.state_dict())
    table.load_state_dict(states[rank])
    with pytest.raises(ValueError, match=f"saved by rank {1 - rank} of 2"):
        table.load_state_dict(states[1 - rank])
    with pytest.raises(ValueError, match="this rank's shard"):
        table.weight = plain.weight
    assert_identical(table.full_weight(), plain.weight.detach())
    return repr(table)


def test_a_state_dict_holds_the_whole_table_or_this_ranks_shard(ranks):
    assert ranks(2, load_state_dicts)[1] == "ShardedEmbedding(10, 3, rank 1 of 2)"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ShardedEmbedding(-1, 2), "-1 rows"),
        (lambda: ShardedEmbedding(5, 2, padding_idx=5), "padding_idx=5"),
        (lambda: ShardedEmbedding(5, 2, scale_grad_by_freq=True), "scale_grad_by_freq"),
        (lambda: ShardedEmbedding(5, 2, _weight=torch.zeros(4, 2)), r"shape \(4, 2\)"),
        (lambda: ShardedEmbedding.from_pretrained(torch.zeros(4)), r"shape \(4,\)"),
        (lambda: ShardedEmbeddingBag(5, 2, mode="min"), "mode='min'"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("cls", [ShardedEmbedding, ShardedEmbeddingBag])
def test_pretrained_tables_are_frozen_copies(cls):
    whole = torch.ones(4, 2)
    table = cls.from_pretrained(whole)
    whole.zero_()
    assert not table.weight.requires_grad
    assert table.full_weight().all()
