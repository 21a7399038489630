"""The message that opens an exchange, by which ranks find out whether they can go on.

Its size doesn't depend on the tables or the input. So ranks that disagree, or one whose input is
bad, are found out before a longer message can be misread or waited for. Requests ride along in it
if they fit, which saves a collective, and its room follows what earlier exchanges needed.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from leanstep.distributed import _group

_FIELDS = 4  # What comes before the room: tag, count, and the sender's longest count and pending.
_FAILED = -1  # in place of the tag
_FIRST_ROOM, _MOST_ROOM = 2**11, 2**16  # in int32s, to all ranks together


@dataclass
class History:
    """The exchanges that a process group has agreed on.

    Attributes:
        pending: Those through which this rank can still run backward. Ranks agree on all but this.
        alone: Whether no rank had any pending when the last one began.
    """

    count: int = 0
    pending: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    alone: bool = True
    tag: int = _FAILED  # the last one's
    rooms: dict[int, int] = field(default_factory=dict)  # for the exchange that follows each tag

    def room(self, ranks: int) -> int:
        return self.rooms.get(self.tag, _FIRST_ROOM // ranks)

    def record(self, tag: int, longest: int, ranks: int) -> None:
        room = max(longest + longest // 8, self.room(ranks) * 7 // 8)
        self.rooms[self.tag] = room if room * ranks <= _MOST_ROOM else 0
        self.count, self.tag = self.count + 1, tag


_histories: weakref.WeakKeyDictionary[object, History] = weakref.WeakKeyDictionary()


def history() -> History:
    """Return the default process group's."""
    return _histories.get(dist.group.WORLD) or _histories.setdefault(dist.group.WORLD, History())


def _blank(device: torch.device) -> Tensor:
    ranks = dist.get_world_size()
    return torch.zeros((ranks, _FIELDS + history().room(ranks)), dtype=torch.int32, device=device)


def _trade(caller: str, message: Tensor) -> Tensor:
    return _group.all_to_all(caller, message, [1] * len(message), [1] * len(message))


def refuse(caller: str, error: Exception, device: torch.device) -> None:
    """In place of `trade_words`, have every rank raise."""
    _trade(caller, _blank(device).fill_(_FAILED))
    _group.raise_together(caller, error)


def trade_words(caller: str, tag: int, words: Tensor, counts: list[int]) -> Sequence[Tensor]:
    """Send the next `counts[r]` words to each rank `r`, and return what each has sent.

    The 31-bit `tag` stands for all that the ranks must agree on.
    """
    message, past = _blank(words.device), history()
    ranks, room = len(message), message.shape[1] - _FIELDS
    longest = max(counts) if words.dtype == message.dtype else _MOST_ROOM + 1
    fields = [(tag, count, longest, len(past.pending)) for count in counts]
    message[:, :_FIELDS] = message.new_tensor(fields)
    if longest <= room:
        for slot, part in zip(message, words.split(counts), strict=True):
            slot[_FIELDS : _FIELDS + len(part)] = part
    message = _trade(caller, message)

    tags, their_counts, their_longest, their_pending = message[:, :_FIELDS].T.tolist()
    if _FAILED in tags:
        _group.raise_together(caller, None)
    if tags.count(tag) != ranks:
        other = next(rank for rank, theirs in enumerate(tags) if theirs != tag)
        raise RuntimeError(
            f"{caller}: ranks {dist.get_rank()} and {other} are not making the same lookup. Every "
            "rank must call the same sharded tables, of the same size and dtype, in the same "
            "order, and either all or none under no_grad(). A rank with nothing to look up passes "
            "empty ids. look_up() calls a table with hooks apart, so a hook on such a table, or on "
            "all modules, must be on every rank."
        )
    past.record(tag, max(their_longest), ranks)
    past.alone = not any(their_pending)
    if max(their_longest) <= room:
        return [message[r, _FIELDS : _FIELDS + n] for r, n in enumerate(their_counts)]
    return _group.all_to_all(caller, words, counts, their_counts).split(their_counts)
