"""The one walk over nested tuples, lists, dicts and dataclasses."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Iterator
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


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild a nest with each leaf changed, in the order of `parts`."""
    kind = type(value)
    if kind is tuple or kind is list:  # the usual case, without the detour
        return kind([transform(item, change) for item in value])
    if (held := parts(value)) is None:
        return change(value)
    changed = {key: transform(item, change) for key, item in held.items()}
    if issubclass(kind, tuple):
        return getattr(kind, "_make", kind)(list(changed.values()))
    if issubclass(kind, dict):
        return kind(changed)
    record = object.__new__(kind)
    for name, item in changed.items():
        object.__setattr__(record, name, item)  # The dataclass may be frozen.
    return record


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
