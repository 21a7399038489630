"""Torch's own lookups, and compiled graphs, give sparse tensors. These hooks make them ours."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from leanstep import _shards, _torch
from leanstep._registry import SPARSIFIED
from leanstep._rows import as_sparse
from leanstep._tables.gradient import gradient_for, rows_of, rows_of_sparse
from leanstep._tables.wrapper import memory_of

_MARKS = (SPARSIFIED, _shards.ATTRIBUTE)


def _is_rows(grad: Tensor | None) -> bool:
    if grad is None or type(grad) is not Tensor or grad.requires_grad:
        return False
    return grad.is_sparse and grad.sparse_dim() == 1


@unserializable_hook
@_torch.never_compiled
def _wrap_after_accumulation(param: Tensor) -> None:
    grad: Any = param.grad
    if _is_rows(grad):
        param.grad = gradient_for(param, rows_of_sparse(grad))


def users_accumulation_hooks(param: Tensor) -> list[Any]:
    return [h for h in _torch.accumulation_hooks(param) if h is not _wrap_after_accumulation]


def wrap_sparse_gradients(param: Tensor) -> None:
    """See to it that a sparse tensor which reaches a parameter's `.grad` becomes a `Gradient`."""
    if param.is_leaf and _torch.can_learn(param) and not _wraps(param):
        _torch.add_accumulation_hook(param, _wrap_after_accumulation)


def _wraps(param: Tensor) -> bool:
    return _wrap_after_accumulation in _torch.accumulation_hooks(param)


def stop_wrapping_sparse_gradients(param: Tensor) -> None:
    hooks = getattr(param, _torch.HOOK_TABLES[1]) or {}
    for key in [key for key, hook in hooks.items() if hook is _wrap_after_accumulation]:
        del hooks[key]


def with_wrapped_gradient(param: Tensor, hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """Make a user's hook see a `Gradient`, even where torch hands it a sparse tensor."""
    marks = SimpleNamespace(**{k: v for k, v in vars(param).items() if k in _MARKS})

    @functools.wraps(hook)
    def wrapped(grad: Tensor) -> Any:
        if not _is_rows(grad):
            return hook(grad)
        ours = gradient_for(marks, rows_of_sparse(grad))
        result = hook(ours)
        result = ours if result is None else result
        if (rows := rows_of(result)) is None:
            return memory_of(result, "a hook").to_sparse(1)
        return as_sparse(*rows.joined(), grad.shape)

    return wrapped
