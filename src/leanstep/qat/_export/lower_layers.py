"""Layers as ONNX operators, each in the form that runtimes fuse into one kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep.qat._ops import Call, Kind
from leanstep.qat._simulate.grid import along_rows
from leanstep.qat._simulate.smoothing import token_peaks

OPSET = 21


def op(name: str, inputs: list[Tensor], dtype: torch.dtype, shape: Any, **attrs: Any) -> Tensor:
    return torch.onnx.ops.symbolic(name, inputs, attrs, dtype=dtype, shape=shape, version=OPSET)


def dequantize(integers: Tensor, *grid: Tensor, **attrs: Any) -> Tensor:
    return op("DequantizeLinear", [integers, *grid], torch.float32, integers.shape, **attrs)


def scaled(integers: Tensor, scale: Tensor, axis: int = 0) -> Tensor:
    """Dequantize a weight with operators that a runtime folds once, as it loads the file.

    ONNX Runtime would run a DequantizeLinear that it can't fuse at every call.
    """
    return integers.float() * along_rows(scale, integers).transpose(0, axis)


def with_weight(
    call: Call, kind: Kind, parts: dict[str, Tensor], transposed: bool, folds: bool
) -> Tensor:
    """Run a convolution, or a linear layer whose input has a fixed scale, on stored weights."""
    integers, scale, bias = parts["integers"], parts["scale"], parts.get("bias")
    if folds:
        weight = scaled(integers, scale, int(transposed))
    else:
        zero = [parts["zero"]] if "zero" in parts else []
        weight = dequantize(integers, scale, *zero, axis=int(transposed))
    if "bias_scale" in parts:
        bias = dequantize(parts["bias"], parts["bias_scale"], axis=0)
    x, weight = call.input, weight if transposed else call.by_output_channel(kind, weight)
    if kind is not Kind.LINEAR or x.dim() == 2:
        return call.put(1, "weight", weight).put(2, "bias", bias).run()
    # As a matrix it becomes one Gemm, bias included, rather than a MatMul and a float Add.
    return F.linear(x.reshape(-1, x.shape[-1]), weight, bias).reshape(*x.shape[:-1], len(weight))


def smoothed_product(
    call: Call, parts: dict[str, Tensor], rounding: Callable[[Tensor], Tensor], per_token: bool
) -> Tensor:
    """Run a linear layer on its smoothed input, which `rounding` puts on a fixed grid."""
    x = call.input * parts["gain"]
    x = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    if per_token:
        peak, unbiased = token_peaks(x), {name: parts[name] for name in parts if name != "bias"}
        rounded = call.put(0, "input", rounding(x / peak))
        output = with_weight(rounded, Kind.LINEAR, unbiased, False, False) * peak + parts["bias"]
    else:
        output = with_weight(call.put(0, "input", rounding(x)), Kind.LINEAR, parts, False, False)
    return (
        output if call.input.dim() == 2 else output.reshape(*call.input.shape[:-1], output.shape[1])
    )


def dynamic_product(x: Tensor, matrix: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    """Return `x @ matrix` in the form that ONNX Runtime fuses into DynamicQuantizeMatMul."""
    integers, own_scale, own_zero = torch.onnx.ops.symbolic_multi_out(
        "DynamicQuantizeLinear",
        [x],
        dtypes=(torch.uint8, torch.float32, torch.uint8),
        shapes=(x.shape, (), ()),
        version=OPSET,
    )
    shape = (*x.shape[:-1], matrix.shape[1])
    sums = op("MatMulInteger", [integers, matrix, own_zero, zero], torch.int32, shape)
    return sums.float() * (own_scale * scale)


def weight_only_product(x: Tensor, matrix: Tensor, scale: Tensor, group_size: int | None) -> Tensor:
    """Return `x @ matrix` with the weight dequantized by the runtime's own operator."""
    attrs = {"axis": 1} if group_size is None else {"axis": 0, "block_size": group_size}
    return x @ dequantize(matrix, scale, **attrs)


def float_product(x: Tensor, matrix: Tensor, scale: Tensor, group_size: int | None) -> Tensor:
    """Return `x @ matrix` in a form that runs as a float kernel."""
    if group_size is None:
        return x @ scaled(matrix, scale, axis=1)
    scales = scale.unsqueeze(1).expand(-1, group_size, -1).flatten(0, 1)
    return x @ (matrix.float() * scales[: len(matrix)])
