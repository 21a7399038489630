import pytest
import torch

from leanstep import optim
from leanstep.testing import CHECKS, check_backends_agree, check_optimizer
from tests.optimizers import EVERY_OPTIMIZER, LIKE_TORCH, VARIANTS

QUICK = [name for name in CHECKS if "convergence" not in name]


def test_the_registry_lists_every_optimizer():
    public = {getattr(optim, name) for name in optim.__all__}
    classes = {cls for cls in public if isinstance(cls, type)} - {optim.Optimizer, optim.EMA}
    assert {config.cls for config in EVERY_OPTIMIZER} == classes
    assert len(classes) == 12


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_conformance(config, backend):
    # Converging takes the portable back end minutes, so that is in the soak run.
    check_optimizer(config, QUICK if backend == "portable" else CHECKS)
    check_optimizer(config, QUICK, dtype=torch.float64)


@pytest.mark.parametrize("config", LIKE_TORCH, ids=str)
def test_conformance_when_lazy(config, backend):
    check_optimizer(lambda params: config(params, lazy=True), QUICK)


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_conformance_with_options(config, backend):
    check_optimizer(config, QUICK)


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_backends_agree(config):
    def train():
        table = torch.nn.Embedding(40, 37, sparse=True)
        opt = config(table.parameters())
        for _ in range(20):
            opt.zero_grad()
            (table(torch.randint(40, (12,))) - 1).square().mean().backward()
            opt.step()
        return table.weight, opt.auxiliary_parameters()

    check_backends_agree(train)
