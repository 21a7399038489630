"""A table that is stored as integer rows."""

from typing import Any, Self, final

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._torch.quantizing import assert_true, is_plain_memory
from leanstep.qat._convert import nibbles
from leanstep.qat._convert.weight import BagOptions, IntegerWeight, Layout, aten
from leanstep.qat._simulate.tables import Rows, pack, unpack

ROWS_AT_ONCE = 2**14

# FBGEMM's kernel, which torch ships. It takes plain bytes, and none of the deprecated dtypes.
_sum_byte_bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default


@final
class IntegerRows(IntegerWeight):
    """Each row is one run of bytes: its integers, and then its scale and offset as float32."""

    parts = ("rows",)
    rows: Tensor

    @staticmethod
    def encode(block: Tensor, bits: int) -> Tensor:
        integers, scale, low = pack(block, bits)
        return torch.cat([integers, torch.cat([scale, low], 1).float().view(torch.uint8)], 1)

    @classmethod
    def empty(cls, like: Tensor, layout: Layout) -> Self:
        shape = like.shape
        size = (shape[1] * layout.bits + 7) // 8 + 8
        rows = torch.empty(shape[0], size, dtype=torch.uint8, device=like.device)
        return cls({"rows": rows}, shape, like.dtype, layout)

    def rows_at(self, ids: Tensor) -> Tensor:
        if self.rows.is_cpu:
            flat = ids if ids.dim() == 1 else ids.reshape(-1)
            found = self.sum_bags(flat, torch.arange(flat.numel(), device="cpu"), None)
            return found if ids.dim() == 1 else found.view(*ids.shape, found.shape[1])
        found = F.embedding(ids.flatten(), self.rows)
        ends = found[:, -8:].flatten().clone().view(torch.float32).view(-1, 2)
        packed, places = Rows(found[:, :-8], *ends.chunk(2, 1)), torch.arange(len(found))
        places = places.to(ids.device).view(ids.shape)
        return unpack(packed, places, self.shape[1], self.layout_.bits).to(self.dtype)

    def _pool(self, func: Any, ids: Tensor, offsets: Tensor, *options: Any) -> Any:
        _, mode, _, weights, include_last_offset, padding = BagOptions(*options)
        if (
            mode == 2 or not self.is_cpu or func is aten._embedding_bag.default
        ):  # It has a gradient.
            return super()._pool(func, ids, offsets, *options)
        offsets = offsets[:-1] if include_last_offset else offsets
        assert_true(~offsets[:1].any(), "embedding_bag: the first offset must be 0")
        if padding >= 0:
            weights = ids != padding if weights is None else weights * (ids != padding)
        return self.pool(ids, offsets, mode == 1, weights), *(ids.new_empty(0) for _ in range(3))

    def pool(self, ids: Tensor, offsets: Tensor, is_mean: bool, weights: Tensor | None) -> Tensor:
        """Return the sum or the mean of each bag. A mean's `weights` mark the ids that count."""
        sums = self.sum_bags(ids, offsets, weights)
        if not is_mean:
            return sums
        edges = F.pad(offsets.long(), (0, 1), value=ids.shape[0])
        edges = edges if weights is None else F.pad(weights.cumsum(0), (1, 0))[edges]
        return sums.div_(edges.diff().clamp_(min=1)[:, None])

    def sum_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """On the CPU, sum the rows of each run of `ids` from its offset on."""
        ids, offsets = _as_int64(ids), _as_int64(offsets)
        weights = None if weights is None else weights.to("cpu", torch.float32).contiguous()
        if self.layout_.bits == 8:
            sums = _sum_byte_bags(self.rows, ids, offsets, False, 0, False, weights)
        else:
            is_real = is_plain_memory(self.rows) and is_plain_memory(ids)
            run: Any = nibbles.sum_bags if is_real else nibbles.sum_bags_op
            sums = run(self.rows, ids, offsets, weights)
            sums = sums[:, :-1].contiguous() if self.shape[1] % 2 else sums
        return sums if self.dtype is torch.float32 else sums.to(self.dtype)


def _as_int64(x: Tensor) -> Tensor:
    if x.dtype is torch.int64 and x.is_cpu:
        return x.contiguous()
    if x.dtype is not torch.int32 or not x.is_cpu:
        raise TypeError(
            f"A table on the CPU got ids or offsets of {x.dtype} on {x.device}. Pass int64 or "
            "int32 on the CPU."
        )
    return x.long().contiguous()
