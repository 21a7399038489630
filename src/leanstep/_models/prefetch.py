"""`prefetch` and `hit_rate`, for tables on disk."""

from typing import Any

import torch
from torch import Tensor, nn

from leanstep._tables.modules import is_table_module
from leanstep._tables.offloaded import offloaded_table, prefetch_rows
from leanstep._torch import eager


@eager
def prefetch(table: nn.Module | Tensor, ids: Any) -> None:
    """Start to read the rows of a coming batch from disk, and return at once.

    It changes no result, and does nothing for a table in memory. Stay a batch or two ahead.

    Args:
        table: A table of any kind, or a bare parameter. If sharded, every rank must call this.
        ids: The ids that it will be given. For a collection, its whole input.

    Examples:
        >>> import tempfile, torch, leanstep
        >>> table = leanstep.nn.DynamicEmbedding(4, directory=tempfile.mkdtemp())
        >>> leanstep.prefetch(table, torch.tensor([3, 5]))
    """
    if isinstance(table, nn.Module) and hasattr(table, "prefetch"):
        table.prefetch(ids)  # type: ignore[operator]
        return
    is_module = isinstance(table, nn.Module) and is_table_module(table)
    if not (is_module or isinstance(table, Tensor)):
        raise TypeError(
            f"prefetch: got a {type(table).__name__}. Pass the table itself, not the model."
        )
    if not isinstance(ids, Tensor) or ids.is_floating_point() or ids.dtype is torch.bool:
        found = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(f"prefetch: ids must be a tensor of integers, not {found}.")
    prefetch_rows(table if isinstance(table, Tensor) else table.weight, ids)  # type: ignore[arg-type]


def hit_rate(model: nn.Module | Tensor) -> float:
    """Return the share of the ids looked up so far whose rows were in the cache.

    Args:
        model: A model, whose offloaded tables are taken together, or one table. With no lookups in
            any, the rate is 1.
    """
    params = [model] if isinstance(model, Tensor) else model.parameters()
    tables = list(filter(None, map(offloaded_table, params)))
    return 1 - sum(t.misses for t in tables) / max(1, sum(t.lookups for t in tables))
