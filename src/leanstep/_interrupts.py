"""Holds signal handlers back while tables are written.

Python runs a handler between any two bytecodes of the main thread. One that saved the model in the
middle of a step would see half of it, and one that read a table could catch a row up twice.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# The `signal` module's wrappers convert to and from enums, at several times the cost of the call.
_native = getattr(signal, "_signal", signal)
_get_handler, _set_handler = _native.getsignal, _native.signal
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_SIGNALS = sorted(map(int, signal.valid_signals()))


class _Handlers:
    """Swaps the Python handlers for one that only takes note. Only the main thread uses it."""

    def __init__(self) -> None:
        self.holding = False
        self._seen: list[Any] = []
        self._users: dict[int, Callable[..., Any]] = {}
        self._arrived: dict[int, FrameType | None] = {}
        self._action = ctypes.create_string_buffer(512)  # room for any system's struct sigaction

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.holding:
            self._arrived[number] = frame
        else:  # Another handler raised before this one was put back.
            self._users[number](number, frame)

    def _install(self, number: int, handler: Callable[..., Any]) -> None:
        # Python would also replace any native handler, such as faulthandler's, and its flags.
        _sigaction(number, None, self._action)
        try:
            _set_handler(number, handler)
        finally:
            _sigaction(number, self._action, None)

    def hold(self) -> None:
        current = list(map(_get_handler, _SIGNALS))
        if current != self._seen:
            self._seen, self._users = (
                current,
                {
                    number: self._users[number] if handler == self._note else handler
                    for number, handler in zip(_SIGNALS, current, strict=True)
                    if callable(handler)
                },
            )
        for number in self._users:
            self._install(number, self._note)
        self.holding = True

    def release(self) -> None:
        self.holding, arrived, self._arrived = False, self._arrived, {}
        users = self._users
        try:
            for number, handler in users.items():
                self._install(number, handler)
        finally:
            if arrived:
                with contextlib.ExitStack() as deliveries:  # Each runs, even if another raises.
                    for number, frame in reversed(arrived.items()):
                        deliveries.callback(users[number], number, frame)


_handlers = _Handlers()


class Uninterrupted(contextlib.AbstractContextManager[None]):
    """Runs the handlers of signals that arrive inside the block when the block ends.

    Args:
        lock: One to hold meanwhile.
    """

    def __init__(self, lock: "threading.RLock | None" = None) -> None:
        self._lock = lock

    def __enter__(self) -> None:
        main = threading.get_ident() == threading.main_thread().ident
        self._outermost = main and not _handlers.holding
        if self._outermost:
            _handlers.hold()
        if self._lock is not None:
            self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            self._lock.release()
        if self._outermost:
            _handlers.release()
