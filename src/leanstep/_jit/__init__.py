"""Compiles loops with Numba, caches them on disk, and gives them raw memory to work on.

Numba is slow to import, so that waits until a kernel is first called.
"""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar

import numpy as np

_F = TypeVar("_F", bound=Callable[..., Any])

# Numba's cache notices changes to a kernel's own file only, but kernels inline all of these.
_SOURCES = ("_jit/*", "_history/*", "_backends/cpu/loops.py", "_storage/id_loops.py")

_unregistered: list[Callable[..., Any]] = []


def helper(function: _F) -> _F:
    """Mark a function that kernels call. There, division by zero gives infinity, as in C."""
    _unregistered.append(function)
    return function


@functools.cache
def host_features() -> str:
    """Return the processor's instruction sets, as LLVM names them."""
    from llvmlite import binding

    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell on some systems.
        return ""


def _read_sources() -> bytes:
    files = []
    for source in _SOURCES:
        path = resources.files("leanstep").joinpath(source.removesuffix("/*"))
        files += sorted(path.iterdir(), key=str) if path.is_dir() else [path]
    return b"".join(f.read_bytes() for f in files if f.name.endswith(".py") and f.is_file())


# Read now, since an upgrade may replace the files while this process still runs the old code.
_SOURCE_DIGEST = hashlib.sha256(_read_sources()).digest()


def _cache_name() -> str:
    from llvmlite import binding

    # Numba numbers a kernel's cached files as they come. So two kinds of processor that wrote under
    # one name at the same time could end up with each other's code.
    processor = (binding.get_host_cpu_name() + host_features()).encode()
    return hashlib.sha256(processor + _SOURCE_DIGEST).hexdigest()[:12]


class Kernel:
    """A native `void f(void *arguments)`, built on first use. Calls release the GIL."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function

    @functools.cached_property
    def _compiled(self) -> Any:
        from leanstep._jit import lowering

        self._function.__qualname__ = f"{self._function.__name__}_{_cache_name()}"
        return lowering.build(self._function, _unregistered, globals())

    @functools.cached_property
    def address(self) -> int:
        return self._compiled.address

    @functools.cached_property
    def call(self) -> Callable[[int], None]:
        """Takes the address of the arguments."""
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, arguments: ctypes.Structure) -> None:
        self.call(ctypes.addressof(arguments))


def struct(integers: str, floats: str = "") -> tuple[Any, np.dtype[np.void]]:
    """Declare a record twice: as a class for Python to fill, and as a dtype for `view`.

    Its fields are the given space-separated names, as int64 (addresses too) and float64.
    """
    fields: list[tuple[str, Any]] = [(name, ctypes.c_int64) for name in integers.split()]
    fields += [(name, ctypes.c_double) for name in floats.split()]
    return type("Record", (ctypes.Structure,), {"_fields_": fields}), np.dtype(fields)


#: Converts to a kernel's own integer, which a literal or a narrower one is not.
int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]


# What follows exists only inside kernels. `lowering.py` has the code for each.


def view(address: int, count: int, dtype: Any) -> Any:
    """See `count` items at `address` as an array."""
    raise NotImplementedError


def prefetch(address: int) -> None:
    """Start loading the cache line at `address`."""
    raise NotImplementedError


def fetch_add(address: int, amount: int) -> int:
    """Atomically add to the int64 at `address`, and return what it held."""
    raise NotImplementedError


def call(function: int, a: int, b: int, c: int, d: int, e: int) -> None:
    """Call the native function at the address `function`. It takes five int64s."""
    raise NotImplementedError


def ask(function: int, a: int, b: int, c: int, d: int) -> int:
    """Like `call`, for a function that takes four integers and returns an int64."""
    raise NotImplementedError


def allocate(size: int) -> int:
    """Return the address of `size` bytes of zeros, for `free`. NumPy's are slow to compile."""
    raise NotImplementedError


def free(address: int) -> None:
    raise NotImplementedError
