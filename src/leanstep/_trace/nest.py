"""Nested arguments and results, as a list of tensors and a hashable description of the rest."""

import dataclasses
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._trace.refusal import refusal

#: Immutable values, which are compared by equality. All other objects are compared by identity.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, frozenset, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size),
)
_COMMON = frozenset((type(None), bool, int, str))


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module | dict)


def _fields(record: Any) -> dict[str, Any]:
    slots = {f.name: getattr(record, f.name) for f in dataclasses.fields(record)}
    return slots | getattr(record, "__dict__", {})


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make"))


def describe(value: Any, tensors: list[Tensor], objects: list[Any]) -> Any:
    """Return a key for an argument. Collect its data, and the objects that the key names by id."""
    kind = type(value)
    if kind is Tensor and not value.requires_grad:
        tensors.append(value)
        return value.dtype
    if kind in _COMMON:
        return kind, value
    if kind is dict or kind is OrderedDict:
        return kind, *value, *[describe(item, tensors, objects) for item in value.values()]
    if kind is tuple or _is_sequence(value):
        return kind, *[describe(item, tensors, objects) for item in value]
    if isinstance(value, PLAIN):
        return kind, repr(value) if isinstance(value, float) else value  # for NaN and -0.0
    if _is_record(value):
        return kind, describe(_fields(value), tensors, objects)
    if isinstance(value, np.ndarray):
        raise refusal(
            "an argument is a NumPy array, whose values a graph can't follow",
            "Pass torch.from_numpy(array)",
        )
    objects.append(value)
    return id(value)


def transform(value: Any, change: Callable[[Any], Any]) -> Any:
    """Rebuild a nest with each leaf changed, in the order in which `describe` meets them."""
    kind = type(value)
    if kind is dict or kind is OrderedDict:
        return kind((key, transform(item, change)) for key, item in value.items())
    if _is_sequence(value):
        return getattr(kind, "_make", kind)([transform(item, change) for item in value])
    if kind.__module__ == "torch.return_types":
        return kind([transform(item, change) for item in value])
    if _is_record(value):
        record = object.__new__(kind)
        for name, item in _fields(value).items():
            object.__setattr__(record, name, transform(item, change))
        return record
    return change(value)


def identities(value: Any) -> Any:
    """Return a key for a nest's shape and for which objects its leaves are.

    A record's cached properties are left out, unless they hold tensors, which may not come out
    the same if they are computed again.
    """
    if _is_record(value):
        value = {
            name: item
            for name, item in _fields(value).items()
            if not isinstance(getattr(type(value), name, None), functools.cached_property)
            or not all(isinstance(leaf, PLAIN) for leaf in leaves(item))
        }
    if type(value) in (dict, OrderedDict):
        return [(key, identities(item)) for key, item in value.items()]
    return list(map(identities, value)) if _is_sequence(value) else id(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    transform(value, found.append)
    return found


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))
