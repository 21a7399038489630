"""The one walk up the stack."""

import sys
from collections.abc import Iterator
from types import FrameType


def frames(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """Yield a frame, by default that of the code which iterates, and then each of its callers."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
