"""Kernels that torch lacks, so that what works with dense gradients works with sparse ones.

Each gives what the dense gradient would. Only the norm ever replaces a kernel of torch's.
The first optimizer, or `sparsify`, installs them for the whole process.
"""

import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep import _backends, _shards
from leanstep._backends.base import working_dtype
from leanstep._tables.guard import metadata
from leanstep._torch import (
    PACK_GRADIENTS,
    has_kernel,
    map_tensors,
    pack_gradients,
    sparse_parts,
    storage_of,
    storage_users,
    unchecked_sparse,
    unguarded,
    wrapper_tensor,
)
from leanstep._warnings import warn_dense_cost


def _summed(caller: str, sparse: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices without duplicates, and their values. Sums are in the working dtype."""
    if sparse.is_coalesced():
        return sparse_parts(sparse)
    if sparse.sparse_dim() == 1 and sparse.is_floating_point() and sparse.numel():
        ((ids, values),) = _backends.coalesce(caller, [sparse])
        return ids[None], values
    return sparse_parts(sparse.to(working_dtype(sparse.dtype)).coalesce())


def _vector_norm(
    sparse: Tensor,
    order: float = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if dim and sorted(d + sparse.dim() * (d < 0) for d in dim) != list(range(sparse.dim())):
        raise NotImplementedError(
            f"linalg.vector_norm: a sparse tensor has no norm along dim={dim}. Use .to_dense()."
        )
    if _shards.is_gradient_of_shard(sparse):
        raise NotImplementedError(
            "linalg.vector_norm: this is the gradient of one rank's shard of a table, so its norm "
            "is not the table's. Use leanstep.optim.clip_grad_norm_, which adds up the shards."
        )
    values = _summed("linalg.vector_norm", sparse)[1]
    if values.numel() < sparse.numel() and (order < 0 or not values.numel()):
        values = values.new_zeros(1)  # for the absent elements, which a negative order notices
    dtype = dtype or sparse.dtype
    norm = torch.linalg.vector_norm(values, order, dtype=working_dtype(dtype))
    return norm.to(dtype.to_real()).reshape((1,) * sparse.dim() * keepdim)


def _is_own(part: Tensor) -> bool:
    """Tell, inside a kernel, whether a sparse tensor's part has its memory to itself."""
    handle = part.untyped_storage()  # Torch keeps this once it is made, and counts it as a user.
    return part.is_contiguous() and handle.resizable() and storage_users(storage_of(part)) <= 2


def _clamp_(sparse: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    if not ((low is None or low <= 0) and (high is None or high >= 0)):
        raise NotImplementedError(
            f"clamp_: the range [{low}, {high}] leaves out 0, so the result would not be sparse. "
            "Use .to_dense()."
        )
    old_indices, old_values = parts = sparse_parts(sparse)
    editable = all(map(_is_own, parts))
    indices, values = _summed("clamp_", sparse)
    values, ordered = values.clamp(low, high).to(sparse.dtype), sparse.is_coalesced()
    if not editable:  # Another gradient may have the same values, or the caller the same ids.
        return sparse.copy_(unchecked_sparse(indices.clone(), values, sparse.shape, ordered))
    # In `grad.data.clamp_()`, only the parts are the gradient's own.
    old_indices[:, : len(values)] = indices.clone()
    old_values[: len(values)], old_values[len(values) :] = values, 0
    return sparse


def _clamp_max_(sparse: Tensor, high: float) -> Tensor:
    return _clamp_(sparse, None, high)


# `isfinite` has no kernel to add. Torch computes it as `(x == x) * (x.abs() != inf)`.


def _equal(sparse: Tensor, other: Tensor) -> Tensor:
    if other is not sparse:
        raise NotImplementedError("eq: a sparse tensor can't be compared. Use .to_dense().")
    return _mask(sparse, lambda values: values == values)


def _unequal(sparse: Tensor, number: float) -> Tensor:
    if number != math.inf:
        raise NotImplementedError("ne: a sparse tensor can't be compared. Use .to_dense().")
    return _mask(sparse, lambda values: values != number)


def _mask(sparse: Tensor, test: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a test that zero passes. Only if an element fails it is any dense memory needed."""
    indices, values = _summed("isfinite", sparse)
    if (passed := test(values)).all():
        return _UniformMask(sparse, True)
    return ~unchecked_sparse(indices, ~passed, sparse.shape).to_dense()


class _UniformMask(Tensor):
    """A dense mask of one value, which gets its memory only when that is needed.

    An expanded tensor would need none either, but `all` would still visit each of its elements.
    """

    _value: bool
    _dense: Tensor | None

    def __new__(cls, like: Tensor, value: bool) -> "_UniformMask":
        self = wrapper_tensor(cls, like.shape, dtype=torch.bool, device=like.device)
        self._value, self._dense = value, None
        return self

    def _in_memory(self) -> Tensor:
        if self._dense is None:
            self._dense = torch.full(self.shape, self._value, device=self.device)
        return self._dense

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in metadata.FREE:
            with unguarded():
                return func(*args, **kwargs or {})
        if len(args) == 1 and not kwargs and isinstance(self := args[0], cls):
            if self._dense is None and func in _NEGATIONS:
                return cls(self, not self._value)
            if self._dense is None and func in _VERDICTS and self.numel():
                return torch.tensor(self._value, device=self.device)
            if self._dense is None and func in _COUNTS:
                return torch.tensor(self._value * self.numel(), device=self.device)
        args, kwargs = map_tensors(cls, cls._in_memory, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        uniform = all(type(mask) is cls and mask._dense is None for mask in args)
        if func is torch.ops.aten.mul.Tensor and uniform and args[0].shape == args[1].shape:
            return cls(args[0], args[0]._value and args[1]._value)
        args, kwargs = map_tensors(cls, cls._in_memory, (args, kwargs or {}))
        return func(*args, **kwargs)


_NEGATIONS = (Tensor.__invert__, Tensor.logical_not, torch.logical_not)
_VERDICTS = (Tensor.all, torch.all, Tensor.any, torch.any)
_COUNTS = (Tensor.sum, torch.sum, Tensor.count_nonzero, torch.count_nonzero)


def _jagged_lookup_backward(grad: Tensor, ids: Tensor, *options: Any) -> Tensor:
    return torch.ops.aten.embedding_sparse_backward(grad.values(), ids.values(), *options)


def _pack_gradients(grads: Sequence[Tensor], dim: int, ranks: int, *, out: Tensor) -> None:
    warn_dense_cost(
        "FSDP2 sends whole tables and dense gradients, so sparse=True saves nothing under it. Use "
        "leanstep.distributed.ShardedEmbedding, or set sparse=False to accept the cost."
    )
    pack_gradients([grad.to_dense() for grad in grads], dim, ranks, out=out)


_SPARSE = ("SparseCPU", "SparseCUDA", "SparseMPS", "SparseXPU")

#: By an operator's namespace and name: its kernel, and the dispatch keys that it serves.
_KERNELS: dict[tuple[str, str], tuple[Callable[..., Any], tuple[str, ...]]] = {
    ("aten", "linalg_vector_norm"): (_vector_norm, _SPARSE),
    ("aten", "clamp_"): (_clamp_, _SPARSE),
    ("aten", "clamp_min_"): (_clamp_, _SPARSE),
    ("aten", "clamp_max_"): (_clamp_max_, _SPARSE),
    ("aten", "eq.Tensor"): (_equal, _SPARSE),
    ("aten", "ne.Scalar"): (_unequal, _SPARSE),
    ("aten", "embedding_sparse_backward"): (_jagged_lookup_backward, ("AutogradNestedTensor",)),
    PACK_GRADIENTS: (_pack_gradients, _SPARSE),
}


def _needs_our_kernel(operator: str, key: str) -> bool:
    # Torch 2.14 has a sparse norm. It sums a row's duplicates in half precision, leaves out the
    # absent elements, and takes one rank's shard for the whole table.
    if operator == "aten::linalg_vector_norm":
        return True
    try:
        return not has_kernel(operator, key)
    except RuntimeError:  # FSDP2 defines its operators when it is imported, which may be later.
        return True


@functools.cache
def install() -> dict[str, torch.library.Library]:
    """Register the kernels. They last as long as the libraries, which the cache keeps."""
    spaces = {space for space, _ in _KERNELS}
    libraries = {space: torch.library.Library(space, "IMPL") for space in spaces}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (space, name), (kernel, keys) in _KERNELS.items():
            for key in keys:
                if _needs_our_kernel(f"{space}::{name}", key):
                    libraries[space].impl(name, kernel, key, allow_override=True)
    return libraries
