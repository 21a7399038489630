"""Chooses the tables of a model that are to leave memory, checks them all, and moves them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import torch
import xxhash
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep._models import adapters
from leanstep._models.selection import make_sparse, reasons_to_stay_dense
from leanstep._offload.keys import Keys
from leanstep._offload.moving import keep_on_host
from leanstep._storage.budget import Budget
from leanstep._storage.directory import Directory
from leanstep._storage.safetensors import Stored, StoredRows, TensorFiles
from leanstep._tables.gradient import mark_as_sparsified
from leanstep._tables.modules import is_meant_to_be_sparse, is_table_module
from leanstep._tables.offloaded import offload_parameter, offloaded_table, why_not_offloaded
from leanstep._tables.weight import index_of, overlapping
from leanstep.distributed import _group
from leanstep.distributed._choice import (
    Choice,
    Holder,
    has_memory,
    holders_in,
    may_hold_a_table,
    named_tables,
)
from leanstep.distributed._layout import RowSharding
from leanstep.distributed._sharded import sharded_tables
from leanstep.nn import EmbeddingCollection
from leanstep.optim import _sparse_operators

_M = TypeVar("_M", bound=nn.Module)


def offload(
    model: _M,
    names: str | Sequence[str],
    *,
    directory: str | os.PathLike[str],
    memory: int | None = None,
    source: str | os.PathLike[str] | None = None,
) -> _M:
    """Keep some of a model's tables on disk, with a cache of their rows in memory.

    With one of leanstep's optimizers, training gives the same results as in memory. The tables'
    gradients are sparse, as after `sparsify`. They stay on the host when the model is moved to a
    device, and only a batch's rows travel. The state of an optimizer that was made earlier leaves
    memory at its next step.

    Args:
        model: Any module. It is changed in place.
        names: `fnmatch` patterns over `named_modules()` and `named_parameters()`. A module stands
            for the embeddings in it. A bare parameter must be named itself.
        directory: Where rows go that don't fit the cache. It is scratch space for one model at a
            time, and no checkpoint: `leanstep.save` makes those.
        memory: The bytes of cache for all these tables together, optimizer's state included. By
            default, a share of what the process may use.
        source: A safetensors file, an index of such files, or their folder. The tables then start
            from its rows, cast to their own dtype, and may be on the meta device. It is never
            written or read whole, and must stay as it is. A table's key there is its name, give or
            take a prefix, or else its pieces are `table.shard_0.weight` and so on.

    Returns:
        The same model.

    Examples:
        >>> import tempfile, torch, leanstep
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100_000, 16), torch.nn.Linear(16, 1))
        >>> model = leanstep.offload(model, "0", directory=tempfile.mkdtemp(), memory=2**20)
        >>> optimizer = leanstep.optim.AdamW(model.parameters())
        >>> model(torch.tensor([7, 99_999])).sum().backward()
        >>> optimizer.step()
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"offload: got a {type(model).__name__}. Pass a torch.nn.Module.")
    holders, named = holders_in(model), named_tables("offload", model, names)
    chosen = {param: held for param, held in holders.items() if param in named}
    root, budget = Path(directory).expanduser(), Budget(memory)
    for param, held in chosen.items():
        _check(param, held, has_source=source is not None)
    _check_memory_is_own(model, chosen)
    sources = {} if source is None else _sources(model, chosen, Path(source).expanduser())
    folders = {param: root / _folder_name(held[0].path) for param, held in chosen.items()}
    for param, held in chosen.items():
        if (cause := why_not_offloaded(param, sources.get(param))) is not None:
            _refuse(held[0].path, cause, "Repair that, or leave it out")
    for folder in folders.values():
        Directory(folder)  # That raises if it is in use, and lets go of it at once.
    reasons = reasons_to_stay_dense(model)
    _sparse_operators.install()
    try:
        for param, held in chosen.items():
            offload_parameter(param, folders[param], budget, sources.get(param))
            for _, module, _ in held:
                if isinstance(module, nn.Embedding | nn.EmbeddingBag) and not reasons[module]:
                    make_sparse(module)
            if index_of(param) is None and not is_meant_to_be_sparse(param):
                mark_as_sparsified(param)
    finally:  # If the disk fills up, the tables that have moved stay usable.
        keep_on_host(model)
        adapters.serve(model)
    return model


def _folder_name(name: str) -> str:
    """Return a name for a table's folder that any file system takes, and that is no other's."""
    label = re.sub(r"[^A-Za-z0-9]+", "_", name)[-48:]
    digest = xxhash.xxh3_64_hexdigest(name.encode(errors="surrogatepass"))
    return f"{label}-{digest}-rank-{_group.position()[0]}"


def _check(param: Tensor, held: list[Holder], *, has_source: bool) -> None:
    path = held[0].path
    if is_lazy(param) or param.is_sparse:
        _refuse(path, "it is lazy or sparse", "Make it an ordinary parameter")
    if has_source and index_of(param) is not None:
        cause = "it is keyed by raw ids, which a source doesn't have"
        _refuse(path, cause, "Offload it without one, and fill it with assign")
    for holder in held:
        module = holder.module
        if not may_hold_a_table(holder):
            cause = f"it is tied to {holder.path!r}, and a {type(module).__name__} reads every row"
            _refuse(path, cause, "Give that layer a weight of its own")
        if is_table_module(module) and param.requires_grad:
            if getattr(module, "scale_grad_by_freq", False):
                _refuse(path, "scale_grad_by_freq gives a dense gradient", "Turn it off")
            if isinstance(module, nn.EmbeddingBag) and module.mode == "max":
                _refuse(path, "mode='max' gives a dense gradient", "Use 'sum' or 'mean'")


def _check_memory_is_own(model: nn.Module, chosen: Choice) -> None:
    tensors = [t for t in (*model.parameters(), *model.buffers()) if not is_lazy(t)]
    aliased = overlapping([t for t in tensors if has_memory(t) and not offloaded_table(t)])
    for param, held in chosen.items():
        if id(param) in aliased and any(param.stride()):  # With none, it only holds a place.
            cause = "another of the model's tensors shares its memory, and would be left behind"
            _refuse(held[0].path, cause, "Tie them by giving both modules the same Parameter")


def _refuse(path: str, cause: str, repair: str) -> NoReturn:
    raise ValueError(
        f"offload: {path!r} can't be offloaded, because {cause}. {repair}. Nothing was changed."
    )


def _sources(model: nn.Module, chosen: Choice, path: Path) -> dict[Tensor, StoredRows]:
    """Find each table's rows in the files, or this rank's share of them."""
    layouts = {table.weight: table._layout for table in sharded_tables(model).values()}
    everything = list(model.named_parameters(remove_duplicate=False))
    sources: dict[Tensor, StoredRows] = {}
    try:
        keys = Keys(TensorFiles(path))
        for param in chosen:
            rows, rank, ranks = layouts.get(param, RowSharding(len(param), 0, 1))
            names = [name for name, other in everything if other is param]
            others = [n for n, p in everything if p is not param and p.shape == param.shape]
            pieces = _collected(model, keys, param, names) or keys.table(
                names, others, (rows, *param.shape[1:])
            )
            sources[param] = StoredRows(pieces, rank, ranks)
    except ValueError as error:
        raise ValueError(f"offload: {error} Nothing was changed.") from None
    return sources


def _collected(model: nn.Module, keys: Keys, param: Tensor, names: list[str]) -> list[Stored]:
    """Return the pieces of a collection's parameter, if its tables were saved each by itself."""
    for path, module in model.named_modules():
        if isinstance(module, EmbeddingCollection) and (tables := module._tables_in(param)):
            prefix = f"{path}." if path else ""
            if keys.find(names, ()):  # They were saved as a collection, which must be like this.
                for key in keys.find([f"{prefix}_extra_state"], ()):
                    stored = keys.files[key]
                    data = bytearray(stored.sample(range(stored.shape[0])))
                    module.set_extra_state(torch.frombuffer(data, dtype=stored.dtype).float())
                return []
            own = {f"{prefix}{name}.weight": len(rows) for rows, name in tables.items()}
            return [
                piece
                for name, rows in own.items()
                for piece in keys.table([name], own.keys() - {name}, (rows, param.shape[1]))
            ]
    return []
