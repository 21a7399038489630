"""Gives a dynamic table's rows to ids, and keeps its optimizers' state in step with them."""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep._backends.cpu import threads
from leanstep._interrupts import Uninterrupted
from leanstep._storage.id_map import Int64s, to_array
from leanstep._tables.averages import refuse_if_shown
from leanstep._tables.index import Index
from leanstep._tables.lock import LOCK
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.storage import Column
from leanstep._tables.table import Table
from leanstep._tables.weight import Weight
from leanstep._torch import version_of
from leanstep.nn import _loops, _other_optimizers, _starts, _uses
from leanstep.nn._pending import Pending
from leanstep.nn._replays import Replays
from leanstep.nn._starts import Distribution
from leanstep.nn._storage import GrowingStorage
from leanstep.nn._vocabulary import Admission, Limits, Vocabulary

_BLOCK = 2**20  # the most elements that are drawn or copied at once

_ROW_ZERO = np.zeros(1, np.int64)

#: What a copy takes over, beside the vocabulary.
_KEPT = (
    *("caller", "limits", "storage", "std", "seed", "initializer"),
    *("given_seed", "has_probe", "is_seed_shared"),
)


class HashedIndex(Index):
    """The index of a dynamic table's `weight`. It keeps neither that nor the module alive.

    Callers hold the tables' lock from finding rows until they have read them, so that no thread
    gives those rows to other ids meanwhile.

    Attributes:
        weight: Returns the parameter that it serves.
        initializer: What `nn.init` has put in the place of N(0, std^2).
        followers: The indexes of tables that keep each id in the same row as this one does.
        has_probe: Whether row 0 is still as `initialize` left it.
        is_seed_shared: Whether other ranks have to start ids as this one does.
        last_copied: The layout of the rows when a plain tensor was last made of them.
    """

    storage: GrowingStorage
    is_seed_shared = False
    last_copied: tuple[int, int] | None = None

    def __init__(
        self, caller: str, limits: Limits, std: float, seed: int | None, storage: GrowingStorage
    ) -> None:
        self.caller, self.limits, self.storage, self.std = caller, limits, storage, std
        self.seed = _starts.new_seed() if seed is None else seed
        self.given_seed, self._vocabulary = seed, Vocabulary(limits)
        self.initializer: Distribution | None = None
        self.has_probe = False
        self._start_unattached()

    def __getstate__(self) -> dict[str, Any]:
        with LOCK:
            state = {name: getattr(self, name) for name in _KEPT}
            return state | {"_vocabulary": self._copy_vocabulary()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_unattached()

    def _start_unattached(self) -> None:
        super().__init__()
        self.pending, self.replays = Pending(self), Replays()
        self.weight: Callable[[], Any] = lambda: None
        self.followers: weakref.WeakSet[HashedIndex] = weakref.WeakSet()
        self._leader: weakref.ref[HashedIndex] | None = None
        self._steps_seen, self.is_own_use = 0, False
        self._version: int | None = None  # the weight's, at the last training lookup
        self._unclaimed: list[tuple[dict[str, Any], Tensor, dict[str, Tensor]]] = []

    @property
    def vocabulary(self) -> Vocabulary:
        """The table's ids, once the steps that optimizers have counted are accounted for."""
        if self._leader is not None and (leader := self.leader) is not None:
            return leader.vocabulary
        if self._steps_seen != self.steps:
            with Uninterrupted(LOCK):
                steps, self._steps_seen = self.steps - self._steps_seen, self.steps
                self._unclaimed = []
                self.replays.clear()
                self._report(self._vocabulary.step(steps))
        return self._vocabulary

    def _report(self, removed: Int64s) -> None:
        for index in (self, *self.followers) if len(removed) else ():
            if (weight := index.weight()) is not None:
                weight._table.note_removal(torch.from_numpy(removed))

    def _count_other_steps(self, weight: Weight) -> None:
        """Count a write to the weights as a step, since no optimizer of ours is counting."""
        before, self._version = self._version, version_of(weight)
        if before not in (None, self._version) and self.pending.arrived_at is not None:
            self.steps += 1

    def check_use(self, operator: Any, args: Sequence[Any]) -> None:
        with LOCK:
            if not self.is_own_use:
                _uses.check(self, operator, args)

    def note_result(self, rows: int, args: Sequence[Any], result: Any) -> None:
        if not self.is_own_use:
            _uses.note(self, rows, args, result)

    @contextlib.contextmanager
    def own_use(self) -> Iterator[None]:
        """Let the table itself use the numbers of its rows."""
        with LOCK:
            before, self.is_own_use = self.is_own_use, True
            try:
                yield
            finally:
                self.is_own_use = before

    # Starts

    @property
    def distribution(self) -> Distribution:
        return self.initializer or Distribution(0.0, self.std)

    @property
    def is_blank(self) -> bool:
        """Whether the table has yet to see its first id."""
        vocabulary = self.vocabulary
        return vocabulary.admitted.top == 1 and not vocabulary.clock

    def reseed(self, generator: torch.Generator | None = None) -> None:
        """Have the next initializer draw other starts, unless the seed has to stay."""
        if self.given_seed is None and not self.is_seed_shared:
            self.seed = _starts.new_seed(generator)

    def initialize(self, distribution: Distribution) -> None:
        """Give every id, present or to come, its start under another distribution."""
        weight = self.weight()
        with Uninterrupted(LOCK), torch.no_grad():
            table, (ids, rows) = self._table_of(weight), self.entries()
            self.initializer = distribution
            table.make_current(None, "an initializer")
            table.note_edit(None)
            for part, values in self._draw(weight, ids.numpy()):
                _write(table, rows.numpy()[part], {table.weights: values})
            # Until the next lookup, row 0 shows how far the rows will reach. So an initializer
            # that goes on to cut off the tails has to write again, and is not taken for this one.
            probe = torch.tensor(distribution.reach(), dtype=torch.float64, device="cpu")
            probe = probe.repeat(weight.shape[1])[None, : weight.shape[1]].to(weight.dtype)
            _write(table, _ROW_ZERO, {table.weights: probe})
            self.has_probe = True

    def _draw(self, weight: Weight, ids: Int64s) -> Iterator[tuple[slice, Tensor]]:
        length, width = block_length(weight), weight.shape[1]
        for first in range(0, len(ids), length):
            part = slice(first, first + length)
            yield part, self.distribution.draw(ids[part], width, self.seed, weight.dtype)

    def saved_start(self) -> list[int]:
        return _starts.encode(self.seed, self.initializer)

    def restore_start(self, saved: Sequence[int] | None) -> None:
        """Go on as a saved table would. One that has no start was saved when the default was 0."""
        seed, initializer = (0, None) if saved is None else _starts.decode(saved)
        self.seed = seed if self.given_seed is None else self.seed
        self.initializer = initializer or self.initializer

    # Following another table, as its average does

    @property
    def leader(self) -> "HashedIndex | None":
        """The index whose vocabulary this one shares, while no optimizer trains this table."""
        if self._leader is None:
            return None
        with LOCK:
            if (leader := self._leader() if self._leader else None) is None or self.optimizers:
                self.stop_following()
                return None
            return leader

    def follow(self, leader: "HashedIndex") -> None:
        """Take another table's ids, now and from now on. Those that are new start as its rows."""
        weight, theirs = self.weight(), leader.weight()
        with Uninterrupted(LOCK), torch.no_grad():
            self.stop_following()
            ids, rows = leader.entries()
            old_rows = torch.from_numpy(self.vocabulary.admitted.find(ids.numpy()))
            kept = weight[old_rows[old_rows > 0]]
            leader._grow(theirs, len(weight))
            self._grow(weight, len(theirs))
            self._vocabulary, self._leader = leader.vocabulary, weakref.ref(leader)
            leader.followers.add(self)
            self.seed, self.initializer, self.has_probe = leader.seed, leader.initializer, True
            weight._table.changes = None
            for part in rows.split(block_length(weight)):
                weight[part] = theirs[part].to(weight.dtype)
            weight[rows[old_rows > 0]] = kept

    def stop_following(self) -> None:
        if self._leader is not None:
            if (leader := self._leader()) is not None:
                leader.followers.discard(self)
            self._vocabulary, self._leader = copy.deepcopy(self._vocabulary), None
            self._vocabulary.limits = self.limits

    def _stand_alone(self) -> None:
        for index in (self, *self.followers):
            index.stop_following()

    def _copy_vocabulary(self) -> Vocabulary:
        vocabulary = copy.deepcopy(self.vocabulary)
        vocabulary.limits = self.limits
        return vocabulary

    def _following(self) -> list[tuple["HashedIndex", Weight]]:
        indexes = [index for index in list(self.followers) if index.leader is self]
        return [(index, weight) for index in indexes if (weight := index.weight()) is not None]

    # Memory

    def _table_of(self, weight: Weight) -> Table:
        """Return the table, with all its optimizers' state, for rows to be written or added."""
        weight._table.storage.check_process()
        for optimizer in self.optimizers:  # The user may have replaced a tensor.
            for _ in optimizer._bindings({weight}):
                pass
        return weight._table

    def reserve(self, weight: Weight, rows: int) -> None:
        """Make `weight` at least so many rows long."""
        if rows > len(weight):
            self._grow(weight, max(rows, min(rows + rows // 8 + 64, self.limits.most_rows + 1)))

    def _grow(self, weight: Weight, rows: int) -> None:
        with Uninterrupted(LOCK), torch.inference_mode(False), torch.no_grad():
            for follower, its_weight in self._following():
                follower._grow(its_weight, rows)
            if rows > len(weight):
                self._table_of(weight).grow(rows)
                weight.follow_column()
                self.pending.grown(weight)

    def cast(self, weight: Weight, dtype: torch.dtype) -> None:
        with LOCK, torch.inference_mode(False), torch.no_grad():
            if (table := offloaded_table(weight)) is not None:
                table.cast(dtype)
                weight._move_to(table, table.weights)
            else:
                values = self.storage.zeros("weight", weight.shape, dtype).copy_(weight)
                with self.own_use():
                    weight.data = values
            if weight.grad is not None:
                weight.grad = weight.grad.to(dtype)
            self._table_of(weight)

    def prefetch(self, weight: Weight, ids: Int64s) -> None:
        if (table := offloaded_table(weight)) is not None:
            with LOCK:
                table.prefetch(torch.from_numpy(self.vocabulary.admitted.find(ids)))

    # Lookups. The caller holds the lock.

    def find(self, weight: Weight, ids: Int64s) -> Int64s:
        """Return the row of each id, or 0."""
        return self.clear_row_zero(weight, self.vocabulary.admitted.find(ids))

    def train(
        self,
        caller: str,
        weight: Weight,
        ids: Int64s,
        occurrences: Int64s | None = None,
        busy: Int64s | None = None,
    ) -> Int64s:
        """Like `find`, after counting and admitting. `busy` is as from `busy_rows`."""
        if not _other_optimizers.watch(self):
            self._count_other_steps(weight)
        vocabulary, self._unclaimed = self.vocabulary, []
        is_first = not vocabulary.clock and self.is_blank
        if is_first and not self.has_probe and _row_zero(weight).any():
            raise RuntimeError(
                f"{caller}: `weight` was given values before it had any rows, so no id will get "
                "them. Say how rows start with `std=`, or in place, with nn.init."
            )
        rows, are_known = vocabulary.use(ids)
        if are_known:
            return self.clear_row_zero(weight, rows) if self.has_probe else rows
        with Uninterrupted():
            admission = vocabulary.admit(
                caller,
                ids,
                rows,
                occurrences,
                lambda: self.busy_rows(weight) if busy is None else busy,
                functools.partial(self.reserve, weight),
            )
            with self._starting(admission):
                for part, values in self._draw(weight, admission.ids):
                    self._start_rows(weight, admission.rows[part], values)
        return self.clear_row_zero(weight, rows)

    def assign(
        self, caller: str, weight: Weight, ids: Int64s, values: Tensor, busy: Int64s
    ) -> None:
        """Set the rows of distinct ids, after admitting those that have none."""
        refuse_if_shown(caller, weight)
        with Uninterrupted(LOCK), torch.no_grad():
            self.stop_following()
            rows = self.vocabulary.admitted.find(ids)
            is_new, enough = rows == 0, np.full_like(ids, self.limits.min_count)
            reserve = functools.partial(self.reserve, weight)
            admission = self.vocabulary.admit(caller, ids, rows, enough, lambda: busy, reserve)
            with self._starting(admission):
                if is_new.any():
                    self._start_rows(weight, rows[is_new], values[is_new])
            self.clear_row_zero(weight, rows)
            if not is_new.all():
                weight[torch.from_numpy(rows[~is_new])] = values[~is_new]

    @contextlib.contextmanager
    def _starting(self, admission: Admission) -> Iterator[None]:
        """Take an admission back if its rows can't be written, as when a disk is full."""
        try:
            yield
        except OSError:
            self.vocabulary.remove(admission.ids)
            raise
        finally:
            self._report(admission.evicted)

    def _start_rows(self, weight: Weight, rows: Int64s, values: Tensor) -> None:
        for index, its_weight in [(self, weight), *self._following()]:
            index._reset(its_weight, rows, values.to(its_weight.dtype))

    def clear_row_zero(self, weight: Weight, rows: Int64s) -> Int64s:
        """Undo any write that has been through all of the rows. Return `rows`."""
        is_read = self.has_probe or np.count_nonzero(rows) < len(rows)
        if is_read and _row_zero(weight).any():
            self._reset(weight, _ROW_ZERO, weight.new_zeros(1, weight.shape[1]))
        self.has_probe = False
        return rows

    def busy_rows(self, weight: Weight) -> Int64s:
        """Return the rows that have a gradient pending. They may repeat."""
        rows = np.concatenate([self.pending.rows(weight), *self.replays.rows()])
        return rows[rows < self._vocabulary.admitted.top]  # A load may have emptied the table.

    def _reset(self, weight: Weight, rows: Int64s, values: Tensor) -> None:
        """Give rows new weights, one for each or one for all, and fresh state in each optimizer."""
        table = self._table_of(weight)
        contents = {table.weights: values}
        for state in table.states:
            for column, row in zip(state.columns.values(), state.fresh, strict=True):
                contents[column] = values.to(column.geometry.dtype) if row is None else row
        _write(table, rows, contents)
        self.pending.forget(weight, rows)

    def remove(self, ids: Int64s) -> None:
        with Uninterrupted(LOCK):
            self.stop_following()
            self.vocabulary.remove(ids)
            self._report(ids.copy())

    # Loading

    def clear(self, weight: Weight, keep: Int64s) -> None:
        """Forget the clock, all counts, and every id but those in `keep`."""
        with Uninterrupted(LOCK):
            self._stand_alone()
            weight._table.changes = None
            self.vocabulary.clear(keep, self.busy_rows(weight))
            self._version = None
            self.clear_row_zero(weight, _ROW_ZERO)

    def restore(self, weight: Weight, ids: Int64s, times: Int64s) -> Int64s:
        """Return the rows of distinct ids. Those that had none get zeros, with fresh state."""
        with Uninterrupted(LOCK):
            self._stand_alone()
            reserve = functools.partial(self.reserve, weight)
            rows, new_rows = self.vocabulary.restore(ids, times, self.busy_rows(weight), reserve)
            if len(new_rows):
                self._reset(weight, new_rows, weight.new_zeros(1, weight.shape[1]))
            return rows

    def finish_loading(self) -> None:
        """Evict what there is no room for, and place state that was loaded before its ids."""
        with Uninterrupted(LOCK):
            self._report(self.vocabulary.trim())
            waiting, self._unclaimed = self._unclaimed, []
            for entry, ids, saved in waiting:
                self._place(entry, ids, saved)

    def entries(self) -> tuple[Tensor, Tensor]:
        with LOCK:
            admitted = self.vocabulary.admitted
            rows = admitted.live_rows()
            return torch.from_numpy(admitted.ids[rows]), torch.from_numpy(rows)

    def place_state(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> None:
        with LOCK:
            left = self._place(entry, ids, saved)
            if left.any():  # The table's own state dict may be loaded next.
                self._unclaimed.append((entry, ids[left], {k: v[left] for k, v in saved.items()}))

    def _place(self, entry: dict[str, Any], ids: Tensor, saved: dict[str, Tensor]) -> Tensor:
        """Copy the state of the ids that have a row, and tell which don't."""
        rows = torch.from_numpy(self.vocabulary.admitted.find(to_array(ids)))
        for name, values in saved.items():
            for part in rows.nonzero()[:, 0].split(block_length(values)):
                entry[name][rows[part]] = values[part].to(entry[name].dtype)
        return rows == 0


def _row_zero(weight: Weight) -> Tensor:
    table = weight._table
    return (
        table.read(torch.from_numpy(_ROW_ZERO))
        if table.storage.on_disk
        else table.weights.tensor[0]
    )


def _write(table: Table, rows: Int64s, contents: dict[Column, Tensor]) -> None:
    """Overwrite some rows of some columns, each with values for every row or with one for all."""
    for part, places in table.places(torch.from_numpy(rows), contents):
        for column, values in contents.items():
            _scatter(column.tensor, places.numpy(), values[part] if len(values) > 1 else values)


def _scatter(target: Tensor, rows: Int64s, source: Tensor) -> None:
    """Do `target[rows] = source`, for contiguous tensors of one dtype, several times as fast."""
    size = source.nbytes // len(source)
    batch = rows.ctypes.data, len(rows), target.data_ptr(), size, source.data_ptr()
    task = _loops.Scatter(0, *batch, stride=size if len(source) > 1 else 0)
    threads.run(_loops.scatter, task, threads.count_for(len(rows) * size // 4))


def block_length(table: Tensor) -> int:
    """Return how many rows to handle at once."""
    return max(1, _BLOCK // table.shape[1:].numel())
