"""Parameters that FSDP2 or tensor parallelism has spread over ranks, as `DTensor`s.

Their state is `DTensor`s too, as torch's checkpoints expect, but each rank steps its local part.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leanstep._torch import is_ordinary, local_part

# Importing it is slow, and whoever has a DTensor has done so.
_MODULE = "torch.distributed.tensor"


def is_dtensor(tensor: Tensor) -> bool:
    module = None if is_ordinary(tensor) else sys.modules.get(_MODULE)
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a tensor, which is all of an ordinary one."""
    return local_part(tensor) if is_dtensor(tensor) else tensor


def has_whole_rows(param: Any) -> bool:
    """Tell whether no row of a parameter is cut between ranks."""
    return not is_dtensor(param) or _placements(param, 1) == param.placements


def _placements(param: Any, dimensions: int) -> tuple[Any, ...]:
    """Say how to spread a tensor that has only the parameter's leading dimensions."""
    whole = sys.modules[_MODULE].Replicate()
    return tuple(
        p if getattr(p, "dim", 0) < max(dimensions, 1) else whole for p in param.placements
    )


def lies_like(param: Any, tensor: Any) -> bool:
    """Tell whether a parameter's gradient or state is spread as the parameter is."""
    if not is_dtensor(param) or not is_dtensor(tensor):
        return is_dtensor(param) == is_dtensor(tensor)
    spread = (param.device_mesh, _placements(param, tensor.dim()))
    return (tensor.device_mesh, tensor.placements) == spread


def spread_like(param: Any, tensor: Any) -> Tensor:
    """Return a gradient or state spread as its parameter is. All ranks must call this together."""
    if lies_like(param, tensor):
        return tensor
    if not is_dtensor(param):
        return tensor.full_tensor()
    mesh, placements = param.device_mesh, _placements(param, tensor.dim())
    if is_dtensor(tensor):
        return tensor.redistribute(mesh, placements)
    return sys.modules[_MODULE].distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def from_local(param: Any, part: Tensor, shape: Sequence[int]) -> Tensor:
    """Wrap this rank's part of some state, whose whole has the given shape."""
    if not is_dtensor(param):
        return part
    return sys.modules[_MODULE].DTensor.from_local(
        part,
        param.device_mesh,
        _placements(param, part.dim()),
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


def over_parts(params: Sequence[Any], values: Sequence[Tensor]) -> list[Tensor]:
    """Given a 0-d value for this rank's part of each DTensor, return a vector of every part's.

    Replicas of a part count once. Parameters that are spread alike share one collective.
    """
    alike: dict[Any, list[int]] = {}
    for number, param in enumerate(params):
        cuts = tuple(not placement.is_replicate() for placement in param.placements)
        alike.setdefault((param.device_mesh, cuts), []).append(number)
    gathered = list(values)
    for (mesh, cuts), numbers in alike.items():
        module, own = sys.modules[_MODULE], torch.stack([values[i] for i in numbers])
        placements = [module.Shard(0) if cut else module.Replicate() for cut in cuts]
        whole = module.DTensor.from_local(own[None], mesh, placements).full_tensor().to(own.device)
        for number, column in zip(numbers, whole.unbind(1), strict=True):
            gathered[number] = column
    return gathered
