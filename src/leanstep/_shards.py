"""What optimizers need to know about a table that is spread over ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

ATTRIBUTE = "_leanstep_all_gather"
#: On a shard, and in a saved parameter group that has one: its rank, and of how many.
OWNER = "leanstep_shard"
_WHOLE_ROWS = "_leanstep_whole_rows"


def mark_as_shard(
    param: Tensor, all_gather: Callable[[Tensor], Tensor], owner: Sequence[int]
) -> None:
    """Declare a parameter a shard of a table. `all_gather` stacks each shard's 0-d tensor."""
    vars(param).update({ATTRIBUTE: all_gather, OWNER: owner})


def mark_as_cut(param: Tensor, rows: int) -> None:
    """Declare that a shard was once a whole table of so many rows."""
    vars(param)[_WHOLE_ROWS] = rows


def uncut_state(param: Tensor, state: Mapping[str, Any]) -> list[str]:
    """Name the pieces of a shard's state that are from when its table was whole."""
    rows = getattr(param, _WHOLE_ROWS, None)
    if rows is None or rows == len(param):
        return []
    return [k for k, v in state.items() if isinstance(v, Tensor) and v.shape[:1] == (rows,)]


def cut_state(states: Mapping[Any, dict[str, Any]]) -> None:
    """Keep only this rank's rows of those pieces, in an optimizer's `state`."""
    for param, state in states.items():
        for name in uncut_state(param, state):
            rank, ranks = vars(param)[OWNER]
            state[name] = state[name][rank::ranks].clone(memory_format=torch.contiguous_format)


def is_shard(param: Tensor) -> bool:
    return ATTRIBUTE in param.__dict__


def over_shards(param: Tensor, value: Tensor) -> Tensor:
    """Return a 1-d tensor of each shard's 0-d `value`. An ordinary parameter is its only shard."""
    return getattr(param, ATTRIBUTE)(value) if is_shard(param) else value.reshape(1)


def owner_of(group: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    """Return the entry that says whose shards a parameter group holds, if it holds any."""
    return next(({OWNER: vars(p)[OWNER]} for p in group["params"] if OWNER in vars(p)), {})


def check_owner(caller: str, saved: Sequence[int] | None, group: Mapping[str, Any]) -> None:
    """Refuse state that was `saved` for other shards than a parameter group's."""
    own = owner_of(group).get(OWNER, (0, 1))
    if saved is not None and tuple(saved) != own:
        raise ValueError(
            f"{caller}: the state is that of the shards of rank {saved[0]} of {saved[1]}, but "
            f"this is rank {own[0]} of {own[1]}. Save and load each rank's own, or use "
            "leanstep.save and load, which work at any number of ranks. Nothing was changed."
        )
