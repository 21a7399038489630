"""Checkpoints beside the disk's own rate, safetensors and `torch.save`. Linux only.

Everything that is timed as a save is flushed to disk. Loads come from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

import leanstep
from benchmarks.footprint import megabytes
from benchmarks.harness import machine, print_table, race
from benchmarks.tables import WIDTH

STEPS, ROUNDS = 10, 3  # between two saves; saves of each kind
ROW_BYTES = 3 * 4 * WIDTH  # with both moments


def build(rows: int) -> nn.Sequential:
    table = nn.Embedding.from_pretrained(torch.full((rows, WIDTH), 0.5), False, sparse=True)
    return nn.Sequential(table, nn.Linear(WIDTH, 1))


class Run:
    """AdamW with weight decay and a schedule, which trains `touched` rows between two saves."""

    def __init__(self, rows: int, touched: int, folder: str) -> None:
        self.rows, self.touched, self.path = rows, touched, Path(folder) / "checkpoint"
        self.model = build(rows)
        self.optimizer = leanstep.optim.AdamW(self.model.parameters(), weight_decay=0.01)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10_000)
        self.train()

    def train(self) -> None:
        for ids in torch.randperm(self.rows)[: self.touched].clone().chunk(STEPS):
            self.optimizer.zero_grad()
            self.model(ids).square().mean().backward()
            self.optimizer.step()
            self.schedule.step()

    def save(self, incremental: bool = True) -> None:
        leanstep.save(self.path, self.model, self.optimizer, incremental=incremental)

    def torch_save(self) -> None:
        with self.path.with_name("torch.pt").open("wb") as stream:
            torch.save([self.model.state_dict(), self.optimizer.state_dict()], stream)
            stream.flush()
            os.fsync(stream.fileno())

    def files(self) -> dict[Path, int]:
        return {file: file.stat().st_size for file in self.path.rglob("*") if file.is_file()}

    def measure(self, save: Callable[[], None]) -> tuple[float, int, float]:
        """Train and save a few times. Return a save's seconds, new bytes and peak extra MB."""
        seconds, peaks = [], []
        for _ in range(ROUNDS):
            self.train()
            before, resident = self.files(), megabytes("VmRSS")
            Path("/proc/self/clear_refs").write_text("5")  # That resets the peak.
            seconds.append(timed(save))
            peaks.append(megabytes("VmHWM") - resident)
        new = sum(size for file, size in self.files().items() if file not in before)
        return statistics.median(seconds), new, max(peaks)


def timed(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def load_afresh(run: Run) -> float:
    def once() -> float:
        model = build(run.rows)
        return timed(leanstep.load, run.path, model, leanstep.optim.AdamW(model.parameters()))

    return min(once(), once())


def whole_saves(run: Run) -> None:
    """Race a whole save with writing as many bytes from memory. Each replaces its last file."""
    plain = run.path.with_name("plain")
    content = torch.rand(run.rows, 3 * WIDTH).numpy()

    def write() -> None:
        with plain.with_suffix(".new").open("wb") as stream:
            stream.write(content.data)
            stream.flush()
            os.fsync(stream.fileno())
        plain.with_suffix(".new").replace(plain)

    seconds: dict[str, list[float]] = {}
    for _ in range(2 * ROUNDS):
        run.train()
        for name, work in {
            "`write` and `fsync`": write,
            "`leanstep.save`, which first catches every row up": lambda: run.save(False),
            "`leanstep.save`, with every row up to date": lambda: run.save(False),
        }.items():
            seconds.setdefault(name, []).append(timed(work))
    plain.unlink()
    medians = {name: statistics.median(values[1:]) for name, values in seconds.items()}
    disk = medians["`write` and `fsync`"]
    print_table(
        f"A whole save of {content.nbytes / 1e6:,.0f} MB",
        ["", "ms", "times the disk's"],
        [[name, f"{1e3 * s:.0f}", f"{s / disk:.2f}"] for name, s in medians.items()],
    )


def whole_load(tables: int, rows: int, folder: Path) -> list[str]:
    model = nn.ModuleList(build(rows // tables)[0] for _ in range(tables))
    ours, theirs = folder / "model", folder / "model.safetensors"
    leanstep.save(ours, model)
    safetensors.torch.save_file(model.state_dict(), theirs)
    os.sync()
    contenders = {
        "ours": lambda: leanstep.load(ours, model),
        "theirs": lambda: model.load_state_dict(safetensors.torch.load_file(theirs)),
    }
    ms = race(contenders, rounds=5, seconds=0.1, warmup=1)
    return [f"{tables:,}", *(f"{x:.1f}" for x in ms.values()), f"{ms['ours'] / ms['theirs']:.2f}"]


def saves(run: Run) -> None:
    theirs, _, their_peak = run.measure(run.torch_save)
    their_size = run.path.with_name("torch.pt").stat().st_size
    results = {"`torch.save` of both state dicts": (theirs, their_size, their_peak)}
    results["`leanstep.save`"] = run.measure(lambda: run.save(incremental=False))
    run.save()
    results["an increment"] = run.measure(run.save)
    print_table(
        f"{run.rows:,} x {WIDTH} under AdamW, {run.touched:,} rows touched in {STEPS} steps",
        ["", "ms", "times faster", "MB", "times smaller", "peak extra memory, MB"],
        [
            [
                name,
                *(f"{x:.1f}" for x in (1e3 * s, theirs / s, size / 1e6, their_size / size, peak)),
            ]
            for name, (s, size, peak) in results.items()
        ],
    )
    ratio = results["an increment"][1] / (run.touched * ROW_BYTES)
    print(f"\nAn increment has {ratio:.3f} times the bytes of the touched rows and their state.")


def loads(run: Run) -> None:
    """Grow a chain until it is compacted, and load it as it was just before."""
    run.save(incremental=False)
    run.save()
    whole, whole_size = load_afresh(run), sum(run.files().values())
    follower, refreshes, kept = build(run.rows), [], run.path.with_name("longest")
    leanstep.load(run.path, follower)
    while len(list(run.path.iterdir())) > 2 or not refreshes:
        for file in run.files():  # Links keep the files that compaction removes.
            link = kept / file.relative_to(run.path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.hardlink_to(file)
        run.train()
        run.save()
        refreshes.append(timed(leanstep.load, run.path, follower))
    run.path = kept
    longest, size = load_afresh(run), sum(run.files().values())
    print_table(
        "Loading, from the page cache",
        ["", "ms", "times a whole one's", "MB at rest", "times a whole one's"],
        [
            [name, f"{1e3 * s:.0f}", f"{s / whole:.2f}", f"{n / 1e6:.0f}", f"{n / whole_size:.2f}"]
            for name, s, n in (
                ("a whole checkpoint", whole, whole_size),
                (f"the longest chain, of {len(refreshes) - 1} increments", longest, size),
            )
        ],
    )
    print(f"\nA follower takes in an increment in {1e3 * statistics.median(refreshes):.0f} ms.")


def increment(rows: int, touched: int, parent: str | None) -> float:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        run = Run(rows, touched, folder)
        run.save()
        return run.measure(run.save)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--directory", help="where to write; it must be on a real disk")
    args = parser.parse_args()
    touched = args.rows // 50
    warnings.filterwarnings("ignore", ".* is not kept at this path")  # Kinds take turns.
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.directory) as folder:
        run = Run(args.rows, touched, folder)
        whole_saves(run)
        saves(run)
        loads(run)
        del run
        print_table(
            f"Filling a model of {4 * WIDTH * args.rows / 1e6:,.0f} MB",
            ["tables", "`leanstep.load`, ms", "safetensors, ms", "times safetensors'"],
            (whole_load(tables, args.rows, Path(folder)) for tables in (1, 26, 250, 1000)),
        )
    smaller = args.rows // 10
    times = {n: increment(n, touched // 10, args.directory) for n in (smaller, args.rows)}
    print_table(
        f"An increment of {touched // 10:,} rows, as the table grows",
        ["rows", "ms", "times the first"],
        [[f"{n:,}", f"{1e3 * s:.0f}", f"{s / times[smaller]:.2f}"] for n, s in times.items()],
    )


if __name__ == "__main__":
    main()
