"""The headline: a whole AdamW step on a big table, and how it scales."""

import itertools
import statistics
import time
from collections.abc import Iterator

import torch

import leanstep
from benchmarks.harness import Step, machine, print_table, race
from benchmarks.tables import CONTENDERS, IDS, ROWS, WIDTH, Trainer, batches
from leanstep import _backends
from leanstep._backends.base import Table
from leanstep._rules.rule import Rule, Slot
from leanstep._rules.tape import record_update


def floor(ids: torch.Tensor) -> Step:
    """Torch's own lookup and backward, then a pass that merely rewrites the touched rows.

    The pass uses our loops and our grouping of ids, with one addition for each tensor. Unlike a
    real step's lookup, this one reads no moments.
    """
    trainer = Trainer(leanstep.optim.SparseAdam)
    weight, upstream = trainer.table.weight, torch.zeros(IDS, WIDTH)
    table = Table(weight, trainer.optimizer.auxiliary_parameters().local[1:])
    rule = Rule(lambda p, g, m, v, h: (p + g, m + g, v + g), (Slot("m"), Slot("v")))
    update, backend = record_update(rule, rule.slots, None), _backends.select(table, by_row=True)
    supply = itertools.cycle(ids.unbind())

    def step() -> None:
        weight.grad, batch = None, next(supply)
        trainer.table(batch).backward(upstream)
        backend.step_rows(update, table, backend.group("floor", batch, ROWS), upstream, None)

    return step


def headline() -> Iterator[list[str]]:
    trainers = {name: Trainer(*contender) for name, contender in CONTENDERS.items()}
    for name, zipf in (("uniform", False), ("Zipf", True)):
        ids = batches(ROWS, zipf=zipf)
        steps = {name: trainer.on(ids) for name, trainer in trainers.items()}
        ours, sparse, dense, limit = race(steps | {"floor": floor(ids)}, rounds=21).values()
        yield [
            name,
            f"{ours:.2f}",
            f"{sparse:.1f} ({sparse / ours:.1f}x)",
            f"{dense:.0f} ({dense / ours:.0f}x)",
            f"{limit:.2f} ({limit / ours:.0%} of ours)",
        ]


def growth() -> Iterator[list[str]]:
    for width, small in ((64, 200_000), (16, 2_000_000)):
        trainers = {n: Trainer(leanstep.optim.AdamW, True, n, width) for n in (small, 10 * small)}
        for name, zipf in (("uniform", False), ("Zipf", True)):
            steps = {str(n): trainer.on(batches(n, zipf=zipf)) for n, trainer in trainers.items()}
            a, b = race(steps).values()
            sizes = f"{small:,} to {10 * small:,}"
            yield [str(width), sizes, name, f"{a:.2f} to {b:.2f}", f"{b / a:.2f}x"]


def gaps() -> Iterator[list[str]]:
    """Go through the table once, after so many steps that touch nothing."""
    trainer, order = Trainer(leanstep.optim.AdamW), torch.randperm(ROWS).split(IDS)[:-1]
    times: dict[int, list[float]] = {0: [], 1000: [], 10_000: []}
    for _ in range(3):
        for idle, taken in times.items():
            for _ in range(idle):
                trainer.step(order[0][:0])
            start = time.perf_counter()
            for ids in order:
                trainer.step(ids)
            taken.append(1e3 * (time.perf_counter() - start) / len(order))
    for idle, taken in times.items():
        yield [f"{idle + len(order):,}", f"{statistics.median(taken):.2f}"]


def main() -> None:
    print(machine())
    header = ["ids", *CONTENDERS, "floor"]
    print_table("A whole step, in ms: 2M x 64 table, 8,192 ids", header, headline())
    print_table("Ten times the rows", ["width", "rows", "ids", "ms", "ratio"], growth())
    print_table("The gap since a row was last seen", ["steps", "ms"], gaps())


if __name__ == "__main__":
    main()
