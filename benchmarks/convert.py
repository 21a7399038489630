"""Converted models in PyTorch: lookups beside float's and FBGEMM's, and MiniLM beside float."""

import copy
import itertools
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.harness import Step, machine, print_table, race
from examples.quantize_text_models import Encoder, glosses, sentences
from leanstep import qat
from leanstep.nn import DynamicEmbedding

ROWS, WIDTH, BAG = 1_000_000, 64, 16
SIZES = (16, 1024, 65536)
quick_race = partial(race, rounds=5, seconds=0.04)


def megabytes(model: nn.Module) -> float:
    return sum(x.nbytes for x in model.state_dict().values()) / 1e6


def converted(table: nn.Module, bits: int) -> nn.Module:
    example = (torch.zeros(1, 1, dtype=torch.int64),)
    return qat.convert(qat.prepare(copy.deepcopy(table), example, qat.qconfig(embedding_bits=bits)))


def fbgemm(bits: int) -> nn.Module:
    """Return the module that TorchRec serves quantized tables with."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    spec = ("", ROWS, WIDTH, getattr(tbe.SparseType, f"INT{bits}"), tbe.EmbeddingLocation.HOST)
    table = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(
        [spec], device="cpu", output_dtype=tbe.SparseType.FP32, indices_dtype=torch.int64
    )
    table.fill_random_weights()
    return table


def cycling(table: nn.Module, batches: Tensor, *offsets: Tensor) -> Step:
    """Look up another batch at each call, so that a large one isn't found in the caches."""
    pending = itertools.cycle(batches.unbind())
    return lambda: table(next(pending), *offsets)


def lookups(floats: nn.Module, known: Tensor, bag: int | None) -> Iterator[tuple[str, ...]]:
    ours = {"float": floats} | {
        f"leanstep, {bits} bits": converted(floats, bits) for bits in (8, 4)
    }
    peers = {}
    if not isinstance(floats, DynamicEmbedding):
        try:
            peers = {f"FBGEMM, {bits} bits": fbgemm(bits) for bits in (8, 4)}
        except ImportError:
            yield "FBGEMM", "not installed: `make bench` installs it"
    columns = []
    for size in SIZES:
        batches = known[torch.randint(len(known), (16, size))]
        edges = torch.arange(0, size + 1, bag or 1)  # FBGEMM looks one id up as a bag of one.
        offsets = (edges[:-1],) if bag else ()
        steps = {name: cycling(table, batches, *offsets) for name, table in ours.items()}
        steps |= {name: cycling(table, batches, edges) for name, table in peers.items()}
        columns.append(quick_race(steps))
    for name, table in (ours | peers).items():
        yield (
            name,
            *(f"{1e3 * times[name]:.1f}" for times in columns),
            "" if name in peers else f"{megabytes(table):.0f}",
        )


def minilm() -> Iterator[tuple[str, ...]]:
    (training, held_out), floats = glosses(), Encoder()
    calibration, (large,) = (
        sentences(training, 4, 8, (1, 1, 4, 16)),
        sentences(held_out, 1, 8, (4,)),
    )
    small = {name: x[:1, :16] for name, x in large.items()}
    models = {"float": floats}
    model = qat.prepare(copy.deepcopy(floats), large)
    models["calibrate"] = qat.convert(qat.calibrate(model, calibration))
    models["quantize"] = qat.convert(qat.quantize(copy.deepcopy(floats), calibration))
    columns = [
        quick_race({name: partial(model, **batch) for name, model in models.items()}, warmup=1)
        for batch in (small, large)
    ]
    for name, model in models.items():
        cosine = torch.cosine_similarity(model(**large), floats(**large)).mean()
        times = (f"{each[name]:.1f} ({each['float'] / each[name]:.2f}x)" for each in columns)
        yield name, *times, f"{megabytes(model):.0f}", f"{cosine:.4f}"


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    print(machine())
    torch.manual_seed(0)
    weight, rows, raw = torch.randn(ROWS, WIDTH), torch.arange(ROWS), torch.randint(2**62, (ROWS,))
    dynamic = DynamicEmbedding(WIDTH).eval()
    dynamic.assign(raw, weight)
    tables = {
        "nn.Embedding": (nn.Embedding.from_pretrained(weight), rows, None),
        f"nn.EmbeddingBag, sums of {BAG}": (
            nn.EmbeddingBag.from_pretrained(weight, mode="sum"),
            rows,
            BAG,
        ),
        "DynamicEmbedding": (dynamic, raw, None),
    }
    for name, arguments in tables.items():
        header = ("", *(f"us for {size} ids" for size in SIZES), "MB")
        print_table(f"{name}, {ROWS:,} x {WIDTH}", header, lookups(*arguments))
    header = ("", "ms for 1 short text", "ms for 8 long ones", "MB", "mean cosine to float")
    print_table("all-MiniLM-L6-v2, eager", header, minilm())


if __name__ == "__main__":
    main()
