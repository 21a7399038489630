import io

import torch
from torch import nn

from leanstep import optim
from tests.optimizers import EVERY_OPTIMIZER, Config
from tests.references import as_sparse

SHAPE = (128, 32)  # the fewest elements that are narrowed


@optim.from_rule(lr=0.01, betas=(0.9, 0.999), weight_decay=0.0)
def OwnAdam(p, g, m, v, h):
    m, v = h.beta1 * m + (1 - h.beta1) * g, h.beta2 * v + (1 - h.beta2) * g * g
    return p - h.lr * (m / (v.sqrt() + 1e-8) + h.weight_decay * p), m, v


ADAMW = Config(optim.AdamW, {"lr": 0.01, "weight_decay": 0.1})
REPLAYED = Config(optim.Adam, {"lr": 0.01, "weight_decay": 0.1})

#: Every optimizer that has elementwise state.
NARROWED = [
    *(config for config in EVERY_OPTIMIZER if config.cls is not optim.RowWiseAdagrad),
    Config(optim.AdamW, {"lr": 0.01, "amsgrad": True}),
    Config(optim.RMSprop, {"lr": 0.002, "momentum": 0.8, "centered": True}),
    Config(optim.Adagrad, {"lr": 0.1, "initial_accumulator_value": 0.1}),
    Config(OwnAdam),
]


def table(shape=SHAPE, dtype=torch.float32):
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return nn.Parameter(weights.to(torch.get_default_device(), dtype))


def gradient(param, step, count=32):
    """Return a sparse gradient of distinct rows, which depends on the step alone."""
    generator = torch.Generator().manual_seed(step)
    ids = torch.randperm(len(param), generator=generator, device="cpu")[:count]
    values = torch.randn(count, *param.shape[1:], generator=generator, device="cpu") + 0.5
    return as_sparse(ids.to(param.device), values.to(param), param.shape)


def train(opt, steps, *, dense=False, count=32):
    """Take the given steps, and return a copy of the one parameter."""
    (param,) = opt.param_groups[0]["params"]
    for step in steps:
        grad = gradient(param, step, count)
        param.grad = grad.to_dense() if dense else grad
        opt.step()
    return param.detach().clone()


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def state_of(opt):
    return opt.state_dict()["state"][0]


def distance(actual, wanted, start=0.0):
    """Return the error, as a share of the way from `start` to what was wanted."""
    return float((actual.double() - wanted.double()).norm() / (wanted.double() - start).norm())


def assert_identical(actual, wanted):
    torch.testing.assert_close(actual, wanted, rtol=0, atol=0, equal_nan=True)
