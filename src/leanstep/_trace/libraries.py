"""What a graph needs of trusted packages, whose lines are not watched one by one.

Their code stays what it was, their answers about their own state stay the same, and a user's object
that they are given is watched for all that they could read of it.
"""

import functools
import inspect
import logging
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from leanstep._frames import frames, module_of
from leanstep._trace import arguments, contents
from leanstep._trace.exposure import Exposure
from leanstep._trace.names import Names, Reach, names_in
from leanstep._trace.source import (
    Origin,
    is_machinery,
    is_native,
    is_question,
    origin_of,
    package_of,
)
from leanstep._trace.watch import Watch

# These modules only pass calls on, and read nothing from the arguments.
_PLUMBING = ("torch.nn.modules.module", "torch.overrides", "torch.autograd", "torch.amp")
_CACHING = functools.cached_property.__get__.__code__
# Functions of these modules have side effects, so a condition must not call them again.
_ACTING = ("nvtx", "profiler", "itt", "random", "mtrand")


class Libraries:
    """Is told of each trusted function, just before it runs."""

    def __init__(self, watch: Watch, exposure: Exposure) -> None:
        self._watch, self._exposure = watch, exposure
        self._ran: set[CodeType] = set()
        self._learnt: set[CodeType] = set()

    def function_runs(self, frame: FrameType, module: str) -> None:
        code = frame.f_code
        if is_machinery(module) or module.startswith(_PLUMBING) or code is _CACHING:
            return
        if code not in self._ran and package_of(module) == "torch":
            self._ran.add(code)
            self._watch_globals(code, frame.f_globals)
        if not _is_for_the_body(frame):
            return
        given = [value for value in _arguments(frame) if type(value) not in contents.ATOMS]
        if not (given := [value for value in given if not issubclass(type(value), Tensor)]):
            return
        names = names_in(code)
        if code not in self._learnt and any(map(self._is_a_users, given)):
            self._learnt.add(code)
            read = ("attributes", "methods", "probed", "used", "fed")
            self._watch.learn(Names(**{role: getattr(names, role) for role in read}))
        reaches = [reach for _, reach in names.exposed] + [Reach.ATTRIBUTES] * bool(names.readers)
        is_torchs = package_of(module) == "torch"
        if reach := max(reaches, default=None):
            for value in given:
                self._exposure.expose(value, reach, modules=not is_torchs)

    def function_returns(self, frame: FrameType, result: Any) -> None:
        """Note a function that the body has called itself, if that asked about some state."""
        code, module = frame.f_code, frame.f_globals["__name__"]
        if package_of(module) == "importlib" and issubclass(type(result), ModuleType):
            self._watch.follow(result)
            return
        if package_of(module) == "logging":
            for logger in (result, frame.f_locals.get("self") if result is not None else None):
                if isinstance(logger, logging.Logger):
                    self._watch.follow(logger)
            if isinstance(logger, logging.Logger):
                self._watch.snapshot.ask(functools.partial(_levels, logger), "a log level")
            return
        function: Any = frame.f_globals.get(code.co_name)
        is_answer = is_question(code.co_name) or (result is not None and arguments.is_plain(result))
        is_acting = any(part in _ACTING for part in module.split("."))
        if getattr(function, "__code__", None) is not code or is_acting or not is_answer:
            return
        given = frame.f_locals
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = {name: given.get(name) for name in names}
        is_ours = all(map(arguments.is_plain, values.values())) and not code.co_posonlyargcount
        if is_ours and (not names or is_question(code.co_name)):
            question = functools.partial(function, **values)
            self._watch.snapshot.ask(question, code.co_name)

    def _is_a_users(self, value: Any) -> bool:
        kind = type(value)
        has_attributes = kind is SimpleNamespace or not is_native(kind)
        return has_attributes and not issubclass(kind, nn.Module) and self._watch.has_seen(value)

    def _watch_globals(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Depend on the flags and the public functions that one of torch's functions names."""
        names = names_in(code)
        for path in names.paths:
            space = scope
            for name in path if path[0] in names.variables else ():
                value = space.get(name, space)
                if issubclass(type(value), ModuleType):
                    space = vars(value)
                    continue
                if type(value) in contents.ATOMS or (callable(value) and name[0] != "_"):
                    if _is_torchs(value):
                        self._watch.snapshot.add(space, name, name)
                    else:
                        self._watch.item(space, name)
                break
        self._watch.follow()


def _is_for_the_body(frame: FrameType) -> bool:
    """Tell whether followed code has led to a call, and not our own work or torch's."""
    for module in map(module_of, frames(frame)):
        if is_machinery(module) or origin_of(module) is Origin.FOLLOWED:
            return not is_machinery(module) or module == f"{__package__}.lines"
    return False


def _is_torchs(value: Any) -> bool:
    """Return False for a Python callable that someone has patched in over one of torch's."""
    if type(value) is FunctionType:
        return origin_of(value.__globals__.get("__name__")) is not Origin.FOLLOWED
    is_partial = type(value) is functools.partial
    return not is_partial and (is_native(type(value)) or isinstance(value, type))


def _arguments(frame: FrameType) -> list[Any]:
    code, given = frame.f_code, frame.f_locals
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]
    return [given.get(name) for name in names]


def _levels(logger: logging.Logger) -> tuple[Any, ...]:
    return logger.getEffectiveLevel(), logger.disabled, logger.manager.disable, logger.hasHandlers()
