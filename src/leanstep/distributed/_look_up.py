"""Lookups in several tables for the latency of one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from leanstep._torch import eager, has_module_hooks
from leanstep.distributed import _group
from leanstep.distributed._dynamic import ShardedDynamicEmbedding, ShardedDynamicEmbeddingBag
from leanstep.distributed._sharded import CUT_TABLES, exchange
from leanstep.distributed._sharded_parameter import LookupOptions
from leanstep.distributed._tables import ShardedEmbedding, ShardedEmbeddingBag

_CLASSES = (
    ShardedEmbedding,
    ShardedEmbeddingBag,
    ShardedDynamicEmbedding,
    ShardedDynamicEmbeddingBag,
)


@eager
def look_up(calls: Iterable[Sequence[Any]]) -> list[Tensor]:
    """Return `[table(*arguments) for table, *arguments in calls]`, in one exchange between ranks.

    The sharded tables may differ in class, size and width. Each dtype and device among them takes
    an exchange. Any other module, and a table with hooks or another `forward`, is simply called,
    so it must be such on every rank.

    Tables that share an exchange share its backward pass, so each rank's loss may use any of their
    results, but at least one. A table whose result no rank uses gets no gradient.

    Args:
        calls: Tuples of a table and its positional arguments. Every rank lists the same tables.

    Examples:
        >>> import torch
        >>> from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag, look_up
        >>> users, words = ShardedEmbedding(100, 8), ShardedEmbeddingBag(500, 4)
        >>> ids, offsets = torch.tensor([7, 99]), torch.tensor([0, 1])
        >>> [rows.shape for rows in look_up([(users, ids), (words, ids, offsets)])]
        [torch.Size([2, 8]), torch.Size([2, 4])]
    """
    calls = list(calls)
    for i, call in enumerate(calls):
        if not (isinstance(call, Sequence) and call and isinstance(call[0], nn.Module)):
            raise TypeError(
                f"look_up: calls[{i}] is a {type(call).__name__}, but must be a tuple that starts "
                "with a table. Write look_up([(table, ids), ...]) or look_up(zip(tables, ids))."
            )
    calls = [(_reader_for(table), *arguments) for table, *arguments in calls]
    results: dict[int, Tensor] = {}
    groups: dict[object, list[int]] = defaultdict(list)
    for i, (table, *arguments) in enumerate(calls):
        if _group.has_peers() and _is_plain(table):
            groups[table.weight.device, table.weight.dtype].append(i)
        else:
            results[i] = table(*arguments)
    for members in groups.values():
        results.update(zip(members, exchange("look_up", [calls[i] for i in members]), strict=True))
    return [results[i] for i in range(len(calls))]


def _reader_for(table: Any) -> Any:
    """Return the sharded module that does all that one of torch's does once sharded in place."""
    cut = vars(table).get(CUT_TABLES, {}).get("weight")
    forward = getattr(table.forward, "__func__", None)
    if cut is None or has_module_hooks(table):
        return table
    if forward is nn.Embedding.forward:
        return cut.reader(LookupOptions(table.padding_idx, table.max_norm, table.norm_type))
    if forward is nn.EmbeddingBag.forward:
        return cut.reader(LookupOptions(*(getattr(table, name) for name in LookupOptions._fields)))
    return table


def _is_plain(table: nn.Module) -> bool:
    """Tell whether calling a module does nothing but a sharded lookup."""
    forward = getattr(table.forward, "__func__", None)
    ours = any(forward is cls.forward for cls in _CLASSES)
    return ours and not has_module_hooks(table)
