"""A whole training step: traced, beside stock PyTorch and `torch.compile`.

Run it as `python -m benchmarks.trace`. A first call, with its capture and compilation, is timed in
a new process, and so includes loading the compiler: cold with an empty Inductor cache, and then
warm with the cache that this left.
"""

import itertools
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import leanstep
from benchmarks.harness import Step, machine, print_table, race

ROWS, WIDTH = 1_000_000, 32

torch._logging.set_logs(dynamo=logging.ERROR)  # It reports each break in the stock step.

TrainStep = Callable[..., Tensor]


def mlp(inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)
    )


class TwoTables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = nn.Embedding(ROWS, WIDTH, sparse=True)
        self.items = nn.Embedding(ROWS, WIDTH, sparse=True)
        self.head = mlp(2 * WIDTH)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.head(torch.cat([self.users(users), self.items(items)], 1))


class Workload(NamedTuple):
    name: str
    model: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, ...]]  # the labels, then the model's inputs


WORKLOADS = (
    Workload(
        "two 1M x 32 tables and an MLP, batch 256",
        TwoTables,
        lambda: (torch.rand(256, 1).round(), *torch.randint(ROWS, (2, 256))),
    ),
    Workload(
        "28-64-32-1 MLP, batch 32",
        lambda: mlp(28),
        lambda: (torch.rand(32, 1).round(), torch.randn(32, 28)),
    ),
)


def training_step(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> TrainStep:
    def step(labels: Tensor, *inputs: Tensor) -> Tensor:
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(model(*inputs), labels)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    return step


def stock(model: nn.Module) -> TrainStep:
    """Torch at its best: fused Adam, and SparseAdam for the tables."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    dense = [param for param in model.parameters() if all(param is not t for t in tables)]
    sparse = [torch.optim.SparseAdam(tables)] if tables else []
    return training_step(model, [torch.optim.Adam(dense, fused=True), *sparse])


def ours(model: nn.Module) -> TrainStep:
    """One Adam, with dense Adam's results on the tables too."""
    return training_step(model, [leanstep.optim.Adam(model.parameters())])


CONTENDERS: dict[str, Callable[[nn.Module], TrainStep]] = {
    "torch, eager": stock,
    "torch, torch.compile": lambda model: torch.compile(stock(model)),
    "leanstep, eager": ours,
    "leanstep, trace(symbolic=False)": lambda model: leanstep.trace(ours(model)),
    "leanstep, trace(symbolic=True)": lambda model: leanstep.trace(ours(model), symbolic=True),
}


def feeding(step: TrainStep, batches: Sequence[tuple[Tensor, ...]]) -> Step:
    stream = itertools.cycle(batches)
    return lambda: step(*next(stream))


def print_first_call(index: int, name: str) -> None:
    workload = WORKLOADS[index]
    step, batch = CONTENDERS[name](workload.model()), workload.batch()
    start = time.perf_counter()
    step(*batch)
    print(f"{time.perf_counter() - start:.2f}")


def cold_and_warm(workload: Workload, name: str) -> list[str]:
    code = f"import benchmarks.trace as b; b.print_first_call{WORKLOADS.index(workload), name}"
    with tempfile.TemporaryDirectory() as cache:
        # Precompiled headers go to the temporary directory, wherever the rest of the cache is.
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        command = [sys.executable, "-c", code]
        return [subprocess.check_output(command, env=env, text=True).strip() for _ in range(2)]


def measure(workload: Workload) -> Iterator[tuple[str, ...]]:
    batches = [workload.batch() for _ in range(4096)]
    steps = {name: feeding(make(workload.model()), batches) for name, make in CONTENDERS.items()}
    # Rows that have been seen before cost the most to catch up, so get past the first ones.
    times = race(steps, rounds=21, warmup=1000)
    for name, ms in times.items():
        speed_up = times["torch, eager"] / ms
        yield name, f"{ms:.3f}", f"{speed_up:.2f}x", *cold_and_warm(workload, name)


def main() -> None:
    torch.manual_seed(0)
    print(machine())
    header = ("step", "ms a step", "speed-up", "first call, cold (s)", "first call, warm (s)")
    for workload in WORKLOADS:
        print_table(workload.name, header, measure(workload))


if __name__ == "__main__":
    main()
