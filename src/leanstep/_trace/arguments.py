"""A call's arguments, as a list of tensors and a key that describes the rest."""

import enum
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leanstep import _nest
from leanstep._trace.refusal import refusal

#: Immutable values, which are compared by equality. All other objects are compared by identity.
PLAIN = (
    *(type(None), bool, int, float, complex, str, bytes, range, frozenset, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.Size),
)
_COMMON = frozenset((type(None), bool, int, str))


def is_plain(value: Any) -> bool:
    """Tell whether a value is a nest of `PLAIN` ones."""
    if type(value) in (tuple, list, dict):
        return all(map(is_plain, _nest.leaves(value)))
    return issubclass(type(value), PLAIN)


def is_data(value: Any) -> bool:
    """Tell whether an argument is an input of the graph, so that the next call may give another."""
    return type(value) is Tensor and not value.requires_grad


def describe(value: Any, tensors: list[Tensor], objects: list[Any]) -> Any:
    """Return a key for an argument. Collect its data, and the objects that the key names by id."""
    kind = type(value)
    if kind is Tensor and not value.requires_grad:
        tensors.append(value)
        return value.dtype
    if kind in _COMMON:
        return kind, value
    if kind is tuple:  # Every call comes this way, so it skips `parts`.
        return kind, *[describe(item, tensors, objects) for item in value]
    if (parts := _nest.parts(value)) is not None:
        return kind, *parts, *[describe(item, tensors, objects) for item in parts.values()]
    if isinstance(value, PLAIN):
        return kind, repr(value) if isinstance(value, float) else value  # for NaN and -0.0
    if isinstance(value, np.ndarray):
        raise refusal(
            "an argument is a NumPy array, whose values a graph can't follow",
            "Pass torch.from_numpy(array)",
        )
    objects.append(value)
    return id(value)


def identities(value: Any) -> Any:
    """Return a key for a nest's shape and for which objects its leaves are.

    A dataclass's cached properties are left out, unless they hold tensors, which may not come out
    the same if they are computed again.
    """
    if (parts := _nest.parts(value)) is None:
        return id(value)
    return [
        (key, identities(item))
        for key, item in parts.items()
        if not isinstance(getattr(type(value), str(key), None), functools.cached_property)
        or not all(isinstance(leaf, PLAIN) for leaf in _nest.leaves(item))
    ]


def reachable(value: Any) -> list[Any]:
    """List what may hold settings in a nest: its classes, its keys, and its non-data leaves."""
    if (parts := _nest.parts(value)) is None:
        return [] if is_data(value) else [value]
    return [type(value), *parts, *(found for item in parts.values() for found in reachable(item))]
