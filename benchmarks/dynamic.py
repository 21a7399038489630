"""Tables keyed by raw ids, against a static table and TorchRec's managed collisions.

A step looks up 8,192 ids of width 64, back-propagates, and updates with AdamW. The large table
takes 16 GB. `python -m benchmarks.dynamic 200000` runs it all at a tenth of the size.
"""

import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

import leanstep
from benchmarks.harness import machine, print_table
from benchmarks.tables import IDS, ROWS, WIDTH

#: Makes a batch of ids, and takes a step on one. Only the step is timed.
Contender = tuple[Callable[[], Tensor], Callable[[Tensor], float]]


def random_ids(count: int) -> Tensor:
    return torch.randint(2**63 - 1, (count,))  # TorchRec takes no negative ids.


def stepper(table: nn.Module) -> Callable[[Tensor], float]:
    """Return a function that takes a step, and says how many milliseconds that took."""
    optimizer = leanstep.optim.AdamW(table.parameters())
    upstream = torch.randn(IDS, WIDTH) / 100

    def step(ids: Tensor) -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        table(ids).backward(upstream[: len(ids)])
        optimizer.step()
        return 1e3 * (time.perf_counter() - began)

    return step


def drawing(ids: Tensor, new: int = 0) -> Callable[[], Tensor]:
    """Return a function that makes a batch of `new` unseen ids and a sample of `ids`."""
    return lambda: torch.cat([ids[torch.randint(len(ids), (IDS - new,))], random_ids(new)])


def medians(contenders: Mapping[str, Contender], rounds: int = 7, steps: int = 30) -> list[float]:
    """Time the contenders in turns, so that drift hits them all alike."""
    means: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, (draw, step) in contenders.items():
            times = [step(ids) for ids in [draw() for _ in range(steps + 1)]]
            means[name].append(statistics.mean(times[1:]))
    return [statistics.median(values) for values in means.values()]


class Filled:
    """A dynamic table that has grown to `rows` ids, by steps whose ids were all new."""

    def __init__(self, rows: int, **options: int) -> None:
        self.table = leanstep.nn.DynamicEmbedding(WIDTH, **options)
        self.step = stepper(self.table)
        self.growth = [self.step(ids) for ids in random_ids(rows).split(IDS)]
        self._map = self.table._index.vocabulary.admitted

    def contender(self, new: int = 0) -> Contender:
        live = torch.from_numpy(self._map.ids[1 : self._map.top])  # A view: it follows evictions.
        return drawing(live, new), self.step

    def bytes_an_id(self) -> float:
        arrays = [a for a in vars(self._map).values() if isinstance(a, np.ndarray)]
        owners = [a.base if isinstance(a.base, np.ndarray) else a for a in arrays]
        return sum(array.nbytes for array in owners) / self.table.num_embeddings


def static(rows: int) -> Contender:
    step = stepper(nn.Embedding(rows, WIDTH, sparse=True))
    for ids in torch.randperm(rows).split(IDS):
        step(ids)
    return drawing(torch.arange(rows)), step


class ManagedCollisions(nn.Module):
    """TorchRec's map from ids to rows, in front of the static table and its optimizer.

    It admits and evicts once in `interval` steps. Until then, new ids share one row. It is spared
    the work of resetting the rows that it reuses.
    """

    def __init__(self, rows: int, interval: int) -> None:
        from torchrec.modules import mc_modules

        super().__init__()
        policy, cpu = mc_modules.LRU_EvictionPolicy(), torch.device("cpu")
        self.map = mc_modules.MCHManagedCollisionModule(rows, cpu, policy, interval)
        self.table = nn.Embedding(rows, WIDTH, sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        from torchrec import JaggedTensor

        features = {"ids": JaggedTensor(values=ids, lengths=torch.tensor([len(ids)]))}
        rows = self.map(features)["ids"].values()
        self.map.evict()
        return self.table(rows)


def torchrec_rows(rows: int, baseline: float) -> Iterator[list[str]]:
    try:
        module = ManagedCollisions(rows, interval=1)
    except (ImportError, OSError) as error:
        print(f"TorchRec is left out: {error}", file=sys.stderr)
        return
    step, ids = stepper(module), random_ids(rows)
    module.map({"ids": sys.modules["torchrec"].JaggedTensor(ids, lengths=torch.tensor([rows]))})
    for interval, steps in ((1, 3), (100, 100)):
        module.map._eviction_interval, module.map._current_iter = interval, 0
        module.map._input_history_buffer_size = -1  # It sizes this again, for the new interval.
        draw = drawing(ids, IDS // 10)
        mean = statistics.mean(step(draw()) for _ in range(steps))
        name = f"TorchRec's managed collisions, a tenth new, eviction_interval={interval}"
        yield [name, f"{mean:.2f}", f"{mean / baseline:.2f}"]


def against_static(rows: int) -> Iterator[list[str]]:
    contenders = {
        "static": static(rows),
        "dynamic": Filled(rows).contender(),
        "dynamic, a tenth new and as many evicted": Filled(rows, max_rows=rows).contender(
            IDS // 10
        ),
    }
    times = medians(contenders)
    for name, ms in zip(contenders, times, strict=True):
        yield [name, f"{ms:.2f}", f"{ms / times[0]:.2f}"]
    del contenders
    yield from torchrec_rows(rows, times[0])


def by_size(rows: int) -> Iterator[list[str]]:
    tables = {f"{size:,}": Filled(size) for size in (rows, 10 * rows)}
    times = medians({name: table.contender() for name, table in tables.items()})
    for (name, table), ms in zip(tables.items(), times, strict=True):
        usual, longest = statistics.median(table.growth), max(table.growth)
        growth = [f"{usual:.1f}", f"{longest:.1f}", f"{longest / usual:.1f}"]
        yield [name, f"{ms:.2f}", f"{ms / times[0]:.2f}", f"{table.bytes_an_id():.1f}", *growth]


def main() -> None:
    rows = int(sys.argv[1]) if len(sys.argv) > 1 else ROWS
    print(machine())
    print_table(
        f"{rows:,} random 64-bit ids", ["table", "ms a step", "ratio"], against_static(rows)
    )
    growth = ["growing: median ms", "longest ms", "ratio"]
    print_table(
        "By size", ["ids", "ms a step", "ratio", "map, bytes an id", *growth], by_size(rows)
    )


if __name__ == "__main__":
    main()
