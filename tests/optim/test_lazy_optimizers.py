"""The optimizers that are lazy by definition, against torch's SparseAdam and NumPy."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from leanstep import optim
from leanstep.testing import assert_close
from tests import references
from tests.references import as_sparse


def reference_step(cls, p, shape):
    m, v, per_row = np.zeros(shape), np.zeros(shape), np.zeros(shape[0])
    seen, total, eps = np.zeros(shape[0], np.int64), np.array(0.01), {"epsilon": 1e-8}
    return {
        optim.SparseAdam: lambda i, g, t: references.sparse_adam(p, m, v, i, g, -0.1, t, **eps),
        optim.RowWiseAdam: lambda i, g, t: references.row_wise_sparse_adam(
            p, m, per_row, i, g, -0.1, t, **eps
        ),
        optim.SmartDecayAdam: lambda i, g, t: references.smart_decay_sparse_adam(
            p, m, v, seen, i, g, -0.1, t, **eps
        ),
        optim.RowWiseAdagrad: lambda i, g, t: references.row_wise_adagrad(p, per_row, i, g, 0.1),
        optim.Storm: lambda i, g, t: references.sparse_storm(p, m, total, g, i, -0.1),
    }[cls]


@pytest.mark.parametrize("shape", [(7,), (7, 43), (7, 2, 8)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "cls",
    [optim.SparseAdam, optim.RowWiseAdam, optim.SmartDecayAdam, optim.RowWiseAdagrad, optim.Storm],
)
def test_against_the_formulas(cls, dtype, shape, backend):
    p = nn.Parameter(torch.randn(shape, dtype=dtype))
    expected = p.detach().double().cpu().numpy().copy()
    opt, step = cls([p], lr=0.1), reference_step(cls, expected, shape)
    for t in range(30):
        ids = torch.arange(7) if t % 10 == 9 else torch.randint(7, (t % 4,))
        values = torch.randn(len(ids), *shape[1:], dtype=dtype)
        p.grad = values if t % 10 == 9 else as_sparse(ids, values, shape)
        opt.step()
        step(ids.cpu().numpy(), values.double().cpu().numpy(), t)
    assert_close(p, expected)


@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize("maximize", [False, True])
def test_sparse_adam_trades_places_with_torchs(sparse_dim, maximize, backend):
    start = torch.randn(9, 4, dtype=torch.float64)
    p, q = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    reference = torch.optim.SparseAdam([q], lr=0.1, maximize=maximize)
    opt = None
    for cls in (optim.SparseAdam, torch.optim.SparseAdam, optim.SparseAdam):
        previous, opt = opt, cls([p], lr=0.1, maximize=maximize)
        if previous:
            opt.load_state_dict(copy.deepcopy(previous.state_dict()))
        for _ in range(5):
            p.grad = q.grad = (torch.randn_like(p) * (torch.rand(9, 4) < 0.2)).to_sparse(sparse_dim)
            opt.step(), reference.step()
    assert_close(p, q)
    assert_close(opt.state_dict()["state"], reference.state_dict()["state"])
    assert type(opt.state_dict()["state"][0]["step"]) is int
