"""The WordNet classifier with its table sharded. Kill it at any moment, and it resumes.

    torchrun --standalone --nproc-per-node 2 examples/sharded_wordnet.py

Each rank holds its share of the table and of AdamW's moments, and takes its share of each batch.
The batches don't depend on the number of ranks, so a run may resume on more or fewer.
"""

import argparse
import itertools
import math
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import wordnet
from torch import Tensor, nn

import leanstep
from leanstep.distributed import ShardedEmbeddingBag


class Classifier(nn.Module):
    """`wordnet.Classifier` with another class of table. Each loads the other's checkpoints."""

    def __init__(self, rows: int, classes: int, width: int = 32) -> None:
        super().__init__()
        self.table = ShardedEmbeddingBag(rows, width, mode="mean")
        self.head = nn.Linear(width, classes)
        with torch.no_grad():  # nn.init would give ranks that are seeded alike the same rows.
            self.table.weight.mul_(0.5 / width)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.head(self.table(ids, offsets))


def own_share(batch: wordnet.Batch) -> wordnet.Batch:
    """Return this rank's run of a batch's glosses. It may be empty."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, stop = (len(batch.labels) * i // ranks for i in (rank, rank + 1))
    edges = F.pad(batch.offsets, (0, 1), value=len(batch.ids))
    ids = batch.ids[edges[start] : edges[stop]]
    return wordnet.Batch(ids, edges[start:stop] - edges[start], batch.labels[start:stop])


@torch.no_grad()
def accuracy(model: nn.Module, split: wordnet.Split) -> float:
    """Lookups are collective, so every rank evaluates: each its share."""
    right = torch.zeros((), dtype=torch.int64)
    for ids, offsets, labels in map(own_share, split.batches(4096)):
        right += (model(ids, offsets).argmax(1) == labels).sum()
    dist.all_reduce(right)
    return 100 * int(right) / len(split.labels)


def say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    corpus = wordnet.load(args.limit)
    model = leanstep.distributed.parallelize(Classifier(corpus.rows, corpus.classes))
    optimizer = leanstep.optim.AdamW(model.parameters(), lr=0.01)
    per_epoch = math.ceil(len(corpus.train.labels) / args.batch_size)
    total = args.epochs * per_epoch
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total)
    say(f"{corpus.rows:,} rows over {dist.get_world_size()} ranks")

    try:
        progress = leanstep.load(args.checkpoint, model, optimizer)
    except FileNotFoundError:
        step = 0
    else:
        step = progress["step"]
        scheduler.load_state_dict(progress["scheduler"])
        say(f"resumed at step {step} of {total}")

    for epoch in range(step // per_epoch, args.epochs):
        batches = corpus.train.batches(args.batch_size, seed=epoch)
        for batch in itertools.islice(batches, step % per_epoch, None):
            ids, offsets, labels = own_share(batch)
            loss = F.cross_entropy(model(ids, offsets), labels, reduction="sum")
            optimizer.zero_grad()
            # Gradients are averaged over the ranks, so this is the mean over the whole batch.
            (loss * dist.get_world_size() / len(batch.labels)).backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if step % args.save_every == 0 or step == total:
                progress = {"step": step, "scheduler": scheduler.state_dict()}
                leanstep.save(args.checkpoint, model, optimizer, extra=progress)
                say(f"saved step {step} of {total}")
    say(f"held-out accuracy: {accuracy(model, corpus.held_out):.2f}%")


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", type=Path, default=Path("out/sharded_wordnet"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=256, help="over all ranks")
    parser.add_argument("--save-every", type=int, default=250, help="steps")
    parser.add_argument("--limit", type=int, help="use only this many glosses")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    train(options)
    dist.destroy_process_group()
