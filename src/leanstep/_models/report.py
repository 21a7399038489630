"""Reports what a step costs each table of a model, and why."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._models.selection import reasons_to_stay_dense
from leanstep._registry import SPARSIFIED, UNNAMED
from leanstep._tables.binding import Binding
from leanstep._tables.modules import is_table_module
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.planner import Planner
from leanstep.nn._collection import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable
from leanstep.optim import Optimizer

_COSTS = {"sparse": "rows in the batch", "replay": "replay", "dense": "every row"}


class _Entry(NamedTuple):
    """One table as the user knows it.

    Attributes:
        why_dense: Why its module has `sparse=False`, if it has.
    """

    name: str
    shape: tuple[int, ...]
    param: Tensor
    why_dense: str = ""


def summary(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Print each of a model's tables by name, with what a step costs it and why.

    Call it after a few steps. It changes nothing, and brings no row up to date. A step costs a
    table the "rows in the batch", or "every row", or a "replay": the arithmetic for every row, but
    the memory traffic for only a few. Sweeps are listed too: the times when something else needed
    every row.

    Args:
        model: Any module.
        optimizer: One of leanstep's, or Accelerate's wrapper of one.

    Examples:
        >>> import torch, leanstep
        >>> words, places = torch.nn.Embedding(50_000, 16), torch.nn.Embedding(512, 16)
        >>> model = torch.nn.ModuleDict({"words": leanstep.sparsify(words), "places": places})
        >>> opt = leanstep.optim.AdamW(model.parameters())
        >>> (words(torch.tensor([7])) + places(torch.tensor([0]))).sum().backward()
        >>> opt.step()
        >>> leanstep.summary(model, opt)
        table   shape        a step costs       why
        words   50,000 x 16  rows in the batch  its gradient is sparse
        places  512 x 16     every row          sparse=False: call leanstep.sparsify(model)
    """
    inner: Any = optimizer
    while not isinstance(inner, Optimizer) and hasattr(inner, "optimizer"):
        inner = inner.optimizer
    if not isinstance(model, nn.Module) or not isinstance(inner, Optimizer):
        found = (f"{type(x).__module__}.{type(x).__name__}" for x in (model, inner))
        raise TypeError(
            f"summary: got a {' and a '.join(found)}. Pass a torch.nn.Module and an optimizer "
            "from leanstep.optim."
        )
    planner = inner._planner
    trained = {id(param) for group in inner.param_groups for param in group["params"]}
    lines = [("table", "shape", "a step costs", "why")]
    for entry in _entries(model, planner):
        cost, why = _explain(entry, planner, trained=id(entry.param) in trained)
        if (table := offloaded_table(entry.param)) is not None:
            why += f". It is offloaded, with a cache of {table.cache.capacity:,} rows"
        lines.append((entry.name, " x ".join(f"{size:,}" for size in entry.shape), cost, why))
    if len(lines) == 1:
        print("The model has no embedding table, and no parameter has had a sparse gradient.")
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _entries(model: nn.Module, planner: Planner) -> Iterator[_Entry]:
    """Yield the tables of modules, and then any other parameter that is or may be a table."""
    reasons, listed = reasons_to_stay_dense(model), set()
    for name, module in model.named_modules():
        for entry in _entries_of(name, module, reasons.get(module)):
            listed.add(id(entry.param))
            yield entry
    for name, param in model.named_parameters():
        binding = planner.bindings.get(id(param))
        if id(param) in listed:
            continue
        if SPARSIFIED in vars(param) or (binding is not None and binding.table is not None):
            yield _Entry(name, tuple(param.shape), param)
        elif UNNAMED in vars(param):
            why = f"if it is a table, call leanstep.sparsify(model, {name!r})"
            yield _Entry(name, tuple(param.shape), param, why)


def _entries_of(name: str, module: nn.Module, reason: str | None) -> Iterator[_Entry]:
    label = name or type(module).__name__
    if isinstance(module, EmbeddingCollection):
        params = dict(module.weights.named_parameters())  # These are the shards, if it has any.
        for key, shape in module._shapes.items():
            yield _Entry(f"{name}[{key}]" if name else key, shape, params[str(shape[1])])
    elif isinstance(module, DynamicTable):
        yield _Entry(label, (module.num_embeddings, module.embedding_dim), module.weight)
    elif is_table_module(module):
        params = dict(module.named_parameters())
        # A parametrization keeps what is trained under another name.
        weight = params.get("weight", max(params.values(), key=_size, default=None))
        if weight is not None:
            fix = "set sparse=True" if reason is None else "call leanstep.sparsify(model)"
            why = "" if module.sparse else f"sparse=False: {reason or fix}"
            yield _Entry(label, () if is_lazy(weight) else tuple(weight.shape), weight, why)


def _size(param: Tensor) -> int:
    return 0 if is_lazy(param) else param.numel()


def _explain(entry: _Entry, planner: Planner, *, trained: bool) -> tuple[str, str]:
    """Return what a step costs a table, and why."""
    binding = planner.bindings.get(id(entry.param))
    if not entry.param.requires_grad:
        return "nothing", "it is frozen"
    if not trained:
        return "nothing", "it is not in this optimizer"
    if binding is None or binding.cost is None:
        if entry.why_dense:
            return _COSTS["dense"], entry.why_dense
        since = " since it was loaded" if binding is not None and binding.count.value else ""
        return "not known", f"it has yet to take a step{since}"
    kind, why = binding.cost
    if kind == "dense" and not why:
        why = entry.why_dense or _dense_gradient(binding, planner)
    counts = [] if binding.table is None else binding.table.sweeps.most_common(3)
    sweeps = ", ".join(f"{count:,} by {cause}" for cause, count in counts)
    why = why or "its gradient is sparse"
    if sweeps:
        why += f". Sweeps in {planner.costs.steps:,} steps: {sweeps}"
    return _COSTS[kind], why


def _dense_gradient(binding: Binding, planner: Planner) -> str:
    found = planner.dense_gradients.causes.get(binding)
    if found is None:
        return "its gradient is dense"
    decay = "" if found.decay is None else f" (equal to weight_decay={found.decay:.5g})"
    return f"its gradient is dense, likely from {found.cause}{decay}"
