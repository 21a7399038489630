"""Running torch's ONNX exporter, and tidying and saving what it gives."""

import itertools
import logging
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from leanstep.qat._export.axes import Axes, Feed, name_symbols
from leanstep.qat._export.gains import fold_gains
from leanstep.qat._export.lower import Lowered
from leanstep.qat._export.lower_layers import OPSET
from leanstep.qat._export.names import rename_ends
from leanstep.qat._export.twins import choose

# Protocol Buffers' limit is 2 GiB, and the graph needs some of that.
_LARGEST_INLINE_WEIGHTS = 2**31 - 2**26
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# A runtime looks for a DequantizeLinear through these.
_MOVES = ("MaxPool", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Identity")


def trace(lowered: Lowered, feed: Feed, axes: Axes) -> Any:
    """Return the exporter's program. Its graph's values still have the names of torch's nodes."""
    batched = [x.dim() > 0 for x in feed.values()]
    try:
        return _program(lowered, feed, axes, batched)
    except RuntimeError:
        # Beside a larger batch, a size of 1 may be one that broadcasts, as a shared mask's does.
        larger = [x.dim() > 0 and len(x) > 1 for x in feed.values()]
        if larger == batched or not any(larger):
            raise
        return _program(lowered, feed, axes, larger)


class Layout(NamedTuple):
    """What a file has besides its operators.

    Attributes:
        names: Those of its inputs, and then of its outputs.
        limits: For an input and an axis, the size from which the file fails.
        weights: The name of the file beside it, for weights that are too large to be in it.
        external: Whether the weights go there whatever their size.
    """

    names: list[str]
    limits: Mapping[tuple[str, int], int]
    weights: str
    external: bool = False


def write_float(model: Any, names: list[str], file: Path) -> None:
    """Save an optimized model as it is without quantization. This changes the model."""
    from onnxscript import ir

    choose(model, floats=True)
    rename_ends(model.graph, names)
    _forget_inner_shapes(model.graph)
    ir.save(model, file, format="protobuf", external_data=f"{file.name}.data")


def write(model: Any, lowered: Lowered, layout: Layout, file: Path) -> None:
    """Save an optimized model in its quantized form. This changes the model."""
    from onnxscript import ir

    from leanstep.qat._export.guards import add_guards

    choose(model, floats=False)
    fold_gains(model, {f"q.{own['gain']}" for own in lowered.q.groups.values() if "gain" in own})
    graph, target = model.graph, lowered.target
    _pack_nibbles(graph, {f"q.{name}" for name in lowered.q.nibbles})
    if not target.symmetric:
        _keep_float_layers(graph)
    if target.onnx_runtime:
        _transpose_tied_weights(graph)
        _keep_integer_products(graph)
    rename_ends(graph, layout.names)
    add_guards(graph, target, layout.limits)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces: bulky, and full of the author's paths.
    for value in itertools.chain(graph.inputs, graph.outputs, graph.initializers.values()):
        value.metadata_props.clear()
    graph.metadata_props.clear()
    _forget_inner_shapes(graph)
    size = sum(v.const_value.nbytes for v in graph.initializers.values() if v.const_value)
    data = layout.weights if layout.external or size > _LARGEST_INLINE_WEIGHTS else None
    ir.save(model, file, format="protobuf", external_data=data)


def _program(lowered: Lowered, feed: Feed, axes: Axes, batched: list[bool]) -> Any:
    """Export with the named axes dynamic, and the first of each input that is `batched`."""
    dynamic = tuple(
        dict.fromkeys([*[0] * first, *axes.get(given, ())], torch.export.Dim.AUTO) or None
        for given, first in zip(feed, batched, strict=True)
    )
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                lowered,
                tuple(feed.values()),
                opset_version=OPSET,
                dynamic_shapes=(dynamic,),
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RuntimeError(
            f"export_onnx: torch.onnx could not export the model: {cause}\nIt can't export a "
            "branch on a tensor's values, nor an operator that ONNX lacks. Nothing was written."
        ) from error
    assert program is not None
    name_symbols(program, feed, axes)
    return program


def _transpose_tied_weights(graph: Any) -> None:
    """Have ONNX Runtime transpose a table for the layer that it is tied to, as it loads the file.

    Its Gemm would otherwise do that in memory which it never gives back.
    """
    from onnxscript import ir

    for node in [n for n in graph if n.op_type == "Gemm" and n.attributes.get_int("transB", 0)]:
        if (source := node.inputs[1].producer()) is None or source.op_type != "DequantizeLinear":
            continue
        integers, *grid = source.inputs
        if any(user.op_type == "Gather" for user in integers.consumers()):
            turned = ir.node("Transpose", [integers])
            weight = ir.node("DequantizeLinear", [*turned.outputs, *grid], {"axis": 1})
            graph.insert_before(node, [turned, weight])
            node.replace_input_with(1, weight.outputs[0])
            del node.attributes["transB"]
            if not source.outputs[0].uses():
                graph.remove(source, safe=True)


def _keep_float_layers(graph: Any) -> None:
    """Put a copy between a dequantized tensor and a layer that is to take it in float.

    Otherwise ONNX Runtime and OpenVINO make an integer kernel of that layer, even by rounding a
    float weight. That isn't what was simulated, and its int8 weights saturate without VNNI.
    """
    for node in list(graph):
        if node.op_type in _LAYERS and _on_grid(node.inputs[0]) and not _on_grid(node.inputs[1]):
            _copy_input(graph, node)


def _keep_integer_products(graph: Any) -> None:
    """Put a copy between an integer product and a ReLU whose result stays in float.

    ONNX Runtime takes that ReLU for part of the product, and then runs both in float.
    """
    for node in list(graph):
        product = node.inputs[0].producer() if node.op_type in ("Relu", "Clip") else None
        if product is not None and product.op_type == "Gemm" and _on_grid(product.inputs[0]):
            users = {user.op_type for user in node.outputs[0].consumers()}
            if users != {"QuantizeLinear"} or node.outputs[0].is_graph_output():
                _copy_input(graph, node)


def _copy_input(graph: Any, node: Any) -> None:
    from onnxscript import ir

    least = ir.node("Constant", [], {"value_float": -math.inf})
    copy = ir.node("Max", [node.inputs[0], least.outputs[0]])  # Runtimes see through Identity.
    graph.insert_before(node, [least, copy])
    node.replace_input_with(0, copy.outputs[0])


def _on_grid(value: Any) -> bool:
    """Tell whether a value is an operand for an integer kernel: only those have a zero point."""
    while (node := value.producer()) is not None and node.op_type in _MOVES:
        value = node.inputs[0]
    return node is not None and node.op_type == "DequantizeLinear" and len(node.inputs) == 3


def _forget_inner_shapes(graph: Any) -> None:
    """Leave it to the runtime to infer the shapes between the graph's inputs and its outputs.

    Told that they are equal, ONNX Runtime joins a residual add and its LayerNorm into one operator,
    which on a CPU takes several times as long as the two.
    """
    for node in graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None


def _pack_nibbles(graph: Any, names: set[str]) -> None:
    """Turn these int8 weights into ONNX's int4, for which torch has no type."""
    from onnxscript import ir

    def retype(value: Any) -> None:
        value.dtype = ir.DataType.INT4
        for node, index in list(value.uses()):
            if node.op_type == "Transpose":
                retype(node.outputs[0])
            elif node.op_type != "DequantizeLinear":  # Gather takes no int4.
                cast = ir.node("Cast", [value], {"to": ir.DataType.INT8})
                graph.insert_before(node, cast)
                node.replace_input_with(index, cast.outputs[0])

    for name in sorted(names & set(graph.initializers)):
        value = graph.initializers[name]
        nibbles = value.const_value.numpy().astype(ir.DataType.INT4.numpy())
        value.const_value = ir.tensor(nibbles, name=name)
        retype(value)


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide what the exporter says about torchvision's absence and about torch's own code."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
            warnings.filterwarnings("ignore", r"The tensor attributes? \S*\._flat_weights")
            yield
    finally:
        logger.disabled = disabled
