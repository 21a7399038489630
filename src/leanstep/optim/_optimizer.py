"""The base of every optimizer: torch's interface, on the engine."""

import ctypes
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from leanstep import _options
from leanstep._backends.base import refuse_capture
from leanstep._interrupts import Uninterrupted
from leanstep._rules.average import AVERAGE
from leanstep._rules.rule import Hyper, Rule
from leanstep._tables import gradient, gradient_hooks, modules, weight
from leanstep._tables import state as entries
from leanstep._tables.averages import Averaging
from leanstep._tables.binding import Binding, TableBinding
from leanstep._tables.index import is_left_out
from leanstep._tables.lock import LOCK
from leanstep._tables.planner import Planner
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight, index_of
from leanstep._torch import eager, is_ordinary, optimizer_step, set_grad_enabled, without_overrides
from leanstep.optim import _sparse_operators, _state_dict


def options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the options out of a constructor's `locals()`, so that they are listed only once."""
    return {k: v for k, v in arguments.items() if k not in ("self", "params", "__class__")}


class AuxiliaryParameters(NamedTuple):
    """All that an optimizer needs to resume, besides its options.

    Attributes:
        local: Every parameter's state (step count, moments, accumulators), in a fixed order.
        shared: The iteration counter, as one int64 tensor.
    """

    local: list[Tensor]
    shared: list[Tensor]


class Optimizer(torch.optim.Optimizer):
    """What all of leanstep's optimizers have in common.

    It is a `torch.optim.Optimizer`, with closures, hooks, named parameters and state dicts. Use it
    in annotations and with `isinstance`. To make a new optimizer, use `from_rule`.

    Signatures, defaults and results are torch's, but state is made with the optimizer and follows
    `model.to(...)`, and options are checked at every step. To grow or prune a table, edit its
    state's rows as you edit the weight's. A `DTensor` parameter gets `DTensor` state.

    Missed steps are replayed one by one, at a cost that grows with the table, under L2
    `weight_decay` (except in `SGD`), an `eps` below 1e-18, or an `alpha` above 1. A table of under
    16,384 elements is then stepped densely. A parameter that isn't row-major is stepped by torch's
    operations, which are slower than the fused kernels.

    **Half precision.** Arithmetic and state are float32, and weights are rounded stochastically.
    The noise is a hash of an element's position, the step count and the state's `rounding_seed`.
    That seed comes from `torch.initial_seed()` and the parameter's position, or from the position
    alone if there is a process group, so that replicas round alike. A row is rounded once for all
    the steps that it missed, so runs that flush or save at different steps get different noise. A
    float32 gradient is rounded for a bfloat16 parameter, and refused for a float16 one.

    **`state_bits`.** At 16 bits, state is bfloat16. At 8 bits, `exp_avg` becomes `exp_avg_codes`, a
    tiny float for each element, and `exp_avg_scales`, each row's largest magnitude; other state
    likewise. Zero is exact, and a divisor never rounds to zero. A group's width can be changed
    during a run. Some state keeps more bits than you ask for:

    | state | bits |
    | --- | --- |
    | of a parameter with under 4,096 elements, unless it is sharded or dynamic | 32 |
    | of a float64 or complex parameter, or with one number a row | unchanged |
    | centered `RMSprop`'s two averages, whose difference must not turn negative | 32 |
    | of rows that have under 8 elements, aren't contiguous, or are cut between ranks | 16 for 8 |
    """

    _rule: ClassVar[Rule]
    _limits: ClassVar[Mapping[str, _options.Limit]] = _options.LIMITS
    _step_format: ClassVar[_state_dict.StepFormat] = "float"
    _by_entry: ClassVar[bool] = False
    #: Numeric options that the state dicts of torch, or of an earlier release, don't have.
    _newer_options: ClassVar[tuple[str, ...]] = ("state_bits",)
    #: Keys of a saved group that aren't the constructor's arguments.
    _group_marks: ClassVar[tuple[str, ...]] = _state_dict.MARKS
    #: The parameters of the groups added so far, while the constructor runs.
    _listed: set[Tensor] | None = None
    #: The result of `sparse_modules`, kept while the constructor runs.
    _modules: dict[int, torch.nn.Module] | None = None
    #: Set by an `EMA`.
    _averaging: Averaging | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        """Let a class be called with a saved group's options, as torch's can be."""
        super().__init_subclass__(**options)
        if (initialise := vars(cls).get("__init__")) is not None:

            @functools.wraps(initialise)
            def without_marks(self: Optimizer, *args: Any, **kwargs: Any) -> None:
                initialise(
                    self, *args, **{k: v for k, v in kwargs.items() if k not in cls._group_marks}
                )

            cls.__init__ = without_marks  # type: ignore[method-assign]

    @classmethod
    def __subclasses__(cls) -> list[Any]:
        """List none, for the sake of libraries that register each of torch's optimizers by name.

        PyKEEN does so when it is imported, and would fail on finding a second `Adam`.
        """
        return []

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError("Optimizer is abstract. Use a subclass, or make one with from_rule.")
        self._forget()
        self._iteration = torch.zeros((), dtype=torch.int64, device="cpu")
        self.defaults = defaults
        self._read(defaults, running=False)
        self._listed, self._modules = set(), modules.sparse_modules()
        super().__init__(params, defaults)
        del self._listed, self._modules

    @eager
    def _forget(self) -> None:
        _sparse_operators.install()
        self._kept_steps = vars(self).get("_kept_steps", _state_dict.KeptSteps())
        self._planner = Planner(
            type(self).__name__, self._rule, by_entry=self._by_entry, averaging=self._averaging
        )

    def _read(self, group: Mapping[str, Any], *, running: bool = True) -> Hyper:
        """Check a group's options, and return them as the rule takes them."""
        names = [name for name in self.defaults if name in group or self._is_required(name)]
        h = _options.read(type(self).__name__, group, names, self._limits, running=running)
        if not running:
            self._check_together(h)
        return h

    def _is_required(self, name: str) -> bool:
        return name in self._limits and name not in self._newer_options

    def _check_together(self, h: Hyper) -> None:
        """Raise `ValueError` if options that are valid alone don't go together."""

    def _parameters(
        self, first_group: int = 0, first_index: int = 0
    ) -> Iterator[tuple[int, Tensor, Hyper]]:
        """Yield each materialised parameter, with its position and its group's options."""
        index = first_index
        for group in self.param_groups[first_group:]:
            h = self._read(group)
            for param in group["params"]:
                if not is_lazy(param):
                    yield index, param, h
                index += 1

    def _make_state(
        self, *, first_group: int = 0, first_index: int = 0, frozen_too: bool = False
    ) -> None:
        """Give state to the parameters that lack it.

        Torch waits for the first gradient. But torch.distributed.checkpoint fills an optimizer that
        has no state by stepping it, which would move the step count.
        """
        known = modules.sparse_modules() if self._modules is None else self._modules
        with Uninterrupted(LOCK), without_overrides():
            for index, param, h in self._parameters(first_group, first_index):
                _adopt_parameter(param, known.get(id(param)))
                wanted = param.requires_grad or (frozen_too and param.is_floating_point())
                if wanted and not self.state.get(param):
                    state = self.state[param]
                    entries.conform(type(self).__name__, self._rule, h, param, index, state)
                if (ids := index_of(param)) is not None:
                    ids.optimizers.add(self)
                if isinstance(param, Weight) and self.state.get(param):
                    self._planner.bind(h, param, index, self.state[param])

    def _bindings(self, only: Collection[Tensor]) -> Iterator[Binding]:
        """Bind each parameter in `only` that has state, whether or not it has been stepped."""
        for index, param, h in self._parameters():
            if param in only and self.state.get(param):
                with Uninterrupted(LOCK), without_overrides():
                    binding = self._planner.bind(h, param, index, self.state[param])
                yield binding

    def _attached(self, only: Collection[Tensor]) -> Iterator[TableBinding]:
        """Like `_bindings`, but only for tables, each of which is attached to this optimizer."""
        for binding in self._bindings(only):
            if isinstance(binding, TableBinding):
                binding.attach(self._planner.costs)
                yield binding

    def _averages(self) -> dict[Tensor, Tensor]:
        """Return the moving averages, by parameter. One that has no state is its own average."""
        if self._averaging is None:
            return {}
        return {b.param: b.state[AVERAGE.name] for b in self._bindings(self.state)}

    def _restart_averages(self, averaging: Averaging | None) -> None:
        """Drop any moving averages. With `averaging`, start new ones from the weights."""
        with Uninterrupted(LOCK):
            self.flush()
            for state in self.state.values() if averaging or self._averaging else ():
                state.pop(AVERAGE.name, None)
            self._averaging = averaging
            self._planner.set_averaging(averaging)
            self._make_state()
            for _ in self._attached(self.state):
                pass

    def _apply_state_bits(self) -> None:
        """Convert state to its group's width now. Otherwise the next step would."""
        with Uninterrupted(LOCK), without_overrides():
            for index, param, h in self._parameters():
                state = self.state.get(param)
                if state and not entries.has_its_width(self._rule, h, param, state):
                    self._planner.bind(h, param, index, state)

    def _drop_unused_state(self) -> None:
        """Forget the state made for parameters that were replaced before they took a step."""
        params = {id(param) for group in self.param_groups for param in group["params"]}
        for key, state in list(self.state.items()):
            if isinstance(key, Tensor) and id(key) not in params and not state.get(entries.STEP):
                del self.state[key]

    def _append_group(self, group: dict[str, Any]) -> int:
        """Have torch check and append a group. Return how many parameters come before it."""
        groups, listed = self.param_groups, self._listed
        if listed is None:
            super().add_param_group(group)
            return sum(len(earlier["params"]) for earlier in groups[:-1])
        # Torch compares a group with every earlier one, which would make the constructor quadratic.
        # One is enough for it to check that all groups have names or none has.
        self.param_groups = groups[-1:]
        try:
            super().add_param_group(group)
        finally:
            self.param_groups = groups
        if not listed.isdisjoint(group["params"]):
            raise ValueError("some parameters appear in more than one parameter group")
        groups.append(group)
        first_index = len(listed)
        listed.update(group["params"])
        return first_index

    @eager
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters, with options of its own, as in torch."""
        first_index = self._append_group(param_group)
        try:
            params = self.param_groups[-1]["params"]
            self._read(self.param_groups[-1], running=False)
            for param in params:
                if not is_lazy(param):
                    entries.check_parameter(type(self).__name__, param)
            if len(set(params)) != len(params):
                raise ValueError(
                    f"{type(self).__name__}: a group lists a parameter twice, so it would be "
                    "stepped twice. List it once: dict.fromkeys(params) does that, in order."
                )
        except ValueError:
            self.param_groups.pop()
            raise
        self._make_state(first_group=len(self.param_groups) - 1, first_index=first_index)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @optimizer_step
    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, dense or sparse. `.grad` is left as it is.

        Bad input is refused before anything is written. A signal's handler runs before or after
        the step, never in the middle.

        Args:
            closure: Computes the loss and its gradients again. Its result is returned.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        refuse_capture(type(self).__name__)
        grad_enabled = torch.is_grad_enabled()
        with Uninterrupted(LOCK), without_overrides():
            try:
                set_grad_enabled(False)
                self._planner.plan(self.param_groups, self.state, self._read).run()
                iteration = ctypes.c_int64.from_address(self._iteration.data_ptr())
                iteration.value += 1
                if self._kept_steps:
                    self._kept_steps.follow()
                if iteration.value == 1:
                    self._drop_unused_state()
            finally:
                set_grad_enabled(grad_enabled)
        return loss

    @eager
    def flush(self) -> None:
        """Bring every row of every parameter, and its state, up to date in memory.

        No read needs this. It only chooses when the time for that is spent.
        """
        for table in self._tables():
            if not table.storage.on_disk:  # Its rows would only catch up later, in more hops.
                table.flush()

    def _tables(self) -> list[Table]:
        params = (param for group in self.param_groups for param in group["params"])
        return [param._table for param in params if isinstance(param, Weight)]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's `.grad` to None, or else to zero, as in torch."""
        if set_to_none:
            self.clear_grad()
        else:
            super().zero_grad(set_to_none=False)

    @eager
    def clear_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    @eager
    def auxiliary_parameters(self) -> AuxiliaryParameters:
        """Return the optimizer's own tensors, up to date.

        Copying them, in order, into those of a fresh optimizer resumes the run.
        """
        self._make_state(frozen_too=True)
        self._apply_state_bits()
        local = []
        for _, param, h in self._parameters():
            state, names = (
                self.state.get(param, {}),
                list(entries.host_dtypes(self._rule, h, param)),
            )
            for slot in self._rule.slots:
                names += held.names if (held := entries.held_encoding(slot, state)) else ()
            local += [state[name] for name in names if name in state]
        return AuxiliaryParameters(local, [self._iteration])

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return the state, up to date, in the format of torch's optimizer of the same name.

        Each group also has `lazy`, `state_bits`, `leanstep_format` and `leanstep_iteration`. `SGD`
        has a `step`, and a parameter with anything in under 32 bits has a `rounding_seed`. As in
        torch, the tensors are not copies. Torch can't read 8-bit state, and it casts all state to
        the parameter's dtype, in which float16 can lose the second moments.
        """

        def export(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            # `leanstep.save` stores the averages with the optimizer's state.
            if self._averaging is not None and not is_left_out():
                packed["state"] = {
                    key: {name: value for name, value in entry.items() if name != AVERAGE.name}
                    for key, entry in packed["state"].items()
                }
            return _state_dict.export(
                packed, self.param_groups, int(self._iteration), self._step_format, self._kept_steps
            )

        self._drop_unused_state()
        self._apply_state_bits()
        with LOCK, self.register_state_dict_post_hook(export, prepend=True):
            self._kept_steps.follow()
            return super().state_dict()

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state dict, ours or torch's. One that doesn't fit changes nothing.

        Each group keeps its own `state_bits`, and the state is converted to that width.
        """
        loaded: _state_dict.Loaded
        averages, steps = self._averages(), self._planner.costs.steps
        costs = {key: binding.cost for key, binding in self._planner.bindings.items()}

        # Torch would cast all state to the parameter's dtype, so it is only shown the groups.
        # Doing this in hooks keeps users' own hooks on the outside, where they see everything.
        def divert(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal loaded
            for table in self._tables():  # An earlier optimizer's state may be taking up room.
                table.let_go_of_state()
            loaded = _state_dict.parse(
                f"{type(self).__name__}.load_state_dict",
                saved,
                self.param_groups,
                self.state,
                self._rule,
                self._step_format,
                self._complete,
            )
            return loaded.rest

        def install(_: Any) -> None:
            self.state.update(loaded.state)
            self._iteration.fill_(loaded.iteration)
            for param, average in averages.items():
                self.state[param].setdefault(AVERAGE.name, average)
            self._make_state()
            for _ in self._attached(
                loaded.state.keys() | averages.keys()
            ):  # Tables then let go of the state they had.
                pass
            self._planner.costs.steps = steps  # `summary` goes on reporting the steps so far.
            for key, binding in self._planner.bindings.items():
                binding.cost = costs.get(key)

        with (
            Uninterrupted(LOCK),
            self.register_load_state_dict_pre_hook(divert),
            self.register_load_state_dict_post_hook(install, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _complete(self, saved: dict[str, Any], current: dict[str, Any]) -> _state_dict.Group:
        """Give a saved group the flags that it lacks, such as `lazy`, and read its options."""
        if missing := [n for n in self.defaults if self._is_required(n) and n not in saved]:
            raise ValueError(
                f"{type(self).__name__}.load_state_dict: a group lacks the options {missing}. It "
                "must come from an optimizer of the same kind. Nothing was changed."
            )
        group = {name: current[name] for name in self.defaults if name in current} | saved
        if "state_bits" in current:  # Loading converts the state to the width that was asked for.
            group["state_bits"] = current["state_bits"]
        return group, self._read(group)

    def __getstate__(self) -> dict[str, Any]:
        growing = [(p, index_of(p)) for _, p, _ in self._parameters()]
        owners = [(p, index.storage, index) for p, index in growing if index is not None]
        return super().__getstate__() | {
            "_iteration": self._iteration,
            "_owners": owners,
            "_averaging": self._averaging,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        for param, storage, index in state.pop("_owners", ()):  # A copy of a parameter has neither.
            weight.own(param, storage, index)
        is_copy = not hasattr(self, "_planner")  # If not, `load_state_dict` has called this.
        super().__setstate__(state)
        self._forget()
        self._iteration = self._iteration.cpu()  # `torch.load` may have mapped it elsewhere.
        if is_copy:
            self._make_state()


def _adopt_parameter(param: Tensor, module: torch.nn.Module | None) -> None:
    """Do for a parameter what can't wait until its first step. `module` has `sparse=True`."""
    if module is not None and param.requires_grad:
        modules.own_tables(module)
    elif gradient.is_sparsified(param):
        weight.own(param)
    if not isinstance(param, Weight) and param.dim() == 2 and is_ordinary(param):
        # Only a matrix can get one from torch's lookups.
        gradient_hooks.wrap_sparse_gradients(param)
