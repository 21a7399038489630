"""Bags of ids: checks that find what torch would refuse only later or never, and their padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._rows import ID_DTYPES

_MODES = ("sum", "mean", "max")


def check_mode(caller: str, mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"{caller}: mode={mode!r} is not one of {_MODES}.")


def are_bad(edges: Tensor) -> Tensor:
    """Tell whether offsets fall or don't start at 0. The number of ids ends each row of them."""
    return (edges[..., 0] != 0) | (edges[..., 1:] < edges[..., :-1]).any(-1)


def edges_of(offsets: Tensor, count: int) -> Tensor:
    return F.pad(offsets, (0, 1), value=count)


def without_padding(
    padding: int, ids: Tensor, offsets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Take an id out of bags whose offsets have been checked."""
    kept = ids != padding
    offsets = F.pad(kept.flatten().cumsum(0), (1, 0))[offsets]
    return ids[kept], offsets, None if weights is None else weights[kept]


def places_in_copy(ids: Tensor, padding: int | None) -> Tensor:
    """Number 1-d ids in a small table that has a row for each, and then one for the padding."""
    places = torch.arange(count := ids.shape[0], dtype=ids.dtype, device=ids.device)
    return places if padding is None else places.masked_fill(ids == padding, count)


def check_bags(
    caller: str,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    dtype: torch.dtype,
    include_last_offset: bool = False,
) -> None:
    """Check what `nn.EmbeddingBag` is called with, but for the ids' values and type."""
    for name, given in (("offsets", offsets), ("per_sample_weights", weights)):
        if not isinstance(given, Tensor | None):
            raise TypeError(f"{caller}: {name} must be a tensor, not {type(given).__name__}.")
    if ids.dim() != (2 if offsets is None else 1) or (offsets is None and not ids.shape[1]):
        raise ValueError(
            f"{caller}: got ids of shape {tuple(ids.shape)} "
            f"{'without' if offsets is None else 'with'} offsets. Pass 1-d ids with offsets, "
            "or 2-d ids, a bag of one or more to a row, without."
        )
    if offsets is not None:
        if offsets.dim() != 1 or offsets.dtype not in ID_DTYPES or offsets.device != ids.device:
            raise ValueError(
                f"{caller}: offsets must be 1-d, int32 or int64, and on {ids.device}, but are "
                f"{offsets.dim()}-d, {offsets.dtype} and on {offsets.device}."
            )
        ends_early = include_last_offset and offsets[-1:].tolist() != [len(ids)]
        if ends_early or are_bad(edges_of(offsets, len(ids))):
            raise ValueError(
                f"{caller}: offsets must start at 0, never fall, and end "
                f"{'at' if include_last_offset else 'within'} the {len(ids)} ids, but are "
                f"{offsets}."
            )
    if weights is not None and (
        mode != "sum"
        or (weights.shape, weights.device) != (ids.shape, ids.device)
        or weights.dtype != dtype
    ):
        raise ValueError(
            f"{caller}: per_sample_weights need mode='sum', the ids' shape {tuple(ids.shape)} "
            f"and the table's dtype and device, but the mode is {mode!r} and they are "
            f"{tuple(weights.shape)}, {weights.dtype} and on {weights.device}."
        )
