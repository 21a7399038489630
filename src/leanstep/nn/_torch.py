"""The private names of PyTorch's that dynamic tables need.

tests/dynamic fails when a new torch changes one of them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from leanstep._torch import current_backward
from leanstep.nn._callers import frames


def retains_graph() -> bool:
    """From within a backward pass, tell whether it can be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_ddp() -> bool:
    """Tell whether a DistributedDataParallel module is running its forward pass."""
    return DistributedDataParallel._get_active_ddp_module() is not None


def saving_hook() -> object:
    """Return the hook that packs saved tensors now, as a non-reentrant checkpoint's does."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks
    return (hooks(True) or [None])[0]


def is_recomputing() -> bool:
    """Tell whether activation checkpointing is repeating a call that had gradients on."""
    return current_backward() != -1 and saving_hook() is not None


def inside_function() -> bool:
    """Tell whether an autograd function, such as a reentrant checkpoint, turned gradients off.

    It turns forward-mode gradients off as well, which `no_grad` doesn't. A function that
    has no place in a graph, as under an outer `no_grad`, doesn't count.
    """
    is_on = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    if is_on or torch.is_inference_mode_enabled():
        return False
    contexts = [
        frame.f_locals.get(frame.f_code.co_varnames[0])
        for frame in frames()
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount
    ]
    nodes: list[Any] = [ctx for ctx in contexts if isinstance(ctx, BackwardCFunction)]
    return not nodes or any(node.next_functions for node in nodes)


def next_node() -> int:
    """Return the number that this thread's next node in the graph will get."""
    return torch._C._autograd._get_sequence_nr()


def running_node() -> int | None:
    """Return the number of the node that the backward pass is in, if it is in one."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def version_of(tensor: Tensor) -> int:
    """Count the writes to a tensor that autograd knows of."""
    return tensor._version
