"""The conformance suite and the operators, through the kernels."""

import pytest
import torch

from leanstep import ops
from leanstep.testing import CHECKS, check_backends_agree, check_optimizer
from tests.optimizers import EVERY_OPTIMIZER

# Convergence takes 6,000 launches an optimizer, which is minutes in the interpreter.
QUICK = [name for name in CHECKS if "convergence" not in name]


@pytest.mark.skipif(
    torch.cuda.is_available(), reason="tests/testing/test_conformance.py runs on the GPU"
)
@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_conformance(config, kernels):
    check_optimizer(config, QUICK)


def test_operators_agree_with_the_portable_back_end(kernels):
    def compute():
        param, m, v = torch.rand(3, 9, 2, 3)
        per_row, last_seen, total = torch.rand(9), torch.randint(3, (9,)), torch.ones(1)
        ids, grad = torch.randint(9, (2, 4), dtype=torch.int32), torch.randn(2, 4, 2, 3)
        ops.adam(param, m, v, torch.randn_like(param), -0.1, 0)
        update = ops.sparse_adam(param, m, v, ids, grad, -0.1, 1, output_grad=True)
        ops.row_wise_sparse_adam(param, m, per_row, ids, grad, -0.1, 2)
        ops.smart_decay_sparse_adam(param, m, v, last_seen, ids, grad, -0.1, 5)
        ops.storm(param, m, total, torch.randn_like(param), -0.1)
        ops.sparse_storm(param, m, total, grad, ids, -0.1)
        return param, m, v, per_row, last_seen, total, update

    check_backends_agree(compute, ("portable", "triton"))
