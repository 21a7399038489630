"""Watching all of an object that is handed to C code, which can read attributes unseen."""

import functools
import gc
import inspect
import logging
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._trace import contents
from leanstep._trace.guards import Declared
from leanstep._trace.names import Reach
from leanstep._trace.source import Origin, is_machinery, is_native, origin_of, package_of
from leanstep._trace.watch import Watch

_SELF_REPORTING = (torch.optim.Optimizer, logging.Logger)


class Exposure:
    """Makes the graph depend on every attribute that some C code could read from a value.

    Attributes:
        of_tensors: Whether a tensor's attributes were among them.
    """

    def __init__(self, watch: Watch) -> None:
        self._watch, self.of_tensors = watch, False
        # How far each object has been exposed, by id. The watch keeps these objects alive.
        self._done: dict[int, Reach] = {}

    def expose(self, value: Any, reach: Reach, *, modules: bool = True) -> None:
        """Watch a value's attributes. Without `modules`, leave a module to report its own."""
        pending, visited = [value], {}
        while pending:
            value = pending.pop()
            kind = type(value)
            if kind in contents.ATOMS or id(value) in visited or issubclass(kind, _SELF_REPORTING):
                continue
            visited[id(value)] = value
            if self._done.get(id(value), 0) < reach and (
                modules or not issubclass(kind, nn.Module)
            ):
                pending += self._parts(value, reach)
                self._watch.follow()
                if modules and self._watch.has_seen(value):
                    self._done[id(value)] = reach

    def _parts(self, value: Any, reach: Reach) -> Iterable[Any]:
        """Watch one value, and return those that the reader may get to through it."""
        kind = type(value)
        if issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            return [contents.referent(value)]
        if kind is ContextVar:
            return [value.get(None)]
        parts = [*contents.members(value)] if issubclass(kind, contents.COLLECTIONS) else []
        if issubclass(kind, SimpleNamespace) or (reach > Reach.TEXT and _has_settings(value)):
            attributes = self._attributes(value, reach)
            parts += attributes if reach in (Reach.TEXT, Reach.EVERYTHING) else ()
        elif kind is functools.partial or kind is contents.CACHED:
            parts += (part for part in gc.get_referents(value) if not callable(part))
        elif is_native(kind) and package_of(kind.__module__) == "builtins" and not callable(value):
            parts += () if parts or kind is ModuleType else gc.get_referents(value)  # a dict's view
        return parts

    def _attributes(self, owner: Any, reach: Reach) -> list[Any]:
        watch, values = self._watch, []
        self.of_tensors |= issubclass(type(owner), Tensor)
        spaces = watch.spaces.of(owner)
        for space in spaces if reach > Reach.DICT else spaces[:1]:
            names = [name for name in space if not str(name).startswith(("__", "_leanstep"))]
            if type(space) is Declared and origin_of(space.owner.__module__) is Origin.TRUSTED:
                names = [name for name in names if inspect.ismemberdescriptor(space[name])]
            if watch.has_seen(owner):
                watch.names.used.update(names)
                watch.exposed.update(names)
                if type(space) is not Declared:
                    watch.snapshot.add_length(space, "an object's attributes")
                for name in names:
                    watch.attribute(owner, name)
            for name in names:
                is_slot = inspect.ismemberdescriptor(space[name]) and not isinstance(owner, type)
                values.append(getattr(owner, name, None) if is_slot else space[name])
        return values


def tensors_under(value: Any, watch: Watch) -> Iterator[Tensor]:
    """Yield the tensors in a value, and in all the objects under it that the body has made."""
    pending, visited = [value], {}
    while pending:
        value = pending.pop()
        kind = type(value)
        if issubclass(kind, Tensor):
            yield value
        elif id(value) not in visited and not watch.has_seen(value):
            visited[id(value)] = value
            if kind is FunctionType:
                pending += (value.__closure__, value.__defaults__)
            elif not issubclass(kind, type | ModuleType | FrameType):
                pending += gc.get_referents(value)


def _has_settings(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return origin_of(value.__name__) is Origin.FOLLOWED
    if issubclass(kind, type | FunctionType):
        return origin_of(value.__module__) is Origin.FOLLOWED
    is_tensor_or_module = issubclass(kind, Tensor | nn.Module)
    return is_tensor_or_module or not (is_native(kind) or is_machinery(kind.__module__))
