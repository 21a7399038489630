"""Torch's own tools take a shard for a part of its table, or raise."""

import copy
import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import leanstep
from leanstep.distributed import ShardedDynamicEmbedding, ShardedEmbedding, parallelize
from leanstep.nn import DynamicEmbedding
from tests.distributed import models
from tests.distributed.models import Model, assert_close, position, randn, train, weights

KINDS = ["sparse", "dense", "dynamic", "two rows"]


def table_of(kind):
    """Return a sharded table, or in a lone process a plain one, and ids for each of 3 ranks."""
    sharded = dist.is_initialized()
    if kind == "dynamic":
        cls = ShardedDynamicEmbedding if sharded else DynamicEmbedding
        return cls(4, seed=1), torch.arange(6).view(3, 2)
    rows = 2 if kind == "two rows" else 10  # The third rank's shard is then empty.
    cls, sparse = ShardedEmbedding if sharded else nn.Embedding, sharded and kind != "dense"
    table = cls.from_pretrained(randn(rows, 4, seed=0).float(), freeze=False, sparse=sparse)
    return table, torch.arange(6).view(3, 2) % rows


def scale_and_clip(kind, order):
    table, ids = table_of(kind)
    model, scaler = parallelize(table), torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer, found = leanstep.optim.SGD(model.parameters(), lr=0.1), []
    own = ids[dist.get_rank()] if dist.is_initialized() else ids
    for factor in (1.0, 1e36, 1.0, 1.0):  # At the second step, one row overflows.
        optimizer.zero_grad()
        loss = (model(own).sin().sum(-1) * torch.where(own == 1, factor, 1.0)).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, order)
        scaler.step(optimizer)
        scaler.update()
        found += [float(norm) if factor == 1 else 0.0, scaler.get_scale()]
    with torch.no_grad():
        return found, model(ids)


@pytest.mark.parametrize("order", [2.0, math.inf])
@pytest.mark.parametrize("kind", KINDS)
def test_the_scaler_and_torchs_clipping_see_all_shards(ranks, kind, order):
    wanted = scale_and_clip(kind, order)
    assert wanted[0][1::2] == [2.0**16, 2.0**15, 2.0**15, 2.0**16]
    for found in ranks(3, scale_and_clip, kind, order):
        torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)


def clip_with_a_gradient_on_one_rank():
    table, unused = (ShardedEmbedding.from_pretrained(torch.ones(8, 4), False) for _ in range(2))
    if dist.get_rank() == 0:
        table.weight.sum().backward()
    assert leanstep.optim.clip_grad_norm_([table.weight, unused.weight], 9.0) == 4
    if dist.get_rank() == 0:
        go_on = functools.partial(nn.utils.clip_grad_norm_, table.weight, 1.0)
    else:  # Torch's passes over a shard with no gradient.
        go_on = functools.partial(table, torch.tensor([1]))
    with pytest.raises(RuntimeError, match="not making the same"):
        go_on()


def test_a_shard_may_have_no_gradient(ranks):
    ranks(2, clip_with_a_gradient_on_one_rank)


def clip_by_hand():
    model = parallelize(Model("sharded"))
    before, optimizer = weights(model), models.ours("SGD", model)
    models.loss_of(model, 0).backward()
    norm = sum(param.grad.square().sum() for param in model.parameters()).sqrt()
    for param in model.parameters():
        param.grad.data.div_(norm)
    with pytest.raises(RuntimeError, match="clipped by a sum over one rank's shard"):
        optimizer.step()
    models.assert_identical(weights(model), before)


def test_clipping_by_one_shards_sum_is_refused(ranks):
    ranks(2, clip_by_hand)


def step_a_big_dense_shard():
    table = parallelize(ShardedEmbedding(40_000, 16, sparse=False))
    optimizer = leanstep.optim.AdamW(table.parameters())
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        table(torch.tensor([1, 2])).sum().backward()
        optimizer.step()
    assert not table.module.weight.grad.is_sparse


def test_a_shard_that_is_dense_on_purpose_gets_no_warning(ranks):
    ranks(2, step_a_big_dense_shard)


FILLS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.xavier_uniform_,
    nn.init.kaiming_normal_,
    functools.partial(nn.init.trunc_normal_, std=0.02, a=-0.04, b=0.04),
    lambda weight: weight.data.normal_(),
    lambda weight: nn.init.normal_(weight, generator=torch.Generator().manual_seed(1)),
]


def initialise():
    for fill in FILLS:
        for sparse in (True, False):
            torch.manual_seed(0)
            table = copy.deepcopy(ShardedEmbedding(101, 8, sparse=sparse)).double()
            fill(table.weight)
            assert len(parallelize(table).module.full_weight().unique(dim=0)) == 101
    draw = torch.rand(1)
    for fill in (nn.init.orthogonal_, lambda w: w.data.copy_(torch.randn_like(w))):
        for use in (parallelize, lambda table: table(torch.tensor([1]))):
            torch.manual_seed(0)
            fill((table := ShardedEmbedding(101, 8, padding_idx=0)).weight)
            with pytest.raises(ValueError, match="same rows"):
                use(table)
    nn.init.zeros_(table.weight)
    parallelize(table)
    parallelize(ShardedEmbedding.from_pretrained(randn(50, 8, seed=0).repeat_interleave(2, 0)))
    return draw


def test_shards_never_start_with_the_same_rows(ranks):
    first, second = ranks(2, initialise)
    assert first == second, "Generators that were in step stay so."


def load_rank_0s_state(module, directory):
    model = Model("sharded")
    model.items.sparse = model.words.sparse = module == "leanstep"
    cls = leanstep.optim.AdamW if module == "leanstep" else torch.optim.AdamW
    make = functools.partial(cls, **models.OPTIONS["AdamW"])
    model = parallelize(model)
    train(model, optimizer := make(model.parameters()), range(3))
    saved = [own := copy.deepcopy(optimizer.state_dict())]
    dist.broadcast_object_list(saved, src=0)
    with pytest.raises(dcp.CheckpointException, match="keep only one rank's"):
        dcp.save(own, checkpoint_id=directory)

    optimizer = make(model.parameters())
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="rank 0 of 2, but this is rank 1"):  # noqa: PT012
            optimizer.load_state_dict(saved[0])
            optimizer.step()  # Torch's optimizer is stopped here.
    optimizer.load_state_dict(own)
    train(model, optimizer, range(3, 6))
    return weights(model)


@pytest.mark.parametrize("module", ["leanstep", "torch"])
def test_another_ranks_optimizer_state_is_refused(ranks, module, tmp_path):
    for found in ranks(2, load_rank_0s_state, module, tmp_path):
        assert_close(found, models.expected("AdamW", range(6)))


def penalise():
    model = parallelize(Model("sharded" if position()[1] > 1 else "dense"))
    optimizer = leanstep.optim.SGD(model.parameters(), lr=0.1)
    (models.loss_of(model, 0) + model.module.items.weight.square().sum()).backward()
    leanstep.optim.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return weights(model)


def test_a_sum_over_the_shard_in_the_loss_is_one_over_the_table(ranks):
    assert_close(ranks(2, penalise)[0], penalise())


def scales(table):
    fills = [nn.init.xavier_uniform_, nn.init.xavier_normal_]
    for fill in (nn.init.kaiming_uniform_, nn.init.kaiming_normal_):
        fills += [fill, functools.partial(fill, mode="fan_out")]
    views = table.weight, table.weight.data, table.weight.T
    return [fill(view).std().item() for fill in fills for view in views]


def scales_of_a_shard():
    return scales(ShardedEmbedding(2001, 32))


def test_fans_are_those_of_the_whole_table(ranks):
    for found in ranks(2, scales_of_a_shard):
        assert found == pytest.approx(scales(nn.Embedding(2001, 32)), rel=0.03)
