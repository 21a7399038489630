"""Finds the other holders of a table's memory, and guards those that can be guarded.

Torch counts the tensors that share a storage, so a step can tell in well under a microsecond that
all of them are known. Only when one is not does it search Python's objects.
"""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from leanstep._backends import memory
from leanstep._backends.base import INTERNAL, extent
from leanstep._tables import guard
from leanstep._tables.costs import Obstacle
from leanstep._tables.guard.patches import tensor_classes
from leanstep._torch import (
    base_of,
    is_ordinary,
    overrides_functions,
    storage_of,
    storage_users,
    tensor_users,
    unguarded,
)

if TYPE_CHECKING:
    from leanstep._tables.table import Table

_UNGUARDED = Obstacle(
    "something that can't be guarded holds its memory, such as a NumPy array, a DLPack capsule, "
    "an autograd graph that is still alive, or a view that is taken afresh after every step",
    "Delete that or make it a copy, and steps will be cheap again",
)
_SCRIPTED = Obstacle(
    "a TorchScript module holds it, whose reads can't be guarded",
    "Delete that module, or script a copy of the model",
)

# A storage is always held by the tensor that users see, by our alias of it, and by our handle.
_OWN_USERS = 3

# Searches that don't find the holder grow rarer.
_MISSES_TO_SEARCH_AT = frozenset(16**k for k in range(8))


class Census:
    """A search of Python's objects, made on first use. It takes about a tenth of a second."""

    def forget(self) -> None:
        """Let go of what was found. That includes this census, and every other object too."""
        vars(self).clear()

    @functools.cached_property
    def _objects(self) -> list[Any]:
        return gc.get_objects()

    def instances(self, root: type) -> list[Any]:
        # `isinstance` would wake the lazy proxies that some libraries keep.
        classes = set(tensor_classes(root))
        return [found for found in self._objects if type(found) in classes]

    @functools.cached_property
    def tensors(self) -> dict[int, list[Tensor]]:
        """Every tensor that has a storage, by `storage_of`."""
        found = {id(t): t for t in self.instances(Tensor) if is_ordinary(t) and storage_of(t)}
        found |= {id(base): base for t in found.values() if (base := base_of(t)) is not None}
        by_storage = collections.defaultdict(list)
        for tensor in found.values():
            by_storage[storage_of(tensor)].append(tensor)
        return by_storage

    @functools.cached_property
    def named(self) -> dict[int, Any]:
        """The tensors and arrays that a variable or a container refers to, by `id`."""
        classes = {*tensor_classes(), *tensor_classes(np.ndarray)}
        own = (self._objects, self.tensors, *self.tensors.values())
        skipped = set(map(id, own))
        level = gc.get_referents(*(o for o in self._objects if id(o) not in skipped))
        level += _local_variables()
        found: dict[int, Any] = {}
        while level:  # The collector doesn't list a dict or a tuple that holds only arrays.
            found |= {id(o): o for o in level if type(o) in classes}
            level = gc.get_referents(
                *(o for o in level if type(o) in (dict, tuple) and not gc.is_tracked(o))
            )
        return found


def _local_variables() -> Iterator[Any]:
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame is not None:
            optimized = frame.f_code.co_flags & inspect.CO_OPTIMIZED
            if optimized and not frame.f_globals.get("__name__", "").startswith("leanstep._tables"):
                variables = frame.f_locals
                yield from list(variables.values())
                # Before Python 3.13 it is a copy, which the frame keeps.
                if type(variables) is dict:
                    variables.clear()
            frame = frame.f_back


class _Alias(NamedTuple):
    """A tensor in the storage of one of a table's.

    Attributes:
        users: The most holders that it may have. Any more would be C++ code.
        rows: The table's rows that it covers, or None for all of them.
        exact: Whether those are its own rows.
    """

    tensor: weakref.ref[Tensor]
    storage: int
    users: float
    rows: range | None
    exact: bool


class Aliases:
    """What one table knows of the others that hold its memory."""

    def __init__(self) -> None:
        self._known: dict[int, _Alias] = {}  # by the tensor's id
        self._storages: list[int] = []
        self._scripts: list[weakref.ref[torch.jit.ScriptModule]] = []
        self._holders = 2  # of the parameter, when no script was among them
        self._misses = 0  # steps in a row at which something was unknown
        # The arrays, and other storages' tensors, in the same memory. None before the first review.
        self._arrays: list[weakref.ref[Any]] | None = None

    def known(self) -> list[Tensor]:
        return [t for alias in list(self._known.values()) if (t := alias.tensor()) is not None]

    def note(self, table: Table, tensor: Tensor, users: float = 1) -> None:
        """Remember a tensor, if it lies in one of the table's storages."""
        storage = storage_of(tensor)
        own = [column for column in table.columns.tensors if storage_of(column) == storage]
        if not own or any(tensor is t for t in (*table.tensors, *table.columns.tensors)):
            return
        with unguarded():
            if tensor.requires_grad and base_of(tensor) is not None:
                users = np.inf  # Only autograd may hold such a view.
            rows, exact = _rows_covered(own, tensor)
        self._known[id(tensor)] = _Alias(weakref.ref(tensor), storage, users, rows, exact)
        if len(self._known) % 1024 == 0:  # Views may be taken all through a long evaluation.
            self._known = {key: a for key, a in self._known.items() if a.tensor() is not None}

    def review(self, table: Table, census: Census, *, thoroughly: bool) -> Obstacle | None:
        """Guard the table's aliases, or say why that can't be done for all of them.

        Be thorough if the guard has been off, since anything may have got hold of the parameter.
        """
        if thoroughly:
            self._storages = list(map(storage_of, table.columns.tensors))
            self._look_for_scripts(table.param, census)
            if self._arrays is None:
                self._arrays = []
                # Torch doesn't count the array that a table was made from.
                if not all(t.untyped_storage().resizable() for t in table.columns.tensors):
                    self._search(table, census)
        if self._scripts and _any_alive(self._scripts):
            return _SCRIPTED
        if self._arrays and not _any_alive(self._arrays):  # They may have left views behind.
            self._search(table, census)
        if self._arrays:
            return _UNGUARDED
        if self._guard_known(table):
            self._misses = 0
            return None
        self._misses += 1
        if self._misses in _MISSES_TO_SEARCH_AT:
            self._search(table, census)
        return None if self._guard_known(table) and not self._arrays else _UNGUARDED

    def _guard_known(self, table: Table) -> bool:
        """Guard the aliases that are still alive, and tell whether there are no others."""
        if not self._known:
            return max(map(storage_users, self._storages)) <= _OWN_USERS
        expected = collections.Counter(2 * self._storages)
        for key, alias in list(self._known.items()):
            tensor = alias.tensor()
            if tensor is None or storage_of(tensor) != alias.storage:
                del self._known[key]
            elif tensor_users(tensor) <= alias.users:
                expected[alias.storage] += 1
                if alias.rows is None or alias.rows:
                    guard.protect(tensor, table, alias.rows, exact=alias.exact)
        return all(storage_users(storage) <= count + 1 for storage, count in expected.items())

    def _search(self, table: Table, census: Census) -> None:
        self._arrays = []
        for column in table.columns.tensors:
            found = census.tensors[storage_of(column)]
            views = collections.Counter(id(base_of(tensor)) for tensor in found)
            # NumPy holds a tensor through one that has no name, and fixes the storage's size.
            named = None if column.untyped_storage().resizable() else census.named
            for tensor in found:
                visible = named is None or id(tensor) in named or views[id(tensor)]
                if visible and not overrides_functions(guard.plain_class(tensor)):
                    self.note(table, tensor, 1 + views[id(tensor)])
            if named is not None and column.is_cpu:
                arrays = (array for array in named.values() if isinstance(array, np.ndarray))
                region = memory.region(column)
                self._arrays += [weakref.ref(a) for a in arrays if np.may_share_memory(a, region)]
                # Each call of `from_numpy` on one array makes a storage of its own.
                self._arrays += [
                    weakref.ref(other)
                    for others in census.tensors.values()
                    for other in others
                    if others is not found
                    and other.is_cpu
                    and not other.is_nested
                    and np.may_share_memory(memory.region(other), region)
                ]

    def _look_for_scripts(self, param: Tensor, census: Census) -> None:
        if tensor_users(param) == 1:
            return
        with torch.inference_mode(False):  # With the accumulator alive, there are two holders.
            accumulator = get_gradient_edge(param) if param.requires_grad else None
        if (holders := tensor_users(param) + (accumulator is None)) not in (2, self._holders):
            self._scripts = [
                weakref.ref(module)
                for module in census.instances(torch.jit.ScriptModule)
                if any(held is param for held in module.parameters(recurse=False))
            ]
            self._holders = 2 if self._scripts else holders


def _any_alive(references: list[weakref.ref[Any]]) -> bool:
    return any(reference() is not None for reference in references)


def _rows_covered(columns: list[Tensor], alias: Tensor) -> tuple[range | None, bool]:
    """Find the rows that an alias reaches, and tell whether it is laid out as the table is."""
    reached = [column for column in columns if memory.share_elements(column, alias)]
    if not reached or hasattr(alias, INTERNAL):
        return range(0), False
    column = reached[0]
    if len(reached) > 1 or not column.is_contiguous():
        return None, False
    size, start = column[0].nbytes, int(column.storage_offset()) * column.itemsize
    low, high = int(alias.storage_offset()) * alias.itemsize - start, extent(alias) - start
    rows = range(max(low // size, 0), min(-(-high // size), len(column)))
    alike = (alias.shape, alias.dtype) == (column.shape, column.dtype) and alias.is_contiguous()
    return None if len(rows) == len(column) else rows, alike and low == 0 and not alias.is_neg()
