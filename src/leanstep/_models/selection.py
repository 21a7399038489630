"""Chooses the tables that gain by being sparse."""

import collections
import inspect
import warnings
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanstep import _ddp
from leanstep._models import adapters, bare
from leanstep._shards import is_shard
from leanstep._tables import gradient, modules
from leanstep._tables.weight import Weight, overlapping
from leanstep._warnings import DenseCostWarning
from leanstep.optim import _sparse_operators

_M = TypeVar("_M", bound=nn.Module)
_Lookup = nn.Embedding | nn.EmbeddingBag

_WRAPPED = "DistributedDataParallel has already planned for dense gradients"


def sparsify(model: _M, names: str | Sequence[str] | None = None) -> _M:
    """Set `sparse=True` on each `nn.Embedding` and `nn.EmbeddingBag` that can gain by it.

    With one of leanstep's optimizers, training then gives the same results at the cost of the rows
    in each batch. Their gradients still act as dense ones, under any optimizer. A table is left as
    it is if it is frozen, tied to another kind of layer, or used in a way that needs a dense
    gradient. `summary` gives the reason for each. Call this after freezing parts of the model, and
    before wrapping it for distributed training.

    Peft's LoRA adapters and trainable tokens on the embeddings cost their rows too, whether they
    are added before this call or after it. DoRA doesn't, and nor does LoRA under a compiler or with
    state that is kept by row (a row-wise optimizer, `SmartDecayAdam` or `state_bits=8`).

    In a pickled model, or with weights that `torch.func` supplies, torch sees only `sparse=True`,
    which its dense optimizers refuse. Call this again, or set the table's `sparse` to False.

    Args:
        model: Any module. It is changed in place.
        names: More tables, as `fnmatch` patterns over `named_parameters()` and `named_modules()`.
            `table[ids]`, `F.embedding`, `F.embedding_bag` and `index_select` then cost their rows.
            A module stands for its own parameters, and those that no layer below it owns.
            Under `torch.compile`, only `F.embedding(..., sparse=True)` costs its rows.

    Returns:
        The same model.

    Examples:
        >>> import torch, leanstep
        >>> words, places = torch.nn.Embedding(50_000, 16), torch.nn.Embedding(512, 16)
        >>> model = leanstep.sparsify(torch.nn.ModuleList([words, places.requires_grad_(False)]))
        >>> words.sparse, places.sparse
        (True, False)
        >>> factors = torch.nn.ParameterDict({"users": torch.randn(50_000, 16)})
        >>> factors = leanstep.sparsify(factors, "users")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sparsify: got a {type(model).__name__}. Pass a torch.nn.Module.")
    named = set() if names is None else bare.find(model, names)
    _sparse_operators.install()
    reasons = reasons_to_stay_dense(model)
    if _WRAPPED in reasons.values():
        warnings.warn(
            f"sparsify: a table stays dense, because {_WRAPPED}. Call sparsify before wrapping "
            "the model.",
            DenseCostWarning,
            stacklevel=2,
        )
    for table, reason in reasons.items():
        if not reason:
            make_sparse(table)
            named.discard(table.weight)
    bare.make_tables(model, named)
    adapters.serve(model)
    bare.watch_the_rest(model)
    return model


def make_sparse(table: _Lookup) -> None:
    if not table.sparse:
        gradient.mark_as_sparsified(table)
    table.sparse = True
    modules.own_tables(table)


def reasons_to_stay_dense(model: nn.Module) -> dict[_Lookup, str]:
    """Say for each of torch's tables in a model why it should not be sparse, or else ''."""
    named = dict(model.named_modules())
    holders = collections.defaultdict(list)
    for name, module in named.items():
        for param in module.parameters(recurse=False):
            holders[param].append(name)
    wrappers = [m for m in named.values() if isinstance(m, DistributedDataParallel)]
    wrappers += _ddp.living_wrappers()  # The model may be inside one.
    wrapped = {module for wrapper in wrappers for module in wrapper.modules()}
    own = {m: _own_reason(m) for m in named.values() if isinstance(m, _Lookup)}
    aliased = overlapping([p for p in holders if _is_plain(p)])

    def reason(table: _Lookup) -> str:
        if own[table]:
            return own[table]
        for name in holders[table.weight]:
            other = named[name]
            if not isinstance(other, _Lookup) or own[other] or other.weight is not table.weight:
                return f"it is tied to {name or 'a parameter of the model itself'}"
            if _looks_up_for_its_children(named[name.rpartition(".")[0]]):
                return "its parent has a lookup of its own"
        if id(table.weight) in aliased:
            return "it shares memory with another parameter"
        return _WRAPPED if table in wrapped and not table.sparse else ""

    return {table: reason(table) for table in own}


def _is_plain(param: Tensor) -> bool:
    kind = param._plain_class if isinstance(param, Weight) else type(param)
    return kind is nn.Parameter and param.layout is torch.strided


def _own_reason(table: _Lookup) -> str:
    weight = dict(table.named_parameters(recurse=False)).get("weight")
    if weight is None:
        return "its weight is computed from other parameters"
    if not weight.requires_grad:
        return "it is frozen"
    if is_shard(weight):
        return "it is sharded, and its lookups cost their rows already"
    if not _is_plain(weight):
        return f"its weight is a {type(weight).__name__}"
    if table.scale_grad_by_freq:
        return "torch has no sparse gradient for scale_grad_by_freq"
    if isinstance(table, nn.EmbeddingBag) and table.mode == "max":
        return "torch has no sparse gradient for mode='max'"
    if not _leaves_the_lookup_to_torch(table):
        return "its class has a lookup of its own"
    return ""


def _leaves_the_lookup_to_torch(table: _Lookup) -> bool:
    """Tell whether each `forward` above torch's calls the next, and has no use for `sparse`.

    One that passes `sparse` on by itself may do so for a weight that it has computed, through
    operators whose backward pass refuses a sparse gradient.
    """
    for cls in type(table).__mro__:
        if cls in (nn.Embedding, nn.EmbeddingBag):
            break
        if "forward" in vars(cls):
            code = getattr(inspect.unwrap(vars(cls)["forward"]), "__code__", None)
            if code is None or "forward" not in code.co_names or "sparse" in code.co_names:
                return False
    return True


def _looks_up_for_its_children(module: nn.Module) -> bool:
    """Tell whether `forward` may pass a child's `sparse` on, for a weight that it has computed."""
    forward = inspect.getattr_static(type(module), "forward")
    code = getattr(inspect.unwrap(forward), "__code__", None)
    names = set(code.co_names if code and not isinstance(module, _Lookup) else ())
    return {"sparse", "weight"} <= names and not names.isdisjoint({"embedding", "embedding_bag"})
