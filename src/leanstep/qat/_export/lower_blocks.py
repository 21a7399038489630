"""Linear layers with integer weights and a float input.

ONNX Runtime keeps such weights as integers only in MatMulNBits, which rounds its input to 8 bits in
blocks. The simulation doesn't. Where that would matter, the layer runs in float.
"""

from torch import Tensor

from leanstep.qat._export.lower_layers import dequantize
from leanstep.qat._place.survey import SAMPLED_TOKENS, product_errors, sample_rows
from leanstep.qat._simulate.grid import MIN_SCALE, from_groups, to_groups

_BLOCK = 64  # The kernel keeps several floats for each block of weights. Left alone, it takes 32.
_LARGEST_ERROR = 0.015  # About twice what rounding the weights to 8 bits does.


def block_product(x: Tensor, matrix: Tensor, scale: Tensor, group_size: int | None) -> Tensor:
    """Return `x @ matrix` in the form that ONNX Runtime fuses into MatMulNBits."""
    size = group_size or _BLOCK
    if group_size is None:
        scale = scale.expand(-(-len(matrix) // size), matrix.shape[1])
    return x @ dequantize(matrix, scale, axis=0, block_size=size)


def minds_rounding(x: Tensor, weight: Tensor, group_size: int | None) -> bool:
    """Tell whether rounding `x` in blocks would move a typical token's product by much."""
    x = sample_rows(x, SAMPLED_TOKENS)
    errors = product_errors(x, _rounded(x, group_size or _BLOCK), weight, logits=True)
    return not len(x) or bool(errors.nanmedian() > _LARGEST_ERROR)


def _rounded(x: Tensor, size: int) -> Tensor:
    """Round a matrix as the kernel does."""
    blocks = to_groups(x, size)
    step = blocks.abs().amax(1, keepdim=True).clamp(min=MIN_SCALE) / 127
    return from_groups((blocks / step).round() * step, x.shape[1], size)
