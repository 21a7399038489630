"""Orders the streams that use a table whose rows are behind.

Users order their streams around a step, since it writes. They have no cause to order two reads, but
a read that needs the whole table catches its rows up, and so writes too.
"""

import contextlib
import weakref
from collections.abc import Iterator

import torch

from leanstep._backends.gpu import transfer
from leanstep._history import History, Replay

#: For each cohort, the stream of its last step and those that have read it since.
_users: weakref.WeakKeyDictionary[History | Replay, set[torch.cuda.Stream]] = (
    weakref.WeakKeyDictionary()
)


def note_step(history: History | Replay, device: torch.device) -> None:
    _users.pop(history, None)
    note_read(history, device)


def note_read(history: History | Replay, device: torch.device) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "leanstep: a table with rows behind can't be read while a CUDA graph is captured, "
            "since catching up depends on the host. Call the optimizer's flush() before capturing "
            "and before each replay, or pass lazy=True to it."
        )
    if (own := transfer.stream_of(device)) is not None:
        _users.setdefault(history, set()).add(own)


@contextlib.contextmanager
def alone(history: History | Replay, device: torch.device) -> Iterator[None]:
    """Run the work queued inside after the other streams' work so far, and before their next."""
    note_read(history, device)
    own = transfer.stream_of(device)
    pairs = [] if own is None else [(own, other) for other in _users[history] - {own}]
    for stream, other in pairs:
        stream.wait_stream(other)
    try:
        yield
    finally:
        for stream, other in pairs:
            other.wait_stream(stream)
