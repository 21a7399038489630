"""Fake tensors, dispatch modes and torch's switches, which only `trace` needs."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as Operator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from leanstep._torch.operators import written_arguments

__all__ = ["FakeTensor", "FakeTensorMode", "Operator", "TorchDispatchMode"]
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
    """Have recurrent layers use plain operators, since a recording can't follow the fused ones.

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


def entry_point(operator: Operator) -> Callable[..., Any]:
    """Return the quickest function that calls an operator."""
    return _BINDINGS.get(operator) or operator._op


def takes_generator(operator: Operator) -> bool:
    return any(argument.name == "generator" for argument in operator._schema.arguments)


def run_cpu_kernel(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an operator so that a dispatch mode sees the operators that it calls, but not itself."""
    return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


def written_values(operator: Operator, named: dict[str, Any]) -> list[Any]:
    """Return the arguments that a call writes to."""
    names = [name for _, name in written_arguments(operator)]
    if "batch_norm" in operator.name() and named.get("training", False):
        names += {"running_mean", "running_var"}.difference(names)  # It doesn't declare these.
    return [value for name, value in named.items() if name in names]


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


def nodes_under(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Yield each node that a backward pass from some tensors would reach."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            yield node
            pending += (following for following, _ in node.next_functions)


def is_spent(tensor: Tensor) -> bool:
    """Tell whether a backward pass from a tensor would raise, as one has freed what it needs."""
    try:
        for node in nodes_under([tensor]):
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    getattr(node, name)
    except RuntimeError:
        return True
    return False
