"""Serves the tables of a model that is wrapped in torch's own `DistributedDataParallel`.

Its reducer would send them as sparse tensors, which NCCL lacks and which can crash gloo, and it
can't follow a step that skips a table or reads all of it. So it never sees them, and an `Averager`
exchanges their rows.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from leanstep import _torch
from leanstep._tables.offloaded import offloaded_table
from leanstep._tables.weight import Weight
from leanstep.distributed import _averager, _group, _replicated
from leanstep.distributed._parallelize import WithDDP
from leanstep.distributed._sharded import find_shards

_CALLER = "DistributedDataParallel"


def take_over_tables(ddp: Any, model: nn.Module) -> None:
    """Take the tables off a wrapper that has been given its model, but has yet to touch it."""
    if isinstance(ddp, WithDDP):
        return
    if (shards := find_shards(model)) and _group.has_peers():
        raise RuntimeError(
            f"{_CALLER} takes shards for replicas, and would copy rank 0's "
            f"'{next(iter(shards))}weight' over the others. Use leanstep.distributed.parallelize "
            "in its place. Nothing was changed."
        )
    _DDPHooks(ddp, is_copy=False)


class _DDPHooks(_torch.DDPInterceptor):
    """What is done for one wrapper. A copy of the wrapper gets its own."""

    def __init__(self, ddp: Any, is_copy: bool = True) -> None:
        super().__init__(ddp)
        self._is_copy = is_copy

    def take(self, ddp: Any) -> tuple[set[Tensor], set[Tensor]]:
        model = ddp.module
        if getattr(ddp, "mixed_precision", None) is not None:
            raise ValueError(
                f"{_CALLER}: `mixed_precision` would copy each table whole in every step, and "
                "leave its gradient out. Use torch.autocast instead."
            )
        named = dict(model.named_parameters())
        ignored = {param for name, param in named.items() if name in ddp.parameters_to_ignore}
        with _group.using(ddp.process_group):
            tables = _replicated.find_tables(_CALLER, model, ignored)
            tables |= {p for p in named.values() if isinstance(p, Weight)} - ignored
            own = {table.weight for table in _replicated.dynamic_tables(model).values()}
            own |= {table for table in tables if offloaded_table(table) is not None}
            if not self._is_copy:
                _replicated.synchronize_replicas(_CALLER, model, tables, ignored)
                for param in model.parameters() if _group.has_peers() else ():
                    if param in own:
                        _replicated.take_first_rows(_CALLER, param)
        return tables, tables - own

    def start(self, ddp: Any, reduced: list[Tensor]) -> None:
        if dist.get_world_size(ddp.process_group) > 1:
            _averager.Averager(ddp, reduced, is_plain_ddp=True)
        elif not reduced:
            _torch.stop_reducing(ddp)

    before_forward = staticmethod(_averager.before_forward)
    after_forward = staticmethod(_averager.after_forward)
