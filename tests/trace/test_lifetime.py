"""A capture holds memory only while it is of use, and leaves other threads alone."""

import copy
import gc
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import _torch, optim
from tests.trace.helpers import Recommender, batch, same_as_undecorated, training_step


class Trainer:
    """Its graph refers back to it, through the hook."""

    def __init__(self):
        self.model, self.gain = Recommender(), 2.0
        self.model.register_forward_hook(self.scale)
        self.opt = optim.AdamW(self.model.parameters())

    def scale(self, _module, _inputs, output):
        return output * self.gain

    @leanstep.trace
    def step(self, inputs, labels):
        return training_step(self.model, self.opt)(inputs, labels)


@pytest.fixture
def _no_collections():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collections")
def test_a_dropped_function_frees_its_model_at_once(symbolic):
    def trial():
        model = Recommender()
        step = training_step(model, optim.AdamW(model.parameters()))
        leanstep.trace(step, symbolic=symbolic)(*batch())
        return weakref.ref(model.users.weight), weakref.ref(model.head[0].weight)

    trial()  # First imports and compilations leave cycles of their own, which hold our frames.
    assert [reference() for reference in trial()] == [None, None]


def test_an_object_that_its_graph_refers_to_is_freed():
    trainer = Trainer()
    trainer.step(*batch())
    reference = weakref.ref(trainer)
    del trainer
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("_no_collections")
@pytest.mark.filterwarnings("ignore:trace. .*(`made`|`weakref`)")
def test_a_capture_keeps_none_of_its_dry_runs_tensors():
    table, made = nn.Embedding(9, 2, sparse=True), []

    @leanstep.trace
    def step(ids):
        rows = table(ids)
        made.append(weakref.ref(rows))
        rows.sin().sum().backward()

    step(torch.arange(3))  # This one may be held by a first import, as above.
    step(torch.arange(4))
    assert made[1]() is None


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_an_object_has_graphs_of_its_own(clone):
    trainer = Trainer()
    trainer.step(*batch())
    assert (clone(trainer).step.captures, trainer.step.captures) == (0, 1)


def test_a_method_of_an_object_with_slots():
    class Slotted:
        __slots__ = ("__weakref__", "gain")

        @leanstep.trace
        def scale(self, x):
            return x * self.gain

    owner = Slotted()
    for owner.gain in (2, 2, 3):
        assert owner.scale(torch.ones(())) == owner.gain
    assert owner.scale.captures == 2


SHARED = torch.Generator()
DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "a shared generator": lambda: torch.rand((), generator=SHARED).item(),
    "python": random.random,
    "numpy": np.random.rand,
}


@pytest.mark.parametrize("name", DRAWS)
def test_another_thread_draws_its_own_sequence_during_a_capture(name, monkeypatch):
    def seed():
        for function in (torch.manual_seed, SHARED.manual_seed, random.seed, np.random.seed):
            function(1)

    def draw_between_operators(*args):
        drawn.append(pool.submit(DRAWS[name]).result())
        return named_arguments(*args)

    seed()
    drawn, named_arguments = [], _torch.named_arguments
    monkeypatch.setattr(_torch, "named_arguments", draw_between_operators)
    with ThreadPoolExecutor(1) as pool:
        leanstep.trace(lambda x: F.dropout(x) + torch.randn(2) + torch.rand(2, generator=SHARED))(
            torch.ones(2)
        )
    seed()
    assert len(drawn) > 3
    assert drawn == [DRAWS[name]() for _ in drawn]


def test_every_kind_of_draw_gives_eagers_numbers():
    @torch.library.custom_op("leanstep_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.rand_like(x)

    def draws(x):
        order, counts = torch.randperm(3), torch.poisson(x)
        dropped = torch.native_dropout(x, 0.5, True)[0]
        chosen = torch.multinomial(x, 2), torch.randint(5, 9, (2,)), torch.bernoulli(x, 0.5)
        return order, counts, dropped, chosen, noisy(x), F.rrelu(-x, training=True)

    def scenario(decorate):
        function = decorate(draws)
        return [function(torch.ones(4)) for _ in range(2)]

    same_as_undecorated(scenario, False, captures=1)
