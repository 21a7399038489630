"""A run whose batches touch few of its rows, and ways to look at what it has saved."""

import json

import torch
from torch import nn

import leanstep
from leanstep.distributed import ShardedEmbedding, parallelize
from tests.distributed import models
from tests.distributed.models import position, randn

ROWS, WIDTH, BATCH = 2111, 8, 12


class Model(nn.Module):
    """A table, which is "dense", "sparse" or "sharded", and a linear layer."""

    def __init__(self, kind="sparse", *, seed=0, dtype=torch.float64, rows=ROWS):
        super().__init__()
        cls = ShardedEmbedding if kind == "sharded" else nn.Embedding
        start = randn(rows, WIDTH, seed=seed).to(dtype)
        self.table = cls.from_pretrained(start, freeze=False, sparse=kind != "dense")
        self.head = nn.Linear(WIDTH, 1, bias=False, dtype=dtype)
        with torch.no_grad():
            self.head.weight.copy_(randn(1, WIDTH, seed=seed + 1))

    def forward(self, ids):
        return self.head(self.table(ids)).squeeze(1)


class Run:
    """Its batches and its learning rate depend on the step alone, at any number of ranks."""

    def __init__(self, kind="sparse", name="AdamW", *, options=None, model=None, **arguments):
        self.module = Model(kind, **arguments) if model is None else model
        self.model = parallelize(self.module)
        self.options = options or models.OPTIONS[name]
        family = torch.optim if kind == "dense" else leanstep.optim
        self.optimizer = getattr(family, name)(self.model.parameters(), **self.options)
        self.step = 0

    def ids(self, generator):
        return (torch.rand(BATCH, generator=generator) ** 4 * ROWS).long()

    def train(self, steps=3):
        rank, ranks = position()
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            generator = torch.Generator().manual_seed(self.step)
            ids, targets = self.ids(generator), randn(BATCH, seed=self.step)
            self.optimizer.param_groups[0]["lr"] = 0.05 / (1 + self.step % 7)
            self.optimizer.zero_grad()
            errors = self.model(ids[rank::ranks]) - targets[rank::ranks]
            (errors.square().sum() * ranks / BATCH).backward()
            self.optimizer.step()
        return self

    def save(self, path, times=1, steps=3):
        """Train and save, some times over."""
        for _ in range(times):
            self.train(steps)
            leanstep.save(path, self.model, self.optimizer, extra=self.step, incremental=True)
        return self

    def load(self, path):
        self.step = leanstep.load(path, self.model, self.optimizer)
        return self

    def weights(self):
        return weights(self.module)


def weights(model):
    """Return the parameters, by way of a lookup, which leaves a table's rows behind."""
    with torch.no_grad():
        return {"table": model.table(torch.arange(ROWS)), "head": model.head.weight.clone()}


def parts(path):
    """List the directories of a checkpoint's chain."""
    listed = json.loads((path / "checkpoint.json").read_text())["parts"]
    return [path / part["directory"] for part in listed]


def size(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())


def is_whole(path, key="model.table.weight"):
    """Tell whether the last save has written all of a table's rows."""
    tables = json.loads((parts(path)[-1] / "index.json").read_text())["tables"]
    return key not in tables or tables[key]["whole"]
