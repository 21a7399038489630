"""Trains a click-through model with 26 embedding tables in four ways, and times each.

    python examples/click_through.py

The model is a deep and cross network (Wang et al., 2021, "DCN V2"). The data is not clicks, whose
public logs are large and restricted, but has their form: a rare yes or no, from categorical fields
with a few common values and many rare ones. It is a year of flights out of New York, and the task
is to tell which arrived late. A random tenth is held out, as is usual with click logs, so the AUC
is not that of a forecast. The data's notice is data/FLIGHTS-LICENSE.txt.
"""

import argparse
import csv
import datetime
import lzma
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import leanstep

FLIGHTS = Path(__file__).parent / "data" / "flights-2013.tsv.xz"
WIDTH, BATCH, LR = 16, 512, 2e-3

#: Each field is a column, or a cross of several. Each value that occurs gets a row.
FIELDS = (
    *("date", "month", "weekday", "hour", "carrier", "flight", "origin", "dest", "tailnum"),
    *("origin-dest", "carrier-flight", "carrier-dest-hour", "carrier-flight-month"),
    *("carrier-flight-weekday", "date-origin", "date-carrier", "date-dest", "date-origin-hour"),
    *("date-carrier-hour", "date-origin-dest", "date-carrier-dest", "date-dest-hour"),
    *("tailnum-date", "tailnum-month", "tailnum-dest", "tailnum-hour-weekday"),
)


class Split(NamedTuple):
    ids: Tensor  # (flights, fields)
    labels: Tensor

    def batches(self, size: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = torch.randperm(len(self.labels), generator=torch.Generator().manual_seed(seed))
        return ((self.ids[chosen], self.labels[chosen]) for chosen in order.split(size))


class Data(NamedTuple):
    train: Split
    held_out: Split
    rows: dict[str, int]  # of each field's table


def load(limit: int | None = None) -> Data:
    """Read the flights (the first `limit` of them, if given) and hold out one in ten."""
    with lzma.open(FLIGHTS, "rt", encoding="utf-8") as file:
        header, *lines = csv.reader(file, delimiter="\t")
    text = dict(zip(header, zip(*lines[:limit], strict=True), strict=True))
    dates = [datetime.date.fromisoformat(f"2013-{date}") for date in text["date"]]
    text |= {"month": [d.month for d in dates], "weekday": [d.weekday() for d in dates]}
    columns = {name: _numbered(values) for name, values in text.items()}

    fields = []
    for field in FIELDS:
        key = torch.zeros(len(dates), dtype=torch.int64)
        for name in field.split("-"):
            key = key * (columns[name].max() + 1) + columns[name]
        fields.append(key.unique(return_inverse=True)[1])
    ids, labels = torch.stack(fields, 1), torch.tensor([float(late) for late in text["late"]])
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, train = (Split(ids[i], labels[i]) for i in order.tensor_split([len(order) // 10]))
    return Data(train, held_out, dict(zip(FIELDS, (ids.amax(0) + 1).tolist(), strict=True)))


def _numbered(values: Iterable[object]) -> Tensor:
    numbers: dict[object, int] = {}
    return torch.tensor([numbers.setdefault(value, len(numbers)) for value in values])


class Tables(nn.ModuleDict):
    """A plain `nn.Embedding` for each field, with their outputs side by side."""

    def __init__(self, rows: Mapping[str, int], *, sparse: bool) -> None:
        super().__init__({name: nn.Embedding(n, WIDTH, sparse=sparse) for name, n in rows.items()})
        for table in self.values():
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        return torch.cat([table(ids[:, i]) for i, table in enumerate(self.values())], 1)


class DeepAndCross(nn.Module):
    """Two low-rank cross layers over the fields' vectors, and then a perceptron."""

    def __init__(self, rows: Mapping[str, int], *, sparse: bool, collection: bool = False) -> None:
        super().__init__()
        size = len(rows) * WIDTH
        self.tables: nn.Module = Tables(rows, sparse=sparse)
        if collection:
            self.tables = leanstep.nn.EmbeddingCollection.from_modules(self.tables)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 32, bias=False), nn.Linear(32, size)) for _ in range(2)
        )
        self.deep = nn.Sequential(
            nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor) -> Tensor:
        x = first = self.tables(ids)
        for cross in self.crosses:
            x = first * cross(x) + x
        return self.deep(x).squeeze(1)

    def layer_parameters(self) -> list[nn.Parameter]:
        """List the parameters that aren't tables."""
        return [*self.crosses.parameters(), *self.deep.parameters()]


Optimizers = Sequence[torch.optim.Optimizer]


def dense_adamw(model: DeepAndCross) -> Optimizers:
    return [torch.optim.AdamW(model.parameters(), lr=LR, fused=True)]


def sparse_adam(model: DeepAndCross) -> Optimizers:
    return [
        torch.optim.SparseAdam(model.tables.parameters(), lr=LR),
        torch.optim.AdamW(model.layer_parameters(), lr=LR, fused=True),
    ]


def our_adamw(model: DeepAndCross) -> Optimizers:
    return [leanstep.optim.AdamW(model.parameters(), lr=LR)]


#: Each one's optimizers, and the options of its model. All start from the same weights.
CONTENDERS: dict[str, tuple[Callable[[DeepAndCross], Optimizers], dict[str, bool]]] = {
    "torch AdamW, dense and fused": (dense_adamw, {"sparse": False}),
    "torch SparseAdam": (sparse_adam, {"sparse": True}),
    "leanstep AdamW, separate tables": (our_adamw, {"sparse": True}),
    "leanstep AdamW, collection": (our_adamw, {"sparse": True, "collection": True}),
}


def train(
    model: nn.Module, optimizers: Optimizers, batches: Iterable[tuple[Tensor, Tensor]]
) -> None:
    for ids, labels in batches:
        model.zero_grad()
        F.binary_cross_entropy_with_logits(model(ids), labels).backward()
        for optimizer in optimizers:
            optimizer.step()


@torch.no_grad()
def auc(model: nn.Module, split: Split) -> float:
    """Return the chance that a late flight scores above one on time. A tie counts as half."""
    scores = torch.cat([model(ids) for ids in split.ids.split(4096)])
    late, on_time = scores[split.labels == 1], scores[split.labels == 0].sort().values
    beaten = sum(torch.searchsorted(on_time, late, side=side) for side in ("left", "right"))
    return int(beaten.sum()) / (2 * len(late) * len(on_time))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flights", type=int, help="use only the first so many")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.flights is not None and options.flights < 1000:
        parser.error("--flights must be at least 1000, so that late flights are held out")

    data = load(options.flights)
    batches = list(data.train.batches(BATCH, options.seed))
    print(f"{len(data.rows)} tables, with {sum(data.rows.values()):,} rows of {WIDTH} in all")
    print(f"One epoch: {len(data.train.labels):,} flights, in {len(batches)} batches of {BATCH}")
    results = {}
    for name, (make_optimizers, model_options) in CONTENDERS.items():
        torch.manual_seed(options.seed)
        model = DeepAndCross(data.rows, **model_options)
        start = time.perf_counter()
        train(model, make_optimizers(model), tqdm(batches, f"{name:31}", unit="batch"))
        leanstep.flush(model)  # No work is left undone when the clock stops.
        results[name] = auc(model, data.held_out), time.perf_counter() - start

    print("\nTimes run from making the optimizer to the held-out AUC, compilation included.\n")
    print("| optimizer | AUC | seconds | against dense |\n| --- | --- | --- | --- |")
    _, dense = next(iter(results.values()))
    for name, (score, seconds) in results.items():
        print(f"| {name} | {score:.4f} | {seconds:.1f} | {dense / seconds:.1f}x |")


if __name__ == "__main__":
    main()
