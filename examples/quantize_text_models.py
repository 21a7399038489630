"""Quantize a pretrained sentence encoder or language model for texts of any length.

`minilm` is sentence-transformers/all-MiniLM-L6-v2. At 8 bits one call does it. At 4 bits it is
also fine-tuned to imitate its float self, which needs no labels. `gpt2` is distilbert/distilgpt2.
Both are under Apache 2.0, and need transformers. The texts are WordNet's glosses, whose notice is
data/WORDNET-LICENSE.txt. Every score is that of a file in ONNX Runtime, on held-out texts.
"""

import argparse
import copy
import lzma
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from leanstep import qat

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
GLOSSES = Path(__file__).parent / "data" / "wordnet-glosses.tsv.xz"
# The tables of positions and of token types are small, and every text uses them.
FOUR_BITS = qat.qconfig(
    weight_bits=4,
    embedding_bits=4,
    group_size=32,
    overrides={"*.position_embeddings": qat.qconfig(), "*.token_type_embeddings": qat.qconfig()},
)
Batch = Mapping[str, Tensor]


def glosses() -> tuple[list[str], list[str]]:
    """Return shuffled glosses: those to calibrate and train on, and those held out."""
    with lzma.open(GLOSSES, "rt", encoding="utf-8") as file:
        texts = [line.rstrip("\n").rpartition("\t")[2] for line in file]
    random.Random(0).shuffle(texts)
    return texts[4000:], texts[:4000]


def export(model: nn.Module, example: Batch, file: Path, target: str | None) -> qat.ExportReport:
    shapes = {name: {0: "batch", 1: "length"} for name in example}
    return qat.export_onnx(model, example, file, target=target, dynamic_shapes=shapes)


def in_runtime(file: Path) -> Callable[[Batch], Tensor]:
    """Return a function from a batch to the file's first output."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return lambda batch: torch.from_numpy(
        session.run(None, {name: x.numpy() for name, x in batch.items()})[0]
    )


class Encoder(nn.Module):
    """A model like BERT, with mean pooling."""

    def __init__(self, name: str = MINILM) -> None:
        super().__init__()
        self.bert = AutoModel.from_pretrained(name, add_pooling_layer=False)
        self.eval()

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens, mask = self.bert(input_ids, attention_mask)[0], attention_mask[..., None]
        return F.normalize((tokens * mask).sum(1) / mask.sum(1), dim=1)


def sentences(texts: Sequence[str], count: int, size: int, joined: Sequence[int]) -> list[Batch]:
    """Return `count` batches of `size` texts. Those of batch i join `joined[i]` glosses each."""
    tokenizer, rest = AutoTokenizer.from_pretrained(MINILM), iter(texts)
    options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
    return [
        tokenizer(
            [". ".join(next(rest) for _ in range(joined[i % len(joined)])) for _ in range(size)],
            return_token_type_ids=False,
            **options,
        )
        for i in range(count)
    ]


def imitate(model: nn.Module, teacher: nn.Module, batches: Sequence[Batch]) -> None:
    """Fine-tune a prepared model to give the float model's embeddings."""
    optimizer = torch.optim.Adam(model.train().parameters(), lr=5e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    model.apply(qat.disable_observer)  # The weights settle on the grid that calibration chose.
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # The teacher has none.
    for batch in tqdm(batches, "fine-tuning"):
        with torch.no_grad():
            goal = teacher(**batch)
        optimizer.zero_grad()
        (1 - F.cosine_similarity(model(**batch), goal)).mean().backward()
        optimizer.step()
        schedule.step()


def cosines(file: Path, batches: Sequence[Batch], expected: Tensor) -> Tensor:
    return F.cosine_similarity(torch.cat(list(map(in_runtime(file), batches))), expected)


def minilm(folder: Path, target: str | None, steps: int) -> None:
    (training, held_out), floats = glosses(), Encoder()
    calibration = sentences(training, 8, 8, (1, 1, 4, 16))
    test = sentences(held_out, 32, 8, (1, 1, 4, 16))
    with torch.no_grad():
        expected = torch.cat([floats(**batch) for batch in test])
    float_bytes, rows = sum(p.nbytes for p in floats.parameters()), []

    def score(name: str, model: nn.Module) -> None:
        report = export(model, calibration[0], folder / f"minilm-{len(rows)}.onnx", target)
        found = cosines(report.path, test, expected)
        size = f"{report.size:,} | {float_bytes / report.size:.1f}x"
        rows.append(f"| {name} | {found.mean():.4f} | {found.min():.4f} | {size} |")
        print(report, rows[-1], sep="\n")

    score("8 bits", qat.quantize(copy.deepcopy(floats), calibration, target=target))
    model = qat.prepare(copy.deepcopy(floats), calibration[0], FOUR_BITS)
    score("4 bits, calibrated", qat.calibrate(model, calibration))
    imitate(model, floats, sentences(training, steps, 16, (1, 1, 1, 4)))
    score(f"4 bits, fine-tuned for {steps} steps", model)
    print("\n| | mean cosine to float | least | bytes | smaller by |")
    print("| --- | --- | --- | --- | --- |", *rows, sep="\n")


def language_model() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(GPT2, use_cache=False).eval()


def passages(texts: Sequence[str], count: int, length: int = 128) -> list[Batch]:
    """Return `count` batches, each of two runs of `length` tokens."""
    ids = AutoTokenizer.from_pretrained(GPT2)(". ".join(texts[:4000]), verbose=False).input_ids
    return [{"input_ids": x} for x in torch.tensor(ids[: count * 2 * length]).view(count, 2, -1)]


def perplexity(logits: Iterator[Tensor], batches: Sequence[Batch]) -> float:
    losses = [
        F.cross_entropy(each[:, :-1].flatten(0, 1), batch["input_ids"][:, 1:].flatten())
        for each, batch in zip(logits, batches, strict=True)
    ]
    return math.exp(torch.stack(losses).mean())


@torch.no_grad()
def gpt2(folder: Path, target: str | None) -> None:
    (training, held_out), model = glosses(), language_model()
    calibration, tuning = passages(training, 4), passages(training[4000:], 4)
    test = passages(held_out, 16)
    float_bytes = sum(p.nbytes for p in model.parameters())
    best = perplexity((model(**batch).logits for batch in test), test)

    def metric(model: nn.Module) -> float:
        return -perplexity((model(**batch).logits for batch in tuning), tuning)

    qat.quantize(model, calibration, metric=metric, max_drop=0.02, target=target)
    qat.summary(model)
    print(report := export(model, calibration[0], folder / "distilgpt2.onnx", target))
    found = perplexity(map(in_runtime(report.path), test), test)
    print(f"Perplexity: {found:.2f}, against {best:.2f} in float ({found / best - 1:+.1%}).")
    print(f"The file is {float_bytes / report.size:.2f}x smaller than {float_bytes:,} bytes.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["minilm", "gpt2"])
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the ONNX files")
    parser.add_argument("--target", help='as for export_onnx, such as "vnni"')
    parser.add_argument("--steps", type=int, default=200, help="of fine-tuning, for minilm")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    if args.model == "minilm":
        minilm(args.out, args.target, args.steps)
    else:
        gpt2(args.out, args.target)


if __name__ == "__main__":
    main()
