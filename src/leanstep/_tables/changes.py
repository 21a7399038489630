"""What has changed in a table since a checkpoint was saved from it, or loaded into it.

Steps report their rows, and the guard reports edits. The guard comes off for any operation on the
whole table, which may be a mere read. So the table's checksum is taken then, and compared when the
guard goes on again. Sweeps change the meaning of no row, and are not reported.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from leanstep._backends import memory
from leanstep._rules.rule import Idle
from leanstep._rules.tape import Tape, Update

if TYPE_CHECKING:
    from leanstep._tables.table import Table

# Beyond these, keeping track would cost more than the whole save or load that it spares.
_MOST_CHECKSUMS, _MOST_EXPOSURES, _MOST_STEPS = 4, 2**10, 2**17

_SUMMED_AT_ONCE = 2**22  # bytes

#: For each watched parameter that no optimizer trains: its retired table, and that table's state.
STANDALONE: Any = WeakIdKeyDictionary()


class Skipped(NamedTuple):
    """What a step does to the rows that its gradient doesn't list.

    Attributes:
        effect: Its closed form, or else the update itself, which is to be replayed.
        catch_up: The tape that applies closed forms.
        steps: The number of steps before this one.
    """

    effect: Idle | Update
    catch_up: Tape | None
    steps: int


def _checksum(tensors: Iterable[Tensor]) -> int:
    crc = 0
    for tensor in tensors:
        for rows in tensor.split(max(1, len(tensor) * _SUMMED_AT_ONCE // max(1, tensor.nbytes))):
            if rows.numel():  # NumPy gets a copy, since it would mark the table's own storage.
                copy = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
                crc = zlib.crc32(copy.view(-1).view(torch.uint8).numpy().data, crc)
    return crc


def _has_memory(table: Table) -> bool:
    try:
        table.columns.check_memory()
    except RuntimeError:
        return False
    return True


def forget(param: Tensor) -> None:
    """Stop watching a parameter that no optimizer has trained so far."""
    if (entry := STANDALONE.get(param)) is not None:
        entry[0].changes.lost_track()


class Changes:
    """Watches a table that has been loaded, and leaves it at the first change.

    Attributes:
        since: The name of the checkpoint's part that the table was equal to.
        clock: A dynamic table's clock at that time.
    """

    def __init__(self, table: Table, since: str, clock: int) -> None:
        self._table, self.since, self.clock = weakref.ref(table), since, clock
        self._unguarded_sum: int | None = None
        self._checksums = 0
        self._exposed: list[tuple[Tensor, int]] = []
        table.changes = self

    def lost_track(self) -> None:
        """Note that any row may change, or have changed."""
        if (table := self._table()) is not None and table.changes is self:
            table.changes = None
            for param in [param for param, (other, _) in STANDALONE.items() if other is table]:
                del STANDALONE[param]

    def flushed(self) -> None:
        """Note that the user wants a plain tensor again, with no state kept beside it."""
        self.lost_track()

    def guard_went_off(self, table: Table) -> None:
        """Note that every row is current, and may be written unseen."""
        self._checksums += 1
        if self._checksums > _MOST_CHECKSUMS or not _has_memory(table):
            self.lost_track()
        else:
            self._unguarded_sum = _checksum(table.columns.tensors)

    def guard_goes_on(self, table: Table) -> None:
        self.check_unguarded(table)
        self._unguarded_sum = None

    def check_unguarded(self, table: Table) -> None:
        """If the guard is off, find out whether the table has been written since it came off."""
        before = self._unguarded_sum
        if before is not None and not (
            _has_memory(table) and before == _checksum(table.columns.tensors)
        ):
            self.lost_track()

    def exposed(self, table: Table, rows: Tensor) -> None:
        """Note current rows that someone is about to read or to write."""
        self._exposed.append((rows.clone(), self._sum_of(table, rows)))
        if len(self._exposed) > _MOST_EXPOSURES:
            self.lost_track()

    def _sum_of(self, table: Table, rows: Tensor) -> int:
        parts = rows.split(max(1, _SUMMED_AT_ONCE // max(1, table.columns.width)))
        return _checksum(tensor[part] for part in parts for tensor in table.columns.tensors)

    def are_none(self, table: Table) -> bool:
        """Tell whether the rows that were exposed are still as they were loaded."""
        return all(self._sum_of(table, rows) == crc for rows, crc in self._exposed)

    def edited(self, table: Table, rows: Tensor) -> None:
        """Note rows that have been written outside a step."""
        self.lost_track()

    def stepped(self, table: Table, rows: Tensor, skipped: Skipped | None) -> None:
        """Note a sparse step. Without `skipped`, it left the other rows alone."""
        self.lost_track()

    def removed(self, ids: Tensor) -> None:
        """Note ids that a dynamic table has forgotten."""
        self.lost_track()


class Journal(Changes):
    """Records the changes to a table that has been saved, at one byte for each row.

    Attributes:
        steps: What each step did to the other rows, if it did anything.
        removals: The ids that a dynamic table has forgotten.
        saved_as: The keys under which that part has the table.
    """

    def __init__(self, table: Table, since: str, clock: int, saved_as: list[str]) -> None:
        super().__init__(table, since, clock)
        self.saved_as = saved_as
        self.steps: list[Skipped] = []
        self.removals: list[Tensor] = []
        self._flags = torch.empty(0, dtype=torch.bool, device=table.device)
        self._spare_removals = 2 * table.columns.rows + _MOST_STEPS

    def edited(self, table: Table, rows: Tensor) -> None:
        if len(self._flags) < table.columns.rows:
            length = max(table.columns.rows, 2 * len(self._flags))
            with torch.inference_mode(False):
                flags = memory.zeros((length + -length % 8,), torch.bool, table.device)
            flags[: len(self._flags)] = self._flags
            self._flags = flags
        self._flags.index_fill_(0, rows, True)

    exposed = edited

    def flushed(self) -> None:
        """Go on, since the next save still needs to know what has changed."""

    def stepped(self, table: Table, rows: Tensor, skipped: Skipped | None) -> None:
        self.edited(table, rows)
        if skipped is not None:
            self.steps.append(skipped)
            if len(self.steps) > _MOST_STEPS:
                self.lost_track()

    def removed(self, ids: Tensor) -> None:
        self._spare_removals -= len(ids)
        if self._spare_removals < 0:
            self.lost_track()
        else:
            self.removals.append(ids)

    def rows(self) -> Tensor:
        """Return the rows that may have changed, in ascending order."""
        words = self._flags.view(torch.int64).nonzero()[:, 0]  # Eight rows are checked at once.
        word, byte = self._flags.view(-1, 8)[words].nonzero().unbind(1)
        return words[word] * 8 + byte
