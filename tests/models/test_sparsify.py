"""`sparsify` picks the tables that gain, and `summary` says what each one costs."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import leanstep
from leanstep import optim
from tests.insides import is_behind, is_listed

BIG = (25_000, 16)
IDS = torch.tensor([[1, 2], [2, 9]])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(2.0, dtype=self.weight.dtype)


class Normalised(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids, F.layer_norm(self.weight, (16,)), sparse=self.sparse)


def tied_to(other):
    model = nn.ModuleDict({"table": nn.Embedding(*BIG), "other": other})
    other.weight = model.table.weight
    return model


def alone(table):
    return nn.ModuleDict({"table": table})


def hooked():
    model = alone(nn.Embedding(*BIG))
    model.table.weight.register_hook(lambda grad: grad.index_fill(0, IDS[0], 0))
    return model


def in_the_same_memory():
    model = nn.ModuleDict({"table": nn.Embedding(*BIG), "other": nn.Linear(16, BIG[0])})
    model.other.weight.data = model.table.weight.data
    return model


def lines(model, opt, capsys):
    leanstep.summary(model, opt)
    rows = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()[1:]]
    return {name: rest for name, *rest in rows}


LEFT_DENSE = [
    ("frozen", lambda: alone(nn.Embedding(*BIG).requires_grad_(False))),
    ("tied to other", lambda: tied_to(nn.Linear(16, BIG[0]))),
    ("tied to other", lambda: tied_to(nn.EmbeddingBag(*BIG, mode="max"))),
    ("shares memory", in_the_same_memory),
    ("scale_grad_by_freq", lambda: alone(nn.Embedding(*BIG, scale_grad_by_freq=True))),
    ("max", lambda: alone(nn.EmbeddingBag(*BIG, mode="max"))),
    ("computed", lambda: alone(parametrizations.weight_norm(nn.Embedding(*BIG)))),
    ("lookup of its own", lambda: alone(Normalised(*BIG))),
]


@pytest.mark.parametrize(("reason", "make"), LEFT_DENSE, ids=[row[0] for row in LEFT_DENSE])
def test_a_table_that_would_not_gain_is_left_alone(reason, make, capsys):
    model = leanstep.sparsify(make())
    assert not model.table.sparse
    assert reason in lines(model, optim.AdamW(model.parameters()), capsys)["table"][-1]


class Jagged(nn.Embedding):
    def forward(self, ids):
        texts = torch.nested.nested_tensor([ids[0], ids[1, :1]], layout=torch.jagged)
        return super().forward(texts).values()


@pytest.mark.parametrize(
    "make",
    [
        lambda: alone(nn.Embedding(*BIG, padding_idx=2, max_norm=1.0)),
        lambda: alone(Jagged(*BIG, padding_idx=2)),
        lambda: alone(nn.EmbeddingBag(*BIG)),
        lambda: alone(Scaled(*BIG)),
        lambda: alone(nn.Embedding(int(IDS.max()) + 3, 2)),
        hooked,
        lambda: tied_to(nn.EmbeddingBag(*BIG, mode="sum")),
    ],
)
def test_a_sparsified_model_trains_as_the_dense_one_does(make):
    results = []
    for module in (torch.optim, optim):
        torch.manual_seed(0)
        model = make().double()
        opt = module.AdamW(model.parameters(), lr=0.1)
        if module is optim:
            assert leanstep.sparsify(model) is model
        for step in range(3):
            opt.zero_grad()
            sum(table(IDS + step).square().sum() for table in model.values()).backward()
            opt.step()
        results.append(model.table.weight)
    assert is_listed(model.table.weight.grad)
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_a_meta_table_becomes_sparse_and_a_sparse_one_stays_so():
    tables = nn.Embedding(*BIG, device="meta"), nn.Embedding(3, 2, sparse=True)
    leanstep.sparsify(nn.ModuleList([*tables, nn.LazyLinear(2)]))
    assert all(table.sparse for table in tables)


def after_ddp():
    model = nn.parallel.DistributedDataParallel(nn.Embedding(*BIG))
    with pytest.warns(leanstep.DenseCostWarning, match="before wrapping"):
        leanstep.sparsify(model)
    model(IDS).sum().backward()


def test_it_is_too_late_once_ddp_has_wrapped_the_model(ranks):
    ranks(1, after_ddp)


def test_wrong_arguments_are_named():
    table = nn.Embedding(3, 2)
    with pytest.raises(TypeError, match="Parameter"):
        leanstep.sparsify(table.weight)
    with pytest.raises(TypeError, match=r"torch\.optim\.adam\.Adam"):
        leanstep.summary(table, torch.optim.Adam(table.parameters()))


def test_summary_lists_every_kind_of_table_and_sweeps_none(capsys):
    model = nn.ModuleDict(
        {name: nn.Embedding(*BIG, sparse=True) for name in ("plain", "l2", "tied", "idle", "out")}
    )
    model["forgotten"] = nn.Embedding(*BIG)
    model["many"] = leanstep.nn.EmbeddingCollection({"user": (30, 4), "item": (20, 4)})
    model["growing"] = leanstep.nn.DynamicEmbedding(4)
    model.bias = nn.Parameter(torch.zeros(10))
    rest = [p for name, p in model.named_parameters() if not name.startswith(("l2", "out"))]
    decayed = {"params": [model.l2.weight], "weight_decay": 1e-5}
    opt = optim.Adam([{"params": rest}, decayed])

    def train():
        for step in range(4):
            opt.zero_grad()
            used = ("plain", "l2", "forgotten", "many", "growing")
            loss = sum(model[name](IDS).sum() for name in used)
            loss += leanstep.gather(model.bias, IDS).sum()
            (loss + 5e-4 * model.tied.weight.square().sum()).backward()
            opt.step()
            if step == 1:
                model.plain.weight.norm()

    with pytest.warns(leanstep.DenseCostWarning):
        train()
    found = lines(model, opt, capsys)
    batch, big = "rows in the batch", "25,000 x 16"
    assert {name: row[:2] for name, row in found.items()} == {
        "plain": [big, batch],
        "l2": [big, "replay"],
        "tied": [big, "every row"],
        "idle": [big, "not known"],
        "out": [big, "nothing"],
        "forgotten": [big, "every row"],
        "many[user]": ["30 x 4", batch],
        "many[item]": ["20 x 4", batch],
        "growing": ["3 x 4", batch],
        "bias": ["10", batch],
    }
    assert "Sweeps in 4 steps: 1 by aten.linalg_vector_norm" in found["plain"][2]
    assert "weight_decay=0.001" in found["tied"][2]
    assert "call leanstep.sparsify" in found["forgotten"][2]
    assert is_behind(model.plain.weight)


def test_a_parent_that_passes_sparse_on_for_a_computed_weight_keeps_working():
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(25_000, 16)

        def forward(self, ids):
            weight = nn.functional.normalize(self.table.weight)
            return nn.functional.embedding(ids, weight, sparse=self.table.sparse)

    model = leanstep.sparsify(Normalised())
    model(torch.tensor([1])).sum().backward()
    assert not model.table.weight.grad.is_sparse
