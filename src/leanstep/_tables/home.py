"""Parameters that grow, whose rows belong to ids, and whose state lives where their module says."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from leanstep._backends import memory
from leanstep._tables import guard

if TYPE_CHECKING:
    from leanstep._tables.table import Table

_ATTRIBUTE = "_leanstep_home"

_left_out = contextvars.ContextVar("left_out", default=False)


class Home:
    """What optimizers know of a parameter's module. `leanstep.nn` has the subclass that is used.

    Attributes:
        on_disk: Whether the memory is a file's, so that housekeeping must not go through it all.
        optimizers: Those that have state for the parameter.
        tables: One for each of those.
        steps: How many they have taken. They only count, and so need no lock of the home's.
    """

    def __init__(self) -> None:
        self.on_disk, self.steps = False, 0
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.tables: weakref.WeakSet[Table] = weakref.WeakSet()

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros for the state of that name, or for the "stamps"."""
        return memory.zeros(shape, dtype, torch.device("cpu"))

    def longer(self, name: str, tensor: Tensor, rows: int) -> Tensor:
        """Return a tensor with the same leading rows and then zeros. The old one stays usable."""
        raise NotImplementedError

    def tenants(self) -> tuple[Tensor, Tensor]:
        """Return the ids that have a row, and those rows."""
        raise NotImplementedError

    def deal_state(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> None:
        """Copy saved rows of state to where their ids lie in an optimizer's `entry`."""
        raise NotImplementedError

    def current_tables(self, param: Tensor) -> list["Table"]:
        """Return `tables`, renewed if a tensor has been replaced, for rows to be written."""
        tables = list(filter(_is_current, self.tables))
        if len(tables) < len(self.tables):
            for optimizer in self.optimizers:
                optimizer._make_state()
            tables = list(filter(_is_current, self.tables))
        if (holder := guard.table_of(param)) is not None and holder not in tables:
            guard.release(param)  # Its optimizer is gone.
        for table in tables:
            if table.changes is not None:
                table.protect()  # Or else the writes would pass for unknown ones.
        return tables

    def grow(self, param: Tensor, rows: int) -> None:
        """Lengthen the parameter and all its state, with no sweep, or raise and change nothing.

        Call it with the guard off.
        """
        tables = self.current_tables(param)
        with contextlib.ExitStack() as locks:
            for table in tables:
                locks.enter_context(table.lock)
            weights = self.longer("weight", param.data, rows)
            states = [
                {name: self.longer(name, held, rows) for name, held in table.by_name().items()}
                for table in tables
            ]
            param.data = weights
            for table, state in zip(tables, states, strict=True):
                table.move_to(state)


def _is_current(table: "Table") -> bool:
    return table.is_current(table.state, table.setup)


def set_home(param: Tensor, home: Home) -> None:
    setattr(param, _ATTRIBUTE, home)


def home_of(param: Tensor) -> Home | None:
    return param.__dict__.get(_ATTRIBUTE)


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Have state dicts skip the rows of parameters with a home, for a caller that streams them."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


def is_left_out() -> bool:
    return _left_out.get()
