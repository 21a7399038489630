"""Trains the WordNet classifier with its table in float32 and in half precision, and compares.

    python examples/half_precision.py

Only the table is narrowed. The optimizer needs no option for it: it keeps float32 state, and
writes the weights with stochastic rounding.
"""

import argparse
import statistics

import torch
import wordnet
from torch import Tensor

import leanstep

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Classifier(wordnet.Classifier):
    """The classifier, with a table of any dtype under a float32 head."""

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        return self.head(self.table(ids, offsets).float())


def train(corpus: wordnet.Corpus, dtype: torch.dtype, seed: int, epochs: int) -> Classifier:
    torch.manual_seed(seed)
    model = Classifier(corpus.rows, corpus.classes)
    model.table.to(dtype)
    opt = leanstep.optim.AdamW(model.parameters(), lr=5e-3)
    for epoch in range(epochs):
        for ids, offsets, labels in corpus.train.batches(256, seed=1000 * seed + epoch):
            opt.zero_grad()
            torch.nn.functional.cross_entropy(model(ids, offsets), labels).backward()
            opt.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3, help="runs for each dtype")
    parser.add_argument("--limit", type=int, help="use only this many glosses")
    args = parser.parse_args()
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")

    corpus = wordnet.load(args.limit)
    print(f"{corpus.rows:,} rows, {len(corpus.held_out.labels):,} held-out glosses\n")
    print("| table | MB | accuracy, % | against float32 | by seed |")
    print("| --- | --- | --- | --- | --- |")
    means = []
    for dtype in DTYPES:
        scores = []
        for seed in range(args.seeds):
            model = train(corpus, dtype, seed, args.epochs)
            scores.append(wordnet.accuracy(model, corpus.held_out))
        means.append(statistics.mean(scores))
        print(
            f"| {str(dtype).removeprefix('torch.')} | {model.table.weight.nbytes / 1e6:.0f} "
            f"| {means[-1]:.2f} | {means[-1] - means[0]:+.2f} "
            f"| {', '.join(f'{score:.2f}' for score in scores)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
