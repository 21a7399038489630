"""The one instruction that both Numba's loops and our own vector code emit."""

from typing import Any

from llvmlite import ir

_I32, _BYTES = ir.IntType(32), ir.IntType(8).as_pointer()


def emit_prefetch(builder: Any, address: Any, *, nearest: bool = True) -> None:
    """Start loading a line into the `nearest` cache, or else into the second level."""
    function = builder.module.declare_intrinsic(
        "llvm.prefetch", [_BYTES], ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
    )
    locality = _I32(3 if nearest else 2)
    builder.call(function, [builder.inttoptr(address, _BYTES), _I32(0), locality, _I32(1)])
