"""Every private name of PyTorch's that the engine needs, in one place.

tests/test_torch_internals.py fails when a new torch changes one of them.
"""

import contextlib
import functools
import operator
import pkgutil
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

_F = TypeVar("_F", bound=Callable[..., Any])


def _private(name: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"leanstep needs {name}, which torch {torch.__version__} doesn't have. Upgrade "
            "leanstep, or install a version of torch that its README lists."
        ) from error


_disable_dynamo = _private("torch._compile._disable_dynamo")
_compile_context = _private("torch._guards.CompileContext.try_get")
_global_pre_hooks = _private("torch.optim.optimizer._global_optimizer_pre_hooks")
_global_post_hooks = _private("torch.optim.optimizer._global_optimizer_post_hooks")
_dispatch_modes = _private("torch._C._len_torch_dispatch_stack")
_transforms_active = _private("torch._C._are_functorch_transforms_active")
_tracing_state = _private("torch._C._get_tracing_state")
_disabled_hook = _private("torch._C._disabled_torch_function_impl")
_has_storage = _private("torch._C._has_storage")
_storage_address = _private("torch._C._storage_address")
_indices, _values = _private("torch.Tensor._indices"), _private("torch.Tensor._values")
_foreach_norm = _private("torch._foreach_norm")

#: A context in which tensor subclasses' `__torch_function__`, and so our guard, is skipped.
unguarded = _private("torch._C.DisableTorchFunctionSubclass")

#: A context that undoes `unguarded`.
guarded = _private("torch._C._EnableTorchFunction")

#: A context in which operators run for real, whatever tracer or fake mode is active.
untraced = _private("torch.utils._python_dispatch._disable_current_modes")

#: Counts the tensors that share a storage, given `storage_of` one. A `torch.Storage` counts too.
storage_users: Callable[[int], int] = _private("torch._C._storage_Use_Count")

#: Counts a tensor's holders: its Python object, its views, autograd's nodes and other C++ code.
tensor_users: Callable[[Tensor], int] = _private("torch.Tensor._use_count")

#: Returns the tensor of which another is a view, or None.
base_of: Callable[[Tensor], Tensor | None] = _private("torch.Tensor._base").__get__

#: Tells whether a tensor is all zeros, and has no memory.
is_implicit_zero: Callable[[Tensor], bool] = _private("torch.Tensor._is_zerotensor")

#: Returns a number that names the backward pass that this thread is in.
current_backward: Callable[[], int] = _private("torch._C._current_graph_task_id")

#: Returns what Dynamo calls on each new frame, which is None outside compiled functions.
compiler_callback: Callable[[], object] = _private(
    "torch._C._dynamo.eval_frame.get_eval_frame_callback"
)

#: Multiplies each of a list of tensors by a 0-d one, in place and in one launch.
scale_all: Callable[[list[Tensor], Tensor], None] = _private("torch._foreach_mul_")

#: Tells whether an operator, by its full name, has a kernel for a dispatch key.
has_kernel: Callable[[str, str], bool] = _private("torch._C._dispatch_has_kernel_for_dispatch_key")

#: Makes a tensor of a given class and shape that has no memory.
wrapper_tensor = _private("torch.Tensor._make_wrapper_subclass")

#: Applies a function to each instance of a class in nested containers.
map_tensors = _private("torch.utils._pytree.tree_map_only")

#: Returns this rank's part of a DTensor. The public `to_local` goes through autograd.
local_part: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")

#: The operator with which FSDP2 packs gradients, by namespace and name, and what it calls.
PACK_GRADIENTS, pack_gradients = ("fsdp", "chunk_cat"), _private("torch._chunk_cat")


# These take a tensor without asking its class, or compile a body that allows no graph break.
_UNANNOUNCED_READS = {
    ("torch._higher_order_ops.utils", "_hop_compile_and_call"): "torch.cond or the like",
    ("torch._functorch.vmap", "_add_batch_dim"): "torch.func.vmap",
    ("torch._functorch.eager_transforms", "_wrap_for_grad"): "torch.func.grad or the like",
    ("torch._functorch.eager_transforms", "_wrap_functional_tensor"): "torch.func.functionalize",
    ("torch.jit:ScriptFunction", "__call__"): "a TorchScript function",
}


def before_unannounced_reads(prepare: Callable[[Sequence[Any], str], None]) -> None:
    """Show `prepare` the arguments of each, and its name. One that torch lacks is passed over."""

    def precede(original: Any, cause: str) -> Any:
        @functools.wraps(original)
        def preceded(*args: Any, **kwargs: Any) -> Any:
            prepare((*args, *kwargs.values()), cause)
            return original(*args, **kwargs)

        return preceded

    for (owner, name), cause in _UNANNOUNCED_READS.items():
        with contextlib.suppress(ImportError, AttributeError):
            setattr(_private(owner), name, precede(getattr(_private(owner), name), cause))


def gradient_hooks(param: Tensor) -> list[Any]:
    """Return the hooks that see a parameter's gradient, before it is accumulated or after."""
    kinds: Any = (param._backward_hooks, param._post_accumulate_grad_hooks)
    return [hook for hooks in kinds if hooks for hook in hooks.values()]


def storage_of(tensor: Tensor) -> int:
    """Return a number that names a tensor's storage, or 0 if it has none."""
    return _storage_address(tensor) if _has_storage(tensor) else 0


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return each tensor's Euclidean norm, in one launch."""
    return list(_foreach_norm(list(tensors), 2, dtype=dtype))


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return an autograd function's `apply`, less its checks for the `torch.func` transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def eager(function: _F) -> _F:
    """Like `torch.compiler.disable`, but it puts off the slow import of Dynamo until a call."""
    return cast(_F, _disable_dynamo(function))


#: Switches gradients on or off, for a tenth of the cost of `torch.no_grad`.
set_grad_enabled = _private("torch._C._set_grad_enabled")


def optimizer_step(step: _F) -> _F:
    """Wrap an optimizer's `step` as torch would, but skip the wrapper while it has nothing to do.

    It runs the hooks and tells the profiler, which costs as much as a small model's update.
    """
    observed = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        watched = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_pre_hooks
            or _global_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )
        return (observed if watched else step)(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(_F, wrapper)


def is_recording() -> bool:
    """Tell whether a tracer or a transform is watching operators, and so would miss a kernel."""
    return _dispatch_modes() > 0 or _transforms_active() or _tracing_state() is not None


def is_compiling() -> bool:
    """Tell whether the compiler is at work. In torch 2.11 its own flag misses Dynamo's tracing."""
    return torch.compiler.is_compiling() or _compile_context() is not None


def is_exporting() -> bool:
    """Like `torch.compiler.is_exporting`, which torch 2.11 takes for true in any compiled code."""
    return torch.compiler._is_exporting_flag


def make_compiler_check_classes() -> None:
    """Have compiled code notice when a parameter's class changes, as it does under the guard.

    Before 2.13, Dynamo skips its checks of a module's parameters while the module holds the same
    objects. So code compiled for a table without the guard would read rows that are behind.
    """
    if torch.__version__ < "2.13":  # It compares as a version.
        from torch._dynamo import config, reset_code_caches

        if config.skip_tensor_guards_with_matching_dict_tags:
            config.skip_tensor_guards_with_matching_dict_tags = False
            reset_code_caches()


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor's operators are torch's own, unlike those of a DTensor, say."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def overrides_functions(cls: type[Tensor]) -> bool:
    """Tell whether a tensor class has a `__torch_function__` of its own."""
    hook: Any = cls.__torch_function__
    default: Any = Tensor.__torch_function__
    return hook is not _disabled_hook and getattr(hook, "__func__", hook) is not default.__func__


def resemblance(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments are like these, in one call of C.

    It compares class, dtype, device, layout, shape, strides, `requires_grad` and implicit negation.
    It also fails after a change of mode, such as autocast, and keeps no tensor alive.
    Only fast paths use it, so with a torch that lacks the means, it always fails.
    """
    try:
        guards = _private("torch._C._dynamo.guards.TensorGuards")
    except ImportError:
        return lambda *_: False
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [
        [None if size == 1 else step for size, step in zip(t.shape, t.stride(), strict=True)]
        for t in tensors
    ]
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def sparse_parts(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values of a COO tensor without coalescing it."""
    return _indices(sparse), _values(sparse)


def unchecked_sparse(
    indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool | None = None
) -> Tensor:
    """Make a COO tensor as `nn.Embedding` does. Whoever uses its indices must check them."""
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, check_invariants=False, is_coalesced=coalesced
    )


# Torch 2.11 warns once about unchecked tensors, even when they are asked for by name.
with warnings.catch_warnings(action="ignore"):
    unchecked_sparse(torch.zeros(1, 0, dtype=torch.int64), torch.zeros(0), (1,))


def extension_path() -> str:
    """Return the shared library through which torch's OpenMP runtime can be reached."""
    return torch._C.__file__
