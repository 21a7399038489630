"""The optimizers that are lazy by definition: they update only the rows that a gradient lists.

A dense gradient lists every row.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep._rules.adagrad import ROW_WISE_ADAGRAD
from leanstep._rules.lazy_adam import LAZY_ADAM, ROW_WISE_ADAM
from leanstep._rules.rule import Hyper
from leanstep._rules.smart_decay import SMART_DECAY_ADAM
from leanstep._rules.storm import STORM
from leanstep.optim._optimizer import Optimizer, options

Betas = tuple[float | Tensor, float | Tensor]


class SparseAdam(Optimizer):
    """`torch.optim.SparseAdam`, with its results and its state dict. It takes dense gradients too.

    At step `t`, for what the gradient lists:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g^2
        p = p - lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps)

    It differs from `Adam(lazy=True)` in adding `eps` before the bias correction.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        maximize: Climb the gradient.

    Example:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(3))
        >>> opt = leanstep.optim.SparseAdam([p], lr=0.1)
        >>> for row in (0, 1):
        ...     opt.zero_grad()
        ...     leanstep.gather(p, torch.tensor([row])).sum().backward()
        ...     opt.step()
        >>> p.detach()  # Row 0 stood still in the second step.
        tensor([-0.1000, -0.0744,  0.0000])

    Source:
        Kingma and Ba (2015), "Adam: A Method for Stochastic Optimization".
    """

    _rule = LAZY_ADAM
    _step_format = "int"
    _by_entry = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, options(locals()))


class SmartDecayAdam(Optimizer):
    """Caffe2's smart-decay Adam: a row makes up for the momentum that it missed when next updated.

    For a row that was last listed `k` steps ago:

        missed = m * (beta1 + beta1^2 + ... + beta1^(k-1))
        m = beta1^k * m + (1 - beta1) * g
        v = beta2^k * v + (1 - beta2) * g^2
        p = p - lr * (m + missed) / (sqrt(v) + eps)

    There is no bias correction, and reads in between see the row as it was left.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments. The first may be 0.
        eps: Added to the denominator.

    Example:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> opt = leanstep.optim.SmartDecayAdam([p], lr=0.1)
        >>> leanstep.gather(p, torch.tensor([1])).sum().backward()
        >>> opt.step()
        >>> p.detach(), opt.state[p]["last_seen"]
        (tensor([ 0.0000, -0.3162]), tensor([0, 1]))

    Source:
        Caffe2's SmartDecaySparseAdam operator.
    """

    _rule = SMART_DECAY_ADAM
    _step_format = "int"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, options(locals()))


class RowWiseAdam(Optimizer):
    """`SparseAdam` with one second moment a row, which nearly halves its state.

        v = beta2 * v + (1 - beta2) * mean(g^2 over the row)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.

    Example:
        >>> import torch, leanstep
        >>> table = torch.nn.Embedding(100, 16, sparse=True)
        >>> opt = leanstep.optim.RowWiseAdam(table.parameters())
        >>> table(torch.tensor([3, 7])).sum().backward()
        >>> opt.step()
        >>> opt.state[table.weight]["exp_avg_sq"].shape
        torch.Size([100])

    Source:
        Caffe2's RowWiseSparseAdam operator.
    """

    _rule = ROW_WISE_ADAM
    _step_format = "int"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, options(locals()))


class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row: the least state that an adaptive optimizer can have.

        sum = sum + mean(g^2 over the row)
        p = p - lr * g / (sqrt(sum) + eps)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        eps: Added to the denominator.

    Example:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2, 2))
        >>> p.grad = torch.tensor([[1.0, 7.0], [0.0, 0.0]])
        >>> leanstep.optim.RowWiseAdagrad([p], lr=1.0).step()
        >>> p.detach()
        tensor([[-0.2000, -1.4000],
                [ 0.0000,  0.0000]])

    Source:
        Caffe2's RowWiseSparseAdagrad operator.
    """

    _rule = ROW_WISE_ADAGRAD
    _step_format = "int"

    def __init__(self, params: ParamsT, lr: float | Tensor = 1e-2, eps: float = 1e-8) -> None:
        super().__init__(params, options(locals()))


class Storm(Optimizer):
    """Caffe2's Storm: momentum whose step size and decay follow the gradients seen so far.

    With one `S` for each parameter:

        S = S + sum(g^2)
        n = lr * (beta + S)^(-1/3)
        m = g + (1 - momentum * n^2) * (m - g)
        p = p - n * m

    `momentum * n^2` is not clamped: if it exceeds 2, `m` diverges. The published method also takes
    the gradient at the previous weights. This form doesn't, so it reduces no variance.

    Args:
        params: Parameters, named parameters or groups.
        lr: The scale of the step size.
        momentum: The scale of the weight that a new gradient gets.
        beta: Added to `S`.
        grad_sq_init: Where `S` starts.

    Example:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> leanstep.gather(p, torch.tensor([1])).sum().backward()
        >>> leanstep.optim.Storm([p]).step()
        >>> p.detach()
        tensor([ 0.0000, -0.0090])

    Source:
        Caffe2's Storm operator, after Cutkosky and Orabona (2019), "Momentum-Based Variance
        Reduction in Non-Convex SGD".
    """

    _rule = STORM
    _step_format = "int"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        momentum: float = 10.0,
        beta: float = 0.1,
        grad_sq_init: float = 0.01,
    ) -> None:
        super().__init__(params, options(locals()))

    def _check_together(self, h: Hyper) -> None:
        if h.beta + h.grad_sq_init == 0:
            raise ValueError(
                "Storm: beta and grad_sq_init are both 0, so a zero gradient would give an "
                "infinite step. Make one of them positive."
            )
