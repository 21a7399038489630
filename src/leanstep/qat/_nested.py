"""The tensors in a model's arguments and results. Naming, copying and tracing share one walk."""

import copy
import dataclasses
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Return what a container holds, or None for anything else."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list | deque):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Find what nested tuples, lists, mappings and dataclasses hold, with the path to each."""
    parts = _parts(value)
    if parts is None:
        yield path, value
        return
    for key, part in parts.items():
        yield from leaves(part, f"{path}_{key}" if path else str(key))


def named_tensors(value: object, path: str = "") -> list[tuple[str, Tensor]]:
    return [(name, leaf) for name, leaf in leaves(value, path) if isinstance(leaf, Tensor)]


def tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Copy the containers, with `function` applied to each tensor in the order of `tensors`."""
    if isinstance(value, Tensor):
        return function(value)
    parts = _parts(value)
    if parts is None or not (isinstance(value, list | dict) or tensors(value)):
        return value
    mapped = {key: map_tensors(function, part) for key, part in parts.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(mapped.values())
    if isinstance(value, Mapping) and not isinstance(value, dict | UserDict):
        return type(value)(mapped)  # type: ignore[call-arg]  # A copy might share its contents.
    result = copy.copy(value)
    for key, part in mapped.items():
        if isinstance(result, dict | UserDict | list | deque):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The dataclass may be frozen.
    return result
