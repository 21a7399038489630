"""Torch's own `DistributedDataParallel` gives one process's weights, whatever the tables are."""

import copy
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import leanstep
from tests.distributed.models import assert_close, assert_identical, weights
from tests.insides import is_listed

ROWS = 40


class Model(nn.Module):
    """`use` says what a step does besides looking up an item and its tags."""

    def __init__(self, kind, has_head, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(ROWS, 3, sparse=kind == "sparse")
        self.tags = nn.EmbeddingBag(ROWS, 3, sparse=kind == "sparse")
        self.head = nn.Linear(3, 3) if has_head else nn.Identity()
        self.double()
        if kind == "sparsified":
            leanstep.sparsify(self)
        elif kind == "child":
            leanstep.sparsify(self.items)

    def forward(self, ids, use=""):
        hidden = self.items(ids[:, 0])
        if use != "skips a table":
            hidden = hidden + self.tags(ids)
        if use != "skips the head":
            hidden = self.head(hidden)
        return (hidden @ self.items.weight.T if use == "scores all rows" else hidden).sin().mean()


def train(model, optimizer, members, uses=("",)):
    """Each step has two batches for each rank. One process takes those of all `members`."""
    own = [dist.get_rank()] if dist.is_initialized() else members
    for step in range(5):
        optimizer.zero_grad()
        batches = torch.randint(ROWS, (3, 2, 4, 2), generator=torch.Generator().manual_seed(step))
        for rank in own:
            use = uses[(step + rank // 2) % len(uses) if step % 2 else (step + rank) % len(uses)]
            with getattr(model, "no_sync", torch.enable_grad)():
                (model(batches[rank, 0], use) / len(own)).backward()
            (model(batches[rank, 1], use) / len(own)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return weights(model)


def expected(has_head, members=(0, 1), uses=("",)):
    model = Model("dense", has_head, seed=members[0])
    return train(model, torch.optim.AdamW(model.parameters(), 0.05), members, uses)


def run(kind, has_head, variant):
    model = Model(kind, has_head, seed=dist.get_rank())
    early = leanstep.optim.AdamW(model.parameters(), 0.05) if variant == "optimizer first" else None
    options = {"gradient_as_bucket_view": True} if variant == "gradient_as_bucket_view" else {}
    wrapped = DistributedDataParallel(model, **options)
    assert type(wrapped) is DistributedDataParallel
    if variant == "copied":
        wrapped = copy.deepcopy(wrapped)
    elif variant == "pickled":
        wrapped = pickle.loads(pickle.dumps(wrapped))
    elif variant == "rewrapped":
        wrapped = DistributedDataParallel(model)
    elif variant == "hooked":
        wrapped.register_comm_hook(None, allreduce_hook)
    cls = torch.optim.AdamW if variant == "torch's optimizer" else leanstep.optim.AdamW
    found = train(wrapped, early or cls(wrapped.parameters(), 0.05), ())
    assert cls is torch.optim.AdamW or is_listed(wrapped.module.items.weight.grad)
    return found


@pytest.mark.parametrize("has_head", [True, False], ids=["with a head", "only tables"])
@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *((kind, "optimizer first") for kind in ("sparsified", "sparse", "child")),
        *((kind, "optimizer last") for kind in ("sparsified", "sparse", "child")),
        *(("sparsified", variant) for variant in ("copied", "pickled", "rewrapped", "hooked")),
        *(("sparsified", variant) for variant in ("torch's optimizer", "gradient_as_bucket_view")),
    ],
)
def test_it_matches_one_process(ranks, kind, has_head, variant):
    first, second = ranks(2, run, kind, has_head, variant)
    assert_identical(first, second)
    assert_close(first, expected(has_head))


def run_branching(has_head, uses, options):
    wrapped = DistributedDataParallel(Model("sparsified", has_head), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", leanstep.DenseCostWarning)
        return train(wrapped, leanstep.optim.AdamW(wrapped.parameters(), 0.05), (), uses)


@pytest.mark.parametrize("has_head", [True, False], ids=["with a head", "only tables"])
@pytest.mark.parametrize(
    ("uses", "options"),
    [
        (("", "skips a table", "scores all rows"), {}),
        (("", "skips a table", "skips the head"), {"find_unused_parameters": True}),
    ],
)
def test_ranks_may_use_a_table_in_different_ways(ranks, has_head, uses, options):
    for found in ranks(3, run_branching, has_head, uses, options):
        assert_close(found, expected(has_head, (0, 1, 2), uses))


def take_one_step(has_head, how):
    model = Model("sparsified" if dist.is_initialized() else "dense", has_head)
    ids = torch.arange(16).view(2, 4, 2)
    if dist.is_initialized():
        ids = ids[dist.get_rank()]
        model = DistributedDataParallel(model, static_graph=how == "static_graph")
    call = torch.compile(model, backend="aot_eager") if how == "compiled" else model
    optimizer = leanstep.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        call(ids.view(-1, 2)).backward()
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize(
    ("has_head", "how"), [(True, "static_graph"), (False, "static_graph"), (True, "compiled")]
)
def test_a_graph_may_be_static_or_compiled(ranks, has_head, how):
    assert_close(ranks(2, take_one_step, has_head, how)[1], take_one_step(has_head, ""))


def run_in_groups():
    rank = dist.get_rank()
    groups = dist.new_group([0]), dist.new_group([1, 2])
    model = Model("sparsified", True, seed=rank)
    wrapped = DistributedDataParallel(model, process_group=groups[rank > 0])
    return train(wrapped, leanstep.optim.AdamW(model.parameters(), 0.05), ())


def test_the_process_group_is_the_wrappers(ranks):
    pair = expected(True, (1, 2))
    assert_close(ranks(3, run_in_groups), [expected(True, (0,)), pair, pair])


def send_little():
    tables = leanstep.nn.EmbeddingCollection({"a": (50_000, 4), "b": (50_000, 4)})
    model = DistributedDataParallel(nn.Sequential(tables, nn.Flatten(), nn.Linear(8, 1)))
    sent = []

    def record(_, bucket):
        sent.append(bucket.buffer())
        return allreduce_hook(None, bucket)

    def spy(collective):
        def call(*arguments):
            sent.extend(a for a in arguments if isinstance(a, torch.Tensor))
            collective(*arguments)

        return call

    model.register_comm_hook(None, record)
    names = ("all_gather", "all_to_all_single")
    optimizer = leanstep.optim.AdamW(model.parameters())
    with mock.patch.multiple(dist, **{n: spy(getattr(dist, n)) for n in names}):
        model(torch.randint(50_000, (8, 2))).sum().backward()
    optimizer.step()
    assert not any(tensor.is_sparse for tensor in sent)
    assert 0 < sum(tensor.nbytes for tensor in sent) < 20_000
    return weights(model)


def test_only_rows_are_sent_and_no_sparse_tensor(ranks):
    assert_identical(*ranks(2, send_little))


def keep_torchs_rules():
    rank, ids = dist.get_rank(), torch.tensor([[1, 2]])
    model = Model("sparsified", True, seed=rank)
    before = weights(model)
    DistributedDataParallel(model, init_sync=False)
    assert_identical(weights(model), before)

    wrapped = DistributedDataParallel(model)
    train(wrapped, leanstep.optim.AdamW(model.parameters()), ())
    if rank == 0:  # Outside the wrapper, a rank is on its own.
        model(ids).backward()
    with pytest.raises(RuntimeError, match="as many batches"), wrapped.join():
        wrapped(ids)
    with pytest.raises(ValueError, match="replicas would drift apart"):
        DistributedDataParallel(nn.Embedding(9, 2, max_norm=1.0, sparse=True))

    alive = weakref.ref(model.items.weight)
    del model, wrapped
    gc.collect()
    assert alive() is None


def test_torchs_rules_hold_and_nothing_is_kept_alive(ranks):
    ranks(2, keep_torchs_rules)


def sparsify_too_late():
    wrapped = DistributedDataParallel(Model("dense", True))
    with pytest.warns(leanstep.DenseCostWarning, match="before wrapping"):
        leanstep.sparsify(wrapped.module.items)
    return train(wrapped, leanstep.optim.AdamW(wrapped.parameters(), 0.05), ())


def test_a_table_that_is_already_inside_a_wrapper_stays_dense(ranks):
    assert_close(ranks(2, sparsify_too_late)[1], expected(True))


class Gathering(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.arange(9.0, dtype=torch.float64))

    def forward(self, ids):
        return leanstep.gather(self.bias, ids).sin().mean()


def gather_from_a_bare_parameter():
    model, ids = Gathering(), torch.tensor([[1, 2], [2, 5]])
    if dist.is_initialized():
        model, ids = DistributedDataParallel(model), ids[dist.get_rank()]
    optimizer = leanstep.optim.AdamW(model.parameters(), 0.1)
    with warnings.catch_warnings():  # Nothing tells it from a dense one until DDP has hold of it.
        warnings.simplefilter("ignore", leanstep.DenseCostWarning)
        for _ in range(3):
            optimizer.zero_grad()
            model(ids).backward()
            optimizer.step()
    return weights(model)


def test_a_gathered_parameter_is_averaged(ranks):
    assert_close(ranks(2, gather_from_a_bare_parameter)[1], gather_from_a_bare_parameter())
