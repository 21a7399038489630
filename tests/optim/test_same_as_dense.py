"""The promise: sparse gradients give what torch's optimizer gives from dense ones in float64."""

import contextlib
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.optimizers import LIKE_TORCH, VARIANTS, Config
from tests.references import as_sparse
from tests.twins import ADAMW, Twins


def check_same_as_dense(config, steps, *, schedule=None, scale=1.0, feedback=True):
    """Train a table whose rows are seen at very different rates, and the last ones never."""
    start, target = torch.randn(2, 24, 3).double()
    rates = torch.cat([torch.logspace(0, -3.5, 22), torch.zeros(2)])
    runs = []
    for make in (config.twin, config):
        for dtype in (torch.float64, torch.float32):
            p = nn.Parameter(start.to(dtype, copy=True))
            opt = make([p])
            runs.append((p, opt, schedule and schedule(opt), make is config))
    for _ in range(steps):
        ids, noise = torch.multinomial(rates, 3, replacement=True), torch.randn(3, 3).double()
        for p, opt, scheduler, sparse in runs:
            with torch.no_grad():
                error = p[ids] - target[ids].to(p.dtype) if feedback else 0
                grad = as_sparse(ids, scale * (error + noise.to(p.dtype)), p.shape)
            p.grad = grad if sparse else grad.to_dense()
            opt.step()
            if scheduler:
                scheduler.step()
    exact, single, ours, ours_single = (run[0].detach().double() for run in runs)
    assert_close(ours, exact, atol=1e-8, rtol=0)
    assert_close(ours_single, exact, atol=1e-6 + 4 * float((single - exact).abs().max()), rtol=0)
    (p, reference, *_), (q, opt, *_) = runs[::2]
    for name, value in reference.state[p].items():
        assert_close(opt.state[q][name], value, atol=1e-8 * scale, rtol=1e-7, msg=name)


@pytest.mark.parametrize("config", VARIANTS, ids=str)
def test_every_option(config, backend):
    warns = pytest.warns(leanstep.DenseCostWarning, match="AdamW.*lazy=True")
    with warns if config.dense_cost else contextlib.nullcontext([0, 0]) as caught:
        check_same_as_dense(config, 400 if backend == "cpu" else 100)
    assert len(caught) == 2  # once for each of the two optimizers


class Scripted:
    def __init__(self, opt, script):
        self.group, self.script, self.count = opt.param_groups[0], script, 0
        self.step()

    def step(self):
        self.group.update(self.script(self.count))
        self.count += 1


STEPS = 2500  # more than twice round a small table's history
SCHEDULES = {
    "constant": None,
    "one-cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=STEPS + 1),
    "warm-up from 0": lambda opt: lr_scheduler.LambdaLR(opt, lambda t: min(t / 300, 1)),
    "pauses": lambda opt: lr_scheduler.LambdaLR(opt, lambda t: t // 200 % 2),
    "everything": lambda opt: Scripted(
        opt,
        lambda t: {
            "lr": 0.02 * (1 + math.cos(t / 90)),
            "betas": (0.85 + 0.1 * math.sin(t / 50), 0.995 + 0.004 * math.cos(t / 70)),
            "weight_decay": 0.1 * (t % 400 < 250),
            "eps": 1e-8 * 10 ** (t // 600),
        },
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_adamw_under_a_schedule(name):
    config = Config(optim.AdamW, {"lr": 0.01})
    check_same_as_dense(config, STEPS, schedule=SCHEDULES[name])


def test_sgd_under_one_cycle():
    config = Config(optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.01})
    check_same_as_dense(config, STEPS, schedule=SCHEDULES["one-cycle"])


@pytest.mark.parametrize("scale", [1e-4, 1e-7, 1e-9])
def test_gradients_near_epsilon(scale):
    check_same_as_dense(Config(optim.AdamW, {"lr": 0.01}), 700, scale=scale)


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.99, 0.999), (0.999, 0.9999), (0.0, 0.99)])
def test_other_betas(betas):
    config = Config(optim.AdamW, {"lr": 0.01, "betas": betas})
    check_same_as_dense(config, 1200, scale=1e-6, feedback=False)


PHASES = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.0, 1e-3, 0.1, -1e-3]),
        "betas": st.tuples(*[st.sampled_from([0.0, 0.3, 0.9, 0.999])] * 2),
        "weight_decay": st.sampled_from([0.0, 0.1, 10.0, 15.0]),  # lr * wd reaches 1, and beyond
        "eps": st.sampled_from([1e-8, 1e-3]),
    }
)


@given(st.lists(st.tuples(PHASES, st.integers(1, 40)), min_size=1, max_size=5), st.booleans())
def test_any_schedule(phases, amsgrad):
    torch.manual_seed(0)
    twins = Twins(Config(optim.AdamW, {"amsgrad": amsgrad}), rows=12)
    for options, steps in phases:
        for _ in range(steps):
            grad = as_sparse(torch.randint(12, (1,)), torch.randn(1, 5).double() / 1e3, (12, 5))
            twins.ours.weight.grad, twins.dense.weight.grad = grad, grad.to_dense()
            for opt in (twins.opt, twins.dense_opt):
                opt.param_groups[0].update(options)
                opt.step()
    assert_close(twins.ours.weight, twins.dense.weight, atol=1e-8, rtol=1e-10)


def test_momentum_that_had_died_out_can_revive():
    """Dropping beta2 to 0 leaves only eps below an old row's tiny momentum, so it moves again."""
    twins = Twins(Config(optim.AdamW, {"lr": 0.1, "betas": (0.5, 0.999), "eps": 1e-15}))
    twins.step(torch.tensor([7]))
    for step in range(60):
        for opt in (twins.opt, twins.dense_opt):
            opt.param_groups[0]["betas"] = (0.5, 0.999 if step < 52 else 0.0)
        twins.step(torch.tensor([1]))
    assert_close(twins.ours.weight[7], twins.dense.weight[7])


LAYOUTS = {
    "0-d": lambda: torch.randn(()),
    "1-d": lambda: torch.randn(9),
    "3-d": lambda: torch.randn(9, 5, 7),
    "transposed": lambda: torch.randn(20, 9).t(),
    "channels last": lambda: torch.randn(9, 3, 2, 2).contiguous(memory_format=torch.channels_last),
    "strided": lambda: torch.randn(18, 10)[::2, 1:8:3],
    "no columns": lambda: torch.randn(9, 0),
    "complex": lambda: torch.complex(torch.randn(9, 3), torch.randn(9, 3)),
    "complex 0-d": lambda: torch.complex(torch.randn(()), torch.randn(())),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("config", [ADAMW, *LIKE_TORCH], ids=str)
def test_any_rank_and_layout_with_gradients_of_both_kinds(config, layout, backend):
    torch.set_default_dtype(torch.float64)
    try:
        p = nn.Parameter(LAYOUTS[layout]())
    finally:
        torch.set_default_dtype(torch.float32)
    q, strides = nn.Parameter(p.detach().clone()), p.stride()
    opt, reference = config([p]), config.twin([q])
    for step in range(12):
        ids = torch.randint(9, (3,))
        for x, o in ((p, opt), (q, reference)):
            o.zero_grad()
            sparse = x is p and step % 5 != 3
            read = x if x.dim() == 0 else leanstep.gather(x, ids) if sparse else x[ids]
            (read - 1).abs().square().sum().backward()
            o.step()
    assert_close(p, q)
    assert p.stride() == strides


def test_gradients_of_single_elements(backend):
    twins = Twins()
    for _ in range(8):
        index = torch.randint(30, (3, 5))
        twins.opt.zero_grad(), twins.dense_opt.zero_grad()
        twins.ours.weight.gather(0, index, sparse_grad=True).square().sum().backward()
        twins.dense.weight.gather(0, index).square().sum().backward()
        twins.opt.step(), twins.dense_opt.step()
    assert twins.rows_behind()
    twins.check()


def test_an_empty_gradient_is_a_step_and_no_gradient_is_none(backend):
    twins = Twins().train(3)
    twins.step(torch.zeros(0, dtype=torch.int64))
    twins.opt.zero_grad(), twins.dense_opt.zero_grad()
    twins.opt.step(), twins.dense_opt.step()
    twins.train(2).check()
    assert twins.opt.state[twins.ours.weight]["step"] == 6


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e25])
@pytest.mark.parametrize("config", LIKE_TORCH, ids=str)
def test_a_wild_gradient_affects_what_it_would_in_torch(config, value, backend):
    p = nn.Parameter(torch.randn(6, 3))
    q = nn.Parameter(p.detach().clone())
    opt, reference = config([p]), config.twin([q])
    for step in range(8):
        values = torch.randn(1, 3)
        values[0, 1] = value if step == 2 else 1.0
        p.grad = as_sparse(torch.tensor([step % 4]), values, p.shape)
        q.grad = p.grad.to_dense()
        opt.step(), reference.step()
    assert torch.equal(p.isfinite(), q.isfinite())
    assert_close(p[q.isfinite()], q[q.isfinite()])


def test_an_overflowed_moment_or_infinite_weight_stays_so_over_a_long_gap(backend):
    p = nn.Parameter(torch.tensor([[1.0, -math.inf], [1.0, 1.0]]))
    opt = optim.AdamW([p], betas=(0.1, 0.1), weight_decay=1e-9)
    for step in range(60):
        p.grad = as_sparse(torch.tensor([min(step, 1)]), torch.tensor([[1e25, 1.0]]), p.shape)
        opt.step()
    assert p[0].tolist() == [1.0, -math.inf]
    assert opt.state[p]["exp_avg_sq"][0, 0] == math.inf


def test_eps_zero_gives_torchs_result_at_dense_cost():
    twins = Twins(Config(optim.AdamW, {"eps": 0.0}))
    with pytest.warns(leanstep.DenseCostWarning, match="eps=0"):
        twins.train(3)
    assert twins.dense.weight.isnan().any()
    twins.check()


def test_a_dense_cost_step_of_a_table_in_several_pieces(backend):
    twins = Twins(Config(optim.Adam, {"weight_decay": 0.1}), rows=70_000, width=33)
    twins.ours.share_memory()
    with pytest.warns(leanstep.DenseCostWarning):
        twins.step(torch.tensor([69_999, 0, 31_775, 31_774, 0]))
    twins.step(torch.tensor([5]))
    twins.check()


def test_options_that_come_and_go_mid_run(backend):
    twins = Twins(Config(optim.SGD, {"lr": 0.05, "dampening": 0.5}))
    for change in (
        {},
        {"momentum": 0.9},
        {"weight_decay": 0.1},
        {"momentum": 0},
        {"momentum": 0.5},
    ):
        twins.opt.param_groups[0].update(change), twins.dense_opt.param_groups[0].update(change)
        twins.train(5)
    twins.check()


@pytest.mark.filterwarnings("ignore:.*closed form:leanstep.DenseCostWarning")
@pytest.mark.parametrize("config", LIKE_TORCH, ids=str)
def test_weight_decay_that_comes_and_goes(config):
    twins = Twins(config)
    for decay in (0.1, 0.0, 0.1, 0.0):
        for _, opt in twins.sides:
            opt.param_groups[0]["weight_decay"] = decay
        twins.train(3)
    twins.check()


@pytest.mark.parametrize("config", [ADAMW, *LIKE_TORCH], ids=str)
def test_lazy_leaves_absent_rows_alone(config, backend):
    twins = Twins(config)
    twins.opt.param_groups[0]["lazy"] = True
    weight, state = twins.dense.weight, twins.dense_opt.state
    twins.step(torch.arange(30))
    for _ in range(6):
        ids = torch.randint(30, (4,))
        absent = ~torch.isin(torch.arange(30), ids)
        tensors = [weight.data, *(value for value in state[weight].values() if value.dim())]
        before = [tensor.clone() for tensor in tensors]
        twins.step(ids)
        for tensor, old in zip(tensors, before, strict=True):
            tensor[absent] = old[absent]
    twins.check()


@pytest.mark.parametrize("config", [ADAMW, Config(optim.RowWiseAdam), Config(optim.Storm)], ids=str)
def test_results_do_not_depend_on_the_thread_count(config, backend):
    ids, values = (torch.rand(3, 6000) ** 4 * 3000).long(), torch.randn(3, 6000, 24)
    start, results, threads = torch.randn(3000, 24), [], torch.get_num_threads()
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            p = nn.Parameter(start.clone())
            opt = config([p])
            for step in (0, 1, 2, 0):
                p.grad = as_sparse(ids[step], values[step], p.shape)
                opt.step()
            p.grad = start
            opt.step()
            results.append(p.detach())
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@given(st.lists(st.integers(0, 40_000), min_size=1, max_size=6))
def test_dense_tensors_of_any_sizes_in_one_step(sizes):
    ours = [nn.Parameter(torch.randn(size)) for size in sizes]
    theirs = [nn.Parameter(p.detach().clone()) for p in ours]
    for p, q in zip(ours, theirs, strict=True):
        p.grad = q.grad = torch.randn_like(p)
    ADAMW(ours).step(), ADAMW.twin(theirs).step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
def test_batches_in_which_many_rows_share_an_age(betas):
    twins = Twins(Config(optim.AdamW, {"lr": 0.01, "betas": betas}), rows=20_000, width=2)
    for step in range(40):
        twins.step(torch.randint(20_000, (1500 if step % 3 else 5,)))
        if step == 25:
            twins.check()
    assert_close(twins.ours(torch.arange(20_000)), twins.dense.weight)
