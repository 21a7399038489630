"""Parameters that grow, and whose state lives where their module says."""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import torch
from torch import Tensor

from leanstep._tables import guard
from leanstep._torch import unguarded

if TYPE_CHECKING:
    from leanstep._tables.table import Table

_ATTRIBUTE = "_leanstep_home"


class Home(Protocol):
    """Allocates the memory of a parameter's state.

    Attributes:
        on_disk: Whether the memory is a file's, so that housekeeping must not go through it all.
        tables: One for each optimizer that has state for the parameter.
    """

    on_disk: bool
    tables: "weakref.WeakSet[Table]"

    def zeros(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return zeros that can grow."""

    def grow(self, tensor: Tensor, rows: int) -> Tensor:
        """Return a longer tensor with the same leading rows, and zeros after them."""


def set_home(param: Tensor, home: Home) -> None:
    setattr(param, _ATTRIBUTE, home)


def home_of(param: Tensor) -> Home | None:
    return param.__dict__.get(_ATTRIBUTE)


def grow(param: Tensor, rows: int) -> None:
    """Lengthen a parameter that has a home, and each optimizer's state for it, without a sweep."""
    home: Home = getattr(param, _ATTRIBUTE)
    if (table := guard.table_of(param)) is not None and table not in home.tables:
        guard.release(param)  # Its optimizer has gone, and the state with it won't grow.
    with unguarded():
        param.data = home.grow(param.data, rows)
        for table in list(home.tables):
            table.grow(home)
