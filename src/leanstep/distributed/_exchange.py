"""A lookup's traffic: requests go to the owners, rows come back, and gradients go out.

The first message has one size, whatever the table and the input. So ranks that disagree, or one
whose input is bad, are found out before a longer message can be misread or waited for. Small
requests, for which latency is most of the cost, ride along in it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._torch import sparse_parts
from leanstep.distributed import _group
from leanstep.distributed._layout import Layout
from leanstep.distributed._routing import Request, sum_by_place

_FIELDS = 4  # The first message starts with: tag, count, the sender's longest count, bags.
_ROOM = 2048  # for riding along, in int32s, to all ranks together
_FAILED = -1  # in place of the tag


class Traffic(NamedTuple):
    """How many rows this rank fetches from each rank, and how many it serves to each."""

    caller: str
    fetched: list[int]
    served: list[int]


class Orders(NamedTuple):
    """What the ranks want from this rank's shard."""

    traffic: Traffic
    ids: Tensor
    offsets: Tensor | None  # If given, each run of ids is served as the one row that is their sum.


def refuse(caller: str, layout: Layout, error: Exception, device: torch.device) -> None:
    """In place of `send`, have every rank raise."""
    message = _first_message(layout, device)
    message[:, 0] = _FAILED
    _group.all_to_all(caller, message, [1] * layout.ranks, [1] * layout.ranks)
    _group.raise_together(caller, error)


def send(caller: str, layout: Layout, tag: int, request: Request) -> Orders:
    """Exchange requests. The 31-bit `tag` stands for all that the ranks must agree on."""
    words, counts, bags = request
    narrow = layout.rows <= layout.ranks << 31
    words = words.int() if narrow else words
    message, longest = _first_message(layout, words.device), max(counts)
    room = message.shape[1] - _FIELDS if narrow else 0
    message[:, :_FIELDS] = torch.tensor([(tag, count, longest, bags) for count in counts])
    if longest <= room:
        for slot, part in zip(message, words.split(counts), strict=True):
            slot[_FIELDS : _FIELDS + len(part)] = part
    message = _group.all_to_all(caller, message, [1] * layout.ranks, [1] * layout.ranks)

    tags, their_counts, their_longest, their_bags = message[:, :_FIELDS].T.tolist()
    if _FAILED in tags:
        _group.raise_together(caller, None)
    if tags.count(tag) != layout.ranks:
        other = next(rank for rank, theirs in enumerate(tags) if theirs != tag)
        raise RuntimeError(
            f"{caller}: ranks {layout.rank} and {other} are not making the same lookup. Every rank "
            "must call the same sharded tables, of the same size and dtype, in the same order, and "
            "either all or none under no_grad(). A rank with nothing to look up passes empty ids."
        )
    if max(their_longest) <= room:
        words = torch.cat([message[r, _FIELDS : _FIELDS + n] for r, n in enumerate(their_counts)])
    else:
        words = _group.all_to_all(caller, words, counts, their_counts)

    served = [theirs or count for theirs, count in zip(their_bags, their_counts, strict=True)]
    traffic = Traffic(caller, [bags or count for count in counts], served)
    if not any(their_bags):
        return Orders(traffic, words.long(), None)
    parts = list(zip(words.long().split(their_counts), their_bags, strict=True))
    lengths = torch.cat([part[:n] if n else torch.ones_like(part) for part, n in parts])
    return Orders(traffic, torch.cat([part[n:] for part, n in parts]), lengths.cumsum(0) - lengths)


def _first_message(layout: Layout, device: torch.device) -> Tensor:
    shape = (layout.ranks, _FIELDS + _ROOM // layout.ranks)
    return torch.zeros(shape, dtype=torch.int32, device=device)


class Deliver(torch.autograd.Function):
    """Turns the rows that a rank serves into those that it fetches.

    The gradient that comes back may be sparse and list a row many times. One row is sent for
    each, already divided by the number of ranks, as DistributedDataParallel's are.
    """

    @staticmethod
    def forward(ctx: Any, served: Tensor, traffic: Traffic) -> Tensor:
        ctx.traffic = traffic
        # Activation checkpointing replays up to the last saved tensor, when the first is read.
        # With one here, every rank replays this exchange, and before its backward one.
        ctx.save_for_backward(served.new_empty(0))
        return _group.all_to_all(traffic.caller, served, traffic.served, traffic.fetched)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (caller, fetched, served), _ = ctx.traffic, ctx.saved_tensors
        if grad.is_sparse:
            places, values = sparse_parts(grad)
            sums = sum_by_place(places[0], values, len(grad), 1 / len(fetched))
        else:
            sums = grad / len(fetched)
        return _group.all_to_all(f"{caller} (backward)", sums, fetched, served), None
