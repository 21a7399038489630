"""Finds the `Table` of a parameter, and has it report its changes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._tables import weight
from leanstep._tables.binding import TableBinding
from leanstep._tables.cached import CachedTable
from leanstep._tables.changes import Changes
from leanstep._tables.encoded import Encoded, stored_names
from leanstep._tables.offloaded import as_tensor
from leanstep._tables.storage import Column
from leanstep._tables.table import State, Table
from leanstep._tables.weight import table_of
from leanstep._tables.wrapper import memory_of
from leanstep.optim import Optimizer


def bindings_of(optimizers: Sequence[Any], params: Collection[Tensor]) -> dict[int, TableBinding]:
    """Return what optimizers of ours have of those parameters that own tables, by their ids."""
    inner = (getattr(o, "optimizer", o) for o in optimizers)  # Accelerate and Lightning wrap them.
    ours = [optimizer for optimizer in inner if params and isinstance(optimizer, Optimizer)]
    return {id(b.param): b for optimizer in ours for b in optimizer._attached(params) if b.is_owned}


def table_for(tensor: Tensor) -> Table:
    """Return a parameter's own table, or else one that stands beside the tensor."""
    table = weight.own(tensor) if isinstance(tensor, nn.Parameter) else None
    return table or Table(memory_of(tensor, "leanstep.load"))


def attach(table: Table, tensors: Mapping[str, Tensor], encodings: Sequence[Encoded] = ()) -> None:
    """Give a table state that belongs to no optimizer."""
    columns = {
        name: weight.own_state(tensors[name], table)
        if table.storage.on_disk
        else Column(memory_of(tensors[name], "leanstep.load"), table.storage)
        for name in stored_names(encodings)
    }
    with torch.inference_mode(False):
        table.attach(State(encodings, columns, torch.tensor(0, device="cpu")))


def tensors_of(table: Table) -> list[Tensor]:
    """Return all the rows of a table's weights and state, which must be current."""
    columns = [table.weights, *table.state.columns.values()]
    if isinstance(table, CachedTable):
        return [as_tensor(table, column) for column in columns]
    return [column.tensor for column in columns]


def forget(params: Collection[Tensor]) -> None:
    """Stop watching parameters that are about to be overwritten, once their rows have caught up."""
    for table in filter(None, map(table_of, params)):
        table.changes, table.why_unknown = None, ""
        table.let_go_of_state()


def changes_of(table: Table) -> Changes | None:
    """Return a table's changes, unless some are unknown."""
    table.check_lent_memory()
    return table.changes


def watch(param: Tensor, table: Table, changes: Changes) -> None:
    """Have a table report to `changes` from now on."""
    table.changes, table.why_unknown = None, ""
    if table.lent and weight.reclaim(table, [param]) is not None:
        table.flush()
        if not changes.lent(table.columns):  # Only a checksum can tell of changes.
            return
    table.changes = changes


def leave(table: Table) -> None:
    """End a load, however it went. No row may stay behind where it could be read unseen."""
    if table.lent:
        table.flush()
