"""`leanstep.flush`."""

import torch
from torch import Tensor

from leanstep._tables import weight
from leanstep._tables.weight import Weight
from leanstep._torch import eager


@eager
def flush(target: torch.nn.Module | torch.optim.Optimizer | Tensor) -> None:
    """Bring every row of a model's tables up to date, and make them plain parameters again.

    No read needs this. Call it when training is over: a table with rows behind needs its moments,
    so it keeps them alive after its optimizer has gone. Training can also go on afterwards.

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
        if not isinstance(tensor, Weight):
            continue
        if not (tensor._table.storage.on_disk and tensor._table.state.is_in_use()):
            tensor._table.let_go_of_state()
            weight.make_plain(tensor)
