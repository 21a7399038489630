"""Sharded tables beside TorchRec's, on gloo over loopback: `python -m benchmarks.distributed`.

Both train the same tables on the same ids with row-wise Adagrad, one thread a rank. TorchRec uses
its fused FBGEMM kernel, with each kind of sharding that it offers on the CPU. Bytes and memory are
read from /proc, so this needs Linux. The peer is in requirements/bench-no-deps.txt.
"""

import argparse
import ctypes
import functools
import gc
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

import leanstep
from benchmarks import harness
from leanstep.distributed import ShardedEmbeddingBag, look_up, parallelize

WIDTH, LR, BATCHES = 64, 0.05, 16


class Workload(NamedTuple):
    tables: int
    rows: int  # in each table
    bags: int  # for each table and rank
    length: int  # of a bag
    skewed: bool

    def __str__(self) -> str:
        ids = "skewed" if self.skewed else "uniform"
        return f"{self.tables} x {self.rows:,} rows, {self.bags:,} bags of {self.length}, {ids}"

    def batches(self) -> list[Tensor]:
        """Draw this rank's ids. Skewed ones follow Zipf's law, with the low ids popular."""
        generator = torch.Generator().manual_seed(dist.get_rank())
        shape = (BATCHES, self.tables, self.bags, self.length)
        draws = torch.rand(shape, dtype=torch.float64, generator=generator)
        return list((self.rows**draws - 1 if self.skewed else self.rows * draws).long())


WORKLOADS = (
    Workload(1, 1_000_000, 8192, 1, skewed=False),
    Workload(1, 1_000_000, 8192, 1, skewed=True),
    Workload(1, 1_000_000, 512, 16, skewed=True),
    Workload(8, 125_000, 1024, 1, skewed=True),
)

#: Takes one training step on the batch with the given number, and returns the pooled rows.
Trainer = Callable[[int], Tensor]


class Tables(nn.Module):
    """Separate tables, looked up in one call as TorchRec's are, or else in one call each."""

    def __init__(self, work: Workload, together: bool) -> None:
        super().__init__()
        self.together = together
        self.tables = nn.ModuleList(
            ShardedEmbeddingBag(work.rows, WIDTH, mode="sum") for _ in range(work.tables)
        )

    def forward(self, ids: Tensor) -> Tensor:
        calls = zip(self.tables, ids, strict=True)
        pooled = look_up(calls) if self.together else [table(bags) for table, bags in calls]
        return torch.cat(pooled, 1) if len(pooled) > 1 else pooled[0]


def ours(together: bool, work: Workload, batches: list[Tensor], grad: Tensor) -> Trainer:
    return trainer(parallelize(Tables(work, together)), batches, grad)


def in_place(work: Workload, batches: list[Tensor], grad: Tensor) -> Trainer:
    """Shard an ordinary bag, or a collection if there are several. Its peak has the whole table."""
    if work.tables == 1:
        bag = nn.EmbeddingBag(work.rows, WIDTH, mode="sum")
        return trainer(parallelize(bag, shard="*"), [ids[0] for ids in batches], grad)
    tables = leanstep.nn.EmbeddingCollection(
        {f"t{i}": (work.rows, WIDTH) for i in range(work.tables)}
    )
    by_sample = [ids.transpose(0, 1).contiguous() for ids in batches]
    return trainer(parallelize(tables, shard="*"), by_sample, grad)


def trainer(model: nn.Module, batches: list[Tensor], grad: Tensor) -> Trainer:
    optimizer = leanstep.optim.RowWiseAdagrad(model.parameters(), lr=LR)

    def step(i: int) -> Tensor:
        optimizer.zero_grad()
        pooled = model(batches[i])
        pooled.backward(grad)
        optimizer.step()
        return pooled

    return step


def torchrec(sharding: str, work: Workload, batches: list[Tensor], grad: Tensor) -> Trainer:
    import torchrec as rec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import sharding_plan as plans
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    ranks, names = dist.get_world_size(), [f"t{i}" for i in range(work.tables)]
    configs = [
        rec.EmbeddingBagConfig(work.rows, WIDTH, name, feature_names=[name]) for name in names
    ]
    tables = rec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(
        fused_params={"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": LR}
    )
    placements = {
        name: plans.table_wise(rank=i % ranks, compute_kernel="fused")
        if sharding == "table"
        else plans.column_wise(ranks=list(range(ranks)), compute_kernel="fused")
        for i, name in enumerate(names)
    }
    plan = plans.construct_module_sharding_plan(tables, placements, sharder, ranks, ranks, "cpu")
    model = rec.distributed.DistributedModelParallel(
        tables, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )
    lengths = torch.full((work.tables * work.bags,), work.length, dtype=torch.int32)
    inputs = [
        rec.KeyedJaggedTensor.from_lengths_sync(names, ids.flatten().int(), lengths)
        for ids in batches
    ]

    def step(i: int) -> Tensor:
        pooled = model(inputs[i]).wait().values()
        pooled.backward(grad)  # The fused kernel updates the rows here.
        return pooled

    return step


def read_proc(file: str, field: str) -> int:
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def over_ranks(value: float) -> Tensor:
    values = torch.zeros(dist.get_world_size(), dtype=torch.float64)
    values[dist.get_rank()] = value
    dist.all_reduce(values)
    return values


def one_pass(step: Trainer) -> None:
    for i in range(BATCHES):
        step(i)


def prepare(make: Callable[..., Trainer], work: Workload) -> tuple[Trainer, float, float]:
    """Build a contender. Return it, the kB that a rank sends a step, and the fullest rank's MB."""
    grad = torch.randn(work.bags, work.tables * WIDTH)
    small = work._replace(rows=1000)  # Loads the code, whose memory is not the tables'.
    make(small, small.batches(), grad)(0)
    batches = work.batches()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    resident = read_proc("status", "VmRSS")

    step = make(work, batches, grad)
    if torch.equal(step(0).detach().clone(), step(0)):
        raise RuntimeError("A contender's step doesn't change its tables.")
    written = read_proc("io", "wchar")
    one_pass(step)
    sent = (read_proc("io", "wchar") - written) / BATCHES / 1e3
    peak = (read_proc("status", "VmHWM") - resident) * 1024 / 1e6
    return step, float(over_ranks(sent).mean()), float(over_ranks(peak).max())


def measure(work: Workload, rounds: int) -> list[list[Any]]:
    makers: dict[str, Callable[..., Trainer]] = {"leanstep": functools.partial(ours, True)}
    makers["leanstep, sharded in place"] = in_place
    if work.tables > 1:
        makers["leanstep, a call for each table"] = functools.partial(ours, False)
    for sharding in ("table", "column")[: dist.get_world_size()]:  # At one rank they are alike.
        makers[f"TorchRec, by {sharding}"] = functools.partial(torchrec, sharding)
    built = {name: prepare(make, work) for name, make in makers.items()}
    # With no time to fill, every rank makes the same number of calls.
    passes = {name: functools.partial(one_pass, step) for name, (step, _, _) in built.items()}
    times = harness.race(passes, rounds=rounds, seconds=0, warmup=0)
    return [
        [work, name, f"{times[name] / BATCHES:.2f}", f"{sent:,.0f}", f"{peak:.0f}"]
        for name, (_, sent, peak) in built.items()
    ]


def run_rank(rank: int, ranks: int, store: str, rounds: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # TorchRec has much to say about what the CPU build lacks.
    warnings.filterwarnings("ignore", module="torch|fbgemm")
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    rows = itertools.chain.from_iterable(measure(work, rounds) for work in WORKLOADS)
    if rank == 0:
        whole = WORKLOADS[0].rows * (WIDTH + 1) * 4 / 1e6
        harness.print_table(
            f"Ranks: {ranks}. Tables and state come to {whole:.0f} MB. {harness.machine()}",
            ["tables, and each rank's batch", "", "ms a step", "kB sent a step", "peak MB"],
            rows,
        )
    else:
        list(rows)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as directory:
            arguments = (ranks, f"{directory}/store", args.rounds)
            spawn(run_rank, arguments, ranks)


if __name__ == "__main__":
    main()
