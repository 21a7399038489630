"""A step through `EmbeddingCollection`, for each form of its ids."""

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from tests.trace.helpers import same_as_undecorated, snapshot

TABLES = {"user": (30, 4), "item": (20, 2)}
OFFSETS = torch.tensor([0, 2, 2])

IDS = {
    "one each": lambda: torch.randint(20, (3, 2)),
    "bags": lambda: torch.randint(20, (3, 2, 4)),
    "by name": lambda: {
        "user": torch.randint(30, (3,)),
        "item": (torch.randint(20, (5,)), OFFSETS),
    },
    "weighted": lambda: {
        name: (torch.randint(20, (5,)), OFFSETS, torch.rand(5)) for name in TABLES
    },
}


def model_and_step(decorate):
    model = nn.Sequential(leanstep.nn.EmbeddingCollection(TABLES), nn.Linear(6, 1))
    opt = optim.AdamW(model.parameters(), lr=0.1)

    @decorate
    def step(ids):
        opt.zero_grad()
        loss = model(ids).sin().sum()
        loss.backward()
        optim.clip_grad_norm_(model.parameters(), 1.0)
        opt.step()
        return loss

    return model, step


@pytest.mark.parametrize("form", IDS)
def test_a_step_is_the_undecorated_one(form, symbolic):
    def scenario(decorate):
        model, step = model_and_step(decorate)
        return [step(IDS[form]()) for _ in range(6)], snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1, tolerance=1e-9)


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_id_of_a_neighbouring_table_is_refused_by_name(steps_before, symbolic):
    model, step = model_and_step(leanstep.trace(symbolic=symbolic))
    for _ in range(steps_before):
        step(IDS["one each"]())
    before = snapshot(model)["state"]
    with pytest.raises(IndexError, match="user"):
        step(torch.tensor([[1, 1], [30, 1], [2, 2]]))
    torch.testing.assert_close(snapshot(model)["state"], before, rtol=0, atol=0)
