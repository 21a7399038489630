"""WordNet's glosses as bags of words and bigrams, and a classifier for them.

The task is to tell which of 45 lexicographer classes (noun.animal, verb.motion, ...) a
definition belongs to. The data's notice is data/WORDNET-LICENSE.txt.
"""

import itertools
import lzma
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

GLOSSES = Path(__file__).parent / "data" / "wordnet-glosses.tsv.xz"


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Split:
    """Bags of varying length, stored end to end."""

    ids: Tensor
    lengths: Tensor
    labels: Tensor

    def batches(self, size: int, seed: int | None = None) -> Iterator[Batch]:
        """Go through the split once: in order, or shuffled by `seed`."""
        order = torch.arange(len(self.labels))
        if seed is not None:
            order = torch.randperm(len(order), generator=torch.Generator().manual_seed(seed))
        starts = self.lengths.cumsum(0) - self.lengths
        for chosen in order.split(size):
            lengths = self.lengths[chosen]
            offsets = lengths.cumsum(0) - lengths
            shift = (starts[chosen] - offsets).repeat_interleave(lengths)
            yield Batch(self.ids[shift + torch.arange(len(shift))], offsets, self.labels[chosen])


class Corpus(NamedTuple):
    train: Split
    held_out: Split
    rows: int
    classes: int


def load(limit: int | None = None) -> Corpus:
    """Read the glosses (a random `limit` of them, if given) and hold out one in ten.

    Every term has a row. Those of terms that only held-out glosses use are never trained.
    """
    with lzma.open(GLOSSES, "rt", encoding="utf-8") as file:
        lines = [line.rstrip("\n").split("\t") for line in file]
    classes = {name: i for i, name in enumerate(sorted({name for name, _ in lines}))}
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0))[:limit]
    lines = [lines[i] for i in order.tolist()]
    vocabulary: dict[str, int] = {}

    def encode(part: list[list[str]]) -> Split:
        bags = []
        for _, gloss in part:
            words = re.findall(r"[a-z]+", gloss.lower())
            terms = words + [" ".join(pair) for pair in itertools.pairwise(words)]
            bags.append([vocabulary.setdefault(term, len(vocabulary)) for term in terms])
        return Split(
            torch.tensor(list(itertools.chain.from_iterable(bags))),
            torch.tensor([len(bag) for bag in bags]),
            torch.tensor([classes[name] for name, _ in part]),
        )

    cut = len(lines) // 10
    train = encode(lines[cut:])
    return Corpus(train, encode(lines[:cut]), len(vocabulary), len(classes))


class Classifier(nn.Module):
    """The mean of a gloss's term vectors, followed by one linear layer."""

    def __init__(self, rows: int, classes: int, width: int = 32, *, sparse: bool = True) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, width, mode="mean", sparse=sparse)
        self.head = nn.Linear(width, classes)
        nn.init.uniform_(self.table.weight, -1 / width, 1 / width)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.head(self.table(ids, offsets))


@torch.no_grad()
def accuracy(model: Callable[[Tensor, Tensor], Tensor], split: Split) -> float:
    """Return the percentage of the split that the model labels correctly."""
    right = sum(
        int((model(ids, offsets).argmax(1) == labels).sum())
        for ids, offsets, labels in split.batches(4096)
    )
    return 100 * right / len(split.labels)
