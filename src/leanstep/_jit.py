"""Compiles loops with Numba, caches them on disk, and gives them raw memory to work on."""

import ctypes
import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

#: For functions that kernels call. Division by zero gives infinity, as in C.
helper = numba.njit(error_model="numpy", forceinline=True)

# Numba's cache notices changes to a kernel's own file only, but kernels inline all of these.
_SOURCES = ("_jit.py", "_history/*", "_backends/cpu/loops.py")


@functools.cache
def host_features() -> str:
    """Return the processor's instruction sets, as LLVM names them."""
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM can't tell on some systems.
        return ""


def _source_digest() -> str:
    # Numba numbers a kernel's cached files as they come. So two kinds of processor that wrote under
    # one name at the same time could end up with each other's code.
    digest = hashlib.sha256((binding.get_host_cpu_name() + host_features()).encode())
    for source in _SOURCES:
        path = resources.files("leanstep").joinpath(source.removesuffix("/*"))
        for file in sorted(path.iterdir(), key=str) if path.is_dir() else [path]:
            if file.name.endswith(".py") and file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


# Taken now, since an upgrade may replace the files while this process still runs the old code.
_DIGEST = _source_digest()


class Kernel:
    """A native `void f(void *arguments)`, built on first use. Calls release the GIL."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function

    @functools.cached_property
    def _compiled(self) -> Any:
        self._function.__qualname__ = f"{self._function.__name__}_{_DIGEST}"
        build = functools.partial(numba.cfunc, types.void(types.intp), error_model="numpy")
        try:
            return build(cache=True)(self._function)
        except Exception:  # Nowhere to write, or a damaged cache. Any other fault recurs below.
            return build(cache=False)(self._function)

    @functools.cached_property
    def address(self) -> int:
        return self._compiled.address

    @functools.cached_property
    def _call(self) -> Callable[[Any], None]:
        return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.address)

    def __call__(self, arguments: ctypes.Structure) -> None:
        self._call(ctypes.addressof(arguments))


def struct(integers: str, floats: str = "") -> tuple[Any, np.dtype[np.void]]:
    """Declare a record twice: as a class for Python to fill, and as a dtype for `view`.

    Its fields are the given space-separated names, as int64 (addresses too) and float64.
    """
    fields: list[tuple[str, Any]] = [(name, ctypes.c_int64) for name in integers.split()]
    fields += [(name, ctypes.c_double) for name in floats.split()]
    return type("Record", (ctypes.Structure,), {"_fields_": fields}), np.dtype(fields)


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.intp), emit


@helper
def view(address: int, count: int, dtype: Any) -> Any:
    """See `count` items at `address` as an array."""
    return numba.carray(_pointer(address), count, dtype)


def emit_prefetch(builder: Any, address: Any, *, nearest: bool = True) -> None:
    """Start loading a line into the `nearest` cache, or else into the second level."""
    pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
    function = builder.module.declare_intrinsic(
        "llvm.prefetch", [pointer], ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
    )
    locality = flag(3 if nearest else 2)
    builder.call(function, [builder.inttoptr(address, pointer), flag(0), locality, flag(1)])


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at `address`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        emit_prefetch(builder, args[0])

    return types.void(types.intp), emit


@intrinsic
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Atomically add to the int64 at `address`, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", pointer, args[1], "monotonic")

    return types.int64(types.intp, types.int64), emit


@intrinsic
def call(typing: Any, function: Any, a: Any, b: Any, c: Any, d: Any, e: Any) -> Any:
    """Call the native function at the address `function`. It takes five int64s."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 5)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(*[types.int64] * 6), emit
