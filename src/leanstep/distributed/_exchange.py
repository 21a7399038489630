"""A lookup's traffic: counts and ids go to the owners, rows come back, and gradients go out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._torch import sparse_parts
from leanstep.distributed import _group
from leanstep.distributed._layout import Layout
from leanstep.distributed._routing import Route, sum_by_place

_FAILED = -1  # in place of a count


class Traffic(NamedTuple):
    """How many rows this rank fetches from each rank, and how many it serves to each."""

    caller: str
    fetched: list[int]
    served: list[int]


def announce(
    caller: str, layout: Layout, tag: int, outcome: Route | Exception, device: torch.device
) -> Traffic:
    """Tell each owner how many rows are wanted from it, or else have every rank raise.

    `tag` stands for all that the ranks must agree on. This message has the same size whatever the
    table and the input, so a disagreement is found here, before it can scramble a longer one.
    """
    error = outcome if isinstance(outcome, Exception) else None
    shares = [_FAILED] * layout.ranks if isinstance(outcome, Exception) else outcome.shares
    one_each = [1] * layout.ranks
    header = torch.tensor([(share, tag) for share in shares], device=device)
    served, tags = _group.all_to_all(caller, header, one_each, one_each).T.tolist()
    if _FAILED in served:
        _group.raise_together(caller, error)
    if tags.count(tag) != layout.ranks:
        other = next(rank for rank, theirs in enumerate(tags) if theirs != tag)
        raise RuntimeError(
            f"{caller}: ranks {layout.rank} and {other} are not making the same lookup. Every rank "
            "must call the same sharded tables, of the same size and dtype, in the same order, and "
            "either all or none under no_grad(). A rank with nothing to look up passes empty ids."
        )
    return Traffic(caller, shares, served)


def request(traffic: Traffic, layout: Layout, route: Route) -> Tensor:
    """Send the wanted rows' numbers, and return those that this rank is to serve."""
    wanted = route.wanted.int() if layout.rows <= layout.ranks << 31 else route.wanted
    return _group.all_to_all(traffic.caller, wanted, traffic.fetched, traffic.served)


class Deliver(torch.autograd.Function):
    """Turns the rows that a rank serves into those that it fetches.

    The gradient that comes back may be sparse and list a row many times. One row is sent for
    each, already divided by the number of ranks, as DistributedDataParallel's are.
    """

    @staticmethod
    def forward(ctx: Any, served: Tensor, traffic: Traffic) -> Tensor:
        ctx.traffic = traffic
        return _group.all_to_all(traffic.caller, served, traffic.served, traffic.fetched)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        caller, fetched, served = ctx.traffic
        if grad.is_sparse:
            places, values = sparse_parts(grad)
            sums = sum_by_place(places[0], values, len(grad), 1 / len(fetched))
        else:
            sums = grad / len(fetched)
        return _group.all_to_all(f"{caller} (backward)", sums, fetched, served), None
