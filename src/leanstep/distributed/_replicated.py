"""Finds the tables that every rank holds whole, and has the ranks agree on their model."""

import functools
from collections.abc import Collection
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from leanstep._storage.id_map import distinct
from leanstep._tables.modules import is_table_module, own_bare_tables, own_tables, table_weights
from leanstep._tables.offloaded import offloaded_table
from leanstep.distributed import _dynamic, _group
from leanstep.distributed._sharded import Shard, find_shards
from leanstep.nn import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable

_SAMPLED = 256  # rows


def dynamic_tables(model: nn.Module) -> dict[str, DynamicTable]:
    """Find, by name, the dynamic tables that each rank holds whole."""
    modules = model.named_modules()
    return {name: m for name, m in modules if isinstance(m, DynamicTable) and not m._is_sharded}


def refuse_max_norm(caller: str, name: str, module: nn.Module) -> None:
    max_norm = module.max_norm if isinstance(module, nn.Embedding | nn.EmbeddingBag) else None
    if max_norm is not None and _group.has_peers():
        raise ValueError(
            f"{caller}: the table {name!r} has max_norm={max_norm}, so each rank would rescale the "
            "rows that it looks up, and the replicas would drift apart. Shard that table, or drop "
            "max_norm."
        )


def find_tables(caller: str, model: nn.Module, ignored: Collection[Tensor]) -> set[Tensor]:
    """Return the weights of the replicated modules whose gradients are lists of rows."""
    tables = {table.weight for table in dynamic_tables(model).values()}
    for name, module in model.named_modules():
        if is_table_module(module) and module.sparse and not isinstance(module, Shard):
            if weights := set(table_weights(module)).difference(ignored):
                refuse_max_norm(caller, name, module)
                own_tables(module)
            tables |= weights
    return (tables | own_bare_tables(model)).difference(ignored)


def take_first_rows(caller: str, tensor: Tensor) -> None:
    """Replace a tensor by rank 0's. Of a table with a source, only the touched rows travel."""
    if (table := offloaded_table(tensor)) is None:
        return _group.broadcast(caller, tensor.detach())
    rows: Tensor | range = range(len(tensor))
    if table.fingerprint is not None:
        table.check_lent_memory()
        own = table.cache.touched_rows()
        touched = distinct(*_group.gather_objects(caller, own))
        sample = np.setdiff1d(np.linspace(0, len(tensor) - 1, _SAMPLED, dtype=np.int64), touched)
        values = table.copy_rows(table.weights.field, torch.from_numpy(sample)).double()
        fact = f"an offloaded table whose idle rows have the checksum {crc32(values.numpy().data)}"
        _group.require_same(caller, [fact], "Load the checkpoint on every rank.")
        rows = torch.from_numpy(touched)
    table.edit(rows, functools.partial(_group.broadcast, caller))


def synchronize_replicas(
    caller: str,
    model: nn.Module,
    tables: Collection[Tensor],
    ignored: Collection[Tensor],
    to_shard: Collection[Tensor] = (),
) -> None:
    """Raise on every rank unless their models are alike. Dynamic tables then admit ids together."""
    shards = find_shards(model)
    dynamic = {name: t for name, t in dynamic_tables(model).items() if t.weight not in to_shard}
    facts = [f"the sharded {k}weight {t._layout.rows, t.embedding_dim}" for k, t in shards.items()]
    facts += [_dynamic.describe_replica(name, table) for name, table in dynamic.items()]
    facts += [
        f"the collection {name!r} of {module._shapes}"
        for name, module in model.named_modules()
        if isinstance(module, EmbeddingCollection)
    ]
    left_out = {table.weight for table in shards.values()}.union(ignored, to_shard)
    facts += [
        f"the {'sparse ' * (p in tables)}parameter {name} {tuple(p.shape)} of {p.dtype}"
        for name, p in model.named_parameters(remove_duplicate=False)
        if p not in left_out
    ]
    facts += [
        f"{name} offloaded, from the source {on_disk.fingerprint}"
        for name, p in model.named_parameters()
        if p not in left_out and (on_disk := offloaded_table(p)) is not None
    ]
    _group.require_same(caller, facts, "Build the same model on every rank.")
    for name, table in dynamic.items():
        _dynamic.take_first_seed(caller, table)
        table._name, table._share = name, _dynamic.sharing()
