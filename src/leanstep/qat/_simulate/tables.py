"""Embedding tables, quantized by row.

A row is `low + scale * k`, with `low` and `scale` taken from that row's own extremes. So there
is no state to calibrate or to keep up to date, and a lookup costs only the rows that it reads.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.grid import UNBOUNDED, Grid, from_groups, snap, to_groups
from leanstep.qat._simulate.state import Quantizer

_ROWS_AT_ONCE = 1 << 16


class Rows(NamedTuple):
    integers: Tensor
    scale: Tensor
    low: Tensor

    def values(self) -> Tensor:
        return self.integers * self.scale + self.low


def encode(rows: Tensor, bits: int) -> Rows:
    """Quantize along the last dimension. A constant row comes out exact."""
    rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
    low, steps = rows.amin(-1, keepdim=True), 2**bits - 1
    scale = (rows.amax(-1, keepdim=True) - low) / steps
    integers = (rows - low).div_(scale.where(scale > 0, 1)).round_().clamp_max_(steps)
    return Rows(integers, scale, low)


@torch.no_grad()
def pack(table: Tensor, bits: int) -> Rows:
    """Encode a table as bytes. At 4 bits, a row's second half is in the high nibbles."""
    parts = []
    for block in table.detach().split(_ROWS_AT_ONCE):
        integers, scale, low = encode(block, bits)
        if bits == 4:
            first, second = F.pad(integers, (0, table.shape[1] % 2)).chunk(2, dim=1)
            integers = first + 16 * second
        parts.append((integers.to(torch.uint8), scale, low))
    return Rows(*(torch.cat(column) for column in zip(*parts, strict=True)))


def unpack(packed: Rows, ids: Tensor, width: int, bits: int) -> Tensor:
    """Gather rows of a packed table, and dequantize those alone."""
    integers, scale, low = (F.embedding(ids, part) for part in packed)
    integers = integers.float()
    if bits == 4:
        second = torch.floor(integers / 16)
        integers = torch.cat([integers - 16 * second, second], dim=-1)[..., :width]
    return Rows(integers, scale, low).values()


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, bits: int) -> Tensor:
        return encode(rows, bits).values().to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class RowFakeQuantize(Quantizer):
    """Rounds the rows that a lookup returned."""

    def forward(self, rows: Tensor) -> Tensor:
        return _StraightThrough.apply(rows, self.bits) if self._rounds() else rows


def round_as_layer(
    quantize: FakeQuantize, group_size: int | None, rows: Tensor, ids: Tensor
) -> Tensor:
    """Round the rows `ids` of a table as the layer that it is tied to rounds its weight."""
    grid, groups = quantize._grid(), to_groups(rows.reshape(-1, rows.shape[-1]), group_size)
    if quantize.per_channel:
        in_a_row = math.ceil(rows.shape[-1] / groups.shape[1])
        grid = Grid(*(part.view(-1, in_a_row)[ids.flatten()].flatten() for part in grid))
    rounded = snap(groups, grid, UNBOUNDED, may_clip=True, inplace=False)
    return from_groups(rounded, rows.shape[-1], group_size).reshape(rows.shape)


def rounded_bags(
    rounding: Callable[[Tensor, Tensor], Tensor], input: Tensor, weight: Tensor, **options: Any
) -> Tensor:
    """Do `F.embedding_bag` as a lookup, `rounding(rows, ids)`, and a reduction of the result."""
    names = ("max_norm", "norm_type", "scale_grad_by_freq", "sparse", "padding_idx")
    lookup = {name: options.pop(name) for name in names}
    ids = input.flatten()
    rows = rounding(F.embedding(ids, weight, **lookup), ids)
    places = torch.arange(len(rows), dtype=input.dtype, device=input.device).view(input.shape)
    if lookup["padding_idx"] is not None:
        options["padding_idx"] = len(rows)
        places = places.masked_fill(input == lookup["padding_idx"] % weight.shape[0], len(rows))
        rows = F.pad(rows, (0, 0, 0, 1))
    return F.embedding_bag(places, rows, **options)


def is_collection(module: nn.Module) -> bool:
    """Recognise `leanstep.nn.EmbeddingCollection`, which does plain lookups in its parameters."""
    return all(hasattr(type(module), name) for name in ("from_modules", "table"))


def is_keyed(module: nn.Module) -> bool:
    """Recognise `leanstep.nn.DynamicEmbedding` and its bag, which first map ids to rows.

    A sharded one holds only some of the rows, so it stays in float.
    """
    keyed = all(hasattr(type(module), name) for name in ("ids", "remove", "prefetch"))
    return keyed and not is_sharded(module)


def is_sharded(module: nn.Module) -> bool:
    """Recognise `leanstep.distributed`'s sharded tables, by their public names or its mark."""
    ours = (kind for kind in type(module).__mro__ if kind.__module__.startswith("leanstep."))
    is_cut = "_leanstep_cut_tables" in vars(module)
    return is_cut or any(kind.__name__.startswith("Sharded") for kind in ours)
