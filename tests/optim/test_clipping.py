import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import optim, testing
from tests.references import as_sparse
from tests.twins import Twins


def both_ways(ids, dtype=torch.float64):
    """Parameters with mixed gradients, two of which share their values, and dense twins."""
    shared = torch.randn(len(ids), 3, dtype=dtype)
    grads = [as_sparse(ids, shared, (5, 3)), as_sparse(ids.flip(0), shared, (5, 3))]
    grads += [torch.randn(4, dtype=dtype), torch.eye(3, dtype=dtype).to_sparse(), None]
    ours, theirs = [], []
    for grad in grads:
        for side in (ours, theirs):
            side.append(nn.Parameter(torch.zeros(() if grad is None else grad.shape, dtype=dtype)))
        ours[-1].grad, theirs[-1].grad = grad, None if grad is None else grad.to_dense().clone()
    return ours, theirs


def check(ours, theirs):
    testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])
    assert ours[0].grad.is_sparse


@given(
    testing.indices(5),
    st.sampled_from([0.1, 100.0, math.inf]),
    st.sampled_from([2.0, 1, 0.5, 0, -1.0, math.inf, "inf", -math.inf]),
    st.sampled_from([torch.float32, torch.float64, torch.complex128]),
)
def test_norm_equals_the_dense_result(backend, ids, bound, order, dtype):
    ours, theirs = both_ways(ids, dtype)
    total = optim.clip_grad_norm_(iter(ours), bound, order)
    testing.assert_close(total, nn.utils.clip_grad_norm_(theirs, bound, order))
    check(ours, theirs)


@given(testing.indices(5), st.sampled_from([0.0, 0.5, 100.0]))
def test_value_equals_the_dense_result(backend, ids, bound):
    ours, theirs = both_ways(ids)
    optim.clip_grad_value_(ours, bound), nn.utils.clip_grad_value_(theirs, bound)
    check(ours, theirs)


def test_clipping_costs_no_sweep():
    twins = Twins()
    twins.opt.register_step_pre_hook(
        lambda *_: optim.clip_grad_norm_(twins.ours.weight, 1) and None
    )
    twins.dense_opt.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(twins.dense.weight, 1) and None
    )
    assert twins.train().rows_behind() > 15
    twins.check()


def test_bad_input_changes_nothing():
    ours, theirs = both_ways(torch.tensor([1, 1]))
    ours[2].grad[0] = theirs[2].grad[0] = math.inf
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(ours, 1.0, error_if_nonfinite=True)
    with pytest.raises(ValueError, match="max_norm=nan"):
        optim.clip_grad_norm_(ours, math.nan)
    with pytest.raises(ValueError, match="clip_value=-1"):
        optim.clip_grad_value_(ours, -1)
    bad = nn.Parameter(torch.zeros(2))
    bad.grad = as_sparse(torch.tensor([2]), torch.ones(1), (2,))
    with pytest.raises(IndexError, match="index 2"):
        optim.clip_grad_value_([*ours, bad], 0.1)
    check(ours, theirs)


def test_no_gradients_have_norm_zero():
    assert optim.clip_grad_norm_([nn.Parameter(torch.ones(1))], 1.0) == 0


def test_float16_gradients_whose_sum_or_norm_overflows(backend):
    table, dense = (nn.Parameter(torch.zeros(n, dtype=torch.float16)) for n in (2, 16))
    table.grad = as_sparse(torch.tensor([1, 1, 1]), table.new_full((3,), 3e4), (2,))
    dense.grad = torch.full_like(dense, 3e4)
    testing.assert_close(optim.clip_grad_norm_([table, dense], 5.0), 1.5e5)
    testing.assert_close((table.grad, dense.grad), ([0.0, 3.0], [1.0] * 16))
