"""Places where Python keeps a value, and a quick test that they still hold the same ones."""

import operator
import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from leanstep._trace.arguments import PLAIN
from leanstep._trace.contents import BUFFERS, GENERATORS, members

MISSING = object()
_ABSENT = (LookupError, ValueError, AttributeError)


class _View:
    def __init__(self, owner: Any) -> None:
        self.owner = owner


class Cell(_View):
    """A closure's variable, as a container."""

    source = "{owner}.cell_contents"

    def __getitem__(self, _: str) -> Any:
        return self.owner.cell_contents

    def __setitem__(self, _: str, value: Any) -> None:
        self.owner.cell_contents = value


class InContext(_View):
    """A context variable, as a container."""

    def __getitem__(self, _: str) -> Any:
        return self.owner.get(None)

    def __setitem__(self, _: str, value: Any) -> None:
        self.owner.set(value)


class Attributes(_View):
    """Attributes that are in no `__dict__`, such as slots, as a container."""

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


class PerThread(Declared):
    """What a `threading.local` has for the thread that asks, as a container."""


class Answer(_View):
    """What a function returns, as a read-only container, which is compared by equality."""

    def __getitem__(self, _: str) -> Any:
        return self.owner()

    def __setitem__(self, _: str, value: Any) -> None:
        pass


class _Identities(tuple[Any, ...]):
    def __eq__(self, other: Any) -> bool:
        return len(self) == len(other) and all(map(operator.is_, self, other))


class Contents(Answer):
    """All that a collection, an array or a random generator holds."""

    def __getitem__(self, _: str) -> Any:
        owner = self.owner
        if isinstance(owner, np.ndarray):
            return owner.shape, owner.dtype, owner.tobytes(), _Identities(members(owner))
        if isinstance(owner, BUFFERS):
            return bytes(self.owner)
        if isinstance(owner, GENERATORS):
            return pickle.dumps(owner)
        return _Identities(members(owner))


class Members:
    """What a list, deque, set or dict held before a dry run. Later calls don't test it."""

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
        if isinstance(self.container, Answer):
            return not self.now == self.value  # noqa: SIM201 (`_Identities` has only `==`)
        return not is_same(self.now, self.value)


def is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then) or not issubclass(type(then), PLAIN):
        return now is then
    return repr(now) == repr(then) if isinstance(now, float) else bool(now == then)  # for -0.0


def extent(container: Any) -> Any:
    """Return a dict's keys, in their order, or another container's length."""
    return [*container] if isinstance(container, dict) else len(container)


def assign(entries: list[Entry]) -> None:
    for entry in entries:
        if entry.value is not MISSING:
            entry.container[entry.key] = entry.value
        elif entry.now is not MISSING:
            del entry.container[entry.key]


class Guards:
    """Entries that must keep their values or stay absent, and containers their extents.

    Every call tests them, so they are written out as one expression.
    """

    def __init__(self, entries: list[Entry], sized: list[Any]) -> None:
        self._entries = entries
        self._extents = [(container, extent(container)) for container in sized]
        self._scope: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        empty = [container for container, size in self._extents if not size]
        tests = [f"not any({self._name(empty)})"]
        for container, size in self._extents:
            if size and isinstance(size, list):
                tests.append(f"[*{self._name(container)}] == {self._name(size)}")
            elif size:
                tests.append(f"len({self._holder(container)}) == {size}")
        tests += map(self._test, range(len(entries)), entries)
        self._hold = eval(f"lambda: {' and '.join(tests)}", self._scope)

    def _name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"held{len(self._names)}")
        self._scope[name] = value
        return name

    def _holder(self, container: Any) -> str:
        return self._name(vars(container.owner) if type(container) is Declared else container)

    def _test(self, i: int, entry: Entry) -> str:
        """Return the source of a test, which where it can calls no method of the container's."""
        container, key, value, _ = entry
        kind, key = type(container), repr(key) if type(key) in (str, int) else self._name(key)
        if kind is Cell or kind is ClassOf:
            place = kind.source.format(owner=self._name(container.owner))
        elif kind is Attributes and value is not MISSING:
            place = f"{self._name(container.owner)}.{entry.key}"
        elif kind is Attributes:
            place = f"{self._name(entry)}.now"
        elif value is MISSING:
            return f"{key} not in {self._holder(container)}"
        else:
            place = f"{self._holder(container)}[{key}]"
        self._scope[f"value{i}"] = value
        return f"{place} {'==' if issubclass(kind, Answer) else 'is'} value{i}"

    def broken(self) -> str | None:
        """Name something that has changed, if anything has."""
        try:
            if self._hold():
                return None
        except _ABSENT:
            pass
        if any(extent(container) != size for container, size in self._extents):
            return "a list, a dict or a module's members"
        for entry in self._entries:
            if entry.has_changed:
                return f"`{entry.name}`"
        for i, entry in enumerate(self._entries):
            self._scope[f"value{i}"] = entry.now  # equal, but not the same object
        return None
