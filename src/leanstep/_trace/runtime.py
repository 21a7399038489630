"""What a replay calls besides torch's operators. All of it runs with gradients off."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from leanstep._backends.base import plain
from leanstep._rows import RowGradient, check_ids, listed_rows
from leanstep._tables.gradient import Gradient, gradient_for, rows_of
from leanstep._tables.gradient_rows import GradientRows
from leanstep._tables.weight import Weight, expose
from leanstep._torch import storage_of
from leanstep.optim import Optimizer

Callback = Callable[[Tensor, Tensor], Tensor]


def current(*tensors: Tensor) -> None:
    """Bring tables up to date for compiled code, which reads their memory."""
    for tensor in tensors:
        if isinstance(tensor, Weight) and not tensor._exposed:
            expose(tensor, "an operator in a traced function")


def storage_key(tensor: Tensor) -> int:
    """Return a number that tensors have in common if they share memory, while it lives."""
    return storage_of(tensor._column.tensor if isinstance(tensor, Weight) else tensor)


def rows(table: Tensor, ids: Tensor) -> Tensor:
    """Return `table[ids]`, up to date."""
    if isinstance(table, Weight) and table._readable is not None:
        return table._readable.read(plain(ids.long()))
    if not table.is_cpu:  # There a bad id would poison the device.
        check_ids("lookup", ids, len(table))
    try:
        return table.index_select(0, ids.reshape(-1)).view(ids.shape + table.shape[1:])
    except (IndexError, RuntimeError):
        check_ids("lookup", ids, len(table))
        raise


def row_gradient(table: Tensor, ids: Tensor, values: Tensor, padding: int | None) -> Tensor:
    """Return the gradient of `rows`. The caller may reuse `ids`, so they are copied."""
    ids, values = listed_rows(ids, values, table.shape, padding)
    part = RowGradient(ids.to(torch.int64, copy=True), values)
    return gradient_for(table, GradientRows(table.shape, part))


def lists_rows(grad: Tensor) -> bool:
    """Tell whether a gradient is a table's, whose size varies."""
    return type(grad) is Gradient or grad.is_sparse


class Eager:
    """A lookup left to torch and its autograd, so that a graph sees no more than its result.

    Args:
        function: Takes `(ids, table, offsets, per_sample_weights)`.
        length: The number of rows in the table.
        wanted: The positions of the arguments that need gradients.
        sparse: Whether the table's gradient is sparse.
    """

    def __init__(
        self, function: Callable[..., Tensor], length: int, wanted: Sequence[int], sparse: bool
    ) -> None:
        self._function, self._length, self._wanted, self._sparse = function, length, wanted, sparse

    def look_up(self, *args: Any) -> tuple[Tensor, Any]:
        check_ids("lookup", args[0], self._length)
        if not self._wanted:
            return self._function(*args).contiguous(), None
        inputs = list(args)
        for i in self._wanted:
            if i != 1 or not self._sparse:
                inputs[i] = inputs[i].detach().requires_grad_()
        inputs[0] = inputs[0].clone()
        with torch.enable_grad():
            result = self._function(*inputs)
        return result.detach().contiguous(), (result, [inputs[i] for i in self._wanted])

    def pull_back(self, saved: Any, grad: Tensor) -> list[Tensor]:
        grads = torch.autograd.grad(saved[0], saved[1], grad, retain_graph=True)
        return list(map(_as_ours, saved[1], grads))


def _as_ours(tensor: Tensor, grad: Tensor) -> Tensor:
    rows = rows_of(grad)
    return grad.contiguous() if rows is None else gradient_for(tensor, rows)


def check_shape(operator: str, result: Tensor, shape: tuple[int, ...]) -> None:
    if result.shape != shape:
        raise RuntimeError(
            f"trace: {operator} returned the shape {tuple(result.shape)}, and the graph was made "
            f"for {shape}. Pad its result to a fixed shape, or call it outside the function."
        )


def add(first: Tensor, second: Tensor) -> Tensor:
    """Add two gradients, of any layouts."""
    return second + first if lists_rows(first) and not lists_rows(second) else first + second


def apply_callbacks(tensor: Tensor, grad: Tensor, callbacks: Sequence[Callback]) -> Tensor:
    """Pass a gradient through a tensor's callbacks, and return a result that nobody else holds."""
    given = grad
    for callback in callbacks:
        new: object = callback(tensor, grad)
        form = (grad.shape, grad.dtype, grad.device)
        if not isinstance(new, Tensor) or (new.shape, new.dtype, new.device) != form:
            name = getattr(callback, "__name__", repr(callback))
            error = ValueError if isinstance(new, Tensor) else TypeError
            raise error(
                f"GradManager: the callback {name} was given {_describe(grad)} and returned "
                f"{_describe(new)}. Return a gradient like the one given."
            )
        grad = new
    if grad is given:
        return grad
    return grad.clone() if lists_rows(grad) else torch.empty_like(tensor).copy_(grad)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    return f"a {value.dtype} tensor of shape {tuple(value.shape)} on {value.device}"


def accumulate(tensors: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """Add to each tensor's `.grad`, as autograd does. The gradients are handed over."""
    for tensor, grad in zip(tensors, grads, strict=True):
        old = tensor.grad
        if old is None:
            tensor.grad = grad
        elif lists_rows(old) and type(old) is not type(grad):
            tensor.grad = add(old, grad)
        else:
            old.add_(grad)


def clear_grads(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def zero_grads(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.grad is not None:
            tensor.grad.zero_()


def set_grad(tensor: Tensor, grad: Tensor) -> None:
    tensor.grad = grad


def get_grad(tensor: Tensor, stride: tuple[int, ...]) -> Tensor:
    """Return `.grad`, dense and with the strides that the graph was made for."""
    grad = tensor.grad
    if grad is None or lists_rows(grad):
        raise RuntimeError(
            f"trace: the function reads the .grad of a tensor of shape {tuple(tensor.shape)}, "
            "which was dense at capture and is not now. If a callback has made it sparse, do that "
            "work in the callback too. If an optimizer has gained the tensor, trace anew."
        )
    if grad.stride() != stride:
        grad = tensor.grad = grad.new_empty_strided(grad.shape, stride).copy_(grad)
    return grad


def step(optimizer: Optimizer, **options: Any) -> None:
    optimizer.step(**options)


def clear_grad(optimizer: Optimizer) -> None:
    optimizer.clear_grad()


def zero_grad(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
    optimizer.zero_grad(*args, **kwargs)


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, result: list[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError(
            "trace: a backward pass has reached the result of a traced function, and a graph "
            "keeps nothing to differentiate. Move the backward pass into the function, or detach "
            "its result."
        )


def refuse_backward(result: Tensor) -> Tensor:
    """Make a result refuse a gradient, which would otherwise be dropped in silence."""
    with torch.enable_grad():
        return _NoBackward.apply(result.new_empty(0, requires_grad=True), [result])
