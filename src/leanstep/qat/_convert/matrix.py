"""A layer's weight that is stored as integers."""

from typing import Any, Self, final

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep.qat._convert.weight import IntegerWeight, Layout, aten
from leanstep.qat._simulate.grid import from_groups, to_groups


@final
class IntegerMatrix(IntegerWeight):
    """The weight `integers * scale * gain`.

    Attributes:
        integers: A row of int8 for each output channel. At 4 bits, a row's second half
            is in the high nibbles.
        scale: A number for each row, or for each of its groups.
        gain: For each smoothed layer, what it multiplies its input's channels by.
        correction: What the smoothed layers add to their biases.
    """

    parts = ("integers", "scale", "gain", "correction")
    integers: Tensor
    scale: Tensor
    gain: Tensor
    correction: Tensor

    @classmethod
    def encode(cls, like: Tensor, layout: Layout, integers: Tensor, *floats: Tensor) -> Self:
        """Store the `parts` for a weight of this shape and dtype. The floats may be flat."""
        rows, width = integers.shape
        if layout.bits == 4:
            first, second = F.pad(integers, (0, width % 2)).chunk(2, dim=1)
            integers = (first & 15) | (second << 4)
        scale, gain, correction = (x.float().contiguous() for x in floats)
        parts = integers.contiguous(), scale.view(rows, -1), gain.view(-1, width), correction
        return cls(dict(zip(cls.parts, parts, strict=True)), like.shape, like.dtype, layout)

    @classmethod
    def empty(cls, like: Tensor, layout: Layout) -> Self:
        rows = like.shape[layout.transposed]
        width = like.numel() // rows
        groups = -(-width // (layout.group_size or width))
        sizes = rows * groups, layout.gains * width, rows if layout.gains else 0
        integers = like.new_empty(rows, width, dtype=torch.int8)
        return cls.encode(like, layout, integers, *map(like.new_empty, sizes))

    def unpacked(self, integers: Tensor) -> Tensor:
        if self.layout_.bits == 8:
            return integers
        return torch.cat([(integers << 4) >> 4, integers >> 4], dim=1)[:, : self.gain.shape[1]]

    def _scaled(self, integers: Tensor, scale: Tensor) -> Tensor:
        integers, size = self.unpacked(integers).float(), self.layout_.group_size or None
        groups = to_groups(integers, size).mul_(scale.view(-1, 1))
        return from_groups(groups, integers.shape[1], size).contiguous()

    def rows_at(self, ids: Tensor) -> Tensor:
        flat, gains = ids.flatten(), self.layout_.gains
        rows = self._scaled(F.embedding(flat, self.integers), F.embedding(flat, self.scale))
        if gains:
            rows *= self.gain if gains == 1 else self.gain[flat * gains // self.shape[0]]
        return rows.view(*ids.shape, rows.shape[1]).to(self.dtype)

    def floats(self) -> Tensor:
        rows = self._scaled(self.integers, self.scale)
        if self.layout_.gains:
            rows.unflatten(0, (self.layout_.gains, -1)).mul_(self.gain[:, None])
        return (rows.t() if self.layout_.transposed else rows.view(self.shape)).to(self.dtype)

    def shortcut(self, func: Any, args: Any) -> Any:
        """Also keep the integers through a transpose, and through attention's split in three."""
        layout = self.layout_
        if self.dim() == 2 and _is_transpose(func, args):
            flipped = layout._replace(transposed=1 - layout.transposed)
            return self._like(self.stored(), self.shape[::-1], self.dtype, flipped)
        is_split = func is aten.split.Tensor and args[2:] in ((), (0,)) and not layout.transposed
        if is_split and 3 * args[1] == self.shape[0] and layout.gains in (0, 3):
            shape, layout = (args[1], *self.shape[1:]), layout._replace(gains=layout.gains // 3)
            thirds = ({k: x.tensor_split(3)[i] for k, x in self.stored().items()} for i in range(3))
            return [self._like(stored, shape, self.dtype, layout) for stored in thirds]
        return super().shortcut(func, args)


def _is_transpose(func: Any, args: Any) -> bool:
    if func is aten.transpose.int:
        return (args[1] - args[2]) % 2 == 1
    return func is aten.t.default or (func is aten.permute.default and args[1][0] % 2 == 1)
