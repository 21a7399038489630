"""The saved state of a dynamic table: the rows of its live ids, and under "ids", whose they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import memory
from leanstep._rules.rule import Hyper, Rule
from leanstep._tables import frozen
from leanstep._tables import state as entries
from leanstep._tables.any_length import AnyLength
from leanstep._tables.index import Index, is_left_out
from leanstep._tables.lock import LOCK
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.storage import Storage
from leanstep._tables.weight import index_of, own

Entry = dict[str, Any]

_IDS = "ids"


class _Growing(Storage):
    grows = True


def _split(entry: Entry) -> tuple[Entry, dict[str, Tensor]]:
    """Part the single numbers from the tensors that have rows."""
    by_row = {k: v for k, v in entry.items() if isinstance(v, Tensor) and v.dim()}
    return {k: v for k, v in entry.items() if k not in by_row}, by_row


def export(index: Index, capacity: int, entry: Entry) -> Entry:
    numbers, by_row = _split(entry)
    if is_left_out():
        return numbers
    with LOCK:
        ids, rows = index.entries()
        # A slot that the options no longer call for has stopped growing.
        live = {k: _copy_rows(v, rows) for k, v in by_row.items() if len(v) >= capacity}
    return numbers | live | {_IDS: ids.as_subclass(AnyLength)}


def _copy_rows(state: Any, rows: Tensor) -> Tensor:
    # Accelerate passes every optimizer through its state dict, whatever its size.
    if offloaded_table(state) is not None and len(rows):
        return frozen.freeze(state, rows)
    return state[rows].as_subclass(AnyLength)


@torch.inference_mode(False)
def load(
    caller: str,
    rule: Rule,
    h: Hyper,
    param: Tensor,
    saved: Entry,
    current: Entry,
    copy: Callable[[Tensor, Entry], Entry],
) -> Entry:
    """Return a new entry for a parameter with an index. Ids that `saved` lacks start afresh.

    `copy` checks an entry against a parameter, and converts it. `current` is the present entry.
    """
    index = index_of(param)
    assert index is not None
    nobody = torch.empty(0, dtype=torch.int64, device="cpu")
    ids = nobody if is_left_out() else saved.pop(_IDS, None)
    numbers, by_row = _split(saved)
    if offloaded_table(param) is not None and by_row and isinstance(ids, Tensor):
        our_ids, rows = index.entries()
        whole = {name: frozen.thaw(value, param, rows) for name, value in by_row.items()}
        if all(tensor is not None for tensor in whole.values()) and ids.cpu().equal(our_ids):
            return copy(param, numbers | whole)
    if not isinstance(ids, Tensor) or ids.dtype != nobody.dtype or ids.unique().shape != ids.shape:
        raise ValueError(
            f"{caller}: the parameter is a dynamic table's, so its state needs {_IDS!r}: a 1-d "
            "int64 tensor of distinct ids, one for each row. Nothing was changed."
        )
    stand_in = memory.zeros((len(ids), *param.shape[1:]), param.dtype, param.device)
    own(stand_in, _Growing())  # Its state is then as narrow as the table's.
    encodings = [entries.encoding_of(s, rule, h, param) for s in entries.active_slots(rule, h)]
    for encoded in encodings if is_left_out() else ():
        saved |= zip(encoded.names, entries.start(encoded, stand_in, 0), strict=True)
    entry, by_row = _split(copy(stand_in, saved))
    for encoded in encodings:
        if is_left_out() and all(name in current for name in encoded.names):
            entry |= {name: current[name] for name in encoded.names}
        elif encoded.names[0] in by_row:
            tensors = entries.start(encoded, param, entries.initial(encoded.slot, h))
            entry |= zip(encoded.names, tensors, strict=True)
    index.place_state(entry, ids.cpu(), {name: by_row[name] for name in by_row.keys() & entry})
    return entry
