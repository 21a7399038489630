"""Shards the tables of a model that was written for one process, and leaves its code alone.

A parameter stays the same object, so optimizers keep it, but is cut down to this rank's rows. Its
modules still list it, and their attribute of that name becomes a `StandIn` for the whole table.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._interrupts import Uninterrupted
from leanstep._tables import gradient
from leanstep._tables.lock import LOCK
from leanstep._tables.modules import is_table_module
from leanstep._tables.weight import Weight
from leanstep.distributed import _dynamic, _group
from leanstep.distributed._choice import Choice, Holder
from leanstep.distributed._collection import ShardedEmbeddingCollection
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._sharded import CUT_TABLES, find_shards
from leanstep.distributed._sharded_parameter import (
    ShardedParameter,
    StateDictHooks,
    scatter_from_rank_0,
)
from leanstep.distributed._stand_in import stand_in_for
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable
from leanstep.nn._pending import replace_node

_SHARDED_CLASSES: dict[type, type] = {
    DynamicEmbedding: _dynamic.ShardedDynamicEmbedding,
    DynamicEmbeddingBag: _dynamic.ShardedDynamicEmbeddingBag,
    EmbeddingCollection: ShardedEmbeddingCollection,
}


def shard(
    caller: str, model: nn.Module, choice: Choice, sparse: Collection[Tensor], *, sync: bool
) -> None:
    """Shard the chosen tables, starting from rank 0's if `sync`. Every rank must call this.

    `sparse` are the bare parameters whose gradients the user knows to be sparse.
    """
    tables = [module for module in model.modules() if is_table_module(module) and module.sparse]
    sparse = {*sparse, *(param for module in tables for param in module.parameters())}
    for param, holders in choice.items():
        param.grad = None
        if isinstance(table := holders[0].module, DynamicTable):
            _change_class(table)
            _dynamic.keep_own_ids(caller, table, sync=sync)  # type: ignore[arg-type]
            continue
        if param not in sparse:  # The gradient must still look dense to torch's optimizers.
            gradient.mark_as_sparsified(param)
        _cut(caller, param, holders, sync=sync)
    for module in model.modules():
        if isinstance(module, EmbeddingCollection) and find_shards(module):
            _change_class(module)


def _cut(caller: str, param: nn.Parameter, holders: list[Holder], *, sync: bool) -> None:
    shape, layout = param.shape, RowSharding(len(param), *_group.position())
    if sync:
        rows = scatter_from_rank_0(caller, param, layout)
    else:
        rows = param.detach()[layout.rank :: layout.ranks]
        rows = rows.clone(memory_format=torch.contiguous_format)
    with Uninterrupted(LOCK):
        param.data = rows
        del rows
        if isinstance(param, Weight):  # A graph from before may hold a node with the old shape.
            replace_node(param)
        table = ShardedParameter(holders[0].path.removesuffix(".weight"), shape, param)
        stand_in = stand_in_for(table)
        for _, module, name in holders:
            table.holders.append((module._parameters, name))
            vars(module).setdefault(CUT_TABLES, {})[name] = table
            vars(module)[name] = stand_in  # Python looks here before torch looks among parameters.
            hooks = StateDictHooks(table, name)
            # Torch sets an attribute on the hook, which a method can't take.
            module.register_state_dict_post_hook(functools.partial(hooks.after_saving))
            module.register_load_state_dict_pre_hook(hooks.before_loading)


def _change_class(module: nn.Module) -> None:
    cls: type = type(module)
    module.__class__ = _sharded_class(cls)


@functools.cache
def _sharded_class(cls: type) -> type:
    """Return the sharded counterpart of a class of ours, or of the user's subclass of one."""
    ours = next(_SHARDED_CLASSES[base] for base in cls.__mro__ if base in _SHARDED_CLASSES)
    if issubclass(cls, ours):
        return cls
    if cls in _SHARDED_CLASSES:
        return ours

    def reduce(self: Any, protocol: int) -> Any:  # Pickle couldn't find this class by its name.
        return _blank, (cls,), self.__getstate__()

    return type(cls.__name__, (cls, ours), {"__reduce_ex__": reduce})


def _blank(cls: type) -> Any:
    return object.__new__(_sharded_class(cls))
