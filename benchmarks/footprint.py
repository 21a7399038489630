"""Memory beyond the two moments, and the time of a process's first step. Linux only."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import leanstep
from benchmarks.harness import machine, print_table
from benchmarks.tables import IDS, ROWS, WIDTH


def megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024 / 1e6


def start(rows: int) -> tuple[torch.nn.Embedding, leanstep.optim.AdamW]:
    table = torch.nn.Embedding(rows, WIDTH, sparse=True)
    return table, leanstep.optim.AdamW(table.parameters())


def step(table: torch.nn.Embedding, optimizer: leanstep.optim.AdamW, count: int = IDS) -> None:
    optimizer.zero_grad()
    table(torch.randint(table.num_embeddings, (count,))).sum().backward()
    optimizer.step()


def first_step(rows: int) -> None:
    model = start(rows)
    began = time.perf_counter()
    step(*model)
    print(f"{time.perf_counter() - began:.2f}")


def memory(rows: int) -> None:
    small = start(IDS)
    for _ in range(3):  # Load the kernels and fill the allocator's pools first.
        step(*small)
    before = megabytes("VmRSS")
    table, optimizer = start(rows)
    for count in [IDS] * 20 + [1] * 140_000:  # The longest history is full by then.
        step(table, optimizer, count)
    optimizer.flush()
    print(f"{megabytes('VmHWM') - before - 3 * table.weight.nbytes / 1e6:.1f}")


def in_new_process(name: str, rows: int, cache: str) -> str:
    command = [sys.executable, "-m", "benchmarks.footprint", name, str(rows)]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return subprocess.check_output(command, env=environment, text=True).strip()


def main() -> None:
    if len(sys.argv) > 1:
        {"first_step": first_step, "memory": memory}[sys.argv[1]](int(sys.argv[2]))
        return
    print(machine())
    with tempfile.TemporaryDirectory() as cache:
        cases = [("empty", 10_000), ("filled", 10_000), ("filled", ROWS)]
        print_table(
            "A process's first step",
            ["kernel cache", "rows", "seconds"],
            ([state, f"{n:,}", in_new_process("first_step", n, cache)] for state, n in cases),
        )
        if sys.platform == "linux":
            print_table(
                "Peak memory beyond weights and moments, over 140,000 steps and a flush",
                ["rows", "MB"],
                ([f"{n:,}", in_new_process("memory", n, cache)] for n in (ROWS, 5 * ROWS)),
            )


if __name__ == "__main__":
    main()
