"""The private names of PyTorch's that dynamic tables need.

tests/dynamic fails when a new torch changes one of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from leanstep._torch import current_backward


def retains_graph() -> bool:
    """From within a backward pass, tell whether it can be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_ddp() -> bool:
    """Tell whether a DistributedDataParallel module is running its forward pass."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def is_recomputing() -> bool:
    """Tell whether activation checkpointing is repeating a call that had gradients on."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
    return current_backward() != -1 and hooks(True) is not None


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor that autograd knows of."""
    return tensor._version
