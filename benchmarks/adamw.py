"""The headline: a whole AdamW step on a big table, and how it scales."""

import itertools
import statistics
import time
from collections.abc import Iterator
from functools import partial

import torch

import leanstep
from benchmarks.harness import Step, machine, print_table, race
from benchmarks.tables import CONTENDERS, IDS, ROWS, Factory, Trainer, batches


def headline() -> Iterator[list[str]]:
    trainers = {name: Trainer(*contender) for name, contender in CONTENDERS.items()}
    for name, zipf in (("uniform", False), ("Zipf", True)):
        ids = batches(ROWS, zipf=zipf)
        steps = {name: trainer.on(ids) for name, trainer in trainers.items()}
        ours, sparse, dense = race(steps, rounds=21).values()
        yield [
            name,
            f"{ours:.2f}",
            f"{sparse:.1f} ({sparse / ours:.1f}x)",
            f"{dense:.0f} ({dense / ours:.0f}x)",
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


def few_ids() -> Iterator[list[str]]:
    makes = partial(leanstep.optim.AdamW, lazy=True), leanstep.optim.AdamW
    steps = {str(make): Trainer(make).on(batches(ROWS, 16)) for make in makes}
    lazy, exact = race(steps).values()
    yield [f"{lazy:.3f}", f"{exact:.3f} ({exact / lazy:.2f}x)"]


def random_walks(make: Factory, sparse: bool) -> Step:
    """Node2vec's lookups: each walk's start and its other nodes, for real and for random walks."""
    table = torch.nn.Embedding(37_700, 128, sparse=sparse)
    optimizer, sizes = make(table.parameters()), (7050, 63_450) * 2
    upstream = [torch.randn(size, 128) / 100 for size in sizes]
    supply = itertools.cycle(batches(37_700, sum(sizes)))

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward([table(ids) for ids in next(supply).split(sizes)], upstream)
        optimizer.step()

    return step


def more_ids_than_rows() -> Iterator[list[str]]:
    ours, sparse, dense = race({n: random_walks(*c) for n, c in CONTENDERS.items()}).values()
    yield [f"{ours:.1f}", *(f"{ms:.1f} ({ms / ours:.2f}x)" for ms in (sparse, dense))]


def replay() -> Iterator[list[str]]:
    ours = Trainer(partial(leanstep.optim.Adam, weight_decay=1e-5)).on(batches(ROWS))
    dense = Trainer(partial(torch.optim.Adam, weight_decay=1e-5, fused=True), False)
    times = []

    def timed() -> None:
        start = time.perf_counter()
        ours()
        times.append(1e3 * (time.perf_counter() - start))

    usual, peer = race({"ours": timed, "dense": dense.on(batches(ROWS))}, seconds=1).values()
    yield [f"{usual:.1f}", f"{max(times):.1f}", f"{peer:.0f} ({peer / usual:.1f}x)"]


def main() -> None:
    print(machine())
    header = ["ids", *CONTENDERS]
    print_table("A whole step, in ms: 2M x 64 table, 8,192 ids", header, headline())
    print_table("Ten times the rows", ["width", "rows", "ids", "ms", "ratio"], growth())
    print_table("The gap since a row was last seen", ["steps", "ms"], gaps())
    print_table("16 ids, in ms", ["AdamW, lazy", "AdamW"], few_ids())
    title = "More ids than rows, in ms: 37,700 x 128 table, 141,000 ids in four lookups"
    print_table(title, list(CONTENDERS), more_ids_than_rows())
    header = ["leanstep Adam", "its slowest step", "torch Adam, fused"]
    print_table("Replay, in ms: Adam(weight_decay=1e-5), 2M x 64 table", header, replay())


if __name__ == "__main__":
    main()
