"""The integer grid that covers a range, and rounding onto it with a straight-through gradient."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from leanstep.qat._simulate import kernels

# The step of an all-zero tensor. The product of two such steps is still a normal float32.
MIN_SCALE = 2.0**-40

Bounds = tuple[float, float]
UNBOUNDED: Bounds = (-math.inf, math.inf)


class Grid(NamedTuple):
    """The values `scale * k`, for the integers `k` from `first` to `last`, which include 0."""

    scale: Tensor
    first: Tensor
    last: Tensor

    def within(self, bounds: Bounds) -> "Grid":
        """Return the part of the grid that values clamped to `bounds` can reach."""
        if bounds == UNBOUNDED:
            return self
        low, high = (torch.round(bound / self.scale.detach()) for bound in bounds)
        return Grid(self.scale, self.first.maximum(low), self.last.minimum(high))

    def along_rows_of(self, x: Tensor) -> "Grid":
        return Grid(*(along_rows(part, x) for part in self)) if self.scale.dim() else self

    def integers(self, x: Tensor) -> Tensor:
        """Return the `k` nearest to each element, as floats."""
        return (x / self.scale).round_().clamp_(min=self.first).clamp_(max=self.last)


def along_rows(values: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each channel so that they broadcast over `x`."""
    return values.reshape(-1, *[1] * (x.dim() - 1))


def to_groups(matrix: Tensor, size: int | None) -> Tensor:
    """Cut each row into groups, padding the last with zeros, and make each group a channel."""
    if size is None:
        return matrix
    padding = -matrix.shape[1] % size
    return (F.pad(matrix, (0, padding)) if padding else matrix).reshape(-1, size)


def from_groups(groups: Tensor, width: int, size: int | None) -> Tensor:
    """Undo `to_groups` for a matrix of this width."""
    if size is None:
        return groups
    padding = -width % size
    matrix = groups.reshape(-1, width + padding)
    return matrix[:, :width] if padding else matrix


def cover(low: Tensor, high: Tensor, bits: int, symmetric: bool) -> Grid:
    """Return the grid that spans [low, high] and holds zero exactly.

    A symmetric grid gives up its most negative integer, so that negating a tensor negates its
    integers. That is what lets a negative batch-norm gamma fold.
    """
    dtype = torch.promote_types(low.dtype, torch.float32)
    low, high = low.to(dtype).clamp(max=0), high.to(dtype).clamp(min=0)
    if symmetric:
        steps = 2 ** (bits - 1) - 1
        last = torch.full_like(high, steps)
        return Grid((high.maximum(-low) / steps).clamp_(min=MIN_SCALE), -last, last)
    steps = 2**bits - 1
    scale = (high / steps - low / steps).clamp_(min=MIN_SCALE)
    first = torch.round(low / scale)
    return Grid(scale, first, first + steps)


def snap(x: Tensor, grid: Grid, bounds: Bounds, *, may_clip: bool, inplace: bool) -> Tensor:
    """Clamp `x` to `bounds` and round it onto the grid.

    The gradient of `x` passes wherever nothing was clipped. The gradient of the scale is that of
    Esser et al., "Learned Step Size Quantization" (2020). With `may_clip=False` the caller vouches
    that the grid spans `x`, that there are no bounds and that the scale isn't learned.
    """
    grid = grid.along_rows_of(x)
    if is_compiling():  # The graph would hold `Snap.forward`'s in-place tricks.
        rounded = grid.within(bounds).integers(x.to(grid.scale.dtype)) * grid.scale
        return x.copy_(rounded) if inplace else rounded.to(x.dtype)
    scale, grid, slope = grid.scale, grid._replace(scale=grid.scale.detach()), None
    ends = _unclipped(grid, bounds, x.dtype) if may_clip else ()
    if may_clip and scale.requires_grad and torch.is_grad_enabled():
        slope = _slope(x.detach().to(ends[0].dtype) / grid.scale, grid, bounds, ends)
    return Snap.apply(x, scale, ends, slope, inplace)


class Snap(torch.autograd.Function):
    """Rounds `x` to multiples of `scale`, within any `ends` from `_unclipped`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        ends: tuple[Tensor, ...],
        slope: Tensor | None,
        inplace: bool,
    ) -> Tensor:
        ctx.scale_shape = scale.shape
        if kernels.can_take(x, scale, *ends):
            rounded, passes = kernels.round_to_steps(x, scale, *ends, inplace=inplace)
        else:
            rounded, passes = _round_to_steps(x, scale, ends, inplace, ctx.needs_input_grad[0])
        ctx.save_for_backward(passes, slope)
        if inplace:
            ctx.mark_dirty(x)
        return rounded

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        passes, slope = ctx.saved_tensors
        of_x = grad if passes is None else _masked(grad, passes)
        of_scale = None if slope is None else (grad * slope).sum_to_size(ctx.scale_shape)
        return of_x, of_scale, None, None, None


def _in_steps(bounds: Bounds, scale: Tensor) -> list[Any]:
    return [bound if bound in (0, *UNBOUNDED) else bound / scale for bound in bounds]


def _unclipped(grid: Grid, bounds: Bounds, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Return the least and the greatest number of steps that neither grid nor bounds clip."""
    low, high = grid.first - 0.5, grid.last + 0.5
    if bounds != UNBOUNDED:
        least, most = _in_steps(bounds, grid.scale)
        low, high = low.clamp(min=least), high.clamp(max=most)
    dtype = torch.promote_types(dtype, grid.scale.dtype)
    low, high = low.to(dtype), high.to(dtype)
    return low.nextafter(high), high.nextafter(low)  # The interval is open.


def _slope(steps: Tensor, grid: Grid, bounds: Bounds, ends: tuple[Tensor, ...]) -> Tensor:
    """Return the derivative of the rounded values by the scale."""
    least, most = _in_steps(bounds, grid.scale)
    bounded = steps.clamp(min=least).clamp_(max=most)
    on_grid = (bounded > grid.first - 0.5) & (bounded < grid.last + 0.5)
    return steps.clamp_(min=ends[0]).clamp_(max=ends[1]).round_() - bounded.where(on_grid, 0)


def _round_to_steps(
    x: Tensor, scale: Tensor, ends: tuple[Tensor, ...], inplace: bool, wants_mask: bool
) -> tuple[Tensor, Tensor | None]:
    """Do `kernels.round_to_steps` with torch's operators, for any device and precision."""
    steps, passes = x.to(torch.promote_types(x.dtype, scale.dtype)), None
    steps = steps.div_(scale) if inplace or steps is not x else steps / scale
    if ends:
        # On a CPU, neither a clamp between two tensors nor a comparison into bool is vectorised.
        raw, steps = steps, steps.clamp(min=ends[0]).clamp_(max=ends[1])
        passes = raw.eq_(steps).to(torch.int8) if wants_mask else None
    steps.round_()
    return torch.mul(steps, scale, out=x) if inplace else steps.mul_(scale).to(x.dtype), passes


def _masked(grad: Tensor, passes: Tensor) -> Tensor:
    second_order = torch.is_grad_enabled()  # Autograd can't see into the loop.
    if not second_order and kernels.can_take(grad) and grad.stride() == passes.stride():
        return kernels.masked(grad, passes)
    return passes.to(grad.dtype).mul_(grad)
