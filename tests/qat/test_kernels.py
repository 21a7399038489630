"""The CPU's one-pass loops, against the torch operators that serve every other tensor."""

import copy
import math
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from leanstep.qat import FakeQuantize, MinMaxObserver, MovingAverageObserver
from leanstep.qat._simulate import kernels
from leanstep.qat._simulate.grid import UNBOUNDED

ODD_VALUES = [0.0, -0.0, 6.0, 1e-40, 3e38, math.inf, -math.inf, math.nan, -math.nan]


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**31),
    shape=st.sampled_from([(1, 7, 71, 101), (3, 5, 37, 91), (5501, 3, 1, 1), (130, 31, 3, 3)]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    bounds=st.sampled_from([UNBOUNDED, (0.0, math.inf), (0.0, 6.0)]),
    odd=st.sampled_from(ODD_VALUES),
    flags=st.tuples(*[st.booleans()] * 4),
    threads=st.integers(1, 3),
)
def test_the_loops_give_torchs_bits(seed, shape, layout, bounds, odd, flags, threads):
    symmetric, per_channel, learned, inplace = flags
    seen, x, upstream = 3 * torch.randn(3, *shape, generator=torch.Generator().manual_seed(seed))
    x.view(-1)[seed % x.numel()] = odd

    def results():
        options = {"symmetric": symmetric, "per_channel": per_channel, "learned": learned}
        quantize, found = FakeQuantize(observer=MinMaxObserver, **options).sized_for(x), []
        for training, values in ((True, seen), (False, 2 * x), (True, x)):
            leaf = values.clone(memory_format=layout).requires_grad_()
            y = quantize.train(training)._apply_to(given := leaf.clone(), bounds, inplace=inplace)
            y.backward(upstream.contiguous(memory_format=layout))
            assert (y is given) == inplace
            found += [y, leaf.grad]
        return [*found, *quantize.buffers(), *(p.grad for p in quantize.parameters())]

    with mock.patch.object(kernels, "can_take", return_value=False):
        expected = results()
    with mock.patch.object(kernels.threads, "count_for", return_value=threads) as launches:
        torch.testing.assert_close(results(), expected, rtol=0, atol=0, equal_nan=True)
    assert launches.call_count >= 3


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**31),
    bounds=st.sampled_from([UNBOUNDED, (0.0, math.inf), (0.0, 6.0), (-1.0, 1.0)]),
    odd=st.sampled_from(ODD_VALUES),
    momentum=st.sampled_from([0.01, 0.4, 1.0]),
    bits=st.integers(2, 8),
    flags=st.tuples(*[st.booleans()] * 2),
)
def test_the_loop_follows_a_range_as_torch_does(seed, bounds, odd, momentum, bits, flags):
    observer = partial(MovingAverageObserver, momentum)
    batches = 3 * torch.randn(4, 130, 131, generator=torch.Generator().manual_seed(seed))
    batches[2].view(-1)[seed % 1000] = odd
    ours = FakeQuantize(bits, symmetric=flags[0], per_channel=flags[1], observer=observer)
    ours.sized_for(batches[0])

    def results(quantize, x):
        y = quantize._apply_to(leaf := x.clone().requires_grad_(), bounds, inplace=False)
        return y, *torch.autograd.grad(y, leaf, x)

    for x in batches:
        torchs, found = copy.deepcopy(ours), results(ours, x)
        with mock.patch.object(kernels, "can_take", return_value=False):
            results(torchs, x)
            torch.testing.assert_close(ours.state_dict(), torchs.state_dict(), rtol=1e-6, atol=1e-6)
            if x.isfinite().all():
                expected = results(copy.deepcopy(ours).eval(), x)
                torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def calibrated():
    quantize = FakeQuantize()
    quantize(x := torch.randn(200, 200))
    return quantize.eval(), 2 * x


def test_a_tracer_sees_the_rounding(calibrated):
    quantize, x = calibrated
    assert torch.equal(make_fx(quantize)(x)(-x), quantize(-x))


def test_views_are_read_as_their_values(calibrated):
    quantize, x = calibrated
    for view in (x.T, x[:, ::2], x[50:], x[:1].expand(200, -1), torch._neg_view(x)):
        assert torch.equal(quantize(view), quantize(view.clone().contiguous()))


def test_gradients_of_any_layout_and_order(calibrated):
    quantize, x = calibrated
    y = quantize(x.requires_grad_())
    passes = (y - x).abs() <= quantize.scale / 2
    upstream = torch.randn(200, 200, requires_grad=True)
    for each in (upstream, upstream.T, upstream[0, 0].expand_as(x)):
        assert torch.equal(torch.autograd.grad(y, x, each, retain_graph=True)[0], each * passes)
    (grad,) = torch.autograd.grad(y, x, upstream, create_graph=True)
    assert torch.equal(torch.autograd.grad(grad.sum(), upstream)[0], passes.float())


def test_autograd_notices_a_write_in_place(calibrated):
    quantize, x = calibrated
    y = x.requires_grad_().exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        quantize._apply_to(y, UNBOUNDED, inplace=True).sum().backward()
