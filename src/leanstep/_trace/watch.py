"""Finding the Python state that a body reads, and what it does to that state."""

import functools
import inspect
import io
import random
import sys
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._trace.conditions import (
    MISSING,
    Attributes,
    Cell,
    Conditions,
    Contents,
    Declared,
    Entry,
    Members,
    assign,
)
from leanstep._trace.nest import PLAIN
from leanstep._trace.source import Names, is_library, names_in

# A longer list or dict is data rather than settings, and too slow to compare on every call.
_LONGEST = 256

# Methods that run without being named: through Python's syntax, or when a class is called.
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_SPECIAL = frozenset(
    f"__{name}__"
    for name in (
        *("call", "wrapped", "getitem", "setitem", "missing", "getattr", "get", "enter", "exit"),
        *("len", "iter", "contains", "bool", "int", "float", "index", "neg"),
        *("lt", "le", "gt", "ge"),
        *(side + operation for side in ("", "r", "i") for operation in _ARITHMETIC),
    )
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_PASSES = ("forward", "setup_context", "backward")  # of a torch.autograd.Function


class Outcome(NamedTuple):
    """What a replay needs of Python's state, and does to it.

    Attributes:
        repeatable: False if the body has done something that assignments can't stand for.
    """

    conditions: Conditions
    assignments: list[Entry]
    repeatable: bool


class Watch:
    """Collects the variables, attributes and items that a body can read.

    Python can't tell us what was read, so we follow the names in the code: from a function to its
    globals and closure, and from each object there to the attributes and methods so named.
    Libraries' code is not followed. Modules report their own reads: see `objects`.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], Entry] = {}
        self._sized: dict[int, tuple[Any, int]] = {}
        self._copies: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._members: list[Members] = []
        self._seen: dict[int, Any] = {}
        self._absent: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
        self._list_names: dict[int, str | None] = {}
        self._aliases: dict[int, set[str]] = {}  # every name of a list, dict or deque
        self._containers: dict[Any, Any] = {}
        self._owners: list[Any] = []
        self._names = Names(methods=set(_SPECIAL))
        self._pending: list[tuple[Any, str]] = []
        self._settled: set[int] = set()
        self._iterators: dict[str, Any] = {}
        self._package: str | None = None

    def item(self, container: Any, key: Any, name: str | None = None) -> None:
        """Watch `container[key]`, and have `follow` take up what can be read through it."""
        if (id(container), key) not in self._entries:
            entry = Entry(container, key, MISSING, name or str(key))
            copy = self._copies.get(id(container))
            value = entry.now if copy is None else copy[1].get(key, MISSING)
            if value is not MISSING:
                self._entries[id(container), key] = entry._replace(value=value)
                self._pending.append((value, entry.name))

    def items(self, container: dict[Any, Any] | list[Any], name: str | None = None) -> None:
        self._sized.setdefault(id(container), (container, len(container)))
        self._list_names.setdefault(id(container), name)
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            self.item(container, key, name)

    def lacks(self, container: dict[str, Any], key: str) -> None:
        """Depend on a key's staying absent."""
        self._absent[id(container), key] = container, key

    def read_by(self, module_name: str | None, name: str) -> None:
        """Note that code has read an attribute. If it's a library's, we haven't seen the name."""
        if self._is_foreign(module_name):
            self._names.used.add(name)

    def runs_later(self, callback: Any) -> None:
        """Note the names that a callback reads, so that what the body counts there is no log."""
        function = getattr(callback, "__func__", callback)
        if type(function) is FunctionType:
            self._names.used |= names_in(function.__code__).used

    def special_methods(self, owner: Any) -> None:
        """Follow those of an object's methods that Python calls without looking them up on it."""
        for name in _SPECIAL:
            self.class_attribute(owner, name)

    def writes(self, container: dict[str, Any]) -> None:
        """Notice any assignment in a dictionary, without depending on all that it holds."""
        self._copies.setdefault(id(container), (container, dict(container)))

    def settle(self, container: dict[str, Any]) -> None:
        """Make the graph one for the values that the body leaves here, not those it found."""
        self._settled.add(id(container))

    def follow(self, *values: Any) -> None:
        """Watch what can be read through these values, and through those of `item`."""
        self._pending += ((value, "an argument") for value in values)
        while self._pending:
            value, name = self._pending.pop()
            if issubclass(type(value), list | dict | deque):
                self._aliases.setdefault(id(value), set()).add(name)
            if not issubclass(type(value), (*PLAIN, Tensor)) and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._open(value, name)

    def start_from(self, function: FunctionType) -> None:
        """Follow the traced function. Its package is the user's, even if it is installed."""
        package = function.__globals__.get("__name__", "").partition(".")[0]
        self._package = None if package in ("torch", "leanstep") else package
        self._function(function)

    def _is_foreign(self, module_name: str | None) -> bool:
        return (module_name or "").partition(".")[0] != self._package and is_library(module_name)

    def _function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.item(self._containers.setdefault(id(cell), Cell(cell)), name)
        names = names_in(code)
        for name in names.variables:
            self.item(function.__globals__, name)
        self._pending.append(((function.__defaults__, function.__kwdefaults__), "a default"))
        package = function.__globals__.get("__package__") or ""
        for module in names.modules:  # The import may be relative, and `import a.b` binds `a`.
            for name in (module, module.partition(".")[0], f"{package}.{module}".rstrip(".")):
                self._pending.append((sys.modules.get(name), name))
        new = (names.attributes - self._names.attributes) | (names.methods - self._names.methods)
        new |= names.optional - self._names.optional
        self._names.update(names)
        for owner in self._owners:
            self._attributes(owner, new)

    def _open(self, value: Any, name: str) -> None:
        kind = type(value)
        parts: tuple[Any, ...] = ()
        if issubclass(kind, nn.Module | torch.optim.Optimizer):
            return
        if issubclass(kind, list | deque | set | dict):
            self._members.append(Members(value, name))
        if issubclass(kind, Iterator):
            self._iterators[name] = value
        elif kind is FunctionType:
            parts = (getattr(value, "__wrapped__", None),)
            if not self._is_foreign(value.__globals__.get("__name__")):
                self._function(value)
                if vars(value):
                    self._own(value)
        elif kind is MethodType:
            parts = (value.__func__, value.__self__)
        elif kind is functools.partial:
            parts = (value.func, value.args, value.keywords)
        elif kind is property:
            parts = (value.fget,)
        elif issubclass(kind, set | deque | np.ndarray):
            if (value.size if issubclass(kind, np.ndarray) else len(value)) <= _LONGEST:
                self.item(Contents(value), name)
                parts = tuple(value) if issubclass(kind, deque) else ()
        elif kind in (random.Random, np.random.Generator, np.random.RandomState):
            self.item(Contents(value), name)
        elif issubclass(kind, tuple):
            parts = value if len(value) <= _LONGEST else ()
        elif issubclass(kind, dict | list):
            if len(value) <= _LONGEST:
                self.items(value, name)
        elif not issubclass(kind, ModuleType | type) or not self._is_foreign(
            value.__name__ if issubclass(kind, ModuleType) else value.__module__
        ):
            self._own(value)
            if issubclass(kind, UserDict | UserList | ChainMap):
                self.item(vars(value), "maps" if issubclass(kind, ChainMap) else "data", name)
            elif issubclass(kind, type) and name != "__class__":  # That one is for super().
                is_function = issubclass(value, torch.autograd.Function)
                for method in _PASSES if is_function else _CONSTRUCTORS:
                    self.class_attribute(value, method)
        if issubclass(kind, tuple | dict | list) and not self._is_foreign(kind.__module__):
            self._own(value)
        self._pending += ((part, name) for part in parts)

    def _own(self, owner: Any) -> None:
        self._owners.append(owner)
        own = getattr(owner, "__dict__", None)
        if isinstance(own, dict) and type(owner) is not ModuleType:
            self.writes(own)
        self._attributes(owner, self._names.attributes | self._names.methods)

    def _attributes(self, owner: Any, names: set[str]) -> None:
        own = getattr(owner, "__dict__", None)
        for name in names:
            if isinstance(own, dict) and name in own:
                # A count in `self.step` is not what `optimizer.step()` means.
                if name in self._names.attributes or callable(own[name]):
                    self.item(own, name)
            else:
                inherited = not isinstance(owner, ModuleType) and self.class_attribute(owner, name)
                if isinstance(own, dict) and (inherited or name in self._names.optional):
                    self.lacks(own, name)

    def class_attribute(self, owner: Any, name: str) -> bool:
        """Watch what an object gets from a class of the user's, and tell whether it gets any."""
        for kind in (owner if isinstance(owner, type) else type(owner)).__mro__:
            if name in vars(kind):
                found = vars(kind)[name]
                if self._is_foreign(kind.__module__) or name in ("__module__", "__doc__"):
                    return False
                if isinstance(found, PLAIN) or inspect.ismemberdescriptor(found):
                    self.item(self._containers.setdefault(id(owner), Attributes(owner)), name)
                else:
                    self.item(self._containers.setdefault((id(kind),), Declared(kind)), name)
                    self._pending.append((getattr(found, "__func__", found), name))
                return True
        return False

    def advanced_iterator(self) -> str | None:
        """Name an iterator from outside that the body may advance. A file is likelier a log."""
        for name, iterator in self._iterators.items():
            if "next" in self._names.variables or not isinstance(iterator, io.IOBase):
                return name
        return None

    def seeds_generator(self) -> bool:
        """Tell whether the code makes or seeds a `torch.Generator`, which nothing can intercept."""
        names = self._names.methods | self._names.attributes | self._names.variables
        return not names.isdisjoint(("Generator", "manual_seed", "set_state"))

    def changes(self) -> list[Entry]:
        """Return the entries that the body has changed or added, with their old values."""
        entries = dict(self._entries)
        for container, copy in self._copies.values():
            for key in container.keys() | copy.keys():
                entries[id(container), key] = Entry(container, key, copy.get(key, MISSING), key)
        for container, length in self._sized.values():
            for key in list(container)[length:] if isinstance(container, dict) else ():
                entries[id(container), key] = Entry(container, key, MISSING, str(key))
        return [entry for entry in entries.values() if entry.has_changed]

    def _in_use(self) -> set[str]:
        """Return the names that are read, directly or under another name for the same thing."""
        used = self._names.used
        return used.union(*(names for names in self._aliases.values() if names & used))

    def _logs(self) -> set[int]:
        used = self._in_use()
        return {
            key
            for key, (sized, length) in self._sized.items()
            if isinstance(sized, list) and len(sized) > length and self._list_names[key] not in used
        }

    def additions(self) -> Iterator[tuple[str, list[Any]]]:
        """Yield the name of each container, however long, and what the body has put in it."""
        return ((members.name, members.added()) for members in self._members)

    def undo(self) -> None:
        """Take back all that the body was seen to do."""
        for members in self._members:
            members.restore()
        assign(self.changes())

    def outcome(self) -> Outcome:
        """Work out when the body would do the same again.

        That is when all that it read is as it was on entry. Logs are the exception: a list that
        it only lengthens, or a number that it only counts up, can't affect the graph.
        """
        logs = self._logs()
        sized = [pair for key, pair in self._sized.items() if key not in logs]
        repeatable = all(len(container) == length for container, length in sized)
        entries = {place: entry for place, entry in self._entries.items() if place[0] not in logs}
        assignments = []
        unread = self._names.counted - self._in_use()
        for place, entry in self._entries.items():
            if isinstance(entry.container, Contents) and entry.name in unread:
                del entries[place]
        for entry in self.changes():
            place, after = (id(entry.container), entry.key), entry._replace(value=entry.now)
            if isinstance(entry.container, Contents):
                repeatable &= entry.name in unread
            elif place[0] in logs or entry.name in unread:
                entries.pop(place, None)
            elif place[0] in self._settled:
                entries[place] = after
            else:
                repeatable &= entry.value is not MISSING
                entries[place] = entry
                assignments.append(after)
        absent = [(own, key) for own, key in self._absent.values() if key not in own]
        conditions = Conditions(list(entries.values()), [pair[0] for pair in sized], absent)
        return Outcome(conditions, assignments, repeatable)
