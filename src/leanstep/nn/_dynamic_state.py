"""A dynamic table's part of a state dict.

| key | shape | holds |
| --- | --- | --- |
| `rows` | (n, width) | the rows of the admitted ids |
| `row_ids` | (n,) | those ids |
| `last_used` | (n,) | the clock at each one's last training lookup |
| `clock` | () | steps times 2^24, plus the training lookups since the last step |
| `waiting` | (m, 3) | the id, count and time of each id that is yet to be admitted |
| `start` | (4,) | the seed, and the distribution that an initializer has set |
| `weight` | (1, width) | zeros, which make a loader that expects a plain table fail |

All but `rows` are int64. `start` has the seed; 0 for no initializer, 1 for normal or 2 for uniform;
and the float64 bits of the mean and the deviation. A file without it was saved with seed 0.
Rows from elsewhere, and format 1, come as `weight` and `ids`, with or without `last_used`, `clock`
and `waiting`.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep._interrupts import Uninterrupted
from leanstep._tables.any_length import AnyLength
from leanstep._tables.averages import refuse_if_shown
from leanstep._tables.lock import LOCK
from leanstep._torch import version_of
from leanstep.nn import _starts
from leanstep.nn._hashed_index import block_length

if TYPE_CHECKING:
    from leanstep.nn._dynamic_table import DynamicTable

KEYS = ("rows", "row_ids", "last_used", "clock", "waiting", "start")


class _Export(NamedTuple):
    """A table's last entries, with the state dict and the moment that they were made for."""

    occasion: tuple[int, ...]
    prefix: str
    entries: weakref.WeakValueDictionary[str, Tensor]


_exports: "weakref.WeakKeyDictionary[DynamicTable, _Export]" = weakref.WeakKeyDictionary()

#: For each table, the list of missing keys of the last load that gave it all its entries.
_loads: "weakref.WeakKeyDictionary[DynamicTable, list[str]]" = weakref.WeakKeyDictionary()


def save(table: "DynamicTable", destination: dict[str, Any], prefix: str) -> None:
    """Add a table's entries. Under a second name they are the same tensors."""
    with LOCK:
        occasion = id(destination), version_of(table.weight), *_moment(table)
        last, entries = _exports.get(table), {}
        if last is not None and last.occasion == occasion and last.prefix != prefix:
            entries = dict(last.entries)
        if entries.keys() != {"weight", *KEYS}:
            entries = export(table)
            _exports[table] = _Export(occasion, prefix, weakref.WeakValueDictionary(entries))
    destination.update({prefix + name: value for name, value in entries.items()})


def _moment(table: "DynamicTable") -> tuple[int, int]:
    with LOCK:
        vocabulary = table._index.vocabulary
        return vocabulary.clock, len(vocabulary.admitted)


def export(table: "DynamicTable") -> dict[str, Tensor]:
    with LOCK, torch.no_grad():
        live = table._live_rows()
        ids, last_used = table._keys(live)
        rest = table._rest()
        lists = {"rows": table._read(live), "row_ids": ids, "last_used": last_used}
        lists["waiting"] = rest["waiting"]
        return {
            "weight": ids.new_zeros(1, table.embedding_dim),
            **{name: values.as_subclass(AnyLength) for name, values in lists.items()},
            "clock": rest["clock"],
            "start": ids.new_tensor(table._index.saved_start()),
        }


def receive_once(
    table: "DynamicTable", given: dict[str, Any], load: list[str], *, assign: bool
) -> list[str]:
    """Like `receive`, for a table that may have several names in one `load`.

    Safetensors keeps shared tensors under one name, but empty ones under all. Those must not be
    taken for the beginning of another load.
    """
    if _loads.get(table) is load and given.keys() <= {"rows", "row_ids", "last_used", "waiting"}:
        return [name for name in ("weight", *KEYS) if name not in given]
    if not (missing := receive(table, given, assign=assign)):
        _loads[table] = load
    return missing


def receive(table: "DynamicTable", given: dict[str, Any], *, assign: bool) -> list[str]:
    """Load a table's entries, and return the names of those that are missing."""
    weight = given.pop("weight", None)
    is_placeholder = isinstance(weight, Tensor) and not weight.is_floating_point()
    # Torch's `set_model_state_dict` fills in the model's own tensor if a file has none.
    is_placeholder |= "rows" in given or (weight is table.weight and "ids" not in given)
    if "ids" in given or not (weight is None or is_placeholder):
        if "ids" not in given or weight is None or is_placeholder:
            raise ValueError(
                f"the state dict has {'ids' if 'ids' in given else 'weight'!r} alone. It needs "
                "both 'weight' and 'ids', which says whose rows those are."
            )
        _load(table, {"rows": weight, "row_ids": given.pop("ids"), **given}, assign=assign)
        if "clock" in given and "start" not in given:
            table._index.restore_start(None)
        return [name for name in ("last_used", "clock", "waiting") if name not in given]
    collect(table, given, assign=assign)
    return ["weight"] * (weight is None) + [name for name in KEYS if name not in given]


def collect(
    table: "DynamicTable", given: dict[str, Any], also: Sequence[str] = (), *, assign: bool
) -> None:
    """Keep entries, as a checkpoint in several files brings them, and load them with the last."""
    with LOCK:
        is_another_load = any(name in table._arrived for name in given if name != "weight")
        arrived, table._arrived = given if is_another_load else table._arrived | given, {}
        if arrived.keys() >= {*KEYS, *also}:
            _load(table, {name: arrived[name] for name in KEYS}, assign=assign)
        else:
            table._arrived = arrived


class IfChanged:
    """The end of a table's pickle: its entries, if another thread has trained it meanwhile."""

    def __init__(self, table: "DynamicTable") -> None:
        self._table = table
        self._before = _moment(table)

    def __reduce__(self) -> Any:
        return dict, ({} if _moment(self._table) == self._before else export(self._table),)


def _load(table: "DynamicTable", saved: dict[str, Any], *, assign: bool) -> None:
    """Replace a table's contents, or raise `ValueError`. Ids that stay keep their state."""
    refuse_if_shown(table._caller(), table.weight)
    saved = _completed(saved, table.embedding_dim)
    ids, times, values = saved["row_ids"].cpu(), saved["last_used"].cpu(), saved["rows"]
    own = table._owns(ids).nonzero()[:, 0]
    with Uninterrupted(LOCK), torch.no_grad():
        if assign and values.dtype != table.weight.dtype:
            table._index.cast(table.weight, table._checked_dtype(values.dtype))
        table._index.reserve(table.weight, len(own) + 1)
        table._clear(keep=ids[own])
        for part in own.split(block_length(table.weight)) if len(own) else ():
            is_new = table._index.vocabulary.admitted.find(ids[part].numpy()) == 0
            rows, given = (
                table._place(ids[part], times[part]),
                values[part].to("cpu", table.weight.dtype),
            )
            table.weight[rows] = given
            if is_new.any():  # A moving average starts as the row.
                table._index._reset(table.weight, rows.numpy()[is_new], given[is_new].contiguous())
        table._set_rest(saved)
        table._trim()
        if "start" in saved:
            table._index.restore_start(saved["start"].tolist())
        if table._device.type == "meta":
            table._device = values.device


def _completed(saved: dict[str, Any], width: int) -> dict[str, Tensor]:
    for name, value in saved.items():
        if not isinstance(value, Tensor) or (name != "rows" and value.dtype != torch.int64):
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{name!r} must be a tensor, of int64 but for the rows, not {found}.")
        if value.is_meta:
            raise ValueError(f"{name!r} is on the meta device, and so has no values.")
    ids = saved["row_ids"]
    saved = {"last_used": torch.ones_like(ids), "waiting": ids.new_empty(0, 3), **saved}
    count, waiting = ids.numel(), saved["waiting"]
    shapes = {"rows": (count, width), "row_ids": (count,), "last_used": (count,), "clock": ()}
    for name, shape in (shapes | {"waiting": (waiting.numel() // 3, 3), "start": (4,)}).items():
        if name in saved and saved[name].shape != shape:
            raise ValueError(f"{name!r} has shape {tuple(saved[name].shape)}, and needs {shape}.")
    if "start" in saved:
        _starts.decode(saved["start"].tolist())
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
