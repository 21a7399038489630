"""What an optimizer remembers about its parameters between steps, and how it plans one."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep import _backends
from leanstep._rules import average
from leanstep._rules.rule import Hyper, Rule, Slot, only_decay
from leanstep._tables import state as entries
from leanstep._tables import weight
from leanstep._tables.averages import Averaging
from leanstep._tables.binding import Binding, TableBinding
from leanstep._tables.buckets import DenseBucket, same_objects
from leanstep._tables.costs import Costs
from leanstep._tables.dense_gradients import DenseGradients
from leanstep._tables.gradient import Gradient
from leanstep._tables.step import Step
from leanstep._tables.weight import Weight

ParamGroups = list[dict[str, Any]]
States = Mapping[Tensor, dict[str, Any]]
ReadOptions = Callable[[dict[str, Any]], Hyper]

# Where gradients come and go, a bucket breaks at once, so don't make one on every step.
_STEPS_BETWEEN_BUCKETS = 16

_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


class _Options(NamedTuple):
    """A group's options, checked. They hold while it has the very same `contents`.

    Groups whose options have one `key` are stepped as one.
    """

    contents: list[Any]
    values: Mapping[str, Any]
    slots: tuple[Slot, ...]
    bits: tuple[float, ...]
    key: Hashable


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


class Planner:
    """All of this can be worked out again from the parameters and their state, so none is saved.

    Args:
        caller: The name to put in messages.
        rule: The optimizer's rule.
        by_entry: As in `Step`.
        averaging: The optimizer's moving average, if it has one.

    Attributes:
        bindings: By the parameter's `id`.
    """

    def __init__(
        self, caller: str, rule: Rule, *, by_entry: bool, averaging: Averaging | None
    ) -> None:
        self._caller, self._own_rule, self._by_entry = caller, rule, by_entry
        lazy = "weight_decay=0" if rule.idle is only_decay else "lazy=True"
        self.costs = Costs(caller, lazy)
        self.dense_gradients = DenseGradients(self.costs)
        self.bindings: dict[int, Binding] = {}
        self._buckets: dict[int, DenseBucket] = {}  # by position among the groups, once merged
        self._options: dict[int, _Options] = {}  # by the group's position
        self._holdings: list[Any] = []  # the groups and the state's items, when last looked at
        self._positions: dict[int, int] = {}  # of each parameter among all, by its id
        self._plans, self._any_aliased = 0, False
        self.set_averaging(averaging)

    def set_averaging(self, averaging: Averaging | None) -> None:
        self._averaging, self._options = averaging, {}
        self._rule = self._own_rule if averaging is None else average.with_slot(self._own_rule)

    def plan(self, groups: ParamGroups, states: States, read: ReadOptions) -> Step:
        """Check every gradient, and return the step that is to be taken."""
        decay = None
        if self._averaging is not None:
            self._averaging.refuse_if_applied(f"{self._caller}.step")
            decay, self._averaging.is_new = self._averaging.decay, False
        step = Step(
            self._caller,
            self._own_rule,
            self.costs,
            self.dense_gradients,
            by_entry=self._by_entry,
            decay=decay,
        )
        forced, rebound = _backends.forced(), False
        self._plans += 1
        holdings = [*groups, *states, *states.values()]
        if not same_objects(holdings, self._holdings):
            self._holdings, self._buckets, self._options = holdings, {}, {}
            self._review(groups)
        for number, (options, params) in enumerate(self._merge(groups, read)):
            h, setup = SimpleNamespace(**options.values), (options.slots, options.bits, forced)
            step.begin_group(h, options.slots)
            bucket = self._buckets.get(number)
            grads = None if bucket is None else bucket.gradients(params, setup)
            if bucket is not None and grads is not None:
                step.add_bucket(bucket, grads)
            else:
                bucket = None
                self._buckets.pop(number, None)
            for _, param in enumerate(params) if bucket is None else bucket.others:
                grad = param.grad
                if grad is None and (decay is None or not states.get(param)):
                    continue
                state, binding = states[param], self.bindings.get(id(param))
                by_rows = type(grad) is Gradient or (
                    grad is not None and grad.layout is not torch.strided
                )
                is_bound = binding is not None and (binding.table is not None or not by_rows)
                if binding is None or not is_bound or not binding.is_current(state, setup):
                    if id(param) not in self._positions:
                        self._review(groups)
                    del binding  # It holds the memory, which the new one must find free.
                    index, rebound = self._positions[id(param)], True
                    binding = self.bind(h, param, index, state, as_table=by_rows)
                if grad is None:
                    step.add_paused(binding)
                else:
                    step.add(binding, grad)
            due = bucket is None and self._plans % _STEPS_BETWEEN_BUCKETS == 2 and not rebound
            if due and (bucket := step.make_bucket(params)) is not None:
                self._buckets[number] = bucket
        if rebound and self._review(groups):
            return self.plan(groups, states, read)
        step.prepare()
        return step

    def _merge(
        self, groups: ParamGroups, read: ReadOptions
    ) -> Iterable[tuple[_Options, list[Tensor]]]:
        """Pair options with their parameters. Aliased ones must be stepped in the user's order."""
        merged: dict[Hashable, tuple[_Options, list[Tensor]]] = {}
        for number, group in enumerate(groups):
            options = self._options_of(number, group, read)
            key = number if self._any_aliased or len(groups) == 1 else options.key
            merged.setdefault(key, (options, []))[1].extend(group["params"])
        return merged.values()

    def _options_of(self, number: int, group: dict[str, Any], read: ReadOptions) -> _Options:
        known, contents = self._options.get(number), [*group, *group.values()]
        if known is not None and same_objects(contents, known.contents):
            return known
        h, rule = read(group), self._rule
        values = vars(h)
        key = tuple(values.items()) if _is_immutable(tuple(values.values())) else number
        options = _Options(
            contents, values, entries.active_slots(rule, h), entries.slot_bits(rule, h), key
        )
        # A tensor or a list can change in place. With a schedule, there is no point in looking.
        if (known is None or self._plans % _STEPS_BETWEEN_BUCKETS == 0) and all(
            _is_immutable(group[name]) for name in values if name in group
        ):
            self._options[number] = options
        return options

    def bind(
        self, h: Hyper, param: Tensor, index: int, state: dict[str, Any], *, as_table: bool = False
    ) -> Binding:
        """Bind a parameter and its state, unless there is a current binding."""
        caller, rule, slots = self._caller, self._rule, entries.active_slots(self._rule, h)
        setup = (slots, entries.slot_bits(rule, h), _backends.forced())
        previous = self.bindings.get(id(param))
        was_table = previous is not None and previous.table is not None
        if previous is not None and previous.is_current(state, setup) and was_table >= as_table:
            return previous
        entries.check_parameter(caller, param)
        strides = zip(param.shape, param.stride(), strict=True)
        if param.numel() and any(stride == 0 and size > 1 for size, stride in strides):
            raise ValueError(
                f"{caller}: a parameter of shape {tuple(param.shape)} is an expanded view, whose "
                "elements share memory. Clone it before making it a parameter."
            )
        first = entries.conform(caller, rule, h, param, index, state)
        encodings = {entries.encoding_of(s, rule, h, param): entries.initial(s, h) for s in slots}
        as_table = as_table or was_table or isinstance(param, Weight)
        kind = TableBinding if as_table and not param.is_meta else Binding
        self.bindings[id(param)] = binding = kind(param, state, encodings, setup)
        binding.first, self._buckets = first, {}
        if previous is not None:
            binding.first, binding.cost = first or previous.first, previous.cost
            binding.aliased = previous.aliased
        return binding

    def _review(self, groups: ParamGroups) -> bool:
        """Take stock after parameters have changed. Return whether a plan must be made again."""
        params = [param for group in groups for param in group["params"]]
        self._positions = {id(param): index for index, param in enumerate(params)}
        self.bindings = {k: b for k, b in self.bindings.items() if k in self._positions}
        changed = weight.separate(params)
        aliased = weight.overlapping([param for param in params if not is_lazy(param)])
        self._any_aliased = bool(aliased)
        for key, binding in self.bindings.items():
            if binding.aliased != (key in aliased):
                binding.aliased, changed = key in aliased, True
        if changed:
            self._buckets = {}
        return changed
