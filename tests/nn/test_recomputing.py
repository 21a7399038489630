"""Activation checkpointing changes no admission, output or gradient."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from leanstep import optim
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag
from tests.nn.helpers import IDS, WIDTH, read, stream, table_of


def wrapper(*kinds):
    def call(function, *args):
        for reentrant in kinds:
            function = functools.partial(checkpoint, function, use_reentrant=reentrant)
        return function(*args)

    return call


def train(call, cls, limits):
    table, scale = table_of(cls, **limits), torch.ones(WIDTH, dtype=torch.float64).requires_grad_()
    optimizer, seen = optim.AdamW([table.weight, scale], lr=0.1), []

    def tower(scale, ids):
        return ((table(ids) * scale).tanh() * (2 + table(ids) * scale).sin()).sum()

    for places in stream(12):
        ids = IDS[places][None]
        optimizer.zero_grad()
        parts = [call(tower, scale, part) for part in (ids, ids[:, :3], ids, ids + 1)]
        sum(number * part for number, part in enumerate(parts, 1)).backward()
        optimizer.step()
        seen += [torch.stack(parts).detach(), scale.grad.clone(), table.ids()]
    return seen, read(table, IDS[:, None])


@pytest.mark.parametrize("kinds", [[False], [True], [False, False], [True, False]], ids=str)
@pytest.mark.parametrize("cls", [DynamicEmbedding, DynamicEmbeddingBag])
@pytest.mark.parametrize("limits", [{"max_rows": 18}, {"min_count": 2}, {"min_count": 5}], ids=str)
def test_it_trains_as_without(kinds, cls, limits):
    found, wanted = train(wrapper(*kinds), cls, limits), train(wrapper(), cls, limits)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-10)


def test_a_row_that_will_get_a_gradient_is_not_given_away():
    table, scale = table_of(max_rows=2), torch.ones((), requires_grad=True)
    loss = wrapper(True)(lambda scale: table(IDS[:2]) * scale, scale)
    with pytest.raises(RuntimeError, match="gradient is pending"):
        table(IDS[2:3])
    del loss
