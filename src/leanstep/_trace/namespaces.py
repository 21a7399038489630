"""Where Python looks for an attribute, found without running any code of the object's."""

import inspect
import threading
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from leanstep._torch import tracing
from leanstep._trace.bytecode import Path
from leanstep._trace.guards import MISSING, Declared, PerThread
from leanstep._trace.source import is_machinery, is_native


class Namespaces:
    """Finds an object's namespaces, and returns the same container for each one every time."""

    def __init__(self) -> None:
        self._views: dict[tuple[type, int], Any] = {}
        self._declared: dict[type, list[Declared]] = {}

    def view(self, kind: type, owner: Any) -> Any:
        """Return `kind(owner)`, a container such as `Cell`. It is made once for each owner."""
        if (kind, id(owner)) not in self._views:
            self._views[kind, id(owner)] = kind(owner)
        return self._views[kind, id(owner)]

    def own(self, owner: Any) -> list[Any]:
        """Return an object's `__dict__`, if it has one."""
        if issubclass(type(owner), type):
            return []
        if issubclass(type(owner), threading.local):
            return [self.view(PerThread, owner)]
        try:
            return [object.__getattribute__(owner, "__dict__")]
        except AttributeError:
            return []

    def of(self, owner: Any) -> list[Any]:
        """List the namespaces of an attribute lookup, in order, leaving out fixed classes."""
        kind = owner if issubclass(type(owner), type) else type(owner)
        if kind not in self._declared:
            bases = (k for k in kind.__mro__ if not is_native(k) and not is_machinery(k.__module__))
            self._declared[kind] = [self.view(Declared, base) for base in bases]
        return [*self.own(owner), *self._declared[kind]]

    def resolve(self, path: Path, frame: FrameType) -> tuple[Any, Any]:
        """Follow a path for as long as it leads through stored values.

        Return the last of those, and what its class has for the next name, or else `MISSING`.
        """
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        value = next((scope[path[0]] for scope in scopes if path[0] in scope), None)
        for name in path[1:]:
            kind, stores = type(value), self.own(value)
            if issubclass(kind, nn.Module):
                stores += (stores[0].get(members, ()) for members in tracing.MODULE_MEMBERS)
            found = next((store[name] for store in stores if name in store), MISSING)
            if found is MISSING and not issubclass(kind, ModuleType):
                found = inspect.getattr_static(value, name, MISSING)
                if inspect.ismemberdescriptor(found) and not issubclass(kind, type):
                    found = getattr(value, name, None) if name != "__dict__" else MISSING
                elif hasattr(type(found), "__get__"):
                    return value, found
            if found is MISSING:
                return value, MISSING
            value = found
        return value, MISSING
