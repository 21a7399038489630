"""Seeing which lines of Python a body runs, as a debugger does."""

import builtins
import contextlib
import dataclasses
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

from leanstep._trace import internals
from leanstep._trace.draws import Draws
from leanstep._trace.source import Origin, names_by_line, origin_of, package_of
from leanstep._trace.watch import Watch

# What runs under these is no part of the step: imports, log handlers and finalizers.
_IGNORED_PACKAGES = ("importlib", "_frozen_importlib", "logging", "warnings")
_IGNORED = ("<module>", "__del__")

# The parts of trusted packages that use files.
_FILE_MODULES = ("torch.serialization", "numpy.lib.npyio", "numpy.lib._npyio_impl")
_SEEDING_MODULES = ("torch.random", "torch.cuda.random")

# These builtins read attributes that the code doesn't spell out.
_BY_NAME = ("getattr", "hasattr", "setattr")
_SHADOWED = frozenset((*_BY_NAME, "vars", "print"))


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

    def __init__(self, watch: Watch, draws: Draws) -> None:
        self._watch, self._draws = watch, draws
        self._thread: int | None = threading.get_ident()
        self._seen: set[tuple[int, int]] = set()  # The watch keeps the code, and so its id.
        self._ignoring = False
        self._shadows: dict[tuple[int, str], dict[str, Any]] = {}  # the globals that have each

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._shadow(vars(dataclasses), "getattr")  # for `asdict` and `replace`
        earlier, observer = sys.gettrace(), self._on_call
        sys.settrace(observer)
        try:
            return function(*args, **kwargs)
        finally:
            if sys.gettrace() is not observer:
                self._watch.cannot_follow("the lines that ran under a debugger")
            sys.settrace(earlier)
            self._thread = None
            for (_, name), variables in self._shadows.items():
                del variables[name]

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        module = frame.f_globals.get("__name__")
        if self._ignoring or not internals.is_dispatch_watched():
            return None
        code = frame.f_code
        reads_outside = module in _FILE_MODULES or code.co_qualname == "initial_seed"
        if reads_outside:
            self._watch.cannot_follow(f"`{package_of(module)}.{code.co_name}`")
        if reads_outside or _is_no_part_of_the_step(module, code):
            self._ignoring, frame.f_trace_lines = True, False
            return self._until_return
        if origin_of(module) is Origin.FOLLOWED:
            self._watch.function_runs(code)
            return self._on_line
        if module in _SEEDING_MODULES:
            self._draws.note_call(code.co_name)
        else:
            self._watch.library_runs(code)
        return None

    def _until_return(self, _frame: FrameType, event: str, _arg: Any) -> Any:
        self._ignoring = event != "return"
        return self._until_return

    def _on_line(self, frame: FrameType, event: str, arg: Any) -> Any:
        if event == "line":
            names = names_by_line(frame.f_code)[frame.f_lineno]
            if (line := (id(frame.f_code), frame.f_lineno)) not in self._seen:
                self._seen.add(line)
                scope = frame.f_globals
                ours = [name for name in names.variables & _SHADOWED if self._shadow(scope, name)]
                self._watch.line_runs(names, scope, skipped=ours)
            for name in names.opened:
                owner = frame.f_locals.get(name, frame.f_globals.get(name))
                if owner is None:  # The line has yet to assign it.
                    self._watch.cannot_follow("`__dict__`")
                self._watch.asks_for_all(owner)
        elif event == "exception" and isinstance(arg[1], AttributeError) and arg[1].name:
            self._watch.asks_for(arg[1].obj, arg[1].name)
        return self._on_line

    def _shadow(self, variables: dict[str, Any], name: str) -> bool:
        """Until the body ends, put a global that reports its calls in front of a builtin.

        Return False if the name is taken.
        """
        builtin = getattr(builtins, name)

        def reporting(*args: Any, **kwargs: Any) -> Any:
            if name == "vars" and not args:
                return sys._getframe(1).f_locals
            if threading.get_ident() == self._thread and sys.gettrace() and not self._ignoring:
                with unobserved():
                    if name == "print":  # In a notebook, much Python lies behind it.
                        return builtin(*args, **kwargs)
                    if name == "vars":
                        self._watch.asks_for_all(args[0])
                    elif len(args) > 1 and isinstance(args[1], str):
                        self._watch.asks_for(*args[:2])
            return builtin(*args, **kwargs)

        if name not in variables:
            variables[name] = reporting
            self._shadows[id(variables), name] = variables
        return (id(variables), name) in self._shadows
