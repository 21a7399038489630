"""What stands in for a dynamic table in a converted model."""

from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from leanstep.qat._convert import search
from leanstep.qat._convert.rows import ROWS_AT_ONCE, IntegerRows
from leanstep.qat._convert.weight import Layout


@final
class KeyedTable(nn.Module):
    """A fixed set of ids, as ascending `keys`. Row 0 is zeros, and row `i + 1` is key `i`'s.

    It is called as the dynamic table was, which had a `mode` if it was a bag.
    """

    keys: Tensor
    directory: Tensor

    def __init__(self, table: Any, bits: int | None) -> None:
        super().__init__()
        self.embedding_dim, self.padding_idx = table.embedding_dim, table.padding_idx
        self.mode: str | None = getattr(table, "mode", None)
        keys = search.keys_of(table.ids()).sort().values
        zeros = torch.zeros(1, self.embedding_dim, dtype=table.weight.dtype, device="cpu")
        like = zeros.expand(len(keys) + 1, -1)
        weight = like.clone() if bits is None else IntegerRows.empty(like, Layout(bits))

        def put(places: Any, rows: Tensor) -> None:
            if isinstance(weight, IntegerRows):
                weight.rows[places] = IntegerRows.encode(rows, weight.layout_.bits)
            else:
                weight[places] = rows

        put(slice(1), zeros)
        for ids, rows in table.items(ROWS_AT_ONCE):
            put(torch.searchsorted(keys, search.keys_of(ids.cpu())) + 1, rows.cpu())
        self.register_buffer("keys", keys)
        self.register_buffer("directory", search.directory_of(keys), persistent=False)
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.to(table._device)

    @property
    def _device(self) -> torch.device:
        return self.keys.device

    def set_keys(self, keys: Tensor) -> None:
        self.keys = keys.to(self._device, torch.int64, copy=True).contiguous()
        self.directory = search.directory_of(self.keys)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        if input.is_floating_point() or input.dtype is torch.bool:
            raise TypeError(f"KeyedTable: the ids are {input.dtype}. Pass a tensor of integers.")
        ids = input.to(self._device, torch.int64).contiguous()
        rows = search.find(self.keys, self.directory, ids)
        if self.mode is None:
            return F.embedding(rows, self.weight)
        options: dict[str, Any] = {"mode": self.mode, "per_sample_weights": per_sample_weights}
        if self.padding_idx is not None:
            # An unknown id counts in its bag and the padding doesn't, so they can't share row 0.
            places = torch.arange(1, ids.numel() + 1, device=ids.device).view(ids.shape)
            found = F.embedding(F.pad(rows.flatten(), (1, 0)), self.weight)
            places = places * (ids != self.padding_idx)
            return F.embedding_bag(places, found, offsets, padding_idx=0, **options)
        return F.embedding_bag(rows, self.weight, offsets, **options)

    def extra_repr(self) -> str:
        return f"{len(self.keys)} ids, {self.embedding_dim}, mode={self.mode!r}"
