"""A training step without and with `optim.EMA`, and with a dense average beside it.

Run with `python -m benchmarks.ema`. A step is a lookup, a backward pass and an update.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator

import torch

import leanstep
from benchmarks.harness import Step, machine, print_table, race
from leanstep import optim

DECAY = 0.999
SIZES = [(20_000, 16, 256), (1_000_000, 64, 8192)]  # rows, width, ids a step
OPTIMIZERS = [optim.AdamW, optim.SGD, optim.RowWiseAdagrad]


def contender(make: Callable[..., optim.Optimizer], size: tuple[int, ...], average: str) -> Step:
    rows, width, batch = size
    torch.manual_seed(0)
    table = torch.nn.Embedding(rows, width, sparse=True)
    optimizer = make(table.parameters(), lr=1e-3)
    batches = itertools.cycle(torch.randint(rows, (509, batch)).unbind())
    upstream, dense = torch.randn(batch, width), None
    if average == "ours":
        optim.EMA(optimizer, DECAY)

    def step() -> None:
        optimizer.zero_grad()
        table(next(batches)).backward(upstream)
        optimizer.step()
        if dense is not None:
            dense.lerp_(table.weight.detach(), 1 - DECAY)

    for _ in range(300):  # Until then, most rows have missed few steps and have never been written.
        step()
    if average == "dense":
        dense = table.weight.detach().clone()
    return step


def measure() -> Iterator[list[object]]:
    for size, make in itertools.product(SIZES, OPTIMIZERS):
        steps = {name: contender(make, size, name) for name in ("none", "ours", "dense")}
        none, ours, dense = race(steps, rounds=5, seconds=0.15).values()
        del steps
        shape = "{:,} x {}, {:,} ids".format(*size)
        yield [
            shape,
            make.__name__,
            f"{none:.3f}",
            f"{ours:.3f}",
            f"{ours / none:.2f}",
            f"{dense:.3f}",
        ]


def main() -> None:
    warnings.simplefilter("ignore", leanstep.DenseCostWarning)  # The dense average earns one.
    header = ["table", "optimizer", "no average", "optim.EMA", "ratio", "lerp_ after each step"]
    print_table(f"Milliseconds a step, on {machine()}", header, measure())


if __name__ == "__main__":
    main()
