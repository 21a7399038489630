"""SGD, Adagrad, Adadelta and RMSprop."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leanstep._rules.adadelta import ADADELTA
from leanstep._rules.adagrad import ADAGRAD
from leanstep._rules.rmsprop import RMSPROP
from leanstep._rules.rule import Hyper
from leanstep._rules.sgd import SGD as SGD_RULE
from leanstep.optim._optimizer import Optimizer, options


class SGD(Optimizer):
    """`torch.optim.SGD`, at the cost of the rows that a sparse gradient lists, with any options.

        g = g + weight_decay * p
        m = momentum * m + (1 - dampening) * g        (m = g on the first step)
        p = p - lr * (g + momentum * m  if nesterov else  m)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        momentum: The decay rate of the momentum buffer. With 0 there is no buffer.
        dampening: The share of each gradient that the buffer leaves out.
        weight_decay: The L2 penalty.
        nesterov: Look ahead. It needs momentum and no dampening.
        maximize: Climb the gradient.
        foreach: Accepted, and changes nothing.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> opt = leanstep.optim.SGD([p], lr=1.0, momentum=0.5)
        >>> for row in (0, 1, 1):
        ...     opt.zero_grad()
        ...     leanstep.gather(p, torch.tensor([row])).sum().backward()
        ...     opt.step()
        >>> p.tolist()
        [-1.75, -2.5]

    Source:
        Sutskever et al. (2013), "On the importance of initialization and momentum in deep
        learning".
    """

    _rule = SGD_RULE
    _step_format = "absent"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))

    def _check_together(self, h: Hyper) -> None:
        if h.nesterov and (h.momentum == 0 or h.dampening != 0):
            raise ValueError(
                f"SGD: nesterov=True needs momentum above 0 and no dampening, but momentum="
                f"{h.momentum} and dampening={h.dampening}."
            )


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, with the same results from sparse gradients as from dense ones.

    At step `t`:

        sum = sum + g^2
        p = p - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(sum) + eps)

    A sparse step costs only the rows that it lists. With `weight_decay`, missed steps are replayed.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        lr_decay: How fast the learning rate falls.
        weight_decay: Adds `weight_decay * p` to the gradient.
        initial_accumulator_value: Where `sum` starts. As in torch, a group can't override it.
        eps: Added to the denominator.
        foreach: Accepted, and changes nothing.
        maximize: Climb the gradient.
        differentiable: Must be false.
        fused: Accepted, and changes nothing.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> leanstep.gather(p, torch.tensor([1, 1])).sum().backward()
        >>> leanstep.optim.Adagrad([p], lr=0.5).step()
        >>> p.tolist()
        [0.0, -0.5]

    Source:
        Duchi, Hazan and Singer (2011), "Adaptive Subgradient Methods for Online Learning and
        Stochastic Optimization".
    """

    _rule = ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))

    def _read(self, group: Mapping[str, Any], *, running: bool = True) -> Hyper:
        h = super()._read(group, running=running)
        h.initial_accumulator_value = float(self.defaults["initial_accumulator_value"])
        return h


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`, with the same results from sparse gradients as from dense ones.

        v = rho * v + (1 - rho) * g^2
        delta = sqrt(u + eps) / sqrt(v + eps) * g
        u = rho * u + (1 - rho) * delta^2
        p = p - lr * delta

    A sparse step costs only the rows that it lists. With `weight_decay`, missed steps are replayed.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        rho: The decay rate of both averages.
        eps: Added under both roots.
        weight_decay: Adds `weight_decay * p` to the gradient.
        foreach: Accepted, and changes nothing.
        capturable: Must be false.
        maximize: Climb the gradient.
        differentiable: Must be false.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> leanstep.gather(p, torch.tensor([1])).sum().backward()
        >>> leanstep.optim.Adadelta([p]).step()
        >>> p.detach()
        tensor([ 0.0000, -0.0032])

    Source:
        Zeiler (2012), "ADADELTA: An Adaptive Learning Rate Method".
    """

    _rule = ADADELTA

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, with the same results from sparse gradients as from dense ones.

        v = alpha * v + (1 - alpha) * g^2
        mean = alpha * mean + (1 - alpha) * g         (0 unless centered)
        m = momentum * m + g / (sqrt(v - mean^2) + eps)
        p = p - lr * m

    A sparse step costs only the rows that it lists. With `weight_decay`, missed steps are replayed.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        alpha: The decay rate of the averages.
        eps: Added to the denominator.
        weight_decay: Adds `weight_decay * p` to the gradient.
        momentum: The decay rate of the momentum buffer. With 0 there is no buffer.
        centered: Divide by the gradient's standard deviation, not its root mean square.
        capturable: Must be false.
        foreach: Accepted, and changes nothing.
        maximize: Climb the gradient.
        differentiable: Must be false.
        lazy: Leave the rows that a sparse gradient doesn't list as they are, state and all.
        state_bits: 32, 16 or 8: the bits in which each element of the state is stored.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(2))
        >>> leanstep.gather(p, torch.tensor([1])).sum().backward()
        >>> leanstep.optim.RMSprop([p]).step()
        >>> p.detach()
        tensor([ 0.0000, -0.1000])

    Source:
        Tieleman and Hinton (2012), lecture 6.5 of "Neural Networks for Machine Learning"; the
        centred form is from Graves (2013), "Generating Sequences With Recurrent Neural Networks".
    """

    _rule = RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        lazy: bool = False,
        state_bits: int = 32,
    ) -> None:
        super().__init__(params, options(locals()))
