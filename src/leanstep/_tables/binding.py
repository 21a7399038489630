"""One parameter as one optimizer trains it."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import Columns, int64_at
from leanstep._dtensors import is_dtensor, local
from leanstep._rules.average import AVERAGE
from leanstep._rules.encoding import Format
from leanstep._rules.rule import Kind
from leanstep._tables import elements, gradient, weight
from leanstep._tables import state as entries
from leanstep._tables.costs import SMALLEST_TOLD_OF, Costs, Fallback
from leanstep._tables.encoded import Encoded, stored_names
from leanstep._tables.state import SEED, STEP
from leanstep._tables.storage import FIXED, Column
from leanstep._tables.table import State, Table
from leanstep._tables.weight import Weight
from leanstep._tables.wrapper import memory_of


class Binding:
    """Ties a parameter and its entry in `optimizer.state` to the memory that kernels work on.

    Users may replace, move or resize any of the tensors between steps. So each step first asks
    `is_current`, and makes a new binding if anything has changed. This kind is for a parameter
    whose gradients are dense.

    Args:
        param: The weights.
        state: Its entry in `optimizer.state`, which must fit it already.
        encodings: The slots in use, each with the value at which it starts.
        setup: What its group's options call for.

    Attributes:
        tensors: The parameter, and the state that has rows, as users see them.
        count: The step count, as a view of the tensor in the state.
        first: Whether a slot was made for this binding and has yet to be updated.
        aliased: Whether another parameter of the optimizer lies in the same memory.
        is_flattened: Whether its table has a row for each element. See `elements.py`.
        cost: What its last step cost, and why if that was more than the rows listed.
    """

    table: Table | None = None
    first = aliased = is_flattened = False
    cost: tuple[str, str] | None = None

    def __init__(
        self, param: Tensor, state: dict[str, Any], encodings: Mapping[Encoded, float], setup: Any
    ) -> None:
        self.param, self.state, self.encodings, self.setup = param, state, encodings, setup
        self.names = stored_names(list(encodings))
        self._average = AVERAGE.name if any(e.slot is AVERAGE for e in encodings) else None
        self.tensors = (param, *(state[name] for name in self.names))
        self.dtype, self.device = param.dtype, param.device
        self.is_plain = param.dim() > 0 and not param.is_complex()
        self.count = int64_at(state[STEP])
        narrow = any(encoded.format is not Format.FULL for encoded in encodings)
        self._seed = state[SEED] if narrow or param.element_size() == 2 else None
        self._find_memory()
        self._values = list(state.values())
        plain = [v for v in self._values if isinstance(v, Tensor) and not isinstance(v, Weight)]
        self._plain, self._addresses = plain, list(map(Tensor.data_ptr, plain))
        self._types = list(map(type, plain))
        self._parts = [_layout_of(local(t)) for t in self.tensors if is_dtensor(param)]
        self._layout = None if isinstance(param, Weight) else _layout_of(param)

    def _find_memory(self) -> None:
        for tensor in self.tensors[1:]:  # State that was moved here from a table.
            if isinstance(tensor, Weight):
                weight.make_plain(tensor)
        weights, *slots = map(_own_view, self.tensors)
        self._columns = Columns(weights, slots, tuple(e.format for e in self.encodings))
        self._columns.seed_source = None if self._seed is None else int64_at(self._seed)
        self._choose_backends()

    def _choose_backends(self) -> None:
        columns = self.columns
        columns.check_memory()
        by_row = any(e.slot.kind is not Kind.ELEMENT or e.format.has_scales for e in self.encodings)
        self.dense = _backends.select(columns, by_row=by_row)
        #: Parameters of one kind can share a launch.
        self.dense_kind = (self.dense, self.device, columns.layout.flattened)

    @property
    def columns(self) -> Columns:
        return self._columns

    def is_current(self, state: dict[str, Any], setup: Any) -> bool:
        """Tell whether this still describes the parameter, given what its options now call for."""
        param = self.param
        if isinstance(param, Weight) or not self._has_its_state(state, setup):
            return False
        # FSDP2 may replace this rank's part inside the same tensor.
        if self._parts and list(map(_layout_of, map(local, self.tensors))) != self._parts:
            return False
        return _layout_of(param) == self._layout

    def _has_its_state(self, state: dict[str, Any], setup: Any) -> bool:
        return (
            state is self.state
            and setup == self.setup
            and len(state) == len(self._values)
            and all(map(is_, state.values(), self._values))
            and [*map(type, self._plain)] == self._types
            and [*map(Tensor.data_ptr, self._plain)] == self._addresses
        )

    def prepare_for_all_rows(self) -> None:
        """Make ready for an update that knows nothing of rows being behind."""
        self.columns.choose_noise(self.count.value)
        self.cost = "dense", ""


def _own_view(tensor: Tensor) -> Tensor:
    """Take no alias if there is no need: were this to become a table, that would be in its way."""
    part = memory_of(local(tensor), "a step")
    return part if part.dim() and not part.is_complex() else part.data


def _layout_of(param: Tensor) -> tuple[Any, ...]:
    return param.data_ptr(), param.dtype, param.shape, param.stride()


class TableBinding(Binding):
    """The binding of a table. If the parameter can't own one, a table stands beside it, lent.

    Attributes:
        rows: The state, as the table has it.
    """

    table: Table

    def _find_memory(self) -> None:
        param, flat = self.param, elements.flatten(self.tensors, self.encodings)
        self.is_flattened = flat is not None
        owned = vars(param)["_table"] if self.is_flattened else weight.own(param)
        self.table = table = Table(local(param)) if owned is None else owned
        self.is_owned = owned is not None
        columns = flat or [
            weight.own_state(tensor, table) if owned else Column(local(tensor), FIXED)
            for tensor in self.tensors[1:]
        ]
        self._version = table.version
        named = dict(zip(self.names, columns, strict=True))
        self.rows = State(list(self.encodings), named, self._seed)
        self.rows.is_in_use = weakref.ref(self)
        table.states.add(self.rows)
        if table.storage.grows:
            self.rows.fresh = self._fresh_rows()
            tensors = list(map(weakref.ref, self.tensors[1:]))
            self.rows.on_growth = functools.partial(_follow_growth, tensors)

    def _fresh_rows(self) -> list[Tensor | None]:
        row = torch.empty((1, *self.table.row_shape), dtype=self.dtype, device=self.device)
        fresh: dict[str, Tensor] = {}
        for encoded, value in self.encodings.items():
            fresh |= zip(encoded.names, entries.start(encoded, row, value), strict=True)
        return [None if name == self._average else fresh[name] for name in self.names]

    def attach(self, costs: Costs) -> None:
        """Make this the optimizer whose steps the table's rows may miss."""
        table = self.table
        if table.state is self.rows:
            return
        if table.state.is_in_use() and table.state.columns != self.rows.columns:
            table.flush("a second optimizer on the same parameter")
        table.attach(self.rows)
        # A user who asked for a sparse table is told of any cost. `sparsify` takes them all.
        table.costs, is_small = costs, table.shape.numel() < SMALLEST_TOLD_OF
        table.is_quiet = is_small and gradient.is_sparsified(self.param)
        self._choose_backends()
        # A GPU's row kernels are made for one width.
        row = None if table.backend in (_backends.cpu, _backends.portable) else table.row_shape
        self.sparse_kind = (self.dense_kind, table.backend, row, table.storage.on_disk and table)

    @property
    def columns(self) -> Columns:
        return self.table.columns

    def is_current(self, state: dict[str, Any], setup: Any) -> bool:
        if not self.is_owned:
            return super().is_current(state, setup) and self.fallback() is not None
        table = self.table
        is_same = self.param.__dict__.get("_table") is table and table.version == self._version
        return is_same and self._has_its_state(state, setup)

    def fallback(self) -> Fallback | None:
        """Take the table's memory back if it is lent, or say why its rows must stay current."""
        if not self.is_owned:
            return weight.why_not_a_weight(self.param)
        return weight.reclaim(self.table, self.tensors) if self.table.lent else None

    def prepare_for_all_rows(self) -> None:
        self.table.flush()
        self.table.keep(None)
        self.table.forget_changes("a step had a dense gradient for it")
        super().prepare_for_all_rows()


def _follow_growth(tensors: Sequence[weakref.ref[Tensor]]) -> None:
    for reference in tensors:
        if isinstance(tensor := reference(), Weight):
            tensor.follow_column()
