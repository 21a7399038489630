"""The traffic of lookups: requests go to the owners, rows come back, gradients go out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._torch import sparse_parts
from leanstep.distributed import _group, _handshake
from leanstep.distributed._routing import Request, sum_by_place

#: Counts, indexed by lookup and then by rank.
Counts = Sequence[Sequence[int]]

_BACKWARD = _handshake.tag_of("backward")


class IncomingRequests(NamedTuple):
    """What the ranks want from this rank's shard, in one lookup."""

    ids: Tensor
    offsets: Tensor | None  # If given, each run of ids is served as the one row that is their sum.
    served: list[int]  # how many rows each rank gets


def send(
    caller: str, tag: int, requests: Sequence[Request], dtype: torch.dtype
) -> list[IncomingRequests]:
    """Exchange requests, as `dtype`, if every rank gives the same `tag`."""
    # An owner is sent a table of contents, which is each request's length and bags, and then those.
    ranks, length = _group.position()[1], 2 * len(requests)
    contents = [n for r in range(ranks) for _, counts, bags in requests for n in (counts[r], bags)]
    parts = [requests[0].words.new_tensor(contents), *(request.words for request in requests)]
    counts = [[length] * ranks, *(request.counts for request in requests)]
    words = _by_rank(parts, counts).to(dtype)
    received = _handshake.exchange_by_rank(caller, tag, words, _totals(counts), is_lookup=True)

    listed = torch.stack([theirs[:length] for theirs in received]).T.tolist()
    lengths, bags = listed[::2], listed[1::2]
    parts = _by_lookup(torch.cat([theirs[length:] for theirs in received]).long(), lengths)
    return list(map(_read_incoming, parts, lengths, bags))


def _read_incoming(words: Tensor, counts: list[int], bags: list[int]) -> IncomingRequests:
    served = [theirs or count for theirs, count in zip(bags, counts, strict=True)]
    if not any(bags):
        return IncomingRequests(words, None, served)
    parts = list(zip(words.split(counts), bags, strict=True))
    lengths = torch.cat([part[:n] if n else torch.ones_like(part) for part, n in parts])
    return IncomingRequests(
        torch.cat([part[n:] for part, n in parts]), lengths.cumsum(0) - lengths, served
    )


def _totals(counts: Counts) -> list[int]:
    return [sum(column) for column in zip(*counts, strict=True)]


def _by_rank(parts: Sequence[Tensor], counts: Counts) -> Tensor:
    """Merge the lookups' 1-d messages, so that all that is for one rank lies together."""
    if len(parts) == 1:
        return parts[0]
    pieces = [part.split(list(sizes)) for part, sizes in zip(parts, counts, strict=True)]
    return torch.cat([piece for column in zip(*pieces, strict=True) for piece in column])


def _by_lookup(message: Tensor, counts: Counts) -> list[Tensor]:
    """Undo `_by_rank`."""
    if len(counts) == 1:
        return [message]
    pieces = message.split([size for column in zip(*counts, strict=True) for size in column])
    return [torch.cat(pieces[i :: len(counts)]) for i in range(len(counts))]


def _exchange_rows(
    caller: str, rows: Sequence[Tensor], give: Counts, take: Counts, backward_of: int | None = None
) -> list[Tensor]:
    """Do the all-to-alls of several matrices, of any widths, as one.

    Gradients say which lookup they are the `backward_of`, since a rank may be anywhere by then.
    """
    widths = [matrix.shape[1] for matrix in rows]
    give, take = (
        [[n * width for n in counts] for counts, width in zip(side, widths, strict=True)]
        for side in (give, take)
    )
    message = _by_rank([matrix.reshape(-1) for matrix in rows], give)
    if backward_of is None:
        message = _group.all_to_all(caller, message, _totals(give), _totals(take))
    else:
        sizes = _totals(give)
        message, _ = _handshake.exchange(caller, _BACKWARD, message, sizes, backward_of=backward_of)
    parts = zip(_by_lookup(message, take), widths, strict=True)
    return [part.view(len(part) // width, width) for part, width in parts]


def _exchange_used(
    caller: str, rows: Sequence[Tensor], give: Counts, take: Counts, number: int, used: list[bool]
) -> Sequence[Tensor | None]:
    """Like `_exchange_rows` of gradients, but one that no rank calls `used` comes back as None."""
    ones = [1] * len(give[0])
    own = rows[0].new_tensor([used] * len(ones))
    flags, *received = _exchange_rows(caller, [own, *rows], [ones, *give], [ones, *take], number)
    is_used = flags.any(0).tolist()
    return [part if flag else None for part, flag in zip(received, is_used, strict=True)]


def _averaged(grad: Tensor, ranks: int) -> Tensor:
    """Return a dense share of the mean over the ranks. A sparse `grad` may list a row often."""
    if not grad.is_sparse:
        return grad / ranks
    places, values = sparse_parts(grad)
    return sum_by_place(places[0], values, len(grad), 1 / ranks)


class RowExchange(torch.autograd.Function):
    """Turns the rows that a rank serves in each lookup into those that it fetches.

    The gradients that go back are divided by the number of ranks, as DDP's are.
    """

    @staticmethod
    def forward(ctx: Any, caller: str, served: Counts, fetched: Counts, *rows: Tensor) -> Any:
        ctx.caller, ctx.served, ctx.fetched = caller, served, fetched
        ctx.number = _handshake.exchange_log().count
        # Activation checkpointing replays up to the last saved tensor, when the first is read.
        # With one here, every rank replays this exchange, and before its backward one.
        ctx.save_for_backward(rows[0].new_empty(0))
        answers = _exchange_rows(caller, rows, served, fetched)
        ctx.learning = [i for i, wanted in enumerate(ctx.needs_input_grad[3:]) if wanted]
        ctx.mark_non_differentiable(*(a for i, a in enumerate(answers) if i not in ctx.learning))
        ctx.set_materialize_grads(False)
        ctx.shapes = [answer.shape for answer in answers]
        return tuple(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        learning, (like,) = ctx.learning, ctx.saved_tensors
        caller = f"{ctx.caller} (backward)"
        give, take = ([side[i] for i in learning] for side in (ctx.fetched, ctx.served))
        ranks = len(give[0])
        shares = [
            like.new_zeros(ctx.shapes[i]) if (grad := grads[i]) is None else _averaged(grad, ranks)
            for i in learning
        ]
        received: Sequence[Tensor | None]
        # A lone table is always used, so its flag would only cost two copies.
        if len(learning) == 1:
            received = _exchange_rows(caller, shares, give, take, ctx.number)
        else:
            used = [grads[i] is not None for i in learning]
            received = _exchange_used(caller, shares, give, take, ctx.number, used)
        found = dict(zip(learning, received, strict=True))
        return None, None, None, *map(found.get, range(len(grads)))
