"""Places where Python keeps a value, and a quick test that they still hold the same ones."""

import operator
import pickle
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextvars import ContextVar
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from leanstep._trace.arguments import PLAIN

MISSING = object()
_ABSENT = (LookupError, ValueError, AttributeError)


class Cell:
    """A closure's variable, as a container."""

    source = "{owner}.cell_contents"

    def __init__(self, owner: CellType) -> None:
        self.owner = owner

    def __getitem__(self, _: str) -> Any:
        return self.owner.cell_contents

    def __setitem__(self, _: str, value: Any) -> None:
        self.owner.cell_contents = value


class InContext:
    """A context variable, as a container."""

    def __init__(self, owner: ContextVar[Any]) -> None:
        self.owner = owner

    def __getitem__(self, _: str) -> Any:
        return self.owner.get(None)

    def __setitem__(self, _: str, value: Any) -> None:
        self.owner.set(value)


class Attributes:
    """Attributes that are in no `__dict__`, such as slots, as a container."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self.owner, name)


class ClassOf(Attributes):
    """An object's class, as a container."""

    source = "type({owner})"

    def __getitem__(self, _: str) -> Any:
        return type(self.owner)


class Declared(Attributes):
    """What a class itself declares, with its methods unbound, as a container."""

    def __getitem__(self, name: str) -> Any:
        return vars(self.owner)[name]

    def __contains__(self, name: str) -> bool:
        return name in vars(self.owner)

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self.owner))

    def __len__(self) -> int:
        return len(vars(self.owner))


class Contents:
    """The value of a set, deque, array or random generator, as a read-only container."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._held = tuple(owner) if isinstance(owner, deque) else ()  # to keep their ids

    def __getitem__(self, _: str) -> Any:
        owner = self._owner
        if isinstance(owner, deque):
            return np.array(list(map(id, owner))).tobytes()
        if isinstance(owner, set):
            return frozenset(owner)
        return owner.tobytes() if isinstance(owner, np.ndarray) else pickle.dumps(owner)

    def __setitem__(self, _: str, value: Any) -> None:
        pass


class Members:
    """What a list, deque, set or dict held before a rehearsal. Later calls don't test it."""

    def __init__(self, owner: Any, name: str) -> None:
        self.name, self._owner = name, owner
        self._keys = list(owner) if isinstance(owner, dict) else []
        self._before = self._now()

    def _now(self) -> list[Any]:
        return list(self._owner.values() if isinstance(self._owner, dict) else self._owner)

    def _has_changed(self) -> bool:
        now = self._now()
        return len(now) != len(self._before) or any(map(operator.is_not, now, self._before))

    def added(self) -> list[Any]:
        if not self._has_changed():
            return []
        old = set(map(id, self._before))
        return [member for member in self._now() if id(member) not in old]

    def restore(self) -> None:
        owner = self._owner
        if self._has_changed():
            owner.clear()
            fill = owner.extend if isinstance(owner, list | deque) else owner.update
            is_dict = isinstance(owner, dict)
            fill(dict(zip(self._keys, self._before, strict=True)) if is_dict else self._before)


class Entry(NamedTuple):
    """`container[key]` was `value`. `name` is what the code calls it, or the container."""

    container: Any
    key: Any
    value: Any
    name: str

    @property
    def now(self) -> Any:
        try:
            return self.container[self.key]
        except _ABSENT:
            return MISSING

    @property
    def has_changed(self) -> bool:
        now, then = self.now, self.value
        return now is not then and not (
            isinstance(then, PLAIN) and type(now) is type(then) and now == then
        )


def assign(entries: list[Entry]) -> None:
    for entry in entries:
        if entry.value is not MISSING:
            entry.container[entry.key] = entry.value
        elif entry.now is not MISSING:
            del entry.container[entry.key]


class Conditions:
    """Entries that must keep their values or stay absent, and containers their lengths.

    Every call tests them, so they are written out as one expression.
    """

    def __init__(self, entries: list[Entry], sized: list[Any]) -> None:
        self._entries = entries
        self._lengths = [(container, len(container)) for container in sized]
        self._scope: dict[str, Any] = {}
        tests = ["True"]
        for i, (container, length) in enumerate(self._lengths):
            self._scope[f"sized{i}"] = container
            is_empty = not length and type(container) in (dict, OrderedDict, list)
            tests.append(f"not sized{i}" if is_empty else f"len(sized{i}) == {length}")
        tests += map(self._test, range(len(entries)), entries)
        self._hold = eval(f"lambda: {' and '.join(tests)}", self._scope)

    def _test(self, i: int, entry: Entry) -> str:
        """Return the source of a test, which where it can calls no method of the container's."""
        container, key, value, _ = entry
        kind, holder = type(container), container
        place = f"holder{i}[key{i}]"
        if kind is Declared:
            holder = vars(container.owner)
        elif kind is Cell or kind is ClassOf:
            holder, place = container.owner, kind.source.format(owner=f"holder{i}")
        elif kind is Attributes and value is not MISSING:
            holder, place = container.owner, f"holder{i}.{key}"
        elif kind is Attributes:
            holder, place = entry, f"holder{i}.now"
        self._scope |= {f"holder{i}": holder, f"key{i}": key, f"value{i}": value}
        if value is MISSING and kind is not Attributes:
            return f"key{i} not in holder{i}"
        return f"{place} {'==' if kind is Contents else 'is'} value{i}"

    def broken(self) -> str | None:
        """Name something that has changed, if anything has."""
        try:
            if self._hold():
                return None
        except _ABSENT:
            pass
        if any(len(container) != length for container, length in self._lengths):
            return "a list, a dict or a module's members"
        for entry in self._entries:
            if entry.has_changed:
                return f"`{entry.name}`"
        for i, entry in enumerate(self._entries):
            self._scope[f"value{i}"] = entry.now  # equal, but not the same object
        return None
