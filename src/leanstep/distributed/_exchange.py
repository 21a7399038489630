"""The traffic of one or more lookups: requests go to the owners, rows come back, gradients go out.

The first message has one size, whatever the tables and the input. So ranks that disagree, or one
whose input is bad, are found out before a longer message can be misread or waited for. Small
requests, for which latency is most of the cost, ride along in it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from leanstep._torch import sparse_parts
from leanstep.distributed import _group
from leanstep.distributed._routing import Request, sum_by_place

_FIELDS = 3  # The first message starts with: tag, count, the sender's longest count.
_ROOM = 2048  # for riding along, in int32s, to all ranks together
_FAILED = -1  # in place of the tag

#: A number for each lookup, and in that for each rank.
Counts = Sequence[Sequence[int]]


class Orders(NamedTuple):
    """What the ranks want from this rank's shard, in one lookup."""

    ids: Tensor
    offsets: Tensor | None  # If given, each run of ids is served as the one row that is their sum.
    served: list[int]  # how many rows each rank gets


def refuse(caller: str, error: Exception, device: torch.device) -> None:
    """In place of `send`, have every rank raise."""
    _trade_evenly(caller, _first_message(device).fill_(_FAILED))
    _group.raise_together(caller, error)


def send(caller: str, tag: int, requests: Sequence[Request], dtype: torch.dtype) -> list[Orders]:
    """Exchange requests, as `dtype`. The 31-bit `tag` stands for all that ranks must agree on."""
    # An owner is sent a table of contents, which is each request's length and bags, and then those.
    ranks, length = _group.position()[1], 2 * len(requests)
    contents = [n for r in range(ranks) for _, counts, bags in requests for n in (counts[r], bags)]
    parts = [requests[0].words.new_tensor(contents), *(request.words for request in requests)]
    counts = [[length] * ranks, *(request.counts for request in requests)]
    words = _by_rank(parts, counts).to(dtype)
    received = _trade_words(caller, tag, words, _totals(counts))

    listed = torch.stack([theirs[:length] for theirs in received]).T.tolist()
    lengths, bags = listed[::2], listed[1::2]
    parts = _by_lookup(torch.cat([theirs[length:] for theirs in received]).long(), lengths)
    return list(map(_read_orders, parts, lengths, bags))


def _trade_words(caller: str, tag: int, words: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """Send the next `counts[r]` words to each rank `r`, and return what each has sent."""
    message, longest = _first_message(words.device), max(counts)
    room = message.shape[1] - _FIELDS if words.dtype == message.dtype else 0
    message[:, :_FIELDS] = message.new_tensor([(tag, count, longest) for count in counts])
    if longest <= room:
        for slot, part in zip(message, words.split(counts), strict=True):
            slot[_FIELDS : _FIELDS + len(part)] = part
    message = _trade_evenly(caller, message)

    tags, their_counts, their_longest = message[:, :_FIELDS].T.tolist()
    if _FAILED in tags:
        _group.raise_together(caller, None)
    if tags.count(tag) != len(tags):
        other = next(rank for rank, theirs in enumerate(tags) if theirs != tag)
        raise RuntimeError(
            f"{caller}: ranks {_group.position()[0]} and {other} are not making the same lookup. "
            "Every rank must call the same sharded tables, of the same size and dtype, in the same "
            "order, and either all or none under no_grad(). A rank with nothing to look up passes "
            "empty ids."
        )
    if max(their_longest) <= room:
        return [message[r, _FIELDS : _FIELDS + n] for r, n in enumerate(their_counts)]
    return _group.all_to_all(caller, words, counts, their_counts).split(their_counts)


def _first_message(device: torch.device) -> Tensor:
    ranks = _group.position()[1]
    return torch.zeros((ranks, _FIELDS + _ROOM // ranks), dtype=torch.int32, device=device)


def _trade_evenly(caller: str, message: Tensor) -> Tensor:
    return _group.all_to_all(caller, message, [1] * len(message), [1] * len(message))


def _read_orders(words: Tensor, counts: list[int], bags: list[int]) -> Orders:
    served = [theirs or count for theirs, count in zip(bags, counts, strict=True)]
    if not any(bags):
        return Orders(words, None, served)
    parts = list(zip(words.split(counts), bags, strict=True))
    lengths = torch.cat([part[:n] if n else torch.ones_like(part) for part, n in parts])
    return Orders(torch.cat([part[n:] for part, n in parts]), lengths.cumsum(0) - lengths, served)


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


def _trade_rows(caller: str, rows: Sequence[Tensor], give: Counts, take: Counts) -> list[Tensor]:
    """Do the all-to-alls of several matrices, of any widths, as one."""
    widths = [matrix.shape[1] for matrix in rows]
    give, take = (
        [[n * width for n in counts] for counts, width in zip(side, widths, strict=True)]
        for side in (give, take)
    )
    message = _by_rank([matrix.reshape(-1) for matrix in rows], give)
    message = _group.all_to_all(caller, message, _totals(give), _totals(take))
    parts = zip(_by_lookup(message, take), widths, strict=True)
    return [part.view(len(part) // width, width) for part, width in parts]


def _averaged(grad: Tensor, ranks: int) -> Tensor:
    """Return a dense share of the mean over the ranks. A sparse `grad` may list a row often."""
    if not grad.is_sparse:
        return grad / ranks
    places, values = sparse_parts(grad)
    return sum_by_place(places[0], values, len(grad), 1 / ranks)


class Deliver(torch.autograd.Function):
    """Turns the rows that a rank serves in each lookup into those that it fetches.

    The gradients that go back are divided by the number of ranks, as DDP's are.
    """

    @staticmethod
    def forward(ctx: Any, caller: str, served: Counts, fetched: Counts, *rows: Tensor) -> Any:
        ctx.caller, ctx.served, ctx.fetched = caller, served, fetched
        # Activation checkpointing replays up to the last saved tensor, when the first is read.
        # With one here, every rank replays this exchange, and before its backward one.
        ctx.save_for_backward(rows[0].new_empty(0))
        answers = _trade_rows(caller, rows, served, fetched)
        ctx.learning = [i for i, wanted in enumerate(ctx.needs_input_grad[3:]) if wanted]
        ctx.mark_non_differentiable(*(a for i, a in enumerate(answers) if i not in ctx.learning))
        return tuple(answers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        learning, _ = ctx.learning, ctx.saved_tensors
        give, take = ([side[i] for i in learning] for side in (ctx.fetched, ctx.served))
        shares = [_averaged(grads[i], len(give[0])) for i in learning]
        received = _trade_rows(f"{ctx.caller} (backward)", shares, give, take)
        found = dict(zip(learning, received, strict=True))
        return None, None, None, *map(found.get, range(len(grads)))
