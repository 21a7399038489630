"""The values of a table's gradient: a list of rows, for as long as that is enough."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import BagRows, Columns
from leanstep._rows import RowGradient
from leanstep._rules import stored
from leanstep._rules.tape import Update
from leanstep._storage.budget import require_memory
from leanstep._torch import storage_of, storage_users

# A list that accumulates is summed once it is longer than its table, and has so many elements.
_SMALLEST_SUMMED = 2**18


class GradientRows:
    """All the wrappers of one gradient share one of these.

    Attributes:
        parts: Rows that are to be added up. Only if they `are_distinct` may they be written.
        are_distinct: Whether there is one part, which lists no row twice, and is this one's own.
        fill: The 0-d value of every element that isn't listed, unless that is known to be zero.
        dense: If it is not None, it has taken over, and `parts` only says which rows were listed.
        answers_sparse: Whether the user asked for a sparse gradient, and may treat it as one.
        dense_uses: What needed every row, of this or of a gradient made from it, and its seconds.
        over_shards: If this is a shard's gradient, it stacks a 0-d tensor from every shard.
    """

    are_distinct = answers_sparse = False
    _counted = _listed = 0  # the first so many parts list so many rows
    _sums: Tensor | None = None  # a row for each of the table's, while a long list accumulates
    _is_summed: Tensor  # which of those are listed
    _of_bags: RowGradient | None = None  # the one part, until `parts` is asked for
    fill: Tensor | None = None
    dense: Tensor | None = None
    over_shards: Callable[[Tensor], Tensor] | None = None

    def __init__(self, shape: torch.Size, part: RowGradient) -> None:
        """The part's values may be `BagRows`, which a step can take as they are."""
        values: Any = part.values
        self.shape, self.dtype, self.device = shape, values.dtype, values.device
        self.dense_uses: dict[str, float] = {}
        if type(values) is BagRows:
            self._of_bags = part
        else:
            self.parts = [part]

    @functools.cached_property
    def parts(self) -> list[RowGradient]:
        ids, values = vars(self).pop("_of_bags")
        return [RowGradient(ids, values.spread())]

    def like(self, part: RowGradient, *, distinct: bool = False) -> Self:
        """Return the rows of another gradient of the same table."""
        other = type(self)(self.shape, part)
        other.are_distinct, other.answers_sparse = distinct, self.answers_sparse
        other.over_shards, other.dense_uses = self.over_shards, self.dense_uses
        return other

    def copy(self) -> Self:
        other = self.like(self.parts[0])
        other.parts, other.fill = self.shared_parts(), self.fill
        other.are_distinct = self.are_distinct
        return other

    def shared_parts(self) -> list[RowGradient]:
        """Return the parts in a form that nobody will write to."""
        if self._sums is not None:
            self.joined()
        if self.are_distinct:
            return [RowGradient(ids, values.clone()) for ids, values in self.parts]
        return list(self.parts)

    @property
    def is_list(self) -> bool:
        """Whether the parts say everything."""
        if self.fill is not None and not self.fill:
            self.fill = None
        return self.dense is None and self.fill is None

    def plus(self, parts: Sequence[RowGradient]) -> Self:
        """Return a gradient with more rows, which nobody will write to."""
        total = self.copy()
        total.parts, total.are_distinct = [*total.parts, *parts], False
        return total

    def add(self, parts: Sequence[RowGradient]) -> None:
        """Add such rows in place, in time that goes with their number alone."""
        self.parts += parts
        self.are_distinct = False
        self._listed += sum(part.ids.numel() for part in self.parts[self._counted :])
        self._counted = len(self.parts)
        is_long = self._listed > max(self.shape[0], _SMALLEST_SUMMED // self.width)
        if self._sums is not None or (is_long and self.parts[0].values.itemsize > 2):
            self._sum_in_place()
        elif self._listed > 4 * self.shape[0] and is_long:  # Half precision must round seldom.
            self.distinct()

    def _sum_in_place(self) -> None:
        ids, values = self.parts[0]
        if self._sums is None:
            self._sums = values.new_zeros(self.shape)
            self._is_summed = ids.new_zeros(self.shape[0], dtype=torch.bool)
        columns = Columns(self._sums)
        backend = _backends.select(columns, by_row=True)
        for ids, values in self.parts:
            groups = backend.group("a gradient", [ids], [columns.rows])
            backend.step_rows(Update(stored.ADD, ()), [columns], groups, [values], None)
            self._is_summed[ids] = True
        self._set_parts([RowGradient(ids.new_empty(0), values.new_empty((0, *self.shape[1:])))])

    def _set_parts(self, parts: list[RowGradient]) -> None:
        self.parts, self._counted, self._listed, self._of_bags = parts, 0, 0, None

    @property
    def width(self) -> int:
        return max(1, math.prod(self.shape[1:]))

    def replace(self, part: RowGradient) -> None:
        """Take distinct rows in place of all that are listed."""
        self._set_parts([part])
        self.are_distinct, self._sums = True, None

    def take(self, parts: list[RowGradient]) -> None:
        """Take rows that nobody will write to in place of all that are listed."""
        self._set_parts(parts)
        self.are_distinct, self._sums = False, None

    def joined(self) -> RowGradient:
        """Return all the listed rows as one part."""
        if self._sums is not None:
            self.replace(RowGradient(ids := self._is_summed.nonzero()[:, 0], self._sums[ids]))
        elif len(self.parts) > 1:
            self._set_parts([RowGradient(*map(torch.cat, zip(*self.parts, strict=True)))])
        return self.parts[0]

    def distinct(self) -> RowGradient:
        """Sum the duplicates, and return the rows, which may then be written."""
        part = self.joined()
        if not self.are_distinct:
            ((ids, sums),) = _backends.coalesce("a gradient", [part], [self.shape[0]])
            self.replace(RowGradient(ids, sums.to(part.values.dtype)))
        return self.parts[0]

    def in_order(self) -> RowGradient:
        """Like `distinct`, with the ids ascending."""
        ids, values = self.distinct()
        if (ids.diff() < 0).any():
            ids, order = ids.sort()
            self.replace(RowGradient(ids, values[order]))
        return self.parts[0]

    def blank(self, rows: int) -> Tensor:
        """Return so many rows as they are when they aren't listed."""
        blank = self.parts[0].values.new_zeros((rows, *self.shape[1:]))
        return blank if self.fill is None else blank.fill_(self.fill)

    def to_dense(self) -> Tensor:
        """Return the whole gradient, in new memory."""
        if self.dense is not None:
            return self.dense.clone()
        if self.device.type == "cpu":  # Its table may be larger than memory.
            require_memory(self.shape.numel() * self.dtype.itemsize, "A dense use of a gradient")
        return self.blank(self.shape[0]).index_copy_(0, *self.distinct())

    def make_dense(self, cause: str | None) -> None:
        start, self.dense = time.perf_counter(), self.to_dense()
        self.dense_uses[cause or "a read"] = time.perf_counter() - start

    def _find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Tell which of some ids are listed, and where those are."""
        listed = self.in_order().ids
        if not len(listed):
            return torch.zeros_like(ids, dtype=torch.bool), ids[:0]
        places = torch.searchsorted(listed, ids).clamp_(max=len(listed) - 1)
        found = listed[places] == ids
        return found, places[found]

    def read(self, ids: Tensor) -> Tensor:
        """Return a copy of some rows, given 1-d int64 ids."""
        found, places = self._find(ids)
        return self.blank(len(ids)).index_put_((found,), self.parts[0].values[places])

    def write(self, ids: Tensor, rows: Tensor) -> None:
        """Replace distinct rows. One that wasn't listed stays so, unless it has changed."""
        found, places = self._find(ids)
        listed, values = self.parts[0]
        values[places] = rows[found]
        differs = rows != (0 if self.fill is None else self.fill)
        new = differs.reshape(len(ids), self.width).any(1) & ~found
        if new.any():
            self.replace(RowGradient(torch.cat([listed, ids[new]]), torch.cat([values, rows[new]])))

    def is_dense_held(self) -> bool:
        """Tell whether another tensor lies in the `dense` memory."""
        assert self.dense is not None
        self.dense.untyped_storage()  # Torch keeps this once it is made, and counts it as a user.
        return storage_users(storage_of(self.dense)) > 2

    def for_step(self) -> RowGradient | Tensor:
        """Return the rows that count as listed, or else the dense gradient.

        Those are the rows that were looked up, and any to which an edit has given a value. So a
        lazy optimizer does the same, whether or not someone has had a look at the gradient.
        """
        if self.is_list:
            return self._of_bags or self.joined()
        dense = self.to_dense() if self.dense is None else self.dense
        listed = (dense != 0).reshape(len(dense), self.width).any(1)
        listed[self.joined().ids] = True
        if listed.all():
            return dense
        return RowGradient(ids := listed.nonzero()[:, 0], dense[ids])
