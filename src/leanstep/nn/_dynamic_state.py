"""A dynamic table's part of a state dict.

| key | shape | holds |
| --- | --- | --- |
| `weight` | (n, width) | the rows of the admitted ids |
| `ids` | (n,) | those ids |
| `last_used` | (n,) | the clock at each one's last training lookup |
| `clock` | () | steps times 2^24, plus the training lookups since the last step |
| `waiting` | (m, 3) | the id, count and time of each id that is yet to be admitted |

All but `weight` are int64. The last three may be missing, as when rows come from elsewhere.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from leanstep._interrupts import Uninterrupted
from leanstep._tables.lock import LOCK
from leanstep.nn._hashed_index import block_length

if TYPE_CHECKING:
    from leanstep.nn._dynamic_table import DynamicTable

KEYS = ("weight", "ids", "last_used", "clock", "waiting")


def export(table: "DynamicTable") -> dict[str, Tensor]:
    with LOCK, torch.no_grad():
        rows = table._live_rows()
        ids, last_used = table._keys(rows)
        weight = table._read(rows)
        return {"weight": weight, "ids": ids, "last_used": last_used, **table._rest()}


def load(table: "DynamicTable", saved: dict[str, Any]) -> None:
    """Replace a table's contents, or raise `ValueError`. Ids that stay keep their state."""
    saved = _completed(saved, table.embedding_dim)
    ids, times = saved["ids"].cpu(), saved["last_used"].cpu()
    own = table._owns(ids).nonzero()[:, 0]
    with Uninterrupted(LOCK), torch.no_grad():
        table._index.reserve(table.weight, len(own) + 1)
        table._clear(keep=ids[own])
        for part in own.split(block_length(table.weight)):
            rows = table._place(ids[part], times[part])
            table.weight[rows] = saved["weight"][part].to("cpu", table.weight.dtype)
        table._set_rest(saved)
        table._trim()


def _completed(saved: dict[str, Any], width: int) -> dict[str, Tensor]:
    for name, value in saved.items():
        if not isinstance(value, Tensor) or (name != "weight" and value.dtype != torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{name!r} must be a tensor, of int64 but for 'weight', not {found}.")
    if "weight" not in saved or "ids" not in saved:
        raise ValueError(
            f"the state dict has only {list(saved)}. It needs both 'weight' and 'ids', which says "
            "whose rows those are."
        )
    ids = saved["ids"]
    saved = {"last_used": torch.ones_like(ids), "waiting": ids.new_empty(0, 3), **saved}
    count, waiting = ids.numel(), saved["waiting"]
    shapes = {"weight": (count, width), "ids": (count,), "last_used": (count,), "clock": ()}
    for name, shape in (shapes | {"waiting": (waiting.numel() // 3, 3)}).items():
        if name in saved and saved[name].shape != shape:
            raise ValueError(f"{name!r} has shape {tuple(saved[name].shape)}, and needs {shape}.")
    every = np.sort(torch.cat([ids, waiting[:, 0]]).numpy(force=True))
    if len(twice := every[1:][every[1:] == every[:-1]]):
        raise ValueError(f"the id {twice[0]} is listed twice.")
    if (waiting[:, 1] < 1).any():
        raise ValueError(f"'waiting' has a count of {int(waiting[:, 1].min())}, which is below 1.")
    times = torch.cat([saved["last_used"], waiting[:, 2]])
    clock = saved.setdefault("clock", times.max() if len(times) else times.new_zeros(()))
    if not 0 <= clock < 2**62 or ((times < 1) | (times > clock)).any():
        raise ValueError(f"the times of last use must lie between 1 and the clock, {int(clock)}.")
    return saved
