"""Two kernels that torch lacks for `sparse=True`, which `sparsify` sets.

The first optimizer, or `sparsify`, installs them for the whole process.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._torch import PACK_GRADIENTS, pack_gradients
from leanstep._warnings import warn_dense_cost


def _jagged_lookup_backward(grad: Tensor, ids: Tensor, *options: Any) -> Tensor:
    return torch.ops.aten.embedding_sparse_backward(grad.values(), ids.values(), *options)


def _pack_gradients(grads: Sequence[Tensor], dim: int, ranks: int, *, out: Tensor) -> None:
    warn_dense_cost(
        "FSDP2 sends whole tables and dense gradients, so sparse=True saves nothing under it. Use "
        "leanstep.distributed.ShardedEmbedding, or set sparse=False to accept the cost."
    )
    pack_gradients([grad.to_dense() for grad in grads], dim, ranks, out=out)


@functools.cache
def install() -> tuple[torch.library.Library, ...]:
    """Register the kernels. They last as long as the libraries, which the cache keeps."""
    aten, fsdp = (torch.library.Library(space, "IMPL") for space in ("aten", PACK_GRADIENTS[0]))
    aten.impl("embedding_sparse_backward", _jagged_lookup_backward, "AutogradNestedTensor")
    for key in ("SparseCPU", "SparseCUDA", "SparseMPS", "SparseXPU"):
        fsdp.impl(PACK_GRADIENTS[1], _pack_gradients, key)
    return aten, fsdp
