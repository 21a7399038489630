"""What has changed in a table since a checkpoint was saved from it, or loaded into it.

Steps and edits report their rows. Memory that has been lent, to NumPy say, can be written unseen,
though it is mostly just read. So its checksum is taken then, and compared when it comes back.
Catching up changes the meaning of no row, and is not reported.

Each method that is told of a change returns whether the changes are still known.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from leanstep._backends import memory
from leanstep._backends.base import Columns
from leanstep._rules.rule import Idle
from leanstep._rules.tape import Tape, Update
from leanstep._storage.id_map import IdMap, distinct, to_array

# Beyond this, keeping track would cost more than the whole save or load that it spares.
_MOST_STEPS = 2**17

_SUMMED_AT_ONCE = 2**22  # bytes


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


def _checksum(columns: Columns) -> int | None:
    """Sum up a table's memory, unless some of that has been freed."""
    try:
        columns.check_memory()
    except RuntimeError:
        return None
    digest = xxhash.xxh3_64()
    for tensor in columns.tensors:
        for rows in tensor.split(max(1, len(tensor) * _SUMMED_AT_ONCE // max(1, tensor.nbytes))):
            if rows.numel():  # NumPy gets a copy, since it would mark the table's own storage.
                copy = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows)
                digest.update(copy.view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()


class Changes:
    """Watches a table that has been loaded, and gives up at the first change.

    Attributes:
        since: The name of the checkpoint's part that the table was equal to.
        clock: A dynamic table's clock at that time.
        recent: The rows whose state is still needed, if the table itself holds none.
        is_as_loaded: Whether a load left the table so, and it hasn't changed since.
    """

    is_as_loaded = True

    def __init__(self, since: str, clock: int, recent: Any = None) -> None:
        self.since, self.clock, self.recent = since, clock, recent
        self._sum_when_lent: int | None = None

    def lent(self, columns: Columns) -> bool:
        """Note that every row is current, and may be written unseen from now on."""
        self._sum_when_lent = _checksum(columns)
        return self._sum_when_lent is not None

    def is_as_lent(self, columns: Columns) -> bool:
        return self._sum_when_lent == _checksum(columns)

    def edited(self, columns: Columns, rows: Tensor) -> bool:
        """Note rows that have been written outside a step."""
        return False

    def stepped(self, columns: Columns, rows: Tensor, skipped: Skipped | None) -> bool:
        """Note a sparse step. Without `skipped`, it left the other rows alone."""
        return False

    def removed(self, ids: Tensor) -> bool:
        """Note ids that a dynamic table has forgotten."""
        return False


class Journal(Changes):
    """Records the changes to a table that has been saved or resumed, at one byte for each row.

    Attributes:
        steps: What each step did to the other rows, if it did anything.
        removals: The ids that a dynamic table has forgotten.
        saved_as: How that part has the table: its keys, dtype and record.
    """

    def __init__(self, columns: Columns, since: str, clock: int, saved_as: Any) -> None:
        super().__init__(since, clock)
        self.saved_as = saved_as
        self.steps: list[Skipped] = []
        self.removals: list[Tensor] = []
        self._flags = torch.empty(0, dtype=torch.bool, device=columns.device)
        self._listed = IdMap()
        self._spare_removals = 2 * columns.rows + _MOST_STEPS

    def edited(self, columns: Columns, rows: Tensor) -> bool:
        self.is_as_loaded = False
        if columns.numbers is not None:  # A table on disk has memory only for rows that it touches.
            touched = to_array(rows)
            self._listed.add(distinct(touched[self._listed.find(touched) == 0]), 1)
            return True
        if len(self._flags) < columns.rows:
            length = max(columns.rows, 2 * len(self._flags))
            with torch.inference_mode(False):
                flags = memory.zeros((length + -length % 8,), torch.bool, columns.device)
            flags[: len(self._flags)] = self._flags
            self._flags = flags
        self._flags.index_fill_(0, rows, True)
        return True

    def stepped(self, columns: Columns, rows: Tensor, skipped: Skipped | None) -> bool:
        if skipped is not None:
            self.steps.append(skipped)
        return self.edited(columns, rows) and len(self.steps) <= _MOST_STEPS

    def removed(self, ids: Tensor) -> bool:
        self.is_as_loaded = False
        self._spare_removals -= len(ids)
        self.removals.append(ids)
        return self._spare_removals >= 0

    def prepend(self, earlier: "Journal", columns: Columns) -> None:
        """Take over the changes before this journal's start, since their save has failed."""
        self.since, self.clock, self.saved_as = earlier.since, earlier.clock, earlier.saved_as
        self.steps[:0], self.removals[:0] = earlier.steps, earlier.removals
        self.edited(columns, earlier.rows())

    def rows(self) -> Tensor:
        """Return the rows that may have changed, in ascending order."""
        if len(self._listed):
            return torch.from_numpy(np.sort(self._listed.ids[self._listed.live_rows()]))
        words = self._flags.view(torch.int64).nonzero()[:, 0]  # Eight rows are checked at once.
        word, byte = self._flags.view(-1, 8)[words].nonzero().unbind(1)
        return words[word] * 8 + byte
