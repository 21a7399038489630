"""Every change between calls takes effect, with a new graph only where one is needed."""

import copy
import gc
import pickle
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import leanstep
from leanstep import GradManager, optim
from leanstep._torch import compiler
from tests.trace.conftest import interpret
from tests.trace.helpers import Recommender, batch, same_as_undecorated, snapshot, training_step


def test_schedules_and_checkpoints_need_no_new_graph(symbolic):
    def scenario(decorate):
        model = Recommender()
        opt = optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=12)
        step = decorate(training_step(model, opt))
        for i in range(10):
            step(*batch())
            schedule.step()
            if i == 2:
                saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
            if i == 6:
                model.load_state_dict(saved[0])
                opt.load_state_dict(saved[1])
                opt.param_groups[0]["weight_decay"] = 0.5
        return snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1)


CHANGES = {
    "eval": lambda model: model.eval(),
    "frozen layer": lambda model: model.head[0].requires_grad_(False),
    "frozen table": lambda model: model.users.requires_grad_(False),
    "setting": lambda model: setattr(model.head[3], "p", 0.5),
    "layer": lambda model: model.head.__setitem__(2, nn.Tanh()),
    "added layer": lambda model: model.head.append(nn.Tanh()),
    "parameter": lambda model: setattr(model, "bias", nn.Parameter(model.bias.detach() * 2)),
    "buffer": lambda model: setattr(model.head[1], "running_var", torch.full((8,), 3.0)),
    "dtype": lambda model: model.float(),
    "module hook": lambda model: model.head.register_forward_hook(lambda m, x, y: y * 2),
    "tensor hook": lambda model: model.head[0].weight.register_hook(lambda grad: -grad),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_model_gets_its_own_graph(name, symbolic):
    def scenario(decorate):
        model = Recommender()
        step = decorate(training_step(model, optim.SGD(model.parameters(), lr=0.1)))
        for i in range(5):
            model.unread = i
            if i == 2:
                CHANGES[name](model)
            step(*batch())
        return snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=2)


def test_graphs_are_kept_for_each_shape_and_mode(symbolic):
    def scenario(decorate):
        model = Recommender()
        step = decorate(training_step(model, optim.AdamW(model.parameters())))
        for size, training in [(6, True), (4, True), (6, False)] * 3:
            model.train(training)
            step(*batch(size))
        return snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=3)


def test_an_argument_that_changes_after_many_calls(symbolic):
    function, x = leanstep.trace(lambda x: x.flatten(), symbolic=symbolic), torch.randn(3, 3)
    for captures, other in enumerate([x, x.T, x[:2], x.double()], 1):
        for given in (other, other, x, x):
            assert torch.equal(function(given), given.flatten())
        assert function.captures == captures


def test_a_bags_length_matters_once_the_body_looks_at_it(symbolic):
    def scenario(decorate):
        bag, offsets = nn.EmbeddingBag(9, 2, sparse=True), torch.tensor([0, 1])
        function = decorate(lambda ids: bag(ids, offsets) / len(ids))
        return [function(torch.arange(length)) for length in (3, 4, 3)]

    same_as_undecorated(scenario, symbolic, captures=2)


SCALE = 1.0


def scaled(x):
    return x * SCALE


class Settings:
    __slots__ = ("shift",)
    power = 1


def test_variables_that_the_body_reads(symbolic, monkeypatch):
    factor, config, weights, settings = 1.0, types.SimpleNamespace(gain=1.0), [1.0], Settings()
    settings.shift = 0.0

    def plain(x, flag=True):
        return (
            scaled(x) * factor * config.gain * sum(weights) + settings.shift
        ) ** settings.power + flag

    traced, x = leanstep.trace(symbolic=symbolic)(plain), torch.ones(2)

    def check(captures, **options):
        assert torch.equal(traced(x, **options), plain(x, **options))
        assert traced.captures == captures

    check(1)
    factor, config.unread = float("1"), 5
    check(1)
    factor = 2.0
    check(2)
    config.gain = 3.0
    check(3)
    weights.append(1.0)
    check(4)
    monkeypatch.setitem(globals(), "SCALE", 5.0)
    check(5)
    settings.shift = 1.0
    check(6)
    monkeypatch.setattr(Settings, "power", 2)
    check(7)
    check(8, flag=False)


def test_namesakes_of_what_the_body_reads_are_no_condition(symbolic, monkeypatch):
    trainer = types.SimpleNamespace(model=nn.Linear(2, 1))
    opt = optim.SGD(trainer.model.parameters())

    @leanstep.trace(symbolic=symbolic)
    def train(x):
        loss = trainer.model(x).sum()
        loss.backward()
        opt.step()

    for trainer.step in range(3):
        monkeypatch.setitem(globals(), "step", trainer.step)
        monkeypatch.setitem(globals(), "loss", trainer.step)
        train(torch.ones(2))
    assert train.captures == 1


def test_variables_that_the_body_sets(symbolic):
    def scenario(decorate):
        state = types.SimpleNamespace(first=True, odd=False, count=0, heat=1.0)

        def once(x):
            if state.first:
                state.first = False
                return -x
            return x

        def toggle(x):
            state.odd = not state.odd
            return x * state.odd

        def count(x):
            state.count += 1
            return x * state.count

        def anneal(x):
            state.heat *= 0.5
            return x * state.heat

        functions = [decorate(function) for function in (once, toggle, count, anneal)]
        return [f(torch.ones(1)) for f in functions for _ in range(5)], vars(state)

    same_as_undecorated(scenario, symbolic, captures=2 + 2 + 5 + 5)


def test_arrays_sets_and_generators_that_the_body_reads(symbolic):
    def scenario(decorate):
        weights, terms, generator = np.ones(2), set(), np.random.default_rng(0)
        weigh = decorate(lambda x: x * torch.tensor(weights) + ("one" in terms))
        draw, results = decorate(lambda x: x * generator.random()), []
        for change in (list, list, lambda: weights.fill(2), lambda: terms.add("one")):
            change()
            results += (weigh(torch.ones(2)), draw(torch.ones(2)))
        return results

    same_as_undecorated(scenario, symbolic, captures=3 + 4)


def test_modules_that_the_body_makes_are_no_condition(symbolic):
    def scenario(decorate):
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
        function = decorate(lambda x: nn.MSELoss()(model[:2](x), x))
        return [function(x) for x in torch.randn(3, 2)]

    same_as_undecorated(scenario, symbolic, captures=1)


def test_bodies_that_switch_the_mode_themselves(symbolic):
    def scenario(decorate):
        model = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(3))
        train, test = decorate(lambda x: model.train()(x)), decorate(lambda x: model.eval()(x))
        return [(f(torch.randn(4, 3)), model.training) for f in (train, train, test) * 3]

    same_as_undecorated(scenario, symbolic, captures=3)


def test_attaching_more_and_reading_an_old_gradient(symbolic):
    def scenario(decorate):
        model = nn.Linear(2, 1)
        gm = GradManager().attach(model.weight)

        @decorate
        def step(x):
            before = model.bias.grad
            before = None if before is None else before.clone()
            with gm.attach(x):
                gm.backward(model(x).sum())
            return before, x.grad

        results = [step(torch.randn(2)) for _ in range(2)]
        gm.attach(model.bias)
        return results, [step(torch.randn(2)) for _ in range(3)], snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=3)


def test_the_cache_is_bounded_and_stops_compiling(monkeypatch):
    compiled = []
    monkeypatch.setattr(compiler, "has_cpp_compiler", lambda: True)
    monkeypatch.setattr(compiler, "compile_graph", lambda *a: compiled.append(1) or interpret(*a))
    function = leanstep.trace(symbolic=True)(lambda x: x.sin().cos().exp().sum())
    with pytest.warns(RuntimeWarning, match="33 times.*shape") as caught:
        list(map(function, map(torch.ones, range(1, 41))))
    assert (len(caught), len(compiled)) == (1, 8)
    for _ in range(100):
        function(torch.ones(9))
    assert (function.captures, len(compiled)) == (40, 9)
    function(torch.ones(1))
    assert function.captures == 41


class Trainer:
    def __init__(self):
        self.model, self.weight = nn.Linear(2, 1), 1.0
        self.opt = optim.SGD(self.model.parameters(), lr=0.1)

    def loss(self, x):
        return self.model(x).sum() * self.weight

    @leanstep.trace
    def step(self, x):
        """Take a step."""
        self.opt.zero_grad()
        self.loss(x).backward()
        self.opt.step()


def test_methods_have_graphs_for_each_object_and_let_it_go():
    first, second, x = Trainer(), Trainer(), torch.ones(2)
    for trainer, weight in [(first, 1.0), (second, 2.0), (first, 3.0), (second, 2.0)]:
        trainer.weight = weight
        trainer.step(x)
        assert trainer.model.bias.grad == weight
    assert (first.step.captures, second.step.captures) == (2, 1)
    assert first.step.__doc__ == "Take a step."
    step = pickle.loads(pickle.dumps(first.step))
    step(x)
    assert step.captures == 1
    references = weakref.ref(first), weakref.ref(first.model.weight)
    del first
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_printing_the_graph_and_switching_tracing_off(symbolic, monkeypatch):
    def function(x):
        return x.tanh() if len(x) == 2 else x.item()

    traced = leanstep.trace(symbolic=symbolic)(function)
    assert traced.graph is None
    traced(torch.ones(2))
    assert "aten_tanh(x0)" in traced.graph
    traced.enabled = False
    assert traced(torch.ones(1)) == 1
    monkeypatch.setenv("LEANSTEP_TRACE", "0")
    assert leanstep.trace(function)(torch.ones(1)) == 1


def test_a_traced_function_inside_another(symbolic):
    scale = [2.0]
    inner = leanstep.trace(lambda x: x * scale[0])
    outer = leanstep.trace(symbolic=symbolic)(lambda x: inner(x) + 1)
    assert outer(torch.ones(1)) == 3
    scale[0] = 5.0
    assert outer(torch.ones(1)) == 6
