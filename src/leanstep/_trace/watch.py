"""Finding the Python state that a body can read, and refusing what can't be followed."""

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection
from contextvars import ContextVar
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._trace import contents
from leanstep._trace.callbacks import Callbacks
from leanstep._trace.guards import (
    MISSING,
    Attributes,
    Cell,
    ClassOf,
    Contents,
    InContext,
)
from leanstep._trace.names import Names
from leanstep._trace.namespaces import Namespaces
from leanstep._trace.refusal import unfollowed
from leanstep._trace.snapshot import Outcome, StateSnapshot
from leanstep._trace.source import Origin, is_cython, is_native, is_question, origin_of, package_of

# A longer list or dict is compared as a whole, which is quicker, and an assignment isn't replayed.
_LONGEST = 256

_PASSES = ("forward", "setup_context", "backward")  # `torch.autograd.Function` calls these
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")  # A reloader replaces these.
_BACK_DOORS = frozenset(
    ("f_back", "f_globals", "__globals__", "__closure__", "__subclasses__", "cache_info")
)
_TITLES = frozenset(("__name__", "__qualname__", "__doc__"))  # These are in no `__dict__`.
_ARGUMENT = "an argument"


class Watch:
    """Collects the variables, attributes and items that a body can read.

    Python says which lines run, but not what they read. So we follow the names on those lines:
    to globals and closures, and from each object there to the attributes so named. Every object on
    the way is opened or trusted, or else the step is refused unless only a log gets it. Modules and
    optimizers report their own reads: see `objects`.

    Attributes:
        names: Those on the lines that have run.
        exposed: The attributes that C code may have read, with no line naming them.
        has_readers: Whether the body holds C code that reads the attributes of what it is given.
    """

    def __init__(self) -> None:
        self.snapshot, self.spaces, self.has_readers = StateSnapshot(), Namespaces(), False
        self.names = Names(fed={_ARGUMENT, *_FUNCTION_PARTS})
        self.exposed: set[str] = set()
        self._pending: list[tuple[Any, str]] = []
        self._seen: dict[int, Any] = {}
        self._aliases: dict[int, set[str]] = defaultdict(set)  # every name of an object
        self._owners: list[Any] = []  # the objects that are searched for each attribute name
        self._libraries: list[tuple[Any, set[str]]] = []  # each with the names searched so far
        self._after: dict[str, set[str]] = defaultdict(set)  # the attributes read from each name
        self._opaque: list[tuple[Any, str]] = []
        self._functions: dict[int, list[FunctionType]] = {}  # by the id of their code
        self._ran: dict[int, CodeType] = {}
        self.callbacks = Callbacks(self.snapshot)

    # What the body does.

    def function_runs(self, code: CodeType) -> None:
        if id(code) not in self._ran:
            self._ran[id(code)] = code
            for function in self._functions.get(id(code), ()):
                self._open_closure(function)
            self.follow()

    def line_runs(self, names: Names, frame: FrameType, skipped: Collection[str] = ()) -> None:
        """Follow the names on a line, but for the global variables in `skipped`."""
        scope = frame.f_globals
        for name in names.variables.difference(skipped):
            self.item(scope, name, optional=True)
            if name not in scope:
                self.item(frame.f_builtins, name)
        for name in _BACK_DOORS & names.fed & (names.attributes | names.methods):
            raise unfollowed(name, "Python's own insides")
        self.has_readers |= bool(names.readers - {"getattr", "hasattr"})  # See `lines` for those.
        for path in names.paths:
            for name, following in zip(path, (*path[1:], ""), strict=True):
                self._after[name].add(following)
        package = scope.get("__package__") or ""
        for module, variable, taken in names.imports:  # It may be relative; `import a.b` binds `a`.
            self._after[variable or module].add(taken or "__name__")
            for name in (module, package_of(module), f"{package}.{module}".rstrip(".")):
                self._pending.append((sys.modules.get(name), variable or module))
        self.learn(names)

    def asks_for(self, owner: Any, name: str) -> None:
        """Follow an attribute that is read by a string, or that may be absent."""
        if self.has_seen(owner) and not issubclass(type(owner), nn.Module):
            self.attribute(owner, name, optional=True)
        self.learn(Names(attributes={name}, used={name}, fed={name}))

    def runs_later(self, callback: Any) -> None:
        """Note a function that a replay calls, and the dry run doesn't."""
        self.names.used |= self.callbacks.add(callback).used

    # The places that it can reach.

    def has_seen(self, value: Any) -> bool:
        return id(value) in self._seen

    def reaches(self, code: CodeType) -> bool:
        return id(code) in self._functions

    def seen(self) -> Collection[Any]:
        return self._seen.values()

    def item(self, container: Any, key: Any, name: str = "", *, optional: bool = False) -> None:
        """Watch `container[key]`, and have `follow` take up what can be read through it."""
        name = name or str(key)
        value = self.snapshot.add(container, key, name, optional=optional)
        if value is not MISSING:
            self._pending.append((value, name))

    def items(self, container: Any, name: str = "") -> None:
        self.snapshot.add_length(container, name or "a module's members")
        for key in range(len(container)) if isinstance(container, list) else list(container):
            self.item(container, key, name)

    def attribute(self, owner: Any, name: str, *, optional: bool = False) -> None:
        """Watch an attribute in the object and in each of its classes, as `super()` needs."""
        spaces = self.spaces.of(owner)
        last = max((i for i, space in enumerate(spaces) if name in space), default=-1)
        for space in spaces if optional and last < 0 else spaces[: last + 1]:
            if name in space and _is_capture_wrapper(space[name]):
                continue
            self.item(space, name, optional=True)
            if name in space and inspect.ismemberdescriptor(space[name]):
                self.item(self.spaces.view(Attributes, owner), name, optional=True)

    def object_is_used(self, owner: Any) -> None:
        """Depend on an object's class, and notice what is assigned to the object."""
        self._seen[id(owner)] = owner
        self.item(self.spaces.view(ClassOf, owner), "__class__")
        for attributes in self.spaces.own(owner):
            self.snapshot.note_writes(attributes)

    def follow(self, *values: Any, name: str = _ARGUMENT) -> None:
        """Watch what can be read through these values, and through those of `item`."""
        self._pending += ((value, name) for value in values)
        while self._pending or self._search_libraries():
            value, name = self._pending.pop()
            if type(value) not in contents.ATOMS:
                self._aliases[id(value)].add(name)
                self.has_readers |= contents.reads_attributes(value, name)
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    self._open(value, name)
        self._check_opaque(self.names.fed)

    def learn(self, names: Names) -> None:
        """Search every object for these names, from now on."""
        known = self.names
        new = (names.attributes - known.attributes) | (names.methods - known.methods)
        new |= (names.stored - known.stored) | (names.probed - known.probed)
        known.update(names)
        known.attributes |= names.probed
        for owner in self._owners if new else ():
            self._search(owner, new)
        self.follow()

    def _check_opaque(self, fed: set[str]) -> None:
        for value, what in self._opaque:
            for name in self._aliases[id(value)] & fed:
                raise unfollowed(name, what)

    def _search(self, owner: Any, names: set[str]) -> None:
        for space in self.spaces.of(owner):
            for name in names.intersection(space):
                # A count in `self.step` is not what `optimizer.step()` means.
                if name in self.names.attributes or type(space[name]) not in contents.ATOMS:
                    self.attribute(owner, name)
        if not issubclass(type(owner), type | FunctionType):
            for name in names & self.names.probed:
                self.attribute(owner, name, optional=True)
        if issubclass(type(owner), type | ModuleType):  # Other objects' writes are all noticed.
            for name in names & self.names.stored:
                for space in self.spaces.of(owner)[:1]:
                    self.snapshot.note_absence(space, name)

    def _search_libraries(self) -> bool:
        """Watch what is read from each library's module, and tell whether that led anywhere.

        Such a module has a namesake for most things. So only the names that come straight after its
        own count, unless it is handed on, and may have any name.
        """
        for library, searched in self._libraries:
            aliases = self._aliases[id(library)]
            names = set().union(*(self._after.get(alias) or [""] for alias in aliases))
            if "" in names:
                names |= self.names.attributes | self.names.methods
            for name in names - searched - {""}:
                searched.add(name)
                if name in vars(library) or type(library) is ModuleType:
                    self.item(vars(library), name)
                elif name != "__name__" and library is not torch.ops:  # It computes its flags.
                    self.item(self.spaces.view(Attributes, library), name)
        return bool(self._pending)

    def _open(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module | torch.optim.Optimizer):
            return
        if issubclass(kind, Tensor):
            if vars(value):
                self._own(value)
        elif what := contents.why_opaque(value):
            self._opaque.append((value, what))
            if issubclass(kind, contents.COLLECTIONS):
                self.snapshot.note_members(value, name)
        elif _is_library(value):
            self._libraries.append((value, set()))
        elif issubclass(kind, FunctionType | ModuleType | type):
            self._open_code(value, name)
        elif kind in contents.GENERATORS:
            self.item(Contents(value), name)
        elif kind is ContextVar:
            self.item(InContext(value), name, optional=True)
        elif kind is contents.CACHED:
            self.snapshot.note_cache(value, name)
            self._open_cache(value, name)
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            self._pending.append((contents.referent(value), name))
        elif kind is functools.cached_property:
            self._pending.append((value.func, name))
        elif kind is BuiltinFunctionType and value.__module__:
            self._ask(value)
        elif issubclass(kind, contents.COLLECTIONS + contents.BUFFERS):
            self._open_container(value, name)
        elif kind in (SimpleNamespace, threading.local) or not is_native(kind):
            self._open_object(value)
        elif package_of(kind.__module__) not in ("torch", "numpy") and not is_cython(value):
            # A bound method, a partial, a property, a view of a dict: a shell around other objects.
            self._pending += ((part, name) for part in gc.get_referents(value))
            if kind is BuiltinFunctionType:
                self.names.methods.add(value.__name__)

    def _ask(self, function: Any) -> None:
        is_a_librarys = package_of(function.__module__) in ("torch", "numpy")
        if is_a_librarys and is_question(function.__name__):
            self.snapshot.ask(function, function.__name__)

    def _open_cache(self, cache: Any, name: str) -> None:
        """Watch the results that a `functools.lru_cache` holds. It may gain others."""
        for part in gc.get_referents(cache):
            if type(part) is not dict:
                self._pending.append((part, name))
            else:
                for key in list(part):
                    self.item(part, key, name)

    def _open_container(self, value: Any, name: str) -> None:
        if not is_native(type(value)):
            self._open_object(value)
        if isinstance(value, list | deque | set | dict):
            self.snapshot.note_members(value, name)
        if isinstance(value, list | dict) and len(value) <= _LONGEST:
            self.items(value, name)
        elif not isinstance(value, tuple | frozenset):
            self.item(Contents(value), name)
        self._pending += ((part, name) for part in contents.members(value))
        if isinstance(value, defaultdict):
            self.item(self.spaces.view(Attributes, value), "default_factory", name)
        if name == "__match_args__":  # A pattern reads these attributes, in C.
            self.names.attributes.update(value)
            for owner in self._owners:
                self._search(owner, set(value))

    def _open_object(self, value: Any) -> None:
        self.object_is_used(value)
        if any("__array_interface__" in own for own in self.spaces.own(value)):
            self._opaque.append((value, "an address in memory"))
        self.attribute(value, "__wrapped__")
        self._own(value)

    def _open_code(self, value: Any, name: str) -> None:
        """Open a function, a class or a Python module."""
        if isinstance(value, FunctionType):
            # A decorator of a library's leads to the function under it, or to several.
            self._pending += ((vars(value).get(key), name) for key in ("__wrapped__", "registry"))
            if origin_of(value.__globals__.get("__name__")) is Origin.TRUSTED:
                self._ask(value)
                return
            self._functions.setdefault(id(value.__code__), []).append(value)
            if id(value.__code__) in self._ran:
                self._open_closure(value)
            if not vars(value):
                return
        elif isinstance(value, type):  # Python calls these methods without their being named.
            for space in self.spaces.of(value):
                is_trusted = origin_of(space.owner.__module__) is Origin.TRUSTED
                if not is_trusted:  # It may gain such a method.
                    self.snapshot.add_length(space, space.owner.__name__)
                for key in list(space):
                    method = getattr(space[key], "__func__", space[key])
                    is_implicit = key.startswith("__") or key in _PASSES
                    if is_implicit and type(method) is FunctionType:
                        origin = origin_of(method.__globals__.get("__name__"))
                        if not is_trusted or origin is Origin.FOLLOWED or key == "__call__":
                            self.attribute(value, key)
        self._own(value)

    def _open_closure(self, function: FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self.item(self.spaces.view(Cell, cell), name)
        for name in _FUNCTION_PARTS:
            if getattr(function, name):
                self.item(self.spaces.view(Attributes, function), name)

    def _own(self, owner: Any) -> None:
        self._owners.append(owner)
        self._search(owner, self.names.attributes | self.names.methods)

    # What is known when the body has ended.

    def tensors_told_apart(self) -> dict[int, Tensor]:
        """Return by id the tensors that the body has reached, if it may ask which one it holds."""
        keyed = (v for v in self.seen() if issubclass(type(v), dict | set | frozenset))
        has_keys = any(issubclass(type(key), Tensor) for each in keyed for key in each)
        if not has_keys and self.names.used.isdisjoint(("is", "id")):
            return {}
        return {key: value for key, value in self._seen.items() if type(value) is Tensor}

    def outcome(self) -> Outcome:
        """Return what a replay needs and does, or refuse the step."""
        for cache, name in self.snapshot.caches():  # The body may have added to them.
            self._open_cache(cache, name)
        for value in list(self.seen()):
            self._watch_what_no_line_shows(value)
        self.follow()
        self._check_opaque(self._with_aliases(self.names.fed | self.exposed))
        made = {id(inner) for code in self._ran.values() for inner in code.co_consts}
        for key, code in self._ran.items():
            is_known = key in made or key in self._functions
            if not is_known and set(code.co_freevars) - {"__class__"}:
                raise unfollowed(code.co_qualname, "a closure that a library has called")
        # These names only end up in a log, so the graph doesn't depend on them.
        self.snapshot.drop_questions(self.names.used - self.names.fed)
        outcome = self.snapshot.outcome(self._with_aliases(self.names.used), self.names.counted)
        for value, _ in self._opaque:
            outcome.skipped.update(self._aliases[id(value)] & self.names.counted)
        outcome.unrepeatable.update(self.callbacks.check())
        return outcome

    def _watch_what_no_line_shows(self, value: Any) -> None:
        is_code = issubclass(type(value), type | FunctionType)
        if is_code and origin_of(value.__module__) is Origin.FOLLOWED:
            for name in _TITLES & self.names.fed:
                self.item(self.spaces.view(Attributes, value), name)
        if value is np or issubclass(type(value), np.ndarray | np.generic | np.ufunc):
            self._ask(np.geterr)
            self._ask(np.get_printoptions)
        if issubclass(type(value), weakref.ref) and contents.referent(value) is not None:
            for name in self._aliases[id(value)] & self.names.tested:  # A graph keeps it alive.
                raise unfollowed(name, "a test of whether a weak reference is alive")

    def _with_aliases(self, names: set[str]) -> set[str]:
        """Add the other names of each container that has one of these."""
        kinds = contents.COLLECTIONS + contents.BUFFERS
        held = (self._aliases[key] for key, v in self._seen.items() if issubclass(type(v), kinds))
        return names.union(*(aliases for aliases in held if not aliases.isdisjoint(names)))


def _is_capture_wrapper(value: Any) -> bool:
    """Tell whether a method is one that `objects` has put in a class while the body runs."""
    return type(value) is FunctionType and value.__module__ == f"{__package__}.objects"


def _is_library(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return origin_of(value.__name__) is not Origin.FOLLOWED
    return str(type(value).__module__).startswith("torch.backends") and not callable(value)
