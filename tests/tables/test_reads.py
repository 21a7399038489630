"""Nobody reads a stale row, and nobody pays for the whole table without need."""

import copy
import gc
import io
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.insides import table_of
from tests.optimizers import Config
from tests.twins import ADAMW, Twins


def saved(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def ids(*values):
    return torch.tensor(values)


WHOLE_READS = {
    "matmul": lambda m: torch.ones(2, 5).double() @ m.weight.T,
    "linear": lambda m: F.linear(torch.ones(2, 5).double(), weight=m.weight),
    "cat": lambda m: torch.cat([m.weight, m.weight]),
    "foreach": lambda m: torch._foreach_norm([m.weight]),
    "column": lambda m: m.weight[:, 1],
    "data": lambda m: m.weight.data,
    "numpy": lambda m: m.weight.numpy(force=True),
    "list": lambda m: m.weight.tolist(),
    "iteration": lambda m: list(m.weight),
    "copy into": lambda m: torch.empty(30, 5).copy_(m.weight),
    "state dict": lambda m: m.state_dict(),
    "saved state dict": lambda m: saved(m.state_dict(), weights_only=True),
    "saved parameter": lambda m: saved(m.weight, weights_only=True),
    "saved model": lambda m: saved(m, weights_only=False).weight,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)).weight,
    "deepcopy": lambda m: copy.deepcopy(m).weight,
    "copy": lambda m: copy.copy(m.weight),
    "new parameter": lambda m: nn.Parameter(m.weight),
    "from_pretrained": lambda m: nn.Embedding.from_pretrained(m.weight).weight,
    "cast": lambda m: m.float().weight,
    "subclass": lambda m: m.weight.as_subclass(torch.Tensor),
    "copying cast": lambda m: m.weight.to(torch.float64, copy=True),
    "repr": lambda m: repr(m.weight),
    "format": lambda m: f"{m.weight}",
    "vmap": lambda m: torch.vmap(m)(ids(1, 2, 29)[:, None]),
}


@pytest.mark.parametrize("name", WHOLE_READS)
def test_whole_reads_are_current_and_leave_steps_cheap(name, backend):
    twins = Twins().train()
    assert twins.rows_behind()
    result, expected = WHOLE_READS[name](twins.ours), WHOLE_READS[name](twins.dense)
    assert_close(result, expected)
    assert isinstance(result, type(expected))
    assert isinstance(result, nn.Parameter) == isinstance(expected, nn.Parameter)
    del result
    for module, _ in twins.sides:
        module.double()
    assert twins.train().rows_behind() > 15


ROW_READS = {
    "embedding": lambda w: F.embedding(ids(3, 4, 3).int(), w),
    "no ids": lambda w: F.embedding(ids().long(), w),
    "0-d id": lambda w: F.embedding(torch.tensor(3), w),
    "bag": lambda w: F.embedding_bag(ids(3, 4, 9), w, ids(0, 2), mode="max"),
    "torch.embedding": lambda w: torch.embedding(w, ids(3)),
    "gather": lambda w: leanstep.gather(w, ids(3, 4).view(2, 1)),
    "index_select": lambda w: w.index_select(0, ids(3, 4)),
    "index_select by name": lambda w: torch.index_select(w, dim=-2, index=ids(3, 4)),
    "torch.gather": lambda w: w.gather(0, ids(3, 4)[None]),
    "tensor": lambda w: w[ids(3, -1)],
    "list": lambda w: w[[3, 4]],
    "empty list": lambda w: w[[]],
    "array": lambda w: w[np.array([3, 4])],
    "narrow array": lambda w: w[np.array([3, 4], np.int16)],
    "range": lambda w: w[range(3)],
    "take_along_dim": lambda w: w.take_along_dim(ids(3, 4)[:, None], 0),
    "idle casts": lambda w: (w.type(), w.to(w.device).double().contiguous()[ids(3, 4)]),
    "int": lambda w: w[-2],
    "slice": lambda w: w[2:9:3],
    "mask": lambda w: w[torch.arange(30) < 3],
    "rows and columns": lambda w: w[ids(3, 4), 1:],
    "select": lambda w: w.select(0, 4),
    "narrow": lambda w: w.narrow(0, -4, 2),
    "metadata": lambda w: [
        *(w.shape, len(w), w.numel(), w.stride(), w.ndim, w.requires_grad, w.is_leaf, w.nbytes),
        *(str(w.dtype), str(w.device), w.is_contiguous(), torch.is_floating_point(w), w in {w}),
        *(torch.zeros_like(w), w.new_ones(2), torch.ones(2).type_as(w), torch.ones(2).to(w)),
    ],
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ROW_READS)
def test_row_reads_are_current_and_cost_no_sweep(name, grad, backend):
    twins = Twins().train()
    with torch.set_grad_enabled(grad):
        assert_close(ROW_READS[name](twins.ours.weight), ROW_READS[name](twins.dense.weight))
    assert twins.rows_behind() > 15
    twins.train(3).check()


EDITS = {
    "scale": lambda m: m.weight.mul_(0.5),
    "data": lambda m: m.weight.data.add_(1),
    "rows": lambda m: m.weight.__setitem__(ids(3, 29), 2.0),
    "one row": lambda m: m.weight[7].zero_(),
    "index_add": lambda m: m.weight.index_add_(0, ids(1, 1), torch.ones(2, 5).double()),
    "index_put": lambda m: m.weight.index_put_((ids(2, 9),), torch.tensor(3.0).double()),
    "out": lambda m: torch.neg(torch.ones(30, 5).double(), out=m.weight),
    "init": lambda m: nn.init.constant_(m.weight, 0.5),
    "new data": lambda m: setattr(m.weight, "data", torch.ones(30, 5).double()),
    "load": lambda m: m.load_state_dict({"weight": torch.ones(30, 5)}, strict=False),
}


@pytest.mark.parametrize("name", EDITS)
def test_edits_apply_to_current_weights(name, backend):
    twins = Twins().train()
    with torch.no_grad():
        EDITS[name](twins.ours), EDITS[name](twins.dense)
    twins.train(4).check()


def test_swapping_a_table_takes_its_missed_steps_along():
    twins = Twins().train()
    ours, theirs = (nn.Parameter(torch.ones(30, 5).double()) for _ in range(2))
    torch.utils.swap_tensors(twins.ours.weight, ours)
    torch.utils.swap_tensors(twins.dense.weight, theirs)
    assert_close(ours, theirs)
    del ours
    twins.train(4).check()


def test_state_is_current_even_through_a_kept_reference(backend):
    twins = Twins().train()
    kept = twins.opt.state[twins.ours.weight]["exp_avg"]
    twins.train()
    expected = twins.dense_opt.state[twins.dense.weight]["exp_avg"]
    assert_close(kept[ids(1, 2)], expected[ids(1, 2)])
    assert twins.rows_behind()
    assert_close(kept, expected)


def test_state_that_never_falls_behind_is_watched_if_catching_up_reads_it():
    twins = Twins(Config(optim.AdamW, {"amsgrad": True})).train()
    for module, opt in ((twins.ours, twins.opt), (twins.dense, twins.dense_opt)):
        opt.state[module.weight]["max_exp_avg_sq"].mul_(100)
    twins.train().check()


def test_a_gradient_keeps_its_ids_when_their_buffer_is_refilled():
    twins, buffer = Twins().train(), ids(0, 0)
    for module in (twins.ours, twins.dense):
        module.zero_grad()
        for batch in (ids(1, 2), ids(8, 9)):
            module(buffer.copy_(batch)).sum().backward()
    assert_close(twins.ours.weight.grad, twins.dense.weight.grad)


def test_a_forward_pass_may_run_ahead_of_the_step():
    twins, batches = Twins(), torch.randint(30, (14, 3))
    for module, opt in ((twins.ours, twins.opt), (twins.dense, twins.dense_opt)):
        pending = module(batches[0])
        for step, batch in enumerate(batches[1:]):
            if step == 5:
                opt.state_dict()
            rows, pending = pending, module(batch)
            opt.zero_grad()
            rows.square().sum().backward()
            opt.step()
    assert twins.rows_behind()
    twins.check()


def test_state_can_be_replaced_or_cleared():
    twins = Twins().train()
    for module, opt in ((twins.ours, twins.opt), (twins.dense, twins.dense_opt)):
        opt.state[module.weight]["exp_avg"] = torch.zeros(30, 5).double()
    twins.train()
    twins.opt.state.clear(), twins.dense_opt.state.clear()
    twins.train().check()


@pytest.mark.parametrize(
    "options",
    [{}, {"padding_idx": 2}, {"padding_idx": -1}, {"max_norm": 1.5, "norm_type": 1.0}],
    ids=str,
)
def test_embedding_options(options, backend):
    twins = Twins(**options)
    for _ in range(10):
        twins.step(torch.cat([torch.randint(30, (2,)), ids(2, 29)]).view(2, 2))
    assert twins.rows_behind() > 15
    twins.check()


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean"},
        {"mode": "mean", "padding_idx": 2},
        {"mode": "sum", "padding_idx": -1, "include_last_offset": True},
        {"mode": "sum", "max_norm": 1.5},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_embedding_bag_options(options, dtype, backend):
    twins = Twins(module=nn.EmbeddingBag, **options)
    offsets = ids(0, 0, 3, 5).to(dtype)
    for _ in range(5):
        flat = torch.cat([torch.randint(30, (3,)), ids(2, 29)]).to(dtype)
        twins.step(flat, offsets)
        twins.step(flat[:4].view(2, 2))
    if options["mode"] == "sum":
        weights = torch.rand(5, dtype=torch.float64, requires_grad=True)
        grads = [
            torch.autograd.grad(module(flat, offsets, weights).square().sum(), weights)
            for module in (twins.ours, twins.dense)
        ]
        assert_close(*grads)
        twins.step(flat, offsets, per_sample_weights=weights)
    assert twins.rows_behind() > 10
    twins.check()


@pytest.mark.parametrize("bad", [30, -1, 2**40])
def test_a_lookup_out_of_range_is_an_index_error(bad, backend):
    twins = Twins().train()
    for read in (twins.ours, lambda x: leanstep.gather(twins.ours.weight, x)):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for a table of 30"):
            read(ids(1, bad))
    twins.train(2).check()


def test_evaluation_cannot_change_training(backend):
    results = []
    for evaluate in (False, True):
        torch.manual_seed(0)
        table = nn.Embedding(30, 5, sparse=True)
        opt = ADAMW(table.parameters())
        for _ in range(20):
            opt.zero_grad()
            table(torch.randint(30, (3,))).square().sum().backward()
            opt.step()
            if evaluate:
                with torch.inference_mode():
                    seen = table(torch.arange(30))
        results.append(table.weight.detach())
    assert torch.equal(*results)
    assert torch.equal(seen, results[1])


def test_autograd_works_without_a_sweep():
    twins = Twins().train()
    results = []
    for module in (twins.ours, twins.dense):
        module.zero_grad(set_to_none=False)
        loss = checkpoint(lambda x, m=module: m(x).pow(3), ids(1, 8), use_reentrant=False).sum()
        (grad,) = torch.autograd.grad(loss, module.weight, retain_graph=True)
        loss.backward(inputs=[module.weight])
        results.append((grad, module.weight.grad))
    assert_close(*results)
    assert twins.rows_behind()
    twins.train(2).check()


def test_catching_up_is_no_edit_to_autograd_but_a_step_is(backend):
    twins = Twins().train()
    version = twins.ours.weight._version
    twins.opt.flush()
    assert twins.ours.weight._version == version
    loss = twins.ours.weight.square().sum()
    twins.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("successor", [optim.AdamW, optim.SGD, torch.optim.SGD])
def test_the_optimizer_can_be_dropped_and_replaced(successor, backend):
    twins = Twins().train()
    gone = weakref.ref(twins.opt)
    twins.opt = successor(twins.ours.parameters(), lr=0.01)
    twins.dense_opt = getattr(torch.optim, successor.__name__)(twins.dense.parameters(), lr=0.01)
    gc.collect()
    assert gone() is None
    assert twins.rows_behind()
    twins.train().check()


def test_a_table_is_freed_without_the_cycle_collector():
    twins = Twins().train(2)  # The first call of some of torch's functions keeps their frames.
    gc.collect()
    gc.disable()
    try:
        twins = Twins().train()
        storage = weakref.ref(table_of(twins.ours.weight))
        del twins
        assert storage() is None
    finally:
        gc.enable()


def test_subclasses_and_attributes_of_a_parameter_survive():
    class Tagged(nn.Parameter):
        pass

    twins = Twins()
    twins.ours.weight = weight = Tagged(twins.dense.weight.detach().clone())
    weight.tag = "users"
    twins.opt = ADAMW([weight])
    twins.train()
    assert isinstance(weight, Tagged)
    assert type(type(weight)(torch.ones(1))) is Tagged
    twins.check()
    leanstep.flush(weight)
    assert type(weight) is Tagged
    assert vars(weight) == {"tag": "users"}


def test_flush_serves_aliases(backend):
    twins = Twins()
    alias = twins.ours.weight.detach()
    twins.train().opt.flush()
    assert_close(alias, twins.dense.weight)


def test_threads_can_look_up_while_another_sweeps():
    twins = Twins(rows=20_000)
    every, results = torch.arange(20_000), []

    def look():
        with torch.no_grad():
            results.extend(twins.ours(every) for _ in range(3))

    for _ in range(3):
        twins.train(3)
        threads = [threading.Thread(target=f) for f in (look, look, twins.ours.state_dict, look)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert_close(results, [twins.dense.weight] * 9)
        results.clear()
