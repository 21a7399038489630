"""AdamW against torch's two choices, across widths, batches, shares of rows and table sizes."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from benchmarks.harness import machine, print_table, race
from benchmarks.tables import CONTENDERS, IDS, Trainer, batches

ROWS = 500_000
Times = dict[str, float]


def build(rows: int, width: int) -> dict[str, Trainer]:
    return {name: Trainer(*contender, rows, width) for name, contender in CONTENDERS.items()}


def measure(trainers: dict[str, Trainer], ids: torch.Tensor) -> Times:
    steps = {name: trainer.on(ids) for name, trainer in trainers.items()}
    return race(steps, rounds=3, seconds=0.1, warmup=1)


def by_width() -> Iterator[tuple[float, Times]]:
    for width in (1, 4, 16, 64, 256, 512):
        yield width, measure(build(ROWS, width), batches(ROWS))


def by_batch() -> Iterator[tuple[float, Times]]:
    trainers = build(ROWS, 64)
    for count in (2**power for power in range(4, 21, 2)):
        yield count, measure(trainers, batches(ROWS, count))


def by_share() -> Iterator[tuple[float, Times]]:
    rows = 100_000
    trainers = build(rows, 64)
    for percent in (0.1, 1, 10, 30, 60, 100):
        count = int(rows * percent / 100)
        ids = torch.cat([torch.randperm(rows)[: rows // count * count] for _ in range(4)])
        yield percent, measure(trainers, ids.view(-1, count))


def by_rows() -> Iterator[tuple[float, Times]]:
    for rows in (100, 1000, 10_000, 100_000, 1_000_000):
        yield rows, measure(build(rows, 16), batches(rows, 256))


SWEEPS = {
    f"width ({ROWS:,} rows, {IDS:,} ids)": by_width,
    f"ids a step ({ROWS:,} x 64)": by_batch,
    "% of rows touched (100,000 x 64)": by_share,
    "rows (width 16, 256 ids)": by_rows,
}


def report(title: str, points: list[tuple[float, Times]], axes: Any) -> None:
    rows = []
    for x, times in points:
        ours, *others = times.values()
        rows.append(
            [f"{x:,}", *(f"{ms:.3g}" for ms in times.values()), f"{min(others) / ours:.1f}x"]
        )
    print_table("A whole step, in ms", [title, *CONTENDERS, "lead"], rows)
    for name, colour in zip(CONTENDERS, ("tab:blue", "tab:orange", "tab:gray"), strict=True):
        xs, ys = zip(*((x, times[name]) for x, times in points), strict=True)
        axes.loglog(xs, ys, "o-", label=name, color=colour, markersize=4)
    axes.set_xlabel(title)
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=Path("out/sweep.png"))
    plot = parser.parse_args().plot
    print(machine())
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    panels = figure.subplots(1, len(SWEEPS), sharey=True)
    for (title, sweep), axes in zip(SWEEPS.items(), panels, strict=True):
        report(title, list(sweep()), axes)
    panels[0].set_ylabel("ms a step (lower is better)")
    figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(machine(), fontsize=9)
    plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(plot, dpi=110)
    print(f"\nSaved {plot}")


if __name__ == "__main__":
    main()
