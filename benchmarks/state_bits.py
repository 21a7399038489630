"""What narrow state saves in memory, and what it costs in time. Resident sizes need Linux.

python -m benchmarks.state_bits [--rows N]
"""

import argparse
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.footprint import megabytes
from benchmarks.harness import machine, print_table, race
from benchmarks.optimizers import SPARSE
from benchmarks.tables import IDS, ROWS, WIDTH, Factory, Trainer, batches
from leanstep import optim

BITS = (32, 16, 8)


def adamw(bits: int) -> Factory:
    return partial(optim.AdamW, state_bits=bits)


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Add up the tensors of the state. Single numbers, such as the step count, are left out."""
    (state,) = optimizer.state.values()
    return sum(tensor.nbytes for tensor in state.values() if tensor.dim())


def bytes_a_row() -> Iterator[list[object]]:
    table = nn.Parameter(torch.zeros(1024, WIDTH))
    for name, make in SPARSE.items():
        sizes = [state_bytes(make([{"params": [table], "state_bits": bits}])) for bits in BITS]
        yield [name, *(size // len(table) for size in sizes)]


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def start_measuring() -> float:
    """Reset the peak of the resident size, and return its present value in MB."""
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def training_memory(make: Factory, sparse: bool, dtype: torch.dtype, rows: int) -> list[str]:
    """Train every row and flush, once a small table has loaded the kernels."""

    def train(rows: int) -> Trainer:
        trainer = Trainer(make, sparse, rows, dtype=dtype)
        trainer.step(torch.arange(IDS))
        trainer.optimizer.state_dict()
        return trainer

    train(4 * IDS)
    before, trainer = start_measuring(), train(rows)
    state = state_bytes(trainer.optimizer)
    resident = (1e6 * (megabytes(field) - before) for field in ("VmRSS", "VmHWM"))
    sizes = state, state + trainer.table.weight.nbytes, *resident
    return [f"{size / (rows * WIDTH):.2f}" for size in sizes]


def memory(rows: int) -> Iterator[list[str]]:
    cases = [("torch AdamW, fused", partial(torch.optim.AdamW, fused=True), False, torch.float32)]
    for dtype in (torch.float32, torch.bfloat16):
        cases += [(f"AdamW, {bits} bits", adamw(bits), True, dtype) for bits in BITS]
    for name, make, sparse, dtype in cases:
        sizes = in_new_process(training_memory, make, sparse, dtype, rows)
        yield [name, str(dtype).removeprefix("torch."), *sizes]


def loading_memory(old: int, new: int, rows: int) -> list[str]:
    """Load a state dict of one width into an optimizer of another."""
    for count in (4 * IDS, rows):  # The first round loads the kernels.
        trainer = Trainer(adamw(old), rows=count)
        saved, optimizer = trainer.optimizer.state_dict(), adamw(new)(trainer.table.parameters())
        before = start_measuring()
        optimizer.load_state_dict(saved)
    state = state_bytes(optimizer) / 1e6
    return [f"{old} to {new}", f"{state:.0f}", f"{megabytes('VmHWM') - before:.0f}"]


def speed(rows: int) -> Iterator[list[str]]:
    ids = batches(rows)
    for dtype in (torch.float32, torch.bfloat16):
        times = race({str(b): Trainer(adamw(b), rows=rows, dtype=dtype).on(ids) for b in BITS})
        cells = (f"{ms:.2f} ({times['32'] / ms:.2f}x)" for ms in times.values())
        yield [str(dtype).removeprefix("torch."), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=ROWS)
    rows = parser.parse_args().rows
    if rows < IDS:
        parser.error(f"--rows must be at least {IDS}, the ids in a batch")
    shape, widths = f"{rows:,} x {WIDTH}", [f"{bits} bits" for bits in BITS]
    print(machine())
    print_table(f"Bytes of state in a row of {WIDTH}", ["optimizer", *widths], bytes_a_row())
    if sys.platform == "linux":
        header = ["optimizer", "table", "state", "with the weights", "resident", "at its peak"]
        print_table(f"Bytes an element, once all of {shape} is trained", header, memory(rows))
        changes = [(32, 8), (16, 8), (8, 16)]
        print_table(
            f"Changing AdamW's width on loading, for {shape}, in MB",
            ["bits", "the new state", "peak growth of the resident size"],
            (in_new_process(loading_memory, old, new, rows) for old, new in changes),
        )
    title = f"A whole AdamW step in ms, and its gain over 32 bits: {shape}, {IDS:,} uniform ids"
    print_table(title, ["table", *widths], speed(rows))


if __name__ == "__main__":
    main()
