"""The kernels' walk through their copy of a history, against taking every missed step."""

import math

import pytest
import torch

from leanstep._backends.base import Backlog, Columns
from leanstep._history import History
from leanstep._rules import adam, sgd
from leanstep._rules.recorder import record_catch_up
from leanstep._rules.rule import Drift, Idle, Span

SIZE = 1024


def steady(step):
    return Idle(Span(p=0.9999, m=0.9, v=0.998), Drift(0.01, 0.999, 1e-3))


def restless(step):
    """Epsilon jumps, which ends panels early, and momentum can outlast the root."""
    root = 0.9 if step % 100 < 3 else 0.99
    drift = Drift(0.01 * math.sin(step / 9), root, 10.0 ** -(step // 40 % 3))
    return Idle(Span(p=1 - 1e-4 * (step % 5), m=0.93, v=root**2), drift)


def reviving(step):
    """Momentum all but dies, and then the root falls further still, so that it counts again."""
    m, root, eps = (0.5, 0.999, 1e-3) if 0 < step < 60 else (0.99, 0.3, 1e-18)
    return Idle(Span(m=m, v=root**2), Drift(1e-3, root, eps))


def linear(step):
    return Idle(Span(0.999, -0.01 * (1 + step % 3), 0.02, 0.9))


def caught_up(schedule, stop, ages, start):
    """Take the steps one at a time. Row `i` has missed the last `ages[i]` of them."""
    p, m, v = (tensor.cpu().double() for tensor in start)
    root = v.sqrt()
    for step in range(stop - max(ages), stop):
        span, drift, _ = schedule(step)
        new = [span.p * p + span.p_from_m * m, span.m_from_p * p + span.m * m, span.v * v, root]
        if drift is not None:
            new[3] = root * drift.root_decay
            new[0] -= drift.gain * new[1] / (new[3] + drift.eps)
        behind = torch.tensor([[stop - step <= age] for age in ages], device="cpu")
        p, m, v, root = (a.where(behind, b) for a, b in zip(new, (p, m, v, root), strict=True))
    return p, m, v


def advance(history, schedule, steps):
    from leanstep._backends.gpu.history import follow

    for step in range(steps):
        follow(history, torch.empty(0).device)
        history.advance(schedule(step))


def check(history, schedule, steps, dtype, min_age=1):
    from leanstep._backends import gpu

    ages = [age for age in (0, 1, 2, 5, 63, 64, 65, 97, 200, 511, 513, 767) if age <= steps]
    rule, count = (sgd.SGD, 1) if schedule is linear else (adam.ADAM, 2)
    p, m = torch.randn(2, len(ages), 7, dtype=dtype)
    v = torch.logspace(-8, 0, 7, dtype=dtype).repeat(len(ages), 1)
    m *= v.sqrt()
    due = [age * (age >= min_age) for age in ages]
    expected = caught_up(schedule, steps, due, [tensor.clone() for tensor in (p, m, v)])
    table = Columns(p, [m, v][:count])
    table.stamps = stamps = (history.now - torch.tensor(ages, dtype=torch.int32)) % SIZE
    backlog = Backlog(history, record_catch_up(rule, rule.slots[:count]))

    ids, read = torch.tensor([i for i, age in enumerate(ages) if due[i] == age]), p.clone()
    gpu.read_rows(table, backlog, ids, read[: len(ids)])
    gpu.catch_up_rows([table], backlog, [range(len(ages))], min_age)
    assert torch.equal(read[: len(ids)], p[ids])
    assert ((history.now - stamps) % SIZE).tolist() == [age * (age < min_age) for age in ages]
    tolerance = 1e-11 if dtype == torch.float64 else 1e-6
    for found, wanted in zip(table.tensors, expected, strict=False):
        torch.testing.assert_close(found.cpu().double(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("schedule", "dtype", "steps"),
    [
        (steady, torch.float32, SIZE + 300),
        (steady, torch.float64, SIZE),
        (restless, torch.float64, 70),
        (reviving, torch.float64, 100),
        (linear, torch.float64, 2 * SIZE + 1),
    ],
)
def test_catch_up_at_every_age(schedule, dtype, steps, launches):
    history = History(SIZE, double=dtype == torch.float64)
    advance(history, schedule, steps)
    check(history, schedule, steps, dtype)


def test_young_rows_can_be_left_behind(launches):
    history = History(SIZE, double=True)
    advance(history, linear, 600)
    check(history, linear, 600, torch.float64, min_age=64)


@pytest.mark.parametrize("before", [1, 2, 130])
def test_a_restart_is_noticed(before, launches):
    history = History(SIZE, double=True)
    advance(history, steady, before)
    check(history, steady, before, torch.float64)
    history.restart()
    advance(history, linear, 2)
    check(history, linear, 2, torch.float64)


def test_steps_with_no_rows_reach_the_device_too(launches):
    """With no launch between them, a restart and a step could pass for no change at all."""
    from leanstep import optim
    from tests.references import as_sparse

    ours, theirs = (torch.nn.Parameter(torch.ones(3, 2, dtype=torch.float64)) for _ in "ab")
    opts = optim.SGD([ours], momentum=0.9), torch.optim.SGD([theirs], momentum=0.9)
    for lr, count in ((0.1, 2), (0.2, 0), (0.4, 0)):
        ours.grad = as_sparse(torch.arange(count), torch.ones_like(theirs[:count]), theirs.shape)
        theirs.grad = ours.grad.to_dense()
        for opt in opts:
            opt.param_groups[0]["lr"] = lr
            opt.step()
        torch.testing.assert_close(ours.detach(), theirs.detach())
