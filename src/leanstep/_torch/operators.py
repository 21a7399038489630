"""Operators' schemas, and the operators and libraries that have no public name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._torch.names import private

_foreach_norm = private("torch._foreach_norm")

#: Multiplies each of a list of tensors by a 0-d one, in place and in one launch.
scale_all: Callable[[list[Tensor], Tensor], None] = private("torch._foreach_mul_")

#: The operator with which FSDP2 packs gradients, by namespace and name, and what it calls.
PACK_GRADIENTS, pack_gradients = ("fsdp", "chunk_cat"), private("torch._chunk_cat")


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return each tensor's Euclidean norm, in one launch."""
    return list(_foreach_norm(list(tensors), 2, dtype=dtype))


@functools.cache
def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """Return the position and name of each argument that an operator's schema says it writes."""
    arguments = enumerate(operator._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments that an operator was given, by their names in its schema."""
    return dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs


def extension_path() -> str:
    """Return the shared library through which torch's OpenMP runtime can be reached."""
    return torch._C.__file__
