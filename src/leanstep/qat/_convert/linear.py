"""A linear layer that multiplies integers.

The product is `torch._int_mm`, which torchao's layers call too. Torch's quantized modules and
dtypes are deprecated.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._torch.quantizing import int8_product
from leanstep.qat._convert.matrix import IntegerMatrix
from leanstep.qat._place.plan import Site
from leanstep.qat._simulate.grid import Grid, cover
from leanstep.qat._simulate.smoothing import token_peaks

# On other processors torch multiplies int8 matrices in a plain loop, which is slower than floats.
_HAS_VNNI = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def multiplies_integers(site: Site, x: Tensor) -> bool:
    """Tell whether a linear layer rounds its input, and has a kernel on the device of `x`."""
    return _HAS_VNNI and x.is_cpu and site.integer_input


def integer_linear(
    x: Tensor, weight: IntegerMatrix, bias: Tensor | None, grid: Grid | None, per_token: bool
) -> Tensor:
    """Return `F.linear` of `x` rounded onto a grid. Without one, the grid spans `x`."""
    tokens = x.reshape(-1, x.shape[-1])
    if weight.layout_.gains:
        tokens = tokens * weight.gain.to(x.dtype)
    peaks = token_peaks(tokens) if per_token else None
    tokens = tokens if peaks is None else tokens.div_(peaks)  # The gain has made a copy.
    grid = cover(*tokens.aminmax(), 8, symmetric=False) if grid is None else grid
    centre = grid.first + 128  # Less this, the input fits in int8.
    steps = grid.integers(tokens.to(torch.promote_types(x.dtype, torch.float32))).sub_(centre)
    spoilt = steps.sum(1, keepdim=True).isnan()  # An integer can't carry NaN to the result.
    # A last row of ones gives the sum of each channel's weights, by which the centre is put back.
    steps = F.pad(steps.to(torch.int8), (0, 0, 0, 1), value=1)
    matrix = weight.unpacked(weight.integers).t()
    # Torch's kernel misreads the strides of a transposed matrix with one row.
    products = int8_product(steps, matrix) if len(matrix) > 1 else steps.int() * matrix
    output = products[:-1].addcmul_(centre.int(), products[-1]).float()
    output.mul_(grid.scale * weight.scale.view(-1))
    output = output if peaks is None else output.mul_(peaks)
    output = output if bias is None else output.add_(bias)
    if torch.compiler.is_compiling() or spoilt.any():
        output.masked_fill_(spoilt, torch.nan)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return output.to(dtype).view(*x.shape[:-1], -1)
