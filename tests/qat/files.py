"""Running and reading exported files."""

import onnx
import onnxruntime
import pytest
import torch


def run(file, *inputs, fuse=True):
    options = onnxruntime.SessionOptions()
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.tensor(output) for output in session.run(None, feed)]


def _compiled(file, **options):
    core = pytest.importorskip("openvino").Core()
    return core.compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32", **options})


def in_openvino(file):
    """Return a function from inputs to the first output. It has one thread, as a server may."""
    compiled = _compiled(file, INFERENCE_NUM_THREADS=1)
    return lambda *inputs: torch.tensor(compiled([x.numpy() for x in inputs])[0])


def kernel_precisions(file):
    layers = [op.get_rt_info() for op in _compiled(file).get_runtime_model().get_ops()]
    kernels = [i for i in layers if i["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    return [info["runtimePrecision"].astype(str) for info in kernels]


def stored(file, suffix):
    initializers = onnx.load(file).graph.initializer
    return [onnx.numpy_helper.to_array(v) for v in initializers if v.name.endswith(suffix)]
