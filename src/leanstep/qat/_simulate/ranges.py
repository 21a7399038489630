"""Sharing a model's ranges among ranks."""

import torch
import torch.distributed as dist

from leanstep._torch.quantizing import synchronising_group
from leanstep.qat._place.plan import Plan
from leanstep.qat._simulate.fake_quant import FakeQuantize


@torch.no_grad()
def share_ranges(plan: Plan) -> None:
    """Under DDP, give every rank the union of the ranks' ranges.

    It is one collective for the whole model, so ranks may take different branches.
    """
    if (group := synchronising_group()) is None:
        return
    quantizers = [q for q in plan.quantizers.values() if isinstance(q, FakeQuantize)]
    if not any(q.training and q.observer_enabled for q in quantizers):
        return
    observers = [quantize.observer for quantize in quantizers]
    parts = [part for o in observers for part in (-o.low, o.high, o.batches)]
    # What is left in float depends on each rank's data. Reading the union waits for the device,
    # so it is done once.
    in_float = parts[0].new_zeros(len(plan.quantizers))
    if not plan.agreed:
        in_float = in_float.new_tensor([bool(q._in_float) for q in plan.quantizers.values()])
    parts.append(in_float)
    merged = torch.cat([part.double().flatten() for part in parts])
    dist.all_reduce(merged, dist.ReduceOp.MAX, group)
    pieces = iter(merged.split([part.numel() for part in parts]))
    for observer in observers:
        for buffer, sign in ((observer.low, -1), (observer.high, 1), (observer.batches, 1)):
            buffer.copy_(sign * next(pieces).view(buffer.shape))
    if not plan.agreed:
        for quantize, anywhere in zip(plan.quantizers.values(), next(pieces).tolist(), strict=True):
            if anywhere and not quantize._in_float:
                quantize._in_float = "another rank leaves it in float"
        plan.agreed = True
