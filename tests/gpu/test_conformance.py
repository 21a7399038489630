"""The conformance suite in Triton's interpreter. With a GPU, the shared tests run it there."""

import pytest
import torch

from leanstep.testing import CHECKS, check_optimizer
from tests.optimizers import EVERY_OPTIMIZER

# Convergence takes 6,000 launches an optimizer, which is minutes in the interpreter.
QUICK = [name for name in CHECKS if "convergence" not in name]


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/test_conformance.py runs on the GPU")
@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_conformance(config, kernels):
    check_optimizer(config, QUICK)
