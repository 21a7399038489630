"""A communication hook must average, since tables are averaged without it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from leanstep.distributed import parallelize


def summing(_, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


def clipping(state, bucket):
    bucket.buffer().clamp_(-1, 1)
    return default_hooks.allreduce_hook(state, bucket)


def halving_the_bits(state, bucket):
    return default_hooks.bf16_compress_hook(state, bucket)


def backward(wrap, hook, state=None, *, sparse=True, has_head=True):
    head = nn.Linear(2, 1) if has_head else nn.Identity()
    model = wrap(nn.Sequential(nn.Embedding(9, 2, sparse=sparse), head))
    model.register_comm_hook(state, hook)
    model(torch.tensor([dist.get_rank()])).sum().backward()
    return model.module[-1].bias.grad.item() if has_head else None


def try_hooks():
    compressed = default_hooks.fp16_compress_wrapper
    for wrap in (DistributedDataParallel, parallelize, lambda model: parallelize(model, "0")):
        for hook in (summing, clipping, noop_hook, compressed(summing)):
            with pytest.raises(RuntimeError, match="doesn't return the ranks' mean"):
                backward(wrap, hook)
        assert backward(wrap, halving_the_bits) == 1
        state = powerSGD_hook.PowerSGDState(None)
        assert backward(wrap, compressed(powerSGD_hook.powerSGD_hook), state) == 1
        assert state.iter == 1
    with pytest.raises(RuntimeError, match="'summing'"):
        backward(DistributedDataParallel, summing, has_head=False)
    assert backward(parallelize, summing, sparse=False) == 2


def test_only_a_hook_that_averages_may_go_with_tables(ranks):
    ranks(2, try_hooks)
