"""Train a text classifier three ways: with dense AdamW, with SparseAdam, and with leanstep.

All three start from the same weights and see the same batches.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
import wordnet
from matplotlib.figure import Figure
from tqdm import tqdm

import leanstep

BATCH, LR = 512, 0.01
Optimizers = list[torch.optim.Optimizer]
Curve = list[tuple[float, float]]  # seconds of training, and accuracy in per cent


def dense_adamw(model: wordnet.Classifier) -> Optimizers:
    model.table.sparse = False
    return [torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0, fused=True)]


def sparse_adam(model: wordnet.Classifier) -> Optimizers:
    return [
        torch.optim.SparseAdam(model.table.parameters(), lr=LR),
        torch.optim.AdamW(model.head.parameters(), lr=LR, weight_decay=0, fused=True),
    ]


def leanstep_adamw(model: wordnet.Classifier) -> Optimizers:
    return [leanstep.optim.AdamW(model.parameters(), lr=LR, weight_decay=0)]


WAYS = {
    "torch AdamW, dense": dense_adamw,
    "torch SparseAdam": sparse_adam,
    "leanstep AdamW": leanstep_adamw,
}


def step(model: wordnet.Classifier, optimizers: Optimizers, batch: wordnet.Batch) -> None:
    model.zero_grad()
    F.cross_entropy(model(batch.ids, batch.offsets), batch.labels).backward()
    for optimizer in optimizers:
        optimizer.step()


def train(
    name: str, way: Callable[[wordnet.Classifier], Optimizers], corpus: wordnet.Corpus, epochs: int
) -> Curve:
    batches = [batch for seed in range(epochs) for batch in corpus.train.batches(BATCH, seed)]
    progress = tqdm(batches, desc=f"{name:<18}", unit="step")

    # One-off costs, such as compiling leanstep's kernels, fall on a model that is thrown away.
    model = wordnet.Classifier(corpus.rows, corpus.classes)
    optimizers = way(model)
    for batch in batches[:2]:
        step(model, optimizers, batch)

    torch.manual_seed(0)
    model = wordnet.Classifier(corpus.rows, corpus.classes)
    optimizers, seconds = way(model), 0.0
    curve = [(seconds, wordnet.accuracy(model, corpus.held_out))]
    for count, batch in enumerate(progress, 1):
        start = time.perf_counter()
        step(model, optimizers, batch)
        seconds += time.perf_counter() - start
        if count % 25 == 0 or count == len(batches):
            curve.append((seconds, wordnet.accuracy(model, corpus.held_out)))
            progress.set_postfix_str(f"{curve[-1][1]:.1f}%")
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), label=f"{name}: {curve[-1][1]:.1f}%")
    axes.set(xlabel="seconds of training", ylabel="held-out accuracy (%)", title="WordNet glosses")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only this many glosses")
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    args = parser.parse_args()

    corpus = wordnet.load(args.limit)
    print(f"{len(corpus.train.labels):,} glosses to train on, and a table of {corpus.rows:,} rows.")
    print("The first run ever also compiles leanstep's kernels, for some seconds.", flush=True)
    curves = {name: train(name, way, corpus, args.epochs) for name, way in WAYS.items()}
    print(f"\n{'':<20}{'accuracy':>9}{'seconds':>9}")
    for name, curve in curves.items():
        print(f"{name:<20}{curve[-1][1]:>8.2f}%{curve[-1][0]:>9.1f}")
    plot(curves, args.plot)
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    main()
