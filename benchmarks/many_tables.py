"""Whole steps on the tables of a recommender: a collection, separate bags, and FBGEMM."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import leanstep
from benchmarks.harness import Step, machine, print_table, race
from benchmarks.tables import Factory, fbgemm_tables


class Workload(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    bag: int = 1

    def __str__(self) -> str:
        bags = f" bags of {self.bag}" if self.bag > 1 else ""
        return f"{self.tables} x {self.rows:,} x {self.width}, {self.batch:,}{bags}"

    def batches(self) -> Tensor:
        """Draw enough that the rows of one batch have left the caches before it recurs."""
        count = max(4, 2**24 // (self.batch * self.tables * self.bag))
        shape = (count, self.batch, self.tables, self.bag)
        return torch.randint(self.rows, shape, generator=torch.Generator().manual_seed(0))

    def warm_up(self) -> Iterator[Tensor]:
        """Touch every row once, so that all have moments to catch up."""
        for ids in torch.randperm(self.rows).split(max(self.batch, self.rows // 128)):
            yield ids[:, None, None].expand(-1, self.tables, 1).contiguous()


WORKLOADS = [
    Workload(26, 200_000, 16, 256),
    Workload(26, 200_000, 16, 2048),
    Workload(100, 50_000, 32, 512),
    Workload(8, 500_000, 64, 512, bag=20),
]


def stepper(
    work: Workload,
    forward: Callable[..., Tensor],
    arrange: Callable[[Tensor], tuple[object, ...]],
    optimizer: torch.optim.Optimizer | None,
) -> Step:
    """Each contender gets its ids beforehand, in the form that it likes best."""

    def step(arguments: tuple[object, ...], upstream: Tensor) -> None:
        if optimizer is not None:
            optimizer.zero_grad()
        forward(*arguments).backward(upstream)
        if optimizer is not None:
            optimizer.step()

    for ids in work.warm_up():
        step(arrange(ids), torch.randn(len(ids), work.tables * work.width) / 100)
    supply = itertools.cycle([arrange(ids) for ids in work.batches()])
    upstream = torch.randn(work.batch, work.tables * work.width) / 100
    return lambda: step(next(supply), upstream)


def collection(work: Workload, make: Factory) -> Step:
    shapes = {str(i): (work.rows, work.width) for i in range(work.tables)}
    tables = leanstep.nn.EmbeddingCollection(shapes)
    return stepper(work, tables, lambda ids: (ids.squeeze(2),), make(tables.parameters()))


def separate(work: Workload, make: Factory) -> Step:
    bags = [
        nn.EmbeddingBag(work.rows, work.width, mode="sum", sparse=True) for _ in range(work.tables)
    ]

    def forward(*ids: Tensor) -> Tensor:
        return torch.cat([bag(own) for bag, own in zip(bags, ids, strict=True)], 1)

    def arrange(ids: Tensor) -> tuple[Tensor, ...]:
        return ids.transpose(0, 1).contiguous().unbind()

    return stepper(work, forward, arrange, make([bag.weight for bag in bags]))


def fbgemm(work: Workload) -> Step:
    def arrange(ids: Tensor) -> tuple[Tensor, Tensor]:
        return ids.transpose(0, 1).flatten(), torch.arange(0, ids.numel() + 1, ids.shape[2])

    tables = fbgemm_tables("EXACT_ROWWISE_ADAGRAD", work.rows, work.width, work.tables)
    return stepper(work, tables, arrange, None)


def on_threads(count: int, step: Step) -> Step:
    def run() -> None:
        if torch.get_num_threads() != count:
            torch.set_num_threads(count)
        step()

    return run


def collections() -> Iterator[list[object]]:
    """FBGEMM can be faster on one thread than on all, so it is given the better of the two."""
    threads = torch.get_num_threads()
    for work in WORKLOADS:
        theirs = fbgemm(work)
        steps = {
            "FBGEMM, one thread": on_threads(1, theirs),
            "FBGEMM": on_threads(threads, theirs),
            "row-wise": on_threads(threads, collection(work, leanstep.optim.RowWiseAdagrad)),
            "AdamW": on_threads(threads, collection(work, leanstep.optim.AdamW)),
        }
        alone, together, *ours = race(steps, rounds=9).values()
        ratios = (f"{ms:.2f} ({min(alone, together) / ms:.1f}x)" for ms in ours)
        yield [work, f"{alone:.2f}", f"{together:.2f}", *ratios]


def separate_bags() -> Iterator[list[object]]:
    optimizers = torch.optim.SparseAdam, leanstep.optim.AdamW, leanstep.optim.RowWiseAdagrad
    for work in WORKLOADS[:2]:
        peer, *ours = race(
            {str(make): separate(work, make) for make in optimizers}, rounds=9
        ).values()
        yield [work, f"{peer:.2f}", *(f"{ms:.2f} ({peer / ms:.1f}x)" for ms in ours)]


def featured(work: Workload, *, by_name: bool = False, raw: bool = False) -> Step:
    """A collection under AdamW, given a mapping in place of a tensor, or keyed by raw ids."""
    shapes = {str(i): (None if raw else work.rows, work.width) for i in range(work.tables)}
    tables = leanstep.nn.EmbeddingCollection(shapes)

    def arrange(ids: Tensor) -> tuple[object]:
        ids = ids.squeeze(2) * (0x5851F42D4C957F2D if raw else 1)  # Raw ids cover all of int64.
        columns = ids.transpose(0, 1).contiguous()
        return (dict(zip(shapes, columns, strict=True)) if by_name else ids,)

    return stepper(work, tables, arrange, leanstep.optim.AdamW(tables.parameters()))


def kinds_of_input() -> Iterator[list[object]]:
    for work in WORKLOADS[:2]:
        steps = {
            "tensor": featured(work),
            "mapping": featured(work, by_name=True),
            "raw ids": featured(work, raw=True),
        }
        base, *others = race(steps, rounds=9).values()
        yield [work, f"{base:.2f}", *(f"{ms:.2f} ({ms / base:.2f}x as long)" for ms in others)]


def main() -> None:
    print(machine())
    size = "tables x rows x width, batch"
    header = [size, "FBGEMM, one thread", "FBGEMM, all", "RowWiseAdagrad", "AdamW"]
    print_table("An EmbeddingCollection, in ms", header, collections())
    header = [size, "torch SparseAdam", "AdamW", "RowWiseAdagrad"]
    print_table("Separate nn.EmbeddingBags, in ms", header, separate_bags())
    header = [size, "a tensor", "a mapping", "raw ids"]
    print_table("An EmbeddingCollection under AdamW, by its input, in ms", header, kinds_of_input())


if __name__ == "__main__":
    main()
