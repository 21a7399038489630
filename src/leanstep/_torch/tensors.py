"""A tensor's storage, its holders and its parts."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from leanstep._torch.names import private

_storage_address = private("torch._C._storage_address")
_indices, _values = private("torch.Tensor._indices"), private("torch.Tensor._values")

#: Tells whether a tensor has a storage. A sparse one doesn't, nor one that `vmap` has batched.
has_storage: Callable[[Tensor], bool] = private("torch._C._has_storage")

#: Counts the tensors that share a storage, given `storage_of` one. A `torch.Storage` counts too.
storage_users: Callable[[int], int] = private("torch._C._storage_Use_Count")

#: Counts a tensor's holders: its Python object, its views, autograd's nodes and other C++ code.
tensor_users: Callable[[Tensor], int] = private("torch.Tensor._use_count")

#: Tells whether a tensor is all zeros, and has no memory.
is_implicit_zero: Callable[[Tensor], bool] = private("torch.Tensor._is_zerotensor")

#: Returns a tensor's address, and unlike `data_ptr` leaves a lazy copy lazy.
read_only_address: Callable[[Tensor], int] = private("torch.Tensor.const_data_ptr")

#: Returns a copy that gets memory of its own only once it, or the original, is written.
lazy_copy: Callable[[Tensor], Tensor] = private("torch._lazy_clone")

#: Returns this rank's part of a DTensor. The public `to_local` goes through autograd.
local_part: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor, those made through any view of it included."""
    return 0 if tensor.is_inference() else tensor._version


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


def resemblance(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Return a check that its arguments are like these, in one call of C.

    It compares class, dtype, device, layout, shape, strides, `requires_grad` and implicit negation.
    It also fails after a change of mode, such as autocast, and keeps no tensor alive.
    Only fast paths use it, so with a torch that lacks the means, it always fails.
    """
    try:
        guards = private("torch._C._dynamo.guards.TensorGuards")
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
