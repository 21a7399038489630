"""Finds the `Table` of a parameter, or makes one, and has it report its changes."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._rules.rule import Idle
from leanstep._tables import changes, guard, obstacles
from leanstep._tables.changes import STANDALONE, Changes
from leanstep._tables.guard.aliases import Census
from leanstep._tables.guard.compiled import TABLES
from leanstep._tables.state import SEED, STEP, Encoded
from leanstep._tables.table import Table
from leanstep._torch import unguarded
from leanstep.optim import Optimizer


def tables_of(optimizer: Any, params: Collection[Tensor]) -> dict[int, Table]:
    """Return the tables that an optimizer of ours has of some parameters, by their ids."""
    optimizer = getattr(optimizer, "optimizer", optimizer)  # Accelerate and Lightning wrap it.
    tables = optimizer._tables(params) if params and isinstance(optimizer, Optimizer) else ()
    return {id(table.param): table for table in tables}


def trained_tables() -> dict[int, Table]:
    """Return the tables of all living optimizers of ours, by their parameters' ids."""
    tables = [table for table in list(TABLES.values()) if table.tensors and table.setup]
    tables.sort(key=lambda table: table.guarding)  # Of two for one parameter, that one stays.
    with unguarded():
        return {id(table.param): table for table in tables if table.has_weights_of(table.param)}


def standalone(param: Tensor) -> Table | None:
    """Return the table that an earlier save or load has made of a parameter, if it still serves.

    The caller must `set_aside` it again.
    """
    table, state = STANDALONE.pop(param, (None, {}))
    with unguarded():
        if table is None or not table.has_weights_of(param):
            return None
        table.revive(param, state)
    return table


def make_table(
    param: Tensor, state: Mapping[str, Tensor], encodings: Sequence[Encoded] = ()
) -> Table:
    """Make a table that belongs to no optimizer."""
    with unguarded(), torch.inference_mode(False):
        numbers = {name: torch.tensor(0, device="cpu") for name in (STEP, SEED)}
        return Table(param, {**state, **numbers}, dict.fromkeys(encodings, 0.0))


def forget(params: Collection[Tensor]) -> None:
    """Stop watching parameters that are about to be overwritten, and take their guards off."""
    trained = trained_tables()
    for param in params:
        changes.forget(param)
        for table in filter(None, (trained.get(id(param)), guard.table_of(param))):
            table.lose_track()
        guard.release(param)


@contextlib.contextmanager
def keeping_guard(table: Table) -> Iterator[None]:
    """Let state dicts be taken whose rows won't be read, at no cost."""
    with table.lock, unguarded():
        table.keeps_guard = True
        try:
            yield
        finally:
            table.keeps_guard = False


def changes_of(table: Table) -> Changes | None:
    """Return a table's changes, unless some are unknown."""
    if table.changes is not None:
        with unguarded():
            table.changes.check_unguarded(table)
    return table.changes


def watch(table: Table, census: Census) -> None:
    """Guard a table that has been given its `changes`, and everything that shares its memory."""
    with table.lock, unguarded():
        if obstacles.guard_or_explain(table, Idle(), census) is not None:
            table.protect()  # Rows must be current, and only a checksum can tell of changes.
            table.release("leanstep.save or leanstep.load")


def set_aside(table: Table) -> None:
    """Keep a table that belongs to no optimizer, for as long as its parameter lives."""
    if table.changes is not None:
        STANDALONE[table.param] = table, table.state
    else:
        table.release()
    table.retire()
