"""What a table costs in Python, however few rows it is asked for."""

import itertools
import sys
from collections.abc import Iterator

import torch
from torch import nn

import leanstep
from benchmarks.harness import Step, machine, print_table, race
from examples import click_through


def calls_in_a_step(kind: type[nn.Embedding | nn.EmbeddingBag], count: int) -> int:
    tables, ids = [kind(20_000, 16, sparse=True) for _ in range(count)], torch.arange(256)[:, None]
    optimizer, events = leanstep.optim.AdamW([table.weight for table in tables]), []
    for step in range(21):
        if step == 20:
            sys.setprofile(lambda _frame, event, _argument: events.append(event))
        optimizer.zero_grad()
        torch.cat([table(ids) for table in tables], 1).sum().backward()
        optimizer.step()
    sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def calls() -> Iterator[list[object]]:
    for kind in (nn.Embedding, nn.EmbeddingBag):
        yield [kind.__name__, round((calls_in_a_step(kind, 12) - calls_in_a_step(kind, 2)) / 10)]


def one_id() -> Iterator[list[str]]:
    plain, ours = nn.Embedding(100_000, 64), nn.Embedding(100_000, 64, sparse=True)
    optimizer, one = leanstep.optim.AdamW(ours.parameters()), torch.tensor([7])
    for ids in torch.arange(100_000).split(10_000):  # Row 7 is then behind.
        optimizer.zero_grad()
        ours(ids).square().sum().backward()
        optimizer.step()
    plain.eval(), ours.eval()
    with torch.no_grad():
        peer, own = race({"plain": lambda: plain(one), "ours": lambda: ours(one)}).values()
    yield [f"{1e3 * peer:.1f}", f"{1e3 * own:.1f} ({own / peer:.1f}x)"]


def click_through_steps() -> Iterator[list[str]]:
    data = click_through.load()
    batches = list(data.train.batches(click_through.BATCH, seed=0))

    def stepper(model: click_through.DeepAndCross, optimizers: click_through.Optimizers) -> Step:
        supply = itertools.cycle(batches)
        return lambda: click_through.train(model, optimizers, [next(supply)])

    steps = {}
    for name, (make, options) in click_through.CONTENDERS.items():
        model = click_through.DeepAndCross(data.rows, **options)
        steps[name] = stepper(model, make(model))
    model = leanstep.sparsify(click_through.DeepAndCross(data.rows, sparse=False))
    steps["leanstep AdamW, sparsify"] = stepper(model, click_through.our_adamw(model))
    times = race(steps, rounds=11, warmup=50)
    for name, ms in times.items():
        yield [name, f"{ms:.2f}", f"{ms / times['leanstep AdamW, collection']:.2f}"]


def main() -> None:
    print(machine())
    print_table("Calls that a profiler sees, for each table in a step", ["", "calls"], calls())
    print_table("One id in eval(), in microseconds", ["plain table", "ours"], one_id())
    header = ["", "ms a step", "times the collection's"]
    print_table("The click-through model, 26 tables, batch 512", header, click_through_steps())


if __name__ == "__main__":
    main()
