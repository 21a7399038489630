"""Lookups as ONNX operators. Only the rows that are gathered are dequantized."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep.qat._export.lower_layers import op
from leanstep.qat._simulate.grid import from_groups, to_groups

_LOWEST = torch.finfo(torch.float32).min


def float_rows(given: dict[str, Any], ids: Tensor) -> Tensor:
    """Gather rows of a table that is left in float, given the lookup's arguments."""
    rows = F.embedding(ids, given["weight"])
    if given["max_norm"] is None:
        return rows
    norms = torch.linalg.vector_norm(rows, given["norm_type"], -1, keepdim=True)
    return rows * (given["max_norm"] / norms).clamp(max=1)


def tied_rows(layer: dict[str, Tensor], group_size: int | None, ids: Tensor) -> Tensor:
    """Gather rows from the constants of the linear layer that a table is tied to."""
    integers, scale = layer["integers"], layer["scale"]
    rows = F.embedding(ids, integers).float() - (128 if integers.dtype == torch.uint8 else 0)
    rows = rows * layer["gain"] if "gain" in layer else rows
    if scale.dim() == 0:
        return rows * scale
    if group_size is None:
        return rows * F.embedding(ids, scale.unsqueeze(1))
    width = integers.shape[1]
    groups = to_groups(rows.reshape(-1, width), group_size)
    scales = F.embedding(ids, scale).reshape(-1, 1)
    return from_groups(groups * scales, width, group_size).reshape(rows.shape)


def find_rows(known: Tensor, ids: Tensor) -> Tensor:
    """Return each id's position among the sorted `known`, or else `len(known)`.

    ONNX has no search, so this is a binary one, unrolled.
    """
    count, flat = len(known), ids.flatten()
    position = torch.zeros_like(flat)
    for bit in reversed(range((count - 1).bit_length())):
        further = (position + 2**bit).clamp(max=count - 1)
        position = further.where(known.index_select(0, further) <= flat, position)
    return position.where(known.index_select(0, position) == flat, count).reshape(ids.shape)


def keyed_arguments(
    module: Any,
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
) -> dict[str, Any]:
    """Spell a call of a keyed table as the arguments of `F.embedding` or `F.embedding_bag`."""
    if not hasattr(module, "mode"):
        return {"input": input}
    bags = {"mode": module.mode, "offsets": offsets, "per_sample_weights": per_sample_weights}
    return {"input": input, "padding_idx": module.padding_idx, "include_last_offset": False, **bags}


def look_up(given: dict[str, Any], gather: Callable[[Tensor], Tensor]) -> Tensor:
    """Do a lookup, given its arguments and `gather(ids)` for the table's rows."""
    ids = given["input"]
    rows = gather(ids)
    if "mode" not in given:
        return rows
    if given["per_sample_weights"] is not None:
        rows = rows * given["per_sample_weights"].unsqueeze(-1)
    counts = torch.ones_like(rows[..., :1])
    if (padding := given["padding_idx"]) is not None:
        padding = (
            padding % given["weight"].shape[0] if "weight" in given else padding
        )  # or a raw id
        counts = (ids != padding).unsqueeze(-1).float()
        rows = rows.where(counts > 0, _LOWEST if given["mode"] == "max" else 0.0)
    if ids.dim() == 2:
        total, counts = rows.amax(1) if given["mode"] == "max" else rows.sum(1), counts.sum(1)
    else:
        total, counts = _reduce_bags(rows, counts, given["offsets"].long(), given["mode"])
        if given["include_last_offset"]:
            total, counts = total[:-1], counts[:-1]
    if given["mode"] == "max":
        return total.where(counts > 0, 0.0)
    return total / counts.clamp(min=1) if given["mode"] == "mean" else total


def _reduce_bags(rows: Tensor, counts: Tensor, offsets: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Reduce bags of any length with a scatter, where torch's exporter writes a slow Loop."""
    # Offsets start at 0 and never fall. Any that doesn't goes past the end, where it is refused.
    before = torch.cat([offsets.new_zeros(1), offsets])[:-1]
    first = torch.arange(offsets.shape[0]) == 0
    sound = (offsets >= before) & (offsets <= rows.shape[0]) & ~(first & (offsets != 0))
    places = offsets.where(sound, rows.shape[0] + 1)
    starts = offsets.new_zeros(rows.shape[0] + 1).scatter_add(0, places, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:-1] - 1).unsqueeze(1)

    def scatter(values: Tensor, start: float, reduction: str) -> Tensor:
        out = values.new_full((offsets.shape[0], values.shape[1]), start)
        inputs = [out, bags.expand_as(values), values]
        return op("ScatterElements", inputs, out.dtype, out.shape, axis=0, reduction=reduction)

    total = scatter(rows, _LOWEST, "max") if mode == "max" else scatter(rows, 0.0, "add")
    return total, scatter(counts, 0.0, "add")
