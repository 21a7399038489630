"""Seeing which lines of Python a body runs, as a debugger does."""

import builtins
import contextlib
import gc
import io
import itertools
import logging
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from leanstep import _torch
from leanstep._frames import frames
from leanstep._trace.bytecode import Path
from leanstep._trace.draws import Draws
from leanstep._trace.exposure import Exposure
from leanstep._trace.libraries import Libraries
from leanstep._trace.names import Names, Reach, names_by_line, names_in
from leanstep._trace.refusal import refusal, unfollowed
from leanstep._trace.source import Origin, origin_of, package_of
from leanstep._trace.watch import Watch

# What runs under these is no part of the step: imports, log handlers and finalizers.
_IGNORED_PACKAGES = ("importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings")
_IGNORED = ("<module>", "__del__")

# The parts of trusted packages that read or write what is outside the process's variables.
_OUTSIDE_MODULES = ("torch.serialization", "numpy.lib.npyio", "numpy.lib._npyio_impl")
_OUTSIDE_FUNCTIONS = ("initial_seed", "memmap.__new__", "ArgumentParser.parse_known_args")
_SEEDING_MODULES = ("torch.random", "torch.cuda.random")

# These builtins take an attribute's name from a string, which the code may not spell out.
_SHADOWED = frozenset(("getattr", "hasattr", "setattr", "print"))


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Do our own work at full speed, with none of its lines taken for the body's."""
    observer = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(observer)


def _is_no_part_of_the_step(module: object, code: CodeType) -> bool:
    collects = any(code is getattr(callback, "__code__", None) for callback in gc.callbacks)
    return collects or package_of(module) in _IGNORED_PACKAGES or code.co_name in _IGNORED


class Lines:
    """Tells a `Watch` of each function and each line, just before this thread runs it."""

    def __init__(self, watch: Watch, exposure: Exposure, draws: Draws) -> None:
        self._watch, self._exposure, self._draws = watch, exposure, draws
        self._libraries = Libraries(watch, exposure)
        self._thread: int | None = threading.get_ident()
        self._seen: set[tuple[int, int]] = set()  # The watch keeps the code, and so its id.
        self._ignoring = False
        self._shadows: dict[tuple[int, str], dict[str, Any]] = {}  # the globals that have each

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        earlier, observer = sys.gettrace(), self._on_call
        sys.settrace(observer)
        try:
            result = function(*args, **kwargs)
            was_observed = sys.gettrace() is observer
        finally:
            sys.settrace(earlier)
            self._thread = None
            for (_, name), variables in self._shadows.items():
                del variables[name]
        if not was_observed:
            raise refusal(
                "a debugger has taken over, so the function's later lines were not seen",
                "Set its `enabled` to False while you debug",
            )
        return result

    def line_of(self, frame: FrameType | None) -> Names | None:
        """Return the names on a frame's present line, if its lines are followed."""
        if frame is None or frame.f_trace != self._on_line:
            return None
        return names_by_line(frame.f_code)[frame.f_lineno]

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if self._ignoring or not _torch.is_dispatch_watched():
            return None
        origin, caller = origin_of(module), self.line_of(frame.f_back)
        if _is_no_part_of_the_step(module, code):
            self._ignoring, frame.f_trace_lines = True, False
            return self._until_return
        is_called = origin is Origin.STANDARD and (caller or self._watch.reaches(code))
        if origin is Origin.FOLLOWED or is_called:
            self._watch.function_runs(code)
            return self._on_line
        if origin is Origin.STANDARD:  # A trusted package uses it for its own ends.
            return None
        if module in _OUTSIDE_MODULES or code.co_qualname in _OUTSIDE_FUNCTIONS:
            name = f"{package_of(module)}.{code.co_qualname}"
            raise unfollowed(name, "something outside the step")
        if module in _SEEDING_MODULES:
            self._draws.note_call(code.co_name)
        self._libraries.function_runs(frame, str(module))
        if caller and package_of(module) in ("torch", "numpy"):
            frame.f_trace_lines = False
            return self._on_answer
        return None

    def _until_return(self, frame: FrameType, event: str, arg: Any) -> Any:
        self._ignoring = event != "return"
        fetches = package_of(frame.f_globals.get("__name__")) in ("logging", "importlib")
        if event == "return" and fetches and self.line_of(frame.f_back):
            self._libraries.function_returns(frame, arg)
        return self._until_return

    def _on_answer(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "return":
            self._libraries.function_returns(frame, arg)
        return self._on_answer

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            self._line_runs(frame, names_by_line(frame.f_code)[frame.f_lineno])
        elif event == "return" and arg is not None:
            self._function_returns(frame, arg)
        elif event == "exception" and isinstance(arg[1], AttributeError) and arg[1].name:
            self._watch.asks_for(arg[1].obj, arg[1].name)
        return self._on_line

    def _line_runs(self, frame: FrameType, names: Names) -> None:
        watch = self._watch
        if (line := (id(frame.f_code), frame.f_lineno)) not in self._seen:
            self._seen.add(line)
            ours = [name for name in names.variables & _SHADOWED if self._shadow(frame, name)]
            watch.line_runs(names, frame, skipped=ours)
        watch.callbacks.line_runs(names)
        if not all(self._is_log(path, frame) for path in names.logs if path):
            own = names_in(frame.f_code)
            watch.learn(Names(fed=own.used | own.counted))
        passed = names.passed if watch.has_readers else ()
        for path, reach in (*names.exposed, *((path, Reach.EVERYTHING) for path in passed)):
            if path[:1] in (("super",), ("locals",)):
                self._exposure.expose(list(frame.f_locals.values()), reach)
            elif path:
                value, method = watch.spaces.resolve(path, frame)
                if not _is_followed(method):  # A followed method's result is exposed instead.
                    self._exposure.expose(value, reach)

    def _function_returns(self, frame: FrameType, result: Any) -> None:
        callers = itertools.islice(frames(frame), 1, None)
        if names := next(filter(None, map(self.line_of, callers)), None):
            reaches = [reach for _, reach in names.exposed]
            if reach := Reach.EVERYTHING if self._watch.has_readers else max(reaches, default=None):
                self._exposure.expose(result, reach)

    def _is_log(self, path: Path, frame: FrameType) -> bool:
        """Tell whether what a line calls makes an entry in a log, and gives nothing back."""
        log, _ = self._watch.spaces.resolve(path[:-1] or path, frame)
        if issubclass(type(log), list | deque):
            return self._watch.has_seen(log)
        if len(path) == 1:
            return log is print or (
                (id(frame.f_globals), "print") in self._shadows and path[0] == "print"
            )
        is_logger = issubclass(type(log), logging.Logger | logging.LoggerAdapter)
        return is_logger or log is logging or log is warnings or isinstance(log, io.IOBase)

    def _shadow(self, frame: FrameType, name: str) -> bool:
        """Until the body ends, put a global that reports its calls in front of a builtin.

        Return False if the name is taken.
        """
        variables, builtin = frame.f_globals, getattr(builtins, name)

        def reporting(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and sys.gettrace() and not self._ignoring:
                with unobserved():
                    if name == "print":  # In a notebook, `print` runs a lot of Python.
                        return builtin(*args, **kwargs)
                    if len(args) > 1 and isinstance(args[1], str):
                        self._watch.asks_for(*args[:2])
            return builtin(*args, **kwargs)

        if name not in variables:
            variables[name] = reporting
            self._shadows[id(variables), name] = variables
        return (id(variables), name) in self._shadows


def _is_followed(method: Any) -> bool:
    for part in ("fget", "__func__", "func"):
        method = getattr(method, part, method)
    is_python = type(method) is FunctionType
    return is_python and origin_of(method.__globals__.get("__name__")) is not Origin.TRUSTED
