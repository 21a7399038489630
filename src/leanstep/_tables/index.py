"""What the core needs to know of the way in which a table's ids lead to its rows.

Most tables need no index, since an id is its row. A collection adds each table's offset before it
looks rows up, which nothing else has to know. A hashed index gives rows out as ids arrive, so state
must be saved by id: `leanstep.nn` has that one.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from leanstep._tables.storage import Storage

_left_out = contextvars.ContextVar("left_out", default=False)


class Index:
    """Gives rows to ids.

    Attributes:
        optimizers: Those that have state for the table, which must grow with it.
        storage: That of the table in memory, and so of any copy of it.
        steps: How many they have taken.
    """

    storage: Storage

    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.steps = 0

    def entries(self) -> tuple[Tensor, Tensor]:
        """Return the ids that have a row, and those rows."""
        raise NotImplementedError

    def place_state(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> None:
        """Copy saved rows of state to where their ids lie in an optimizer's `entry`."""
        raise NotImplementedError

    def check_use(self, operator: Any, args: Sequence[Any]) -> None:
        """Raise if an operator on the weights or their state would take rows' numbers for ids."""

    def note_result(self, rows: int, args: Sequence[Any], result: Any) -> None:
        """See what an operator has made of the weights, which have so many rows."""


@contextlib.contextmanager
def left_out() -> Iterator[None]:
    """Have state dicts skip the rows of tables with an index, for a caller that streams them."""
    token = _left_out.set(True)
    try:
        yield
    finally:
        _left_out.reset(token)


def is_left_out() -> bool:
    return _left_out.get()
