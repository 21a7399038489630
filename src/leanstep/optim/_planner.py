"""What an optimizer remembers about its parameters between steps, and how it plans one."""

from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from leanstep import _backends
from leanstep._backends import memory
from leanstep._rules.rule import Hyper, Rule, Slot
from leanstep.optim import _state
from leanstep.optim._binding import Binding
from leanstep.optim._routine import Routine, are
from leanstep.optim._step import Step

Groups = list[dict[str, Any]]
States = Mapping[Tensor, dict[str, Any]]

# Where gradients come and go, a routine breaks at once, so don't make one on every step.
_STEPS_BETWEEN_ROUTINES = 16

_IMMUTABLE = frozenset({float, int, bool, str, type(None)})


class _Options(NamedTuple):
    """A group's options, checked. They hold while it has the very same `contents`."""

    contents: list[Any]
    values: Mapping[str, Any]
    slots: tuple[Slot, ...]


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


class Planner:
    """All of this can be worked out again from the parameters and their state, so none is saved.

    Args:
        caller: The name to put in messages.
        rule: The optimizer's rule.
        by_entry: As in `Step`.
    """

    def __init__(self, caller: str, rule: Rule, *, by_entry: bool) -> None:
        self._caller, self._rule, self._by_entry = caller, rule, by_entry
        self._bindings: dict[int, Binding] = {}  # by the parameter's id
        self._routines: dict[int, Routine] = {}  # by the group's position
        self._options: dict[int, _Options] = {}  # likewise
        self._holdings: list[Any] = []  # the groups and the state's items, when last looked at
        self._plans = 0

    def plan(self, groups: Groups, states: States, read: Callable[[dict[str, Any]], Hyper]) -> Step:
        """Check every gradient, and return the step that is to be taken."""
        step, forced = Step(self._caller, by_entry=self._by_entry), _backends.forced()
        start, rebound = 0, False
        self._plans += 1
        holdings = [*groups, *states, *states.values()]
        if not are(holdings, self._holdings):
            self._holdings, self._routines, self._options = holdings, {}, {}
            self._review(groups)
        for number, group in enumerate(groups):
            options, params = self._options_of(number, group, read), group["params"]
            h, setup = SimpleNamespace(**options.values), (options.slots, forced)
            step.begin_group(h)
            routine = self._routines.get(number)
            grads = None if routine is None else routine.gradients(params, setup)
            if routine is not None and grads is not None:
                step.add_routine(routine, grads)
            else:
                routine = None
                self._routines.pop(number, None)
            for index, param in enumerate(params) if routine is None else routine.others:
                grad = param.grad
                if grad is None:
                    continue
                state, binding = states[param], self._bindings.get(id(param))
                if binding is None or not binding.is_current(state, setup):
                    binding, rebound = self._bind(h, param, start + index, state), True
                step.add(binding, grad)
            due = routine is None and self._plans % _STEPS_BETWEEN_ROUTINES == 2 and not rebound
            if due and (routine := step.make_routine(params)) is not None:
                self._routines[number] = routine
            start += len(params)
        if rebound and self._review(groups):
            return self.plan(groups, states, read)
        return step

    def _options_of(
        self, number: int, group: dict[str, Any], read: Callable[[dict[str, Any]], Hyper]
    ) -> _Options:
        known, contents = self._options.get(number), [*group, *group.values()]
        if known is not None and are(contents, known.contents):
            return known
        h = read(group)
        options = _Options(contents, vars(h), _state.active_slots(self._rule, h))
        # A tensor or a list can change in place. With a schedule, there is no point in looking.
        if (known is None or self._plans % _STEPS_BETWEEN_ROUTINES == 0) and all(
            _is_immutable(group[name]) for name in options.values if name in group
        ):
            self._options[number] = options
        return options

    def _bind(self, h: Hyper, param: Tensor, index: int, state: dict[str, Any]) -> Binding:
        previous = self._bindings.get(id(param))
        if previous is not None:
            previous.release()
        binding = Binding(self._caller, self._rule, h, param, index, state)
        if previous is not None:
            binding.succeed(previous)
        self._bindings[id(param)] = binding
        return binding

    def _review(self, groups: Groups) -> bool:
        """Take stock after parameters have changed. Return whether a plan must be made again."""
        params = {id(p): p for group in groups for p in group["params"] if not is_lazy(p)}
        self._bindings = {key: binding for key, binding in self._bindings.items() if key in params}
        aliased, changed = memory.overlapping(params.values()), False
        for key, binding in self._bindings.items():
            if binding.aliased != (key in aliased):
                binding.release()
                binding.aliased, changed = key in aliased, True
        if changed:
            self._routines = {}
        return changed

    def release(self, cause: str | None) -> None:
        """Bring every row up to date, and take the guards off."""
        for binding in self._bindings.values():
            binding.release(cause)
