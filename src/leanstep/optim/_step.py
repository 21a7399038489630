"""One call of `step()`: everything is checked and planned, and only then is anything written."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends import portable
from leanstep._backends.base import Backend, Groups, Table, as_table, refuse_capture
from leanstep._deferred import guard
from leanstep._rows import as_rows, check_ids, sum_of_squares
from leanstep._rules.rule import Hyper, Idle, L2DecayError, NoClosedFormError
from leanstep._rules.tape import Update, record_update
from leanstep._shards import is_shard, over_shards
from leanstep._torch import sparse_parts
from leanstep._warnings import warn_dense_cost
from leanstep.optim._binding import Binding
from leanstep.optim._routine import Routine, suits

_STILL = Idle()

_UNSEEN = (
    "its gradient comes from a read that leanstep can't see (in TorchScript, say). The first such "
    "read may have got rows that were out of date"
)

# The size of the pieces in which a sparse gradient is made dense, when it has to be.
_PIECE = 2**20


class _Batch(NamedTuple):
    """Dense updates that one call of a back end can make."""

    backend: Backend
    update: Update
    work: list[tuple[Table, Tensor]]
    bindings: list[Binding]


class Step:
    """Collects a step's work with `add`, group by group, and does it with `run`.

    Args:
        caller: The name to put in messages.
        by_entry: Whether a gradient that lists single elements updates those alone, rather than
            the rows that hold them.
    """

    def __init__(self, caller: str, *, by_entry: bool) -> None:
        refuse_capture(caller)
        self._caller, self._by_entry = caller, by_entry
        self._bindings: list[Binding] = []
        self._batches: list[_Batch] = []
        self._actions: list[Callable[[], object]] = []

    def begin_group(self, h: Hyper) -> None:
        self._h = h
        self._idles: dict[tuple[int, bool], Idle] = {}
        self._updates: dict[tuple[int, bool], Update] = {}
        self._open_batches: dict[tuple[object, ...], _Batch] = {}

    def add(self, binding: Binding, grad: Tensor) -> None:
        """Plan a parameter's update. This may raise, but changes the meaning of nothing."""
        if grad.shape != binding.shape or grad.device != binding.device:
            raise ValueError(
                f"{self._caller}: a parameter of shape {tuple(binding.shape)} on {binding.device} "
                f"has a gradient of shape {tuple(grad.shape)} on {grad.device}. Call zero_grad() "
                "after resizing or moving it. Nothing was updated."
            )
        self._bindings.append(binding)
        if grad.dtype is not binding.dtype:
            if binding.dtype is torch.float16:
                raise ValueError(
                    f"{self._caller}: a float16 parameter has a {grad.dtype} gradient, which might "
                    "overflow or vanish in float16. Leave grad_dtype alone, or make the parameter "
                    "bfloat16. Nothing was updated."
                )
            grad = grad.to(binding.dtype)
        if type(binding.param) is not torch.nn.Parameter and (
            guard.ledger_of(binding.param) not in (None, binding.ledger)
        ):
            guard.release(binding.param, "a second optimizer on the same parameter")
        if grad.layout is torch.strided:
            self._add_dense(binding, grad)
            return
        grad = grad if grad.is_sparse else grad.to_sparse_coo()
        if grad.sparse_dim() == 0:
            self._add_dense(binding, grad.to_dense())
        elif grad.sparse_dim() > 1 and self._by_entry:
            self._add_entries(binding, grad)
        else:
            self._add_rows(binding, grad)

    def add_routine(self, routine: Routine, grads: list[Tensor]) -> None:
        """Plan the update of a routine's parameters."""
        self._actions.append(functools.partial(routine.step, self._update(routine.leader), grads))

    def make_routine(self, group: list[Tensor]) -> Routine | None:
        """Return a routine for the most parameters of this group that one could take."""
        choices = [
            (b.backend, list(filter(suits, b.bindings))) for b in self._open_batches.values()
        ]
        backend, bindings = max(choices, key=lambda choice: len(choice[1]), default=(portable, []))
        return Routine(backend, bindings, group) if bindings else None

    def run(self) -> None:
        for batch in self._batches:
            batch.backend.step_dense(batch.update, batch.work)
        for action in self._actions:
            action()
        for binding in self._bindings:
            binding.count.value += 1
            binding.first = False
        if self._bindings:  # The kernels write behind autograd's back, and it must notice.
            torch.autograd.graph.increment_version([binding.param for binding in self._bindings])

    def _hyper(self, binding: Binding) -> Hyper:
        h = self._h
        h.step = binding.count.value + 1
        h.first = binding.first or h.step == 1
        return h

    def _update(self, binding: Binding, squares: Callable[[], float] | None = None) -> Update:
        """Record the rule for a parameter, or reuse what its group has recorded."""
        total, key = binding.rule.total, (binding.count.value, binding.first)
        if total is None and key in self._updates:
            return self._updates[key]
        h = self._hyper(binding)
        if h.step < 1:
            raise ValueError(f"{self._caller}: a parameter's step count is {h.step - 1}. Reset it.")
        if total is not None and squares is not None:
            held, added = binding.state[total.name], squares()
            if is_shard(binding.param):
                mine = torch.tensor(added, dtype=torch.float64, device="cpu")
                added = float(over_shards(binding.param, mine).sum())
            value = held.item() + added
            setattr(h, total.name, value)
            self._actions.append(functools.partial(held.fill_, value))
        self._updates[key] = update = record_update(binding.rule, binding.slots, h)
        return update

    def _without_ledger(self, binding: Binding) -> None:
        """Prepare for an update that knows nothing of rows being behind."""
        if binding.ledger is not None:
            binding.release()
        binding.table.noise = binding.noise()

    def _add_dense(self, binding: Binding, grad: Tensor) -> None:
        if not binding.is_plain:
            grad = as_table(grad.resolve_conj())
        update = self._update(binding, lambda: sum_of_squares(grad))
        self._without_ledger(binding)
        backend = binding.elementwise if update.tape.is_elementwise else binding.by_row
        if binding.aliased:  # Its turn must come alone, and in order.
            work = [(binding.table, grad)]
            self._actions.append(functools.partial(backend.step_dense, update, work))
            return
        key = (id(update), backend, binding.table.dtype, binding.device)
        batch = self._open_batches.get(key)
        if batch is None:
            batch = self._open_batches[key] = _Batch(backend, update, [], [])
            self._batches.append(batch)
        batch.work.append((binding.table, grad))
        batch.bindings.append(binding)

    def _add_rows(self, binding: Binding, grad: Tensor) -> None:
        table, backend = binding.table, binding.by_row
        ids, values = as_rows(self._caller, grad)
        if not binding.is_plain:
            values = as_table(values.resolve_conj())
        if values.shape != (*ids.shape, *table.shape[1:]):
            raise ValueError(
                f"{self._caller}: a sparse gradient has {ids.numel()} ids but values of shape "
                f"{tuple(values.shape)}, for a table of shape {tuple(table.shape)}. Nothing was "
                "updated."
            )
        groups = backend.group(self._caller, ids, table.rows)
        update = self._update(
            binding, lambda: sum_of_squares(backend.sum_duplicates(groups, values))
        )
        next(binding.promotion, None)
        idle = self._idle(binding)
        if idle is None:
            self._without_ledger(binding)
            action = functools.partial(_step_every_row, binding, update, groups, values)
        elif idle is _STILL:
            self._without_ledger(binding)
            action = functools.partial(backend.step_rows, update, table, groups, values, None)
        else:
            binding.open_ledger()
            action = functools.partial(_step_and_defer, binding, update, idle, groups, values)
        self._actions.append(action)

    def _idle(self, binding: Binding) -> Idle | None:
        """Say what the step does to absent rows: `_STILL` if nothing, None if they can't wait."""
        h = self._hyper(binding)
        if binding.rule.idle is None or h.lazy:
            return _STILL
        try:
            key = (h.step, h.first)
            idle = self._idles.get(key) or self._idles.setdefault(key, binding.rule.idle(h))
        except NoClosedFormError as error:
            cause = f"{error} leaves no closed form for the steps that a row misses"
            self._warn(binding, cause, suggest_adamw=isinstance(error, L2DecayError))
            return None
        ledger = binding.ledger
        if idle == _STILL and (ledger is None or not ledger.behind):
            return _STILL
        if binding.first and h.step > 1:  # A slot that joins late starts out inconsistent.
            return None
        if (obstacle := binding.obstacle()) is not None:
            self._warn(binding, obstacle)
            return None
        if ledger is not None and ledger.audit.persists:
            self._warn(binding, _UNSEEN)
        return idle

    def _warn(self, binding: Binding, cause: str, *, suggest_adamw: bool = False) -> None:
        if not binding.warned:
            binding.warned = True
            repair = "Use AdamW, whose decay has one, or pass" if suggest_adamw else "Pass"
            warn_dense_cost(
                f"{self._caller}: each step will update every row of a parameter of shape "
                f"{tuple(binding.shape)}, because {cause}. {repair} lazy=True to update only the "
                "rows that a batch touched, which gives other results."
            )

    def _add_entries(self, binding: Binding, grad: Tensor) -> None:
        for axis, ids in enumerate(sparse_parts(grad)[0]):
            check_ids(f"{self._caller} (dimension {axis})", ids, grad.shape[axis])
        indices, values = sparse_parts(grad.coalesce())
        update = self._update(binding, lambda: sum_of_squares(as_table(values)))
        self._without_ledger(binding)
        self._actions.append(functools.partial(_step_entries, binding, update, indices, values))


def _step_and_defer(
    binding: Binding, update: Update, idle: Idle, groups: Groups, values: Tensor
) -> None:
    ledger = binding.open_ledger()
    with ledger.lock:
        guard.protect(binding.guarded, ledger)
        # Unseen reads must find every row current. At the first step the guard has yet to see
        # whether there are any, and with no momentum so far, only decay leaves rows behind.
        untried = binding.count.value == 0 and (idle.span.p != 1 or idle.span.m_from_p)
        sweep = untried or ledger.audit.unseen or ledger.audit.proven
        ledger.step(update, idle, groups, values, binding.noise())
        if sweep:
            ledger.flush()


def _step_every_row(binding: Binding, update: Update, groups: Groups, values: Tensor) -> None:
    """Take a dense step from a sparse gradient, without a temporary the size of the table."""
    table = binding.table
    ids, order = groups.ids.sort()
    sums = binding.by_row.sum_duplicates(groups, values)[order]
    # Only the portable back end takes sums that are wider than the table.
    backend: Backend = binding.by_row if sums.dtype is table.dtype else portable
    length = max(1, _PIECE // max(1, table.width))
    starts = range(0, table.rows, length)
    edges = torch.searchsorted(ids, ids.new_tensor([*starts, table.rows])).tolist()
    piece = sums.new_zeros((min(length, table.rows), *table.shape[1:]))
    for start, low, high in zip(starts, edges, edges[1:], strict=False):
        part, listed = table.part(start, start + length), ids[low:high] - start
        piece[listed] = sums[low:high]
        backend.step_dense(update, [(part, piece[: part.rows])])
        piece[listed] = 0


def _step_entries(binding: Binding, update: Update, indices: Tensor, values: Tensor) -> None:
    """Update single elements, by way of a copy that has one of them in each row."""
    where = tuple(indices)
    copies = [tensor.data[where].contiguous() for tensor in binding.tensors]
    table = Table(copies[0], copies[1:])
    table.noise = binding.table.noise
    binding.by_row.step_dense(update, [(table, as_table(values))])
    for tensor, copy in zip(binding.tensors, copies, strict=True):
        tensor.data[where] = copy
