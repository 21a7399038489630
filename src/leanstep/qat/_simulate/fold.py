"""Folding a batch norm into the layer before it. Training and export both use this and no other.

With running statistics, `norm(layer(x))` is the layer with the weight `w * g` and the bias
`(b - mean) * g + beta`, where `g = gamma / sqrt(var + eps)`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._torch.quantizing import BatchNorm
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.grid import MIN_SCALE, along_rows
from leanstep.qat._simulate.replay import as_first_read

# Half of int32's range for the bias, and half for the sum of products.
_BIAS_LIMIT = 2.0**30


class IntegerLayer(NamedTuple):
    """A folded layer as a kernel takes it: the bias's scale is the input's times `scale`.

    Where the input has no fixed scale, the bias is in float.
    """

    weight: Tensor
    scale: Tensor
    bias: Tensor


def fake_quantize_weight(quantize: FakeQuantize, weight: Tensor, norm: BatchNorm | None) -> Tensor:
    """Return the weight that, once `norm` has scaled it, is the quantized folded weight.

    A symmetric per-channel grid commutes with scaling a channel, `fq(w * g) == g * fq(w)`, so it
    needs no fold at all. A per-tensor grid needs the fold, and then its inverse. Where `g` is 0
    any weight folds to 0, and `w` is kept so that gamma still has a gradient.
    """
    if norm is None or quantize.per_channel:
        return quantize(weight)
    gain = along_rows(_gain(norm), weight)
    folded = quantize(weight * gain)
    if not quantize._rounds():
        return weight
    alive = gain.abs() > torch.finfo(gain.dtype).tiny
    return torch.where(alive, folded / gain.where(alive, 1), weight).to(weight.dtype)


@torch.no_grad()
def to_integers(
    quantize: FakeQuantize,
    weight: Tensor,
    bias: Tensor | None,
    norm: BatchNorm | None,
    input_scale: Tensor | None,
) -> IntegerLayer:
    """Return the integers of the folded layer, which are those that training rounded to."""
    grid = quantize._grid().along_rows_of(weight)
    gain = along_rows(_gain(norm), weight) if norm is not None else weight.new_ones(())
    if quantize.per_channel:
        integers, exact = grid.integers(weight) * gain.sign(), grid.scale * gain.abs()
    else:
        integers, exact = grid.integers(weight * gain), grid.scale
    folded = _folded_bias(bias, norm, len(weight), exact)
    if input_scale is None:
        scale = exact.reshape(quantize.scale.shape).clamp(min=MIN_SCALE)
        return IntegerLayer(integers.to(torch.int8), scale, folded)
    scale = _weight_scale(quantize, norm, folded, input_scale)
    integers = torch.round(integers * (exact / along_rows(scale, weight)))
    steps = torch.round(folded / (scale * input_scale))
    return IntegerLayer(integers.to(torch.int8), scale, steps.to(torch.int32))


@torch.no_grad()
def unfolded_integers(
    quantize: FakeQuantize, weight: Tensor, norm: BatchNorm | None
) -> tuple[Tensor, Tensor]:
    """Return `fake_quantize_weight` as int8 and a scale for each channel. `norm` is yet to run."""
    norm = None if quantize.per_channel else norm
    integers, scale, _ = to_integers(quantize, weight, None, norm, None)
    if norm is not None:
        scale = (scale / _gain(norm)).nan_to_num(0, 0, 0)  # Where gamma is 0, any weight will do.
    return integers, scale.expand(len(weight))


@torch.no_grad()
def bias_rounding(
    quantize: FakeQuantize,
    channels: int,
    bias: Tensor | None,
    norm: BatchNorm | None,
    input_scale: Tensor,
) -> Tensor:
    """Return what `to_integers` adds to each channel by rounding the folded bias."""
    folded = _folded_bias(bias, norm, channels, input_scale)
    step = _weight_scale(quantize, norm, folded, input_scale) * input_scale
    return torch.round(folded / step) * step - folded


def _gain(norm: BatchNorm) -> Tensor:
    assert norm.running_var is not None
    (variance,) = as_first_read(norm, norm.running_var)
    variance = variance.to(torch.promote_types(variance.dtype, torch.float32))
    gain = torch.rsqrt(variance + norm.eps)
    return gain if norm.weight is None else gain * norm.weight.detach()


def _folded_bias(
    bias: Tensor | None, norm: BatchNorm | None, channels: int, like: Tensor
) -> Tensor:
    folded = like.new_zeros(channels) if bias is None else bias.to(like.dtype)
    if norm is None:
        return folded
    assert norm.running_mean is not None
    folded = (folded - norm.running_mean) * _gain(norm)
    return folded if norm.bias is None else folded + norm.bias


def _weight_scale(
    quantize: FakeQuantize, norm: BatchNorm | None, folded_bias: Tensor, input_scale: Tensor
) -> Tensor:
    """Return the folded weight's scale, raised wherever the bias would overflow int32.

    That coarsens only weights whose step is worth under 2^-30 of the bias.
    """
    floor = (folded_bias.abs() / input_scale / _BIAS_LIMIT).clamp(min=MIN_SCALE)
    if not quantize.per_channel:
        return quantize.scale.maximum(floor.max())
    return floor.maximum(quantize.scale if norm is None else quantize.scale * _gain(norm).abs())
