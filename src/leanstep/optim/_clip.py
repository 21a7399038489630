"""Gradient clipping for any mix of dense and sparse gradients."""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from leanstep import _backends, _dtensors
from leanstep._backends.base import HALF, check_memory, working_dtype
from leanstep._options import Limit, number
from leanstep._rows import RowGradient
from leanstep._shards import is_shard, over_shards
from leanstep._tables.gradient import Gradient, gradient_for, rows_of, rows_of_sparse
from leanstep._tables.gradient_rows import GradientRows
from leanstep._tables.wrapper import memory_of
from leanstep._torch import eager, scale_all

_BOUND = Limit(lambda x: x >= 0, "0 or more")
_ORDER = Limit(lambda x: not math.isnan(x), "a number, or infinity")


class _Gradient(NamedTuple):
    """A gradient in a form that can be measured and scaled."""

    param: Tensor
    values: Tensor  # the gradient's dense memory, or a new tensor with a row for each of `ids`
    ids: Tensor | None
    rows: GradientRows | None = None  # where `values` are stored back

    def to_measure(self, order: float) -> Tensor:
        """Return a tensor that has the norm of the gradient, or of this rank's part of it."""
        param, values, ids, _ = self
        if ids is not None and len(ids) < len(param) and (order < 0 or len(ids) == 0):
            values = values.new_zeros(1)  # for the absent rows, which a negative order notices
        spread = _dtensors.is_dtensor(param)
        if not is_shard(param) and not spread and values.dtype not in HALF:
            return values
        if values.numel() == 0:
            values = values.new_full((1,), math.inf if order < 0 else 0.0)
        # A norm can overflow float16 where no element does.
        return torch.linalg.vector_norm(values, order, dtype=working_dtype(values.dtype))

    def store(self) -> None:
        """Summed rows may exceed the gradient's dtype until they are clipped."""
        if self.rows is not None and self.ids is not None:
            self.rows.replace(
                RowGradient(self.ids, self.values.to(self.rows.parts[0].values.dtype))
            )


def _norms_of_shards(params: list[Tensor], own: dict[Tensor, Tensor]) -> list[Tensor]:
    """Given this rank's norms, return all ranks' for each table that has a gradient on any."""
    found = []
    for param in params:
        absent = torch.full((), -1.0, dtype=working_dtype(param.dtype), device=param.device)
        norms = over_shards(param, own.get(param, absent.real))
        if not (norms < 0).all():
            found.append(norms.clamp(min=0))
    return found


def _gradients(caller: str, parameters: Tensor | Iterable[Tensor]) -> list[_Gradient]:
    """Collect the gradients, with duplicate rows summed, since clipping is not linear."""
    found: list[tuple[Tensor, Any]] = []
    for param in [parameters] if isinstance(parameters, Tensor) else parameters:
        if (grad := param.grad) is None:
            continue
        if type(grad) is not Gradient and grad.layout is not torch.strided:
            grad = grad.to_sparse_coo()
            rows = rows_of_sparse(grad) if grad.sparse_dim() else None
            param.grad = grad.to_dense() if rows is None else gradient_for(param, rows)
        elif _dtensors.is_dtensor(param) and not _dtensors.lies_like(param, grad):
            param.grad = _dtensors.spread_like(param, grad)  # It has yet to be summed over ranks.
        grad = _dtensors.local(param.grad)  # type: ignore[arg-type]
        check_memory("a gradient", grad)
        found.append((param, rows_of(grad) or memory_of(grad, caller)))
    listed = [rows for _, rows in found if type(rows) is GradientRows]
    lengths = [rows.shape[0] for rows in listed]
    summed = iter(_backends.coalesce(caller, [rows.joined() for rows in listed], lengths))
    gradients = []
    for param, own in found:
        ids, values = next(summed) if type(own) is GradientRows else (None, own)
        gradients.append(_Gradient(param, values, ids, None if ids is None else own))
    return gradients


@eager
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, for sparse gradients too, at the cost of their rows.

    Gradients are scaled in place. One of torch's sparse tensors is first replaced by a copy.
    If the norm is NaN, so is every value that is stored; a sparse gradient's other rows stay 0.
    Sharded tables and `DTensor`s are measured over all ranks, so every rank must make the call.

    Args:
        parameters: The tensors whose gradients count as one long vector.
        max_norm: The most that its norm may be.
        norm_type: The order of the norm. It may be `inf`.
        error_if_nonfinite: Raise `RuntimeError`, changing nothing, if the norm is NaN or infinite.
        foreach: As in torch, for the norms.

    Returns:
        The norm before clipping, in float32 at least.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(3))
        >>> leanstep.gather(p, torch.tensor([0, 0, 0, 2, 2, 2, 2])).sum().backward()
        >>> leanstep.optim.clip_grad_norm_([p], max_norm=1.0), p.grad.to_dense()
        (tensor(5.), tensor([0.6000, 0.0000, 0.8000]))
    """
    if has_torch_function_unary(None):  # A mode is active. It may be `trace`, recording.
        return handle_torch_function(
            clip_grad_norm_, (), parameters, max_norm, norm_type, error_if_nonfinite, foreach
        )
    max_norm = number("clip_grad_norm_", "max_norm", max_norm, _BOUND)
    order = float(norm_type) if isinstance(norm_type, str) else norm_type
    order = number("clip_grad_norm_", "norm_type", order, _ORDER)
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = _gradients("clip_grad_norm_", params)
    measured = [gradient.to_measure(order) for gradient in gradients]
    spread = [i for i, gradient in enumerate(gradients) if _dtensors.is_dtensor(gradient.param)]
    parts = _dtensors.over_parts(
        [gradients[i].param for i in spread], [measured[i] for i in spread]
    )
    for i, norms in zip(spread, parts, strict=True):
        measured[i] = norms
    if shards := [param for param in params if is_shard(param)]:
        own = {gradient.param: norm for gradient, norm in zip(gradients, measured, strict=True)}
        measured = [norm for param, norm in own.items() if not is_shard(param)]
        measured += _norms_of_shards(shards, own)
    total = torch.nn.utils.get_total_norm(measured, order, error_if_nonfinite, foreach)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    alike = collections.defaultdict(list)
    for gradient in gradients:
        alike[gradient.values.device, gradient.values.dtype].append(gradient.values)
    for (device, _), values in alike.items():
        scale_all(values, scale.to(device))
    for gradient in gradients:
        gradient.store()
    return total


@eager
@torch.no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """`torch.nn.utils.clip_grad_value_`, for sparse gradients too, at the cost of their rows.

    Gradients are clamped in place. One of torch's sparse tensors is first replaced by a copy.

    Args:
        parameters: The tensors whose gradients are to be clamped.
        clip_value: The largest magnitude that an element may have.
        foreach: Accepted, and changes nothing.

    Examples:
        >>> import torch, leanstep
        >>> p = torch.nn.Parameter(torch.zeros(3))
        >>> leanstep.gather(p, torch.tensor([0, 0, 0, 2])).sum().backward()
        >>> leanstep.optim.clip_grad_value_([p], 2.0)
        >>> p.grad.to_dense()
        tensor([2., 0., 1.])
    """
    if has_torch_function_unary(None):
        return handle_torch_function(clip_grad_value_, (), parameters, clip_value, foreach)
    bound = number("clip_grad_value_", "clip_value", clip_value, _BOUND)
    gradients = _gradients("clip_grad_value_", parameters)
    if any(gradient.values.is_complex() for gradient in gradients):
        raise TypeError(
            "clip_grad_value_: a gradient is complex, and so has no order. Use clip_grad_norm_. "
            "Nothing was changed."
        )
    for gradient in gradients:
        gradient.values.clamp_(-bound, bound)
        gradient.store()
