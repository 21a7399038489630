"""Lookups under `torch.compile`, where catching up has to be an operation in the graph.

The operation settles the rows and returns a copy of the ids, which the lookup then uses. That
dependency keeps the two in order. The table isn't declared as mutated: its meaning doesn't
change, and a compiler that thought so might copy it.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from leanstep._tables.table import Table

#: The living tables, by `id`, which is what a table's `key` holds.
TABLES: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()

_library = torch.library.Library("leanstep", "FRAGMENT")
_library.define("settle(Tensor key, Tensor ids) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))


def _settle(key: Tensor, ids: Tensor) -> Tensor:
    table = TABLES.get(int(key))
    if table is not None:
        table.settle(ids)
        table.audit.expect(ids.numel())
    return ids.clone()


_library.impl("settle", _settle, "CompositeExplicitAutograd")
_library.impl("settle", lambda key, ids: torch.empty_like(ids), "Meta")


def settled(key: Tensor, ids: Tensor) -> Tensor:
    """Return `ids`, once those rows are current in the table that has the given key."""
    return torch.ops.leanstep.settle(key, ids)
