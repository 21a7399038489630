"""Torch's own clipping and checks give for a sparse gradient what they give for the dense one."""

import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import optim, testing
from leanstep._rows import as_sparse
from tests.test_clipping import both_ways, check
from tests.twins import Twins


@pytest.fixture(autouse=True)
def _an_optimizer_has_been_made():
    optim.SGD([torch.zeros(1)])


def rows(values, ids=(1, 1, 3), count=5, dtype=torch.float32):
    values = torch.tensor(values, dtype=dtype)[:, None]
    return as_sparse(torch.tensor(ids), values, (count, 1))


@given(
    testing.indices(5),
    st.sampled_from([0.1, math.inf]),
    st.sampled_from([2.0, 1, 0.5, 0, -1.0, math.inf, -math.inf]),
    st.sampled_from([torch.float32, torch.float64, torch.complex128]),
    st.sampled_from([None, False, True]),
)
def test_clipping_by_norm(ids, bound, order, dtype, foreach):
    ours, theirs = both_ways(ids, dtype)
    norms = [
        nn.utils.clip_grad_norm_(side, bound, order, foreach=foreach) for side in (ours, theirs)
    ]
    testing.assert_close(*norms)
    check(ours, theirs)


@given(testing.indices(5), st.sampled_from([0.0, 0.5]), st.sampled_from([None, False, True]))
def test_clipping_by_value(ids, bound, foreach):
    ours, theirs = both_ways(ids)
    for side in (ours, theirs):
        nn.utils.clip_grad_value_(side, bound, foreach)
    check(ours, theirs)


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("alias", [lambda grad: grad.data, torch.detach], ids=["data", "detach"])
def test_clamping_through_an_alias_reaches_the_gradient(alias, steps_before):
    twins, ids = Twins().train(steps_before), torch.tensor([7, 2, 7])
    for module, opt in twins.sides:
        opt.zero_grad()
        module(ids).square().sum().backward()
        nn.utils.get_total_norm([module.weight.grad])
        alias(module.weight.grad).clamp_(-0.5, 0.5)
    testing.assert_close(twins.ours.weight.grad.to_dense(), twins.dense.weight.grad)
    assert ids.tolist() == [7, 2, 7]


def test_an_edit_that_torch_would_lose_is_warned_of():
    weight = Twins().train().ours.weight
    with pytest.warns(RuntimeWarning, match=r"Write param.grad.mul_") as caught:
        weight.grad.data.mul_(0.5)
    assert caught[0].filename == __file__
    with pytest.warns(RuntimeWarning, match=r"Write param.grad.zero_"):
        weight.grad.detach().zero_()
    weight.grad.mul_(0.5), weight.grad.data.div_(2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_duplicates_are_summed_before_they_are_rounded(dtype):
    grad = rows([1.0] * 4096, [2] * 4096, dtype=dtype)
    norm = nn.utils.get_total_norm([grad])
    assert (norm.dtype, norm.item()) == (dtype, 4096)
    assert torch.linalg.vector_norm(grad, dtype=torch.float32).dtype is torch.float32
    assert grad.clamp_(-3072, 3072).to_dense().flatten().tolist() == [0, 0, 3072, 0, 0]


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_tables_whose_gradients_share_memory_are_each_clipped_once(clip):
    results = []
    for sparse in (True, False):
        tables = nn.ModuleList(nn.Embedding(5, 2, sparse=sparse) for _ in range(2))
        ids = torch.tensor([1, 1, 3])
        ((tables[0](ids) + tables[1](ids)) * torch.arange(6.0).view(3, 2)).sum().backward()
        clip(tables.parameters(), 3.0)
        results.append([table.weight.grad.to_dense() for table in tables])
    testing.assert_close(*results)


def test_a_norm_takes_torchs_options():
    grad = rows([1.0, 2.0, 4.0])
    assert torch.linalg.vector_norm(grad, 2, (-1, 0), True).tolist() == [[5.0]]
    assert torch.linalg.norm(grad) == 5
    assert grad._nnz() == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda grad: torch.linalg.vector_norm(grad, dim=1),
        lambda grad: grad.clamp_(min=1),
        lambda grad: grad.clamp_max_(-1),
        lambda grad: grad == grad.clone(),
        lambda grad: grad != 1,
    ],
)
def test_what_would_be_dense_is_still_refused(call):
    with pytest.raises(NotImplementedError, match="to_dense"):
        call(rows([1.0, 2.0, 4.0]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "values",
    [[1, 2, 3], [1, 2, math.nan], [-math.inf, 0, 1], [math.inf, -math.inf, 1], [6e4, 6e4, 1]],
)
def test_isfinite(values, dtype):
    grad = rows(values, dtype=dtype)
    expected = grad.to_dense().isfinite()
    for use in (
        lambda mask: mask.all(),
        lambda mask: (~mask).any(),
        lambda mask: mask.sum(),
        lambda mask: mask.all(1),
        lambda mask: mask & expected,
        lambda mask: torch.arange(5.0)[:, None][mask],
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.from_numpy(mask.numpy()),
        lambda mask: (mask.__setitem__(0, False), mask.all())[1],
        copy.deepcopy,
    ):
        assert torch.equal(use(torch.isfinite(grad)), use(expected.clone()))


def test_nothing_needs_memory_for_the_whole_table():
    grad = rows([1.0, 2.0, 4.0], count=2**45)
    assert torch.isfinite(grad).all()
    assert not grad.isfinite().logical_not().any()
    assert nn.utils.get_total_norm([grad]) == 5
    assert nn.utils.get_total_norm([grad.clamp_(-3, 3)], math.inf) == 3


def test_a_norm_that_is_not_finite_can_be_an_error():
    param = nn.Parameter(torch.zeros(5, 1))
    param.grad = rows([math.inf, 1.0, 1.0])
    with pytest.raises(RuntimeError, match="non-finite"):
        nn.utils.clip_grad_norm_(param, 1.0, error_if_nonfinite=True)
