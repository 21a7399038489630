"""Inductor, which only `trace(symbolic=True)` needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

#: All that Inductor's C++ wrapper says of an operator's error, beside the call and its place.
CPP_CALL_FAILED = "API call failed"

_CONVERTING = frozenset(
    ("unsafe_alloc_void_ptrs_from_tensors", "alloc_tensors_by_stealing_from_void_ptrs")
)
_BESIDE_CONVERTING = ("torch", "_C", "_aoti", "clear", "isinstance", "Tensor", "tensor")


def has_cpp_compiler() -> bool:
    from torch._inductor import cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return False
    return True


def fake_mode_for_compiling() -> FakeTensorMode:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(shape_env=ShapeEnv())


def compile_graph(
    module: torch.fx.GraphModule, examples: list[Tensor], options: dict[str, Any], bare: bool
) -> Callable[..., Sequence[Tensor]]:
    """Compile a graph of operators with Inductor. `examples` are from `fake_mode_for_compiling`.

    With `bare`, the generated code is called without torch's layers of wrappers. They put back
    writes to inputs and views of inputs, so the graph must have neither.
    """
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    generated: list[Any] = []

    def generate(graph: Any, inputs: Any, **settings: Any) -> Any:
        counts = len(inputs), _count_outputs(graph)
        generated.append((*counts, code := compile_fx_inner(graph, inputs, **settings)))
        return code

    signature = (len(examples), _count_outputs(module))
    # That cache would skip `generate`. Inductor's own still holds the code.
    with config.patch(enable_autograd_cache=False):
        wrapped: Any = compile_fx(module, examples, generate, config_patches=options)
    if not bare or [entry[:2] for entry in generated] != [signature]:
        return wrapped
    return _unwrapped(generated[0][-1].current_callable)


def _unwrapped(call: Any) -> Callable[..., Sequence[Tensor]]:
    """Call generated code, past the Python around a C++ entry if that only converts tensors."""
    names = getattr(getattr(call, "__code__", None), "co_names", ())
    if _CONVERTING.issubset(names) and _CONVERTING.union(_BESIDE_CONVERTING).issuperset(names):
        aoti: Any = torch._C._aoti
        (entry,) = (cell.cell_contents for cell in call.__closure__)
        pack = aoti.unsafe_alloc_void_ptrs_from_tensors
        unpack = aoti.alloc_tensors_by_stealing_from_void_ptrs

        def compiled(*inputs: Tensor) -> Sequence[Tensor]:
            return unpack(entry(pack(inputs)))

    else:

        def compiled(*inputs: Tensor) -> Sequence[Tensor]:
            return call(list(inputs))

    return compiled


def _count_outputs(module: torch.fx.GraphModule) -> int:
    outputs: Any = module.graph.output_node().args[0]
    return len(outputs)
