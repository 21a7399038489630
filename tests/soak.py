"""Checks that are too long or too large for every change. `make soak` runs them."""

import statistics
import threading
import time

import pytest
import torch
from torch import nn

import leanstep
from benchmarks.footprint import megabytes
from leanstep._backends import memory
from leanstep.testing import assert_close
from tests.optimizers import EVERY_OPTIMIZER
from tests.references import as_sparse
from tests.twins import ADAMW, Twins


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_conformance_on_the_portable_back_end(config, monkeypatch):
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    leanstep.testing.check_optimizer(config)


def test_a_million_steps_stay_flat_and_end_on_dense():
    """Some rows are seen all the time, and some once in 100,000 steps."""
    rows, chunk = 64, 50_000
    start, target = torch.randn(2, rows, 4, dtype=torch.float64)
    ours, dense = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    options = {"lr": 0.003, "weight_decay": 0.001}
    opt = leanstep.optim.AdamW([ours], **options)
    reference = torch.optim.AdamW([dense], fused=True, **options)
    seconds, sizes = [], []
    for turn in range(20):
        ids = torch.multinomial(torch.logspace(0, -4.5, rows), 2 * chunk, True).view(chunk, 2)
        noise = torch.randn(chunk, 2, 4, dtype=torch.float64)
        for p, o in ((ours, opt), (dense, reference)):
            o.param_groups[0]["lr"] = 0.003 * (1 - turn / 20)
            began = time.process_time()
            for step in range(chunk):
                with torch.no_grad():
                    grad = as_sparse(
                        ids[step], p[ids[step]] - target[ids[step]] + noise[step], p.shape
                    )
                p.grad = grad if p is ours else grad.to_dense()
                o.step()
            seconds.append(time.process_time() - began)
        sizes.append(megabytes("VmRSS"))
    # Torch's steps, taken in turn with ours, are the yardstick for the machine's mood.
    ratios = [mine / theirs for mine, theirs in zip(seconds[::2], seconds[1::2], strict=True)]
    early, late = statistics.median(ratios[1:6]), statistics.median(ratios[-5:])
    error = float((ours - dense).detach().abs().max())
    print(f"\ntime x{late / early:.2f}, memory {sizes[-1] - sizes[2]:+.1f} MB, error {error:.1e}")
    assert late < 1.25 * early
    assert sizes[-1] - sizes[2] < 16
    assert error < 1e-8


@pytest.mark.parametrize("name", ["cpu", "portable"])
def test_a_table_of_more_than_2_to_the_31_elements(name, monkeypatch):
    """Weights and moments come to 26 GB, but pages that are never written cost nothing."""
    monkeypatch.setenv("LEANSTEP_BACKEND", name)
    rows, width = 2**25 + 1000, 64
    used = torch.tensor([0, 2**24 + 1, 2**25 - 1, 2**25, rows - 1])
    big = nn.Parameter(memory.zeros((rows, width), torch.float32, torch.device("cpu")))
    small = nn.Parameter(torch.zeros(len(used), width))
    opt, reference = ADAMW([big], weight_decay=0), ADAMW.twin([small], weight_decay=0)
    for _ in range(30):
        chosen = torch.randint(len(used), (2,))
        for o, read in ((opt, leanstep.gather(big, used[chosen])), (reference, small[chosen])):
            o.zero_grad()
            (read - torch.linspace(1, 2, width)).square().sum().backward()
            o.step()
    assert_close(leanstep.gather(big, used), small)
    assert not leanstep.gather(big, torch.tensor([1, 999, 2**25 + 1])).any()


def test_a_flush_of_more_than_2_to_the_31_elements():
    big = nn.Parameter(torch.ones(2**25 + 1000, 64))
    opt = leanstep.optim.SGD([big], lr=0.5, weight_decay=1.0)
    for row in (0, 2**25 + 5, 7):
        big.grad = as_sparse(torch.tensor([row]), torch.ones(1, 64), big.shape)
        opt.step()
    means = big.detach().mean(1)
    assert means[[0, 2**25 + 5, 7]].tolist() == [0.0, -0.125, -0.375]
    assert int((means == 0.125).sum()) == len(big) - 3


@pytest.mark.parametrize("flushing", [False, True])
def test_lookups_from_several_threads_during_training(flushing):
    """A reader must get the weights after some step during its call."""
    twins = Twins(rows=2000, width=32)
    watched = torch.arange(0, 2000, 10)
    truth, seen, done = [twins.dense.weight[watched].detach()], [], threading.Event()
    twins.train(1)
    truth.append(twins.dense.weight[watched].detach())

    def look():
        with torch.no_grad():
            while not done.is_set():
                seen.append((len(truth), twins.ours(watched), len(truth)))
                if flushing and len(seen) % 50 == 0:
                    twins.opt.flush()
                time.sleep(0.001)

    threads = [threading.Thread(target=look) for _ in range(4)]
    [thread.start() for thread in threads]
    try:
        for _ in range(3000):
            twins.step(torch.randint(2000, (64,)))
            truth.append(twins.dense.weight[watched].detach())
    finally:
        done.set()
        [thread.join() for thread in threads]
    assert len(seen) > 100
    for before, rows, after in seen:
        matches = (torch.stack(truth[before - 1 : after + 1]) - rows).abs().flatten(1) <= 1e-9
        assert matches.all(1).any()
    twins.check()
