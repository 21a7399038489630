"""Learns from a stream whose ids keep changing, with a dynamic table and with a hashed one.

The stream is a year of flights out of New York, in time order, and the task is to tell which will
arrive late. Each is a bag of strings, such as "plane N14228" and "JFK on 03-08". A new id appears
every few flights, and most are never seen again after their day.

Each batch is first predicted and then learned from, so every score is on unseen flights. A batch's
outcomes are taken to be known at once, which flatters both tables alike. The data's notice is
data/FLIGHTS-LICENSE.txt.

With `--save PATH` it trains one model and saves increments. With `--follow PATH`, in another
process and at the same time, it serves that model, and takes in each increment as it appears.
"""

import argparse
import csv
import itertools
import lzma
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import leanstep

FLIGHTS = Path(__file__).parent / "data" / "flights-2013.tsv.xz"
WIDTH, BATCH = 8, 128
SAVE_EVERY = 20  # batches

Batches = list[tuple[Tensor, Tensor]]

FEATURES = (
    "hour {hour}",
    "carrier {carrier}",
    "route {origin}-{dest}",
    "flight {carrier}{flight}",
    "plane {tailnum}",
    "day {date}",
    "{origin} on {date}",
    "{carrier} on {date}",
    "to {dest} on {date}",
    "plane {tailnum} on {date}",
)


def stream(limit: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of ids, shaped (flights, features), and whether each flight was late."""
    with lzma.open(FLIGHTS, "rt", encoding="utf-8") as file:
        flights = itertools.islice(csv.DictReader(file, delimiter="\t"), limit)
        while batch := list(itertools.islice(flights, BATCH)):
            ids = leanstep.nn.hash_ids(name.format_map(f) for f in batch for name in FEATURES)
            yield ids.view(len(batch), -1), torch.tensor([float(f["late"]) for f in batch])


class HashedBag(nn.EmbeddingBag):
    """The usual way to do without a vocabulary: ids that agree modulo the size share a row."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows, WIDTH, mode="sum", sparse=True)
        nn.init.normal_(self.weight, std=0.01)

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(ids % self.num_embeddings)


def make_model(table: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(table, nn.Linear(WIDTH, 1), nn.Flatten(0))


def dynamic_table(max_rows: int | None = None) -> nn.Module:
    return leanstep.nn.DynamicEmbeddingBag(WIDTH, max_rows=max_rows, mode="sum", std=0.01)


def learn(model: nn.Module, batches: Batches, lr: float, path: str | None = None) -> list[str]:
    """Go through the stream once, and return the model's line of the results."""
    optimizer = leanstep.optim.Adagrad(model.parameters(), lr=lr)
    right = total_loss = flights = 0.0
    for step, (ids, late) in enumerate(batches, 1):
        logits = model(ids)
        loss = F.binary_cross_entropy_with_logits(logits, late)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        right += int(((logits > 0) == late.bool()).sum())
        total_loss += loss.item() * len(late)
        flights += len(late)
        if path and (step % SAVE_EVERY == 0 or step == len(batches)):
            leanstep.save(path, model, optimizer, extra={"step": step}, incremental=True)
    table = model[0]
    size = 2 * table.num_embeddings * WIDTH * 4  # the rows, and Adagrad's sums
    if isinstance(table, leanstep.nn.DynamicEmbeddingBag):
        size += 26 * table.num_embeddings  # the map from ids to rows
    accuracy, log_loss = 100 * right / flights, total_loss / flights
    return [f"{table.num_embeddings:,}", f"{size / 1e6:.2f}", f"{accuracy:.2f}", f"{log_loss:.4f}"]


def follow(path: str, batches: Batches) -> None:
    """Predict each next batch with the latest save of a training job, until that job ends."""
    model, step = make_model(dynamic_table()).eval(), 0
    while step < len(batches):
        try:
            latest = leanstep.load(path, model)["step"]  # That reads only what is new.
        except FileNotFoundError:  # The first save has yet to finish.
            latest = 0
        if latest == step:
            time.sleep(0.1)
            continue
        step, report = latest, f"step {latest}: {model[0].num_embeddings:,} ids"
        for ids, late in batches[step : step + 1]:
            with torch.no_grad():
                right = (model(ids) > 0) == late.bool()
            report += f", {right.float().mean():.0%} of the next batch right"
        print(report, flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8192, help="the size of both tables")
    parser.add_argument("--flights", type=int, help="stop after so many")
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--save", metavar="PATH", help="train one model, and save it as it learns")
    parser.add_argument("--follow", metavar="PATH", help="serve the model that is saved there")
    options = parser.parse_args(arguments)

    batches = list(stream(options.flights))
    if options.follow:
        return follow(options.follow, batches)
    distinct = torch.cat([ids for ids, _ in batches]).unique()
    print(f"{sum(len(late) for _, late in batches):,} flights, {len(distinct):,} distinct ids\n")
    print("| table | rows | MB | accuracy, % | log loss |\n| --- | --- | --- | --- | --- |")
    limited = {"hashed": HashedBag(options.rows), "dynamic": dynamic_table(options.rows)}
    tables = ({} if options.save else limited) | {"dynamic, no limit": dynamic_table()}
    for name, table in tables.items():
        line = learn(make_model(table), batches, options.lr, options.save)
        print("|", " | ".join([name, *line]), "|")


if __name__ == "__main__":
    main()
