"""A plain parameter that `sparsify` is told of costs its rows, and a big one is pointed out."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from tests.insides import is_behind, is_listed

LOOKUPS = {
    "index": lambda table, ids: table[ids],
    "index and slice": lambda table, ids: table[ids, :],
    "from the end": lambda table, ids: table[-ids - 1],
    "embedding": lambda table, ids: F.embedding(ids, table, padding_idx=2),
    "sparse embedding": lambda table, ids: F.embedding(ids, table, sparse=True),
    "bag": lambda table, ids: F.embedding_bag(ids, table),
    "index_select": lambda table, ids: table.index_select(0, ids[0]),
}


class Factors(nn.Module):
    def __init__(self, look_up=LOOKUPS["index"], rows=30):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Parameter(torch.randn(rows, 16, dtype=torch.float64))
        self.bias = nn.Parameter(torch.zeros(rows, dtype=torch.float64))
        self.head, self.look_up = nn.Linear(16, 1).double(), look_up

    def forward(self, ids):
        return (self.head(self.look_up(self.table, ids)).sum() + self.bias[ids].sum()).square()


def train(model, module=optim, shift=0, wrap=lambda step: step):
    opt = module.AdamW(model.parameters(), lr=0.1)

    @wrap
    def step(ids):
        opt.zero_grad()
        model(ids).backward()
        opt.step()

    for number in range(5):
        step(torch.tensor([[1, 2], [2, 9]]) + 3 * (number % 3) + shift)
    return opt


@pytest.mark.parametrize("module", [optim, torch.optim], ids=["ours", "torchs"])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_named_parameter_trains_as_a_dense_one(name, module):
    ours = leanstep.sparsify(Factors(LOOKUPS[name]), ["table", "b*"])
    dense = Factors(LOOKUPS["index" if name == "sparse embedding" else name])
    train(ours, module), train(dense, torch.optim)
    if module is optim:
        assert all(is_behind(p) and is_listed(p.grad) for p in (ours.table, ours.bias))
    torch.testing.assert_close(ours.state_dict(), dense.state_dict(), rtol=0, atol=1e-10)


@pytest.mark.parametrize("name", ["from the end", "embedding", "index_select"])
def test_a_named_parameter_costs_its_rows_in_a_traced_step(name):
    ours, dense = leanstep.sparsify(Factors(LOOKUPS[name]), "table"), Factors(LOOKUPS[name])
    train(ours, wrap=leanstep.trace), train(dense, torch.optim)
    assert is_behind(ours.table)
    torch.testing.assert_close(ours.state_dict(), dense.state_dict(), rtol=0, atol=1e-10)


def test_a_module_stands_for_its_bare_parameters_and_a_shared_one_has_all_its_names():
    model = Factors()
    leanstep.sparsify(nn.ModuleDict({"first": model, "second": model}), "second")
    train(model)
    assert [is_behind(p) for p in model.parameters()] == [True, True, False, False]


def test_copies_and_replacements_are_tables_too():
    model = copy.deepcopy(leanstep.sparsify(Factors(), ["table", "bias"]))
    model.table = nn.Parameter(torch.randn(40, 16, dtype=torch.float64))
    train(model.float())
    assert is_behind(model.table)
    assert is_behind(model.bias)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["0", "1.tabel"], "Did you mean '1.table'"), ("2", "no table"), ([3], "as names")],
)
def test_bad_names_change_nothing(names, message):
    model = nn.Sequential(nn.Embedding(3, 2), Factors(), nn.ReLU())
    with pytest.raises((TypeError, ValueError), match=message):
        leanstep.sparsify(model, names)
    assert not model[0].sparse


def test_one_that_cannot_become_a_table_is_named():
    model = Factors()
    model.view = model.table[:3]
    with pytest.warns(leanstep.DenseCostWarning, match="'table' stays dense.*a view"):
        leanstep.sparsify(model, "table")


def test_a_big_one_that_was_not_named_is_pointed_out_once(capsys):
    model = leanstep.sparsify(Factors(rows=2**14))
    with pytest.warns(leanstep.DenseCostWarning, match=r"sparsify\(model, 'table'\)") as caught:
        opt = train(model)
    assert [warning.filename for warning in caught] == [__file__]
    leanstep.summary(model, opt)
    assert "sparsify(model, 'table')" in capsys.readouterr().out


def test_a_big_one_whose_rows_are_all_used_is_pointed_out_only_if_it_was_named():
    model = Factors(lambda table, ids: table[ids] @ table.T @ table, rows=2**14)
    train(leanstep.sparsify(model))
    with pytest.warns(leanstep.DenseCostWarning, match="scoring against all rows"):
        train(leanstep.sparsify(model, "table"))


def on_two_ranks():
    rank, dense = torch.distributed.get_rank(), Factors()
    train(nn.parallel.DistributedDataParallel(dense), torch.optim, shift=rank)
    for wrap in (nn.parallel.DistributedDataParallel, leanstep.distributed.parallelize):
        ours = leanstep.sparsify(Factors(), ["table", "bias"])
        train(wrap(ours), shift=rank)
        assert is_behind(ours.table)
        torch.testing.assert_close(ours.state_dict(), dense.state_dict(), rtol=0, atol=1e-10)


def test_named_parameters_train_on_two_ranks(ranks):
    ranks(2, on_two_ranks)
