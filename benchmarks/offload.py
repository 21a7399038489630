"""A table on disk, against one in memory and against the disk itself.

A step looks up 8,192 ids of width 64 in a dynamic table, back-propagates, and updates with AdamW.
The files are put out of the system's page cache before each round, so that a miss has to wait for
the disk, as it does where memory is short. That needs Linux. The files go where TMPDIR says, and
`python -m benchmarks.offload 30000000` has that many rows in place of 8 million.
"""

import mmap
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import leanstep
from benchmarks.dynamic import medians, stepper
from benchmarks.harness import machine, print_table
from benchmarks.tables import IDS, ROWS, WIDTH

RECORD = 3 * 4 * WIDTH  # bytes of weights and state
STEPS, ROUNDS, AHEAD = 20, 5, 2

Step = Callable[[Tensor], float]


def zipf(rows: int) -> Tensor:
    """Ids below `rows`. The k-th most popular has a chance near 1 / k, and lies anywhere."""
    ranks = (rows ** torch.rand(IDS, dtype=torch.float64)).long()
    return ranks * (2**31 - 1) % rows


def filled(table: nn.Module, rows: int) -> Step:
    step = stepper(table)
    for start in range(0, rows, IDS):
        step(torch.arange(start, min(start + IDS, rows)))
    return step


def forget(file: Path) -> None:
    """Put a file out of the page cache."""
    with file.open("rb") as opened:
        os.fsync(opened.fileno())
        os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_time(file: Path, count: int) -> float:
    """Return the milliseconds for so many random records, by the faster of two ways to ask."""
    forget(file)
    starts = sorted(random.randrange(file.stat().st_size - 2 * mmap.PAGESIZE) for _ in range(count))
    direct, buffered = os.open(file, os.O_RDONLY | os.O_DIRECT), os.open(file, os.O_RDONLY)
    os.posix_fadvise(buffered, 0, 0, os.POSIX_FADV_RANDOM)

    def read_directly(own: list[int]) -> None:
        page = mmap.mmap(-1, mmap.PAGESIZE)
        for start in own:
            os.preadv(direct, [page], start & -mmap.PAGESIZE)

    began = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(read_directly, [starts[i::16] for i in range(16)]))
    middle = time.perf_counter()
    for start in starts:
        os.posix_fadvise(buffered, start, RECORD, os.POSIX_FADV_WILLNEED)
    for start in starts:
        os.pread(buffered, RECORD, start)
    seconds = min(middle - began, time.perf_counter() - middle)
    os.close(direct)
    os.close(buffered)
    return 1e3 * seconds


def one_round(table: nn.Module, step: Step, rows: int, ahead: int, pause: float) -> list[float]:
    """Return a step's mean and longest milliseconds, and the rows that it read."""
    batches, times = [zipf(rows) for _ in range(STEPS + ahead)], []
    for ids in batches[:ahead]:  # as in the middle of a run
        leanstep.prefetch(table, ids)
        time.sleep(pause)
    before = table.weight._table.cache.rows_read
    for i in range(STEPS):
        began = time.perf_counter()
        if ahead:
            leanstep.prefetch(table, batches[i + ahead])
        asking = time.perf_counter() - began
        time.sleep(pause)  # as for dense layers on a GPU
        times.append(1e3 * asking + step(batches[i]))
    read = table.weight._table.cache.rows_read - before
    return [statistics.mean(times), max(times), read / STEPS]


def larger_than_memory(folder: Path, rows: int) -> None:
    table = leanstep.nn.DynamicEmbedding(WIDTH, directory=folder, memory=rows * RECORD // 100)
    step = filled(table, rows)
    for _ in range(rows // 20_000):  # The popular rows come into the cache.
        step(zipf(rows))
    file = max(folder.iterdir(), key=os.path.getsize)
    ways = {"no": (0, 0.0), "yes": (AHEAD, 0.0), "yes, beside 30 ms of other work": (AHEAD, 0.03)}
    results: dict[str, list[list[float]]] = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            forget(file)
            result = one_round(table, step, rows, *way)
            results[name].append([*result, disk_time(file, int(result[2] * 4)) / 4])
    memory = psutil.Process().memory_info().rss
    print_table(
        f"{rows:,} rows and their state are {rows * RECORD / 1e9:.1f} GB, in a log of "
        f"{file.stat().st_size / 1e9:.1f} GB. The process has {memory / 1e9:.2f} GB.",
        ["prefetch", "ms a step", "longest", "rows read", "the disk's ms for those"],
        (
            [name, *(f"{statistics.median(column):.1f}" for column in zip(*runs, strict=True))]
            for name, runs in results.items()
        ),
    )


def within_the_cache(folder: Path) -> None:
    def plain() -> nn.Module:
        return nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=True))

    def dynamic(**options: object) -> nn.Module:
        return leanstep.nn.DynamicEmbedding(WIDTH, **options)

    pairs = {
        "plain": (plain(), leanstep.offload(plain(), "0", directory=folder / "a", memory=2**31)),
        "dynamic": (dynamic(), dynamic(directory=folder / "b", memory=2**31)),
    }
    draws = {"uniform": lambda: torch.randint(ROWS, (IDS,)), "Zipf": lambda: zipf(ROWS)}
    lines = []
    for kind, tables in pairs.items():
        steps = [filled(table, ROWS) for table in tables]
        for name, draw in draws.items():
            memory, disk = medians({str(i): (draw, step) for i, step in enumerate(steps)})
            lines.append([kind, name, f"{memory:.2f}", f"{disk:.2f}", f"{disk / memory:.2f}x"])
    header = ["table", "ids", "in memory, ms", "offloaded, ms", "ratio"]
    print_table(f"{ROWS:,} rows, which the cache holds.", header, lines)


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        larger_than_memory(Path(folder, "large"), int(sys.argv[1]) if sys.argv[1:] else 8_000_000)
        within_the_cache(Path(folder))


if __name__ == "__main__":
    main()
