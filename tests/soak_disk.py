"""A dynamic table that is half as large again as the memory that the process may use.

With no limit on the process, that is the machine's memory, and the files are 1.5 times that. To
run it small, set a limit: `systemd-run --scope -p MemoryMax=4G pytest -s tests/soak_disk.py`. The
files go where pytest's `--basetemp` says.
"""

import mmap
import os
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.dynamic import stepper
from benchmarks.harness import machine, print_table
from benchmarks.tables import IDS, ROWS, WIDTH
from leanstep.nn import DynamicEmbedding

STEPS, AHEAD = 100, 2


def usable_memory():
    """The machine's memory, or the lowest limit of a control group that this process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
        for name in ("memory.max", "memory.limit_in_bytes"):
            files = [folder / name for folder in (own, *own.parents) if (folder / name).exists()]
            limits += [int(text) for file in files if (text := file.read_text().strip()) != "max"]
    return min(limits)


def traffic():
    """The pages that this process has read from disk, and that it has made dirty."""
    counts = dict(re.findall(r"(\w+): (\d+)", Path("/proc/self/io").read_text()))
    return torch.tensor([int(counts["read_bytes"]), int(counts["write_bytes"])]) / mmap.PAGESIZE


def zipf(rows):
    """Ids below `rows`. The k-th most popular has a chance near 1 / k, and lies anywhere."""
    ranks = (rows ** torch.rand(IDS, dtype=torch.float64)).long()
    return ranks * (2**31 - 1) % rows


def filled(rows, **options):
    table = DynamicEmbedding(WIDTH, seed=0, **options)
    step = stepper(table)
    for start in range(0, rows, IDS):
        step(torch.arange(start, min(start + IDS, rows)))
    return table, step


def measure(table, step, ahead):
    """Return the milliseconds, pages read and pages written of a step."""
    batches = [zipf(table.num_embeddings) for _ in range(STEPS + ahead)]
    before, began = traffic(), time.perf_counter()
    for i in range(STEPS):
        if ahead:
            table.prefetch(batches[i + ahead])
        step(batches[i])
    return [1e3 * (time.perf_counter() - began) / STEPS, *((traffic() - before) / STEPS).tolist()]


def pages_a_second(path, operation, threads=16, count=2000):
    """How fast the disk reads or writes random pages of a file, past the page cache."""
    descriptor, pages = os.open(path, os.O_RDWR | os.O_DIRECT), path.stat().st_size // mmap.PAGESIZE

    def work(_):
        page = mmap.mmap(-1, mmap.PAGESIZE)
        for _ in range(count):
            operation(descriptor, [page], random.randrange(pages) * mmap.PAGESIZE)

    os.fsync(descriptor)
    began = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    os.close(descriptor)
    return threads * count / (time.perf_counter() - began)


def test_a_table_larger_than_memory(tmp_path):
    in_memory = measure(*filled(ROWS), ahead=0)[0]
    memory = usable_memory()
    rows = int(1.5 * memory / (3 * 4 * WIDTH)) + 1
    table, step = filled(rows, directory=tmp_path)
    files = list(tmp_path.iterdir())
    size = sum(file.stat().st_size for file in files)
    assert size >= 1.5 * memory

    for _ in range(3):  # The popular rows come into memory.
        measure(table, step, AHEAD)
    rounds = [[measure(table, step, ahead) for ahead in (0, AHEAD)] for _ in range(3)]
    results = [
        [*map(statistics.median, zip(*runs, strict=True))] for runs in zip(*rounds, strict=True)
    ]
    # A step touches a page of each file for each id, and nothing else.
    assert all(max(read, written) <= len(files) * IDS for _, read, written in results)
    with torch.no_grad():
        assert table(zipf(rows)).isfinite().all()

    reads, writes = (pages_a_second(files[0], call) for call in (os.preadv, os.pwritev))
    print(f"\n{machine()}")
    print_table(
        f"{rows:,} ids in {size / 1e9:.1f} GB of files, with {memory / 1e9:.1f} GB of memory. "
        f"{ROWS:,} in memory take {in_memory:.1f} ms.",
        ["prefetch", "ms a step", "ratio", "pages read", "disk's ms", "pages written", "disk's ms"],
        (
            [
                name,
                *(
                    f"{x:.1f}"
                    for x in (ms, ms / in_memory, r, 1e3 * r / reads, w, 1e3 * w / writes)
                ),
            ]
            for name, (ms, r, w) in zip(("no", "yes"), results, strict=True)
        ),
    )
