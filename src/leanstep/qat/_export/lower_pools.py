"""Average pools that divide in a way that would be lost on the way to the kernel.

ONNX has no `divisor_override`. And where `ceil_mode` lets a window overhang the padding, ONNX
Runtime counts the overhang and torch doesn't.
"""

from typing import Any

import torch
from torch import Tensor

from leanstep.qat._ops import Call


def average(call: Call) -> Tensor:
    """Average what each window really covers, and scale that by its share of torch's divisor."""
    divisor, rank = call.get(6, "divisor_override"), 1 if call.name == "avg_pool1d" else 2
    overhangs = call.get(4, "ceil_mode") and call.get(5, "count_include_pad", True)
    if not (overhangs or divisor):
        return call.run()
    plain = call.put(5, "count_include_pad", False)
    output = (plain.put(6, "divisor_override", None) if rank == 2 else plain).run()
    kernel = _for_each_axis(call.get(1, "kernel_size"), rank)
    stride = _for_each_axis(call.get(2, "stride") or kernel, rank)
    padding = _for_each_axis(call.get(3, "padding", 0), rank)
    if not (divisor or any(padding)):
        return output
    factors = torch.tensor(1 / (divisor or 1))
    for axis in range(-rank, 0):
        size = call.input.shape[axis]
        # Not from the output's shape, which the exporter gets wrong at some dynamic sizes.
        end = size + padding[axis] - kernel[axis] + 1
        if call.get(4, "ceil_mode"):
            end = size + min(0, padding[axis] - kernel[axis] + stride[axis])
        starts = torch.arange(-padding[axis], end, stride[axis])
        ends = (starts + kernel[axis]).clamp(max=size + padding[axis])
        covered = (ends.clamp(max=size) - starts.clamp(min=0)).float()
        factors = factors.unsqueeze(-1) * (covered if divisor else covered / (ends - starts))
    return output * factors


def _for_each_axis(value: Any, rank: int) -> list[int]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * (rank // len(values))
