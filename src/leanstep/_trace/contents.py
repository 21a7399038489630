"""Classifies the values that a body can reach, by whether their state can be watched."""

import array
import builtins
import datetime
import functools
import io
import operator
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from types import BuiltinFunctionType, CodeType, MethodDescriptorType, ModuleType
from typing import Any, cast

import numpy as np
import torch

from leanstep._trace.source import Origin, hides_its_state, is_cython, is_native, origin_of

ATOMS = frozenset((type(None), bool, int, float, str, bytes, object, CodeType))
COLLECTIONS = (tuple, frozenset, list, dict, set, deque)
BUFFERS = (np.ndarray, np.void, array.array, bytearray, memoryview)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
CACHED = type(functools.cache(abs))

# Every call compares what the body can read, so these are the sizes beyond which it is refused.
_MOST_ITEMS, _MOST_BYTES = 100_000, 1 << 24

_OPAQUE_BUILTINS = ("input", "eval", "exec", "globals", "breakpoint", "__import__")
_PURE = ("posix.fspath", "nt.fspath", "posix._path_normpath", "sys.intern", "sys.exc_info")
_WATCHABLE_TYPES = (ContextVar, threading.local, weakref.ref, *weakref.ProxyTypes, array.array)
_OPAQUE_TYPES = (torch.UntypedStorage, torch.TypedStorage, torch.Event, np.random.BitGenerator)
_SHARED_GENERATORS = (
    *(method.__self__ for method in cast(Any, (random.random, np.random.rand))),
    *(np.random.default_rng, np.random.seed),
)


def why_opaque(value: Any) -> str | None:
    """Describe a value whose state can't be watched, for an error. Return None for any other."""
    kind = type(value)
    if any(value is each for each in _SHARED_GENERATORS):
        return "Python's or NumPy's random generator"
    if (kind is BuiltinFunctionType and value.__module__) or is_cython(value):
        is_opaque = any(value is getattr(builtins, name) for name in _OPAQUE_BUILTINS)
        is_known = f"{value.__module__}.{value.__name__}" in _PURE
        is_known |= origin_of(value.__module__) is Origin.TRUSTED
        return "a function written in C" if is_opaque or not is_known else None
    if issubclass(kind, type):
        is_known = issubclass(value, (BaseException, *_WATCHABLE_TYPES))
        is_opaque = is_native(value) and hides_its_state(value) and not is_known
        return "a class written in C" if is_opaque else None
    if kind in GENERATORS or issubclass(
        kind, (*_WATCHABLE_TYPES, ModuleType, tuple, datetime.timedelta)
    ):
        return None
    if issubclass(kind, io.IOBase):
        return "a file"
    if issubclass(kind, Iterator):
        return "the next item of an iterator"
    if value is sys.modules:
        return "the table of all modules"
    if issubclass(kind, _OPAQUE_TYPES) or hides_its_state(kind):
        return f"a {kind.__name__} whose state is kept in C"
    if issubclass(kind, BUFFERS):
        size = (value if issubclass(kind, np.ndarray) else memoryview(value)).nbytes
        return _too_long(size, _MOST_BYTES, "bytes")
    if issubclass(kind, list | dict | set | deque):
        return _too_long(len(value), _MOST_ITEMS, "items")
    return None


def _too_long(size: int, most: int, unit: str) -> str | None:
    return f"{size:,} {unit}, of which a call can compare {most:,}" if size > most else None


def members(value: Any) -> Iterable[Any]:
    """Return the objects that a collection or an array holds."""
    if isinstance(value, dict):
        return (*dict.keys(value), *dict.values(value))
    if isinstance(value, np.ndarray):
        return value.flat if value.dtype.hasobject else ()
    base = next((kind for kind in COLLECTIONS if isinstance(value, kind)), None)
    return () if base is None else base.__iter__(value)


def referent(reference: Any) -> Any:
    """Return what a weak reference or proxy stands for, or None if that is gone."""
    if issubclass(type(reference), weakref.ref):
        return weakref.ref.__call__(reference)
    try:
        return reference.__getattribute__.__self__
    except ReferenceError:
        return None


def reads_attributes(value: Any, name: str) -> bool:
    """Tell whether a value is C code that reads the attributes of whatever it is called with."""
    getters = (operator.attrgetter, operator.methodcaller)
    if type(value) in getters or any(value is each for each in (*getters, getattr, hasattr)):
        return True
    if type(value) not in (BuiltinFunctionType, MethodDescriptorType):
        return False
    # A call under the function's own name is already seen on the line that makes it.
    is_renamed = name != value.__name__
    return is_renamed and value.__name__ in ("format", "format_map", "vars", "dir")
