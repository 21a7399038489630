"""Where it matters which tensor or method something is, and not only what it holds."""

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep._tables.cohort import Cohort
from tests.trace.helpers import ROWS, same_as_undecorated, snapshot


@pytest.mark.parametrize("managed", [False, True])
def test_a_detached_argument_has_a_gradient_of_its_own(managed, symbolic):
    def scenario(decorate):
        x = torch.randn(3)

        @decorate
        def saliency(x):
            leaf = x.detach().requires_grad_()
            with leanstep.GradManager().attach(leaf) as gm:
                (gm.backward if managed else torch.autograd.backward)(leaf.sin().exp().sum())
            return leaf.grad * 2

        return [saliency(x) for _ in range(3)], x.grad

    same_as_undecorated(scenario, symbolic, captures=1)


def test_a_parameter_as_the_root_of_a_backward_pass(symbolic):
    weight, x = nn.Parameter(torch.ones(2)), torch.tensor([1.0, 2.0])
    function = leanstep.trace(lambda x: weight.backward(x), symbolic=symbolic)
    function(x)
    function(x)
    assert (weight.grad.tolist(), x.tolist()) == ([2, 4], [1, 2])


ROW_WRITES = {
    "assign": lambda w, ids: w.__setitem__(ids, w[ids].tanh()),
    "copy": lambda w, ids: w.index_copy_(0, ids, w.index_select(0, ids).tanh()),
    "add": lambda w, ids: w.index_add_(0, ids, w[ids], alpha=-0.5),
    "fill": lambda w, ids: w.index_fill_(0, ids[:1], 0.5),
}


@pytest.mark.parametrize("name", ROW_WRITES)
def test_writing_to_the_rows_that_were_stepped_sweeps_no_table(name, symbolic, monkeypatch):
    def scenario(decorate):
        table = nn.Embedding(ROWS, 2, sparse=True)
        opt = optim.AdamW(table.parameters(), lr=0.1)

        @decorate
        def step(ids):
            opt.zero_grad()
            table(ids).sin().sum().backward()
            opt.step()
            with torch.no_grad():
                ROW_WRITES[name](table.weight, ids)

        step(torch.arange(9))
        with monkeypatch.context() as patch:
            patch.setattr(Cohort, "flush", lambda _, swept: swept and pytest.fail("It was swept."))
            for _ in range(4):
                step(torch.randperm(ROWS)[:9])
        return snapshot(table)

    same_as_undecorated(scenario, symbolic, captures=1)


def test_one_tensor_given_twice(symbolic):
    def scenario(decorate):
        function, (a, b) = decorate(lambda x, y: -x if x is y else x + y), torch.randn(2, 3)
        return [function(*pair) for pair in [(a, b), (a, a), (b, b), (b, a)]]

    same_as_undecorated(scenario, symbolic, captures=2)


@pytest.mark.parametrize("symbolic", [True], indirect=True)
def test_compiled_code_gets_no_argument_that_overlaps_what_it_writes(symbolic):
    hidden = torch.ones(3)
    function = leanstep.trace(lambda x: (hidden.mul_(2) + x).neg().abs(), symbolic=symbolic)
    assert function(torch.ones(3)).tolist() == [3] * 3
    assert "compiled" in function.graph
    assert function(hidden[:]).tolist() == [8] * 3
    assert "compiled" not in function.graph


def test_an_optimizers_own_methods(symbolic):
    class Custom(optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

        def step(self, *, times):
            for _ in range(times):
                super().step()

    def scenario(decorate):
        model = nn.Linear(2, 2)
        opt = Custom(model.parameters(), lr=0.1, momentum=0.9)

        @decorate
        def step(x, with_bias):
            opt.zero_grad()
            (model(x) if with_bias else model.weight * x).sum().backward()
            opt.step(times=2)

        return [step(torch.randn(2), i % 2 == 0) for i in range(4)], snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=2)


def test_the_default_device(symbolic):
    function = leanstep.trace(lambda: torch.ones(2), symbolic=symbolic)
    assert function().is_cpu
    with torch.device("meta"):
        assert function().is_meta
