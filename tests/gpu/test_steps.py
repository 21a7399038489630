"""Steps through the kernels, at the shapes and layouts where tiles and addresses go wrong."""

import copy

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from tests.references import as_sparse


def assert_close(found, expected, tolerance=1e-12):
    torch.testing.assert_close(found.detach(), expected.detach(), rtol=tolerance, atol=tolerance)


def doubles(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3, "amsgrad": True}),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("RMSprop", {"lr": 0.01, "momentum": 0.5, "centered": True, "maximize": True}),
    ],
)
def test_sparse_training_gives_dense_torchs_weights(name, options, launches):
    ours = nn.Embedding(70, 11, sparse=True, dtype=torch.float64)
    theirs = copy.deepcopy(ours)
    theirs.sparse = False
    batches = torch.randint(70, (7, 25))
    for model, library in ((ours, optim), (theirs, torch.optim)):
        opt = getattr(library, name)(model.parameters(), **options)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, len(batches))
        for ids in batches:
            opt.zero_grad()
            model(ids).sin().mean().backward()
            opt.step()
            schedule.step()
    assert_close(ours.weight, theirs.weight, 1e-11)
    assert set(launches) == {"update", "read", "catch_up"}


def test_many_tensors_take_one_launch(launches):
    shapes = [(), (1,), (0, 3), (511,), (512,), (513,), (3, 5, 7), (1025,), (2,)]
    ours = [nn.Parameter(doubles(*shape)) for shape in shapes]
    ours.append(nn.Parameter(doubles(2, 3, 4, 5).to(memory_format=torch.channels_last)))
    ours.append(nn.Parameter(torch.randn(9, dtype=torch.complex128)))
    theirs = copy.deepcopy(ours)
    opts = optim.AdamW(ours, lr=0.1), torch.optim.AdamW(theirs, lr=0.1)
    for _ in range(2):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn(a.shape, dtype=a.dtype)
        for opt in opts:
            opt.step()
    assert launches == ["dense"] * 2
    for a, b in zip(ours, theirs, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize("sparse", [False, True])
def test_views_into_a_bucket_leave_their_neighbours_alone(sparse, kernels):
    bucket, grads = torch.randn(1200), torch.randn(1200)
    expected, params = bucket.clone(), []
    for start, stop in ((1, 601), (640, 700)):  # The first isn't aligned.
        param = nn.Parameter(bucket[start:stop].view(-1, 12))
        grad = grads[start:stop].view(-1, 12)
        param.grad = as_sparse(torch.arange(len(grad)), grad, grad.shape) if sparse else grad
        params.append(param)
        expected[start:stop] -= 0.5 * grads[start:stop]
    optim.SGD(params, lr=0.5).step()
    assert torch.equal(bucket, expected)


def test_a_layout_that_no_kernel_fits_is_still_stepped(launches):
    whole = torch.ones(4, 6)
    param = nn.Parameter(whole[:, ::2])
    param.grad = torch.ones(4, 3)
    optim.SGD([param], lr=0.5).step()
    assert whole.tolist() == [[0.5, 1.0] * 3] * 4
    assert not launches


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(600, 1), (140, 3), (11, 64), (3, 513), (2, 1100)])
def test_row_means_at_any_width(rows, width, sparse, launches):
    param = nn.Parameter(doubles(rows, width))
    expected, total = param.detach().clone(), torch.zeros(rows, 1, dtype=torch.float64)
    opt = optim.RowWiseAdagrad([param], lr=0.1, eps=1e-3)
    for _ in range(2):
        grad = as_sparse(torch.randint(rows, (2 * rows,)), doubles(2 * rows, width), param.shape)
        dense = grad.to_dense()
        param.grad = grad if sparse else dense
        opt.step()
        total += dense.square().mean(1, keepdim=True)
        expected -= 0.1 * dense / (total.sqrt() + 1e-3)
    assert_close(param, expected)
    assert launches == ["update" if sparse else "whole"] * 2


def _summed(ids, values, rows):
    param = nn.Parameter(torch.zeros(rows, values.shape[1]))
    param.grad = as_sparse(ids, values, param.shape)
    optim.SGD([param], lr=1.0, maximize=True).step()
    return param.detach()


def test_a_few_duplicates_are_added_in_the_order_given(launches):
    ids = torch.arange(5).repeat(32)[torch.randperm(160)]
    values = torch.randn(160, 3) * 10 ** torch.randn(160, 1)
    expected = torch.zeros(5, 3)
    for row, value in zip(ids.tolist(), values, strict=True):
        expected[row] += value
    assert torch.equal(_summed(ids, values, 5), expected)
    assert launches == ["update"]


@pytest.mark.parametrize(("repeats", "levels"), [(33, 1), (64, 1), (1100, 2)])
def test_a_popular_id_is_added_as_a_tree(repeats, levels, launches):
    ids = torch.cat([torch.full((repeats,), 20), torch.randint(20, (50,)), torch.arange(21, 40)])
    ids = ids[torch.randperm(len(ids))]
    values = torch.randint(-99, 99, (len(ids), 3)).float()  # Any order gives the same sum.
    assert torch.equal(_summed(ids, values, 41), torch.zeros(41, 3).index_add(0, ids, values))
    assert launches == ["sum"] * levels + ["update"]


def test_clipping_sums_duplicates_first(launches):
    param = nn.Parameter(torch.zeros(8))
    leanstep.gather(param, torch.tensor([2, 0, 2, 0, 2, 0, 2])).sum().backward()
    assert optim.clip_grad_norm_([param], 1.0) == 5
    assert_close(param.grad.to_dense(), torch.tensor([0.6, 0.0, 0.8] + [0.0] * 5), 1e-6)
    assert launches == ["sum"]


@pytest.mark.parametrize("bad", [-1, -7, 5, 2**32 + 1, 2**40])
def test_a_bad_id_is_named_and_nothing_is_launched(bad, launches):
    dense, table = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(5, 2))
    opt = optim.Adam([dense, table])
    dense.grad = torch.ones(3)
    table.grad = as_sparse(torch.tensor([1, bad, 4]), torch.ones(3, 2), table.shape)
    with pytest.raises(IndexError, match=f"index {bad} is out of range for a table of 5 rows"):
        opt.step()
    assert not launches


def test_a_bad_id_in_a_lookup_is_named(kernels):
    table = nn.Embedding(5, 2, sparse=True)
    opt = optim.Adam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    opt.step()
    with pytest.raises(IndexError, match="index 5 is out of range"):
        table(torch.tensor([0, 5]))


def test_offsets_have_64_bits(launches):
    try:  # On the host, pages that are never touched cost nothing.
        weights = torch.empty(2**26 + 2, 32, dtype=torch.bfloat16)
    except RuntimeError:
        pytest.skip("needs 4 GB of address space")
    ids = torch.tensor([2**26 + 1, 1])
    weights[ids] = 1
    param = nn.Parameter(weights)
    values = torch.tensor([[2.0], [4.0]], dtype=torch.bfloat16).expand(2, 32)
    param.grad = as_sparse(ids, values, param.shape)
    optim.SGD([param], lr=1.0).step()
    assert weights[ids].tolist() == [[-1.0] * 32, [-3.0] * 32]
