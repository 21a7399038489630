"""Every optimizer beside its fastest peer: on dense parameters, and on a big table."""

import contextlib
import inspect
import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import Step, machine, print_table, race
from benchmarks.tables import IDS, ROWS, WIDTH, Factory, Trainer, batches
from leanstep import optim

# Each of ours, its options, and the optimizer of torch's that comes closest.
DENSE: list[tuple[Any, dict[str, float], Any]] = [
    (optim.SGD, {}, torch.optim.SGD),
    (optim.SGD, {"momentum": 0.9}, torch.optim.SGD),
    (optim.Adam, {}, torch.optim.Adam),
    (optim.AdamW, {}, torch.optim.AdamW),
    (optim.Adagrad, {}, torch.optim.Adagrad),
    (optim.Adadelta, {}, torch.optim.Adadelta),
    (optim.RMSprop, {}, torch.optim.RMSprop),
    (optim.SparseAdam, {}, torch.optim.Adam),
    (optim.SmartDecayAdam, {}, torch.optim.Adam),
    (optim.RowWiseAdam, {}, torch.optim.Adam),
    (optim.RowWiseAdagrad, {}, torch.optim.Adagrad),
    (optim.Ftrl, {}, torch.optim.Adam),
    (optim.Storm, {"momentum": 0.9}, torch.optim.SGD),
]

#: What a table can be trained with.
SPARSE: dict[str, Factory] = {
    "AdamW": optim.AdamW,
    "SparseAdam": optim.SparseAdam,
    "SmartDecayAdam": optim.SmartDecayAdam,
    "RowWiseAdam": optim.RowWiseAdam,
    "RowWiseAdam, beta1 = 0": partial(optim.RowWiseAdam, betas=(0.0, 0.999)),
    "RowWiseAdagrad": optim.RowWiseAdagrad,
    "Adagrad": optim.Adagrad,
    "Ftrl": optim.Ftrl,
    "RMSprop": optim.RMSprop,
    "Adadelta": optim.Adadelta,
    "SGD": optim.SGD,
    "SGD with momentum": partial(optim.SGD, momentum=0.9),
    "Storm": partial(optim.Storm, momentum=0.9),
}

# 13 transformer blocks of width 400, with their biases and norms: 25M parameters in 156 tensors.
BLOCK = [(1200, 400), (400, 400), (1600, 400), (400, 1600), (1200,), (1600,), *[(400,)] * 6]
MODELS = {"large": BLOCK * 13, "small": [(256,)] * 300}


def label(cls: Any, options: dict[str, float]) -> str:
    return cls.__name__ + (" with momentum" if cls is optim.SGD and options else "")


def dense_step(cls: Any, shapes: list[tuple[int, ...]], **options: Any) -> Step:
    params = [nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param) / 100
    return cls(params, **options).step


def dense() -> Iterator[list[str]]:
    for cls, options, peer in DENSE:
        ways = [{"foreach": False}, {"foreach": True}]
        if has_fused := "fused" in inspect.signature(peer).parameters:
            ways = [{"fused": True}]
        row = [label(cls, options), f"{peer.__name__}, {'fused' if has_fused else 'at its best'}"]
        for shapes in MODELS.values():
            steps = {str(way): dense_step(peer, shapes, **options, **way) for way in ways}
            times = race({"ours": dense_step(cls, shapes, **options)} | steps, seconds=0.12)
            ours, best = times.pop("ours"), min(times.values())
            row += [f"{ours:.2f}", f"{best:.2f} ({best / ours:.2f}x)"]
        yield row


def fbgemm_step(rule: str, ids: Tensor) -> Step:
    """FBGEMM's table, which updates itself during backward."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    from fbgemm_gpu.split_embedding_configs import EmbOptimType

    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(ROWS, WIDTH, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)],
        optimizer=getattr(EmbOptimType, rule),
    )
    offsets, upstream = torch.arange(IDS + 1), torch.randn(IDS, WIDTH) / 100
    for batch in torch.randperm(ROWS).split(IDS)[:-1]:
        table(batch, offsets).backward(upstream)
    supply = itertools.cycle(ids.unbind())
    return lambda: table(next(supply), offsets).backward(upstream)


def sparse() -> Iterator[list[str]]:
    ids = batches(ROWS)
    peers = {
        name: Trainer(getattr(torch.optim, name)).on(ids)
        for name in ("SGD", "SparseAdam", "Adagrad")
    }
    with contextlib.suppress(ImportError):
        peers["FBGEMM Adagrad"] = fbgemm_step("EXACT_ADAGRAD", ids)
        peers["FBGEMM row-wise Adagrad"] = fbgemm_step("EXACT_ROWWISE_ADAGRAD", ids)
    candidates = {
        "SGD": ["SGD"],
        "Adagrad": ["Adagrad", "FBGEMM Adagrad"],
        "RowWiseAdagrad": ["Adagrad", "FBGEMM row-wise Adagrad"],
    }
    for name, make in SPARSE.items():
        rivals = {n: peers[n] for n in candidates.get(name, ["SparseAdam"]) if n in peers}
        times = race({"ours": Trainer(make).on(ids)} | rivals, seconds=0.15)
        ours, fastest = times.pop("ours"), min(times, key=times.__getitem__)
        peer = fastest if "FBGEMM" in fastest else f"torch {fastest}"
        yield [name, f"{ours:.2f}", peer, f"{times[fastest]:.2f} ({times[fastest] / ours:.1f}x)"]


def half() -> Iterator[list[str]]:
    dtypes, ids = (torch.float32, torch.bfloat16, torch.float16), batches(ROWS)
    times = race({str(dtype): Trainer(optim.AdamW, dtype=dtype).on(ids) for dtype in dtypes})
    for name, ms in times.items():
        yield [name.removeprefix("torch."), f"{ms:.2f}", f"{ms / times['torch.float32']:.2f}x"]


def main() -> None:
    warnings.filterwarnings("ignore", "Sparse invariant checks")  # from torch's Adagrad
    print(machine())
    header = ["optimizer", "torch's peer", "25M: ours", "25M: peer", "300 x 256: ours", "peer"]
    print_table("A dense step, in ms", header, dense())
    title = "A whole step, in ms: 2M x 64 table, 8,192 uniform ids"
    print_table(title, ["optimizer", "ours", "fastest peer", "its time"], sparse())
    print_table("The same with AdamW, by the table's dtype", ["dtype", "ms", "ratio"], half())


if __name__ == "__main__":
    main()
