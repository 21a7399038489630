"""Trouble on one rank becomes a clear error on every rank, and never a hang."""

import functools
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel

from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag, parallelize
from tests.distributed import models
from tests.distributed.models import Model
from tests.distributed.ranks import meet

IDS, OFFSETS = torch.tensor([1, 2, 3]), torch.tensor([0, 2])

BAD_BAGS = {
    "high id": ((torch.tensor([1, 10, 2]), OFFSETS), IndexError, "index 10 is out of range"),
    "negative id": ((torch.tensor([[-1]]),), IndexError, "index -1 is out of range"),
    "float ids": ((torch.tensor([]), OFFSETS), TypeError, "not torch.float32"),
    "list": (([1, 2], OFFSETS), TypeError, "not list"),
    "device": ((IDS.to("meta"), OFFSETS), ValueError, "ids are on meta"),
    "no offsets": ((IDS,), ValueError, "without offsets"),
    "float offsets": ((IDS, OFFSETS.float()), ValueError, "offsets must be 1-d"),
    "list of offsets": ((IDS, [0, 2]), TypeError, "offsets must be a tensor, not list"),
    "late start": ((IDS, torch.tensor([1, 2])), ValueError, "must start at 0"),
    "falling": ((IDS, torch.tensor([0, 2, 1])), ValueError, "never fall"),
    "beyond": ((IDS, torch.tensor([0, 4])), ValueError, "within the 3 ids"),
    "weights": ((IDS, OFFSETS, torch.ones(3)), ValueError, "need mode='sum'"),
}


def pass_bad_input(case):
    arguments, kind, message = BAD_BAGS[case]
    rank, ranks = models.position()
    table, guilty = ShardedEmbeddingBag(10, 2), rank == ranks - 1
    with pytest.raises(kind, match=message if guilty else f"On rank {ranks - 1}: .*{message}"):
        table(*(arguments if guilty else (IDS, OFFSETS)))
    table(IDS, OFFSETS).sum().backward()  # The ranks are still in step.


@pytest.mark.parametrize("case", BAD_BAGS)
def test_bad_input_on_one_rank_raises_on_all(ranks, case):
    pass_bad_input(case)
    ranks(3, pass_bad_input, case)


def disagree():
    rank, model = dist.get_rank(), nn.ModuleList(ShardedEmbedding(10, 2) for _ in range(2))
    parallelize(model)
    with pytest.raises(RuntimeError, match="not making the same lookup"):
        model[rank](IDS)
    with pytest.raises(RuntimeError, match="not making the same"), torch.set_grad_enabled(rank > 0):
        model[0](IDS)
    with pytest.raises(RuntimeError, match="not making the same lookup"):
        ShardedEmbedding(10, 2 + rank)(IDS)
    with pytest.raises(ValueError, match=r"rank 0 has .*\(10, 2\), where rank 1 has .*\(11, 2\)"):
        parallelize(ShardedEmbedding(10 + rank, 2))


def test_ranks_that_disagree_all_raise(ranks):
    ranks(2, disagree)


def use_different_results():
    results = [ShardedEmbedding(10, 2)(IDS) for _ in range(2)]
    with pytest.raises(RuntimeError, match="not running backward through the same lookup"):
        results[dist.get_rank()].sum().backward()


def test_gradients_never_reach_the_wrong_table(ranks):
    ranks(2, use_different_results)


def cross_a_retained_lookup():
    rank, (first, second) = dist.get_rank(), (ShardedEmbedding(10, 2) for _ in range(2))
    old = first(IDS).sum()
    old.backward(retain_graph=rank == 1)  # Rank 0 can't tell that there is one to confuse.
    first.zero_grad()
    new = second(IDS).sum()
    with pytest.raises(RuntimeError, match="not running backward through the same lookup"):
        (old if rank else new).backward()
    assert first.weight.grad is second.weight.grad is None


def test_gradients_never_reach_the_wrong_table_after_retain_graph(ranks):
    ranks(2, cross_a_retained_lookup)


def skip_a_batch_together():
    table = ShardedEmbedding(10, 2)
    table(IDS)
    for _ in range(2):
        table(IDS).sum().backward()
    return table.weight.grad.to_dense().sum()


def test_all_ranks_may_skip_a_backward_pass(ranks):
    assert sum(ranks(2, skip_a_batch_together)) == 12


def skip_a_batch_alone(kind, wrap, then):
    model = wrap(Model(kind))
    optimizer = models.ours("AdamW", model)
    models.train(model, optimizer, range(2))
    before = models.weights(model)
    optimizer.zero_grad(set_to_none=False)
    loss = models.loss_of(model, 3)
    if dist.get_rank() == 0:
        go_on = loss.backward
    elif then == "continue":
        go_on = functools.partial(models.train, model, optimizer, [5])
    elif then == "clip":
        go_on = functools.partial(nn.utils.clip_grad_norm_, model.parameters(), 1.0)
    else:
        go_on = optimizer.step
    with pytest.raises(RuntimeError, match=r"skip(s|ped) a backward pass"):
        go_on()
    models.assert_identical(models.weights(model), before)


@pytest.mark.parametrize(
    ("kind", "wrap", "then"),
    [
        *(("sharded", parallelize, then) for then in ("continue", "clip", "step")),
        *((kind, parallelize, "continue") for kind in ("sparse", "dense")),
        ("sparse", DistributedDataParallel, "continue"),
    ],
)
def test_a_rank_that_skips_its_backward_pass_fails_all(ranks, kind, wrap, then):
    ranks(3, skip_a_batch_alone, kind, wrap, then)


def skip_a_step_alone(kind, wrap):
    model = Model(kind)
    model.head.requires_grad_(kind != "sharded")  # Shards alone must notice too.
    model = wrap(model)
    optimizer = models.ours("AdamW", model)
    models.loss_of(model, 0).backward()
    if dist.get_rank() == 0:
        optimizer.step()
    with pytest.raises(RuntimeError, match=r"skip(s|ped) .* step"):
        models.loss_of(model, 1).backward()


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [("sharded", parallelize), ("dense", parallelize), ("sparse", DistributedDataParallel)],
)
def test_a_rank_that_skips_a_step_fails_all(ranks, kind, wrap):
    ranks(2, skip_a_step_alone, kind, wrap)


def lose_a_rank(kind, moment):
    model = Model(kind)
    model.head.requires_grad_(False)  # So that the error is ours, and not DDP's.
    model = parallelize(model)
    loss = models.loss_of(model, 0)
    if moment == "forward":
        loss.backward()
    meet("the end")
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="lost touch with another rank"):
        (models.loss_of(model, 1) if moment == "forward" else loss).backward()


@pytest.mark.parametrize(
    ("count", "kind", "moment"),
    [(3, "sharded", "forward"), (2, "sharded", "backward"), (2, "sparse", "backward")],
)
def test_a_rank_that_dies_fails_the_others(ranks, count, kind, moment):
    ranks(count, lose_a_rank, kind, moment, dying=[1])


def skip_a_lookup():
    if dist.get_rank() == 0:
        set_timeout = getattr(dist, "set_timeout", dist.distributed_c10d._set_pg_timeout)
        set_timeout(timedelta(seconds=1))
        with pytest.raises(RuntimeError, match="within the process group's timeout"):
            ShardedEmbedding(10, 2)(IDS)


def test_a_rank_that_never_calls_times_out(ranks):
    ranks(2, skip_a_lookup)


def misuse(early):
    with pytest.raises(RuntimeError, match=r"made as rank 0 of 1.*after init_process_group"):
        early(IDS)
    table = ShardedEmbedding(10, 2)
    before = table.full_weight()
    with pytest.raises(RuntimeError, match="takes shards for replicas"):
        DistributedDataParallel(table)
    assert table.full_weight().equal(before)
    with pytest.raises(RuntimeError, match="can't be traced"):
        make_fx(ShardedEmbedding(10, 2))(IDS)

    tied = nn.Sequential(ShardedEmbedding(10, 2), nn.Linear(2, 5))
    with pytest.raises(ValueError, match="already wrapped"):
        parallelize(parallelize(tied))
    with pytest.raises(ValueError, match="not one of the model's parameters"):
        parallelize(tied, sparse=tied[1].bias)
    with pytest.raises(ValueError, match="only the default process group"):
        parallelize(tied, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="replicas would drift apart"):
        parallelize(nn.Embedding(10, 2, max_norm=1.0, sparse=True))
    tied[1].weight = tied[0].weight
    with pytest.raises(ValueError, match="'1' is tied to a sharded table"):
        parallelize(tied)


def test_misuse_is_named(ranks):
    ranks(2, misuse, ShardedEmbedding(10, 2))
