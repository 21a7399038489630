"""All that needs Numba itself: building a kernel, and the operations that only kernels have."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import lower_builtin, register_jitable, type_callable
from numba.np.arrayobj import make_array, populate_array

from leanstep._jit.prefetching import emit_prefetch

_I64, _BYTES = ir.IntType(64), ir.IntType(8).as_pointer()

#: Emits an operation, given Numba's context, the builder, the result's type, and int64 operands.
_Emit = Callable[..., Any]


def _view(context: Any, builder: Any, kind: Any, address: Any, count: Any) -> Any:
    array = make_array(kind)(context, builder)
    size = _I64(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    populate_array(array, builder.inttoptr(address, array.data.type), [count], [size], size, None)
    return array._getvalue()


def _prefetch(context: Any, builder: Any, kind: Any, address: Any) -> None:
    emit_prefetch(builder, address)


def _fetch_add(context: Any, builder: Any, kind: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, _I64.as_pointer()), amount, "monotonic"
    )


def _call(context: Any, builder: Any, kind: Any, function: Any, *operands: Any) -> None:
    pointer = ir.FunctionType(ir.VoidType(), [_I64] * 5).as_pointer()
    builder.call(builder.inttoptr(function, pointer), operands)


def _ask(context: Any, builder: Any, kind: Any, function: Any, *operands: Any) -> Any:
    pointer = ir.FunctionType(_I64, [_I64] * 4).as_pointer()
    return builder.call(builder.inttoptr(function, pointer), operands)


def _allocate(context: Any, builder: Any, kind: Any, size: Any) -> Any:
    signature = ir.FunctionType(_BYTES, [_I64, _I64])
    calloc = cgutils.get_or_insert_function(builder.module, signature, "calloc")
    return builder.ptrtoint(builder.call(calloc, [size, _I64(1)]), _I64)


def _free(context: Any, builder: Any, kind: Any, address: Any) -> None:
    signature = ir.FunctionType(ir.VoidType(), [_BYTES])
    free = cgutils.get_or_insert_function(builder.module, signature, "free")
    builder.call(free, [builder.inttoptr(address, _BYTES)])


def _array_of(address: Any, count: Any, dtype: Any) -> Any:
    return types.Array(dtype.dtype, 1, "C")


#: By name: how each is emitted, and how its result's type follows from its operands'.
_OPERATIONS: dict[str, tuple[_Emit, Callable[..., Any]]] = {
    "view": (_view, _array_of),
    "prefetch": (_prefetch, lambda address: types.none),
    "fetch_add": (_fetch_add, lambda address, amount: types.int64),
    "call": (_call, lambda function, a, b, c, d, e: types.none),
    "ask": (_ask, lambda function, a, b, c, d: types.int64),
    "allocate": (_allocate, lambda size: types.int64),
    "free": (_free, lambda address: types.none),
}


@functools.cache
def _define(stub: Callable[..., Any]) -> None:
    emit, result = _OPERATIONS[stub.__name__]
    type_callable(stub)(lambda context: result)

    @lower_builtin(stub, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        numbers = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in pairs
            if isinstance(kind, types.Integer)
        ]
        value = emit(context, builder, signature.return_type, *numbers)
        return context.get_dummy_value() if value is None else value


def build(
    function: Callable[[int], None], helpers: list[Any], operations: Mapping[str, Any]
) -> Any:
    """Compile a kernel, or load it from the cache. The new `helpers` are taken off their list."""
    with global_compiler_lock:
        for name in _OPERATIONS:
            _define(operations[name])
        while helpers:
            register_jitable(error_model="numpy", forceinline=True)(helpers.pop())
        compile_it = functools.partial(numba.cfunc, types.void(types.intp), error_model="numpy")
        try:
            return compile_it(cache=True)(function)
        except Exception:  # Nowhere to write, or a damaged cache. Any other fault recurs below.
            return compile_it(cache=False)(function)
