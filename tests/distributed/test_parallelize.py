"""Models that plain DDP can't serve: gathered parameters, tied weights, skipped tables."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep.distributed import ShardedEmbedding, ShardedEmbeddingBag, _group, parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, randn


class Odd(nn.Module):
    """What a rank does depends on its number, and it has dense parameters only if asked."""

    def __init__(self, case, seed):
        super().__init__()
        self.case = case
        self.table = nn.Embedding.from_pretrained(randn(9, 3, seed=seed), False, sparse=True)
        self.unused = nn.Embedding.from_pretrained(randn(9, 3, seed=seed), False, sparse=True)
        self.bias = nn.Parameter(randn(9, seed=seed + 1))
        if case != "only tables":
            self.scale = nn.Parameter(randn(3, seed=seed + 2))

    def forward(self, rank):
        ids = torch.tensor([rank, 4, 4])
        total = leanstep.gather(self.bias, ids).square().sum()
        if self.case == "only tables":
            return total + self.table(ids).square().sum()
        total = total + self.scale.square().sum()
        if self.case == "skipped" and rank == 1:
            return total
        if self.case == "checkpointed":
            rows = checkpoint(
                lambda x: self.table(ids) * x,
                self.bias.new_ones(1).requires_grad_(),
                use_reentrant=True,
            )
        else:
            rows = self.table(ids)
        if self.case == "tied" and rank == 0:
            rows = rows @ self.table.weight.T
        return total + rows.sin().sum()


def gradients(model):
    return {k: p.grad.to_dense() for k, p in model.named_parameters() if p.grad is not None}


def run_odd(case):
    model = Odd(case, seed=dist.get_rank())
    wrapped = parallelize(model, sparse=[model.bias])
    if case == "copied":
        wrapped = copy.deepcopy(wrapped)
        model = wrapped.module
    assert isinstance(wrapped, DistributedDataParallel) == (case != "only tables")
    with wrapped.no_sync():
        wrapped(dist.get_rank()).backward()
    wrapped(dist.get_rank()).backward()
    assert model.bias.grad.is_sparse
    assert model.table.weight.grad.is_sparse == (case != "tied")
    return gradients(model)


@pytest.mark.parametrize(
    "case", ["plain", "skipped", "tied", "only tables", "checkpointed", "copied"]
)
def test_gradients_are_averaged(ranks, case):
    model = Odd(case, seed=0)
    for rank in range(3):
        (model(rank) * 2 / 3).backward()
    first, *others = ranks(3, run_odd, case)
    assert_close(first, gradients(model))
    for other in others:
        assert_identical(other, first)


class Branching(nn.Module):
    """Only rank 0 uses `gain`, whose gradient comes after the lookup's."""

    def __init__(self, cls):
        super().__init__()
        self.gain = nn.Parameter(randn(3, seed=1))
        self.table = cls.from_pretrained(randn(9, 3, seed=0), freeze=False)
        self.scale = nn.Parameter(randn(3, seed=2))

    def forward(self, rank):
        gain = self.gain.exp() if rank == 0 else 1
        return (self.table(torch.tensor([rank, 5])) * gain * self.scale).sum()


def run_branching():
    model = parallelize(Branching(ShardedEmbedding), find_unused_parameters=True)
    for _ in range(3):
        model.zero_grad()
        model(dist.get_rank()).backward()
    return gradients(model.module)


def test_unused_parameters_dont_cross_the_lookups(ranks):
    model = Branching(nn.Embedding)
    ((model(0) + model(1)) / 2).backward()
    for rank, found in enumerate(ranks(2, run_branching)):
        assert_close(found, gradients(model) | {"table.weight": model.table.weight.grad[rank::2]})


class Reusing(Branching):
    """Every rank uses `gain`, but only on rank 0 does its gradient come after the lookup's."""

    def forward(self, rank):
        return super().forward(rank) * self.gain.sum()


def run_reusing():
    model = parallelize(Reusing(ShardedEmbedding))
    model(dist.get_rank()).backward()
    return gradients(model.module)


def test_branches_dont_cross_the_lookups(ranks):
    model = Reusing(nn.Embedding)
    ((model(0) + model(1)) / 2).backward()
    for rank, found in enumerate(ranks(2, run_reusing)):
        assert_close(found, gradients(model) | {"table.weight": model.table.weight.grad[rank::2]})


#: Rank 0 has the owners sum its bag, and rank 1 fetches rows.
BAGS = torch.tensor([[0, 1, 2, 3, 4]]), torch.tensor([[5, 5], [6, 5]])


def bag_model(cls):
    table = cls.from_pretrained(randn(9, 3, seed=0), freeze=False, mode="sum", sparse=False)
    model = nn.Sequential(table)
    model.gain = nn.Parameter(randn(3, seed=1))
    return model


def run_recomputed():
    model = bag_model(ShardedEmbeddingBag)
    wrapped = parallelize(checkpoint_wrapper(model))
    (wrapped(BAGS[dist.get_rank()]) * model.gain).square().sum().backward()
    return gradients(model)


def test_a_lookup_can_be_recomputed_in_backward(ranks):
    model = bag_model(nn.EmbeddingBag)
    for ids in BAGS:
        ((model(ids) * model.gain).square().sum() / 2).backward()
    for rank, found in enumerate(ranks(2, run_recomputed)):
        assert_close(found, gradients(model) | {"0.weight": model[0].weight.grad[rank::2]})


@pytest.mark.parametrize(
    ("config", "wanted"),
    [("cuda:nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_host_tensors_are_sent_from_a_device_that_the_group_serves(config, wanted):
    with mock.patch.object(dist, "get_backend_config", return_value=config):
        assert _group.device_for(torch.device("cpu")) == torch.device(wanted)
        assert _group.device_for(torch.device("cuda:1")) == torch.device("cuda:1")


def run_as_if_on_nccl():
    def dense_only(collective):
        def checked(*arguments):
            tensors = [t for a in arguments for t in (a if isinstance(a, list) else [a])]
            assert not any(getattr(tensor, "is_sparse", False) for tensor in tensors)
            collective(*arguments)

        return checked

    reduced = []

    def record(_, bucket):
        reduced.append(bucket.buffer().layout)
        return allreduce_hook(None, bucket)

    model = parallelize(Model("sparse", "sharded"))
    model.register_comm_hook(None, record)
    names = ("all_gather", "all_to_all_single")
    with mock.patch.multiple(dist, **{n: dense_only(getattr(dist, n)) for n in names}):
        models.train(model, models.ours("AdamW", model), range(2), clip=2.0)
    return reduced


def test_no_sparse_tensor_reaches_a_collective(ranks):
    assert ranks(2, run_as_if_on_nccl) == [[torch.strided] * 3] * 2  # a trial and two steps
