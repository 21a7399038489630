"""Having a checkpoint's second pass round as its first did.

Between the two, ranges and running statistics move: in that very pass, in a later one, or on
another rank. So each checkpoint keeps the values that its first pass read.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from leanstep._torch.quantizing import checkpointed_functions


class _Replaying(threading.local):
    readings: dict[object, Iterator[tuple[Tensor, ...]]] | None = None


_replaying = _Replaying()


class Replay:
    """Stands in for the function that a checkpoint runs again.

    Attributes:
        readings: For each owner, the values that the first pass read, in order.
        resume: Makes the context that the first pass was in, if it was within a prepared model.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.readings: dict[object, list[tuple[Tensor, ...]]] = defaultdict(list)
        self.resume: Callable[[], AbstractContextManager[None]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = _replaying.readings
        _replaying.readings = {owner: iter(values) for owner, values in self.readings.items()}
        try:
            with ExitStack() if self.resume is None else self.resume():
                return self.function(*args, **kwargs)
        finally:
            _replaying.readings = outer


def replays(*until: CodeType) -> Iterator[Replay]:
    """Yield the replay of each checkpoint whose first pass we are in, short of these frames."""
    for owner, attribute in checkpointed_functions(until=(Replay.__call__.__code__, *until)):
        if not isinstance(getattr(owner, attribute), Replay):
            setattr(owner, attribute, Replay(getattr(owner, attribute)))
        yield getattr(owner, attribute)


def as_first_read(owner: object, *values: Tensor) -> tuple[Tensor, ...]:
    """Return these buffers, or in a checkpoint's second pass what they held in its first."""
    if torch.compiler.is_compiling():
        return values
    if _replaying.readings is not None and owner in _replaying.readings:
        values = next(_replaying.readings[owner], values)
    for replay in replays():
        replay.readings[owner].append(tuple(value.clone() for value in values))
    return values
