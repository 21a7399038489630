"""The six operators."""

from types import SimpleNamespace
from typing import TypeAlias

import torch
from torch import Tensor

from leanstep._options import ANY, BELOW_ONE, COUNT, NON_NEGATIVE, number
from leanstep._rules.lazy_adam import LAZY_ADAM, ROW_WISE_ADAM, direction
from leanstep._rules.rule import Hyper, Rule
from leanstep._rules.smart_decay import SMART_DECAY_ADAM
from leanstep._rules.storm import STORM
from leanstep._torch import eager
from leanstep.ops._call import DENSE, Call
from leanstep.ops._operands import Array

Number: TypeAlias = float | Array


def _adam_options(
    caller: str, lr: Number, iteration: Number, beta1: float, beta2: float, epsilon: float
) -> Hyper:
    return SimpleNamespace(
        lr=-number(caller, "lr", lr, ANY),
        step=int(number(caller, "iteration", iteration, COUNT)) + 1,
        weight_decay=0.0,
        beta1=number(caller, "beta1", beta1, BELOW_ONE),
        beta2=number(caller, "beta2", beta2, BELOW_ONE),
        eps=number(caller, "epsilon", epsilon, NON_NEGATIVE),
    )


def _adam(
    call: Call, rule: Rule, moment1: Array, moment2: Array, h: Hyper, output_grad: bool
) -> Array | None:
    shape = call.param.shape
    m = call.state("moment1", moment1)
    v = call.state("moment2", moment2, shape[:1] if rule is ROW_WISE_ADAM else shape)
    call.prepare(m, v)
    call.apply(rule, h)
    if not output_grad:
        return None
    v = v.reshape((*v.shape, *[1] * (m.dim() - v.dim())))
    if call.ids is not None:
        m, v = (moment.index_select(0, call.ids.reshape(-1)) for moment in (m, v))
    return call.like_param(direction(m, v, h).reshape(call.grad.shape).to(call.grad.dtype))


@eager
def adam(
    param: Array,
    moment1: Array,
    moment2: Array,
    grad: Array,
    lr: Number,
    iteration: Number,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    output_grad: bool = False,
) -> Array | None:
    """Take an Adam step in place. With `t = iteration + 1`:

        moment1 = beta1 * moment1 + (1 - beta1) * grad
        moment2 = beta2 * moment2 + (1 - beta2) * grad^2
        u = sqrt(1 - beta2^t) / (1 - beta1^t) * moment1 / (sqrt(moment2) + epsilon)
        param = param + lr * u

    `torch.optim.Adam` adds epsilon after the bias correction, so it differs where `grad` is small.

    Returns:
        `u` if `output_grad`, else None.

    Examples:
        >>> import numpy as np, leanstep
        >>> param, m, v = np.zeros((3, 2))
        >>> leanstep.ops.adam(param, m, v, np.array([4.0, -4.0]), lr=-0.1, iteration=0)
        >>> param.round(3)
        array([-0.1,  0.1])
    """
    h = _adam_options("adam", lr, iteration, beta1, beta2, epsilon)
    return _adam(Call("adam", param, grad, DENSE), LAZY_ADAM, moment1, moment2, h, output_grad)


@eager
def sparse_adam(
    param: Array,
    moment1: Array,
    moment2: Array,
    indices: Array,
    grad: Array,
    lr: Number,
    iteration: Number,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    output_grad: bool = False,
) -> Array | None:
    """`adam`, on the listed rows.

    Returns:
        If `output_grad`, `u`, shaped like `grad`: each duplicate gets its row's. Else None.

    Examples:
        >>> import numpy as np, leanstep
        >>> param, m, v = np.zeros((3, 4))
        >>> leanstep.ops.sparse_adam(param, m, v, np.array([2]), np.array([4.0]), -0.1, 0)
        >>> param.round(3)
        array([ 0. ,  0. , -0.1,  0. ])
    """
    h = _adam_options("sparse_adam", lr, iteration, beta1, beta2, epsilon)
    call = Call("sparse_adam", param, grad, indices)
    return _adam(call, LAZY_ADAM, moment1, moment2, h, output_grad)


@eager
def row_wise_sparse_adam(
    param: Array,
    moment1: Array,
    moment2: Array,
    indices: Array,
    grad: Array,
    lr: Number,
    iteration: Number,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
    output_grad: bool = False,
) -> Array | None:
    """`sparse_adam`, where `moment2` is one number a row, fed with the row's mean of `grad^2`.

    Examples:
        >>> import numpy as np, leanstep
        >>> param, m, v = np.zeros((2, 2)), np.zeros((2, 2)), np.zeros(2)
        >>> grad = np.array([[1.0, 7.0]])
        >>> leanstep.ops.row_wise_sparse_adam(param, m, v, np.array([1]), grad, -1.0, 0)
        >>> param[1].round(3)
        array([-0.2, -1.4])
    """
    h = _adam_options("row_wise_sparse_adam", lr, iteration, beta1, beta2, epsilon)
    call = Call("row_wise_sparse_adam", param, grad, indices)
    return _adam(call, ROW_WISE_ADAM, moment1, moment2, h, output_grad)


@eager
def smart_decay_sparse_adam(
    param: Array,
    moment1: Array,
    moment2: Array,
    last_seen: Array,
    indices: Array,
    grad: Array,
    lr: Number,
    iteration: Number,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-5,
) -> None:
    """Take a step of `optim.SmartDecayAdam` on the listed rows, with `k = t - last_seen[row]`.

    `last_seen` is int64 and becomes `t = iteration + 1`. It has one entry a row, or else the
    parameter's shape: then a row's first entry counts, and all its entries are written.

    Examples:
        >>> import numpy as np, leanstep
        >>> (param, m, v), seen = np.zeros((3, 2)), np.zeros(2, np.int64)
        >>> ids, grad = np.array([1]), np.array([1.0])
        >>> leanstep.ops.smart_decay_sparse_adam(param, m, v, seen, ids, grad, -0.1, iteration=6)
        >>> param.round(3), seen
        (array([ 0.   , -0.316]), array([0, 7]))
    """
    h = _adam_options("smart_decay_sparse_adam", lr, iteration, beta1, beta2, epsilon)
    call = Call("smart_decay_sparse_adam", param, grad, indices)
    shape = call.param.shape
    m, v = call.state("moment1", moment1), call.state("moment2", moment2)
    seen = call.take("last_seen", last_seen, [torch.int64], [shape[:1], shape], written=True)
    clock = (
        seen.as_strided(shape[:1], seen.stride()[:1]) if seen.numel() else seen.new_zeros(shape[0])
    )
    call.prepare(m, v, clock)
    latest: Tensor = clock[call.ids]
    if latest.numel() and int(latest.max()) > h.step:
        raise call.error(
            f"a row was last seen at t={int(latest.max())}, but iteration={h.step - 1} is "
            f"t={h.step}. Iterations must not go backwards"
        )
    call.apply(SMART_DECAY_ADAM, h, *([(seen, call.ids, h.step)] if seen.dim() > 1 else []))


def _storm(
    call: Call, moment: Array, grad_sq_sum: Array, lr: Number, momentum: float, beta: float
) -> None:
    h = SimpleNamespace(
        lr=-number(call.caller, "lr", lr, ANY),
        momentum=number(call.caller, "momentum", momentum, NON_NEGATIVE),
        beta=number(call.caller, "beta", beta, NON_NEGATIVE),
    )
    m = call.state("moment", moment)
    floats = (torch.float32, torch.float64)
    total = call.take("grad_sq_sum", grad_sq_sum, floats, [(), (1,)], written=True)
    call.prepare(m)
    if call.grad.numel() == 0:
        return
    h.grad_sq_sum = float(total) + call.sum_of_squares()
    if h.beta + h.grad_sq_sum <= 0:
        raise call.error(
            f"beta + grad_sq_sum is {h.beta + h.grad_sq_sum}, so there is no step size. "
            "Start one of them above 0"
        )
    h.step = hash(h.grad_sq_sum)  # Storm counts no steps, but rounding needs a key that changes.
    stored = torch.tensor(h.grad_sq_sum, dtype=torch.float64, device="cpu")  # It may overflow.
    call.apply(STORM, h, (total, ..., stored.to(total.dtype).item()))


@eager
def storm(
    param: Array,
    moment: Array,
    grad_sq_sum: Array,
    grad: Array,
    lr: Number,
    *,
    momentum: float = 10.0,
    beta: float = 0.1,
) -> None:
    """Take a step of `optim.Storm` in place. `grad_sq_sum` is an array of one number.

        grad_sq_sum = grad_sq_sum + sum(grad^2)
        n = lr * (beta + grad_sq_sum)^(-1/3)
        moment = grad + (1 - momentum * n^2) * (moment - grad)
        param = param + n * moment

    Examples:
        >>> import numpy as np, leanstep
        >>> param, moment, total = np.zeros((3, 1))
        >>> leanstep.ops.storm(param, moment, total, np.array([1.0]), lr=-0.1, beta=0.0)
        >>> param, total
        (array([-0.01]), array([1.]))
    """
    _storm(Call("storm", param, grad, DENSE), moment, grad_sq_sum, lr, momentum, beta)


@eager
def sparse_storm(
    param: Array,
    moment: Array,
    grad_sq_sum: Array,
    grad: Array,
    indices: Array,
    lr: Number,
    *,
    momentum: float = 10.0,
    beta: float = 0.1,
) -> None:
    """`storm`, on the listed rows. As in Caffe2, `grad` comes before `indices` here.

    Examples:
        >>> import numpy as np, leanstep
        >>> (param, moment), total = np.zeros((2, 2)), np.zeros(1)
        >>> grad, ids = np.array([0.5, 0.5]), np.array([1, 1])
        >>> leanstep.ops.sparse_storm(param, moment, total, grad, ids, lr=-0.1, beta=0.0)
        >>> param
        array([ 0.  , -0.01])
    """
    _storm(Call("sparse_storm", param, grad, indices), moment, grad_sq_sum, lr, momentum, beta)
