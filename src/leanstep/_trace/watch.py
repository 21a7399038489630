"""Finding the Python state that a body can read, and naming what can't be followed."""

import functools
import gc
import inspect
import io
import logging
import operator
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._trace.conditions import (
    MISSING,
    Attributes,
    Cell,
    ClassOf,
    Contents,
    Declared,
    InContext,
)
from leanstep._trace.places import Outcome, Places
from leanstep._trace.refusal import TraceError, refusal
from leanstep._trace.source import (
    Names,
    Origin,
    hides_its_state,
    is_machinery,
    is_native,
    names_in,
    origin_of,
    package_of,
)

# A longer list or dict is data rather than settings, and too slow to compare on every call.
_LONGEST = 256

_ATOMS = frozenset((type(None), bool, int, float, str, bytes, object, CodeType))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_NOT_BATCHES: tuple[type, ...] = (io.IOBase, *weakref.ProxyTypes)  # iterators in name
_CACHED = type(functools.cache(abs))
_PASSES = ("forward", "setup_context", "backward")  # `torch.autograd.Function` calls these

# What trusted packages offer that reads state behind our back.
_HIDING_TYPES = (bytearray, memoryview, operator.attrgetter, operator.methodcaller)
_HIDING_BUILTINS = frozenset(("open", "input", "eval", "exec", "globals"))
_HIDING_ATTRIBUTES = frozenset(
    ("__dict__", "attrgetter", "methodcaller", "storage_offset", "__match_args__")
)


class Watch:
    """Collects the variables, attributes and items that a body can read.

    Python says which lines run, but not what they read. So we follow the names on those lines:
    to globals and closures, and from each object there to the attributes so named. Every object on
    the way is either opened, trusted, or listed in `unfollowed`. Modules and optimizers report
    their own reads: see `objects`.

    Attributes:
        names: Those on the lines that have run.
        unfollowed: Words for each thing that may change without a graph's noticing.
    """

    def __init__(self, refuse: Callable[[TraceError], NoReturn]) -> None:
        self.places, self.names, self._refuse = Places(), Names(), refuse
        self.unfollowed: dict[str, None] = {}
        self._pending: list[tuple[Any, str]] = []
        self._seen: dict[int, Any] = {}
        self._owners: list[Any] = []  # the objects that are searched for each attribute name
        self._views: dict[tuple[type, int], Any] = {}
        self._aliases: dict[int, set[str]] = {}  # every name of a list, dict or deque
        self._iterators: set[str] = set()
        self._caches: list[tuple[Any, str]] = []
        self._functions: dict[int, list[FunctionType]] = {}  # by the id of their code
        self._ran: dict[int, CodeType] = {}
        self._library_classes: dict[str, type] = {}  # the owners' bases that aren't followed
        self._library_code: set[CodeType] = set()
        self._callbacks: list[tuple[set[str], dict[Any, Any]]] = []

    # What the body does.

    def function_runs(self, code: CodeType) -> None:
        if id(code) not in self._ran:
            self._ran[id(code)] = code
            for function in self._functions.get(id(code), ()):
                self._open_closure(function)
            self.follow()

    def line_runs(self, names: Names, scope: dict[str, Any], skipped: Collection[str] = ()) -> None:
        """Follow the names on a line, whose globals are `scope`."""
        for name in names.variables.difference(skipped):
            self.item(scope, name, optional=True)
        hiding = (names.variables | names.attributes | names.methods) & _HIDING_ATTRIBUTES
        for name in hiding.union(n for n in names.variables & _HIDING_BUILTINS if n not in scope):
            self.cannot_follow(f"`{name}`")
        package = scope.get("__package__") or ""
        for module in names.modules:  # The import may be relative, and `import a.b` binds `a`.
            for name in (module, package_of(module), f"{package}.{module}".rstrip(".")):
                self._pending.append((sys.modules.get(name), name))
        self._learn(names)

    def library_runs(self, code: CodeType) -> None:
        """Follow what a method of torch's or of Python's reads, if the body has such an object."""
        kind = self._library_classes.get(code.co_qualname.rpartition(".")[0])
        if kind is None or code in self._library_code:
            return
        self._library_code.add(code)
        if origin_of(kind.__module__) is Origin.OUTSIDE:
            self.cannot_follow(f"a `{kind.__module__}.{kind.__name__}`")
        else:
            names = names_in(code)
            self._learn(Names(attributes=names.attributes, methods=names.methods, used=names.used))

    def asks_for(self, owner: Any, name: str) -> None:
        """Follow an attribute that is read by a string, or that may be absent."""
        if id(owner) in self._seen and not issubclass(type(owner), nn.Module):
            self.attribute(owner, name, optional=True)
        self._learn(Names(attributes={name}, used={name}))

    def asks_for_all(self, owner: Any) -> None:
        if id(owner) in self._seen:
            for attributes in self._namespaces(owner)[:1]:
                self.items(attributes)
            self.follow()

    def runs_later(self, callback: Any) -> None:
        """Note what a gradient callback would see now. It runs after the rehearsal."""
        function = getattr(callback, "__func__", callback)
        if type(function) is FunctionType:
            used = names_in(function.__code__).used
            self.names.used |= used
            self._callbacks.append((used, self._changes_to(used)))

    def cannot_follow(self, what: str) -> None:
        self.unfollowed[what] = None

    # The places that it can reach.

    def item(self, container: Any, key: Any, name: str = "", *, optional: bool = False) -> None:
        """Watch `container[key]`, and have `follow` take up what can be read through it."""
        name = name or str(key)
        value = self.places.add(container, key, name, optional=optional)
        if value is not MISSING:
            self._pending.append((value, name))

    def items(self, container: Any, name: str = "") -> None:
        self.places.add_length(container, name or "a module's members")
        for key in range(len(container)) if isinstance(container, list) else list(container):
            self.item(container, key, name)

    def attribute(self, owner: Any, name: str, *, optional: bool = False) -> None:
        """Watch an attribute in the object and in each of its classes, as `super()` needs."""
        namespaces = self._namespaces(owner)
        last = max((i for i, space in enumerate(namespaces) if name in space), default=-1)
        for space in namespaces if optional and last < 0 else namespaces[: last + 1]:
            self.item(space, name, optional=True)
            if name in space and inspect.ismemberdescriptor(space[name]):
                self.item(self._view(Attributes, owner), name, optional=True)

    def object_is_used(self, owner: Any) -> None:
        """Depend on an object's class, and notice what is assigned to the object."""
        self._seen[id(owner)] = owner
        self.item(self._view(ClassOf, owner), "__class__")
        for attributes in _own_attributes(owner):
            self.places.note_writes(attributes)

    def follow(self, *values: Any) -> None:
        """Watch what can be read through these values, and through those of `item`."""
        self._pending += ((value, "an argument") for value in values)
        while self._pending:
            value, name = self._pending.pop()
            if issubclass(type(value), list | dict | deque):
                self._aliases.setdefault(id(value), set()).add(name)
            if type(value) not in _ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._open(value, name)
        for name in self._iterators:
            if name in self.names.used or not name.isidentifier():
                self._refuse(
                    refusal(
                        f"the function can take the next item of an iterator (`{name}`), and a "
                        "graph would keep the first for ever",
                        "Fetch the batch outside the function, and pass it in",
                    )
                )

    def _learn(self, names: Names) -> None:
        known = self.names
        new = (names.attributes - known.attributes) | (names.methods - known.methods)
        new |= names.stored - known.stored
        known.update(names)
        for owner in self._owners if new else ():
            self._search(owner, new)
        self.follow()

    def _search(self, owner: Any, names: set[str]) -> None:
        for space in self._namespaces(owner):
            for name in names.intersection(space):
                # A count in `self.step` is not what `optimizer.step()` means.
                if name in self.names.attributes or type(space[name]) not in _ATOMS:
                    self.attribute(owner, name)
        if issubclass(type(owner), type | ModuleType):  # Other objects' writes are all noticed.
            for name in names & self.names.stored:
                for space in self._namespaces(owner)[:1]:
                    self.places.note_absence(space, name)

    def _view(self, kind: type, owner: Any) -> Any:
        """Return the one container that stands for a cell, or for some side of an object."""
        if (kind, id(owner)) not in self._views:
            self._views[kind, id(owner)] = kind(owner)
        return self._views[kind, id(owner)]

    def _namespaces(self, owner: Any) -> list[Any]:
        """Return the places in which an attribute is looked for, in order, but for libraries'."""
        kind = type(owner)
        if issubclass(kind, ModuleType) and origin_of(owner.__name__) is not Origin.FOLLOWED:
            return []
        classes = (owner if issubclass(kind, type) else kind).__mro__
        followed = (each for each in classes if origin_of(each.__module__) is Origin.FOLLOWED)
        return [*_own_attributes(owner), *(self._view(Declared, each) for each in followed)]

    def _open(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module | torch.optim.Optimizer | logging.Logger):
            return
        if issubclass(kind, Tensor):
            if vars(value):
                self._own(value)
        elif issubclass(kind, FunctionType | ModuleType | type):
            self._open_code(value, name)
        elif issubclass(kind, Iterator) and not issubclass(kind, _NOT_BATCHES):
            self._iterators.add(name)
        elif kind in _GENERATORS:
            self.item(Contents(value), name)
        elif kind is ContextVar:
            self.item(InContext(value), name, optional=True)
        elif kind is _CACHED:
            self._caches.append((value, name))
            self._open_cache(value, name)
        elif kind is weakref.ref or kind is functools.cached_property:
            self._pending.append((value() if kind is weakref.ref else value.func, name))
        elif kind is BuiltinFunctionType and value.__module__:
            if origin_of(value.__module__) is not Origin.TRUSTED:
                self.cannot_follow(f"`{name}`")
        elif issubclass(kind, _HIDING_TYPES) or any(map(hides_its_state, kind.__mro__)):
            self.cannot_follow(f"`{name}` (a {kind.__name__})")
        elif issubclass(kind, tuple | frozenset | list | dict | set | deque | np.ndarray):
            self._open_container(value, name)
        elif kind is SimpleNamespace or not is_native(kind):
            self._open_object(value)
        elif package_of(kind.__module__) not in ("torch", "numpy"):
            # A bound method, a partial, a property, a view of a dict: a shell around other objects.
            self._pending += ((part, name) for part in gc.get_referents(value))
            if kind is BuiltinFunctionType:
                self.names.methods.add(value.__name__)

    def _open_cache(self, cache: Any, name: str) -> None:
        """Watch the results that a `functools.lru_cache` holds. It may gain others."""
        for part in gc.get_referents(cache):
            if type(part) is not dict:
                self._pending.append((part, name))
            elif self._is_short(len(part), name):
                for key in list(part):
                    self.item(part, key, name)

    def _is_short(self, length: int, name: str) -> bool:
        if length > _LONGEST:
            self.cannot_follow(f"`{name}` (it has over {_LONGEST} items)")
        return length <= _LONGEST

    def _open_container(self, value: Any, name: str) -> None:
        if not is_native(type(value)):
            self._open_object(value)
        if isinstance(value, list | deque | set | dict):
            self.places.note_members(value, name)
        if isinstance(value, tuple | frozenset):
            self._pending += ((part, name) for part in value)
        elif not self._is_short(value.size if isinstance(value, np.ndarray) else len(value), name):
            return
        elif isinstance(value, list | dict):
            self.items(value, name)
            self._pending += ((key, name) for key in value if isinstance(value, dict))
        else:
            self.item(Contents(value), name)
            is_array = isinstance(value, np.ndarray)
            parts = (value.flat if value.dtype.hasobject else ()) if is_array else value
            self._pending += ((part, name) for part in parts)

    def _open_object(self, value: Any) -> None:
        for kind in type(value).__mro__:
            if origin_of(kind.__module__) is not Origin.FOLLOWED and not is_machinery(kind):
                self._library_classes[kind.__qualname__] = kind
        self.object_is_used(value)
        self.attribute(value, "__wrapped__")
        self._own(value)

    def _open_code(self, value: Any, name: str) -> None:
        """Open a function, a class or a Python module."""
        if isinstance(value, FunctionType):
            module = value.__globals__.get("__name__")
            self._pending.append((vars(value).get("__wrapped__"), name))
        else:
            module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if origin_of(module) is Origin.OUTSIDE and name != "__class__":
            self.cannot_follow(f"`{name}`")
        if origin_of(module) is not Origin.FOLLOWED:
            return
        if isinstance(value, FunctionType):
            self._functions.setdefault(id(value.__code__), []).append(value)
            if id(value.__code__) in self._ran:
                self._open_closure(value)
            if not vars(value):
                return
        elif isinstance(value, type):  # Python calls these methods without their being named.
            for space in self._namespaces(value):
                for key in list(space):
                    is_method = isinstance(space[key], FunctionType | staticmethod | classmethod)
                    if is_method and (key.startswith("__") or key in _PASSES):
                        self.attribute(value, key)
        self._own(value)

    def _open_closure(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self.item(self._view(Cell, cell), name)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # A reloader replaces these.
            if getattr(function, name):
                self.item(self._view(Attributes, function), name)

    def _own(self, owner: Any) -> None:
        self._owners.append(owner)
        self._search(owner, self.names.attributes | self.names.methods)

    # What is known when it has ended.

    def draws_in_python(self) -> bool:
        """Tell whether the body has reached Python's or NumPy's global random generator."""
        shared: tuple[Any, ...] = (random.random, np.random.rand)
        reached = (random, np.random, *(method.__self__ for method in shared))
        by_name = id(np) in self._seen and "random" in self.names.attributes
        return by_name or any(id(each) in self._seen for each in reached)

    def outcome(self) -> Outcome:
        """Return what a replay needs and does, and complete `unfollowed`."""
        for cache, name in self._caches:  # The body may have added to them.
            self._open_cache(cache, name)
        self.follow()
        for name in self._iterators:
            self.cannot_follow(f"`{name}` (an iterator)")
        made = {id(inner) for code in self._ran.values() for inner in code.co_consts}
        for key, code in self._ran.items():
            is_known = key in made or key in self._functions
            if not is_known and set(code.co_freevars) - {"__class__"}:
                self.cannot_follow(f"the closure of `{code.co_qualname}`")
        used = self.names.used
        used = used.union(*(names for names in self._aliases.values() if names & used))
        outcome = self.places.outcome(used, self.names.counted)
        for names, then in self._callbacks:
            # On a replay, assignments come last. Only a rehearsal makes them before a callback.
            now = self._changes_to(names)
            outcome.unrepeatable.update(name for _, _, name in now)
            for place in now.keys() | then.keys():
                if now.get(place, MISSING) is not then.get(place, MISSING):
                    self.cannot_follow(f"`{place[2]}` (it is set after a callback has read it)")
        return outcome

    def _changes_to(self, names: set[str]) -> dict[Any, Any]:
        changes = (entry for entry in self.places.changes() if entry.name in names)
        return {(id(entry.container), entry.key, entry.name): entry.now for entry in changes}


def _own_attributes(owner: Any) -> list[dict[str, Any]]:
    """Return an object's `__dict__`, if it has one, without running any of its code."""
    if issubclass(type(owner), type):
        return []
    try:
        return [object.__getattribute__(owner, "__dict__")]
    except AttributeError:
        return []
