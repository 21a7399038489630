"""Train the WordNet classifier with a quantized table, and score the file in ONNX Runtime.

Gradients stay sparse, so a step costs the rows that the batch touched.
"""

import argparse
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
import wordnet
from torch import Tensor, nn
from tqdm import tqdm

from leanstep import optim, qat


def train(model: nn.Module, split: wordnet.Split, epochs: int, title: str) -> None:
    batches = [batch for epoch in range(epochs) for batch in split.batches(256, seed=epoch)]
    optimizer = optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for ids, offsets, labels in tqdm(batches, title):
        optimizer.zero_grad()
        F.cross_entropy(model(ids, offsets), labels).backward()
        optimizer.step()
        schedule.step()


def score(file: Path, split: wordnet.Split) -> float:
    session = onnxruntime.InferenceSession(file)

    def predict(ids: Tensor, offsets: Tensor) -> Tensor:
        feed = {"ids": ids.numpy(), "offsets": offsets.numpy()}
        return torch.from_numpy(session.run(None, feed)[0])

    return wordnet.accuracy(predict, split)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the ONNX files")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only this many glosses, for a quick try")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    corpus = wordnet.load(args.limit)
    example = next(corpus.held_out.batches(256))[:2]

    def fresh() -> wordnet.Classifier:
        torch.manual_seed(0)
        return wordnet.Classifier(corpus.rows, corpus.classes)

    model = fresh()
    table = model.table.weight.nbytes
    train(model, corpus.train, args.epochs, "float")
    rows = [f"| float | {wordnet.accuracy(model, corpus.held_out):.2f}% | {table:,} | |"]
    for bits in (8, 4):
        model = qat.prepare(fresh(), example, qat.qconfig(embedding_bits=bits))
        train(model, corpus.train, args.epochs, f"{bits}-bit")
        report = qat.export_onnx(model, example, args.out / f"wordnet-{bits}bit.onnx")
        print(report)
        accuracy = score(report.path, corpus.held_out)
        rows.append(
            f"| {bits}-bit | {accuracy:.2f}% | {report.size:,} | {table / report.size:.2f}x |"
        )

    print(f"\n{corpus.rows:,} rows. Bytes are the float table alone, or the whole ONNX file.\n")
    print("| table | held-out accuracy | bytes | smaller by |")
    print("| --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
