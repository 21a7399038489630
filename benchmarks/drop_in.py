"""Two libraries' own trainers, as they come and with our two edits: python -m benchmarks.drop_in

Each figure is the time of a whole `trainer.train()`, with its data loading, clipping and schedule.
Words are drawn from Zipf's law, and nothing is downloaded.
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

import leanstep
from benchmarks.harness import machine, print_table

WORDS = 119_547  # as in multilingual BERT
LEARNING_RATE = 1e-3

#: Given a directory, a number of steps and whether to use leanstep, it returns a trainer.
MakeTrainer = Callable[[str, int, bool], Any]


def draw_words(words: int, *shape: int) -> torch.Tensor:
    weights = 1 / torch.arange(1.0, words + 1)
    return torch.multinomial(weights, torch.Size(shape).numel(), replacement=True).view(shape)


def _arguments(steps: int, batch: int) -> dict[str, Any]:
    """Return all that differs from the libraries' defaults."""
    return {
        "max_steps": steps,
        "per_device_train_batch_size": batch,
        "learning_rate": LEARNING_RATE,
        "weight_decay": 0.01,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def _edits(model: torch.nn.Module, ours: bool) -> dict[str, Any]:
    if not ours:
        return {"model": model}
    return {
        "model": leanstep.sparsify(model),
        "optimizer_cls_and_kwargs": (leanstep.optim.AdamW, {"lr": LEARNING_RATE}),
    }


def bert(directory: str, steps: int, ours: bool, *, batch: int, length: int, words: int) -> Any:
    """Make a trainer of a classifier with BERT-Tiny's layers."""
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=words,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=512,
    )
    texts = draw_words(words, steps * batch, length)
    return Trainer(
        args=TrainingArguments(directory, **_arguments(steps, batch)),
        train_dataset=[{"input_ids": ids, "labels": ids[0] % 2} for ids in texts],
        **_edits(BertForSequenceClassification(config), ours),
    )


def static_embedding(
    directory: str, steps: int, ours: bool, *, batch: int, length: int, words: int
) -> Any:
    """Make a trainer of sentence embeddings of width 256, on pairs of texts."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses, modules
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    table = modules.StaticEmbedding(tokenizer, embedding_dim=256)
    model = st.SentenceTransformer(modules=[table], device="cpu")
    columns = {
        name: [" ".join(map(str, ids)) for ids in draw_words(words, steps * batch, length).tolist()]
        for name in ("anchor", "positive")
    }
    return st.SentenceTransformerTrainer(
        args=st.SentenceTransformerTrainingArguments(directory, **_arguments(steps, batch)),
        train_dataset=Dataset.from_dict(columns),
        loss=losses.MultipleNegativesRankingLoss(model),
        **_edits(model, ours),
    )


def train(make: MakeTrainer, steps: int, ours: bool) -> tuple[float, float]:
    """Return a run's seconds, with a last sweep of the table, and its mean loss."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        trainer = make(directory, steps, ours)
        start = time.perf_counter()
        loss = trainer.train().training_loss
        leanstep.flush(trainer.model)
        return time.perf_counter() - start, loss


def compare(make: MakeTrainer, steps: int, rounds: int) -> list[str]:
    for ours in (False, True):
        train(make, 3, ours)  # Kernels are compiled once for a process.
    turns = [[train(make, steps, ours) for ours in (False, True)] for _ in range(rounds)]
    dense, sparse = (statistics.median(turn[side][0] for turn in turns) for side in (0, 1))
    losses = ", ".join(f"{loss:.5f}" for _, loss in turns[-1])
    return [f"{dense:.2f}", f"{sparse:.2f}", f"{dense / sparse:.1f}x", losses]


WORKLOADS = [
    ("BERT, `Trainer`", bert, 8, 32),
    ("BERT, `Trainer`", bert, 32, 64),
    ("`StaticEmbedding`, `SentenceTransformerTrainer`", static_embedding, 128, 16),
]


def rows(words: int, steps: int, rounds: int) -> Iterator[list[str]]:
    for name, make, batch, length in WORKLOADS:
        sized = functools.partial(make, batch=batch, length=length, words=words)
        yield [name, f"{batch} x {length}", *compare(sized, steps, rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=WORDS)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    warnings.simplefilter("error", leanstep.DenseCostWarning)
    print(machine())
    print_table(
        f"Seconds for {args.steps} steps, with a vocabulary of {args.words:,} words",
        ["model", "texts x words", "dense, fused AdamW", "leanstep", "speed-up", "mean losses"],
        rows(args.words, args.steps, args.rounds),
    )


if __name__ == "__main__":
    main()
