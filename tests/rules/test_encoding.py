"""What is stored for a given value, read back by NumPy from the documented format."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanstep import optim
from tests import references
from tests.rules.helpers import SHAPE, assert_identical, state_of, table


@optim.from_rule(lr=0.0)
def Keep(p, g, kept, h):
    return p, g


#: An optimizer whose first step stores a value, its slot, and that slot's sign and fraction bits.
FORMATS = {
    "momentum": (lambda params, **o: optim.SGD(params, 0.0, 0.9, **o), "momentum_buffer", True, 3),
    "squares": (optim.Adagrad, "sum", False, 3),
    "own rule": (Keep, "kept", True, 2),
}
each_format = pytest.mark.parametrize("form", FORMATS)
each_width = pytest.mark.parametrize("bits", [16, 8])


def store(form, bits, values):
    """Return the values that a slot was given, and those that it then holds."""
    make, name, signed, fraction_bits = FORMATS[form]
    param = table(values.shape)
    param.grad = values if signed else values.abs().sqrt()
    opt = make([param], state_bits=bits)
    opt.step()
    state, wanted = state_of(opt), values if signed else param.grad.square()
    if bits == 16:
        held = state[name].double().cpu().numpy()
    else:
        codes, scales = (state[f"{name}_{part}"].cpu().numpy() for part in ("codes", "scales"))
        held = references.decode_bytes(codes, scales, signed, fraction_bits)
    return wanted.double().cpu().numpy(), held


def spread(orders, shape=SHAPE):
    """Draw values whose sizes span so many powers of ten within each row."""
    return torch.randn(shape).sign() * 10 ** (-orders * torch.rand(shape))


def check_neighbours(form, wanted, held):
    sizes, scales = references.byte_sizes(*FORMATS[form][2:]), np.abs(wanted).max(1, keepdims=True)
    relative = np.abs(wanted) / scales
    below = sizes[np.searchsorted(sizes, relative * (1 - 1e-6), "right") - 1]
    above = sizes[np.searchsorted(sizes, np.minimum(relative * (1 + 1e-6), 1))]
    assert (np.abs(held) / scales >= below * (1 - 1e-6)).all()
    assert (np.abs(held) / scales <= above * (1 + 1e-6)).all()
    assert (held * wanted >= 0).all()


@each_format
def test_a_value_goes_to_one_of_its_two_neighbours(form, every_backend):
    values = spread(13, (100, 43)) * 10 ** torch.linspace(-12, 12, 100)[:, None]
    check_neighbours(form, *store(form, 8, values))


@each_format
@given(orders=st.floats(0, 20), size=st.integers(-6, 30), width=st.integers(8, 70))
def test_so_it_does_at_any_size_and_width(form, orders, size, width):
    check_neighbours(form, *store(form, 8, spread(orders, (512, width)) * 10.0**size))


@each_width
@each_format
def test_rounding_is_unbiased(form, bits, backend):
    rows, row = 4096, spread(7 if form == "momentum" else 9, (1, 64))
    wanted, held = store(form, bits, row.repeat(rows, 1))
    # Each column takes two values, so its deviation is at most half of the gap between them.
    gap = np.ptp(held, axis=0)
    assert (gap > 0).sum() > 55
    allowed = 4 * gap / 2 / math.sqrt(rows) + 1e-6 * np.abs(wanted[0])
    assert (np.abs(held.mean(0) - wanted[0]) <= allowed)[gap > 0].all()


@each_width
def test_many_changes_too_small_for_one_code_add_up(bits):
    param = table()
    opt = optim.Adagrad([param], initial_accumulator_value=1.0, state_bits=bits)
    param.grad = torch.full(SHAPE, 0.001**0.5)
    param.grad[:, 0] = 0.1  # This column sets the scale, which so changes on every step.
    for _ in range(1000):
        opt.step()
    wide = optim.Adagrad([param])
    wide.load_state_dict(opt.state_dict())
    assert float(state_of(wide)["sum"][:, 1:].mean()) == pytest.approx(2.0, rel=0.04)


@each_width
@each_format
def test_zero_is_exact_and_no_divisor_rounds_to_it(form, bits, every_backend):
    values = spread(30) * (torch.rand(SHAPE) < 0.7)
    values[:5] = 0
    wanted, held = store(form, bits, values)
    assert (held[wanted == 0] == 0).all()
    if form != "momentum":
        assert (held[wanted != 0] != 0).all()


@each_width
@each_format
def test_nan_and_infinity_stay_in_their_own_elements(form, bits, every_backend):
    values, bad = spread(3), torch.rand(SHAPE) < 0.1
    bad[0] = True
    _, clean = store(form, bits, values.masked_fill(bad, 0))
    values[bad] = torch.tensor([math.nan, math.inf, -math.inf]).repeat(SHAPE[0] * 32)[: bad.sum()]
    _, held = store(form, bits, values)
    bad = bad.cpu().numpy()
    assert not np.isfinite(held[bad]).any()
    assert (held[~bad] == clean[~bad]).all()


@each_width
def test_back_ends_store_the_same_bits(bits, every_backend, monkeypatch):
    values = spread(8, (100, 43))
    _, held = store("momentum", bits, values)
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    assert_identical(held, store("momentum", bits, values)[1])


@each_width
def test_the_noise_comes_from_torchs_seed_and_draws_nothing(bits):
    values, held = spread(2), []
    for seed in (1, 1, 2):
        before = torch.manual_seed(seed).get_state()
        held.append(store("momentum", bits, values)[1])
        assert torch.equal(torch.get_rng_state(), before)
    assert (held[0] == held[1]).all()
    assert (held[0] != held[2]).mean() > 0.2
