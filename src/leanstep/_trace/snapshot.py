"""The places in Python's state that a body may read, and what it has done to them."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from leanstep._trace.guards import (
    MISSING,
    Answer,
    Contents,
    Entry,
    Guards,
    Members,
    assign,
    extent,
)


class Outcome(NamedTuple):
    """What a replay needs of Python's state, and does to it.

    Attributes:
        skipped: The names of the counters and logs that a replay leaves alone.
        unrepeatable: The names of what the body changes in ways that no assignment stands for.
    """

    guards: Guards
    assignments: list[Entry]
    skipped: set[str]
    unrepeatable: set[str]


class StateSnapshot:
    """Remembers what each place held before the body could reach it."""

    def __init__(self) -> None:
        self._entries: dict[tuple[int, Any], Entry] = {}
        self._sized: dict[int, tuple[Any, Any, str]] = {}
        self._copies: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._members: list[Members] = []
        self._absent: dict[tuple[int, Any], Entry] = {}
        self._settled: set[int] = set()
        self._caches: list[tuple[Any, str, dict[int, Any]]] = []
        self._questions: dict[Any, tuple[Callable[[], Any], str]] = {}

    def add(self, container: Any, key: Any, name: str, *, optional: bool = False) -> Any:
        """Depend on `container[key]`, or if `optional`, on its absence. Return its value once."""
        if (id(container), key) in self._entries:
            return MISSING
        entry = Entry(container, key, MISSING, name)
        copy = self._copies.get(id(container))
        value = entry.now if copy is None else copy[1].get(key, MISSING)
        if optional or value is not MISSING:
            self._entries[id(container), key] = entry._replace(value=value)
        return value

    def add_length(self, container: Any, name: str) -> None:
        self._sized.setdefault(id(container), (container, extent(container), name))

    def ask(self, question: Callable[[], Any], name: str) -> None:
        """Depend on what a function returns between calls, if that can be compared."""
        parts = (getattr(question, part, None) for part in ("func", "args", "keywords"))
        self._questions[name, repr([*parts])] = question, name

    def drop_questions(self, names: set[str]) -> None:
        self._questions = {key: ask for key, ask in self._questions.items() if ask[1] not in names}

    def entries(self) -> Iterable[Entry]:
        return self._entries.values()

    def note_cache(self, cache: Any, name: str) -> None:
        self._caches.append((cache, name, _results(cache)))

    def caches(self) -> list[tuple[Any, str]]:
        return [(cache, name) for cache, name, _ in self._caches]

    def cached(self) -> Iterator[tuple[Any, str, list[Any]]]:
        """Yield each `lru_cache`, its name, and the results that the body has added to it."""
        for cache, name, before in self._caches:
            yield cache, name, [new for key, new in _results(cache).items() if key not in before]

    def note_members(self, container: Any, name: str) -> None:
        """Notice what is put in a list, deque, set or dict, without depending on what it holds."""
        self._members.append(Members(container, name))

    def note_writes(self, attributes: Any) -> None:
        """Notice any assignment to an object, without depending on all its attributes."""
        if id(attributes) not in self._copies:
            self._copies[id(attributes)] = (
                attributes,
                {key: attributes[key] for key in [*attributes]},
            )

    def note_absence(self, container: Any, key: str) -> None:
        """Notice if a key is added, without depending on its absence."""
        if key not in container:
            self._absent[id(container), key] = Entry(container, key, MISSING, key)

    def settle(self, attributes: dict[str, Any]) -> None:
        """Make the graph depend on `attributes` as the body leaves them, not as it found them."""
        self._settled.add(id(attributes))

    def changes(self) -> list[Entry]:
        """Return the entries that the body has changed or added, with their old values."""
        entries = self._entries | self._absent
        for container, copy in self._copies.values():
            for key in {*container, *copy}:
                if key not in container or container[key] is not copy.get(key, MISSING):
                    entries[id(container), key] = Entry(container, key, copy.get(key, MISSING), key)
        for container, keys, _ in self._sized.values():
            for key in container.keys() - keys if isinstance(container, dict) else ():
                entries[id(container), key] = Entry(container, key, MISSING, str(key))
        return [entry for entry in entries.values() if entry.has_changed]

    def additions(self) -> Iterator[tuple[str, list[Any]]]:
        """Yield the name of each container, however long, and what the body has put in it."""
        return ((members.name, members.added()) for members in self._members)

    def undo(self) -> None:
        """Take back all that the body was seen to do."""
        for members in self._members:
            members.restore()
        assign(self.changes())

    def outcome(self, used: set[str], counted: set[str]) -> Outcome:
        """Work out when the body would do the same again.

        That is when all that it read is as it was on entry. A list that it only lengthens, or a
        number that it only counts up, can't affect the graph, and so is no condition.
        """
        unread, skipped, unrepeatable, sized, logs = counted - used, set(), set(), [], set()
        for container, length, name in self._sized.values():
            if isinstance(container, list) and len(container) > length and name not in used:
                logs.add(id(container))
                skipped.add(name)
            else:
                sized.append(container)
                if extent(container) != length:
                    unrepeatable.add(name)
        entries = {place: entry for place, entry in self._entries.items() if place[0] not in logs}
        assignments = []
        for entry in self.changes():
            place, after = (id(entry.container), entry.key), entry._replace(value=entry.now)
            if place[0] in logs or entry.name in unread:
                entries.pop(place, None)
                skipped.add(entry.name)
            elif place[0] in self._settled:
                entries[place] = after
            elif isinstance(entry.container, Contents) or entry.value is MISSING:
                unrepeatable.add(entry.name)
            else:
                entries[place] = entry
                assignments.append(after)
        for place, entry in self._entries.items():  # A full deque may look the same after a push.
            if isinstance(entry.container, Contents) and entry.name in unread:
                entries.pop(place, None)
                skipped.add(entry.name)
        guards = Guards([*entries.values(), *self._answers()], sized)
        return Outcome(guards, assignments, skipped, unrepeatable)

    def _answers(self) -> Iterator[Entry]:
        for question, name in self._questions.values():
            with contextlib.suppress(Exception):  # It needs arguments, or a device that isn't here.
                if ((answer := question()) == question()) is not True:
                    continue  # It is a new object each time, or a tensor.
                yield Entry(Answer(question), name, answer, name)


def _results(cache: Any) -> dict[int, Any]:
    """Return all that an `lru_cache` holds, by id."""
    parts = gc.get_referents(cache)
    held = [value for part in parts if type(part) is dict for value in part.values()]
    return {id(value): value for value in (*parts, *held)}
