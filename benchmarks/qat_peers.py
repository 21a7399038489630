"""What the quantization benchmarks share: ONNX Runtime's own quantizers, and timing."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import Tensor, nn

from benchmarks.harness import Step, machine, print_table, race

Batch = Mapping[str, Tensor]


def start() -> None:
    warnings.simplefilter("ignore")  # The tables show what the warnings would say.
    logging.disable(logging.WARNING)
    print(f"{machine()}, ONNX Runtime {onnxruntime.__version__}")
    torch.manual_seed(0)


def best_target() -> str:
    features = torch.cpu.get_capabilities()
    if features["architecture"] != "x86_64":
        return "arm"
    return "vnni" if features["avx512_vnni"] or features["avx_vnni"] else "avx2"


def runner(file: Path, batch: Batch) -> Step:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # An idle session's spinning threads would slow the one whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file, options)
    feed = {name: x.numpy() for name, x in batch.items()}
    return lambda: session.run(None, feed)


def float_file(model: nn.Module, example: Batch, axes: Sequence[int], file: Path) -> Path:
    shapes = {name: dict.fromkeys(axes, torch.export.Dim.AUTO) for name in example}
    options = {"opset_version": 21, "external_data": False, "verbose": False}
    torch.onnx.export(model, (), file, kwargs=dict(example), dynamic_shapes=shapes, **options)
    stripped = onnx.load(file)
    del stripped.graph.value_info[:]  # The peer transposes weights but keeps their shapes.
    onnx.save(stripped, file)
    return file


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Batch]) -> None:
        self.feeds = ({name: x.numpy() for name, x in batch.items()} for batch in batches)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def with_static_peer(
    floats: Path, batches: Sequence[Batch], operators: list[str] | None = None
) -> dict[str, Path]:
    """Return a file from `quantize_static`, for these operators or for all that it knows."""
    quantization.quantize_static(
        floats,
        file := floats.with_stem("static"),
        _Reader(batches),
        op_types_to_quantize=operators,
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        extra_options={"MatMulConstBOnly": True},
    )
    return {"onnxruntime quantize_static, by channel": file}


def compare(
    title: str, files: Mapping[str, Path], batch: Batch, metric: str, score: Callable[[Path], str]
) -> None:
    """Print each file's time on the batch, its size and its score. One of them is "float"."""
    times = race({name: runner(file, batch) for name, file in files.items()}, rounds=5, warmup=1)
    rows = (
        (name, f"{ms:.1f}", f"{times['float'] / ms:.2f}", f"{size / 1e6:.1f}", score(files[name]))
        for name, ms in times.items()
        for size in [files[name].stat().st_size]
    )
    print_table(title, ("", "ms", "speed-up", "file MB", metric), rows)
