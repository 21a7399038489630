"""The one thing that optimizers need to know about a table that is spread over ranks."""

import weakref
from collections.abc import Callable

from torch import Tensor, nn

from leanstep._torch import sparse_parts, storage_of

_ATTRIBUTE = "_leanstep_all_gather"

_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def mark_as_shard(module: nn.Module, all_gather: Callable[[Tensor], Tensor]) -> None:
    """Declare a module's weight a shard of a table. `all_gather` stacks each shard's 0-d tensor."""
    setattr(module.weight, _ATTRIBUTE, all_gather)
    _modules.add(module)


def is_gradient_of_shard(sparse: Tensor) -> bool:
    grads = (param.grad for module in _modules for param in module.parameters())
    memory = (storage_of(sparse_parts(g)[1]) for g in grads if g is not None and g.is_sparse)
    return storage_of(sparse_parts(sparse)[1]) in memory


def is_shard(param: Tensor) -> bool:
    return _ATTRIBUTE in param.__dict__


def over_shards(param: Tensor, value: Tensor) -> Tensor:
    """Return a 1-d tensor of each shard's 0-d `value`. An ordinary parameter is its only shard."""
    return getattr(param, _ATTRIBUTE)(value) if is_shard(param) else value.reshape(1)
