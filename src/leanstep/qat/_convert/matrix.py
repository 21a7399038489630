"""A layer's weight that is stored as integers, and its product with an integer input."""

from typing import Any, Self, final

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep.qat._convert.weight import IntegerWeight, Layout, aten
from leanstep.qat._simulate.grid import Grid, from_groups, to_groups

# Elsewhere torch multiplies int8 matrices in a plain loop, which is slower than floats.
HAS_INTEGER_PRODUCT = bool(torch.cpu.get_capabilities().get("avx512_vnni"))


@final
class IntegerMatrix(IntegerWeight):
    """A row of signed integers for each output channel, and a scale for each row or group.

    At 4 bits and below, a row's second half is in the high nibbles.
    """

    parts = ("integers", "scale")
    integers: Tensor
    scale: Tensor

    @classmethod
    def encode(cls, integers: Tensor, scale: Tensor, like: Tensor, layout: Layout) -> Self:
        """Store a matrix of int8, with a scale for each row or for each group."""
        if layout.bits <= 4:
            first, second = F.pad(integers, (0, integers.shape[1] % 2)).chunk(2, dim=1)
            integers = (first & 15) | (second << 4)
        stored = {"integers": integers, "scale": scale.float().reshape(len(integers), -1)}
        return cls({k: x.contiguous() for k, x in stored.items()}, like.shape, like.dtype, layout)

    @classmethod
    def empty(cls, like: Tensor, layout: Layout) -> Self:
        rows = like.shape[layout.transposed]
        width = like.numel() // rows
        integers = torch.empty(rows, width, dtype=torch.int8, device=like.device)
        scale = integers.new_empty(
            rows, -(-width // (layout.group_size or width)), dtype=torch.float
        )
        return cls.encode(integers, scale, like, layout)

    def _unpacked(self, integers: Tensor) -> Tensor:
        if self.layout_.bits > 4:
            return integers
        width = self.numel() // self.scale.shape[0]
        return torch.cat([(integers << 4) >> 4, integers >> 4], dim=1)[:, :width]

    def _scaled(self, integers: Tensor, scale: Tensor) -> Tensor:
        integers, size = self._unpacked(integers).float(), self.layout_.group_size or None
        groups = to_groups(integers, size).mul_(scale.view(-1, 1))
        return from_groups(groups, integers.shape[1], size).to(self.dtype)

    def gather(self, ids: Tensor) -> Tensor:
        rows = self._scaled(*(F.embedding(ids.flatten(), x) for x in (self.integers, self.scale)))
        return rows.reshape(*ids.shape, rows.shape[1])

    def floats(self) -> Tensor:
        rows = self._scaled(self.integers, self.scale).contiguous()
        return rows.t() if self.layout_.transposed else rows.view(self.shape)

    def shortcut(self, func: Any, args: Any) -> Any:
        """Also keep the integers through a transpose, and through attention's split in three."""
        layout = self.layout_
        if self.dim() == 2 and _is_transpose(func, args):
            flipped = layout._replace(transposed=1 - layout.transposed)
            return self._like(self.stored(), self.shape[::-1], self.dtype, flipped)
        if func is aten.split.Tensor and args[2:] in ((), (0,)) and not layout.transposed:
            pairs = zip(self.integers.split(args[1]), self.scale.split(args[1]), strict=True)
            return [
                self._like(
                    {"integers": x, "scale": s}, (len(x), *self.shape[1:]), self.dtype, layout
                )
                for x, s in pairs
            ]
        return super().shortcut(func, args)


def _is_transpose(func: Any, args: Any) -> bool:
    if func is aten.transpose.int:
        return (args[1] - args[2]) % 2 == 1
    return func is aten.t.default or (func is aten.permute.default and args[1][0] % 2 == 1)


def multiply(x: Tensor, grid: Grid, weight: IntegerMatrix, bias: Tensor | None) -> Tensor:
    """Return `F.linear` of `x`, rounded onto a grid for all of it or for each token, in int32."""
    matrix = weight.integers
    if weight.layout_.bits <= 4:
        matrix = weight._unpacked(matrix)
    steps = grid.integers(x.float())
    centre = grid.first + 128  # Less this, the input fits in int8.
    # A last row of ones gives the sum of each channel's weights, by which the centre is put back.
    tokens = F.pad(steps.sub_(centre).to(torch.int8).flatten(0, -2), (0, 0, 0, 1), value=1)
    products = torch._int_mm(tokens, matrix.t())
    sums = products[:-1].view(*x.shape[:-1], matrix.shape[0]).addcmul_(centre.int(), products[-1])
    output = sums.float().mul_(grid.scale * weight.scale.view(-1))
    return (output if bias is None else output.add_(bias)).to(x.dtype)
