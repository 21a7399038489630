"""A parameter and its state, checked and ready for the kernels."""

import ctypes
from typing import Any

from torch import Tensor

from leanstep import _backends
from leanstep._backends import memory, rounding
from leanstep._backends.base import HALF, Table
from leanstep._deferred import guard
from leanstep._deferred.ledger import Ledger
from leanstep._rules.rule import Hyper, Rule
from leanstep._rules.tape import record_catch_up
from leanstep._torch import overrides_functions
from leanstep.optim import _state


class Binding:
    """What a step needs to know about one parameter, worked out once.

    Users may replace, move or resize any of the tensors between steps. So each step first asks
    `is_current`, and makes a new binding if anything has changed.

    Attributes:
        setup: The slots and the forced back end that it was made for.
        count: The parameter's step count, as a view of the tensor in its state.
        first: Whether a slot was made for this binding and has yet to be updated.
        guarded: The tensors that the ledger's catch-up reads or writes.
        aliased: Whether another parameter of the optimizer lies in the same memory.
        warned: Whether the user has been told that this parameter's steps have dense cost.
    """

    def __init__(
        self, caller: str, rule: Rule, h: Hyper, param: Tensor, index: int, state: dict[str, Any]
    ) -> None:
        _state.check_parameter(caller, param)
        if param.numel() and any(
            stride == 0 and size > 1
            for size, stride in zip(param.shape, param.stride(), strict=True)
        ):
            raise ValueError(
                f"{caller}: a parameter of shape {tuple(param.shape)} is an expanded view, whose "
                "elements share memory. Clone it before making it a parameter."
            )
        for tensor in (param, *state.values()):
            if isinstance(tensor, Tensor):
                guard.release(tensor)
        self.first = _state.conform(caller, rule, h, param, index, state)
        self.rule, self.param, self.state = rule, param, state
        self.slots = _state.active_slots(rule, h)
        self.tensors = (param, *(state[slot.name] for slot in self.slots))
        self.table = Table(param, self.tensors[1:])
        if self.table.ordinary and not param.is_meta:
            self.table.addresses()  # If the memory has been freed, say so before any write.
        self.count = ctypes.c_int64.from_address(state[_state.STEP].data_ptr())
        self.seed: Tensor | None = state.get(_state.SEED) if param.dtype in HALF else None
        self.by_row = _backends.select(self.table, by_row=True)
        self.elementwise = _backends.select(self.table, by_row=False)
        self.ledger: Ledger | None = None
        self.promotion = memory.promotion(self.table.weights)
        self.aliased, self.warned, self._sweeps = False, False, 0
        self.shape, self.dtype, self.device = param.shape, param.dtype, param.device
        self.is_plain = param.dim() > 0 and not param.is_complex()
        self.guarded: list[Tensor] = []
        self._obstacle: str | None = None
        self._looked_for_obstacle = False
        self.setup = (self.slots, _backends.forced())
        self._layout = (param.data_ptr(), param.dtype, param.shape, param.stride())
        names = (*(slot.name for slot in self.slots), *_state.host_dtypes(rule, param))
        self._held = [(name, state[name], state[name].data_ptr()) for name in names]

    def succeed(self, previous: "Binding") -> None:
        """Take over what an earlier binding of the parameter has warned of, or was about to."""
        self.warned = previous.warned
        self._sweeps = previous._sweeps if previous.ledger is None else previous.ledger.sweeps

    def is_current(self, state: dict[str, Any], setup: tuple[Any, ...]) -> bool:
        """Tell whether this still describes the parameter, given its slots and forced back end."""
        for name, tensor, address in self._held:
            if tensor.data_ptr() != address or state.get(name) is not tensor:
                return False
        param = self.param
        layout = (param.data_ptr(), param.dtype, param.shape, param.stride())
        return layout == self._layout and setup == self.setup and state is self.state

    def noise(self) -> int:
        """Return the key for this step's stochastic rounding."""
        return 0 if self.seed is None else rounding.noise_key(int(self.seed), self.count.value)

    def obstacle(self) -> str | None:
        """Say why this parameter's rows can't be left behind, if they can't."""
        if self.aliased:
            return "it shares memory with another parameter (clone one, unless you mean it)"
        if not self._looked_for_obstacle:
            self._looked_for_obstacle = True
            if not self.table.ordinary or overrides_functions(guard.plain_class(self.param)):
                self._obstacle = "its class overrides torch's operators, so reads can't be guarded"
            elif any(map(memory.is_shared, self.table.tensors)):
                self._obstacle = "it is in shared memory, where other processes would see old rows"
        return self._obstacle

    def open_ledger(self) -> Ledger:
        """Return the ledger, making it if this is the first step to leave rows behind."""
        if self.ledger is None:
            catch_up = record_catch_up(self.rule, self.slots)
            self.ledger = Ledger(self.table, catch_up, self.param, self._sweeps)
            self.guarded = [self.tensors[i] for i in catch_up.tape.touches]
        return self.ledger

    def release(self, cause: str | None = None) -> None:
        """Bring every row up to date and take the guards off."""
        for tensor in self.tensors:
            guard.release(tensor, cause)
        if self.ledger is not None:  # In case the guards went elsewhere, through swap_tensors.
            self.ledger.flush()
