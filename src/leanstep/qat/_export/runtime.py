"""Running an exported file: what it computes, with which kernels, how fast."""

import importlib.util
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, final

import numpy as np
import torch
from torch import Tensor

from leanstep.qat._export.axes import Feed
from leanstep.qat._targets import Target

# Kernels whose inputs or outputs may be floats, though they multiply integers.
_INTEGER_KERNELS = (
    *("QLinear", "QGemm", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantizeMatMul", "MatMulNBits"),
)
_GIVE_FLOATS = ("DequantizeLinear", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulNBits")
# These convert or rearrange. They are in neither count.
_PLUMBING = (
    *("QuantizeLinear", "DequantizeLinear", "Cast", "Constant", "ConstantOfShape", "Identity"),
    *("Expand", "Flatten", "Reshape", "Shape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
    "DynamicQuantizeLinear",
)
_TIMED_SECONDS = 0.2
_TIMED_RUNS = range(3, 100)


class Runner(ABC):
    """A file, loaded by a runtime."""

    name: ClassVar[str]

    @abstractmethod
    def __call__(self, feed: Feed) -> list[Tensor]:
        """Return the file's outputs."""


@final
class OnnxRuntime(Runner):
    """ONNX Runtime's CPU provider, on as many threads as torch has."""

    name = "ONNX Runtime"

    def __init__(self, file: Path | bytes, fused: Path | None = None) -> None:
        """With `fused`, stop at the fusions that all CPUs share, and save the graph there."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Errors arrive as exceptions.
        # An idle session's spinning threads would slow the one whose turn it is.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if fused is not None:
            levels = onnxruntime.GraphOptimizationLevel
            options.graph_optimization_level = levels.ORT_ENABLE_EXTENDED
            options.optimized_model_filepath = str(fused)
            key = "session.optimized_model_external_initializers_file_name"
            options.add_session_config_entry(key, f"{fused.name}.data")
        self._quiet = onnxruntime.RunOptions()
        self._quiet.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])

    def __call__(self, feed: Feed) -> list[Tensor]:
        arrays = {given.name: feed[given.name].numpy() for given in self.session.get_inputs()}
        return [torch.from_numpy(result) for result in self.session.run(None, arrays, self._quiet)]


@final
class OpenVino(Runner):
    """OpenVINO's CPU device, with floats in 32 bits."""

    name = "OpenVINO"

    def __init__(self, file: Path) -> None:
        core = importlib.import_module("openvino").Core()
        core.set_property({"ENABLE_MMAP": False})  # Windows can't move a file that is mapped.
        threads = max(2, torch.get_num_threads())  # On one, it swallows errors.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._model = core.compile_model(core.read_model(file), "CPU", options)

    def __call__(self, feed: Feed) -> list[Tensor]:
        names = {name for given in self._model.inputs for name in given.names}
        arrays = {name: x.contiguous().numpy() for name, x in feed.items() if name in names}
        results = self._model.create_infer_request().infer(arrays)
        return [torch.from_numpy(results[i]) for i in range(len(self._model.outputs))]


@contextmanager
def _running(runtime: type[Runner]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"export_onnx: {runtime.name} could not run the file: {error}\nNothing was written."
        ) from error


def load(
    file: Path, target: Target, feed: Feed, fused: Path | None = None
) -> tuple[OnnxRuntime, Runner, list[Tensor]]:
    """Check that a file is valid and runs. Return two runners of it, and the second's results.

    The second is the target's own runtime if that is installed, and otherwise the first again.
    """
    import onnx

    with _running(OnnxRuntime):
        onnx.checker.check_model(file)
        results = (first := OnnxRuntime(file, fused))(feed)
    if target.runtime != OpenVino.name or importlib.util.find_spec("openvino") is None:
        return first, first, results
    with _running(OpenVino):
        return first, (own := OpenVino(file)), own(feed)


def distance(results: list[Tensor], expected: dict[str, Tensor]) -> float:
    """Return the worst output's relative L2 error. A wrong shape or a NaN is beyond measuring."""
    errors = []
    for result, (name, wanted) in zip(results, expected.items(), strict=True):
        finite = wanted.isfinite()
        if result.shape != wanted.shape or not torch.equal(result.isfinite(), finite):
            raise RuntimeError(
                f"export_onnx: in the file, {name} has shape {list(result.shape)} with "
                f"{int(result.isfinite().sum())} finite values; in the model, {list(wanted.shape)} "
                f"with {int(finite.sum())}. Nothing was written."
            )
        result, wanted = (x.double().where(finite, 0) for x in (result, wanted))
        errors.append(float(result.sub_(wanted).norm() / (wanted.norm() or 1)))
    return max(errors)


def race(files: list[Path], feed: Feed) -> list[float]:
    """Return each file's least time on the example, in seconds. They take turns."""
    runners, least = [OnnxRuntime(file) for file in files], [math.inf] * len(files)
    deadline = time.perf_counter() + _TIMED_SECONDS
    for count in range(1, _TIMED_RUNS.stop):
        for i, runner in enumerate(runners):
            start = time.perf_counter()
            runner(feed)
            least[i] = min(least[i], time.perf_counter() - start)
        if count in _TIMED_RUNS and time.perf_counter() > deadline:
            break
    return least


def saturates() -> bool:
    """Tell whether this CPU's kernel for uint8 times int8 overflows, as on x86 without VNNI."""
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", TensorProto.UINT8, [4, 64])],
        [helper.make_tensor_value_info("y", TensorProto.INT32, [4, 16])],
        [numpy_helper.from_array(np.full((64, 16), 127, np.int8), "w")],
    )
    probe = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    feed = {"x": torch.full((4, 64), 255, dtype=torch.uint8)}
    (sums,) = OnnxRuntime(probe.SerializeToString())(feed)
    return bool((sums != 64 * 255 * 127).any())


def count_operators(fused: Path) -> tuple[dict[str, int], dict[str, int]]:
    """Sort the fused graph's operators by the type of the data that they work on."""
    import onnx
    from onnx import TensorProto

    graph = onnx.load(fused, load_external_data=False).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    types |= {v.name: v.type.tensor_type.elem_type for v in graph.output}
    types |= {v.name: v.data_type for v in graph.initializer}
    integer: Counter[str] = Counter()
    floating: Counter[str] = Counter()
    for node in graph.node:
        kernel = node.op_type.startswith(_INTEGER_KERNELS)
        given = types.get(node.input[0]) if node.input else None
        made = TensorProto.UINT8 if kernel or node.op_type.endswith("QuantizeLinear") else given
        if node.op_type in _GIVE_FLOATS:
            made = TensorProto.FLOAT
        types.setdefault(node.output[0], made or TensorProto.FLOAT)
        if node.op_type in _PLUMBING:
            continue
        if kernel or given in (TensorProto.UINT8, TensorProto.INT8):
            integer[node.op_type] += 1
        elif TensorProto.FLOAT in (given, types[node.output[0]]):
            floating[node.op_type] += 1
    return dict(integer.most_common()), dict(floating.most_common())
