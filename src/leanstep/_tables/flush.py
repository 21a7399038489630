"""`leanstep.flush`."""

import torch
from torch import Tensor

from leanstep._tables import guard
from leanstep._torch import eager


@eager
def flush(target: torch.nn.Module | torch.optim.Optimizer | Tensor) -> None:
    """Bring every row of a model's tables up to date in memory, and take their guards off.

    Reads through torch do this by themselves. Call it before one that leanstep can't see, such as
    `torch.tensor(weight)`, and when training is over: a table with rows behind needs its moments,
    so it keeps them alive after its optimizer has gone.

    Args:
        target: A module, an optimizer or a single tensor.

    Examples:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding(100, 4, sparse=True)
        >>> opt = leanstep.optim.AdamW(table.parameters())
        >>> table(torch.tensor([3])).sum().backward()
        >>> opt.step()
        >>> leanstep.flush(table)
        >>> type(table.weight)
        <class 'torch.nn.parameter.Parameter'>
    """
    if isinstance(target, torch.nn.Module):
        tensors = [*target.parameters(), *target.buffers()]
    elif isinstance(target, torch.optim.Optimizer):
        tensors = [param for group in target.param_groups for param in group["params"]]
    elif isinstance(target, Tensor):
        tensors = [target]
    else:
        raise TypeError(
            f"flush: got a {type(target).__name__}. Pass a module, an optimizer or a tensor."
        )
    for tensor in tensors:
        guard.release(tensor)
