"""Finds duplicate ids by sorting, with one wait for the device and no atomics."""

from typing import NamedTuple

import torch
from torch import Tensor

from leanstep._backends.base import Groups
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


def group(caller: str, ids: Tensor, rows: int) -> Groups:
    count = len(ids)
    if not count:
        none = ids.long()
        return Groups(none, 0, Runs(none, none.new_zeros(1), 0))
    # A radix sort's time goes with the width of its keys. Bad ids stay bad when clamped.
    keys = ids.clamp(-1, rows).int() if rows < 2**31 else ids
    keys, order = keys.sort(stable=True)
    numbers = (keys != torch.cat([keys[:1], keys[:-1]])).cumsum(0)
    edges = torch.searchsorted(numbers, torch.arange(count + 1, device=ids.device))
    facts = torch.stack([keys[0], keys[-1], numbers[-1], edges.diff().max()])
    low, high, last, longest = facts.tolist()
    if low < 0 or high >= rows:
        check_ids(caller, ids, rows)
    return Groups(keys[edges[: last + 1]].long(), last + 1, Runs(order, edges[: last + 2], longest))


def as_portable(ids: Tensor, runs: Runs) -> Groups:
    """Express runs as the portable back end does: by the group to which each value belongs."""
    positions = torch.arange(len(runs.order), device=ids.device)
    numbers = torch.searchsorted(runs.edges, positions, right=True) - 1
    return Groups(ids, len(ids), torch.empty_like(numbers).index_copy_(0, runs.order, numbers))
