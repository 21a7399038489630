"""Python that a replay calls, such as a gradient's callback, which a rehearsal doesn't run."""

import functools
from types import FunctionType, MethodType
from typing import Any

from leanstep._trace.names import Names, names_in
from leanstep._trace.source import Origin, origin_of


def names_under(callback: Any) -> Names:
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
