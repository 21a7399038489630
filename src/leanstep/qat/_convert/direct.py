"""The usual calls of torch's own tables, taken straight to the kernel.

The trip through torch's dispatcher and back to Python costs more than a small lookup.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from leanstep._torch import without_modes
from leanstep.qat._convert.rows import IntegerRows


def direct_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    forward = {nn.Embedding: _embed, nn.EmbeddingBag: _pool}.get(type(module))
    is_stored = isinstance(module._parameters.get("weight"), IntegerRows)
    return partial(forward, module) if forward and is_stored else None


def _embed(module: Any, input: Tensor) -> Tensor:
    if is_compiling():
        return nn.Embedding.forward(module, input)
    with without_modes():
        return module._parameters["weight"].rows_at(input)


def _pool(
    module: Any, input: Tensor, offsets: Any = None, per_sample_weights: Any = None
) -> Tensor:
    is_plain = per_sample_weights is None and module.padding_idx is None and module.mode != "max"
    if is_plain and not is_compiling():
        with without_modes():
            table, is_mean = module._parameters["weight"], module.mode == "mean"
            if not table.is_cpu or input.is_nested or not input.numel():
                pass
            elif offsets is None and input.dim() == 2:
                starts = torch.arange(0, input.numel(), input.shape[1], device="cpu")
                sums = table.sum_bags(input.reshape(-1), starts, None)
                return sums.div_(input.shape[1]) if is_mean else sums
            elif _are_plain(input, offsets) and not module.include_last_offset:
                return table.pool(input, offsets, is_mean, None)
    return nn.EmbeddingBag.forward(module, input, offsets, per_sample_weights)


def _are_plain(ids: Tensor, offsets: Tensor | None) -> bool:
    if offsets is None or not ids.dim() == offsets.dim() == 1:
        return False
    return offsets.numel() > 0 and not offsets[0].item()
