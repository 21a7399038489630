"""Ftrl and the row-wise optimizers' weight decay, against NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests import references
from tests.insides import cost_of
from tests.references import as_sparse
from tests.rules.helpers import saved_and_loaded, state_of, table, train


def follow(opt, reference, steps, rates=None):
    """Step an optimizer, and `reference(p, ids, grad, lr, iteration)` beside it."""
    (param,) = opt.param_groups[0]["params"]
    expected, rows = np.array(param.tolist()), len(param)
    for t in range(steps):
        if rates is not None:
            opt.param_groups[0]["lr"] = rates[t % len(rates)]
        dense = t == 5
        ids = torch.arange(rows) if dense else torch.randint(rows - 1, (t % 4,))
        assert_close(leanstep.gather(param, ids), expected[ids.cpu().numpy()])
        values = torch.randn(len(ids), *param.shape[1:], dtype=param.dtype)
        param.grad = values if dense else as_sparse(ids, values, param.shape)
        opt.step()
        lr = opt.param_groups[0]["lr"]
        reference(expected, ids.cpu().numpy(), values.double().cpu().numpy(), lr, t)
    assert_close(param.detach().clone(), expected)
    return expected


def check_ftrl(param, steps, start, **options):
    z, n = np.zeros(param.shape), np.full(param.shape, start)
    opt = optim.Ftrl([param], initial_accumulator_value=start, **options)
    expected = follow(opt, lambda p, i, g, *_: references.ftrl(p, z, n, i, g, **options), steps)
    assert_close([state_of(opt)["z"], state_of(opt)["n"]], [z, n])
    assert ((param == 0).cpu().numpy() == (expected == 0)).all()


@pytest.mark.parametrize("shape", [(9,), (9, 19)])
def test_ftrl(shape, every_backend):
    check_ftrl(table(shape), 8, 0.1, lr=0.3, beta=0.5, l1=0.7, l2=0.2)


sizes = st.sampled_from([0.0, 0.01, 1.0, 5.0])


@given(lr=st.floats(0.01, 3), beta=sizes, l1=sizes, l2=sizes, start=sizes)
def test_ftrl_with_any_options(lr, beta, l1, l2, start):
    check_ftrl(table((9, 3), torch.float64), 20, start, lr=lr, beta=beta, l1=l1, l2=l2)


def test_ftrl_without_beta_survives_a_gradient_whose_square_vanishes(backend):
    param = nn.Parameter(torch.zeros(3))
    param.grad = torch.tensor([0.0, 1e-30, 1e-9])
    optim.Ftrl([param], lr=0.5, beta=0.0).step()
    assert_close(param, torch.tensor([0.0, 0.0, -0.5]))


def test_ftrl_shows_a_nan(backend):
    param = nn.Parameter(torch.zeros(2))
    param.grad = torch.tensor([torch.nan, 1.0])
    optim.Ftrl([param], l1=0.5).step()
    assert param.isnan().tolist() == [True, False]


def test_ftrl_stands_still_while_its_rate_is_zero():
    assert torch.equal(train(optim.Ftrl([table()], lr=0.0), range(3)), table())


@pytest.mark.parametrize("name", ["lr", "beta", "l1", "l2", "initial_accumulator_value"])
def test_ftrl_refuses_a_negative_option(name):
    with pytest.raises(ValueError, match=f"{name}=-1"):
        optim.Ftrl([table()], **{name: -1})


def check_decay(param, beta1, decay, steps, rates):
    """Check RowWiseAdam, or without `beta1` RowWiseAdagrad."""
    m, v = np.zeros(param.shape), np.zeros(len(param))

    def reference(p, ids, grad, lr, t):
        p *= 1 - lr * decay
        if beta1 is None:
            references.row_wise_adagrad(p, v, ids, grad, lr)
        else:
            references.row_wise_sparse_adam(p, m, v, ids, grad, -lr, t, beta1=beta1, epsilon=1e-8)

    if beta1 is None:
        opt = optim.RowWiseAdagrad([param], weight_decay=decay)
    else:
        opt = optim.RowWiseAdam([param], betas=(beta1, 0.999), weight_decay=decay)
    follow(opt, reference, steps, rates)
    assert cost_of(opt, param)[0] == "sparse"
    state = state_of(opt)
    assert_close(state["sum" if beta1 is None else "exp_avg_sq"], v)
    assert ("exp_avg" in state) == bool(beta1)


each_rule = pytest.mark.parametrize("beta1", [None, 0.0, 0.9])


@each_rule
def test_row_wise_decay_reaches_every_row(beta1, every_backend):
    check_decay(table((9, 19)), beta1, 0.3, 8, [0.1, 0.2])


@each_rule
@given(decay=st.floats(0, 2), rates=st.lists(st.sampled_from([0.0, 1e-3, 0.1, 0.5]), min_size=1))
def test_row_wise_decay_with_any_schedule(beta1, decay, rates):
    check_decay(table((9, 3), torch.float64), beta1, decay, 16, rates)


@pytest.mark.parametrize("cls", [optim.RowWiseAdagrad, optim.RowWiseAdam])
def test_row_wise_decay_is_saved_and_older_state_dicts_keep_ours(cls):
    opt = cls([table()], weight_decay=0.5)
    weights, saved = saved_and_loaded((train(opt, range(3)), opt.state_dict()))
    resumed = cls([nn.Parameter(weights.clone())])
    resumed.load_state_dict(saved)
    assert torch.equal(train(resumed, range(3, 6)), train(opt, range(3, 6)))
    del saved["param_groups"][0]["weight_decay"]
    opt.load_state_dict(saved)
    assert opt.param_groups[0]["weight_decay"] == 0.5


def test_the_dense_cost_warning_offers_lazy_only_where_it_is_an_option():
    param = table().share_memory_()
    with pytest.warns(leanstep.DenseCostWarning) as caught:
        train(optim.RowWiseAdagrad([param], weight_decay=0.1), [0])
    assert "lazy=True" not in str(caught[0].message)
    assert "weight_decay=0" in str(caught[0].message)
