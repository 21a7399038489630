"""The one walk over nested tuples, lists, dicts and dataclasses.

Torch's pytree takes a dataclass for a leaf, unless its class has been registered.
"""

import copy
import dataclasses
from collections import OrderedDict, UserDict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn


def parts(value: Any) -> dict[Any, Any] | None:
    """Return what a container holds, by key, index or field, or None for anything else.

    A container is what can be rebuilt from those parts, which most subclasses can't.
    """
    kind = type(value)
    if kind is dict or kind is OrderedDict:
        return value
    if kind is tuple or kind is list or (issubclass(kind, tuple) and _is_named(kind)):
        return dict(enumerate(value))
    if hasattr(kind, "__dataclass_fields__") and not issubclass(kind, nn.Module | dict):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields | getattr(value, "__dict__", {})
    return None


def _is_named(kind: type) -> bool:
    return hasattr(kind, "_make") or kind.__module__ == "torch.return_types"


def _loose_parts(value: Any) -> Mapping[Any, Any] | None:
    """Like `parts`, for a model's arguments and results, in which any subclass is a container."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple | list | deque):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _parts_to_copy(value: Any) -> Mapping[Any, Any] | None:
    return _loose_parts(value) if isinstance(value, list | dict) or tensors(value) else None


def transform(value: Any, change: Callable[[Any], Any], *, loose: bool = False) -> Any:
    """Rebuild a nest with each leaf changed, in the order of `parts`, or of `tensors` if loose."""
    kind = type(value)
    if not loose and (kind is tuple or kind is list):  # the usual case, without the detour
        return kind([transform(item, change) for item in value])
    if (held := _parts_to_copy(value) if loose else parts(value)) is None:
        return change(value)
    changed = {key: transform(item, change, loose=loose) for key, item in held.items()}
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(list(changed.values()))
    has_items = issubclass(kind, dict | UserDict | list | deque) if loose else False
    if issubclass(kind, Mapping if loose else dict) and not has_items:
        return kind(changed)  # type: ignore[call-arg]  # A copy might share its contents.
    result = copy.copy(value) if loose else object.__new__(kind)
    for key, item in changed.items():  # A dataclass may be frozen.
        (kind.__setitem__ if has_items else object.__setattr__)(result, key, item)
    return result


def leaves(value: Any) -> list[Any]:
    if type(value) is not tuple and type(value) is not list:
        if (held := parts(value)) is None:
            return [value]
        value = held.values()
    return [leaf for item in value for leaf in leaves(item)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def map_tensors(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Like `transform`, for the leaves of one class."""
    return transform(value, lambda leaf: change(leaf) if isinstance(leaf, kind) else leaf)


def named_leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Find what a model's arguments or results hold, with the path to each."""
    if (held := _loose_parts(value)) is None:
        yield path, value
    for key, part in (held or {}).items():
        yield from named_leaves(part, f"{path}_{key}" if path else str(key))


def named_tensors(value: object, path: str = "") -> list[tuple[str, Tensor]]:
    return [(name, leaf) for name, leaf in named_leaves(value, path) if isinstance(leaf, Tensor)]


def tensors(value: object) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(value)]
