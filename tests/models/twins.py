"""Checks for a model that a library has trained twice: as it came, and with our two edits."""

import pytest
import torch

from leanstep import optim
from tests.insides import cost_of, table_of

#: Other libraries warn of much, but nothing may run at dense cost.
ONLY_OUR_WARNINGS = pytest.mark.filterwarnings("ignore", "error::leanstep.DenseCostWarning")

#: With 16 columns, a table of so many rows is big enough for any dense cost to be reported.
ROWS = 25_000


def weights(model):
    return {name: param.detach().double().clone() for name, param in model.named_parameters()}


def assert_same_training(start, ours, dense, share):
    """Check that each weight is nearer its twin than a `share` of the distance that it went."""
    assert ours.keys() == dense.keys()
    for name, end in dense.items():
        error, distance = (ours[name] - end).norm(), (start[name] - end).norm()
        assert error <= share * distance + 1e-6, f"{name}: off by {error} of {distance}"


def count_sweeps(optimizer, weight):
    """Count the times that all of a table's rows were needed, though its steps are sparse."""
    while not isinstance(optimizer, optim.Optimizer):
        optimizer = optimizer.optimizer
    assert cost_of(optimizer, weight) == ("sparse", "")
    return table_of(weight).sweeps.total()


def ids(count, length):
    """Draw batches of a few rows, so that each is missed for some steps and then comes back."""
    return 400 * torch.randint(60, (count, length), generator=torch.Generator().manual_seed(1))
