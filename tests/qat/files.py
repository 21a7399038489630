"""Running and reading exported files."""

import onnx
import onnxruntime
import torch


def run(file, *inputs, fuse=True):
    options = onnxruntime.SessionOptions()
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options)
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.tensor(output) for output in session.run(None, feed)]


def stored(file, suffix):
    initializers = onnx.load(file).graph.initializer
    return [onnx.numpy_helper.to_array(v) for v in initializers if v.name.endswith(suffix)]
