"""The fast path for dense parameters that are stepped together, step after step.

With many small tensors, a step's time goes on checking each in Python. A routine makes the same
checks a property at a time, over all of them, so that the loops run in C. If anything at all has
changed, the step takes the ordinary path, which finds out what.
"""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from leanstep._backends.base import Backend
from leanstep._rules.tape import Update
from leanstep._torch import resemblance
from leanstep.optim._binding import Binding

_grad, _value = attrgetter("grad"), attrgetter("value")


def suits(binding: Binding) -> bool:
    """Tell whether a parameter's dense step needs nothing done for it alone."""
    return (
        binding.table.ordinary
        and binding.is_plain
        and binding.table.size > 0
        and binding.ledger is None
        and not binding.first
        and binding.rule.total is None
    )


def are(these: Iterable[Any], those: Sequence[Any]) -> bool:
    """Tell whether two series hold the very same objects."""
    these = list(these)
    return len(these) == len(those) and all(map(is_, these, those))


class Routine:
    """Parameters of one group that have one dtype, one device and one step count.

    Attributes:
        leader: One of their bindings, which stands for all.
        others: The rest of the group, each with its position in it.
    """

    def __init__(
        self, backend: Backend, bindings: Sequence[Binding], group: Sequence[Tensor]
    ) -> None:
        self.leader, self._bindings = bindings[0], bindings
        self._params = params = [binding.param for binding in bindings]
        members = set(map(id, params))
        self.others = [(i, param) for i, param in enumerate(group) if id(param) not in members]
        self._counts = [binding.count for binding in bindings]
        self._states = [binding.state for binding in bindings]
        entries = [value for state in self._states for value in state.values()]
        self._objects = [*group, *entries]
        self._tensors = params + [value for value in entries if isinstance(value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        tables = [binding.table for binding in bindings]
        self._jobs = backend.prepare_dense(tables)
        # A gradient must lie like its weights. Another optimizer's guard would change a class.
        self._look_the_same = resemblance(params + [table.weights for table in tables])

    def gradients(self, group: Sequence[Tensor], setup: tuple[Any, ...]) -> list[Tensor] | None:
        """Return what `step` needs, or None if this is no longer routine.

        The caller checks that the optimizer holds the same dicts of state as before.
        """
        grads = list(map(_grad, self._params))
        usual = (
            setup == self.leader.setup
            and self._look_the_same(*self._params, *grads)
            and are(itertools.chain(group, *map(dict.values, self._states)), self._objects)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and all(map(Tensor.data_ptr, grads))
            and len(set(map(_value, self._counts))) == 1
        )
        return grads if usual else None

    def step(self, update: Update, grads: list[Tensor]) -> None:
        if self.leader.seed is not None:
            for binding in self._bindings:
                binding.table.noise = binding.noise()
        self._jobs(update, grads)
        following = self.leader.count.value + 1
        for count in self._counts:
            count.value = following
        torch.autograd.graph.increment_version(self._params)
