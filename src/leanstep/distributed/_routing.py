"""A lookup's local work: finding the distinct ids and their owners, and summing their gradients.

On the CPU these are Numba loops, which need no sort. Elsewhere they are torch operations.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leanstep import _backends
from leanstep._backends.base import working_dtype
from leanstep._jit import Kernel, helper, struct, view
from leanstep._rows import check_ids, out_of_range
from leanstep.distributed._layout import RowSharding

_Routing, _ROUTING = struct("ids count rows ranks wanted places shares bad")
_Dealing, _DEALING = struct("ids count lengths bags ranks words counts")
_Summing, _SUMMING = struct("places values count width stride sums double", "scale")


class Request(NamedTuple):
    """What a rank wants from each owner. Rows are named by their index in the owner's shard.

    If `bags` is 0, an owner's part is a list of distinct rows. Otherwise it is the lengths of that
    many bags and then their rows, and the owner is to sum each bag.
    """

    words: Tensor  # the owners' parts, end to end
    counts: list[int]  # the length of each part
    bags: int = 0

    @property
    def fetched(self) -> list[int]:
        """How many rows each owner answers with."""
        return [self.bags or count for count in self.counts]


def _is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu and _backends.forced() != "portable"


def ask_for_rows(caller: str, ids: Tensor, layout: RowSharding) -> tuple[Request, Tensor]:
    """Return a request for the distinct rows, and each id's place in the answer.

    Raise `IndexError` if an id names no row.
    """
    ids, count = ids.long().contiguous(), ids.numel()
    if not _is_native(ids):
        check_ids(caller, ids, layout.rows)
        longest = max(1, -(-layout.rows // layout.ranks))
        keys, places = (ids % layout.ranks * longest + ids // layout.ranks).unique(
            return_inverse=True
        )
        shares = torch.bincount(keys // longest, minlength=layout.ranks)
        return Request(keys % longest, shares.tolist()), places
    wanted, places = ids.new_empty(count), ids.new_empty(ids.shape)
    shares = ids.new_zeros(layout.ranks)
    task = _Routing(ids=ids.data_ptr(), count=count, rows=layout.rows, ranks=layout.ranks, bad=-1)
    task.wanted, task.places, task.shares = wanted.data_ptr(), places.data_ptr(), shares.data_ptr()
    _route(task)
    if task.bad >= 0:
        raise out_of_range(caller, int(ids.view(-1)[task.bad]), layout.rows)
    counts = shares.tolist()
    return Request(wanted[: sum(counts)], counts), places


def ask_for_sums(ids: Tensor, lengths: Tensor, layout: RowSharding) -> Request:
    """Return a request for each owner's share of each bag's sum. The ids are 1-d, and checked."""
    ids, bags, ranks = ids.long().contiguous(), len(lengths), layout.ranks
    if _is_native(ids):
        lengths = lengths.long().contiguous()
        words, counts = ids.new_zeros(ranks * bags + len(ids)), ids.new_full((ranks,), bags)
        task = _Dealing(ids=ids.data_ptr(), count=len(ids), bags=bags, ranks=ranks)
        task.lengths, task.words = lengths.data_ptr(), words.data_ptr()
        task.counts = counts.data_ptr()
        _deal(task)
        return Request(words, counts.tolist(), bags)
    owners, bag_of = ids % ranks, torch.repeat_interleave(lengths, output_size=len(ids))
    shares = torch.bincount(owners * bags + bag_of, minlength=ranks * bags).view(ranks, bags)
    sizes = shares.sum(1).tolist()
    rows = (ids // ranks)[owners.argsort(stable=True)].split(sizes)
    words = torch.cat([part for pair in zip(shares, rows, strict=True) for part in pair])
    return Request(words, [bags + size for size in sizes], bags)


def sum_by_place(places: Tensor, values: Tensor, length: int, scale: float) -> Tensor:
    """Return `length` rows, the i-th being `scale` times the sum of the values whose place is i."""
    terms = values.to(working_dtype(values.dtype))
    sums = terms.new_zeros((length, terms.shape[1]))
    if _is_native(terms) and terms.is_floating_point() and not terms.is_neg() and terms.data_ptr():
        # Rows may lie apart, as in the gradient of one input of a concatenation.
        places, terms = places.contiguous(), terms if terms.stride(1) == 1 else terms.contiguous()
        task = _Summing(places=places.data_ptr(), values=terms.data_ptr(), sums=sums.data_ptr())
        task.count, task.width, task.stride = *terms.shape, terms.stride(0)
        task.double, task.scale = terms.dtype == torch.float64, scale
        _sum(task)
    else:
        sums.index_put_((places,), terms * scale, accumulate=True)
    return sums.to(values.dtype)


@Kernel
def _route(address: int) -> None:
    task = view(address, 1, _ROUTING)[0]
    count, ranks = task.count, task.ranks
    ids, shares = view(task.ids, count, np.int64), view(task.shares, ranks, np.int64)
    wanted, places = view(task.wanted, count, np.int64), view(task.places, count, np.int64)

    # Number the distinct ids in order of appearance, through an open-addressed hash table.
    bits = 2
    while 1 << bits < 4 * min(count, task.rows):
        bits += 1
    numbers, distinct, found = np.full(1 << bits, -1, np.int64), np.empty(count, np.int64), 0
    for i in range(count):
        row = ids[i]
        if row < 0 or row >= task.rows:
            task.bad = i
            return
        slot = np.int64(np.uint64(row) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while numbers[slot] >= 0 and distinct[numbers[slot]] != row:
            slot = (slot + 1) & ((1 << bits) - 1)
        if numbers[slot] < 0:
            numbers[slot], distinct[found] = found, row
            shares[row % ranks] += 1
            found += 1
        places[i] = numbers[slot]

    # A counting sort by owner, which leaves each id's new position in `distinct`.
    free = np.cumsum(shares) - shares
    for k in range(found):
        index, owner = divmod(distinct[k], ranks)
        wanted[free[owner]], distinct[k] = index, free[owner]
        free[owner] += 1
    for i in range(count):
        places[i] = distinct[places[i]]


@Kernel
def _deal(address: int) -> None:
    task = view(address, 1, _DEALING)[0]
    ranks, bags = task.ranks, task.bags
    ids, lengths = view(task.ids, task.count, np.int64), view(task.lengths, bags, np.int64)
    words = view(task.words, ranks * bags + task.count, np.int64)
    counts = view(task.counts, ranks, np.int64)
    for row in ids:
        counts[row % ranks] += 1
    starts = np.cumsum(counts) - counts
    free, i = starts + bags, 0
    for bag in range(bags):
        for row in ids[i : i + lengths[bag]]:
            index, owner = divmod(row, ranks)
            words[starts[owner] + bag] += 1
            words[free[owner]] = index
            free[owner] += 1
        i += lengths[bag]


@helper
def _sum_as(task: Any, dtype: Any) -> None:
    places, width = view(task.places, task.count, np.int64), task.width
    values, sums = view(task.values, 1 << 60, dtype), view(task.sums, 1 << 60, dtype)
    scale = dtype(task.scale)
    for i in range(task.count):
        term, total = values[i * task.stride :], sums[places[i] * width :]
        for j in range(width):
            total[j] += scale * term[j]


@Kernel
def _sum(address: int) -> None:
    task = view(address, 1, _SUMMING)[0]
    if task.double:
        _sum_as(task, np.float64)
    else:
        _sum_as(task, np.float32)
