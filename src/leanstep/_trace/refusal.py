"""The error for a body that a static graph can't stand for."""

import threading
from typing import Any


class _Active(threading.local):
    capture: Any = None  # the `Capture` that this thread is making


active = _Active()


class TraceError(RuntimeError):
    """Its message names what the body did, and what to do instead."""


class ValueNeeded(TraceError):
    """The body has depended on a tensor's values."""


def refusal(cause: str, repair: str, kind: type[TraceError] = TraceError) -> TraceError:
    """Return the error to raise. A capture keeps its first, in case the body catches it."""
    error = kind(f"trace: {cause}. {repair}. No step was taken.")
    if (capture := active.capture) is not None:
        capture.refused = capture.refused or error
    return error


def unfollowed(name: str, what: str) -> TraceError:
    return refusal(
        f"the function uses {what} (`{name}`), and a graph would keep what this call got from it",
        "Use it outside the function, and pass in what comes from it",
    )


def value_read(how: str) -> TraceError:
    return refusal(
        f"the function reads a tensor's value into Python ({how}), and a graph would keep this "
        "call's value, and any branch taken on it, for ever",
        "Choose with torch.where, or return the tensor and read it outside the function",
        ValueNeeded,
    )
