"""Each operation that a tape can hold, against torch's, on ordinary and on special values."""

import math

import pytest
import torch
from torch import nn

from leanstep import optim
from leanstep._rules.tape import BINARY, UNARY

FUNCTIONS = {name: getattr(torch, name) for name in UNARY | {"maximum", "minimum", "pow"}} | {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "lt": lambda a, b: (a < b) * 1.0,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: torch.where(a > b, a, 2.0),
    "ge": lambda a, b: torch.where(a >= b, b, a),
}

VALUES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, -3.0, 0.37, -0.37, 40.5, 1e-40, 1e30, -1e30]
VALUES += [math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", sorted(UNARY | BINARY))
def test_operation(name, dtype, launches):
    def apply(a, b):
        return FUNCTIONS[name](a) if name in UNARY else FUNCTIONS[name](a, b)

    a, b = torch.cartesian_prod(*[torch.tensor(VALUES, dtype=dtype)] * 2).T.contiguous()
    param = nn.Parameter(a.clone())
    param.grad = b
    optim.from_rule()(lambda p, g, h: apply(p, g))([param]).step()
    found, expected = param.detach().cpu(), apply(a.cpu().double(), b.cpu().double()).to(dtype)
    # A power's error grows with its logarithm, which in float64 can reach 700.
    ulps = 1000 if (name, dtype) == ("pow", torch.float64) else 1
    limits = torch.finfo(dtype)
    torch.testing.assert_close(found, expected, rtol=ulps * limits.eps, atol=0, equal_nan=True)
    if name not in ("maximum", "minimum"):  # Either of two zeros will do for them.
        zeros = expected == 0
        assert torch.equal(found[zeros].signbit(), expected[zeros].signbit())
    assert launches == ["dense"]


def test_a_number_serves_as_a_condition_and_as_a_result(launches):
    @optim.from_rule(lr=0.25)
    def Rule(p, g, count, h):
        return torch.where(g, p - h.lr, p), h.step

    param = nn.Parameter(torch.zeros(3))
    param.grad = torch.tensor([0.0, -2.0, 0.5])
    opt = Rule([param])
    opt.step()
    assert param.tolist() == [0.0, -0.25, -0.25]
    assert opt.state[param]["count"].tolist() == [1.0] * 3
