"""Tables that step together share a history and a launch, and still part when they must."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import _options, optim
from leanstep._backends import cpu
from leanstep._rules import recorder
from leanstep.testing import assert_close
from tests.insides import table_of
from tests.optimizers import EVERY_OPTIMIZER, LAZY, Config
from tests.references import as_sparse
from tests.twins import ADAMW

SHAPES = [(30, 5), (7, 5), (200, 3), (11, 16)]


def make_tables(sparse=True, module=nn.Embedding):
    torch.manual_seed(1)
    return [module(*shape, sparse=sparse, dtype=torch.float64) for shape in SHAPES]


def backward(tables, seed, used=None):
    generator = torch.Generator().manual_seed(seed)
    for number, table in enumerate(tables):
        table.zero_grad()
        ids = torch.randint(table.num_embeddings, (3, 2), generator=generator)
        if used is None or number in used:
            (table(ids) - 1).square().sum().backward()


def weights(tables):
    return [table.weight for table in tables]


@pytest.mark.filterwarnings("ignore:.* needs every row")
@pytest.mark.parametrize(
    "config", [ADAMW, Config(optim.SGD, {"lr": 0.02, "momentum": 0.9})], ids=str
)
@given(st.lists(st.tuples(st.sets(st.integers(0, 3)), st.sampled_from([None, 0, 2])), max_size=12))
def test_tables_may_sit_steps_out_and_be_read_apart(config, backend, schedule):
    ours, dense = make_tables(), make_tables(sparse=False)
    opts = config(weights(ours)), config.twin(weights(dense))
    everyone = [(None, None)] * 3
    for step, (used, read) in enumerate(everyone + schedule + everyone):
        for tables, opt in zip((ours, dense), opts, strict=True):
            opt.param_groups[0]["lr"] *= 0.95
            backward(tables, step, used)
            opt.step()
        if read is not None:
            assert_close(ours[read].weight.data, dense[read].weight.data)
    assert_close(weights(ours), weights(dense))


@pytest.mark.parametrize("config", LAZY, ids=str)
def test_stepping_together_gives_what_stepping_apart_does(config, backend):
    together, apart = make_tables(), make_tables()
    opts = [config(weights(together)), *(config([weight]) for weight in weights(apart))]
    for step in range(6):
        backward(together, step), backward(apart, step)
        for opt in opts:
            opt.step()
    assert_close(weights(together), weights(apart))


@pytest.mark.parametrize("groups", [False, True])
@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_a_step_is_one_launch_and_records_no_rule(config, groups, monkeypatch):
    tables, launches = make_tables(module=nn.EmbeddingBag), []
    opt = config([{"params": [w]} for w in weights(tables)] if groups else weights(tables))
    for step in range(4):
        backward(tables, step)
        opt.step()
    step_rows = cpu.step_rows
    monkeypatch.setattr(cpu, "step_rows", lambda *a: launches.append(len(a[1])) or step_rows(*a))
    monkeypatch.setattr(recorder, "Value", None)
    opt.step()
    assert launches == [len(SHAPES)]


def test_tables_share_one_history():
    tables = make_tables()
    opt = ADAMW(weights(tables))
    for step in range(3):
        backward(tables, step)
        opt.step()
    assert len({id(table_of(weight).backlog.history) for weight in weights(tables)}) == 1


def test_a_bad_id_in_one_table_leaves_all_as_they_were():
    ours, dense = make_tables(), make_tables(sparse=False)
    opts = ADAMW(weights(ours)), ADAMW.twin(weights(dense))
    for step in range(3):
        for tables, opt in zip((ours, dense), opts, strict=True):
            backward(tables, step)
            opt.step()
    ours[1].weight.grad = as_sparse(
        torch.tensor([7]), ours[1].weight.detach()[:1] * 1, (7, *ours[1].weight.shape[1:])
    )
    with pytest.raises(IndexError, match="index 7 is out of range for a table of 7 rows"):
        opts[0].step()
    assert_close(weights(ours), weights(dense))


def test_making_an_optimizer_reads_each_group_a_fixed_number_of_times(monkeypatch):
    reads, read = [], _options.read
    monkeypatch.setattr(_options, "read", lambda *a, **k: reads.append(1) or read(*a, **k))
    optim.AdamW([{"params": [nn.Parameter(torch.ones(1))]} for _ in range(100)])
    assert len(reads) <= 300


@pytest.mark.parametrize("module", [nn.Embedding, nn.EmbeddingBag])
def test_lookups_with_more_ids_than_rows_give_one_summed_gradient(module, backend):
    ours = module(40, 64, sparse=True, dtype=torch.float64)
    dense = module(40, 64, _weight=ours.weight.detach().clone())
    opts = ADAMW(ours.parameters()), ADAMW.twin(dense.parameters())
    for _ in range(4):
        batches = torch.randint(30, (3, 1100, 2))
        for table, opt in zip((ours, dense), opts, strict=True):
            opt.zero_grad()
            sum(table(ids).sin().mean() for ids in batches).backward()
            opt.step()
        assert_close(ours.weight.grad.to_dense(), dense.weight.grad)
    assert ours.weight.grad._nnz() == 30
    assert_close(ours.weight, dense.weight)
