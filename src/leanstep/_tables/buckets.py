"""The fast path for dense parameters that are stepped together, step after step.

With many small tensors, a step's time goes on checking each in Python. A bucket makes the same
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
from leanstep._tables.binding import Binding
from leanstep._torch import is_ordinary, resemblance

_grad, _value = attrgetter("grad"), attrgetter("value")


def can_join(binding: Binding) -> bool:
    """Tell whether a parameter's dense step needs nothing done for it alone."""
    special = binding.first or binding.aliased or binding.table is not None
    ordinary = binding.columns.ordinary and is_ordinary(binding.param)
    return ordinary and binding.is_plain and binding.columns.size > 0 and not special


def same_objects(these: Iterable[Any], those: Sequence[Any]) -> bool:
    these = list(these)
    return len(these) == len(those) and all(map(is_, these, those))


class DenseBucket:
    """Parameters of one group that are of one kind, and have one step count.

    Attributes:
        others: The rest of the group, each with its position in it.
    """

    def __init__(self, bindings: list[Binding], group: Sequence[Tensor]) -> None:
        self.bindings = bindings
        self._params = params = [binding.param for binding in bindings]
        members = set(map(id, params))
        self.others = [(i, param) for i, param in enumerate(group) if id(param) not in members]
        self._counts = [binding.count for binding in bindings]
        self._states = [binding.state for binding in bindings]
        entries = [value for state in self._states for value in state.values()]
        self._objects = [*group, *entries]
        self._tensors = params + [value for value in entries if isinstance(value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        with_rows = [tensor for binding in bindings for tensor in binding.tensors]
        self._with_rows = with_rows
        self._extents, self._sizes = list(map(extent, with_rows)), [p.nbytes for p in params]
        self._columns = columns = [binding.columns for binding in bindings]
        self._jobs = bindings[0].dense.prepare_dense(columns)
        # A gradient must lie like its weights. A parameter that became a table has another class.
        self._look_the_same = resemblance(params + [own.weights.data for own in columns])

    def gradients(self, group: Sequence[Tensor], setup: Any) -> list[Tensor] | None:
        """Return what `step` needs, or None if anything has changed.

        The caller checks that the optimizer holds the same dicts of state as before.
        """
        grads = list(map(_grad, self._params))
        usual = (
            setup == self.bindings[0].setup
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
        storages = map(Tensor.untyped_storage, self._with_rows + grads)
        return all(map(ge, map(UntypedStorage.nbytes, storages), self._extents + needed))

    def step(self, update: Update, grads: list[Tensor]) -> None:
        count = self._counts[0].value
        for own in self._columns if self._columns[0].seed_source is not None else ():
            own.choose_noise(count)
        self._jobs(update, grads)
        for counter in self._counts:
            counter.value = count + 1
        torch.autograd.graph.increment_version(self._params)
