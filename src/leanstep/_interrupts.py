"""Holds Ctrl-C back for the moment that it takes to write a step."""

import contextlib
import signal
import threading
from types import FrameType
from typing import Any

# The `signal` module's wrappers convert to and from enums, at several times the cost of the call.
_native = getattr(signal, "_signal", signal)
_get_handler, _set_handler = _native.getsignal, _native.signal


class Uninterrupted(contextlib.AbstractContextManager[None]):
    """Delivers a SIGINT that arrives inside the block when the block ends."""

    def __enter__(self) -> None:
        self._handler: Any = None
        self._arrived: tuple[int, FrameType | None] | None = None
        if threading.current_thread() is threading.main_thread():
            handler = _get_handler(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                _set_handler(signal.SIGINT, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._arrived = (number, frame)

    def __exit__(self, *error: object) -> None:
        if self._handler is not None:
            _set_handler(signal.SIGINT, self._handler)
            if self._arrived is not None:
                self._handler(*self._arrived)
