"""Finds duplicate ids by sorting, with one wait for the device and no atomics."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from leanstep._backends import portable
from leanstep._backends.base import Groups
from leanstep._backends.gpu import transfer
from leanstep._rows import check_ids

#: The most values that one program adds up in turn. Each turn waits for memory, and a popular id
#: can fill much of a batch.
LONGEST_RUN = 32


class Runs(NamedTuple):
    """Group `i` is the values at `order[edges[i] : edges[i + 1]]`, at most `longest` of them."""

    order: Tensor
    edges: Tensor
    longest: int

    def split(self) -> tuple["Runs", "Runs"]:
        """Return short pieces of these runs, and the runs that the pieces' sums then form.

        No size depends on the ids, so nothing waits for the device. Some pieces are empty.
        """
        cuts = torch.arange(0, len(self.order), LONGEST_RUN, device=self.order.device)
        edges = torch.cat([self.edges, cuts]).sort().values
        order = torch.arange(len(edges) - 1, device=edges.device)
        rest = Runs(order, torch.searchsorted(edges, self.edges), self.longest // LONGEST_RUN + 2)
        return Runs(self.order, edges, LONGEST_RUN), rest


def group(caller: str, ids: Sequence[Tensor], rows: Sequence[int]) -> Groups:
    """Group the ids of all the tables at once, as if the tables lay end to end."""
    joined, lengths = torch.cat(list(ids)).long(), list(map(len, ids))
    count, device = len(joined), joined.device
    if not count:
        return Groups(joined, [0] * len(ids), lengths, Runs(joined, joined.new_zeros(1), 0))
    firsts, ends = itertools.accumulate(rows[:-1], initial=0), itertools.accumulate(lengths)
    first, limit, end = transfer.upload([*firsts, *rows, *ends], device).view(3, -1)
    positions = torch.arange(count + 1, device=device)
    table = torch.searchsorted(end, positions[:-1], right=True)
    keys = (joined + first[table]).where((joined >= 0) & (joined < limit[table]), -1)
    # A radix sort's time goes with the width of its keys.
    keys, order = (keys.int() if sum(rows) < 2**31 else keys).sort(stable=True)
    found = F.pad((keys != F.pad(keys[:-1], (1, 0), value=-2)).cumsum(0), (1, 0))  # so far
    edges = torch.searchsorted(found[1:], positions, right=True)
    lowest, longest, *stops = torch.cat([keys[:1], edges.diff().max()[None], found[end]]).tolist()
    if lowest < 0:
        for own, size in zip(ids, rows, strict=True):
            check_ids(caller, own, size)
    starts, edges = [0, *stops[:-1]], edges[: stops[-1] + 1]
    counts = list(map(operator.sub, stops, starts))
    return Groups(joined[order[edges[:-1]]], starts, counts, Runs(order, edges, longest))


def sum_portably(runs: Runs, values: Tensor) -> Tensor:
    """Add up each run of values with the portable back end."""
    positions = torch.arange(len(runs.order), device=values.device)
    numbers = torch.searchsorted(runs.edges, positions, right=True) - 1
    numbers = torch.empty_like(numbers).index_copy_(0, runs.order, numbers)
    groups = Groups(numbers, [0], [len(runs.edges) - 1], [numbers])
    return portable.sum_duplicates(groups, [values])[0]
