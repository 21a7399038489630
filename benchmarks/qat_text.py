"""`qat.quantize` on four pretrained text models, beside ONNX Runtime's `quantize_dynamic`.

The texts are WordNet's glosses, in three parts: one to calibrate on, one for the metric that
`quantize` is given, and one that is held out for the table. The budget is a sixth of what the peer
loses on the second part.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn
from transformers import AutoTokenizer, T5ForConditionalGeneration

from benchmarks import qat_peers as peers
from benchmarks.harness import print_table, race
from examples import quantize_text_models as text
from examples.quantize_text_models import Batch
from leanstep import qat

Run = Callable[[Batch], Tensor]
Score = Callable[[Run], float]


class Task(NamedTuple):
    """A float model, its texts as batches, and a maker of the score on some batches."""

    metric: str
    model: nn.Module
    batches: Callable[[Sequence[str]], list[Batch]]
    scorer: Callable[[list[Batch]], Score]


def in_torch(model: nn.Module) -> Run:
    return lambda batch: y if isinstance(y := model(**batch), Tensor) else y[0]


def tokenized(name: str, texts: Sequence[str], prefix: str) -> list[Batch]:
    """Return batches of 32 texts of like lengths."""
    tokenizer, texts = AutoTokenizer.from_pretrained(name), sorted(texts, key=len)
    options = {"padding": True, "return_tensors": "pt", "return_token_type_ids": False}
    return [
        tokenizer([prefix + each for each in texts[i : i + 32]], **options)
        for i in range(0, len(texts), 32)
    ]


def retrieval(name: str, prefix: str = "") -> Task:
    model = text.Encoder(name)

    def scorer(batches: list[Batch]) -> Score:
        def neighbours(run: Run) -> Tensor:
            vectors = torch.cat(list(map(run, batches)))
            return (vectors @ vectors.T).fill_diagonal_(-1).topk(10).indices

        expected = neighbours(in_torch(model))[:, None]
        return lambda run: float((neighbours(run)[..., None] == expected).any(2).float().mean())

    return Task("same 10 neighbours", model, lambda texts: tokenized(name, texts, prefix), scorer)


def translation(name: str) -> Task:
    """The encoder is quantized. The float decoder says which tokens that changes."""
    t5 = T5ForConditionalGeneration.from_pretrained(name).eval()

    def scorer(batches: list[Batch]) -> Score:
        goals = [t5.generate(**batch, max_new_tokens=16) for batch in batches]

        def score(run: Run) -> float:
            same = []
            for batch, goal in zip(batches, goals, strict=True):
                given = {"attention_mask": batch["attention_mask"], "use_cache": False}
                found = t5(encoder_outputs=(run(batch),), decoder_input_ids=goal[:, :-1], **given)
                same.append((found.logits.argmax(-1) == goal[:, 1:])[goal[:, 1:] != 0])
            return float(torch.cat(same).float().mean())

        return score

    encoder = T5ForConditionalGeneration.from_pretrained(name).encoder.eval()
    prefix = "translate English to German: "
    return Task("same tokens", encoder, lambda texts: tokenized(name, texts[::2], prefix), scorer)


def language() -> Task:
    def scorer(batches: list[Batch]) -> Score:
        return lambda run: 1 / text.perplexity(map(run, batches), batches)

    def batches(texts: Sequence[str]) -> list[Batch]:
        return text.passages(texts, len(texts) // 64)

    return Task("1 / perplexity", text.language_model(), batches, scorer)


TASKS: dict[str, Callable[[], Task]] = {
    "minilm": lambda: retrieval(text.MINILM),
    "e5": lambda: retrieval("intfloat/e5-small-v2", "query: "),
    "t5": lambda: translation("google-t5/t5-small"),
    "gpt2": language,
}


def compare(name: str, folder: Path, target: str | None, with_metric: bool) -> None:
    task, (training, held_out) = TASKS[name](), text.glosses()
    calibration, test = task.batches(training[:128]), task.batches(held_out[:512])
    score, timed = task.scorer(test), test[-len(test) // 4]
    best = score(in_torch(task.model))
    files = {"float": folder / f"{name}.onnx"}
    if not files["float"].exists():
        peers.float_file(task.model, timed, (0, 1), files["float"])
    files["quantize_dynamic"] = peer = folder / f"{name}-peer.onnx"
    quantize_dynamic(files["float"], peer)

    options = {}
    if with_metric:
        tuning = task.scorer(task.batches(training[128:384]))
        budget = (1 - tuning(text.in_runtime(peer)) / tuning(in_torch(task.model))) / 6
        options = {"metric": lambda model: tuning(in_torch(model)), "max_drop": budget}
    start = time.perf_counter()
    qat.quantize(task.model, calibration, target=target, **options)
    seconds = time.perf_counter() - start
    files["leanstep"] = folder / f"{name}-ours.onnx"
    text.export(task.model, calibration[0], files["leanstep"], target)

    times = race({key: peers.runner(file, timed) for key, file in files.items()}, rounds=5)
    rows = [
        (
            key,
            f"{times['float'] / times[key]:.2f}",
            f"{times['quantize_dynamic'] / times[key]:.2f}",
            f"{0 if key == 'float' else 1 - score(text.in_runtime(file)) / best:.2%}",
            f"{file.stat().st_size / 1e6:.1f}",
        )
        for key, file in files.items()
    ]
    print_table(
        f"{name}, {list(timed['input_ids'].shape)} tokens, {target=}: quantize {seconds:.0f} s",
        ("", "speed-up", "of the peer's speed", f"loss in {task.metric}", "file MB"),
        rows,
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["minilm"], help=f"of {', '.join(TASKS)}")
    parser.add_argument("--portable", action="store_true", help="pass no target")
    parser.add_argument("--no-metric", action="store_true", help="pass no metric and no budget")
    parser.add_argument("--keep", type=Path, help="a folder for the files; float ones are reused")
    args = parser.parse_args()
    peers.start()
    target = None if args.portable else peers.best_target()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args.keep or Path(folder), target, not args.no_metric)


if __name__ == "__main__":
    main()
