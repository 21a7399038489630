"""One call of `step()`: everything is checked and planned, and only then is anything written."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep import _backends, _dtensors
from leanstep._backends.base import Columns, Groups, as_real, check_memory
from leanstep._rows import check_ids
from leanstep._rules.recorder import record_catch_up, record_update
from leanstep._rules.rule import Hyper, Idle, NoClosedFormError, Rule, Slot
from leanstep._rules.tape import Update
from leanstep._shards import is_shard, over_shards
from leanstep._tables import dense_gradients, guard, obstacles
from leanstep._tables.changes import Skipped
from leanstep._tables.cohort import Cohort
from leanstep._tables.costs import Costs, Obstacle
from leanstep._tables.guard.aliases import Census
from leanstep._tables.routine import Routine, can_join
from leanstep._tables.table import Table
from leanstep._torch import sparse_parts

_STILL = Idle()


@dataclass
class _Batch:
    """Tables that one call of a back end can update. With `ids`, their gradients are sparse."""

    h: Hyper
    slots: tuple[Slot, ...]
    tables: list[Table] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    ids: list[Tensor] = field(default_factory=list)


class Step:
    """Collects gradients with `add`, group by group, checks them with `prepare`, and then `run`s.

    Args:
        caller: The name to put in messages.
        rule: The optimizer's rule.
        costs: The optimizer's account of them.
        by_entry: Whether a gradient that lists single elements updates those alone, rather than
            the rows that hold them.
    """

    def __init__(self, caller: str, rule: Rule, costs: Costs, *, by_entry: bool) -> None:
        self._caller, self._rule, self._costs, self._by_entry = caller, rule, costs, by_entry
        self._tables: list[Table] = []
        self._plans: list[Callable[[], None]] = []
        self._actions: list[Callable[[], object]] = []
        self._obstacles: dict[Obstacle, list[Sequence[int]]] = {}
        self._wasted: list[tuple[torch.Size, dense_gradients.Diagnosis]] = []
        self._census = Census()

    def begin_group(self, h: Hyper, slots: tuple[Slot, ...]) -> None:
        self._h, self._slots = h, slots
        self._batches: dict[tuple[Any, ...], _Batch] = {}

    def add(self, table: Table, grad: Tensor) -> None:
        """Check a parameter's gradient, and put it with those that can share its launch."""
        if grad.shape != table.shape or grad.device != table.device:
            raise ValueError(
                f"{self._caller}: a parameter of shape {tuple(table.shape)} on {table.device} "
                f"has a gradient of shape {tuple(grad.shape)} on {grad.device}. Call zero_grad() "
                "after resizing or moving it. Nothing was updated."
            )
        if grad.dtype is not table.dtype and table.dtype is torch.float16:
            raise ValueError(
                f"{self._caller}: a float16 parameter has a {grad.dtype} gradient, which might "
                "overflow or vanish in float16. Leave grad_dtype alone, or make the parameter "
                "bfloat16. Nothing was updated."
            )
        table.columns.check_memory()
        if guard.table_of(table.param) is not table:
            guard.release_others(table.param, table, "a second optimizer on the same parameter")
        self._tables.append(table)
        if type(grad) is not Tensor or type(table) is not Table:
            grad = _dtensors.local(_dtensors.spread_like(table.param, grad))
        ids = None
        if grad.layout is torch.strided:
            check_memory("a gradient", grad)
        else:
            grad = grad if grad.is_sparse else grad.to_sparse_coo()
            if (dimensions := grad.sparse_dim()) == 0:
                grad = grad.to_dense()
            elif dimensions > 1 and self._by_entry:
                alone = _Batch(self._h, self._slots, [table], [grad])
                self._plans.append(functools.partial(self._plan_entries, alone))
                return
            else:
                ids, grad = _backends.read_gradient(self._caller, grad)
        if grad.dtype is not table.dtype or not table.is_plain:
            grad = as_real(grad.to(table.dtype).resolve_conj())
        # An aliased table's turn must come alone, and in order.
        kind = table if table.aliased else table.dense_kind if ids is None else table.sparse_kind
        key = (kind, table.count.value, table.first)
        if (batch := self._batches.get(key)) is None:
            batch = self._batches[key] = _Batch(self._h, self._slots)
            plan = self._plan_dense if ids is None else self._plan_sparse
            self._plans.append(functools.partial(plan, batch))
        batch.tables.append(table)
        batch.values.append(grad)
        if ids is not None:
            batch.ids.append(ids)

    def add_routine(self, routine: Routine, grads: list[Tensor]) -> None:
        batch = _Batch(self._h, self._slots, routine.tables, grads)

        def plan() -> None:
            update = self._update(batch, routine.tables, lambda: grads)
            self._actions.append(functools.partial(routine.step, update, grads))

        self._plans.append(plan)

    def make_routine(self, group: list[Tensor]) -> Routine | None:
        """Return a routine for the most parameters of this group that one could take."""
        choices = (list(filter(can_join, b.tables)) for b in self._batches.values() if not b.ids)
        if not (tables := max(choices, key=len, default=[])):
            return None
        if any(table.dense_steps is not None for table in tables):
            return None  # A routine wouldn't count them.
        return Routine(tables, group)

    def prepare(self) -> None:
        """Work out the updates. This may raise, but changes the meaning of nothing."""
        try:
            for plan in self._plans:
                plan()
        finally:
            self._plans.clear()
            self._census.forget()
        for obstacle, shapes in self._obstacles.items():
            self._costs.warn_every_row(obstacle, shapes)
        if self._wasted:
            for cause, message in dense_gradients.messages(self._caller, self._wasted).items():
                self._costs.warn(cause, message)

    def run(self) -> None:
        for action in self._actions:
            action()
        for table in self._tables:
            table.count.value += 1
            table.first = False
            if table.home is not None:
                table.home.steps += 1
        if self._tables:  # The kernels write behind autograd's back, and it must notice.
            torch.autograd.graph.increment_version([table.param for table in self._tables])
        self._costs.steps += 1

    def _update(
        self, batch: _Batch, tables: list[Table], gradients: Callable[[], Sequence[Tensor]]
    ) -> Update:
        """Return the rule's step. Only a rule with a `total` asks for the summed `gradients`."""
        h, rule = batch.h, self._rule
        h.step = tables[0].count.value + 1
        h.first = tables[0].first or h.step == 1
        if h.step < 1:
            raise ValueError(f"{self._caller}: a parameter's step count is {h.step - 1}. Reset it.")
        if rule.total is None:
            return record_update(rule, batch.slots, h)
        held = [ctypes.c_double.from_address(t.state[rule.total.name].data_ptr()) for t in tables]
        added = tables[0].by_row.sums_of_squares(gradients())
        for i, table in enumerate(tables):
            if is_shard(table.param):
                own = torch.tensor(added[i], dtype=torch.float64, device="cpu")
                added[i] = float(over_shards(table.param, own).sum())
        if spread := [i for i, table in enumerate(tables) if _dtensors.is_dtensor(table.param)]:
            own = torch.tensor([added[i] for i in spread], dtype=torch.float64, device="cpu")
            parts = _dtensors.over_parts([tables[i].param for i in spread], own.unbind())
            for i, part in zip(spread, parts, strict=True):
                added[i] = float(part.sum())
        totals = np.add([total.value for total in held], added)
        self._actions.append(functools.partial(_store, held, totals.tolist()))
        setattr(h, rule.total.name, totals)  # Each formula gives all the tables' scalars at once.
        with np.errstate(all="ignore", divide="raise"):
            tape, scalars, _ = record_update(rule, batch.slots, h)
        return Update(
            tape, np.stack(np.broadcast_arrays(*scalars), 1).ravel().tolist(), len(scalars)
        )

    def _plan_dense(self, batch: _Batch) -> None:
        update = self._update(batch, batch.tables, lambda: batch.values)
        for table, grad in zip(batch.tables, batch.values, strict=True):
            _prepare_for_all_rows(table)
            if table.dense_steps is not None and (
                found := self._costs.dense_gradients.note(table, grad, self._census)
            ):
                self._wasted.append((table.shape, found))
        backend, columns = batch.tables[0].dense, [t.columns for t in batch.tables]
        self._actions.append(functools.partial(backend.step_dense, update, columns, batch.values))

    def _plan_sparse(self, batch: _Batch) -> None:
        tables, h = batch.tables, batch.h
        for table in tables:
            next(table.promotion, None)
            table.audit.attach(table.param)
        idle = self._idle(batch)
        if idle is _STILL:
            groups, values = self._group(batch, tables)
            backend = tables[0].by_row
            update = self._update(batch, tables, lambda: backend.sum_duplicates(groups, values))
            for table in tables:
                # To know what changes, the guard must be on, and on every alias too.
                if table.changes and obstacles.guard_or_explain(table, idle, self._census):
                    table.lose_track()
                if table.changes is None:
                    table.release()
                elif table.behind:
                    table.flush()
                table.choose_noise(table.count.value)
                table.cost = "sparse", ""
            self._actions.append(functools.partial(_step_lazily, tables, update, groups, values))
            return
        update = self._update(batch, tables, list)
        if isinstance(idle, Idle) and not (tables[0].first and h.step > 1):
            skipped = Skipped(idle, record_catch_up(self._rule, batch.slots), h.step - 1)
        else:  # A slot that joins late starts out inconsistent, so its first step is replayed too.
            skipped = Skipped(update, None, h.step - 1)
        for cohort in Cohort.gather(tables):
            groups, values = self._group(batch, cohort.tables)
            swept = [table for table in cohort.tables if not self._can_wait(table, idle)]
            action = functools.partial(_step_cohort, cohort, update, skipped, groups, values, swept)
            self._actions.append(action)

    def _group(self, batch: _Batch, tables: list[Table]) -> tuple[Groups, list[Tensor]]:
        ids, values = batch.ids, batch.values
        if tables != batch.tables:
            numbers = list(map(batch.tables.index, tables))
            ids, values = [ids[i] for i in numbers], [values[i] for i in numbers]
        return tables[0].by_row.group(self._caller, ids, [t.columns.rows for t in tables]), values

    def _idle(self, batch: _Batch) -> Idle | NoClosedFormError:
        """Say what the step does to the rows that aren't listed: `_STILL` if nothing."""
        h, leader = batch.h, batch.tables[0]
        if self._rule.idle is None or getattr(h, "lazy", False):
            return _STILL
        h.step = max(leader.count.value, 0) + 1
        h.first = leader.first or h.step == 1
        try:
            idle = self._rule.idle(h)
        except NoClosedFormError as error:
            return error.with_traceback(None)
        # Rows that are behind can stay so, but without a catch-up they must be replayed now.
        stay_behind = self._rule.catch_up is not None and any(t.behind for t in batch.tables)
        return _STILL if idle == _STILL and not stay_behind else idle

    def _can_wait(self, table: Table, idle: Idle | NoClosedFormError) -> bool:
        """Decide whether a table's rows may be left behind by this step, and if so guard them."""
        if (obstacle := obstacles.guard_or_explain(table, idle, self._census)) is not None:
            self._obstacles.setdefault(obstacle, []).append(table.shape)
            table.cost = "dense", obstacle.cause
            table.lose_track()
            return False
        if isinstance(idle, Idle):
            table.cost = "sparse", ""
        else:
            table.cost = "replay", f"{str(idle) or 'its rule'} has no closed form"
        return not obstacles.may_be_read_unseen(table, idle)

    def _plan_entries(self, batch: _Batch) -> None:
        (table,), (grad,) = batch.tables, batch.values
        if len(table.names) > len(batch.slots):
            raise ValueError(
                f"{self._caller}: a gradient lists single elements, but 8-bit state is stored by "
                "whole rows. Use state_bits=16. Nothing was updated."
            )
        for part in sparse_parts(grad):
            check_memory("a gradient", part)
        for axis, ids in enumerate(sparse_parts(grad)[0]):
            check_ids(f"{self._caller} (dimension {axis})", ids, grad.shape[axis])
        indices, values = sparse_parts(grad.to(table.dtype).coalesce())
        update = self._update(batch, [table], list)
        _prepare_for_all_rows(table)
        table.cost = "sparse", ""
        self._actions.append(functools.partial(_step_entries, table, update, indices, values))


def _store(targets: Sequence[ctypes.c_double], values: Sequence[float]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.value = value


def _prepare_for_all_rows(table: Table) -> None:
    """Make ready for an update that knows nothing of rows being behind."""
    table.lose_track()
    table.release()
    table.choose_noise(table.count.value)
    table.cost = "dense", ""


def _step_lazily(tables: list[Table], update: Update, groups: Groups, values: list[Tensor]) -> None:
    tables[0].by_row.step_rows(update, [table.columns for table in tables], groups, values, None)
    for number, table in enumerate(tables):
        if table.changes is not None:
            table.audit.next_step()
            table.changes.stepped(table, groups.ids(number), None)


def _step_cohort(
    cohort: Cohort,
    update: Update,
    skipped: Skipped,
    groups: Groups,
    values: list[Tensor],
    swept: list[Table],
) -> None:
    try:
        cohort.step(update, skipped, groups, values)
    except BaseException:
        for table in cohort.tables:  # The rows may or may not have been written.
            table.lose_track()
        raise
    finally:
        if swept:
            cohort.flush([table for table in swept if table.behind])
    for number, table in enumerate(cohort.tables):
        table.audit.next_step()
        if table.changes is not None:
            table.changes.stepped(table, groups.ids(number), skipped)


def _step_entries(table: Table, update: Update, indices: Tensor, values: Tensor) -> None:
    """Update single elements, by way of a copy that has one of them in each row."""
    where = tuple(indices)
    copies = [tensor.data[where].contiguous() for tensor in table.tensors]
    columns = Columns(copies[0], copies[1:], table.columns.layout.formats[1:])
    columns.noise = table.columns.noise
    table.by_row.step_dense(update, [columns], [as_real(values)])
    for tensor, copy in zip(table.tensors, copies, strict=True):
        tensor.data[where] = copy
