"""Optimizer steps on a GPU, against torch's fused AdamW and its SparseAdam.

    python -m benchmarks.gpu

GB/s counts the bytes that a step must move: the gradient once, and each weight and moment in and
out. Times include the host's share, since ten steps are queued before each wait for the device.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

import leanstep
from benchmarks.harness import Step, machine, print_table, race

Row = Sequence[object]
Factory = Callable[[Sequence[Tensor]], torch.optim.Optimizer]

QUEUED = 10
DTYPES = (torch.float32, torch.bfloat16)

_LAYER = [(2304, 768), (2304,), (768, 768), (3072, 768), (3072,), (768, 3072), *[(768,)] * 6]
MODELS: dict[str, Sequence[tuple[int, ...]]] = {
    "1 tensor, 67M weights": [(2**26,)],
    "144 tensors, 85M weights": _LAYER * 12,
}

DENSE: dict[str, Factory] = {
    "torch AdamW, fused": functools.partial(torch.optim.AdamW, fused=True),
    "leanstep AdamW": leanstep.optim.AdamW,
}
SPARSE: dict[str, Factory] = {
    "torch SparseAdam": torch.optim.SparseAdam,
    "leanstep SparseAdam": leanstep.optim.SparseAdam,
    "leanstep AdamW": leanstep.optim.AdamW,
}


def milliseconds(contenders: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """Time work that runs asynchronously."""

    def run(step: Step) -> None:
        for _ in range(QUEUED):
            step()
        torch.get_device_module(device).synchronize()

    times = race({name: functools.partial(run, step) for name, step in contenders.items()})
    return {name: time / QUEUED for name, time in times.items()}


def copy_bandwidth(device: torch.device, size: int = 2**29) -> float:
    """Return the GB/s, read and written, of a plain copy: the most that a step can hope for."""
    source, target = torch.zeros((2, size), dtype=torch.uint8, device=device)
    return 2 * size / milliseconds({"copy": lambda: target.copy_(source)}, device)["copy"] / 1e6


def _bytes_per_weight(opt: torch.optim.Optimizer) -> int:
    """The bytes of one weight and its two moments, in and out."""
    param = opt.param_groups[0]["params"][0]
    return 2 * (param.itemsize + 2 * opt.state[param]["exp_avg"].itemsize)


def dense_steps(
    shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device, peak: float
) -> Iterator[Row]:
    params = [nn.Parameter(torch.randn(shape, dtype=dtype, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    opts = {name: make(params) for name, make in DENSE.items()}
    times = milliseconds({name: opt.step for name, opt in opts.items()}, device)
    weights = sum(param.numel() for param in params)
    for name, time in times.items():
        rate = weights * (_bytes_per_weight(opts[name]) + dtype.itemsize) / time / 1e6
        yield name, f"{time:.3f}", f"{rate:.0f}", f"{rate / peak:.0%}"


def batches(kind: str, rows: int, count: int, device: torch.device) -> list[Tensor]:
    """Draw enough batches of ids that the rows don't stay in the cache."""
    draws = torch.rand((256, count), dtype=torch.float64, device=device)
    ranks = (draws * rows if kind == "uniform" else rows**draws - 1).long()  # Zipf's law
    return list(torch.randperm(rows, device=device)[ranks])


def sparse_steps(shape: tuple[int, int], dtype: torch.dtype, ids: list[Tensor]) -> Iterator[Row]:
    """Time a lookup, its backward pass and the step. Rows that are behind slow a lookup too."""
    device, count, width = ids[0].device, len(ids[0]), shape[1]
    upstream = torch.randn((count, width), dtype=dtype, device=device)

    def step(table: nn.Embedding, opt: torch.optim.Optimizer, stream: Iterator[Tensor]) -> None:
        opt.zero_grad()
        table(next(stream)).backward(upstream)
        opt.step()

    opts, steps = {}, {}
    for name, make in SPARSE.items():
        table = nn.Embedding(*shape, sparse=True, dtype=dtype, device=device)
        opts[name] = make([table.weight])
        steps[name] = functools.partial(step, table, opts[name], itertools.cycle(ids))
    times = milliseconds(steps, device)
    distinct = sum(len(batch.unique()) for batch in ids) / len(ids)
    for name, time in times.items():
        moved = distinct * width * _bytes_per_weight(opts[name]) + upstream.nbytes
        speedup = times["torch SparseAdam"] / time
        yield name, f"{time:.3f}", f"{moved / time / 1e6:.0f}", f"{speedup:.1f}x"


def main() -> None:
    if not torch.cuda.is_available():
        print("benchmarks.gpu: there is no CUDA device, so nothing was measured.")
        return
    device = torch.device("cuda")
    peak = copy_bandwidth(device)
    print(f"{torch.cuda.get_device_name()} (a copy moves {peak:.0f} GB/s), {machine()}")
    print_table(
        "Dense steps",
        ("parameters", "dtype", "optimizer", "ms", "GB/s", "of a copy's"),
        (
            (model, dtype, *row)
            for (model, shapes), dtype in itertools.product(MODELS.items(), DTYPES)
            for row in dense_steps(shapes, dtype, device, peak)
        ),
    )
    shape = (2_000_000, 64)
    print_table(
        f"Lookup, backward and step on a table of {shape[0]:,} x {shape[1]}",
        ("ids", "dtype", "optimizer", "ms", "GB/s", "speed against torch"),
        (
            (f"{count:,} {kind}", dtype, *row)
            for count, kind, dtype in itertools.product((8192, 131072), ("uniform", "Zipf"), DTYPES)
            for row in sparse_steps(shape, dtype, batches(kind, shape[0], count, device))
        ),
    )


if __name__ == "__main__":
    main()
