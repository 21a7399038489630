"""Every private name of PyTorch's that this package needs. Tests in tests/qat pin each."""

import inspect
from collections.abc import Container, Iterator
from types import CodeType
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import checkpoint

__all__ = [
    "BatchNorm",
    "checkpointed_functions",
    "in_backward",
    "synchronising_group",
    "version",
]

_REENTRANT = checkpoint.CheckpointFunction.forward.__code__
_CHECKPOINT_FILE = _REENTRANT.co_filename


def in_backward() -> bool:
    """Tell whether autograd is running us, as it does when it recomputes a checkpoint."""
    return torch._C._current_graph_task_id() != -1


def version(x: torch.Tensor) -> int:
    """Count the writes to a tensor, those made through any view of it included."""
    return 0 if x.is_inference() else x._version


def synchronising_group() -> Any:
    """Return the process group of the DDP pass under way, if all its ranks are sure to be in it."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or not ddp.require_backward_grad_sync or ddp._join_config.enable:
        return None
    return ddp.process_group


def checkpointed_functions(depth: int, until: Container[CodeType]) -> Iterator[tuple[object, str]]:
    """Yield, as (object, attribute), the function that each enclosing checkpoint will run again.

    `torch.utils.checkpoint` restores autocast and the random state for its second pass, but has
    no way to register more. The search starts `depth` calls above the caller, and ends at the
    first frame whose code is in `until`.
    """
    frame = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame and frame.f_back
    while frame is not None and frame.f_code not in until:
        if frame.f_code is _REENTRANT:
            yield frame.f_locals["ctx"], "run_function"
        elif frame.f_code.co_filename == _CHECKPOINT_FILE and "gen" in frame.f_locals:
            region = frame.f_locals["gen"].gi_frame.f_locals.get("new_frame")
            if region is not None:
                yield region, "recompute_fn"
        frame = frame.f_back
