"""Models that are cast or moved after their optimizer was made, or that span devices."""

import copy

import pytest
import torch
from torch import nn

from leanstep import optim

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(30, 8, sparse=True), nn.Linear(8, 1)

    def forward(self, ids):
        rows = self.table(ids.to(self.table.weight.device))
        return self.head(rows.to(self.head.weight.device, self.head.weight.dtype))


def train(model, opt, batches, clip=None):
    for ids in batches:
        opt.zero_grad()
        (model(ids) - 1).square().mean().backward()
        if clip is not None:
            clip(model.parameters(), 0.5)
        opt.step()


def compare(change, tolerance, *, at):
    """Apply `change` to the model after `at` steps, and compare with dense float64 torch."""
    model, batches = Model(), torch.randint(30, (8, 6))
    reference = copy.deepcopy(model).double()
    reference.table.sparse = False
    options = {"lr": 0.02, "weight_decay": 0.5, "eps": 1e-2}
    theirs = torch.optim.AdamW(reference.parameters(), **options)
    train(reference, theirs, batches, nn.utils.clip_grad_norm_)

    opt = optim.AdamW(model.parameters(), **options)
    train(model, opt, batches[:at], optim.clip_grad_norm_)
    change(model)
    train(model, opt, batches[at:], optim.clip_grad_norm_)
    for ours, expected in zip(model.parameters(), reference.parameters(), strict=True):
        found = ours.detach().to(expected)
        torch.testing.assert_close(found, expected.detach(), rtol=tolerance, atol=tolerance / 4)
        state = opt.state[ours]
        assert state["step"] == len(batches)
        assert state["exp_avg"].device == ours.device
        assert state["exp_avg"].dtype == torch.promote_types(ours.dtype, torch.float32)


@pytest.mark.parametrize("at", [0, 5])
def test_casting_to_half_precision(at, backend, dtype):
    # Each of the steps that follow can round a weight by up to an ulp.
    compare(lambda model: model.to(dtype), (8 - at) * torch.finfo(dtype).eps, at=at)


@pytest.mark.parametrize("at", [0, 5])
def test_casting_to_float64(at, backend):
    compare(lambda model: model.double(), 1e-5, at=at)


def test_casting_the_table_alone(backend, dtype):
    compare(lambda model: model.table.to(dtype), 3 * torch.finfo(dtype).eps, at=5)


def test_a_cast_back_keeps_what_the_rows_were_owed(backend, dtype):
    model = Model().to(dtype)
    opt = optim.AdamW(model.parameters(), lr=0.1)
    train(model, opt, torch.randint(30, (4, 6)))
    seen = model.table(torch.arange(30)).detach()
    assert torch.equal(model.float().table.weight, seen.float())
    train(model, opt, torch.randint(30, (1, 6)))
    assert opt.state[model.table.weight]["step"] == 5


def test_casting_first_or_afterwards_rounds_alike(backend, dtype):
    early, batches = Model(), torch.randint(30, (4, 6))
    late = copy.deepcopy(early)
    train(early, optim.AdamW(early.to(dtype).parameters()), batches)
    opt = optim.AdamW(late.parameters())
    train(late.to(dtype), opt, batches)
    torch.testing.assert_close(late.state_dict(), early.state_dict(), rtol=0, atol=0)


def test_parameters_on_two_devices_are_stepped_apart():
    """The meta device stands in for a GPU: mixing its tensors with the host's is an error."""
    table, away = nn.Parameter(torch.ones(4, 2)), nn.Parameter(torch.ones(3, device="meta"))
    opt = optim.Adam([away, table], lr=0.25)
    table.grad, away.grad = torch.eye(4, 2).to_sparse(1), torch.ones_like(away)
    opt.step()
    torch.testing.assert_close(table.detach(), 1 - 0.25 * torch.eye(4, 2))
    assert opt.state[away]["exp_avg"].is_meta
    assert opt.state[away]["step"] == 1


@needs_gpu
@pytest.mark.parametrize("at", [0, 5])
@pytest.mark.parametrize("part", ["", "head", "table"])
def test_moving_to_the_gpu(part, at):
    compare(lambda model: model.get_submodule(part).cuda(), 1e-5, at=at)


@needs_gpu
def test_moving_to_the_host():
    with torch.device("cuda"):
        compare(lambda model: model.cpu(), 1e-5, at=5)


@needs_gpu
def test_a_pinned_table_beside_a_model_on_the_gpu():
    def place(model):
        model.head.cuda()
        model.table.weight.data = model.table.weight.data.pin_memory()

    compare(place, 1e-5, at=0)
