"""Makes peft's adapters on embeddings cost their rows, without importing peft."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from leanstep._registry import BY_COLUMNS, EVERY_NAME, SPARSIFIED, mark_parameters
from leanstep._tables.costs import SMALLEST_TOLD_OF
from leanstep._tables.gradient import is_sparsified
from leanstep._torch import untraced
from leanstep._warnings import warn_dense_cost

#: Marks an embedding that `sparsify` has seen, even if it was left dense: peft may wrap it later.
_SEEN = "_leanstep_seen"

_COPIED = (
    "Peft copies a whole table of shape {shape} in each forward pass, because its trainable tokens "
    "are used with {cause}. {repair}."
)
_NO_EQUAL = "Without that option a lookup costs only its rows, but gives other results"
_ONE_ADAPTER = "One adapter that holds the tokens of all of them gives the same results cheaply"


def serve(model: nn.Module) -> None:
    """Serve the adapters that a model has, and any that its embeddings get later."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            setattr(module, _SEEN, True)
    for module in model.modules():
        for name, child in module.named_children():
            _notice(module, name, child)


def _notice(layer: nn.Module, name: str, child: Any) -> None:
    """Look at a module that is being made a part of another."""
    if name not in ("base_layer", "lora_embedding_A", "trainable_tokens_delta"):
        return
    if not any(cls.__module__.startswith("peft.") for cls in type(layer).__mro__):
        return
    base = child if name == "base_layer" else getattr(layer, "base_layer", None)
    while hasattr(base, "base_layer"):
        base = base.base_layer  # type: ignore[union-attr]
    if not isinstance(base, nn.Embedding) or _SEEN not in vars(base):
        return
    if name == "lora_embedding_A":
        mark_parameters(child, EVERY_NAME, {SPARSIFIED: True, BY_COLUMNS: True})
    elif name == "trainable_tokens_delta":
        mark_parameters(child, EVERY_NAME, {SPARSIFIED: True})
        if "forward_adapters" not in vars(layer):
            layer.register_forward_pre_hook(_bind_lookup)
            _bind_lookup(layer)
    elif is_sparsified(base) or not base.weight.requires_grad:
        # Peft passes `sparse` on for weights that it has computed, and their backward pass refuses
        # a sparse gradient. The lookups of a sparsified weight cost their rows without it.
        base.sparse = False


register_module_module_registration_hook(_notice)


def _bind_lookup(layer: nn.Module, args: Any = ()) -> None:
    """Give a layer its own `_NewTokens`. A replica by `DataParallel` has the original's."""
    if getattr(vars(layer).get("forward_adapters"), "layer", None) is not layer:
        vars(layer)["forward_adapters"] = _NewTokens(layer)


class _NewTokens:
    """The lookup of one `TrainableTokensLayer`. Its own writes them into a copy of the table."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer
        self._sorted: dict[str, tuple[list[int], tuple[Tensor, Tensor] | None]] = {}
        self._has_warned = False

    def __call__(self, x: Tensor, active_adapters: Sequence[str], *args: Any, **kwargs: Any) -> Any:
        layer, base = self.layer, self.layer.base_layer
        names = [name for name in active_adapters if name in layer.trainable_tokens_delta]
        is_on = bool(names) and not layer.disable_adapters and not layer.merged
        if is_on and (fallback := self._fallback(names)):
            self._warn(*fallback)
            is_on = False
        if not is_on or x.is_nested or not (tokens := self._tokens(names[0], len(base.weight))):
            return type(layer).forward_adapters(layer, x, active_adapters, *args, **kwargs)
        known, order = (tensor.to(x.device) for tensor in tokens)
        places = torch.searchsorted(known, x.long().contiguous()).clamp_(max=len(known) - 1)
        rows = F.embedding(x, base.weight, base.padding_idx)
        new = F.embedding(order[places], layer.trainable_tokens_delta[names[0]]).to(rows)
        if base.padding_idx is not None:
            new = new.where((x != base.padding_idx)[..., None], new.detach())
        rows = new.where((known[places] == x)[..., None], rows)
        scale = layer._get_embed_scale() if hasattr(layer, "_get_embed_scale") else None
        return rows if scale is None else rows * scale.to(rows.dtype)

    def _fallback(self, names: Sequence[str]) -> tuple[str, str] | None:
        """Return the setting that needs peft's own lookup, if any does, and a repair."""
        if self.layer.base_layer.max_norm is not None:
            return "max_norm", _NO_EQUAL
        if self.layer.base_layer.scale_grad_by_freq:
            return "scale_grad_by_freq", _NO_EQUAL
        return ("several active adapters", _ONE_ADAPTER) if len(names) > 1 else None

    def _warn(self, cause: str, repair: str) -> None:
        if self._has_warned or torch.compiler.is_compiling():  # A warning would break the graph.
            return
        if (weight := self.layer.base_layer.weight).numel() >= SMALLEST_TOLD_OF:
            self._has_warned = True
            warn_dense_cost(_COPIED.format(shape=tuple(weight.shape), cause=cause, repair=repair))

    def _tokens(self, name: str, rows: int) -> tuple[Tensor, Tensor] | None:
        """Return an adapter's tokens in order, and the row of each, unless they are irregular."""
        listed = list(self.layer.token_indices[name])
        if name not in self._sorted or self._sorted[name][0] != listed:
            is_regular = len(set(listed)) == len(listed) > 0
            is_regular = is_regular and min(listed) >= 0 and max(listed) < rows
            with untraced(), torch.inference_mode(False):
                tokens = torch.tensor(listed, device="cpu").sort() if is_regular else None
            self._sorted[name] = listed, None if tokens is None else (tokens.values, tokens.indices)
        return self._sorted[name][1]
