"""A traced step on a GPU. Each test runs on the CPU too."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep import optim
from leanstep._torch import compiler
from leanstep._torch.compiler import compile_graph
from tests.trace.helpers import ROWS, Recommender, batch, same_as_undecorated, snapshot

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request, symbolic, monkeypatch):
    """On a GPU, the real compiler is used."""
    if request.param == "cuda":
        monkeypatch.setattr(compiler, "compile_graph", compile_graph)
    return request.param


def batch_on(device):
    inputs, labels = batch()
    return [tensor.to(device) for tensor in inputs], labels.to(device)


def clipped_step(model):
    opt = optim.AdamW(model.parameters(), lr=0.01)

    def step(inputs, labels):
        opt.zero_grad()
        loss = F.cross_entropy(model(*inputs), labels)
        loss.backward()
        norm = optim.clip_grad_norm_(model.parameters(), 0.1)
        opt.step()
        return loss, norm

    return step


@pytest.mark.parametrize("layer", [nn.Identity, nn.Dropout, lambda: nn.BatchNorm1d(8)])
def test_a_step_is_the_undecorated_one(layer, device, symbolic):
    def scenario(decorate):
        model = Recommender()
        model.head = nn.Sequential(nn.Linear(8, 8, bias=False), layer(), nn.ReLU(), nn.Linear(8, 3))
        step = decorate(clipped_step(model.to(device)))
        return [step(*batch_on(device)) for _ in range(6)], snapshot(model)

    step = same_as_undecorated(scenario, symbolic, captures=1, tolerance=1e-9)
    assert step.graph.count("def compiled") == symbolic


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_bad_id_is_an_index_error_and_takes_no_step(steps_before, device, symbolic):
    def scenario(decorate):
        model = Recommender()
        model.head = nn.Linear(8, 3)
        step = decorate(clipped_step(model.to(device)))
        results = [step(*batch_on(device)) for _ in range(steps_before)]
        (users, words, offsets), labels = batch_on(device)
        if hasattr(step, "captures"):  # Torch's own lookups would poison a GPU.
            for bad in (ROWS, -1):
                for inputs in [(users * 0 + bad, words), (users, words * 0 + bad)]:
                    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
                        step([*inputs, offsets], labels)
        return results, step([users, words, offsets], labels), snapshot(model)

    same_as_undecorated(scenario, symbolic, tolerance=1e-9)


@pytest.mark.parametrize("kind", ["sparse", "dense", "one_hot"])
def test_ids_are_checked_before_torch_sees_them(kind, device, symbolic):
    table = nn.Embedding(ROWS, 2, sparse=kind == "sparse", device=device)
    function = (lambda ids: F.one_hot(ids, ROWS)) if kind == "one_hot" else table
    traced, ids = leanstep.trace(function, symbolic=symbolic), torch.tensor([3, 1], device=device)
    for _ in range(2):
        with pytest.raises(IndexError, match=f"lookup: index {ROWS} is out of range"):
            traced(ids * 0 + ROWS)
        assert torch.equal(traced(ids), function(ids))


@pytest.mark.parametrize("kind", ["conv", "lstm"])
def test_layers_that_cudnn_serves_on_a_batch_from_the_host(kind, device, symbolic):
    def scenario(decorate):
        conv = nn.Sequential(nn.Conv1d(3, 4, 2, bias=False), nn.BatchNorm1d(4))
        model = (conv if kind == "conv" else nn.LSTM(4, 2)).to(device)
        opt = optim.SGD(model.parameters(), lr=0.1)

        @decorate
        def step(x):
            opt.zero_grad()
            loss = model(x.to(device))[0].sin().sum()
            loss.backward()
            opt.step()
            return loss

        return [step(torch.randn(2, 3, 4)) for _ in range(3)], snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1, tolerance=1e-9)


def test_seeding_the_devices_own_generator_is_refused(device, symbolic):
    x = torch.ones(2, device=device)
    seed = torch.cuda.manual_seed if device == "cuda" else torch.default_generator.manual_seed
    seed(0)
    with pytest.raises(RuntimeError, match="seeds or rewinds"):
        leanstep.trace(lambda x: (seed(0), F.dropout(x))[1], symbolic=symbolic)(x)
