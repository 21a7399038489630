"""Stochastic rounding, seen through an optimizer that sets the weights to chosen float32s."""

import math

import pytest
import torch
from torch import nn

from leanstep import optim
from tests.references import as_sparse


@optim.from_rule()
def Assign(p, g, value, h):
    return value, value


def rounded(values, dtype, *, sparse=False):
    """Round a float32 matrix as a step does."""
    param = nn.Parameter(torch.zeros_like(values, dtype=dtype))
    opt = Assign([param])
    opt.state[param]["value"].copy_(values)
    grad = torch.zeros_like(param)
    ids = torch.arange(len(grad), device=grad.device).flip(0)
    param.grad = as_sparse(ids, grad, grad.shape) if sparse else grad
    opt.step()
    return param.detach()


def neighbours(values, dtype):
    """Return the numbers of `dtype` just below and just above, which for an exact one is itself."""
    nearest = values.to(dtype)
    down, up = (nearest.nextafter(torch.full_like(nearest, to)) for to in (-math.inf, math.inf))
    return down.where(nearest > values, nearest), up.where(nearest < values, nearest)


def awkward(dtype):
    """float32s of every size that `dtype` has, and then some."""
    limits = torch.finfo(dtype)
    low = math.log2(limits.smallest_normal * limits.eps) - 3
    sizes = 2 ** torch.linspace(low, math.log2(limits.max) - 0.01, 1000, dtype=torch.float64)
    return torch.stack([sizes, -sizes]).float().view(-1, 50)


def test_a_result_is_one_of_the_two_neighbours(every_backend, dtype):
    values = awkward(dtype)
    found, (below, above) = rounded(values, dtype), neighbours(values, dtype)
    assert ((found == below) | (found == above)).all()
    assert torch.equal(found.signbit(), values.signbit())


def test_rounding_is_unbiased(every_backend, dtype):
    limits, count = torch.finfo(dtype), 2048
    smallest = limits.smallest_normal * limits.eps
    values = [1 + limits.eps / 8, -3 - 1.5 * limits.eps, 2 - limits.eps / 3]
    values += [0.25 * smallest, -5.7 * smallest, limits.smallest_normal - 0.1 * smallest]
    values = torch.tensor(values, dtype=torch.float32)
    below, above = (side.double() for side in neighbours(values, dtype))
    chance = (values - below) / (above - below)
    found = rounded(values[:, None].repeat(1, count), dtype)
    share = (found == above[:, None]).double().mean(1)
    assert ((share - chance).abs() < 4 * (chance * (1 - chance) / count).sqrt()).all()


def test_what_fits_exactly_is_left_alone(backend, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 64)
    found, nan = rounded(every.float(), dtype), every.isnan()
    assert torch.equal(found.isnan(), nan)
    assert torch.equal(found.view(torch.int16)[~nan], every.view(torch.int16)[~nan])


def test_special_values(every_backend, dtype):
    limits = torch.finfo(dtype)
    exact = [math.inf, 0.0, limits.max, limits.smallest_normal * limits.eps]
    exact = torch.tensor(exact + [-value for value in exact])[:, None].repeat(1, 32)
    assert torch.equal(rounded(exact, dtype).view(torch.int16), exact.to(dtype).view(torch.int16))
    # Adding noise to the first would carry into the sign, and cutting the second leaves infinity.
    nans = torch.tensor([0x7FFFFFFF, 0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    assert rounded(nans[:, None].repeat(1, 32), dtype).isnan().all()


def test_float16_overflows_to_infinity(every_backend):
    found = rounded(torch.tensor([[65536.0, -1e9, 3.4e38]]), torch.float16)
    assert found.tolist() == [[math.inf, -math.inf, math.inf]]


@pytest.mark.parametrize("sparse", [False, True])
def test_every_backend_and_layout_rounds_alike(sparse, every_backend, dtype, monkeypatch):
    values = awkward(dtype)
    found = rounded(values, dtype, sparse=sparse).cpu()
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    assert torch.equal(found.view(torch.int16), rounded(values.cpu(), dtype).view(torch.int16))


def test_noise_is_unrelated_between_steps_parameters_and_neighbours(dtype):
    params = [nn.Parameter(torch.zeros(2**14, dtype=dtype)) for _ in range(2)]
    opt, draws = Assign(params), []
    for param in params:
        param.grad = torch.zeros_like(param)
        opt.state[param]["value"].fill_(1 + torch.finfo(dtype).eps / 2)
    for _ in range(3):
        opt.step()
        draws += [(param > 1).float() for param in params]
    draws += [draws[0].roll(shift) for shift in (1, 2, 64)]
    correlations = torch.stack(draws).corrcoef() - torch.eye(len(draws))
    assert correlations.abs().max() < 4 / math.sqrt(2**14)
