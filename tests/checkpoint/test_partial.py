"""A checkpoint loads into a model that is wrapped, cast or changed, and into several optimizers."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep._checkpoint import contents
from leanstep.distributed import parallelize
from leanstep.nn import EmbeddingCollection
from tests.checkpoint.runs import ROWS, Model, Run, weights
from tests.checkpoint.test_dynamic import Stream
from tests.distributed.models import assert_close, assert_identical, position


def load_loosely(*arguments):
    with pytest.warns(UserWarning, match="only what matches") as seen:
        leanstep.load(*arguments, strict=False)
    return str(seen.pop(UserWarning).message)


def test_what_matches_is_loaded_and_the_rest_is_listed(tmp_path):
    run, model = Run().save(tmp_path, 2), Model(seed=5)
    model.head, model.shops = nn.Linear(3, 1, bias=False), nn.Embedding(5, 2, sparse=True)
    model.users = leanstep.nn.DynamicEmbedding(2)
    before = copy.deepcopy(model.state_dict())
    groups = [{"params": module.parameters()} for module in (model.shops, model.table, model.head)]
    optimizer = leanstep.optim.AdamW(groups, lr=0.5)
    report = load_loosely(tmp_path, model, optimizer)
    assert all(name in report for name in ("shops.weight", "users.weight", "head.weight"))
    assert_close(model.state_dict(), before | {"table.weight": run.weights()["table"]})
    saved = run.optimizer.state[run.module.table.weight]
    assert_close(optimizer.state[model.table.weight]["exp_avg"], saved["exp_avg"])
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates[:2] == [0.5, run.optimizer.param_groups[0]["lr"]]


def grow(path, kind, incremental):
    run, grown = Run(kind), Run(kind, seed=5, rows=ROWS + 9)
    emas = [leanstep.optim.EMA(each.optimizer, 0.5) for each in (run, grown)]
    for _ in range(2):
        leanstep.save(path, run.train().model, [run.optimizer, emas[0]], incremental=incremental)
    new = torch.arange(ROWS, ROWS + 9)
    fresh, grown.step = grown.module.table(new).detach(), run.step
    assert f"first {ROWS} rows" in load_loosely(path, grown.model, [grown.optimizer, emas[1]])
    assert_identical(grown.module.table(new).detach(), fresh)
    with emas[0].applied(), emas[1].applied():
        assert_identical(grown.module.table(new).detach(), fresh)
        assert_close(grown.weights(), run.weights())
    assert_close(grown.train().weights(), run.train().weights())


@pytest.mark.parametrize("incremental", [False, True])
def test_a_table_may_have_grown(ranks, tmp_path, incremental):
    grow(tmp_path / "plain", "sparse", incremental)
    ranks(2, grow, tmp_path / "sharded", "sharded", incremental)


def add_features(path, shard):
    def build(**tables):
        torch.manual_seed(len(tables))
        model = nn.Sequential(EmbeddingCollection(tables, dtype=torch.float64))
        plain, model = copy.deepcopy(model), parallelize(model, shard)
        return plain, model, leanstep.optim.AdamW(model.parameters(), lr=0.1)

    plain, old, optimizer = build(a=(301, 4), gone=(8, 4), b=(200, 4), raw=(None, 4))
    for step in range(3):
        optimizer.zero_grad()
        old(torch.full((2, 4), step)).square().sum().backward()
        optimizer.step()
        leanstep.save(path, old, optimizer, incremental=True)
    leanstep.load(path, plain)
    tables = {"new": (5, 4), "b": (210, 4), "a": (301, 4), "wide": (7, 6), "raw": (None, 4)}
    wanted, model, optimizer = build(**tables)
    with torch.no_grad():
        wanted[0].table("a")[:], wanted[0].table("b")[:200] = map(plain[0].table, "ab")
    report = load_loosely(path, model, optimizer)
    assert all(name in report for name in ("'new'", "'gone'", "'b' had 200", "weights.6"))
    leanstep.save(path, model)
    leanstep.load(path, found := build(**tables)[0])
    assert_close(dict(found[0].weights), dict(wanted[0].weights))
    assert found[0].table("raw").ids().tolist() == [0, 1, 2]


def test_a_collection_takes_its_tables_by_name(ranks, tmp_path):
    add_features(tmp_path / "plain", None)
    ranks(2, add_features, tmp_path / "sharded", "0")


@pytest.mark.parametrize("increments", [0, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_loads_into_another_dtype(tmp_path, dtype, increments):
    run = Run().train()
    leanstep.save(tmp_path, run.model, run.optimizer, extra=run.step)
    run.save(tmp_path, increments)
    leanstep.load(tmp_path, served := Model(seed=5, dtype=dtype))
    resumed, wanted = Run(seed=5, dtype=dtype).load(tmp_path), run.weights()
    for found in (weights(served), resumed.weights()):
        assert_identical(found, {key: value.to(dtype) for key, value in wanted.items()})
    ours, theirs = (r.optimizer.state[r.module.table.weight]["exp_avg"] for r in (resumed, run))
    torch.testing.assert_close(ours, theirs.float())


def test_a_dynamic_table_loads_into_another_dtype(tmp_path):
    run = Stream().fill().save(tmp_path, 3)
    resumed, served = Stream(bits=32).load(tmp_path), Stream(bits=32)
    leanstep.load(tmp_path, served.module)
    for found in (resumed, served):
        torch.testing.assert_close(found.weights()["rows"], run.weights()["rows"].float())


def wrap_inside(path):
    def build(seed):
        model = Model(seed=seed)
        model.table = torch.compile(model.table, backend="eager")
        model.head = torch.compile(DistributedDataParallel(model.head), backend="eager")
        return model, leanstep.optim.AdamW(model.parameters())

    run, (model, optimizer) = Run().save(path / "plain", 2), build(5)
    leanstep.load(path / "plain", model, optimizer)
    leanstep.save(path / "wrapped", model, optimizer, extra=run.step, incremental=True)
    assert_close(Run(seed=6).load(path / "wrapped").train().weights(), run.train().weights())


def test_wrappers_at_any_depth_make_no_difference(ranks, tmp_path):
    ranks(2, wrap_inside, tmp_path)


def load_alone(path):
    run, served = Run("sharded").save(path, 2), Model(seed=5)
    wanted = run.weights()
    if position()[0] == 1:
        assert leanstep.load(path, served, collective=False) == run.step
        assert_close(weights(served), wanted)
        with pytest.raises(ValueError, match=r"collective=False, but .* is sharded"):
            leanstep.load(path, run.model, collective=False)
    run.save(path)


def test_one_rank_can_load_alone(ranks, tmp_path):
    ranks(2, load_alone, tmp_path)


def test_several_optimizers_and_an_average_are_saved_together(tmp_path):
    def build(seed):
        model = Model(seed=seed)
        ours = leanstep.optim.AdamW(model.table.parameters(), lr=0.1)
        return model, [torch.optim.Adam(model.head.parameters()), ours, leanstep.optim.EMA(ours)]

    def train(model, optimizers):
        model.zero_grad()
        model(torch.arange(5)).square().sum().backward()
        for optimizer in optimizers[:2]:
            optimizer.step()
        return weights(model), optimizers[2].state_dict()["state"]

    (model, optimizers), (other, others) = build(0), build(5)
    for _ in range(3):
        train(model, optimizers)
        leanstep.save(tmp_path, model, optimizers, incremental=True)
    leanstep.load(tmp_path, other, others[::-1])
    assert_close(train(other, others), train(model, optimizers))


def test_keys_that_were_saved_with_a_wrappers_name_still_load(tmp_path):
    run, other = Run(), Run(seed=5)
    for each in (run, other):
        each.module.table = torch.compile(each.module.table, backend="eager")
    with mock.patch.object(contents, "_wrappers", return_value=[]):  # as in format 2
        leanstep.save(tmp_path, run.model, run.optimizer, incremental=True)
    assert_identical(other.load(tmp_path).module.state_dict(), run.module.state_dict())
