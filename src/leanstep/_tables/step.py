"""One call of `step()`: everything is checked and planned, and only then is anything written."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep import _backends, _dtensors
from leanstep._backends import cpu
from leanstep._backends.base import BagRows, Groups, as_real, check_memory
from leanstep._history import Replay
from leanstep._rows import RowGradient, check_ids
from leanstep._rules import average
from leanstep._rules.recorder import record_catch_up, record_update
from leanstep._rules.rule import Hyper, Idle, Kind, L2DecayError, NoClosedFormError, Rule, Slot
from leanstep._rules.tape import Tape, Update
from leanstep._shards import is_shard, over_shards
from leanstep._tables import actions, dense_gradients, diagnosis
from leanstep._tables.averages import refuse_if_shown
from leanstep._tables.binding import Binding, TableBinding
from leanstep._tables.buckets import DenseBucket, can_join
from leanstep._tables.changes import Skipped
from leanstep._tables.cohort import Cohort
from leanstep._tables.costs import Costs, Fallback
from leanstep._tables.dense_gradients import DenseGradients
from leanstep._tables.gradient import Gradient
from leanstep._tables.storage import FIXED
from leanstep._tables.table import Table
from leanstep._tables.wrapper import Wrapper
from leanstep._torch import sparse_parts

_STILL, _SPARSE = Idle(), ("sparse", "")

# A smaller table stays in the cache, where a replay's arithmetic is all that a dense step costs.
_SMALLEST_REPLAYED = 2**14

# A step with fewer ids gains too little to pay for moving its table to huge pages.
_FEWEST_FOR_HUGE_PAGES = 512

_ALIASED = Fallback("it shares memory with another parameter", "Clone one, unless you mean it")

_table, _columns, _param = map(attrgetter, ("table", "columns", "param"))


@dataclass
class _Batch:
    """Parameters that one call of a back end can update. With `ids`, their gradients are sparse."""

    h: Hyper
    slots: tuple[Slot, ...]
    bindings: list[Any] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    ids: list[Tensor] = field(default_factory=list)


class Step:
    """Collects gradients with `add`, group by group, checks them with `prepare`, and then `run`s.

    Args:
        caller: The name to put in messages.
        rule: The optimizer's rule.
        costs: The optimizer's account of them.
        dense: Its record of tables' dense gradients.
        by_entry: Whether a gradient that lists single elements updates those alone, rather than
            the rows that hold them.
        decay: That of the optimizer's moving average, if it has one.
    """

    def __init__(
        self,
        caller: str,
        rule: Rule,
        costs: Costs,
        dense: DenseGradients,
        *,
        by_entry: bool,
        decay: float | None,
    ) -> None:
        self._caller, self._rule, self._costs, self._by_entry = caller, rule, costs, by_entry
        self._dense_gradients, self._decay = dense, decay
        self._paused: list[tuple[Binding, _Batch]] = []
        self._bindings: list[Binding] = []
        self._lenders: list[Any] = []  # tables on disk, of whose rows copies may be out
        self._plans: list[Callable[[], None]] = []
        self._actions: list[Callable[[], object]] = []
        self._fallbacks: dict[Fallback, list[Sequence[int]]] = {}
        self._wasted: list[tuple[torch.Size, diagnosis.Diagnosis]] = []

    def begin_group(self, h: Hyper, slots: tuple[Slot, ...]) -> None:
        self._h, self._slots = h, slots if self._decay is None else slots[:-1]  # the rule's own
        self._batches: dict[tuple[Any, ...], _Batch] = {}

    def add(self, binding: Any, grad: Tensor) -> None:
        """Check a parameter's gradient, and put it with those that can share its launch."""
        table, param = binding.table, binding.param
        if grad.shape != param.shape or grad.device != binding.device:
            raise ValueError(
                f"{self._caller}: a parameter of shape {tuple(param.shape)} on {binding.device} "
                f"has a gradient of shape {tuple(grad.shape)} on {grad.device}. Call zero_grad() "
                "after resizing or moving it. Nothing was updated."
            )
        if grad.dtype is not binding.dtype and binding.dtype is torch.float16:
            raise ValueError(
                f"{self._caller}: a float16 parameter has a {grad.dtype} gradient, which might "
                "overflow or vanish in float16. Leave grad_dtype alone, or make the parameter "
                "bfloat16. Nothing was updated."
            )
        if table is not None and table.state is not binding.rows:
            refuse_if_shown(self._caller, param)  # Another optimizer's average may be applied.
            binding.attach(self._costs)
        if table is None or table.lent:
            binding.columns.check_memory()
        self._bindings.append(binding)
        if binding.is_flattened:
            grad = (grad if grad.layout is torch.strided else grad.to_dense()).reshape(-1)
        is_ours = type(grad) is Gradient and grad._is_whole
        if is_ours and (uses := grad._rows.dense_uses):  # type: ignore[attr-defined]
            self._costs.note_dense_uses(uses, grad.shape)
        if (found := grad._rows.for_step() if is_ours else self._read(binding, grad)) is None:  # type: ignore[attr-defined]
            return
        ids, values = found if type(found) is RowGradient else (None, found)
        if table is not None and table.storage.on_disk:
            if ids is None:  # Such a step lists every row, and works if the cache holds them all.
                ids = torch.arange(len(values), device="cpu")
            ids = table.resident(self._caller, ids)
            self._lenders.append(table)
        if type(values) is BagRows and (
            table.backend is not cpu or values.dtype is not binding.dtype
        ):
            values = values.spread()
        if values.dtype is not binding.dtype or not binding.is_plain:
            values = as_real(values.to(binding.dtype).resolve_conj())
        kind = binding.dense_kind if ids is None else binding.sparse_kind
        # An aliased parameter's turn must come alone, and in order.
        key = (binding if binding.aliased else kind, binding.count.value, binding.first)
        if (batch := self._batches.get(key)) is None:
            batch = self._batches[key] = _Batch(self._h, self._slots)
            plan = self._plan_dense if ids is None else self._plan_sparse
            self._plans.append(functools.partial(plan, batch))
        batch.bindings.append(binding)
        batch.values.append(values)
        if ids is not None:
            batch.ids.append(ids)

    def _read(self, binding: Binding, grad: Tensor) -> Any:
        """Return a gradient of torch's as rows or as a dense tensor, or plan for its elements."""
        if isinstance(grad, Wrapper):
            return grad._copy()
        if type(grad) is not Tensor or _dtensors.is_dtensor(binding.param):
            grad = _dtensors.local(_dtensors.spread_like(binding.param, grad))
        if grad.layout is torch.strided:
            check_memory("a gradient", grad)
            return grad
        grad = grad if grad.is_sparse else grad.to_sparse_coo()
        if (dimensions := grad.sparse_dim()) == 0:
            return grad.to_dense()
        if dimensions == 1 or not self._by_entry:
            return _backends.read_gradient(self._caller, grad)
        alone = _Batch(self._h, self._slots, [binding], [grad])
        self._plans.append(functools.partial(self._plan_entries, alone))
        if self._decay is not None:
            self.add_paused(binding)
        return None

    def add_paused(self, binding: Binding) -> None:
        """Note a parameter whose moving average takes this step without it."""
        if isinstance(binding, TableBinding):
            binding.attach(self._costs)
            if binding.table.storage.on_disk:
                binding.table.check_lent_memory()
                self._lenders.append(binding.table)
        binding.columns.check_memory()
        self._paused.append((binding, _Batch(self._h, self._slots, [binding])))

    def add_bucket(self, bucket: DenseBucket, grads: list[Tensor]) -> None:
        batch = _Batch(self._h, self._slots, bucket.bindings, grads)

        def plan() -> None:
            update = self._update(batch, bucket.bindings, lambda: grads)
            self._actions.append(functools.partial(bucket.step, update, grads))

        self._plans.append(plan)

    def make_bucket(self, group: list[Tensor]) -> DenseBucket | None:
        """Return a bucket for the most parameters of this group that one could take."""
        choices = (list(filter(can_join, b.bindings)) for b in self._batches.values() if not b.ids)
        bindings = max(choices, key=len, default=[])
        return DenseBucket(bindings, group) if bindings else None

    def prepare(self) -> None:
        """Work out the updates. This may raise, but changes the meaning of nothing."""
        try:
            for plan in self._plans:
                plan()
            if self._paused:
                self._plan_pauses()
        finally:
            self._plans.clear()
        for fallback, shapes in self._fallbacks.items():
            self._costs.warn_every_row(fallback, shapes)
        if self._wasted:
            for cause, message in dense_gradients.messages(self._caller, self._wasted).items():
                self._costs.warn(cause, message)

    def run(self) -> None:
        for action in self._actions:
            action()
        for binding in self._bindings:
            binding.count.value += 1
            binding.first = False
            if binding.table is not None and binding.table.index is not None:
                binding.table.index.steps += 1
        for table in self._lenders:
            table.fill_loans()
        if self._bindings:  # The kernels write behind autograd's back, and it must notice.
            torch.autograd.graph.increment_version(list(map(_param, self._bindings)))
        self._costs.steps += 1

    def _update(
        self,
        batch: _Batch,
        bindings: Sequence[Binding],
        gradients: Callable[[], Sequence[Tensor]],
        *,
        replayed: bool = False,
    ) -> Update:
        """Return the rule's step. Only a rule with a `total` asks for the summed `gradients`."""
        h, rule = batch.h, self._rule
        h.step = bindings[0].count.value + 1
        h.first = bindings[0].first or h.step == 1
        if h.step < 1:
            raise ValueError(f"{self._caller}: a parameter's step count is {h.step - 1}. Reset it.")
        if rule.total is None:
            return self._record(batch, replayed)
        held = [ctypes.c_double.from_address(t.state[rule.total.name].data_ptr()) for t in bindings]
        added = _backends.select(bindings[0].columns, by_row=True).sums_of_squares(gradients())
        for i, binding in enumerate(bindings):
            if is_shard(binding.param):
                own = torch.tensor(added[i], dtype=torch.float64, device="cpu")
                added[i] = float(over_shards(binding.param, own).sum())
        if spread := [
            i for i, binding in enumerate(bindings) if _dtensors.is_dtensor(binding.param)
        ]:
            own = torch.tensor([added[i] for i in spread], dtype=torch.float64, device="cpu")
            parts = _dtensors.over_parts([bindings[i].param for i in spread], own.unbind())
            for i, part in zip(spread, parts, strict=True):
                added[i] = float(part.sum())
        totals = np.add([total.value for total in held], added)
        self._actions.append(functools.partial(actions.store_totals, held, totals.tolist()))
        setattr(h, rule.total.name, totals)  # Each formula gives all the tables' scalars at once.
        with np.errstate(all="ignore", divide="raise"):
            tape, scalars, _ = self._record(batch, replayed)
        return Update(
            tape, np.stack(np.broadcast_arrays(*scalars), 1).ravel().tolist(), len(scalars)
        )

    def _record(self, batch: _Batch, replayed: bool) -> Update:
        update = record_update(self._rule, batch.slots, batch.h)
        if self._decay is None:
            return update
        return average.averaging(update, self._decay, can_pause=replayed)

    def _is_lazy(self, h: Hyper) -> bool:
        return self._rule.idle is None or getattr(h, "lazy", False)

    def _catch_up(self, batch: _Batch, idle: object) -> Tape:
        if self._decay is None:
            return record_catch_up(self._rule, batch.slots)
        # With weight decay, a step leaves rows alone only while its learning rate is 0.
        stands_still = (
            self._is_lazy(batch.h)
            or self._rule.catch_up is None
            or (idle == _STILL and not batch.h.weight_decay)
        )
        own = None if stands_still else record_catch_up(self._rule, batch.slots)
        return average.catching_up(own, (Kind.ELEMENT, *[slot.kind for slot in batch.slots]))

    def _plan_dense(self, batch: _Batch) -> None:
        update = self._update(batch, batch.bindings, lambda: batch.values)
        for binding, grad in zip(batch.bindings, batch.values, strict=True):
            binding.prepare_for_all_rows()
            if found := self._dense_gradients.note(binding, grad):
                self._wasted.append((binding.param.shape, found))
        backend, columns = batch.bindings[0].dense, list(map(_columns, batch.bindings))
        self._actions.append(functools.partial(backend.step_dense, update, columns, batch.values))

    def _plan_sparse(self, batch: _Batch) -> None:
        bindings = batch.bindings
        tables: list[Table] = list(map(_table, bindings))
        for table, ids in zip(tables, batch.ids, strict=True):
            moves = table.huge_page_moves
            if moves and len(ids) >= _FEWEST_FOR_HUGE_PAGES and not next(moves, False):
                table.huge_page_moves = None
        idle = self._idle(batch, tables)
        if idle is _STILL and self._decay is None:
            self._plan_lazily(batch, tables)
            return
        # A slot that joins late starts out inconsistent, so its first step is replayed too.
        count = bindings[0].count.value
        is_late = bindings[0].first and count > 0 and idle is not _STILL
        replayed = is_late or not isinstance(idle, Idle)
        update = (
            None if self._rule.total else self._update(batch, bindings, list, replayed=replayed)
        )
        if isinstance(idle, Idle) and not replayed:
            effect = idle if self._decay is None else Idle(idle.span, idle.drift, self._decay)
            skipped = Skipped(effect, self._catch_up(batch, idle), count)
        else:
            assert update is not None  # A rule with a total is lazy.
            skipped = Skipped(update, None, count)
        swept = set()
        for binding in bindings:
            if type(idle) is Idle and not binding.table.lent and not binding.aliased:
                binding.cost = _SPARSE
            elif not self._can_wait(binding, idle):
                swept.add(binding.table)
        for cohort, members in Cohort.gather(tables):
            groups, values = self._group(batch, tables, members)
            own = update or self._update(
                batch,
                [bindings[tables.index(table)] for table in members],
                functools.partial(members[0].backend.sum_duplicates, groups, values),
            )
            step = (cohort, members, own, skipped, groups, values, swept)
            self._actions.append(functools.partial(actions.step_cohort, *step))

    def _plan_pauses(self) -> None:
        """Plan for the averages of parameters that take no step of their own."""
        assert self._decay is not None
        together: dict[object, list[tuple[Any, _Batch]]] = {}
        for binding, batch in self._paused:
            if (table := binding.table) is None:
                self._actions.append(functools.partial(actions.average_alone, binding, self._decay))
            else:
                together.setdefault(table.cohort if table.behind else table, []).append(
                    (binding, batch)
                )
        for pairs in together.values():
            (leader, batch), tables = pairs[0], [binding.table for binding, _ in pairs]
            # It must continue the tables' history, or else they would all have to catch up.
            history, catch_up = leader.table.backlog or (
                None,
                self._catch_up(batch, self._idle(batch, tables)),
            )
            like = history.latest() if isinstance(history, Replay) else catch_up
            skipped = Skipped(average.pause(like, self._decay), catch_up, leader.count.value)
            swept = {binding.table for binding, _ in pairs if not self._can_wait(binding, _STILL)}
            for cohort, members in Cohort.gather(tables):
                nothing = [torch.empty(0, dtype=torch.int64, device=leader.device)] * len(members)
                groups = members[0].backend.group(self._caller, nothing, [1] * len(members))
                self._actions.append(
                    functools.partial(
                        actions.step_cohort, cohort, members, None, skipped, groups, [], swept
                    )
                )

    def _plan_lazily(self, batch: _Batch, tables: list[Table]) -> None:
        groups, values = self._group(batch, tables, tables)
        backend = tables[0].backend
        update = self._update(batch, batch.bindings, lambda: backend.sum_duplicates(groups, values))
        for binding, table in zip(batch.bindings, tables, strict=True):
            if table.behind:
                table.flush()
            if table.lent and (fallback := binding.fallback()) is not None:
                table.forget_changes(fallback.cause)
            if table.columns.seed_source is not None:
                table.columns.choose_noise(binding.count.value)
            binding.cost = _SPARSE
        self._actions.append(functools.partial(actions.step_lazily, tables, update, groups, values))

    def _group(
        self, batch: _Batch, tables: list[Table], chosen: list[Table]
    ) -> tuple[Groups, list[Tensor]]:
        ids, values = batch.ids, batch.values
        if chosen != tables:
            places = {table: place for place, table in enumerate(tables)}
            ids, values = ([part[places[table]] for table in chosen] for part in (ids, values))
        return chosen[0].backend.group(self._caller, ids, [t.columns.rows for t in chosen]), values

    def _idle(self, batch: _Batch, tables: list[Table]) -> Idle | NoClosedFormError:
        """Say what the step does to the rows that aren't listed: `_STILL` if nothing."""
        h, leader = batch.h, batch.bindings[0]
        if self._rule.idle is None or self._is_lazy(h):
            return _STILL
        h.step = max(leader.count.value, 0) + 1
        h.first = leader.first or h.step == 1
        try:
            idle = self._rule.idle(h)
        except NoClosedFormError as error:
            return error.with_traceback(None)
        if idle != _STILL:
            return idle
        # Rows that are behind can stay so, but without a catch-up they must be replayed now.
        stay_behind = self._rule.catch_up is not None and any([t.behind for t in tables])  # noqa: C419
        return idle if stay_behind else _STILL

    def _can_wait(self, binding: TableBinding, idle: Idle | NoClosedFormError) -> bool:
        """Decide whether this step may leave a table's rows behind, and note what it costs."""
        table = binding.table
        fallback = _ALIASED if binding.aliased else binding.fallback()
        is_small = table.columns.size < _SMALLEST_REPLAYED and table.storage is FIXED
        if fallback is None and not isinstance(idle, Idle) and idle.args and is_small:
            repair = "Use AdamW, whose decay has one" if isinstance(idle, L2DecayError) else ""
            cause = f"{idle} leaves no closed form for the steps that a row misses"
            fallback = Fallback(cause, repair)
        elif fallback is not None:
            table.forget_changes(fallback.cause)
        if fallback is not None:
            if not table.is_quiet:
                self._fallbacks.setdefault(fallback, []).append(table.shape)
            binding.cost = "dense", fallback.cause
        elif isinstance(idle, Idle):
            binding.cost = _SPARSE
        else:
            binding.cost = "replay", f"{str(idle) or 'its rule'} has no closed form"
        return fallback is None

    def _plan_entries(self, batch: _Batch) -> None:
        (binding,), (grad,) = batch.bindings, batch.values
        if binding.table.storage.on_disk:
            raise ValueError(
                f"{self._caller}: a gradient lists single elements, but an offloaded table is "
                "stored by whole rows. Look whole rows up. Nothing was updated."
            )
        if len(binding.names) > len(binding.encodings):
            raise ValueError(
                f"{self._caller}: a gradient lists single elements, but 8-bit state is stored by "
                "whole rows. Use state_bits=16. Nothing was updated."
            )
        for part in sparse_parts(grad):
            check_memory("a gradient", part)
        for axis, ids in enumerate(sparse_parts(grad)[0]):
            check_ids(f"{self._caller} (dimension {axis})", ids, grad.shape[axis])
        indices, values = sparse_parts(grad.to(binding.dtype).coalesce())
        update = self._update(batch, [binding], list)
        if self._decay is None:
            binding.prepare_for_all_rows()
        else:  # The averages take their step afterwards, with those of all other elements.
            update = average.without_averaging(update)
            binding.table.catch_up(indices[0])
            binding.table.keep(indices[0])
            binding.table.forget_changes("its gradient lists single elements")
            binding.columns.choose_noise(binding.count.value)
        binding.cost = _SPARSE
        self._actions.append(
            functools.partial(actions.step_entries, binding, update, indices, values)
        )
