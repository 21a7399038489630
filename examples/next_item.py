"""Trains a two-tower retriever and a sequence model to pick the next item out of a million.

    python examples/next_item.py

Logs of purchases are large and restricted, so the data is a year of flights out of New York, which
has their form. A user is an aircraft, and an item a scheduled flight: a carrier, a number and a
destination. Each aircraft's last flight is held out. The data has about 12,000 items, so the
catalogue is filled up with ones that nobody has chosen, and half of the negatives are drawn from
all of it. The data's notice is data/FLIGHTS-LICENSE.txt.
"""

import argparse
import collections
import contextlib
import csv
import lzma
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import leanstep
from leanstep.nn import EmbeddingCollection, FeatureConfig, TableConfig

FLIGHTS = Path(__file__).parent / "data" / "flights-2013.tsv.xz"
WIDTH, BATCH, HISTORY, NEGATIVES, LR, DECAY = 32, 256, 16, 32, 1e-2, 0.98
PADDING = 0  # the item that fills a short history


class Split(NamedTuple):
    users: Tensor
    histories: Tensor  # (events, HISTORY), the latest last
    targets: Tensor


class Data(NamedTuple):
    train: Split
    held_out: Split
    users: int
    items: int
    chosen: Tensor  # the items that occur

    def batches(self, steps: int) -> Iterator[dict[str, Tensor]]:
        """Yield features. The first of each sample's candidates is its target."""
        seeded, half = torch.Generator().manual_seed(0), (BATCH, NEGATIVES // 2)
        users, histories, targets = self.train
        for _ in range(steps):
            events = torch.randint(len(targets), (BATCH,), generator=seeded)
            known = self.chosen[torch.randint(len(self.chosen), half, generator=seeded)]
            others = torch.randint(1, self.items, half, generator=seeded)
            candidates = torch.cat([targets[events, None], known, others], 1)
            yield {"user": users[events], "history": histories[events], "candidates": candidates}


def load(items: int, limit: int | None = None) -> Data:
    """Read the flights (the first `limit`, if given), and scatter them over so many items."""
    with lzma.open(FLIGHTS, "rt", encoding="utf-8") as file:
        flights = list(csv.DictReader(file, delimiter="\t"))[:limit]
    numbers: dict[tuple[str, ...], int] = {}
    sequences = collections.defaultdict(list)
    for flight in sorted(flights, key=lambda flight: (flight["date"], int(flight["hour"]))):
        key = flight["carrier"], flight["flight"], flight["dest"]
        sequences[flight["tailnum"]].append(numbers.setdefault(key, len(numbers)))
    if items <= len(numbers):
        raise ValueError(f"The data has {len(numbers):,} items. Ask for more than that.")
    chosen = (
        torch.randperm(items - 1, generator=torch.Generator().manual_seed(0))[: len(numbers)] + 1
    )
    train, held_out = [], []
    for user, sequence in enumerate(sequences.values()):
        windows = F.pad(chosen[sequence], (HISTORY, 0), value=PADDING).unfold(0, HISTORY + 1, 1)[1:]
        events = F.pad(windows, (1, 0), value=user)
        train.append(events[:-1])
        held_out.append(events[-1:])
    splits = (Split(e[:, 0], e[:, 1:-1], e[:, -1]) for e in map(torch.cat, (train, held_out)))
    return Data(*splits, len(sequences), items, chosen)


def make_collection(data: Data, history: str | None) -> EmbeddingCollection:
    """The history and the candidates share one table. `history` says how that is pooled."""
    tables = EmbeddingCollection(
        {"user": (data.users, WIDTH), "item": TableConfig(data.items, WIDTH, padding_idx=PADDING)},
        features={
            "user": "user",
            "history": FeatureConfig("item", mode=history),
            "candidates": FeatureConfig("item", mode=None),
        },
    )
    with torch.no_grad():
        for name in ("user", "item"):
            tables.table(name).mul_(0.05)
    return tables


class TorchTables(nn.Module):
    """A copy of that collection in torch's own modules, for torch's optimizers."""

    def __init__(self, tables: EmbeddingCollection, history: str | None, *, sparse: bool) -> None:
        super().__init__()
        users, items = (tables.table(name).detach().clone() for name in ("user", "item"))
        self.user = nn.Embedding.from_pretrained(users, freeze=False, sparse=sparse)
        self.item = nn.Embedding.from_pretrained(items, False, PADDING, sparse=sparse)
        self.history = history

    def forward(self, ids: dict[str, Tensor], as_dict: bool) -> dict[str, Tensor]:
        # One lookup for both features spares torch a second gradient as big as the table.
        rows = self.item(torch.cat([ids["history"], ids["candidates"]], 1))
        history, candidates = rows.tensor_split([HISTORY], 1)
        if self.history == "mean":
            history = history.sum(1) / (ids["history"] != PADDING).sum(1, keepdim=True)
        return {"user": self.user(ids["user"]), "history": history, "candidates": candidates}


class Recommender(nn.Module):
    """Scores each candidate by its dot product with a query."""

    history: str | None
    tables: nn.Module
    layers: nn.Module

    def query(self, rows: dict[str, Tensor], is_padding: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, ids: dict[str, Tensor]) -> Tensor:
        rows = self.tables(ids, as_dict=True)
        query = self.query(rows, ids["history"] == PADDING)
        return (query[:, None] @ rows["candidates"].mT).squeeze(1)


class TwoTowers(Recommender):
    """The query is a perceptron of the user and the mean of their history."""

    history = "mean"

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 * WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def query(self, rows: dict[str, Tensor], is_padding: Tensor) -> Tensor:
        return self.layers(torch.cat([rows["user"], rows["history"]], 1))


class Attention(Recommender):
    """The user and their latest item attend to their history, in which order counts."""

    history = None

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            [nn.Linear(2 * WIDTH, WIDTH + HISTORY), nn.Linear(WIDTH, WIDTH)]
        )

    def query(self, rows: dict[str, Tensor], is_padding: Tensor) -> Tensor:
        history = rows["history"]
        asked = self.layers[0](torch.cat([rows["user"], history[:, -1]], 1))
        by_content, by_position = asked.split([WIDTH, HISTORY], 1)
        scores = (by_content[:, None] @ history.mT).squeeze(1) + by_position
        weights = scores.masked_fill(is_padding, -torch.inf).softmax(1)
        return rows["user"] + self.layers[1]((weights[:, None] @ history).squeeze(1))


class DenseEMA:
    """The usual average, which reads and writes every row after each step."""

    def __init__(self, model: nn.Module) -> None:
        self.weights = [param.detach() for param in model.parameters()]
        self.averages = [weight.clone() for weight in self.weights]

    def step(self) -> None:
        torch._foreach_lerp_(self.averages, self.weights, 1 - DECAY)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        kept = [weight.clone() for weight in self.weights]
        torch._foreach_copy_(self.weights, self.averages)
        yield
        torch._foreach_copy_(self.weights, kept)


DENSE, OURS = "torch AdamW, dense and fused", "leanstep AdamW"
CONTENDERS = (DENSE, "torch SparseAdam", "torch SparseAdam, with no average", OURS)


class Run:
    """A model, its optimizers and its average. All contenders start from the same weights."""

    def __init__(self, kind: type[Recommender], data: Data, contender: str) -> None:
        torch.manual_seed(0)
        self.model = model = kind()
        model.tables = make_collection(data, model.history)
        if contender == OURS:
            self.optimizers = [leanstep.optim.AdamW(model.parameters(), lr=LR)]
            self.applied = leanstep.optim.EMA(self.optimizers[0], decay=DECAY).applied
            return
        model.tables = TorchTables(model.tables, model.history, sparse=contender != DENSE)
        dense = model if contender == DENSE else model.layers
        self.optimizers = [torch.optim.AdamW(dense.parameters(), lr=LR, fused=True)]
        if contender != DENSE:
            self.optimizers.append(torch.optim.SparseAdam(model.tables.parameters(), lr=LR))
        self.applied = contextlib.nullcontext
        if not contender.endswith("no average"):
            self.optimizers.append(average := DenseEMA(model))
            self.applied = average.applied

    def step(self, ids: dict[str, Tensor]) -> None:
        self.model.zero_grad()
        (-self.model(ids).log_softmax(1)[:, 0].mean()).backward()
        for optimizer in self.optimizers:
            optimizer.step()

    @torch.no_grad()
    def hit_rate(self, data: Data, top: int = 10) -> float:
        """Return how often the averaged model puts the next item in the `top` of all that occur."""
        (users, histories, targets), tables = data.held_out, self.model.tables
        ids = {"user": users, "history": histories, "candidates": targets[:, None]}
        one = {"user": users[:1], "history": histories[:1], "candidates": data.chosen[None]}
        with self.applied():
            queries = self.model.query(tables(ids, as_dict=True), histories == PADDING)
            items = tables(one, as_dict=True)["candidates"][0]
        best = data.chosen[(queries @ items.T).topk(top).indices]
        return float((best == targets[:, None]).any(1).float().mean())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flights", type=int, help="use only the first so many")
    parser.add_argument("--items", type=int, default=1_000_000, help="the size of the catalogue")
    parser.add_argument("--steps", type=int, default=500)
    options = parser.parse_args(arguments)
    data = load(options.items, options.flights)
    batches = list(data.batches(options.steps))
    print(f"{'model':10} {'optimizer':34} {'hits@10':>8} {'ms a step':>10}")
    for kind in (TwoTowers, Attention):
        for contender in CONTENDERS:
            run, times = Run(kind, data, contender), []
            for ids in tqdm(batches, desc=contender, leave=False, disable=None):
                start = time.perf_counter()
                run.step(ids)
                times.append(1e3 * (time.perf_counter() - start))
            ms = float(torch.tensor(times).median())
            print(f"{kind.__name__:10} {contender:34} {run.hit_rate(data):8.4f} {ms:10.2f}")


if __name__ == "__main__":
    main()
