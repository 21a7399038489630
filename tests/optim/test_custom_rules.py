import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from leanstep import optim
from leanstep.testing import assert_close, check_optimizer


@optim.from_rule(lr=0.01, betas=(0.9, 0.99), maximize=False)
def Lion(p, g, exp_avg, h):
    direction = torch.sign(h.beta1 * exp_avg + (1 - h.beta1) * g)
    return p - h.lr * direction, h.beta2 * exp_avg + (1 - h.beta2) * g


def test_a_users_rule_conforms_and_pickles(backend):
    check_optimizer(Lion)
    opt = pickle.loads(pickle.dumps(Lion([nn.Parameter(torch.ones(1))], 0.5)))
    assert isinstance(opt, Lion)
    assert opt.defaults.items() >= {"lr": 0.5, "betas": (0.9, 0.99), "maximize": False}.items()


RULES = {
    "arithmetic": lambda p, g, m, h: (2 / (3 - p) + np.float64(2) * -g - m / 7, 1 + m * g),
    "powers": lambda p, g, m, h: (abs(p) ** 1.5 + 2**g + g**2 + m.abs() ** 0.5, torch.pow(g, 3)),
    "functions": lambda p, g, m, h: (torch.exp(g).log() + (1 + p.square()).rsqrt(), g.sign()),
    "extremes": lambda p, g, m, h: (torch.maximum(p, g).minimum(m), torch.clamp(g, -0.5, max=0.2)),
    "choices": lambda p, g, m, h: (torch.where(g > p, 0.1, 0.3), m.where(g <= 0, p) * (g >= m)),
    "a swap": lambda p, g, m, h: (m, p),
    "a mask": lambda p, g, m, h: (p - (g < 0) * g, g < p),
    "python": lambda p, g, m, h: (p - math.cos(h.step) * g if h.step % 2 else p, h.lr),
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_means_what_it_does_on_tensors(name, backend):
    p = nn.Parameter(torch.randn(3, 21, dtype=torch.float64))
    opt = optim.from_rule(lr=0.1)(RULES[name])([p])
    expected = p.detach().clone(), torch.zeros_like(p)
    torch.set_default_dtype(torch.float64)
    try:
        for step in (1, 2, 3):
            grad = torch.randn_like(p)
            grad[0, 0] = math.nan
            p.grad = grad if step != 2 else grad.to_sparse(1)
            opt.step()
            results = RULES[name](
                expected[0], grad, expected[1], SimpleNamespace(lr=0.1, step=step)
            )
            expected = [torch.zeros_like(grad) + result for result in results]
            assert_close([p, opt.state[p]["m"]], expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda p, g, h: p if g > 0 else g, TypeError, "can't branch"),
        (lambda p, g, h: p * (g == 0), TypeError, "compare"),
        (lambda p, g, h: p - g.norm(), AttributeError, "can't use `norm`"),
        (lambda p, g, h: p.add_(g), AttributeError, "none in place"),
        (lambda p, g, h: p - torch.tanh(g), AttributeError, "can't use `tanh`"),
        (lambda p, g, h: p - torch.ones(3), TypeError, "no other tensor"),
        (lambda p, g, m, h: p - g, TypeError, "new values of the weight, m"),
        (lambda p, g, h: None, TypeError, "must return"),
        (lambda p, g: p, TypeError, "A rule takes"),
        (lambda p, g, step, h: p, TypeError, "reserved"),
    ],
)
def test_a_faulty_rule_is_refused_before_any_step(rule, error, message):
    with pytest.raises(error, match=message):
        optim.from_rule(lr=0.1)(rule)([nn.Parameter(torch.ones(3))])
