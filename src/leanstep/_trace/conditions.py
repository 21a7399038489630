"""Places where Python keeps a value, and a quick test that they still hold the same ones."""

import operator
import pickle
from collections import deque
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from leanstep._trace.nest import PLAIN

MISSING = object()
_ABSENT = (LookupError, ValueError, AttributeError)


class Cell:
    """A closure's variable, as a container."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, _: str) -> Any:
        return self._cell.cell_contents

    def __setitem__(self, _: str, value: Any) -> None:
        self._cell.cell_contents = value


class Attributes:
    """The attributes of a class, or of an object with `__slots__`, as a container."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class Declared(Attributes):
    """What a class itself declares, with its methods unbound, as a container."""

    def __getitem__(self, name: str) -> Any:
        return self._owner.__dict__[name]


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
    """Entries that must keep their values, containers their lengths, and keys their absence.

    Every call tests them, so they are written out as one expression.
    """

    def __init__(
        self, entries: list[Entry], sized: list[Any], absent: list[tuple[dict[str, Any], str]]
    ) -> None:
        self._entries, self._absent = entries, absent
        self._lengths = [(container, len(container)) for container in sized]
        self._scope: dict[str, Any] = {}
        tests = ["True"]
        for i, (container, length) in enumerate(self._lengths):
            self._scope[f"sized{i}"] = container
            tests.append(f"len(sized{i}) == {length}")
        for i, (container, key) in enumerate(absent):
            self._scope[f"lacking{i}"] = container
            tests.append(f"{key!r} not in lacking{i}")
        for i, (container, key, value, _) in enumerate(entries):
            self._scope |= {f"container{i}": container, f"key{i}": key, f"value{i}": value}
            relation = "==" if isinstance(container, Contents) else "is"
            tests.append(f"container{i}[key{i}] {relation} value{i}")
        self._hold = eval(f"lambda: {' and '.join(tests)}", self._scope)

    def broken(self) -> str | None:
        """Name something that has changed, if anything has."""
        try:
            if self._hold():
                return None
        except _ABSENT:
            pass
        if any(len(container) != length for container, length in self._lengths):
            return "a list, a dict or a module's members"
        if any(key in container for container, key in self._absent):
            return "an object's set of attributes"
        for entry in self._entries:
            if entry.has_changed:
                return f"`{entry.name}`"
        for i, entry in enumerate(self._entries):
            self._scope[f"value{i}"] = entry.now  # equal, but not the same object
        return None
