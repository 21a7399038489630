"""Making a file give no answer where its runtime would give a wrong one.

OpenVINO and TensorRT don't check an index, and cut one to 32 bits. OpenVINO also computes every
int64 as an int32, and most functions of an int32 as a float32. So the file itself checks each
integer that depends on its inputs, and turns all its outputs into NaN if a check fails. It can't
raise instead: TensorRT has no errors, and OpenVINO on one thread swallows an operator's error and
returns the outputs of the request before.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from onnxscript import ir

from leanstep.qat._targets import ONLY_INT32, Target

_INT32, _INT64 = ir.DataType.INT32, ir.DataType.INT64
_WIDE = (_INT64, ir.DataType.UINT64, ir.DataType.UINT32)
_FLOAT, _BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
_GATHERS = ("Gather", "GatherElements", "GatherND")
_INDEXING = (*_GATHERS, "ScatterElements", "ScatterND")
_SIZES = ("Shape", "Size")
# In int32, OpenVINO gets these right for every value,
_EXACT = {
    *_GATHERS,
    *_SIZES,
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Slice", "Split", "Concat", "Expand", "Tile", "Pad", "ScatterND", "Where", "ArgMax"),
    *("ArgMin", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip"),
    *("Abs", "Neg", "Sign", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
}
# and these unless they overflow.
_GROWING = ("Add", "Sub", "Mul", "CumSum")
# These give the same for a constant that is clamped to int32, unless they return it.
_COMPARING = ("Where", "Clip", "Min", "Max", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# An int64 that passes one of these on its way to an index is a raw id.
_HASHING = ("Mod", "Div", "BitShift", "BitwiseAnd", "BitwiseXor")
_FITS_FLOAT32 = 2**24
_FITS_INT32 = 2**31 - 2**20  # It is tested in float32, whose roundings the margin covers.
_LARGEST_DIVISOR = 2**22


def add_guards(graph: ir.Graph, target: Target, limits: Mapping[tuple[str, int], int]) -> None:
    """Add the checks that a target needs, and refuse the inputs' axes from these sizes on.

    ONNX Runtime needs only those of sizes, and raises if one fails.
    """
    varying = _derived(graph, graph.inputs, lambda _: True)
    nodes = [node for node in graph if varying.intersection(node.inputs)]
    on_integers = []
    if target.int32:
        _refuse_raw_ids(graph)
        on_integers = [n for n in nodes if any(map(_is_integer, varying.intersection(n.inputs)))]
    guards, inputs = _Guards(graph), {value.name: value for value in graph.inputs}
    for (name, axis), limit in limits.items():
        guards.shorter_than(inputs[name], axis, limit)
    for value in graph.inputs:
        if target.int32 and value.dtype in _WIDE and any(map(_narrows, value.consumers())):
            guards.within(value, _FITS_INT32)
    for node in nodes:
        if not target.onnx_runtime and node.op_type in _INDEXING and node.inputs[1] in varying:
            guards.check_index(node)
    for node in on_integers:
        guards.check_arithmetic(node)
    guards.finish(raises=target.onnx_runtime)


def _is_integer(value: Any) -> bool:
    return value is not None and value.dtype in (_INT32, *_WIDE)


def _narrows(node: Any) -> bool:
    """Tell whether OpenVINO gives a node only the low bits of an int64 input."""
    return node.op_type not in _SIZES and (node.op_type, node.outputs[0].dtype) != ("Cast", _FLOAT)


def _derived(graph: ir.Graph, sources: Iterable[Any], passes: Callable[[Any], bool]) -> set[Any]:
    """Return what is computed from the values of `sources`, by way of results that pass."""
    found = set(sources)
    for node in graph:
        if node.op_type not in _SIZES and found.intersection(node.inputs):
            found.update(filter(passes, node.outputs))
    return found


def _refuse_raw_ids(graph: ir.Graph) -> None:
    indices = {node.inputs[1] for node in graph if node.op_type in _GATHERS}
    for given in (value for value in graph.inputs if value.dtype in _WIDE):
        raw = _derived(graph, [given], _is_integer)
        hashes = [n.outputs[0] for n in graph if n.op_type in _HASHING and n.outputs[0] in raw]
        if indices & _derived(graph, hashes, _is_integer):
            raise ValueError(
                f"export_onnx: the model hashes the int64 input {given.name}. {ONLY_INT32}. "
                "Nothing was written."
            )


def _constant(value: Any) -> Any:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


class _Guards:
    """The checks of one graph. New nodes go at its end, and `finish` sorts them into place."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.faults: list[Any] = []
        self._checked: set[tuple[Any, int]] = set()

    def op(self, name: str, *inputs: Any, **attributes: Any) -> Any:
        node = ir.node(name, inputs, attributes)
        node.name = f"leanstep_guard_{len(self.graph)}"
        node.outputs[0].name = f"{node.name}_result"
        self.graph.append(node)
        return node.outputs[0]

    def number(self, value: Any, dtype: Any) -> Any:
        return self.op("Constant", value=ir.tensor(np.array(value, dtype.numpy())))

    def forbid(self, wrong: Any) -> None:
        count = self.op("ReduceSum", self.op("Cast", wrong, to=_FLOAT), keepdims=0)
        self.faults.append(self.op("Greater", count, self.number(0, _FLOAT)))

    def within(self, value: Any, limit: int) -> None:
        # OpenVINO casts an input from its own type, so this sees the bits that it then drops.
        size = self.op("Abs", self.op("Cast", value, to=_FLOAT))
        self.forbid(self.op("GreaterOrEqual", size, self.number(limit, _FLOAT)))

    def shorter_than(self, value: Any, axis: int, limit: int) -> None:
        size = self.op("Shape", value, start=axis, end=axis + 1)
        self.forbid(self.op("GreaterOrEqual", size, self.number(limit, _INT64)))

    def check_index(self, node: Any) -> None:
        data, axis = node.inputs[0], node.attributes.get_int("axis", 0)
        if node.op_type == "Gather" and data.shape and isinstance(size := data.shape[axis], int):
            if (node.inputs[1], size) in self._checked:  # A quantized table is three gathers.
                return
            self._checked.add((node.inputs[1], size))
        index = self.op("Cast", node.inputs[1], to=_INT64)
        if node.op_type.endswith("ND"):
            first = node.attributes.get_int("batch_dims", 0)
            count, sizes = self.op("Shape", index, start=-1), self.op("Shape", data, start=first)
            sizes = self.op("Slice", sizes, self.number([0], _INT64), count)
        else:
            sizes = self.op("Gather", self.op("Shape", data), self.number(axis, _INT64))
        under = self.op("Less", index, self.op("Neg", sizes))
        wrong = self.op("Or", under, self.op("GreaterOrEqual", index, sizes))
        self.forbid(wrong)
        if node.op_type != "Gather":  # That reads zeros. The others would fail, or overrun.
            node.replace_input_with(1, self.op("Where", wrong, self.number(0, _INT64), index))

    def check_arithmetic(self, node: Any) -> None:
        result, integers = node.outputs[0], [x for x in node.inputs if _is_integer(x)]
        self._narrow_constants(node)
        if node.op_type in _EXACT:
            return
        if node.op_type in _GROWING:
            if result.dtype == _INT64:  # An int32 overflows in torch too.
                self.within(self._in_float(node), _FITS_INT32)
        elif node.op_type in ("Mod", "Div") and self._is_small_divisor(node.inputs[1]):
            self._divide_exactly(node)
        else:
            for value in filter(_is_integer, (*integers, *node.outputs)):
                self.within(value, _FITS_FLOAT32)

    def _narrow_constants(self, node: Any) -> None:
        """Clamp the constants that don't fit int32, which OpenVINO may instead cut short."""
        for i, given in enumerate(node.inputs[: 1 if node.op_type == "Slice" else None]):
            values = _constant(given) if _is_integer(given) and given.dtype == _INT64 else None
            if values is None or not (wide := values[values != values.astype(np.int32)]).size:
                continue
            if node.op_type not in _COMPARING:
                raise ValueError(
                    f"export_onnx: the model computes with the int64 {wide[0]}, and OpenVINO has "
                    "only int32. Export it for ONNX Runtime. Nothing was written."
                )
            node.replace_input_with(i, self.number(values.clip(-(2**31), 2**31 - 1), _INT64))
            if node.outputs[0].dtype == _INT64:
                self.within(node.outputs[0], _FITS_INT32)

    def _in_float(self, node: Any) -> Any:
        """Repeat a node's work on floats, which don't overflow."""
        count = 1 if node.op_type == "CumSum" else 2
        floats = [self.op("Cast", x, to=_FLOAT) for x in node.inputs[:count]]
        return self.op(node.op_type, *floats, *node.inputs[count:], **node.attributes)

    @staticmethod
    def _is_small_divisor(value: Any) -> bool:
        values = _constant(value)
        return values is not None and bool(((values > 1) & (values <= _LARGEST_DIVISOR)).all())

    def _divide_exactly(self, node: Any) -> None:
        """Correct a rough quotient by dividing what it leaves, which float32 holds exactly."""
        (x, y), dtype = node.inputs, node.outputs[0].dtype
        rough = self.op("Div", x, y)
        rest = self.op("Sub", x, self.op("Mul", rough, y))
        result = remainder = self.op("Mod", rest, y)
        if node.op_type == "Div" or node.attributes.get_int("fmod", 0):
            zero = self.number(0, dtype)
            up = self.op("And", self.op("Less", x, zero), self.op("Greater", remainder, zero))
            result = self.op("Where", up, self.op("Sub", remainder, y), remainder)
        if node.op_type == "Div":
            result = self.op("Add", rough, self.op("Div", self.op("Sub", rest, result), y))
        self._replace(node.outputs[0], result)

    def _replace(self, old: Any, new: Any) -> None:
        new.type, new.shape = old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        old.name, new.name = new.name, old.name

    def finish(self, raises: bool) -> None:
        if self.faults:
            failed = reduce(lambda x, y: self.op("Or", x, y), self.faults)
            if raises:
                index = self.op("Cast", failed, to=_INT64)
                failed = self.op("Gather", self.number([False], _BOOL), index)
                failed.producer().name = "an_input_is_longer_than_this_file_takes"
            for i, output in enumerate(self.graph.outputs):
                self.graph.outputs[i] = spoilt = self._spoil(output, failed)
                spoilt.type, spoilt.shape = output.type, output.shape
                output.name, spoilt.name = spoilt.name, output.name
        self.graph.sort()

    def _spoil(self, output: Any, failed: Any) -> Any:
        dtype = output.dtype
        if dtype == _BOOL:
            return self.op("And", output, self.op("Not", failed))
        mark = np.nan if dtype.is_floating_point() else -1 if dtype.is_signed() else dtype.max
        return self.op("Where", failed, self.number(mark, dtype), output)
