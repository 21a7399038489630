"""Train a small residual net on Fashion-MNIST, quantize it, and score it in ONNX Runtime.

Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research (MIT licence).
"""

import argparse
import copy
import gzip
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from vision_models import small_resnet

from leanstep import qat

BATCH = 128
MISSING = """{file} is missing. On Debian or Ubuntu, run
    sudo apt-get install dataset-fashion-mnist
Elsewhere, download the four .gz files from https://github.com/zalandoresearch/fashion-mnist and
pass their folder as --data."""


class Split(NamedTuple):
    images: Tensor
    labels: Tensor


def read_idx(file: Path) -> Tensor:
    if not file.is_file():
        raise SystemExit(MISSING.format(file=file))
    content = bytearray(gzip.decompress(file.read_bytes()))
    rank = content[3]
    shape = struct.unpack_from(f">{rank}I", content, 4)
    return torch.frombuffer(content, dtype=torch.uint8, offset=4 + 4 * rank).view(shape)


def load(folder: Path, part: str, limit: int | None) -> Split:
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz")[:limit]
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz")[:limit]
    return Split(images[:, None] / 255, labels.long())


def train(model: nn.Module, data: Split, epochs: int, lr: float, title: str) -> None:
    """Train on one cycle of the learning rate. A prepared model settles in the last third."""
    steps = epochs * math.ceil(len(data.labels) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.15)
    shuffle = torch.Generator().manual_seed(0)
    orders = [torch.randperm(len(data.labels), generator=shuffle) for _ in range(epochs)]
    progress = tqdm([batch for order in orders for batch in order.split(BATCH)], title)
    model.train()
    for step, batch in enumerate(progress):
        if step == 2 * steps // 3:  # Neither switch does anything to a float model.
            model.apply(qat.freeze_bn_stats).apply(qat.disable_observer)
        loss = F.cross_entropy(model(data.images[batch]), data.labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)


@torch.no_grad()
def accuracy(predict: Callable[[Tensor], Tensor], data: Split) -> float:
    guesses = torch.cat([predict(images).argmax(1) for images in data.images.split(BATCH)])
    return 100 * (guesses == data.labels).double().mean().item()


def ship(model: nn.Module, test: Split, file: Path) -> tuple[float, qat.ExportReport]:
    """Export the model, and score the file."""
    report = qat.export_onnx(model, (test.images[:BATCH],), file)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)

    def predict(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"input": images.numpy()})[0])

    return accuracy(predict, test), report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the ONNX files")
    parser.add_argument("--epochs", type=int, default=3, help="of float training")
    parser.add_argument("--bits", type=int, nargs="+", default=[8, 4, 2], help="of the weights")
    parser.add_argument("--limit", type=int, help="use only this many images, for a quick try")
    args = parser.parse_args()
    training, test = load(args.data, "train", args.limit), load(args.data, "t10k", args.limit)
    args.out.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    floating = small_resnet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    train(floating, training, args.epochs, 1e-2, "float")
    # The quantized models train for one more epoch, so give float the same for comparison.
    longer = copy.deepcopy(floating)
    train(longer, training, 1, 1e-3, "float, fine-tuning")
    before, after = accuracy(floating.eval(), test), accuracy(longer.eval(), test)
    size = sum(parameter.nbytes for parameter in floating.parameters())
    rows = [f"| float | {before:.2f}% | {after:.2f}% | {size:,} | |"]

    for bits in args.bits:
        config = qat.qconfig(weight_bits=bits)
        model = qat.prepare(copy.deepcopy(floating), (training.images[:2],), config)
        qat.calibrate(model, training.images.split(BATCH)[:16])
        file = args.out / f"fashion-mnist-{bits}bit.onnx"
        before, _ = ship(model, test, file)
        train(model, training, 1, 1e-3, f"{bits}-bit, fine-tuning")
        after, report = ship(model, test, file)
        print(report)
        rows.append(
            f"| {bits}-bit | {before:.2f}% | {after:.2f}% | {report.size:,} | {report.error:.2%} |"
        )

    print("\nTest accuracy; the quantized models have 8-bit activations and run in ONNX Runtime.\n")
    print("| weights | post-training | fine-tuned | bytes | error against the simulation |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")


if __name__ == "__main__":
    main()
