"""Every private name of PyTorch's that tracing needs.

tests/trace/test_internals.py fails when a new torch changes one of them.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "FakeTensorMode", "Operator", "TorchDispatchMode"]

#: A context in which neither modes nor subclasses see torch functions.
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
is_autocasting = torch._C._is_any_autocast_enabled
count_function_modes = torch._C._len_torch_function_stack

#: Whether Inductor's C++ wrapper checks what its kernels assume, as its Python wrapper does.
CPP_CHECKS_STRIDES = torch.__version__ >= "2.13"

#: All that Inductor's C++ wrapper says of an operator's error, beside the call and its place.
CPP_CALL_FAILED = "API call failed"

#: The functions behind `pack_padded_sequence` and `pad_packed_sequence`.
PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)

#: Gives the dictionaries of a tensor's hooks, or None for a kind that it has never had.
hook_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

#: The dictionaries in which a module keeps what `__getattr__` finds.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")

#: Every name under which `.grad` can be reached.
GRAD_ATTRIBUTES: tuple[Any, ...] = (Tensor.grad, Tensor._grad)


@contextlib.contextmanager
def no_cudnn() -> Iterator[None]:
    """Unlike `torch.backends.cudnn.flags`, this leaves the other flags alone."""
    enabled = torch._C._get_cudnn_enabled()
    torch._C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(enabled)


def is_dispatch_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_key(tensor: Tensor) -> int:
    """Return a number that tensors have in common if they share memory, while it lives."""
    return tensor.untyped_storage()._cdata


def entry_point(operator: Operator) -> Callable[..., Any]:
    """Return the operator without its Python wrapper."""
    return operator._op


def named_arguments(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any]:
    return dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs


def takes_generator(operator: Operator) -> bool:
    return any(argument.name == "generator" for argument in operator._schema.arguments)


def run_cpu_kernel(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator so that a dispatch mode sees the operators that it calls, but not itself."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def written_arguments(operator: Operator, named: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments that a call writes to."""
    # Batch norms update their statistics without declaring it.
    undeclared = "batch_norm" in operator.name() and named.get("training", False)
    for argument in operator._schema.arguments:
        declared = argument.alias_info is not None and argument.alias_info.is_write
        if declared or (undeclared and argument.name in ("running_mean", "running_var")):
            yield named.get(argument.name)


def gradient_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._backward_hooks or {}).values())


def accumulation_hooks(tensor: Tensor) -> list[Any]:
    return list((tensor._post_accumulate_grad_hooks or {}).values())


def global_module_hooks() -> list[dict[int, Any]]:
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [getattr(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def differentiate(
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor | None],
    leaves: Sequence[Tensor],
    *,
    retain_graph: bool,
    mode: torch.overrides.TorchFunctionMode,
) -> tuple[Tensor | None, ...]:
    """Do `torch.autograd.grad`, with `mode` seeing the Python that it runs, but not the call."""
    made = torch.autograd._make_grads(tuple(roots), tuple(seeds), is_grads_batched=False)
    with mode:
        return torch.autograd.graph._engine_run_backward(
            tuple(roots), made, retain_graph, False, tuple(leaves), True, accumulate_grad=False
        )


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
    call = generated[0][-1].current_callable

    def compiled(*inputs: Tensor) -> Sequence[Tensor]:
        return call(list(inputs))

    return compiled


def _count_outputs(module: torch.fx.GraphModule) -> int:
    outputs: Any = module.graph.output_node().args[0]
    return len(outputs)
