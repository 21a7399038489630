"""The optimizers that are lazy by definition: they update only the rows that a gradient lists.

A dense gradient lists every row. Only the row-wise optimizers' weight decay reaches the others.
"""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep._rules.adagrad import ROW_WISE_ADAGRAD
from leanstep._rules.ftrl import FTRL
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
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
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
        *,
        state_bits: int = 32,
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
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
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
        *,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))


class RowWiseAdam(Optimizer):
    """`SparseAdam` with one second moment a row, which nearly halves its state.

        v = beta2 * v + (1 - beta2) * mean(g^2 over the row)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The decay rates of the two moments. If the first is 0, no momentum is kept, and the
            state is 4 bytes a row.
        eps: Added to the denominator.
        weight_decay: The rate at which every row shrinks on every step, per unit of learning rate.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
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
    _newer_options = ("state_bits", "weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))


class RowWiseAdagrad(Optimizer):
    """Adagrad with one accumulator a row: the least state that an adaptive optimizer can have.

        sum = sum + mean(g^2 over the row)
        p = p * (1 - lr * weight_decay) - lr * g / (sqrt(sum) + eps)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        eps: Added to the denominator.
        weight_decay: The rate at which every row shrinks on every step, per unit of learning rate.

    Examples:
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
    _newer_options = ("weight_decay",)
    _step_format = "int"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, options(locals()))


class Ftrl(Optimizer):
    """FTRL-Proximal: Adagrad's step sizes, with an L1 penalty that makes weights exactly zero.

    For what the gradient lists:

        z = z + g - (sqrt(n + g^2) - sqrt(n)) / lr * p
        n = n + g^2
        p = 0 if |z| <= l1 else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    A weight is a function of `z` and `n`, so a row's first update all but replaces its initial
    value. That suits linear models and wide parts, whose weights start at zero. Weights also
    scale with `lr`, so keep that constant: `n` already slows each weight down.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate. While it is 0, weights stand still.
        beta: Added to the denominator.
        l1: The L1 penalty.
        l2: The L2 penalty.
        initial_accumulator_value: Where `n` starts.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> p.grad = torch.tensor([0.5, 3.0])
        >>> leanstep.optim.Ftrl([p], lr=1.0, l1=1.0).step()
        >>> p.tolist()  # The first gradient is too small to beat the penalty.
        [0.0, -0.5]

    Source:
        McMahan et al. (2013), "Ad Click Prediction: a View from the Trenches".
    """

    _rule = FTRL
    _step_format = "int"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.1,
        beta: float = 1.0,
        l1: float = 0.0,
        l2: float = 0.0,
        initial_accumulator_value: float = 0.0,
        *,
        state_bits: int = 32,
    ) -> None:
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
    `momentum` is not a decay rate, so give a cyclic scheduler `cycle_momentum=False`.

    Args:
        params: Parameters, named parameters or groups.
        lr: The scale of the step size.
        momentum: The scale of the weight that a new gradient gets.
        beta: Added to `S`.
        grad_sq_init: Where `S` starts.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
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
        *,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))

    def _check_together(self, h: Hyper) -> None:
        if h.beta + h.grad_sq_init == 0:
            raise ValueError(
                "Storm: beta and grad_sq_init are both 0, so a zero gradient would give an "
                "infinite step. Make one of them positive."
            )
