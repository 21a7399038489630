"""Keeps `torch.distributed.checkpoint` and `nn.init` from taking a shard for a whole table."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from leanstep._frames import frames
from leanstep._torch.modes import no_torch_function

#: What `checkpoint_wrapper` adds to the names of modules, but not to the keys of a state dict.
CHECKPOINT_WRAPPER = "_checkpoint_wrapped_module."


class _NoReplica:
    """What torch.distributed.checkpoint refuses, and what is pickled as a plain value.

    One goes in a state dict beside a shard, which would otherwise be taken for a replica.
    """

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise TypeError(
            "torch.distributed.checkpoint would take a sharded table's `weight` or state for a "
            "replica, and keep only one rank's rows. Use leanstep.save and load."
        )

    __create_chunk_list__ = __create_write_items__


class OwnerMark(_NoReplica, torch.Tensor):
    """For a module's state dict, which holds only tensors."""

    __torch_function__ = no_torch_function

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> "OwnerMark":
        return self.clone().as_subclass(OwnerMark)


class OwnerPair(_NoReplica, tuple[int, ...]):
    """For an optimizer's parameter groups, which programs compare and print."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return torch.Size, (tuple(self),)  # `weights_only` loading can't call `tuple`.

    def __deepcopy__(self, memo: Any) -> "OwnerPair":
        return self


def fans_being_used(tensor: Tensor) -> tuple[int, ...]:
    """If `nn.init` is filling a tensor now, return the dimensions whose sizes set the scale."""
    for frame in frames():
        name = frame.f_code.co_name
        is_init = frame.f_globals is vars(nn.init) and name.startswith(("xavier_", "kaiming_"))
        if is_init and frame.f_locals["tensor"] is tensor:
            mode = frame.f_locals.get("mode", "").lower()
            return {"fan_in": (1,), "fan_out": (0,)}.get(mode, (0, 1))
    return ()
