"""Replicas never drift apart in silence, and all ranks issue their collectives in one order."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep import load, save
from leanstep.distributed import ShardedEmbedding, _group, parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, loss_of, train, weights
from tests.distributed.test_parallelize import Branching, Reusing, gradients

#: The layers that are frozen at each step. The first entry also holds when the model is wrapped.
FREEZES = {
    "none": [""] * 4,
    "thaw the head": ["head", "head", "", ""],
    "thaw a table": ["words", "words", "", ""],
    "thaw all": ["items words head", "items words", "", ""],
    "freeze and thaw": ["", "", "head.bias", "head", "items", ""],
}


def freeze(model, names):
    for name, param in model.named_parameters():
        param.requires_grad_(not name.startswith(tuple(names.split())))


def train_oddly(kinds, calls, freezes, name="AdamW"):
    model = Model(*kinds)
    freeze(model, freezes[0])
    wrapped = parallelize(model)
    if calls == "copied":
        wrapped = copy.deepcopy(wrapped)
        model = wrapped.module
    elif calls == "dropped":
        wrapped = None
    elif calls == "rewrapped":
        wrapped = parallelize(model)
    elif calls == "cast":
        model.head.float().double()
    optimizer = models.ours(name, model)
    for step, frozen in enumerate(freezes[1:]):
        freeze(model, frozen)
        optimizer.zero_grad()
        outside = calls in ("wrapper", "twice", "cast") or (calls == "by turns" and step % 2)
        losses = [loss_of(wrapped if outside else model, step)]
        losses += [loss_of(wrapped, step + 9)] if calls == "twice" else []
        for loss in losses:
            loss.backward()
        optimizer.step()
    return weights(model)


@pytest.mark.parametrize("kinds", [("sparse",), ("sharded", "sparse")], ids="-".join)
@pytest.mark.parametrize(
    ("calls", "freezes"),
    [
        *((calls, "none") for calls in ("by turns", "copied", "dropped", "rewrapped", "twice")),
        ("cast", "none"),
        *((calls, freezes) for calls in ("wrapper", "module") for freezes in FREEZES),
    ],
)
def test_replicas_match_one_process_however_they_are_trained(ranks, kinds, calls, freezes):
    first, second = ranks(2, train_oddly, kinds, calls, FREEZES[freezes])
    assert_identical(first, second)
    assert_close(first, train_oddly(["dense"], calls, FREEZES[freezes]))


def drift():
    model = parallelize(Model("sparse"))
    before, optimizer = weights(model), models.ours("AdamW", model)
    with model.no_sync(), pytest.raises(RuntimeError, match=r"'items\.weight' was not averaged"):
        train(model.module, optimizer, range(1))
    with model.no_sync(), pytest.raises(RuntimeError, match="was not averaged"):
        optimizer.step(lambda: loss_of(model, 0).backward())
    assert_identical(weights(model), before)
    optimizer.step(lambda: loss_of(model, 0).backward())
    optimizer.step()

    model = parallelize(Model("dense"))
    optimizer = torch.optim.SGD(model.parameters())
    train(model, optimizer, range(1))
    optimizer.zero_grad()
    (model.module.head.bias.grad,) = torch.autograd.grad(
        loss_of(model.module, 0), model.module.head.bias
    )
    with pytest.raises(RuntimeError, match=r"SGD\.step: the gradient of 'head\.bias'"):
        optimizer.step()
    dist.all_reduce(model.module.head.bias.grad)
    optimizer.step()

    model.module.head = nn.Linear(models.WIDTH, 1, dtype=torch.float64)
    with pytest.raises(RuntimeError, match=r"'head\.weight' was added or replaced"):
        loss_of(model, 0).backward()
    model = parallelize(model.module)
    train(model, torch.optim.SGD(model.parameters()), range(2))
    return weights(model)


def test_what_cannot_be_averaged_is_refused(ranks):
    assert_identical(*ranks(2, drift))


def leave_a_layer_out():
    model = Model("sparse")
    model.unused = nn.Linear(1, 1)
    model = parallelize(model)
    before = weights(model)
    with pytest.raises(RuntimeError, match="find_unused_parameters"):
        train(model, models.ours("AdamW", model), range(1))
    assert_identical(weights(model), before)


def test_no_step_is_taken_while_ddp_waits_for_a_gradient(ranks):
    ranks(2, leave_a_layer_out)


def trace_a_step():
    model = parallelize(Model("sparse")).module
    optimizer, before = models.ours("AdamW", model), weights(model)

    @leanstep.trace
    def step(items, words):
        optimizer.zero_grad()
        model(items, words).sum().backward()
        optimizer.step()

    with pytest.raises(RuntimeError, match="No step was taken"):
        step(*models.batch(0)[:2])
    assert_identical(weights(model), before)


def test_a_traced_step_is_refused(ranks):
    ranks(2, trace_a_step)


class Nested(Branching):
    """On rank 0 the first gradient comes in a nested backward pass, before the lookup's."""

    def forward(self, rank):
        rows = self.table(torch.tensor([rank, 5])) * self.gain
        if rank == 0:
            return checkpoint(lambda x: x * self.scale, rows, use_reentrant=True).sum()
        return (rows * self.scale).sum()


def list_collectives(cls, options, hook):
    model = parallelize(cls(ShardedEmbedding), **options)
    if hook:
        model.register_comm_hook(None, allreduce_hook)
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as seen:
        for _ in range(2):
            model.zero_grad()
            model(dist.get_rank()).backward()
    events = sorted(seen.events(), key=lambda event: event.time_range.start)
    return [e.name for e in events if e.name.startswith("c10d::")], gradients(model.module)


@pytest.mark.parametrize(
    ("cls", "options", "hook"),
    [
        (Reusing, {}, False),
        (Reusing, {"static_graph": True}, True),
        (Branching, {"find_unused_parameters": True}, True),
        (Nested, {}, False),
    ],
)
def test_ranks_on_different_branches_issue_collectives_in_one_order(ranks, cls, options, hook):
    (order, found), (other_order, _) = ranks(2, list_collectives, cls, options, hook)
    assert order == other_order
    assert order.count("c10d::allreduce_") == 2
    model = cls(nn.Embedding)
    ((model(0) + model(1)) / 2).backward()
    assert_close(found, gradients(model) | {"table.weight": model.table.weight.grad[::2]})


def train_through_another_device(path):
    """Have every message copied to "cpu:1" and back, as a host table's are to NCCL's GPU."""
    sent = []

    def elsewhere(device):
        sent.append(device)
        return torch.device("cpu", 1)

    def staged(collective):
        def checked(*arguments):
            assert sent, f"{collective.__name__} was not asked which device serves it"
            if collective.__name__ != "broadcast":  # That one goes by parts.
                sent.clear()
            collective(*arguments)

        return checked

    names = ("all_gather", "all_to_all_single", "all_reduce", "broadcast")
    with (
        mock.patch.multiple(_group, device_for=elsewhere, _STAGED_BYTES=500),
        mock.patch.multiple(dist, **{name: staged(getattr(dist, name)) for name in names}),
    ):
        model = parallelize(Model("sharded", "sparse"))
        optimizer = models.ours("AdamW", model)
        train(model, optimizer, range(3), clip=2.0)
        save(path, model, optimizer)
        load(path, model, optimizer)
        return weights(model)


def test_host_tables_are_sent_through_the_device_that_the_group_serves(ranks, tmp_path):
    for found in ranks(2, train_through_another_device, tmp_path):
        assert_close(found, models.expected("AdamW", range(3), clip=2.0))


def test_an_error_that_is_no_other_ranks_fault_keeps_its_cause():
    refusal = RuntimeError("No backend type associated with device type cpu")
    with pytest.raises(RuntimeError) as raised:
        _group.run("lookup", mock.Mock(side_effect=refusal))
    assert raised.value is refusal
