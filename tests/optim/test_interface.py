"""What every optimizer offers besides its rule, and what it refuses."""

import copy
import inspect
import math
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.optimizers import EVERY_OPTIMIZER, LIKE_TORCH
from tests.references import as_sparse
from tests.twins import ADAMW, Twins

every_optimizer = pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)


def make_model():
    return nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 1))


def train(model, opt, steps=range(4)):
    for step in steps:
        opt.clear_grad()
        (model(torch.tensor([step, 2 * step, 7]) % 20) - 1).square().mean().backward()
        opt.step()
    return model.state_dict()


@pytest.mark.parametrize("cls", [*(config.cls for config in LIKE_TORCH), optim.SparseAdam])
def test_signatures_and_defaults_are_torchs(cls):
    def describe(c):
        return [(a.name, a.kind, a.default) for a in inspect.signature(c).parameters.values()]

    theirs = getattr(torch.optim, cls.__name__)
    extra = {} if cls is optim.SparseAdam else {"lazy": False}
    extra["state_bits"] = 32
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert describe(cls) == describe(theirs) + [(name, keyword, x) for name, x in extra.items()]
    p = nn.Parameter(torch.ones(1))
    assert cls([p]).defaults == theirs([p]).defaults | extra


@every_optimizer
def test_closures_hooks_names_groups_and_tensor_rates(config):
    model = make_model()
    twin = copy.deepcopy(model)
    lr = torch.tensor(0.25, dtype=torch.float64)
    opt = config(model[0].named_parameters(), lr=lr)
    opt.add_param_group({"params": model[1].named_parameters(), "lr": 0.125})
    calls = []
    opt.register_step_pre_hook(lambda *_: calls.append("before"))
    opt.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        calls.append("closure")
        (loss := (model(torch.tensor([0, 0, 7])) - 1).square().mean()).backward()
        return loss

    lr.mul_(2)
    with torch.no_grad():
        assert opt.step(closure).requires_grad
    groups = [{"params": twin[0].parameters(), "lr": 0.5}, {"params": twin[1].parameters()}]
    assert_close(model.state_dict(), train(twin, config(groups, lr=0.125), [0]), 0, 0)
    assert calls == ["before", "closure", "after"]
    assert opt.param_groups[1]["param_names"] == ["weight", "bias"]
    opt.clear_grad()
    assert all(p.grad is None for p in model.parameters())


def by_auxiliary_parameters(model, opt, config):
    model = copy.deepcopy(model)
    fresh = config(model.parameters())
    for mine, theirs in zip(fresh.auxiliary_parameters(), opt.auxiliary_parameters(), strict=True):
        for target, source in zip(mine, theirs, strict=True):
            target.copy_(source)
    return model, fresh


def by_state_dict(model, opt, config):
    model = copy.deepcopy(model)
    fresh = config(model.parameters(), lr=123.0)
    fresh.load_state_dict(opt.state_dict())
    return model, fresh


@every_optimizer
@pytest.mark.parametrize(
    "resume",
    [
        by_auxiliary_parameters,
        by_state_dict,
        lambda model, opt, _: copy.deepcopy((model, opt)),
        lambda model, opt, _: pickle.loads(pickle.dumps((opt, model)))[::-1],
    ],
)
def test_a_resumed_run_is_identical(config, resume, backend):
    model = make_model()
    opt = config(model.parameters())
    train(model, opt, range(9))
    copies = resume(model, opt, config)
    assert_close(train(*copies, range(9, 20)), train(model, opt, range(9, 20)), atol=0, rtol=0)
    mine, theirs = copies[1].auxiliary_parameters(), opt.auxiliary_parameters()
    assert_close(mine, theirs, atol=0, rtol=0)
    assert [t.dtype for t in mine.local] == [t.dtype for t in theirs.local]
    assert [(int(t), t.dtype) for t in mine.shared] == [(20, torch.int64)]


@every_optimizer
def test_state_follows_a_model_that_is_cast_or_materialised(config):
    with torch.device("meta"):
        model = make_model()
    opt = config(model.parameters())
    twin = make_model()
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        torch.utils.swap_tensors(p, nn.Parameter(q.detach().clone()))
    reference = config(twin.double().parameters())
    train(model, opt), train(twin, reference)
    assert_close(train(model.double(), opt), train(twin, reference), atol=1e-5, rtol=1e-5)
    assert torch.float32 not in {t.dtype for t in opt.auxiliary_parameters().local}


def test_lazy_modules_and_frozen_parameters():
    model = nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.LazyLinear(1))
    model[0].requires_grad_(False)
    opt, before = ADAMW(model.parameters()), model[0].weight.clone()
    assert torch.equal(train(model, opt)["0.weight"], before)
    assert model[0].weight not in opt.state
    model[0].requires_grad_(True)
    train(model, opt)
    assert [int(opt.state[p]["step"]) for p in model.parameters()] == [4, 8, 8]


def test_gradients_that_are_views_or_part_of_a_graph(backend):
    p, q = (nn.Parameter(torch.ones(4, 4)) for _ in range(2))
    opt, reference = ADAMW([p]), ADAMW.twin([q])
    negated = torch.randn(4, 4, dtype=torch.complex64).conj().imag
    for grad in (torch.randn(4, 4).T, torch.randn(4).expand(4, 4), negated, p * 2):
        p.grad, q.grad = grad, grad.detach().resolve_neg().clone()
        opt.step(), reference.step()
    assert_close(p, q)


@every_optimizer
def test_invalid_options_are_refused(config):
    p = nn.Parameter(torch.ones(2))
    defaults = config([p]).defaults
    for name, default in defaults.items():
        if name in ("differentiable", "capturable"):
            bad = [True]
        elif name == "betas":
            bad = [(1.0, 0.9), (0.9, math.nan), (-0.1, 0.9), (0.9,), 0.9]
        elif isinstance(default, bool | None):
            continue
        else:
            bad = [math.nan, math.inf, "0.1", None, torch.ones(2)] + [-1.0] * (name != "dampening")
        for value in bad:
            with pytest.raises(ValueError, match=f"{config.cls.__name__}: {name}"):
                config([p], **{name: value})
            with pytest.raises(ValueError, match=name):
                config([{"params": [p], name: value}])


@every_optimizer
def test_invalid_parameters_are_refused(config):
    p = nn.Parameter(torch.ones(2))
    opt = config([p])
    with pytest.raises(ValueError, match="itself sparse"):
        opt.add_param_group({"params": nn.Parameter(torch.ones(2).to_sparse())})
    assert len(opt.param_groups) == 1
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        config([p, p])


def test_options_that_do_not_go_together():
    p = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="nesterov"):
        optim.SGD([p], nesterov=True)
    with pytest.raises(ValueError, match="both 0"):
        optim.Storm([p], beta=0, grad_sq_init=0)


@every_optimizer
@pytest.mark.parametrize("bad", [20, -1, 2**62])
def test_a_bad_id_changes_nothing(config, bad, backend):
    model = make_model()
    opt = config(reversed(list(model.parameters())))
    before = copy.deepcopy((train(model, opt), opt.auxiliary_parameters()))
    model[0].weight.grad = as_sparse(torch.tensor([1, bad]), torch.ones(2, 4), (20, 4))
    with pytest.raises(IndexError, match=f"index {bad} is out of range for a table of 20 rows"):
        opt.step()
    assert_close((model.state_dict(), opt.auxiliary_parameters()), before, atol=0, rtol=0)


def test_other_faults_found_at_a_step_change_nothing(monkeypatch):
    twins = Twins().train()
    twins.opt.param_groups[0]["lr"] = math.nan
    with pytest.raises(ValueError, match="lr=nan"):
        twins.opt.step()
    twins.opt.param_groups[0]["lr"] = 0.05
    weight = twins.ours.weight
    index = torch.tensor([[1], [5]])
    weight.grad = torch.sparse_coo_tensor(
        index, weight.new_ones(1), (30, 5), check_invariants=False
    )
    with pytest.raises(IndexError, match="dimension 1"):
        twins.opt.step()
    weight.grad = torch.ones_like(weight)
    weight.grad.data = torch.ones(3, 5).double()
    with pytest.raises(ValueError, match=r"gradient of shape \(3, 5\)"):
        twins.opt.step()
    weight.grad = torch.ones_like(weight)
    with monkeypatch.context() as patch:
        patch.setenv("LEANSTEP_BACKEND", "gpu")
        with pytest.raises(ValueError, match="LEANSTEP_BACKEND='gpu'"):
            twins.opt.step()
    twins.train().check()


def test_a_table_resized_mid_run_is_refused_until_its_state_is_too():
    twins = Twins().train()
    weight = twins.ours.weight
    weight.data = torch.cat([weight.data, weight.data])
    weight.grad = torch.ones_like(weight)
    with pytest.raises(ValueError, match=r"'exp_avg' has shape \(30, 5\)"):
        twins.opt.step()
    del twins.opt.state[weight]
    twins.opt.step()
    assert twins.opt.state[weight]["exp_avg"].shape == (60, 5)


def test_freed_memory_is_an_error_not_a_crash():
    p = nn.Parameter(torch.ones(5))
    p.grad, opt = torch.ones(5), ADAMW([p])
    opt.step()
    p.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        opt.step()


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_freed_state_is_found_before_anything_is_written(steps, backend):
    first, second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
    opt = optim.AdamW([{"params": [first]}, {"params": [second]}])
    first.grad, second.grad = torch.ones(4), torch.ones(4)
    for _ in range(steps):
        opt.step()
    opt.state[second]["exp_avg"].untyped_storage().resize_(0)
    before = first.tolist()
    with pytest.raises(RuntimeError, match="freed"):
        opt.step()
    assert first.tolist() == before


def test_a_removed_group_is_let_go():
    opt = optim.AdamW([{"params": [nn.Parameter(torch.ones(4))]} for _ in range(2)])
    for _ in range(4):
        for group in opt.param_groups:
            group["params"][0].grad = torch.ones(4)
        opt.step()
    del group
    removed = weakref.ref(opt.param_groups.pop()["params"][0])
    del opt.state[removed()]
    opt.step()
    assert removed() is None


@pytest.mark.parametrize("inside", [(1, 0, 0, 0), (0, 1, 0, 1), (1, 1, 1, 1)])
def test_steps_in_and_out_of_inference_mode(inside, backend):
    twins = Twins()
    for mode in inside:
        ids = torch.randint(30, (3,))
        for module, opt in ((twins.ours, twins.opt), (twins.dense, twins.dense_opt)):
            opt.zero_grad()
            module(ids).square().sum().backward()
            with torch.inference_mode(bool(mode) and opt is twins.opt):
                opt.step()
        twins.check()


@pytest.mark.parametrize(
    ("param", "indices", "error"),
    [
        (torch.ones(3), [0], TypeError),
        (torch.ones(3), torch.ones(1), TypeError),
        (torch.ones(()), torch.tensor([0]), ValueError),
        (torch.ones(3), torch.tensor([-1]), IndexError),
    ],
)
def test_gather_refuses(param, indices, error):
    with pytest.raises(error, match="gather: "):
        leanstep.gather(param, indices)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 2)])
def test_gather_is_indexing_with_a_sparse_gradient(shape):
    p = torch.randn(4, 2, 3, dtype=torch.float64, requires_grad=True)
    ids = torch.randint(4, shape)
    grads = [
        torch.autograd.grad(read.mul_(2).sin().sum(), p)[0]
        for read in (leanstep.gather(p, ids), p[ids].clone())
    ]
    assert grads[0].is_sparse
    assert_close(*grads)


def test_adagrad_starts_where_torchs_does_whatever_a_group_says():
    results = []
    for module in (optim, torch.optim):
        p = nn.Parameter(torch.zeros(1))
        p.grad = torch.ones(1)
        group = {"params": [p], "initial_accumulator_value": 3.0}
        module.Adagrad([group], initial_accumulator_value=1.0).step()
        results.append(p)
    assert_close(*results)


def test_float16_never_narrows_a_gradient(backend):
    p = nn.Parameter(torch.zeros(2, dtype=torch.float16))
    opt = optim.Adam([p], lr=0.5, weight_decay=0.1)
    p.grad = as_sparse(torch.tensor([1, 1, 1]), p.new_full((3,), 3e4), (2,))
    with pytest.warns(leanstep.DenseCostWarning):
        opt.step()
    assert_close(p, [0.0, -0.5])
    p.grad, p.grad_dtype = None, torch.float32
    p.grad = torch.full((2,), 1e5)
    with pytest.raises(ValueError, match=r"has a torch\.float32 gradient"):
        opt.step()


def test_making_an_optimizer_is_linear_in_its_groups():
    def hashes(count):
        groups = [{"params": nn.Parameter(torch.zeros(2))} for _ in range(count)]
        with mock.patch.object(torch.Tensor, "__hash__", autospec=True, side_effect=id) as hashed:
            opt = optim.AdamW(groups)
        assert list(map(id, opt.param_groups)) == list(map(id, groups))
        return hashed.call_count

    assert hashes(30) - hashes(20) == hashes(20) - hashes(10) > 0


@pytest.mark.parametrize("make", [optim.AdamW, torch.optim.AdamW])
def test_groups_are_checked_against_all_earlier_ones(make):
    a, b, c = (nn.Parameter(torch.zeros(2)) for _ in range(3))
    for last in (a, b):
        with pytest.raises(ValueError, match="more than one parameter group"):
            make([{"params": a}, {"params": b}, {"params": [c, last]}])
    with pytest.raises(ValueError, match="with/without names"):
        make([{"params": a}, {"params": b}, {"params": [("c", c)]}])
    opt = make([{"params": a}, {"params": b}])
    with pytest.raises(ValueError, match="more than one parameter group"):
        opt.add_param_group({"params": a})
    assert len(opt.param_groups) == 2
