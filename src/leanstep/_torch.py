"""Every private name of PyTorch's that the engine needs, in one place.

tests/test_torch_internals.py fails when a new torch changes one of them.
"""

import contextlib
import functools
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_exporting as is_exporting
from torch.optim.optimizer import Optimizer
from torch.overrides import has_torch_function_unary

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
_storage_address = _private("torch._C._storage_address")
_indices, _values = _private("torch.Tensor._indices"), _private("torch.Tensor._values")
_foreach_norm = _private("torch._foreach_norm")

#: A context in which tensor subclasses' `__torch_function__` is skipped.
without_overrides = _private("torch._C.DisableTorchFunctionSubclass")

#: A context that undoes that one.
with_overrides = _private("torch._C._EnableTorchFunction")

#: The `__torch_function__` of a class that doesn't want one.
no_torch_function = _private("torch._C._disabled_torch_function_impl")

#: Tells whether a tensor has a storage. A sparse one doesn't, nor one that `vmap` has batched.
has_storage: Callable[[Tensor], bool] = _private("torch._C._has_storage")

#: Tells whether `torch.jit.trace` is at work.
is_jit_tracing: Callable[[], bool] = _private("torch._C._is_tracing")

#: A context in which operators run for real, whatever tracer or fake mode is active.
untraced = _private("torch.utils._python_dispatch._disable_current_modes")

#: Counts the tensors that share a storage, given `storage_of` one. A `torch.Storage` counts too.
storage_users: Callable[[int], int] = _private("torch._C._storage_Use_Count")

#: Counts a tensor's holders: its Python object, its views, autograd's nodes and other C++ code.
tensor_users: Callable[[Tensor], int] = _private("torch.Tensor._use_count")

#: Tells whether a tensor is all zeros, and has no memory.
is_implicit_zero: Callable[[Tensor], bool] = _private("torch.Tensor._is_zerotensor")

#: Returns a tensor's address, and unlike `data_ptr` leaves a lazy copy lazy.
read_only_address: Callable[[Tensor], int] = _private("torch.Tensor.const_data_ptr")

#: Returns a copy that gets memory of its own only once it, or the original, is written.
lazy_copy: Callable[[Tensor], Tensor] = _private("torch._lazy_clone")

#: Returns a number that names the backward pass that this thread is in.
current_backward: Callable[[], int] = _private("torch._C._current_graph_task_id")

#: Multiplies each of a list of tensors by a 0-d one, in place and in one launch.
scale_all: Callable[[list[Tensor], Tensor], None] = _private("torch._foreach_mul_")

#: Returns this rank's part of a DTensor. The public `to_local` goes through autograd.
local_part: Callable[[Tensor], Tensor] = operator.attrgetter("_local_tensor")

#: The operator with which FSDP2 packs gradients, by namespace and name, and what it calls.
PACK_GRADIENTS, pack_gradients = ("fsdp", "chunk_cat"), _private("torch._chunk_cat")


def storage_of(tensor: Tensor) -> int:
    """Return a number that names a tensor's storage, or 0 if it has none."""
    return _storage_address(tensor) if has_storage(tensor) else 0


def owns_its_memory(tensor: Tensor) -> bool:
    """Tell whether a storage has a plain allocation, rather than one that it was merely shown.

    Torch copies lazily only the first kind. Asking for the address afterwards undoes the sharing.
    """
    try:
        lazy_copy(tensor.detach())
    except RuntimeError:
        return False
    return bool(tensor.data_ptr())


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
    return _dispatch_modes() > 0 or _transforms_active() or is_jit_tracing()


def is_observed() -> bool:
    """Tell whether a compiler, a tracer or a mode is watching, and so needs torch's operators."""
    return torch.compiler.is_compiling() or has_torch_function_unary(None) or is_recording()


def is_compiling() -> bool:
    """Tell whether the compiler or the exporter is at work. Torch's flag misses some of it."""
    return torch.compiler.is_compiling() or is_exporting() or is_in_dynamo()


def is_in_dynamo() -> bool:
    """Tell whether Dynamo, or its back end, is compiling a function on this thread."""
    return _compile_context() is not None


def is_ordinary(tensor: Tensor) -> bool:
    """Tell whether a tensor's operators are torch's own, unlike those of a DTensor, say."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def overrides_functions(cls: type[Tensor]) -> bool:
    """Tell whether a tensor class has a `__torch_function__` of its own."""
    hook: Any = cls.__torch_function__
    default: Any = Tensor.__torch_function__
    return hook is not no_torch_function and getattr(hook, "__func__", hook) is not default.__func__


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


def extension_path() -> str:
    """Return the shared library through which torch's OpenMP runtime can be reached."""
    return torch._C.__file__


# Wrapper tensors, which have no memory. See `_tables/wrapper.py`.

#: Wrappers carry this dispatch key, so that a few operators reach us before autograd does. Torch
#: sets it aside for a library outside its core, and has no kernel of its own for it.
WRAPPER_KEY = "DeferredInit"
WRAPPER_KEYS = torch._C.DispatchKeySet(
    _key := _private("torch._C._dispatch_key_parse")(WRAPPER_KEY)
)

#: A context in which operators pass that key by.
past_wrapper_key = functools.partial(_private("torch._C._ExcludeDispatchKeyGuard"), WRAPPER_KEYS)

#: Makes a tensor of a given class and shape whose storage is empty.
make_wrapper = _private("torch.Tensor._make_wrapper_subclass")

#: As a storage's size, this makes C++ that asks for the size raise. `torch.jit.save` would
#: otherwise read from the null address.
NO_SIZE = 1 - 2**63

#: Makes C++ that asks for a tensor's address raise.
forbid_address: Callable[[Tensor], None] = _private("torch._C._set_throw_on_mutable_data_ptr")

#: Gives the first tensor the storage of the second, and changes nothing else.
share_storage: Callable[[Tensor, Tensor], None] = _private("torch._functionalize_unsafe_set")

#: Exchanges all that C++ knows of two tensors. Their classes and attributes stay.
swap_contents: Callable[[Tensor, Tensor], None] = _private("torch._C._swap_tensor_impl")

#: The attributes that hold a tensor's hooks. Setting one registers its hooks with C++.
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")

#: The attribute by which `isinstance(tensor, nn.Parameter)` holds for any class of tensor.
IS_PARAMETER = "_is_param"


#: A context in which operators take a wrapper for an ordinary tensor.
past_wrappers = _private("torch._C._DisableTorchDispatch")

# The operators that take functions, such as `torch.cond`, and the kernel that just calls those.
_CONTROL_FLOW = [
    [_private(f"torch._higher_order_ops.{name}:{name}_{part}") for part in parts]
    for name, parts in (("cond", ("op", "op_dense")), ("while_loop", ("op", "dense")))
]


def allow_in_control_flow(wrapper: type[Tensor]) -> None:
    """Let tensors of a wrapper class be operands of `torch.cond` and `torch.while_loop`."""
    for control_flow, kernel in _CONTROL_FLOW:
        control_flow.fallthrough(_key)
        control_flow.py_impl(wrapper)(kernel)


def never_compiled(function: _F) -> _F:
    """Keep Dynamo out of a function that C++ calls, and all that it calls, at no cost per call."""
    frames = _private("torch._C._dynamo.eval_frame")
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def accumulation_hooks(param: Tensor) -> list[Any]:
    """Return the hooks that run once a gradient has been added to a parameter's `.grad`."""
    hooks: Any = param._post_accumulate_grad_hooks
    return list(hooks.values()) if hooks else []


def has_hooks(node: Any) -> bool:
    """Tell whether a node of the autograd graph has a hook that was written in Python."""
    with node.register_hook(print) as after, node.register_prehook(print) as before:
        return len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator's schema says it writes."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that an operator was given, by their names in its schema."""
    return dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs


def unsupported_in_graph(operator: Any) -> Exception:
    """Return the error on which Dynamo breaks its graph, and leaves an operator to run eagerly."""
    return _private("torch._subclasses.fake_tensor.UnsupportedOperatorException")(operator)


@contextlib.contextmanager
def untraced_by_jit() -> Iterator[None]:
    """Keep operators out of what `torch.jit.trace` is recording."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def expected_shape(ctx: Any) -> torch.Size:
    """From a backward pass, return the shape that autograd demands of the first gradient."""
    node, number = ctx.next_functions[0]
    return torch.Size(node._input_metadata[number].shape)
