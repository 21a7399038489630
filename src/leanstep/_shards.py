"""The one thing that optimizers need to know about a table that is spread over ranks."""

from collections.abc import Callable

from torch import Tensor, nn

ATTRIBUTE = "_leanstep_all_gather"


def mark_as_shard(module: nn.Module, all_gather: Callable[[Tensor], Tensor]) -> None:
    """Declare a module's weight a shard of a table. `all_gather` stacks each shard's 0-d tensor."""
    setattr(module.weight, ATTRIBUTE, all_gather)


def is_shard(param: Tensor) -> bool:
    return ATTRIBUTE in param.__dict__


def over_shards(param: Tensor, value: Tensor) -> Tensor:
    """Return a 1-d tensor of each shard's 0-d `value`. An ordinary parameter is its only shard."""
    return getattr(param, ATTRIBUTE)(value) if is_shard(param) else value.reshape(1)
