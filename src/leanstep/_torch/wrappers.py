"""What it takes to make a tensor that has no memory. See `_tables/wrapper.py`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from leanstep._torch.names import private

#: Wrappers carry this dispatch key, so that a few operators reach us before autograd does. Torch
#: sets it aside for a library outside its core, and has no kernel of its own for it.
WRAPPER_KEY = "DeferredInit"
WRAPPER_KEYS = torch._C.DispatchKeySet(_key := private("torch._C._dispatch_key_parse")(WRAPPER_KEY))

#: A context in which operators pass that key by.
past_wrapper_key = functools.partial(private("torch._C._ExcludeDispatchKeyGuard"), WRAPPER_KEYS)

#: Makes a tensor of a given class and shape whose storage is empty.
make_wrapper = private("torch.Tensor._make_wrapper_subclass")

#: As a storage's size, this makes C++ that asks for the size raise. `torch.jit.save` would
#: otherwise read from the null address.
NO_SIZE = 1 - 2**63

#: Makes C++ that asks for a tensor's address raise.
forbid_address: Callable[[Tensor], None] = private("torch._C._set_throw_on_mutable_data_ptr")

#: Gives the first tensor the storage of the second, and changes nothing else.
share_storage: Callable[[Tensor, Tensor], None] = private("torch._functionalize_unsafe_set")

#: Exchanges all that C++ knows of two tensors. Their classes and attributes stay.
swap_contents: Callable[[Tensor, Tensor], None] = private("torch._C._swap_tensor_impl")

#: The attribute by which `isinstance(tensor, nn.Parameter)` holds for any class of tensor.
IS_PARAMETER = "_is_param"

#: A context in which operators take a wrapper for an ordinary tensor.
past_wrappers = private("torch._C._DisableTorchDispatch")

# The operators that take functions, such as `torch.cond`, and the kernel that just calls those.
_CONTROL_FLOW = [
    [private(f"torch._higher_order_ops.{name}:{name}_{part}") for part in parts]
    for name, parts in (("cond", ("op", "op_dense")), ("while_loop", ("op", "dense")))
]


def allow_in_control_flow(wrapper: type[Tensor]) -> None:
    """Let tensors of a wrapper class be operands of `torch.cond` and `torch.while_loop`."""
    for control_flow, kernel in _CONTROL_FLOW:
        control_flow.fallthrough(_key)
        control_flow.py_impl(wrapper)(kernel)
