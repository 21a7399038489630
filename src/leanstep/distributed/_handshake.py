"""The message that opens an exchange, by which ranks find out whether they can go on.

Its size doesn't depend on the tables, the input or the kind of exchange. So ranks that disagree,
one whose input is bad, and one that has skipped a backward pass are found out before a longer
message can be misread or waited for. Short messages ride along in it, which saves a collective,
and its capacity follows what earlier exchanges needed.

A *tag* is a checksum of all that the ranks must agree on. *Words* are int32s. The *capacity* is the
number of words that the opening message can carry to each rank.
"""

import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from leanstep.distributed import _group

_FIELDS = 4  # What comes before the capacity: tag, lookup, count, and the sender's longest message.
_FAILED = -1  # A rank whose input is bad sends this as its tag.
_FIRST_CAPACITY, _MOST_CAPACITY = 2**11, 2**16  # in int32s, to all ranks together
_MOST_PLACES = 2**10
_NO_LOOKUP = -1


@dataclass
class ExchangeLog:
    """The exchanges that a process group has agreed on.

    Attributes:
        openings: How many opening messages this rank has sent, whether or not the ranks agreed.
        place: The last lookup's tag without its flags, and how many exchanges have followed it.
        capacities: For each such place, the capacity in the exchange that comes next.
    """

    count: int = 0
    openings: int = 0
    place: tuple[int, int] = (0, 0)
    capacities: dict[tuple[int, int], int] = field(default_factory=dict)

    def capacity(self, ranks: int) -> int:
        return self.capacities.get(self.place, _FIRST_CAPACITY // ranks)

    def record(self, lookup_tag: int | None, longest: int, ranks: int) -> None:
        capacity = max(longest + longest // 8, self.capacity(ranks) * 7 // 8)
        self.capacities[self.place] = capacity if capacity * ranks <= _MOST_CAPACITY else 0
        tag, since = self.place
        self.place = (tag, min(since + 1, _MOST_PLACES)) if lookup_tag is None else (lookup_tag, 0)
        self.count = (self.count + 1) % 2**31


_logs: weakref.WeakKeyDictionary[object, ExchangeLog] = weakref.WeakKeyDictionary()


def exchange_log() -> ExchangeLog:
    """Return the `ExchangeLog` of the process group in use."""
    group = _group.current()
    return _logs.get(group) or _logs.setdefault(group, ExchangeLog())


def _blank(device: torch.device) -> Tensor:
    ranks = _group.position()[1]
    return torch.zeros(
        (ranks, _FIELDS + exchange_log().capacity(ranks)), dtype=torch.int32, device=device
    )


def _send(caller: str, message: Tensor) -> Tensor:
    exchange_log().openings += 1
    return _group.all_to_all(caller, message, [1] * len(message), [1] * len(message))


def refuse(caller: str, error: Exception, device: torch.device) -> None:
    """In place of `exchange_by_rank`, have every rank raise."""
    _send(caller, _blank(device).fill_(_FAILED))
    _group.raise_together(caller, error)


def tag_of(facts: object, flags: tuple[bool, bool] = (False, False)) -> int:
    """Return a 31-bit number for all that the ranks must agree on, with its `flags` lowest."""
    return zlib.crc32(repr(facts).encode()) >> 3 << 2 | flags[0] << 1 | flags[1]


def exchange(
    caller: str,
    tag: int,
    words: Tensor,
    counts: Sequence[int],
    *,
    is_lookup: bool = False,
    backward_of: int = _NO_LOOKUP,
) -> tuple[Tensor, list[int]]:
    """Send the next `counts[r]` of some 1-d words to each rank `r`, if all give the same `tag`.

    Returns what the ranks have sent, end to end, and how much each has. `backward_of` is the
    log's `count` after the lookup whose gradients the words are.
    """
    message, log = _blank(words.device), exchange_log()
    ranks, capacity = len(message), message.shape[1] - _FIELDS
    longest = min(-(-max(counts) * words.itemsize // message.itemsize), _MOST_CAPACITY + 1)
    message[:, :_FIELDS] = message.new_tensor([(tag, backward_of, n, longest) for n in counts])
    if 0 < longest <= capacity:
        parts = words.contiguous().view(torch.uint8).split([n * words.itemsize for n in counts])
        for slot, part in zip(_payloads(message), parts, strict=True):
            slot[: len(part)] = part
    message = _send(caller, message)

    tags, lookups, their_counts, their_longest = message[:, :_FIELDS].T.tolist()
    _require_agreement(caller, tags, lookups)
    log.record(tag >> 2 if is_lookup else None, max(their_longest), ranks)
    if max(their_longest) > capacity:
        return _group.all_to_all(caller, words, counts, their_counts), their_counts
    slots = zip(_payloads(message), their_counts, strict=True)
    received = torch.cat([slot[: n * words.itemsize] for slot, n in slots])
    return (received.view(words.dtype) if len(received) else words[:0]), their_counts


def _payloads(message: Tensor) -> Tensor:
    return message.view(torch.uint8)[:, _FIELDS * message.itemsize :]


def _require_agreement(caller: str, tags: list[int], lookups: list[int]) -> None:
    if _FAILED in tags:
        _group.raise_together(caller, None)
    rank = _group.position()[0]
    if len(set(tags)) > 1:
        other = next(other for other, tag in enumerate(tags) if tag != tags[rank])
        raise RuntimeError(
            f"{caller}: ranks {rank} and {other} are not making the same lookup, backward pass or "
            "step. If one rank skips a backward pass or a step, all must: all-reduce that. Every "
            "rank must call the same sharded tables, of the same size and dtype, in the same "
            "order, and either all or none under no_grad(), and measure their gradients if any "
            "does. A rank with nothing to look up passes empty ids. look_up() calls a table with "
            "hooks apart, so a hook on such a table, or on all modules, must be on every rank."
        )
    if len(set(lookups)) > 1:
        raise RuntimeError(
            f"{caller}: the ranks are not running backward through the same lookup. Each rank's "
            "loss must use the result of every sharded lookup that any rank's does, even an empty "
            "one: add `0 * result.sum()`, or make the lookups in one look_up()."
        )


def exchange_by_rank(
    caller: str, tag: int, words: Tensor, counts: list[int], *, is_lookup: bool = False
) -> Sequence[Tensor]:
    """Like `exchange`, but return each rank's words apart."""
    received, their_counts = exchange(caller, tag, words, counts, is_lookup=is_lookup)
    return received.split(their_counts)


def announce(caller: str, subject: object, numbers: Sequence[int]) -> list[list[int]]:
    """Return each rank's int32 `numbers`, or raise on all unless they have the same `subject`."""
    ranks = _group.position()[1]
    words = torch.tensor([*numbers] * ranks, dtype=torch.int32, device="cpu")
    received = exchange_by_rank(
        caller, tag_of((subject, len(numbers))), words, [len(numbers)] * ranks
    )
    return [theirs.tolist() for theirs in received]
