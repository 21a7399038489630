"""The fast path for dense CPU parameters that are stepped together, step after step.

With many small tensors, a step's time goes on checking each in Python. A routine makes the same
checks a property at a time, over all of them, so that the loops run in C. If anything at all has
changed, the step takes the ordinary path, which finds out what.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from leanstep._backends import cpu
from leanstep._rules.tape import Update
from leanstep.optim._binding import Binding

_grad, _dtype, _is_cpu, _value = map(attrgetter, ("grad", "dtype", "is_cpu", "value"))


def suits(binding: Binding) -> bool:
    """Tell whether a parameter's dense step needs nothing done for it alone."""
    return (
        binding.elementwise is cpu
        and binding.is_plain
        and binding.table.size > 0
        and binding.ledger is None
        and binding.seed is None
        and binding.rule.total is None
    )


def _are(these: Any, those: Sequence[Any]) -> bool:
    these = list(these)
    return len(these) == len(those) and all(map(is_, these, those))


class Routine:
    """Parameters of one group that have one dtype and one step count.

    Attributes:
        leader: One of their bindings, which stands for all.
        others: The rest of the group, each with its position in it.
    """

    def __init__(self, bindings: Sequence[Binding], group: Sequence[Tensor]) -> None:
        self.leader = bindings[0]
        self._group = list(group)
        self._params = params = [binding.param for binding in bindings]
        members = set(map(id, params))
        self.others = [(i, param) for i, param in enumerate(group) if id(param) not in members]
        self._counts = [binding.count for binding in bindings]
        self._states = [binding.state for binding in bindings]
        self._entries = [value for state in self._states for value in state.values()]
        self._tensors = params + [value for value in self._entries if isinstance(value, Tensor)]
        self._jobs = cpu.DenseJobs([binding.table for binding in bindings])
        self._bindings = bindings  # They keep the memory alive.

        contiguous = all(binding.table.contiguous for binding in bindings)
        self._layout: Callable[[Tensor], Any] = (
            Tensor.is_contiguous if contiguous else Tensor.stride
        )
        self._geometry = self._geometry_of(params)
        self._types = list(map(type, params))
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def _geometry_of(self, tensors: Sequence[Tensor]) -> tuple[list[int], list[Any]]:
        return list(map(Tensor.numel, tensors)), list(map(self._layout, tensors))

    def prepare(
        self, group: Sequence[Tensor], states: Mapping[Tensor, Any], setup: tuple[Any, ...]
    ) -> Callable[[Update], None] | None:
        """Return a function that takes the step, or None if this is no longer routine."""
        params = self._params
        grads = list(map(_grad, params))
        try:
            addresses = list(map(Tensor.data_ptr, grads))
        except (TypeError, RuntimeError):  # One is missing, or sparse.
            return None
        usual = (
            setup == self.leader.setup
            and _are(group, self._group)
            and _are(map(states.get, params), self._states)
            and _are(itertools.chain.from_iterable(map(dict.values, self._states)), self._entries)
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and list(map(type, params)) == self._types  # No other optimizer has put a guard on.
            and len(set(map(_value, self._counts))) == 1
            and self._geometry_of(params) == self._geometry == self._geometry_of(grads)
            and set(map(_dtype, grads)) == {self.leader.dtype}
            and all(map(_is_cpu, grads))
            and not any(map(Tensor.is_neg, grads))
            and all(addresses)
        )
        if not usual:
            return None

        def step(update: Update, grads: list[Tensor] = grads) -> None:  # It keeps them alive.
            self._jobs.step(update, addresses)
            following = self.leader.count.value + 1
            for count in self._counts:
                count.value = following
            torch.autograd.graph.increment_version(params)

        return step
