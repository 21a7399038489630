"""The fast path for dense parameters that are stepped together, step after step.

With many small tensors, a step's time goes on checking each in Python. A routine makes the same
checks a property at a time, over all of them, so that the loops run in C. If anything at all has
changed, the step takes the ordinary path, which finds out what.
"""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter, ge, is_
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from leanstep._backends.base import extent
from leanstep._rules.tape import Update
from leanstep._tables.table import Table
from leanstep._torch import is_ordinary, resemblance

_grad, _value = attrgetter("grad"), attrgetter("value")


def can_join(table: Table) -> bool:
    """Tell whether a parameter's dense step needs nothing done for it alone."""
    special = table.first or table.aliased or table.cohort or table.changes or table.home
    ordinary = table.columns.ordinary and is_ordinary(table.param)
    return ordinary and table.is_plain and table.columns.size > 0 and not special


def same_objects(these: Iterable[Any], those: Sequence[Any]) -> bool:
    these = list(these)
    return len(these) == len(those) and all(map(is_, these, those))


class Routine:
    """Parameters of one group that are of one kind, and have one step count.

    Attributes:
        others: The rest of the group, each with its position in it.
    """

    def __init__(self, tables: list[Table], group: Sequence[Tensor]) -> None:
        self.tables = tables
        self._params = params = [table.param for table in tables]
        members = set(map(id, params))
        self.others = [(i, param) for i, param in enumerate(group) if id(param) not in members]
        self._counts = [table.count for table in tables]
        self._states = [table.state for table in tables]
        entries = [value for state in self._states for value in state.values()]
        self._objects = [*group, *entries]
        self._tensors = params + [value for value in entries if isinstance(value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        with_rows = [tensor for table in tables for tensor in table.tensors]
        self._storages = list(map(Tensor.untyped_storage, with_rows))
        self._extents, self._sizes = list(map(extent, with_rows)), [p.nbytes for p in params]
        columns = [table.columns for table in tables]
        self._jobs = tables[0].dense.prepare_dense(columns)
        # A gradient must lie like its weights. Another optimizer's guard would change a class.
        self._look_the_same = resemblance(params + [table.weights for table in columns])

    def gradients(self, group: Sequence[Tensor], setup: Any) -> list[Tensor] | None:
        """Return what `step` needs, or None if this is no longer routine.

        The caller checks that the optimizer holds the same dicts of state as before.
        """
        grads = list(map(_grad, self._params))
        usual = (
            setup == self.tables[0].setup
            and self._look_the_same(*self._params, *grads)
            and same_objects(itertools.chain(group, *map(dict.values, self._states)), self._objects)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.data_ptr, grads))
            and len(set(map(_value, self._counts))) == 1
            and self._memory_is_there(grads)
        )
        return grads if usual else None

    def _memory_is_there(self, grads: list[Tensor]) -> bool:
        needed = self._sizes
        if any(map(Tensor.storage_offset, grads)):
            needed = list(map(extent, grads))
        storages = itertools.chain(self._storages, map(Tensor.untyped_storage, grads))
        return all(map(ge, map(UntypedStorage.nbytes, storages), self._extents + needed))

    def step(self, update: Update, grads: list[Tensor]) -> None:
        count = self._counts[0].value
        if self.tables[0].rounds:
            for table in self.tables:
                table.choose_noise(count)
        self._jobs(update, grads)
        for counter in self._counts:
            counter.value = count + 1
        torch.autograd.graph.increment_version(self._params)
