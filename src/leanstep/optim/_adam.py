"""Adam and AdamW."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep._rules.adam import ADAM
from leanstep.optim._optimizer import Optimizer, options
from leanstep.optim._state_dict import MARKS, Group


class Adam(Optimizer):
    """`torch.optim.Adam`, with the same results from sparse gradients as from dense ones.

    At step `t`:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * (m / (1 - beta1^t)) / (sqrt(v / (1 - beta2^t)) + eps)

    A sparse step costs only the rows that it lists. With L2 `weight_decay`, the steps that a row
    misses are replayed, which takes a dense step's arithmetic but little of its memory traffic.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: Adds `weight_decay * p` to the gradient.
        amsgrad: Divide by the largest `v` so far.
        foreach: Accepted, and changes nothing.
        maximize: Climb the gradient.
        capturable: Must be false.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        decoupled_weight_decay: Decay the weights as `AdamW` does.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(3))
        >>> opt = leanstep.optim.Adam([p], lr=0.1)
        >>> for row in (0, 1):
        ...     opt.zero_grad()
        ...     leanstep.gather(p, torch.tensor([row])).sum().backward()
        ...     opt.step()
        >>> p.detach()  # Row 0 has kept moving, on its momentum.
        tensor([-0.1670, -0.0744,  0.0000])

    Source:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
    """

    _rule = ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW`, at the cost of the rows that a sparse gradient lists.

    Each step is `p = p * (1 - lr * weight_decay)`, and then `Adam`'s. Rows that a batch didn't
    touch get their decay and their momentum when they are next read.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: The rate at which weights shrink, per unit of learning rate.
        amsgrad: Divide by the largest second moment so far.
        maximize: Climb the gradient.
        foreach: Accepted, and changes nothing.
        capturable: Must be false.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
        >>> opt = leanstep.optim.AdamW(table.parameters(), lr=0.1, weight_decay=0.5)
        >>> for _ in range(2):
        ...     opt.zero_grad()
        ...     table(torch.tensor([0])).sum().backward()
        ...     opt.step()
        >>> table.weight.flatten().detach()  # The other rows have decayed, as in torch.
        tensor([0.7075, 0.9025, 0.9025])

    Source:
        Loshchilov and Hutter (2019), "Decoupled Weight Decay Regularization".
    """

    _group_marks = (*MARKS, "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, **options(locals()), decoupled_weight_decay=True)

    def _complete(self, saved: dict[str, Any], current: dict[str, Any]) -> Group:
        return super()._complete(saved | {"decoupled_weight_decay": True}, current)
