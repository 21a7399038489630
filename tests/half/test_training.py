"""Every optimizer on half-precision parameters."""

import io

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from tests.optimizers import EVERY_OPTIMIZER, LIKE_TORCH
from tests.references import as_sparse

SHAPE = torch.Size((12, 33))


def gradients(dtype, count):
    """Sparse gradients with duplicates, whose sums `dtype` holds exactly."""
    generator = torch.Generator().manual_seed(1)
    for _ in range(count):
        ids = torch.randint(SHAPE[0], (6,), generator=generator, device="cpu")
        values = torch.randint(-15, 16, (6, SHAPE[1]), generator=generator, device="cpu") / 16
        device = torch.get_default_device()
        yield as_sparse(ids.to(device), values.to(device, dtype), SHAPE)


def start(dtype):
    weights = torch.linspace(1.2, 1.8, SHAPE.numel()).view(SHAPE).bfloat16()
    return [nn.Parameter(weights.to(dtype, copy=True)) for _ in range(2)]


def feed(opt, grads):
    """Step the first parameter with sparse gradients, and the second with dense ones."""
    table, dense = opt.param_groups[0]["params"]
    for grad in grads:
        table.grad, dense.grad = grad, grad.to_dense()
        opt.step()
    return torch.stack([table.detach(), dense.detach()])


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_only_the_rounding_differs_from_float32(config, every_backend, dtype, monkeypatch):
    # FTRL feeds the rounded weights into its state, from the second step on.
    steps, opt = 1 if config.cls is optim.Ftrl else 2, config(start(dtype))
    found = feed(opt, gradients(dtype, steps))
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    reference = config(start(torch.float64))
    expected = feed(reference, gradients(torch.float64, steps))

    # Each step rounds once, by less than an ulp, and by nothing on average.
    assert found.dtype == dtype
    errors = (
        (found - expected) / torch.finfo(dtype).eps / 2 ** expected.abs().log2().floor().clamp(0)
    )
    assert errors.abs().max() < steps
    assert errors.mean().abs() < 4 * (steps / 4 / errors.numel()) ** 0.5
    for ours, theirs in zip(opt.state.values(), reference.state.values(), strict=True):
        for name, value in theirs.items():
            if value.dim() and value.is_floating_point():
                torch.testing.assert_close(ours[name], value.float())


def test_updates_below_an_ulp_add_up(backend, dtype):
    lr, steps = torch.finfo(dtype).eps / 50, 200
    ours, theirs = (nn.Parameter(torch.full((64, 64), 1.5, dtype=dtype)) for _ in range(2))
    opts = optim.SGD([ours], lr=lr), torch.optim.SGD([theirs], lr=lr)
    ours.grad = theirs.grad = torch.ones_like(ours)
    for _ in range(steps):
        for opt in opts:
            opt.step()
    assert (theirs == 1.5).all()
    assert 1.5 - ours.double().mean().item() == pytest.approx(steps * lr, rel=0.03)


@pytest.mark.parametrize("flush_every", [1, 10, 1000])
def test_decay_below_an_ulp_reaches_rows_that_no_batch_touches(flush_every, backend, dtype):
    decay, steps = torch.finfo(dtype).eps / 50, 100
    table = nn.Embedding(129, 64, sparse=True, dtype=dtype)
    nn.init.constant_(table.weight, 1.5)
    opt = optim.AdamW(table.parameters(), lr=0.01, weight_decay=100 * decay)
    for step in range(1, steps + 1):
        opt.zero_grad()
        table(torch.tensor([0])).sum().backward()
        opt.step()
        if step % flush_every == 0:
            opt.flush()
    lost = 1.5 - table.weight.detach()[1:].double().mean().item()
    assert lost == pytest.approx(1.5 * (1 - (1 - decay) ** steps), rel=0.03)


def test_a_lookup_sees_what_a_flush_then_writes(every_backend, dtype):
    opt = optim.AdamW(start(dtype)[:1], lr=0.01, weight_decay=0.1)
    (table,) = opt.param_groups[0]["params"]
    for table.grad in gradients(dtype, 3):
        opt.step()
    seen = leanstep.gather(table, torch.arange(len(table)).flip(0))
    opt.flush()
    assert torch.equal(seen.flip(0), table)


def test_tiny_float16_gradients_do_not_blow_up(every_backend):
    """In float16, both the gradient's square and epsilon are zero."""
    param = nn.Parameter(torch.ones(2, 4, dtype=torch.float16))
    param.grad = as_sparse(torch.tensor([1]), torch.full_like(param[:1], 1e-4), param.shape)
    optim.SparseAdam([param], lr=0.125).step()
    torch.testing.assert_close(param[:, 0].tolist(), [1.0, 0.875], atol=1e-3, rtol=0)


def test_duplicates_are_summed_in_float32(every_backend, dtype):
    param = nn.Parameter(torch.zeros(1, dtype=dtype))
    values = torch.tensor([2.0**15, 2.0**15, 1, -(2.0**15), -(2.0**15)], dtype=dtype)
    param.grad = as_sparse(torch.zeros(5, dtype=torch.int64), values, param.shape)
    optim.SGD([param], lr=1.0).step()
    assert param.item() == -1


def test_rounding_follows_torchs_seed_and_draws_nothing_from_it(backend, dtype):
    def run(seed):
        state = torch.manual_seed(seed).get_state()
        weights = feed(optim.AdamW(start(dtype)), gradients(dtype, 4))
        assert torch.equal(torch.get_rng_state(), state)
        return weights

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_a_resumed_run_rounds_as_the_first_would_have(config, backend, dtype):
    grads, opt, file = list(gradients(dtype, 8)), config(start(dtype)), io.BytesIO()
    weights = feed(opt, grads[:4])
    torch.save(opt.state_dict(), file)
    file.seek(0)
    saved = torch.load(file, weights_only=True)
    tensors = [v for entry in saved["state"].values() for v in entry.values() if torch.is_tensor(v)]
    assert {t.dtype for t in tensors if t.dim()} - {torch.int64} == {torch.float32}

    torch.manual_seed(99)
    resumed = config([nn.Parameter(part.clone()) for part in weights])
    resumed.load_state_dict(saved)
    assert torch.equal(feed(resumed, grads[4:]), feed(opt, grads[4:]))


@pytest.mark.parametrize("config", LIKE_TORCH, ids=str)
def test_torchs_half_precision_state_dicts_load(config, backend, dtype):
    grads = list(gradients(dtype, 4))
    options = {} if config.cls is optim.SGD else {"eps": 1e-3}  # Less is lost in float16.
    theirs = config.twin(start(dtype), **options)
    weights = feed(theirs, (grad.to_dense() for grad in grads[:3]))
    ours = config([nn.Parameter(part.clone()) for part in weights])
    reference = config.twin([nn.Parameter(part.double()) for part in weights])
    ours.load_state_dict(theirs.state_dict())
    reference.load_state_dict(theirs.state_dict())

    found, expected = feed(ours, grads[3:]), feed(reference, [grads[3].to_dense().double()])
    torch.testing.assert_close(found.double(), expected, rtol=torch.finfo(dtype).eps, atol=0)
    for key, entry in reference.state_dict()["state"].items():
        for name, value in entry.items():
            torch.testing.assert_close(ours.state_dict()["state"][key][name], value.float())
