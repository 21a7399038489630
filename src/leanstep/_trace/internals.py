"""Every private name of PyTorch's that tracing needs.

tests/trace/test_internals.py fails when a new torch changes one of them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FakeTensor", "FakeTensorMode", "Operator", "TorchDispatchMode"]
from leanstep._tables.weight import Weight
from leanstep._torch import storage_of

#: A context in which neither modes nor subclasses see torch functions.
no_torch_function = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
is_autocasting = torch._C._is_any_autocast_enabled
count_function_modes = torch._C._len_torch_function_stack


#: A getter and a setter for each switch that an operator looks at when it runs.
KERNEL_SWITCHES: tuple[tuple[Callable[[], Any], Callable[[Any], None]], ...] = (
    (
        lambda: (
            torch._C._get_deterministic_algorithms()
            and 2 - torch._C._get_deterministic_algorithms_warn_only()
        ),
        lambda mode: torch._C._set_deterministic_algorithms(mode > 0, warn_only=mode == 1),
    ),
    *(
        (getattr(torch._C, f"_get_{name}"), getattr(torch._C, f"_set_{name}"))
        for name in (
            *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "nnpack_enabled"),
            *("mkldnn_enabled", "mkldnn_deterministic"),
        )
    ),
)

#: Getters for the other switches that `guard_global_state` leaves out.
OTHER_SWITCHES: tuple[Callable[[], Any], ...] = (
    *(
        getattr(torch._C, f"_get_{name}_sdp_enabled")
        for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    torch._C._get_sdp_priority_order,
    torch._C._get_math_sdp_allow_fp16_bf16_reduction,
    torch._C._len_torch_function_stack,
    torch.is_inference_mode_enabled,
    functools.partial(torch._C._get_fp32_precision_getter, "mkldnn", "matmul"),
    functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, True),
)

#: All that Inductor's C++ wrapper says of an operator's error, beside the call and its place.
CPP_CALL_FAILED = "API call failed"

_CONVERTING = frozenset(
    ("unsafe_alloc_void_ptrs_from_tensors", "alloc_tensors_by_stealing_from_void_ptrs")
)
_BESIDE_CONVERTING = ("torch", "_C", "_aoti", "clear", "isinstance", "Tensor", "tensor")

# Python's bindings that take the same arguments as an operator, and parse them in half the time.
_BINDINGS = {
    **{
        getattr(torch.ops.aten, name).default: getattr(torch, name)
        for name in ("t", "mm", "addmm", "bmm", "relu", "sigmoid", "tanh", "cat", "ones_like")
    },
    **{
        getattr(torch.ops.aten, name).Tensor: getattr(torch, name) for name in ("add", "sub", "mul")
    },
    torch.ops.aten.view.default: Tensor.view,
    torch.ops.aten.transpose.int: torch.transpose,
    torch.ops.aten.sum.dim_IntList: torch.sum,
}

#: The functions behind `pack_padded_sequence` and `pad_packed_sequence`.
PACKING = (torch._pack_padded_sequence, torch._pad_packed_sequence)

#: Gives the dictionaries of a tensor's hooks, or None for a kind that it has never had.
hook_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

#: The dictionaries in which a module keeps what `__getattr__` finds.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")

#: Gets the tensor of which another is a view.
GET_BASE: Any = Tensor._base.__get__  # type: ignore[union-attr]

#: The modules whose frames lie between a call of a tensor's method and a mode's handler.
PASSING_ON = ("torch.overrides", "torch._tensor", "torch.utils._device")

#: Every name under which `.grad` can be reached.
GRAD_ATTRIBUTES: tuple[Any, ...] = (Tensor.grad, Tensor._grad)


@contextlib.contextmanager
def no_fused_recurrence() -> Iterator[None]:
    """Have recurrent layers use plain operators, since a tape can't follow the fused ones.

    cuDNN reaches the weights by their addresses, and oneDNN saves nothing for a backward pass when
    gradients are off, as they are in a replay.
    """
    cudnn, mkldnn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(mkldnn and not torch.is_grad_enabled())
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(mkldnn)


def is_dispatch_watched() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def guard_global_state() -> Callable[[], bool]:
    """Return a test that gradients, autocast, determinism and the like are as they are now."""
    return torch._C._dynamo.guards.GlobalStateGuard().check


def precisions() -> list[str]:
    """Return the precisions in which float32 products are computed, on the devices in use."""
    backends = ("mkldnn", "cuda") if torch.cuda.is_initialized() else ("mkldnn",)
    return [torch._C._get_fp32_precision_getter(backend, "matmul") for backend in backends]


def foreign_function_modes() -> list[Any]:
    """Return the torch function modes that are on, but for that of a default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return [mode for mode in modes if not isinstance(mode, DeviceContext)]


def own_attributes(tensor: Tensor) -> Callable[[str], bool]:
    """Return a test for the attributes that torch itself keeps on a tensor."""
    if not isinstance(tensor, FakeTensor):
        return lambda _: False
    with tensor.fake_mode:
        names = set(vars(torch.empty(())))
    return lambda name: name in names or name.startswith("_")


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Any]:
    own = vars(optimizer)
    tables = (own["_optimizer_step_pre_hooks"], own["_optimizer_step_post_hooks"])
    return [hook for table in tables for hook in table.values()]


def entry_point(operator: Operator) -> Callable[..., Any]:
    """Return the quickest function that calls an operator."""
    return _BINDINGS.get(operator) or operator._op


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


def storage_key(tensor: Tensor) -> int:
    """Return a number that tensors have in common if they share memory, while it lives."""
    return storage_of(tensor._column.tensor if isinstance(tensor, Weight) else tensor)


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


def is_spent(tensor: Tensor) -> bool:
    """Tell whether a backward pass from a tensor would raise, as one has freed what it needs."""
    pending: list[Any] = [tensor.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            try:
                for name in dir(node):
                    if name.startswith("_saved_") or name == "saved_tensors":
                        getattr(node, name)
            except RuntimeError:
                return True
            pending += (following for following, _ in node.next_functions)
    return False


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
