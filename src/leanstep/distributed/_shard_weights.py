"""Has torch treat a shard as part of a table: in `nn.init`, clipping, `GradScaler` and steps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from leanstep import _shards, _torch, optim
from leanstep._tables import gradient
from leanstep._tables.gradient import Gradient
from leanstep._tables.gradient_shortcuts import NORMS
from leanstep._tables.weight import current_memory, table_of
from leanstep.distributed import _group, _stepping
from leanstep.distributed._layout import RowSharding, over_ranks

aten = torch.ops.aten

_STEPPED = "_leanstep_stepped"
_ROWS_COMPARED, _NARROWEST_COMPARED = 8, 4


def owner(layout: RowSharding) -> Tensor:
    """Return what a state dict holds to say whose shard it is."""
    place = torch.tensor([layout.rank, layout.ranks], device="cpu")
    return place.as_subclass(_torch.OwnerMark) if layout.ranks > 1 else place


def mark(weight: Tensor, layout: RowSharding) -> None:
    """Declare a parameter this rank's shard of a table."""
    _shards.mark_as_shard(weight, over_ranks, _torch.OwnerPair((layout.rank, layout.ranks)))
    _stepping.before_every_step(_before_step)
    if _torch.can_learn(weight) and _wrap_gradient not in _torch.accumulation_hooks(weight):
        _torch.add_accumulation_hook(weight, _wrap_gradient)


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        # Torch's optimizers save and load any key of a group, so one can say whose state they have.
        for group in optimizer.param_groups:
            _shards.check_owner(f"{type(optimizer).__name__}.step", group.get(_shards.OWNER), group)
            group.update(_shards.owner_of(group))
        _shards.cut_state(optimizer.state)
    for group in optimizer.param_groups:
        for shard in filter(_shards.is_shard, group["params"]):
            vars(shard)[_STEPPED] = True


def was_stepped(weight: Tensor) -> bool:
    """Tell whether an optimizer has stepped a shard since this was last asked."""
    return vars(weight).pop(_STEPPED, False)


# Starting values


def seed_per_shard(weight: Tensor, layout: RowSharding) -> None:
    """Have random fills give this shard numbers of its own, even if the ranks were seeded alike."""
    if (table := table_of(weight)) is not None:
        table.on_write = functools.partial(_fill_as_part, layout)


def generator_for(shard: Tensor, layout: RowSharding, source: Any = None) -> torch.Generator:
    """Seed one by a single draw, whatever the shard's length, so that sources stay in step."""
    device = "cpu" if source is None else source.device
    seed = int(torch.randint(2**62, (), generator=source, device=device)) + 0x9E3779B1 * layout.rank
    return torch.Generator(shard.device).manual_seed(seed)


def _fill_as_part(
    layout: RowSharding, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return NotImplemented
    target = args[0]
    kwargs["generator"] = generator_for(target, layout, kwargs.get("generator"))
    if (factor := _fan_correction(target, layout)) == 1:
        return NotImplemented
    memory = current_memory(target)
    target._table.note_edit(None)
    func(memory, *args[1:], **kwargs).mul_(factor)
    return target


def _fan_correction(target: Any, layout: RowSharding) -> float:
    """If `xavier_*` or `kaiming_*` is filling a shard, return the table's scale over the shard's.

    They have taken the shard's number of rows for a fan, and offer no way to be told of another.
    """
    counted = _torch.fans_being_used(target)
    own, stride = layout.own_rows, target._table.weights.tensor.stride(0)
    dims = list(zip(target.shape, target.stride(), strict=True))
    if not own or (own, stride) not in dims or dims.index((own, stride)) not in counted:
        return 1
    fan = sum(map(target.size, counted))
    return math.sqrt(fan / (fan - own + layout.rows))


@torch.no_grad()
def refuse_copies(caller: str, weight: Tensor, layout: RowSharding, was_given: bool) -> None:
    """Raise on every rank if they have all copied the same random numbers into their shards."""
    count = 0 if was_given or weight.is_meta else min(_ROWS_COMPARED, layout.rows // layout.ranks)
    sample = weight[:count].to("cpu", torch.complex128, copy=True).numpy()
    samples = _group.gather_objects(caller, sample)
    if min(map(len, samples)) > 1 and _are_copies(samples[0], samples[-1]):
        raise ValueError(
            f"{caller}: every rank's shard starts with the same rows, so each run of "
            f"{layout.ranks} ids has one vector. Fill `weight` in place, as nn.init.normal_ does, "
            "or make the whole table and pass it to from_pretrained or load_state_dict."
        )


def _are_copies(first: np.ndarray, last: np.ndarray) -> bool:
    """Tell whether most rows are much nearer to the other shard's than to their own neighbours.

    A constant fill is not, and padding changes one row. `orthogonal_` makes shards of two lengths
    nearly equal, but in a small sample chance could too, so there only equality counts.
    """
    across = np.linalg.norm(first - last, axis=1)
    along = np.linalg.norm(first - np.roll(first, 1, axis=0), axis=1)
    is_large = len(first) == _ROWS_COMPARED and first.shape[1] >= _NARROWEST_COMPARED
    are_near = across < along / 4 if is_large else (across == 0) & (along > 0)
    return bool(are_near.sum() > len(first) // 2)


# Gradients


@unserializable_hook
@_torch.never_compiled
def _wrap_gradient(weight: Tensor) -> None:
    """A plain tensor would be measured on this rank alone."""
    grad = weight.grad
    if grad is None or type(grad) is Gradient or grad.requires_grad:
        return
    if (rows := gradient.rows_of(grad)) is not None:
        weight.grad = gradient.gradient_for(weight, rows)
    else:
        dense = grad.clone(memory_format=torch.contiguous_format) if grad.storage_offset() else grad
        weight.grad = gradient.of_dense(dense.contiguous(), over_ranks)


def _is_a_shards(grad: Any) -> bool:
    return type(grad) is Gradient and grad._rows.over_shards is not None


def _norm(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The norm of all of a shard's gradient is that of the table's, as for a `DTensor`."""
    grad, given = args[0], _torch.named_arguments(func, args, kwargs)
    dim, order = given.get("dim"), given.get("ord", given.get("p"))
    is_total = not dim or len(dim) == grad.dim()
    if not (_is_a_shards(grad) and is_total and grad._has_every_element()):
        return NotImplemented
    order = 2 if order is None else order
    if grad.numel():
        own = Gradient._run(func, args, kwargs)
    else:
        stand_in = grad.new_full((1,) * grad.dim(), math.inf if order < 0 else 0)
        own = func(stand_in, *args[1:], **kwargs)
    norms = over_ranks(own.reshape(()))
    return (torch.linalg.vector_norm(norms, order) if order else norms.sum()).reshape(own.shape)


def _unscale(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`GradScaler` must skip a step on every rank if any shard has overflowed."""
    grads, found, _ = args
    if not any(map(_is_a_shards, grads)):
        return NotImplemented
    Gradient._run(func, args, kwargs)
    found.copy_(over_ranks(found.reshape(())).max())
    return None


Gradient._shortcuts[aten._amp_foreach_non_finite_check_and_unscale_.default] = _unscale
Gradient._shortcuts.update(dict.fromkeys(NORMS, _norm))
