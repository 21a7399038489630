"""Refuses a DDP communication hook that does more than average, since tables would miss it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from leanstep import _torch
from leanstep.distributed import _group

_STOCK = "torch.distributed.algorithms.ddp_comm_hooks."
_AVERAGING = {_STOCK + name for name in ("default_hooks", "powerSGD_hook", "quantization_hooks")}
# The sizes of the trial gradients. The large one reveals clipping, and the small one added noise.
# Both fit in float16.
_SIZES = 256.0, 1 / 256
_TOLERANCE = 0.05  # for a sum in bfloat16


def require_averaging(ddp: Any) -> None:
    """Raise on every rank unless the hook is known or seen to average. All must call this."""
    hook = _innermost(_torch.comm_hook(ddp))
    module_name = getattr(hook, "__module__", None) or ""
    if module_name in _AVERAGING:
        return
    if module_name.startswith(_STOCK) or not all(
        _group.gather_objects("DDP", _gives_the_mean(ddp))
    ):
        raise RuntimeError(
            f"DistributedDataParallel: the communication hook {hook.__qualname__!r} doesn't "
            "return the ranks' mean gradient. Tables are averaged without it, so they would train "
            "by another rule than the other layers. Use a hook that averages, and scale the loss "
            "or change the gradients after backward(). Nothing was updated."
        )


def _innermost(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Look through `fp16_compress_wrapper` and its kin."""
    while inspect.isfunction(hook) and hook.__module__ in _AVERAGING:
        if (inner := inspect.getclosurevars(hook).nonlocals.get("hook")) is None:
            break
        hook = inner
    return hook


@torch.no_grad()
def _gives_the_mean(ddp: Any) -> bool:
    rank, ranks = _group.position()
    factors = [1 + other % 4 for other in range(ranks)]
    buckets = _torch.empty_buckets(ddp)
    for bucket in buckets:
        for start, size in enumerate(_SIZES):
            bucket.buffer()[start :: len(_SIZES)] = size * factors[rank]
    _torch.run_comm_hook(ddp, buckets)
    mean = sum(factors) / ranks
    return all(
        ((bucket.buffer()[start :: len(_SIZES)] / (size * mean) - 1).abs() <= _TOLERANCE).all()
        for bucket in buckets
        for start, size in enumerate(_SIZES)
    )
