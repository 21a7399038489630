"""Running an exported file in ONNX Runtime, and saying how that went."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

# Kernels whose inputs or outputs may be floats, though they multiply integers.
_INTEGER_KERNELS = ("QLinear", "QGemm", "MatMulInteger", "ConvInteger")
# These convert or rearrange. They are in neither count.
_PLUMBING = (
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Constant", "ConstantOfShape", "Identity"),
    *("Expand", "Flatten", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)
FIXED_BATCH = (
    "export_onnx: the model works only with a batch of {}. Write its reshapes with -1 or "
    "x.shape[0], not a constant or len(x), and pass an example of two or more. Nothing was written."
)


@final
@dataclass(frozen=True)
class ExportReport:
    """What `export_onnx` wrote, and what ONNX Runtime's CPU provider made of it here.

    Attributes:
        path: The file.
        size: Its length in bytes.
        integer_ops: How many operators of each type run on quantized values, after ONNX Runtime
            has fused them. Conversions, reshapes and arithmetic on indices are not counted.
        float_ops: The same for those that run in float.
        error: The relative L2 distance from the simulation on the example, for the worst output.

    >>> print(ExportReport(Path("net.onnx"), 20480, {"QLinearConv": 3}, {}, 0.0012))
    net.onnx: 20,480 bytes
    integer operators: 3 QLinearConv
    float operators: none
    error against the simulation: 0.12% (relative L2)
    """

    path: Path
    size: int
    integer_ops: dict[str, int]
    float_ops: dict[str, int]
    error: float

    def __str__(self) -> str:
        integer, floating = (
            ", ".join(f"{count} {name}" for name, count in ops.items()) or "none"
            for ops in (self.integer_ops, self.float_ops)
        )
        return (
            f"{self.path}: {self.size:,} bytes\ninteger operators: {integer}\n"
            f"float operators: {floating}\n"
            f"error against the simulation: {self.error:.2%} (relative L2)"
        )


def check_file(
    draft: Path, path: Path, feed: dict[str, Tensor], expected: dict[str, Tensor]
) -> ExportReport:
    """Run `draft`, which is to become `path`, and compare it with the simulation."""
    import onnx
    import onnxruntime

    fused = draft.with_name("fused.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused)
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors arrive as exceptions.
    try:
        onnx.checker.check_model(draft)
        session = onnxruntime.InferenceSession(draft, options, providers=["CPUExecutionProvider"])
        arrays = {given.name: feed[given.name].numpy() for given in session.get_inputs()}
        results = session.run(list(expected), arrays)
    except Exception as error:
        raise RuntimeError(
            f"export_onnx: ONNX Runtime could not run the file: {error}\nNothing was written."
        ) from error
    _check_another_batch(session, arrays)
    errors = [
        _distance(name, torch.from_numpy(result), expected[name])
        for name, result in zip(expected, results, strict=True)
    ]
    integer, floating = _count(onnx.load(fused).graph)
    return ExportReport(path, draft.stat().st_size, integer, floating, max(errors))


def _check_another_batch(session: Any, arrays: dict[str, Any]) -> None:
    """Run a larger batch: the exporter can call a size dynamic that a reshape has fixed."""
    import onnxruntime

    batched = [given.name for given in session.get_inputs() if given.shape[:1] == ["batch"]]
    if not batched:
        return
    larger = {name: np.concatenate([arrays[name], arrays[name][:1]]) for name in batched}
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    try:
        results = session.run(None, arrays | larger, options)
    except Exception as error:
        raise RuntimeError(FIXED_BATCH.format(len(arrays[batched[0]]))) from error
    # An output that outgrows its declared size shows that the example's batch became a constant.
    for output, result in zip(session.get_outputs(), results, strict=True):
        sizes = zip(output.shape, result.shape, strict=False)
        if any(isinstance(declared, int) and declared != size for declared, size in sizes):
            raise RuntimeError(FIXED_BATCH.format(len(arrays[batched[0]])))


def _distance(name: str, result: Tensor, expected: Tensor) -> float:
    finite = expected.isfinite()
    if result.shape != expected.shape or not torch.equal(result.isfinite(), finite):
        raise RuntimeError(
            f"export_onnx: in ONNX Runtime, {name} has shape {list(result.shape)} with "
            f"{int(result.isfinite().sum())} finite values; in the model, {list(expected.shape)} "
            f"with {int(finite.sum())}. Nothing was written."
        )
    result, expected = result[finite].double(), expected[finite].double()
    return float((result - expected).norm() / (expected.norm() or 1))


def _count(graph: Any) -> tuple[dict[str, int], dict[str, int]]:
    """Sort the fused graph's operators by the type of the data that they work on."""
    from onnx import TensorProto

    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {v.name: v.type.tensor_type.elem_type for v in graph.output}
    types |= {v.name: v.data_type for v in graph.initializer}
    integer: Counter[str] = Counter()
    floating: Counter[str] = Counter()
    for node in graph.node:
        kernel = node.op_type.startswith(_INTEGER_KERNELS)
        given = types.get(node.input[0]) if node.input else None
        made = TensorProto.UINT8 if kernel or node.op_type == "QuantizeLinear" else given
        types.setdefault(node.output[0], made or TensorProto.FLOAT)
        if node.op_type == "DequantizeLinear":
            types[node.output[0]] = TensorProto.FLOAT
        if node.op_type in _PLUMBING:
            continue
        if kernel or given in (TensorProto.UINT8, TensorProto.INT8):
            integer[node.op_type] += 1
        elif TensorProto.FLOAT in (given, types[node.output[0]]):
            floating[node.op_type] += 1
    return dict(integer.most_common()), dict(floating.most_common())
