"""Finds the tables that `parallelize` is asked to shard, and refuses those that it can't."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from leanstep import _torch
from leanstep._patterns import matching
from leanstep._tables.averages import refuse_if_shown
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.weight import Weight, index_of, overlapping, why_not_a_weight
from leanstep.distributed import _group
from leanstep.distributed._sharded import Shard, find_shards
from leanstep.nn import EmbeddingCollection
from leanstep.nn._dynamic_table import DynamicTable

_CALLER = "parallelize"
_LOOKUPS = nn.Embedding | nn.EmbeddingBag
_TABLES = _LOOKUPS | DynamicTable | Shard
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_CONTAINERS += (nn.ParameterList, nn.ParameterDict)  # type: ignore[assignment]


class Holder(NamedTuple):
    """A module that has some parameter as its attribute `name`. `path` is the parameter's name."""

    path: str
    module: nn.Module
    name: str


#: The parameters to shard, in the model's order, and all who hold each.
Choice = dict[nn.Parameter, list[Holder]]


def holders_in(model: nn.Module) -> Choice:
    """Return all of a model's parameters, and all who hold each."""
    holders: Choice = collections.defaultdict(list)
    for prefix, module in model.named_modules():
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[param].append(Holder(f"{prefix}.{name}".lstrip("."), module, name))
    return holders


def named_tables(caller: str, model: nn.Module, patterns: str | Sequence[str]) -> set[Tensor]:
    """Return the tables that some patterns name. Each pattern must name one."""
    holders = holders_in(model)
    matching(caller, model, patterns)  # That checks their type.
    named: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        parts = matching(caller, model, pattern)
        tables = {t for item in parts.items() for t in _tables_in(caller, *item, holders)}
        if not tables:
            raise ValueError(
                f"{caller}: {pattern!r} matches {list(parts)[:3]}, where there is no table. Name "
                "an embedding, a collection, a module that holds one, or a bare parameter that is "
                "looked up by row. Nothing was changed."
            )
        named |= tables
    return named


def choose(model: nn.Module, patterns: str | Sequence[str]) -> Choice:
    """Return the tables that the patterns name and that are still whole. Nothing is changed."""
    holders, named = holders_in(model), named_tables(_CALLER, model, patterns)
    named -= {shard.weight for shard in find_shards(model).values()}
    choice = {param: held for param, held in holders.items() if param in named}
    tensors = [t for t in (*holders, *model.buffers()) if not is_lazy(t) and has_memory(t)]
    aliased, listed = overlapping(tensors), set(map(id, _in_plain_containers(model)))
    for param, held in choice.items():
        _check_parameter(held[0].path, param)
        if id(param) in aliased or id(param) in listed:
            _refuse(
                held[0].path,
                "the model also keeps it in a plain list or dict, or in another tensor",
                "Reach it only as an attribute of a module",
            )
        for holder in held:
            _check_holder(held[0].path, holder)
    return choice


def describe(choice: Choice) -> list[str]:
    """State all that the ranks must agree on."""
    facts = []
    for param, (holder, *_) in choice.items():
        size: object = tuple(param.shape)
        if isinstance(table := holder.module, DynamicTable):
            size = table.embedding_dim, table._limits, table._index.std, table.padding_idx
        facts.append(f"the table {holder.path} {size} of {param.dtype} to shard")
    return facts


def _tables_in(
    caller: str, name: str, part: nn.Module | nn.Parameter, holders: Choice
) -> Iterator[Tensor]:
    if not isinstance(part, nn.Module):
        if any(map(may_hold_a_table, holders[part])) and (is_lazy(part) or part.dim()):
            yield part
        return
    for path, module in part.named_modules(prefix=name):
        if isinstance(module, EmbeddingCollection):
            yield from module.weights.parameters()
        elif isinstance(module, _TABLES):
            if (weight := module._parameters.get("weight")) is None:
                raise ValueError(
                    f"{caller}: {path!r} has no table of its own, because its weight is computed "
                    "from other tensors, as after pruning or a parametrization. Remove that, and "
                    "transform the rows that it returns instead. Nothing was changed."
                )
            yield weight


def may_hold_a_table(holder: Holder) -> bool:
    """Tell a table, or a parameter of the user's own, from one of torch's other layers."""
    classes = type(holder.module).__mro__
    nearest = next(cls for cls in classes if cls.__module__.startswith("torch.nn."))
    return isinstance(holder.module, _TABLES) or nearest in _CONTAINERS


def has_memory(tensor: Tensor) -> bool:
    is_plain = isinstance(tensor, Weight) or _torch.is_ordinary(tensor)
    return is_plain and tensor.layout is torch.strided and not tensor.is_meta


def _in_plain_containers(model: nn.Module) -> Iterator[object]:
    """Yield the items of the modules' plain lists, tuples and dicts.

    A model that reached a table through one of those would get the shard, not the whole table.
    """
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, list | tuple | dict) and name != "_parameters":
                yield from value.values() if isinstance(value, dict) else value


def _check_parameter(path: str, param: Tensor) -> None:
    refuse_if_shown("parallelize", param)
    if offloaded_table(param) is not None and index_of(param) is None:
        _refuse(
            path,
            "it is offloaded, and its shard would come back into memory",
            "Offload it after parallelize. If it fits on no rank, make it a ShardedEmbedding on "
            "the meta device, and offload that with a source",
        )
    if is_lazy(param) or not has_memory(param) or not param.shape[1:].numel():
        _refuse(
            path,
            "it has no rows in memory: it is lazy, empty, sparse, a DTensor or on the meta device",
            "Materialise it. If it fits on no rank, make it a ShardedEmbedding",
        )
    if (fallback := why_not_a_weight(param)) is not None:
        _refuse(path, fallback[0], "Use a plain parameter, and shard it before anything holds it")
    if _torch.gradient_hooks(param):
        _refuse(path, "a hook on it expects the whole table's gradient", "Remove the hook")


def _check_holder(path: str, holder: Holder) -> None:
    module = holder.module
    if not may_hold_a_table(holder):
        _refuse(
            path,
            f"it is tied to {holder.path!r}, and a {type(module).__name__} needs all of its rows",
            "Give that layer a weight of its own, or leave the table replicated",
        )
    if isinstance(module, torch.jit.ScriptModule):
        _refuse(path, "TorchScript would read only this rank's rows", "Use the Python module")
    if isinstance(module, _LOOKUPS) and module.scale_grad_by_freq:
        _refuse(path, "scale_grad_by_freq needs each id's count over all ranks", "Turn it off")
    if isinstance(module, DynamicTable):
        max_rows, ranks = module._limits.max_rows, _group.position()[1]
        if max_rows is not None and max_rows < ranks:
            _refuse(path, f"max_rows={max_rows} leaves one of {ranks} ranks with none", "Raise it")
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            _refuse(path, "a shard's extra state must name its owner", "Keep yours in a buffer")
        module._check_loaded()
    elif index_of(module._parameters[holder.name]) is not None:  # type: ignore[arg-type]
        _refuse(path, f"{holder.path!r} is tied to a dynamic table", "Share the module instead")


def _refuse(path: str, cause: str, repair: str) -> NoReturn:
    raise ValueError(
        f"{_CALLER}: {path!r} can't be sharded, because {cause}. {repair}. Nothing was changed."
    )
