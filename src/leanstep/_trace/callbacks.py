"""Python that a replay calls, such as a gradient's callback, which a dry run doesn't run."""

import functools
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor

from leanstep._trace.guards import MISSING
from leanstep._trace.names import Names, names_in
from leanstep._trace.refusal import refusal
from leanstep._trace.snapshot import StateSnapshot
from leanstep._trace.source import Origin, origin_of


class Callbacks:
    """Checks that a body and its callbacks see each other's assignments as they would in eager."""

    def __init__(self, snapshot: StateSnapshot) -> None:
        self._snapshot = snapshot
        # For each callback, the names that it reads and the body's changes to them so far.
        self._read: list[tuple[set[str], dict[Any, Any]]] = []
        self._names = Names()  # the names in all the callbacks so far
        # The names that the body reads after a callback has set them. The value is True if the
        # callback assigns the name, and False if it only sets an item.
        self._read_after: dict[str, bool] = {}

    def add(self, callback: Any) -> Names:
        """Note what a callback would see now and would set, and return its names."""
        names = _names_under(callback)
        self._names.update(names)
        self._read.append((names.used, self._changes_to(names.used)))
        return names

    def line_runs(self, names: Names) -> None:
        for name in (self._names.stored | self._names.filled) & names.fed:
            self._read_after[name] = name in self._names.stored

    def check(self) -> Iterator[str]:
        """Yield the names that the body sets for a callback to read.

        Only a dry run sets them before the callback runs.
        """
        for _, _, value, name in self._snapshot.entries() if self._read_after else ():
            # A replay does see what a callback has written into a tensor.
            is_seen = not self._read_after.get(name) and issubclass(type(value), Tensor)
            if name in self._read_after and not is_seen and not callable(value):
                raise refusal(
                    f"the function reads `{name}`, which a callback or a step hook sets",
                    "Read it after the call",
                )
        for names, then in self._read:
            now = self._changes_to(names)
            for place in now.keys() | then.keys():
                if now.get(place, MISSING) is not then.get(place, MISSING):
                    raise refusal(
                        f"the function sets `{place[2]}` after a callback has read it",
                        "Set it outside the function",
                    )
                yield place[2]

    def _changes_to(self, names: set[str]) -> dict[Any, Any]:
        changes = (entry for entry in self._snapshot.changes() if entry.name in names)
        return {(id(entry.container), entry.key, entry.name): entry.now for entry in changes}


def _names_under(callback: Any) -> Names:
    """Return the names in a callback, and in the functions and methods that it can call."""
    names, pending, visited = Names(), [callback], {}
    classes: set[type] = set()
    while pending:
        value = pending.pop()
        kind = type(value)
        if id(value) not in visited:
            visited[id(value)] = value
            if kind is FunctionType:
                pending += _parts(value, names)
            elif kind is MethodType:
                pending += (value.__func__, value.__self__)
            elif kind is functools.partial:
                pending += (value.func, *value.args, *value.keywords.values())
            elif kind is property:
                pending.append(value.fget)
            else:
                classes.update(
                    k for k in kind.__mro__ if origin_of(k.__module__) is Origin.FOLLOWED
                )
        if not pending:
            wanted = names.methods | names.attributes | {"__call__"}
            found = (vars(k)[name] for k in classes for name in wanted.intersection(vars(k)))
            pending += (each for each in found if id(each) not in visited)
    return names


def _parts(function: FunctionType, names: Names) -> list[Any]:
    parts = [vars(function).get("__wrapped__")]
    if origin_of(function.__globals__.get("__name__")) is Origin.FOLLOWED:
        names.update(own := names_in(function.__code__))
        parts += map(function.__globals__.get, own.variables)
        for cell in function.__closure__ or ():
            try:
                parts.append(cell.cell_contents)
            except ValueError:  # It has yet to be assigned.
                continue
    return parts
