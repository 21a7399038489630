"""Held-out quality on two real tasks: by the bits of AdamW's state, and by optimizer.

    python -m benchmarks.quality [bits] [torchao] [optimizers]

It takes about a quarter of an hour on one core. Only the table is given to the optimizer on trial.
The layers above it always have torch's AdamW.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import machine, print_table
from benchmarks.optimizers import SPARSE
from benchmarks.tables import Factory
from examples import click_through, wordnet
from leanstep import optim

SEEDS = range(3)
RARE, COMMON = 2, 100  # A row is rare with at most so many training samples, or common with more.

#: Where the search for a learning rate starts, if not at 0.01.
FIRST_RATES = {
    "SmartDecayAdam": 0.001,
    "RowWiseAdam, beta1 = 0": 0.003,
    "RowWiseAdagrad": 0.1,
    "Adagrad": 0.1,
    "Ftrl": 0.3,
    "Adadelta": 30.0,
    "SGD": 30.0,
    "SGD with momentum": 3.0,
    "Storm": 10.0,
}

#: Each is given its parameters and `lr`. Two have defaults that don't suit such small gradients.
OPTIMIZERS: dict[str, Callable[..., Any]] = SPARSE | {
    "Ftrl": partial(optim.Ftrl, beta=1e-3),
    # This `momentum` gives a new gradient a weight of about 0.1, whatever the learning rate.
    "Storm": lambda params, lr, **more: optim.Storm(params, lr, 0.02 / lr**2, **more),
}
WITHOUT_ELEMENTWISE_STATE = ("RowWiseAdam, beta1 = 0", "RowWiseAdagrad", "SGD")


def _padded(rows: int) -> int:
    """Round up, because torchao keeps 32 bits for a table that isn't whole blocks of 256."""
    return rows + -rows % 16


class WordNet:
    name, lr, quarter = "WordNet, accuracy in %", 5e-3, 30_000

    def __init__(self, limit: int | None) -> None:
        self._corpus = corpus = wordnet.load(limit)
        self.counts = corpus.train.ids.bincount(minlength=_padded(corpus.rows))
        held_out = corpus.held_out
        rare = (self.counts[held_out.ids] <= RARE).float()
        self.rarity = torch.segment_reduce(rare, "mean", lengths=held_out.lengths, initial=0)

    def model(self) -> nn.Module:
        return wordnet.Classifier(len(self.counts), self._corpus.classes)

    def losses(self, model: nn.Module, seed: int) -> Iterator[Tensor]:
        for epoch in range(3):
            for ids, offsets, labels in self._corpus.train.batches(256, 1000 * seed + epoch):
                yield F.cross_entropy(model(ids, offsets), labels)

    def score(self, model: nn.Module, chosen: Tensor) -> float:
        ids, lengths, labels = vars(self._corpus.held_out).values()
        part = ids[chosen.repeat_interleave(lengths)], lengths[chosen], labels[chosen]
        return wordnet.accuracy(model, wordnet.Split(*part))


class ClickThrough:
    name, lr, quarter = "Click-through, AUC in %", click_through.LR, 80_000

    def __init__(self, limit: int | None) -> None:
        self._data = data = click_through.load(limit)
        rows = torch.tensor(list(data.rows.values()))
        firsts, total = rows.cumsum(0) - rows, int(rows.sum())
        data.rows[click_through.FIELDS[-1]] += _padded(total) - total
        self.counts = (data.train.ids + firsts).flatten().bincount(minlength=_padded(total))
        self.rarity = (self.counts[data.held_out.ids + firsts] <= RARE).float().mean(1)

    def model(self) -> nn.Module:
        return click_through.DeepAndCross(self._data.rows, sparse=True, collection=True)

    def losses(self, model: nn.Module, seed: int) -> Iterator[Tensor]:
        for ids, labels in self._data.train.batches(click_through.BATCH, seed):
            yield F.binary_cross_entropy_with_logits(model(ids), labels)

    def score(self, model: nn.Module, chosen: Tensor) -> float:
        ids, labels = self._data.held_out
        return 100 * click_through.auc(model, click_through.Split(ids[chosen], labels[chosen]))


Task = WordNet | ClickThrough


@functools.cache
def tasks(*, whole: bool) -> list[Task]:
    return [cls(None if whole else cls.quarter) for cls in (WordNet, ClickThrough)]


class Result(NamedTuple):
    score: float
    on_rare: float  # on the held-out samples with more than the median share of rare ids
    on_common: float
    moved: Tensor  # the table's final weights, less its first


def run(task: Task, make: Factory, seed: int = 0) -> Result:
    torch.manual_seed(seed)
    model = task.model()
    table, *layers = model.parameters()
    start = table.detach().clone()
    optimizers = [make([table]), torch.optim.AdamW(layers, lr=task.lr, fused=True)]
    for loss in task.losses(model, seed):
        model.zero_grad()
        loss.backward()
        if not isinstance(optimizers[0], optim.Optimizer):
            table.grad = table.grad.to_dense()
        for optimizer in optimizers:
            optimizer.step()
    moved, rare = table.detach() - start, task.rarity > task.rarity.median()
    if not moved.isfinite().all():
        return Result(-math.inf, -math.inf, -math.inf, moved)
    return Result(*(task.score(model, part) for part in (rare | ~rare, rare, ~rare)), moved)


def nudged(params: list[nn.Parameter], lr: float) -> optim.AdamW:
    """A control, which shows how far training carries a change that is far too small to matter."""
    return optim.AdamW(params, lr * 1.001)


WIDTHS: dict[str, Any] = {
    "32 bits": optim.AdamW,
    "32 bits, lr 0.1% higher": nudged,
    **{f"{bits} bits": partial(optim.AdamW, state_bits=bits) for bits in (16, 8)},
}


def beside_float32(task: Task, peers: dict[str, Any]) -> Iterator[list[str]]:
    """Compare AdamW's widths. The error is the distance from float32's rows, over their travel."""
    kinds, exact = [(task.counts > 0) & (task.counts <= RARE), task.counts > COMMON], []
    for name, cls in (WIDTHS | peers).items():
        results = [run(task, partial(cls, lr=task.lr), seed) for seed in SEEDS]
        exact = exact or [result.moved for result in results]
        scores, on_rare, on_common, moved = zip(*results, strict=True)
        errors = [
            statistics.mean(
                float((a[rows] - b[rows]).norm() / b[rows].norm())
                for a, b in zip(moved, exact, strict=True)
            )
            for rows in kinds
        ]
        yield [
            name,
            ", ".join(f"{score:.2f}" for score in scores),
            *(f"{statistics.mean(values):.2f}" for values in (scores, on_rare, on_common)),
            *(f"{error:.1%}" for error in errors),
        ]


def print_widths(on: Iterable[Task], note: str, peers: dict[str, Any]) -> None:
    header = ["state", "by seed", "mean", "rare samples", "common samples"]
    header += ["rare rows' error", "common rows' error"]
    for task in on:
        print_table(f"{task.name}: AdamW{note}", header, beside_float32(task, peers))


def bits() -> None:
    print_widths(tasks(whole=True), "", {})


def torchao() -> None:
    from torchao.optim import AdamW8bit

    peers = {"torchao, 8 bits, dense": AdamW8bit}
    print_widths(tasks(whole=False), ", on a quarter of the data", peers)


def tune(task: Task, make: Callable[..., Any], start: float) -> tuple[float, float]:
    """Climb by factors of 3 to a learning rate that beats its neighbours. Return its score too."""
    score = functools.cache(lambda power: run(task, partial(make, lr=start * 3**power)).score)
    power = 0
    for direction in (1, -1):
        while score(power + direction) > score(power):
            power += direction
    return start * 3**power, score(power)


def optimizers() -> None:
    def row(name: str) -> Iterator[str]:
        yield name
        for task in tasks(whole=False):
            lr, score = tune(task, OPTIMIZERS[name], FIRST_RATES.get(name, 0.01))
            yield from (f"{lr:.3g}", f"{score:.2f}")
            narrow = partial(OPTIMIZERS[name], lr=lr, state_bits=8)
            yield "" if name in WITHOUT_ELEMENTWISE_STATE else f"{run(task, narrow).score:.2f}"

    header = ["optimizer", "lr", WordNet.name, "at 8 bits", "lr", ClickThrough.name, "at 8 bits"]
    title = "One seed, on a quarter of the data, at the best learning rate for 32 bits"
    print_table(title, header, (list(row(name)) for name in OPTIMIZERS))


def main() -> None:
    parts = {part.__name__: part for part in (bits, torchao, optimizers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {list(parts)}")
    chosen = parser.parse_args().parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    print(machine())
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
