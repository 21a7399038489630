"""Whole steps of the two recommenders in examples/next_item.py, at a million items."""

import itertools
from collections.abc import Iterator

from benchmarks.harness import Step, machine, print_table, race
from examples.next_item import CONTENDERS, Attention, Run, TwoTowers, load


def whole_steps() -> Iterator[list[str]]:
    data = load(1_000_000)
    batches = list(data.batches(1000))

    def stepper(run: Run) -> Step:
        supply = itertools.cycle(batches)
        return lambda: run.step(next(supply))

    for kind in (TwoTowers, Attention):
        steps = {name: stepper(Run(kind, data, name)) for name in CONTENDERS}
        for _ in batches:  # Most rows then have moments to catch up.
            steps[CONTENDERS[-1]]()
        *peers, ours = race(steps).values()
        yield [kind.__name__, *(f"{ms:.1f} ({ms / ours:.1f}x)" for ms in peers), f"{ours:.2f}"]


def main() -> None:
    print(machine())
    print_table("A whole step with an average, in ms", ["model", *CONTENDERS], whole_steps())


if __name__ == "__main__":
    main()
