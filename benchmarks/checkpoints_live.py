"""What a background save costs the training job, and what following it costs a server. Linux only.

Memory is resident memory. The follower is a process of its own.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import leanstep
from benchmarks.checkpoints import ROW_BYTES, Run, build
from benchmarks.footprint import megabytes
from benchmarks.harness import machine, print_table
from benchmarks.tables import WIDTH

ROUNDS = 3
_served: list[Any] = []  # in the follower's process: its model, and its memory before that


def seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), work()
    return time.perf_counter() - start, result


def reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def save_both_ways(run: Run) -> tuple[float, ...]:
    """Return a blocking save's time, a background save's pause and time, and its extra memory."""
    arguments = run.path, run.model, run.optimizer
    run.train()
    blocking, _ = seconds(lambda: leanstep.save(*arguments))
    run.train()
    before, start = reset_peak(), time.perf_counter()
    pause, future = seconds(lambda: leanstep.save(*arguments, background=True))
    run.train()
    future.result()
    return (
        1e3 * blocking,
        1e3 * pause,
        1e3 * (time.perf_counter() - start),
        megabytes("VmHWM") - before,
    )


def start_follower(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:  # The kernels' own memory is not the table's.
        small, model = Run(1000, 10, folder), build(1000)
        for _ in range(2):
            small.train()
            small.save()
            leanstep.load(small.path, model)
            model(torch.tensor([3]))
    before = megabytes("VmRSS")
    _served[:] = leanstep.sparsify(build(rows)).eval(), before


def follow(path: Path) -> tuple[float, ...]:
    """Load while a thread looks rows up. Return the time, the longest lookup, and the memory."""
    (model, before), done, waits = _served, threading.Event(), [0.0]

    def serve() -> None:
        with torch.no_grad():
            while not done.wait(0.001):
                waits.append(seconds(lambda: model(torch.arange(64)))[0])

    reset_peak()
    (server := threading.Thread(target=serve)).start()
    taken, _ = seconds(lambda: leanstep.load(path, model))
    done.set()
    server.join()
    table = model[0].weight.nbytes / 1e6
    held, peak = ((megabytes(field) - before) / table for field in ("VmRSS", "VmHWM"))
    return 1e3 * taken, 1e3 * max(waits), held, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    rows = parser.parse_args().rows
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        run = Run(rows, touched := rows // 50, folder)
        measured = zip(*(save_both_ways(run) for _ in range(ROUNDS)), strict=True)
        blocking, pause, total, extra = map(statistics.median, measured)
        print_table(
            f"A whole save of {rows:,} x {WIDTH} under AdamW, {rows * ROW_BYTES / 1e6:,.0f} MB",
            [
                "blocking, ms",
                "pause, ms",
                "share",
                "in the background, ms",
                "extra MB",
                "trained MB",
            ],
            [
                [
                    *(f"{blocking:.0f}", f"{pause:.1f}", f"{pause / blocking:.1%}"),
                    *(f"{total:.0f}", f"{extra:.0f}", f"{touched * ROW_BYTES / 1e6:.0f}"),
                ]
            ],
        )

        lines = []
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as follower:
            follower.submit(start_follower, rows).result()
            for number in range(1 + ROUNDS):
                run.train()
                run.save()
                taken, wait, held, peak = follower.submit(follow, run.path).result()
                name = f"increment {number}" if number else "the base"
                lines.append([name, f"{taken:.0f}", f"{wait:.0f}", f"{held:.2f}", f"{peak:.2f}"])
        header = ["loads", "ms", "longest lookup, ms", "memory, in tables", "at its peak"]
        print_table("A follower of that run", header, lines)


if __name__ == "__main__":
    main()
