import functools
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanstep import qat
from leanstep.qat import FakeQuantize, MinMaxObserver, MovingAverageObserver, MSEObserver

from .models import assert_same_state, snapshot

OBSERVERS = [MinMaxObserver, MovingAverageObserver, MSEObserver]
seeds, widths = st.integers(0, 2**31), st.integers(2, 8)


def reference(x, low, high, bits, symmetric):
    """Return the rounded values, where nothing was clipped, and the step, from the formulas."""
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    if symmetric:
        top = 2 ** (bits - 1) - 1
        scale, zero, bottom = np.maximum(-low, high) / top, 0, -top
    else:
        top, bottom = 2**bits - 1, 0
        scale = (high - low) / top
        zero = np.round(-low / scale)
    integers = np.round(x / scale) + zero
    clipped = np.clip(integers, bottom, top)
    return (clipped - zero) * scale, clipped == integers, scale


@given(seeds, widths, st.booleans(), st.booleans(), st.booleans(), st.floats(-6, 6))
def test_values_and_gradients_follow_the_formulas(
    seed, bits, symmetric, per_channel, learned, exponent
):
    rng = np.random.default_rng(seed)
    seen, x, upstream = rng.normal(0.3, 1, (3, 4, 9)) * 10**exponent
    x *= 2
    quantize = FakeQuantize(bits, symmetric=symmetric, per_channel=per_channel, learned=learned)
    quantize.sized_for(torch.tensor(seen))(torch.tensor(seen))
    given_x = torch.tensor(x, requires_grad=True)
    y = quantize.eval()(given_x)
    y.backward(torch.tensor(upstream))

    over = {"axis": 1 if per_channel else None, "keepdims": True}
    expected, inside, scale = reference(x, seen.min(**over), seen.max(**over), bits, symmetric)
    np.testing.assert_allclose(y.detach(), expected, rtol=1e-12)
    np.testing.assert_array_equal(given_x.grad, upstream * inside)
    np.testing.assert_allclose(quantize.scale.flatten(), scale.flatten(), rtol=1e-12)
    if learned:
        by_log_scale = (upstream * (expected - x * inside)).sum(**over)
        np.testing.assert_allclose(quantize.log_gain.grad.flatten(), by_log_scale.flatten(), 1e-8)


@given(seeds, widths)
def test_scale_and_zero_point_mean_what_torch_means(seed, bits):
    x = torch.tensor(np.random.default_rng(seed).normal(size=50), dtype=torch.float32)
    quantize = FakeQuantize(bits)
    y = quantize(x)
    grid = quantize.scale, quantize.zero_point, 0, 2**bits - 1
    torch.testing.assert_close(y, torch.fake_quantize_per_tensor_affine(x, *grid))


def test_the_moving_average_starts_as_a_mean():
    quantize, expected = FakeQuantize(observer=partial(MovingAverageObserver, 0.25)), 0.0
    for n, top in enumerate([8.0, 2.0, 5.0, 1.0, 9.0, 3.0], start=1):
        quantize(torch.tensor([0.0, top]))
        expected += max(0.25, 1 / n) * (top - expected)
        assert quantize.observer.high.item() == pytest.approx(expected)


@given(seeds, st.integers(2, 5), st.booleans(), st.booleans())
def test_the_mse_range_is_near_the_best_of_a_fine_search(seed, bits, symmetric, per_channel):
    x = np.random.default_rng(seed).laplace(0.2, 1, (2, 1000))
    options = {"symmetric": symmetric, "per_channel": per_channel, "observer": MSEObserver}
    y = FakeQuantize(bits, **options).sized_for(torch.tensor(x))(torch.tensor(x)).numpy()
    groups = len(x) if per_channel else 1
    for row, rounded in zip(x.reshape(groups, -1), y.reshape(groups, -1), strict=True):
        best = min(
            np.square(reference(row, f * row.min(), f * row.max(), bits, symmetric)[0] - row).sum()
            for f in np.linspace(0.04, 1, 200)
        )
        assert np.square(rounded - row).sum() < 1.05 * best


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("poison", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_batch_that_is_not_finite_leaves_no_trace(observer, poison, per_channel):
    good, bad = torch.randn(2, 3, 5)
    bad[1, 2] = poison
    quantize = FakeQuantize(observer=observer, per_channel=per_channel).sized_for(good)
    quantize(bad)
    assert not quantize.calibrated
    quantize(good)
    state = snapshot(quantize)
    assert torch.equal(quantize(bad).isnan(), bad.isnan())
    assert_same_state(quantize, state)


@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("value", [0.0, 2.5, -7.0, 1e-9, 1e30])
@pytest.mark.parametrize("symmetric", [False, True])
def test_constant_tensors_come_through(observer, value, symmetric):
    x = torch.full((3, 4), value, requires_grad=True)
    y = FakeQuantize(symmetric=symmetric, observer=observer)(x)
    y.sum().backward()
    torch.testing.assert_close(y, x, rtol=1e-6, atol=0)
    assert x.grad.eq(1).all()


@pytest.mark.parametrize("observer", OBSERVERS)
def test_state_has_its_shape_from_the_start_and_rests_in_eval(observer):
    x = torch.randn(3, 5)
    quantize = FakeQuantize(observer=observer, per_channel=True, learned=True).sized_for(x)
    blank = snapshot(quantize)
    assert quantize.eval()(x) is x
    assert_same_state(quantize, blank)
    quantize.train()(x)
    state = snapshot(quantize)
    assert [v.shape for v in state.values()] == [v.shape for v in blank.values()]
    quantize.eval()(100 * x)
    assert_same_state(quantize, state)


def test_an_empty_batch_is_ignored():
    quantize = FakeQuantize()
    assert quantize(torch.empty(0, 3)).shape == (0, 3)
    assert not quantize.calibrated


def test_a_learned_step_lowers_the_error():
    x = torch.randn(2000) ** 3
    quantize = FakeQuantize(3, symmetric=True, learned=True)
    before = (quantize(x) - x).norm().item()
    optimizer = torch.optim.Adam(quantize.parameters(), lr=0.03)
    for _ in range(100):
        optimizer.zero_grad()
        (quantize(x) - x).square().mean().backward()
        optimizer.step()
    assert (quantize(x) - x).norm() < 0.9 * before


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FakeQuantize(1), "bits=1 is not supported"),
        (lambda: FakeQuantize(observer=MinMaxObserver()), "Pass a class"),
        (lambda: FakeQuantize(observer="mse"), "observer='mse' doesn't make"),
        (lambda: FakeQuantize(observer=FakeQuantize), "a new leanstep.qat Observer"),
        (lambda: FakeQuantize()(torch.arange(3)), "torch.int64"),
        (lambda: FakeQuantize(per_channel=True)(torch.ones(3)), "sized_for"),
        (lambda: MSEObserver(momentum=0), "momentum=0"),
        (lambda: qat.qconfig(weight_bits=16), "weight_bits=16"),
        (lambda: qat.qconfig(activation_bits=4.0), "activation_bits=4.0"),
        (lambda: qat.qconfig(embedding_bits=6), "embedding_bits=6"),
        (lambda: qat.qconfig(overrides={"head": 8}), "override for 'head'"),
        (lambda: qat.QConfig(FakeQuantize, FakeQuantize), "symmetric=True"),
        (lambda: qat.QConfig(FakeQuantize(), FakeQuantize), "Pass a class"),
        (lambda: qat.QConfig(functools.cache(FakeQuantize), FakeQuantize), "at each call"),
        (lambda: qat.QConfig(8, 8), "activation=8 doesn't make"),
        (lambda: qat.qconfig(overrides=["head"]), "doesn't map modules' names"),
        (lambda: qat.qconfig(overrides={torch.nn.Linear: None}), "doesn't map modules' names"),
        (lambda: qat.QConfig(*[qat.default_qat_qconfig.weight] * 2), "per_channel=False"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()


def test_importing_needs_no_extra():
    check = (
        "import sys, leanstep.qat; print(*{'onnx', 'onnxscript', 'onnxruntime'} & {*sys.modules})"
    )
    assert not subprocess.check_output([sys.executable, "-c", check], text=True).strip()
