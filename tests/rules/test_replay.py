"""Steps without a closed form are replayed, and give our own dense run bit for bit."""

import pytest
import torch

from tests.insides import is_behind
from tests.optimizers import VARIANTS, Config
from tests.rules.helpers import (
    REPLAYED,
    OwnAdam,
    assert_identical,
    gradient,
    state_of,
    table,
    train,
)

SHAPE = (512, 32)  # the fewest elements that are replayed. A smaller table would warn.

CONFIGS = [
    *(config for config in VARIANTS if config.dense_cost),
    Config(OwnAdam, {"lazy": False, "weight_decay": 0.1}),
]


def check_replay(config, steps, dtype=torch.float32):
    sparse, dense = opts = [config([table(SHAPE, dtype)]) for _ in range(2)]
    (ours,), (reference,) = (opt.param_groups[0]["params"] for opt in opts)
    for step in range(steps):
        ours.grad = gradient(ours, step, count=step % 5)
        reference.grad = ours.grad.to_dense()
        for opt in opts:
            opt.param_groups[0]["lr"] *= 0.99
            opt.step()
        if step % 50 == 3:
            ids = torch.randint(SHAPE[0], (8,))
            assert_identical(ours[ids], reference[ids])
    assert is_behind(ours)
    assert_identical(ours.detach(), reference.detach())
    assert_identical(state_of(sparse), state_of(dense))


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_long_run_with_a_schedule(config):
    check_replay(config, 300)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_every_back_end(dtype, every_backend):
    check_replay(REPLAYED, 4, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_tables_of_odd_widths_that_sometimes_sit_a_step_out(dtype, backend):
    shapes = [(500, 33), (2500, 7), (2**14,)]
    ours, references = sides = [[table(shape, dtype) for shape in shapes] for _ in range(2)]
    opts = [REPLAYED(side) for side in sides]
    for step in range(10):
        for number, (param, reference) in enumerate(zip(ours, references, strict=True)):
            grad = None if step == 4 + number else gradient(param, step, count=3)
            param.grad, reference.grad = grad, None if grad is None else grad.to_dense()
        for opt in opts:
            opt.step()
    assert all(map(is_behind, ours))
    assert_identical([p.detach() for p in ours], [p.detach() for p in references])


def test_an_own_rule_is_lazy_unless_told_otherwise():
    weights = train(OwnAdam([table(SHAPE)], weight_decay=0.1), [0], count=3)
    assert (weights != table(SHAPE)).any(1).sum() == 3
