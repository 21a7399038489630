"""Data parallelism for a model with any mix of sharded tables, replicated tables and layers."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from leanstep import _ddp, _torch
from leanstep.distributed import _averager, _choice, _group, _in_place, _replicated
from leanstep.distributed._sharded import CUT_TABLES, Shard, find_shards

_CALLER = "parallelize"

#: DDP's options that only say when, in the backward pass, it starts to average.
_TIMING_OPTIONS = (
    "find_unused_parameters",
    "static_graph",
    "delay_all_reduce_named_params",
    "param_to_hook_all_reduce",
)


class _Wrapper(nn.Module):
    """Keeps an averager on the model, also in a copy, whose parameters have lost their hooks."""

    module: nn.Module

    def _start_averaging(self) -> None:
        if _group.has_peers():
            _averager.Averager(self, _torch.reduced_by_ddp(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_averaging()


class WithDDP(_Wrapper, DistributedDataParallel):
    """The wrapper of a model that has a dense parameter to train."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _averager.before_forward(self)
        _averager.after_forward(self, output := super().forward(*args, **kwargs))
        return output


class WithoutDDP(_Wrapper):
    """Stands in for DDP where it would refuse: with no process group, or nothing but tables."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        _averager.before_forward(self)
        _averager.after_forward(self, output := self.module(*args, **kwargs))
        return output

    no_sync = DistributedDataParallel.no_sync


Parallel = DistributedDataParallel | WithoutDDP


def unwrap(model: nn.Module) -> nn.Module:
    """Return the user's own module, from inside `parallelize`, DDP and `torch.compile`."""
    inner = model.module if isinstance(model, Parallel) else _torch.uncompiled(model)
    return model if inner is model else unwrap(inner)


def parallelize(
    model: nn.Module,
    shard: str | Sequence[str] | None = None,
    *,
    sparse: Iterable[Tensor] = (),
    **options: Any,
) -> Parallel:
    """Wrap a model for data-parallel training. Every rank must call this.

    Each rank keeps its own rows of a sharded table. The rest is copied from rank 0, and gradients
    are averaged in every backward pass: by all-gather for `nn.Embedding` and `nn.EmbeddingBag`
    with `sparse=True` and for leanstep's own tables, and by all-reduce for the rest. That also
    holds when the model itself is called, and for parameters that are frozen or unfrozen later.

    So every rank must take part in each backward pass outside `no_sync()`. For gradients on one
    rank alone, use `torch.autograd.grad`. With sharded tables, dense gradients are averaged after
    the backward pass and not during it, since NCCL can deadlock unless all ranks issue their
    collectives in one order. If only some ranks read a whole replicated table, as `torch.save`
    does, the replicas come to differ by rounding: call `optimizer.flush()` on every rank first.

    A table that `shard` names must fit in each rank's memory at first. Afterwards `parameters()`
    has the shard, while the module's attribute acts as the whole table, and every rank must use
    that attribute together. A lookup in it exchanges rows, any other read fetches the rows that it
    reaches, and a write must be the same on every rank. An optimizer from before keeps its rows'
    state. A reference to the weight from before is to this rank's shard.

    Args:
        model: The model, already on its device.
        shard: `fnmatch` patterns over the names of its modules and parameters. The embeddings,
            bags, collections, dynamic tables and bare parameters that they name are sharded in
            place, with rank 0's values. Naming a module names the table modules within it.
        sparse: Any other parameters whose gradients are sparse, as `leanstep.gather` makes them.
        **options: For `DistributedDataParallel`, such as `find_unused_parameters`.

    Returns:
        A module to call in place of `model`, with `.module` and `.no_sync()`. It is a
        `DistributedDataParallel` if there is a process group and a dense parameter to train.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedEmbeddingBag, parallelize
        >>> model = torch.nn.Sequential(ShardedEmbeddingBag(100, 8), torch.nn.Linear(8, 3))
        >>> parallelize(model)(torch.tensor([[1, 2], [98, 99]])).shape
        torch.Size([2, 3])
        >>> model = torch.nn.Sequential(torch.nn.EmbeddingBag(100, 8), torch.nn.Linear(8, 3))
        >>> parallelize(model, shard="0")(torch.tensor([[1, 2], [98, 99]])).shape
        torch.Size([2, 3])
    """
    sparse, syncs = list(sparse), options.get("init_sync", True)
    choice, replicated = _group.together(_CALLER, _plan, model, shard, sparse, options)
    _group.require_same(_CALLER, _choice.describe(choice), "Shard the same tables on every rank.")
    _replicated.synchronize_replicas(_CALLER, model, replicated, (), choice)
    _in_place.shard(_CALLER, model, choice, sparse, sync=syncs)
    tables = find_shards(model)
    shards = {table.weight for table in tables.values()}
    named = _torch.named_for_ddp(model)
    for prefix, table in tables.items():
        table._name = prefix.removesuffix(".")
        table._synchronize(table._caller())

    ours = {name for name, param in named.items() if param in shards or param in replicated}
    left = ours.union(_torch.ignored_by_ddp(model))
    dense = [param for name, param in named.items() if name not in left and param.requires_grad]
    wrapped: WithDDP | WithoutDDP
    if dense and _group.has_group():
        if tables:  # Everything is then averaged at the end of the backward pass.
            options = {key: value for key, value in options.items() if key not in _TIMING_OPTIONS}
        with _torch.hidden_from_ddp(model, ours):
            wrapped = WithDDP(model, **options)
        unsynced: list[Tensor] = list(replicated)
    else:
        wrapped = WithoutDDP(model)
        unsynced = [*(p for p in model.parameters() if p not in shards), *model.buffers()]

    for tensor in unsynced if _group.has_peers() and syncs else ():
        _replicated.take_first_rows(_CALLER, tensor)
    if _group.has_peers():
        _ddp.restart_averages(model)
    wrapped._start_averaging()
    return wrapped


def _plan(
    model: nn.Module,
    patterns: str | Sequence[str] | None,
    listed: list[Tensor],
    options: dict[str, Any],
) -> tuple[_choice.Choice, dict[Tensor, None]]:
    """Check the arguments. Return the tables to shard and to replicate, in the model's order."""
    if any(isinstance(module, Parallel) for module in model.modules()):
        raise ValueError(
            f"{_CALLER}: the model is already wrapped, by parallelize or DistributedDataParallel. "
            "Pass the model itself, once."
        )
    for name in ("process_group", "device_mesh"):
        if options.get(name) is not None:
            raise ValueError(f"{_CALLER}: only the default process group is served. Drop `{name}`.")
    tables, choice = find_shards(model), {}
    for table in tables.values():
        table._check_shard(_CALLER)
    if patterns is not None:
        inspect.signature(DistributedDataParallel).bind(model, **options)  # before any is cut
        choice = _choice.choose(model, patterns)
    shards, sparse = {table.weight for table in tables.values()}, set(listed)
    if not sparse <= set(model.parameters()):
        raise ValueError(
            f"{_CALLER}: `sparse` lists something that is not one of the model's parameters. Pass "
            "a list of the parameters themselves, as in sparse=[model.bias]."
        )
    for name, module in model.named_modules():
        own, cut = dict(module.named_parameters(recurse=False)), vars(module).get(CUT_TABLES, {})
        if own.get("weight") not in choice and "weight" not in cut:
            _replicated.refuse_max_norm(_CALLER, name, module)
        if not isinstance(module, Shard) and any(own[k] in shards for k in own if k not in cut):
            raise ValueError(
                f"{_CALLER}: the module {name!r} is tied to a sharded table, of which it would see "
                "only this rank's rows. Give it a weight of its own, or don't shard that table."
            )
    names = _torch.ignored_by_ddp(model)
    ignored = {param for name, param in model.named_parameters() if name in names}
    ignored = ignored.union(shards, choice)
    sparse = _replicated.find_tables(_CALLER, model, ignored) | (sparse - ignored)
    return choice, dict.fromkeys(p for p in model.parameters() if p in sparse)
