"""N ranks give what one process gives on the whole batch."""

import contextlib
import copy
import io
import itertools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep.distributed import parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, train, weights

STEPS = range(14)

SETUPS = {
    "ddp": (("sparse",), DistributedDataParallel),
    "replicated": (("sparse",), parallelize),
    "sharded": (("sharded",), parallelize),
    "mixed": (("sparse", "sharded"), parallelize),
}


def build(setup, **options):
    kinds, wrap = SETUPS[setup]
    return wrap(Model(*kinds, **options))


def run(setup, name, clip=None):
    model = build(setup)
    norms = train(model, models.ours(name, model), STEPS, clip=clip)
    return weights(model), norms


def test_every_optimizer_is_covered():
    classes = {name for name in leanstep.optim.__all__ if name[0].isupper()}
    optimizers = {n for n in classes if hasattr(getattr(leanstep.optim, n), "_rule")}
    assert optimizers == set(models.OPTIONS)


@pytest.mark.parametrize("name", models.OPTIONS)
@pytest.mark.parametrize("setup", ["ddp", "replicated", "sharded"])
@pytest.mark.parametrize("count", [2, 3])
def test_ranks_match_one_process(ranks, count, setup, name):
    (first, _), *others = ranks(count, run, setup, name)
    assert_close(first, models.expected(name, STEPS))
    for other, _ in others:
        assert_identical(other, first)


@pytest.mark.parametrize("setup", ["replicated", "sharded"])
def test_one_rank_and_no_group_match_too(ranks, setup):
    for found, _ in (*ranks(1, run, setup, "AdamW"), run(setup, "AdamW")):
        assert_close(found, models.expected("AdamW", STEPS))


@pytest.mark.parametrize("order", [1.0, 2.0, math.inf])
@pytest.mark.parametrize("setup", SETUPS)
def test_clipping_uses_the_norm_over_all_shards(ranks, setup, order):
    model, optimizer = models.reference("AdamW")
    norms = train(model, optimizer, STEPS, clip=order)
    assert min(norms) > 0.5
    for found in ranks(3, run, setup, "AdamW", order):
        assert_close(found, (weights(model), norms))


def run_after(change):
    model = Model("sharded")
    if change == "deepcopy":
        model = copy.deepcopy(model)
    elif change == "to_empty":
        state = model.state_dict()
        model.to("meta").to_empty(device="cpu").load_state_dict(state)
    elif change == "assign":
        model.load_state_dict(Model("dense").state_dict(), assign=True)
    else:
        buffer = io.BytesIO()
        torch.save(model, buffer)
        model = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    model = parallelize(model)
    train(model, models.ours("Storm", model), STEPS)
    return weights(model)


@pytest.mark.parametrize("change", ["deepcopy", "to_empty", "assign", "pickle"])
def test_a_replaced_weight_is_still_known_as_a_shard(ranks, change):
    assert_close(ranks(2, run_after, change)[1], models.expected("Storm", STEPS))


def accumulate(model, optimizer, no_sync):
    for step in STEPS:
        optimizer.zero_grad()
        with no_sync():
            models.loss_of(model, 2 * step).backward()
        models.loss_of(model, 2 * step + 1).backward()
        optimizer.step()
    return weights(model)


def run_accumulating(skip_sync):
    model = build("mixed")
    no_sync = model.no_sync if skip_sync else contextlib.nullcontext
    return accumulate(model, models.ours("AdamW", model), no_sync)


@pytest.mark.parametrize("skip_sync", [False, True])
def test_gradients_accumulate(ranks, skip_sync):
    wanted = accumulate(*models.reference("AdamW"), contextlib.nullcontext)
    for found in ranks(2, run_accumulating, skip_sync):
        assert_close(found, wanted)


def run_torchs_optimizer():
    model = Model("sharded")
    model.items.sparse = model.words.sparse = False
    model = parallelize(model)
    train(model, torch.optim.AdamW(model.parameters(), **models.OPTIONS["AdamW"]), STEPS)
    return weights(model)


def test_shards_can_have_dense_gradients(ranks):
    assert_close(ranks(3, run_torchs_optimizer)[0], models.expected("AdamW", STEPS))


def run_compiled():
    model = build("mixed")
    with warnings.catch_warnings():  # Dynamo causes this one itself, after any graph break.
        warnings.filterwarnings("ignore", "The .grad attribute of a Tensor that is not a leaf")
        train(torch.compile(model, backend="eager"), models.ours("AdamW", model), range(4))
    return weights(model)


def test_a_compiled_model_matches(ranks):
    assert_close(ranks(2, run_compiled)[0], models.expected("AdamW", range(4)))


def run_with_reads(setup, read):
    model = build(setup, dtype=torch.float32)
    optimizer, steps = models.ours("AdamW", model), iter(range(100))

    def between():
        if next(steps) % 3:
            return
        if read == "flush and save":
            optimizer.flush()
        if dist.get_rank() == 0 and read == "look up":
            with torch.no_grad():
                ids = torch.arange(models.ROWS)
                model.module(ids, ids[:, None])
        elif dist.get_rank() == 0:
            torch.save(model.module.state_dict(), io.BytesIO())

    train(model, optimizer, range(12), between=between)
    return weights(model)


@pytest.mark.parametrize("read", ["look up", "flush and save"])
@pytest.mark.parametrize("setup", ["ddp", "replicated"])
def test_replicas_stay_identical_while_rank_0_reads(ranks, setup, read):
    assert_identical(*ranks(2, run_with_reads, setup, read))


@pytest.mark.parametrize("setup", ["ddp", "replicated"])
def test_replicas_differ_by_rounding_if_rank_0_alone_saves(ranks, setup):
    torch.testing.assert_close(*ranks(2, run_with_reads, setup, "save"), rtol=0, atol=2e-6)


def run_in_half(setup, dtype):
    model = build(setup, dtype=dtype, seed=dist.get_rank())
    before = weights(model)
    train(model, models.ours("AdamW", model), STEPS)
    return before, weights(model)


@pytest.mark.parametrize(
    ("setup", "dtype"),
    list(itertools.product(["ddp", "replicated", "mixed"], [torch.bfloat16, torch.float16])),
)
def test_half_precision_replicas_round_alike_on_ranks_seeded_apart(ranks, setup, dtype):
    (before, after), *others = ranks(3, run_in_half, setup, dtype)
    assert all(
        after[name].isfinite().all() and (after[name] != before[name]).any() for name in after
    )
    for _, other in others:
        assert_identical(other, after)


def run_through_torchs_state_dicts(setup, name):
    model = build(setup)
    optimizer, before = models.ours(name, model), weights(model)
    model_state, state = get_state_dict(model, optimizer)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=state)
    assert_identical(weights(model), before)
    assert [int(entry["step"]) for entry in optimizer.state.values()] == [0] * 4
    assert int(optimizer.auxiliary_parameters().shared[0]) == 0

    train(model, optimizer, STEPS[:5])
    model_state, state = get_state_dict(model, optimizer)
    model = build(setup, seed=7)
    optimizer = models.ours(name, model)
    set_state_dict(model, optimizer, model_state_dict=model_state, optim_state_dict=state)
    train(model, optimizer, STEPS[5:])
    return weights(model)


@pytest.mark.parametrize("name", models.OPTIONS)
@pytest.mark.parametrize("setup", ["ddp", "mixed"])
def test_get_and_set_state_dict_take_no_step(ranks, setup, name):
    found = ranks(2, run_through_torchs_state_dicts, setup, name)
    assert_close(found[1], models.expected(name, STEPS))
