"""The one thing that optimizers need to know about a table that is spread over ranks."""

from collections.abc import Callable

from torch import Tensor

_ATTRIBUTE = "_leanstep_all_gather"


def mark_as_shard(param: Tensor, all_gather: Callable[[Tensor], Tensor]) -> None:
    """Declare `param` one shard of a table. `all_gather` stacks every shard's 0-d tensor."""
    setattr(param, _ATTRIBUTE, all_gather)


def is_shard(param: Tensor) -> bool:
    return _ATTRIBUTE in param.__dict__


def over_shards(param: Tensor, value: Tensor) -> Tensor:
    """Return a 1-d tensor of each shard's 0-d `value`. An ordinary parameter is its only shard."""
    return getattr(param, _ATTRIBUTE)(value) if is_shard(param) else value.reshape(1)
