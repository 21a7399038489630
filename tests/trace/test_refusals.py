"""What a graph can't repeat is refused, with nothing changed."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep import optim
from leanstep._torch.tracing import FakeTensor
from tests.trace.helpers import ROWS, Recommender, batch, snapshot, training_step


def swallowed(s):
    try:
        return float(s.loss)
    except RuntimeError:
        return 0.0


def set_rate(s):
    s.opt.param_groups[0]["lr"] *= 0.5


def set_rate_for_one_step(s):
    group = s.opt.param_groups[0]
    rate, group["lr"] = group["lr"], 1.0
    s.opt.step()
    group["lr"] = rate


def dropout_in_checkpoint(s):
    checkpoint(F.dropout, s.model.head[0].weight, use_reentrant=False).sum().backward()


def draw_in_a_fork(s):
    with torch.random.fork_rng():
        return torch.rand(1)


def sparse_autograd(s):
    torch.autograd.grad(s.model.users(torch.arange(2)).sum(), s.model.users.weight)


CASES = {
    "branch": (lambda s: s.loss if s.loss > 0 else None, "if tensor.*torch.where"),
    "item": (lambda s: s.loss.item(), r"\.item\(\).*outside"),
    "numpy": (lambda s: s.loss.detach().numpy(), r"\.numpy\(\)"),
    "asarray": (lambda s: np.asarray(s.loss.detach()), "NumPy"),
    "tolist": (lambda s: s.model.bias.tolist(), "tolist"),
    "format": (lambda s: f"{s.loss:.2f}", "formatting"),
    "literal": (lambda s: torch.tensor([s.loss, s.loss]), "torch.stack"),
    "literal by name": (lambda s: torch.tensor(data=[s.loss]), "torch.stack"),
    "listed index": (lambda s: torch.ones(2, 2)[[s.loss.long() * 0], 0], "index; torch.stack"),
    "split": (lambda s: torch.ones(3).tensor_split(s.loss[None].long()), "split"),
    "packing": (lambda s: pack_padded_sequence(torch.ones(2, 1), torch.tensor([1])), "packed"),
    "equal": (lambda s: torch.equal(s.loss, s.loss), "aten.equal"),
    "address": (lambda s: s.loss.data_ptr(), "address"),
    "swallowed": (swallowed, r"float\(\)"),
    "mask": (lambda s: s.loss[None][s.loss[None] > 0], "shape.*torch.where"),
    "unique": (lambda s: s.loss.unique(), "shape"),
    "scheduler": (lambda s: s.scheduler.step(), "StepLR.*after the function"),
    "rate": (set_rate, "'lr'.*outside"),
    "rate, put back": (set_rate_for_one_step, "'lr'.*outside"),
    "foreign": (lambda s: s.foreign.step(), "torch.optim.sgd.SGD is not one of leanstep's"),
    "foreign, bound": (lambda s: s.foreign_step(), "not one of leanstep's"),
    "bound": (lambda s: s.bound_step(), "looked up beforehand"),
    "state dict": (lambda s: s.opt.state_dict(), "state_dict"),
    "scaler": (lambda s: s.scaler.scale(s.loss), "GradScaler"),
    "python random": (lambda s: s.loss * random.random(), "random generator"),
    "numpy random": (lambda s: s.loss * np.random.rand(), "random generator"),  # noqa: NPY002
    "fork": (draw_in_a_fork, "seeds or rewinds"),
    "seed": (lambda s: torch.manual_seed(0) and None, "seeds or rewinds"),
    "checkpoint": (dropout_in_checkpoint, "checkpoint around dropout"),
    "kept": (lambda s: setattr(s.model, "last", s.loss.detach()), "`last`.*copy_"),
    "buffer": (lambda s: setattr(s.model.head[1], "running_mean", torch.ones(8)), "running_mean"),
    "data": (lambda s: setattr(s.model.bias, "data", torch.ones(ROWS)), r"\.data"),
    "sparse grad": (lambda s: s.model.bias.grad, "sparse .grad.*clip_grad_norm_"),
    "sparse autograd": (sparse_autograd, "autograd.grad"),
    "sparse tensor": (lambda s: s.sparse * 2, "sparse or nested"),
    "computed table": (lambda s: leanstep.gather(s.model.bias * 2, torch.arange(2)), "computed"),
    "outside": (lambda s: s.computed * 2, "outside the function"),
    "lazy": (lambda s: s.lazy(torch.ones(2)), "lazy module"),
    "iterator": (lambda s: next(s.batches), "`batches`"),
    "transform": (lambda s: torch.func.grad(torch.sum)(torch.ones(2)), "torch.func"),
    "object": (lambda s: object(), "returns a object"),
}


@pytest.mark.parametrize("name", CASES)
def test_refused_even_after_the_step(name, symbolic):
    action, message = CASES[name]
    model = Recommender()
    opt, foreign = optim.AdamW(model.parameters()), torch.optim.SGD(model.head.parameters())
    things = types.SimpleNamespace(
        scheduler=torch.optim.lr_scheduler.StepLR(opt, 1),
        foreign=foreign,
        foreign_step=foreign.step,
        bound_step=opt.step,
        scaler=torch.amp.GradScaler("cpu"),
        sparse=torch.ones(2).to_sparse(),
        computed=model.bias * 2,
        lazy=nn.LazyLinear(2),
        batches=iter([torch.ones(1)]),
    )
    train, data = training_step(model, opt), batch()

    @leanstep.trace(symbolic=symbolic)
    def step(*data):
        return action(
            types.SimpleNamespace(model=model, opt=opt, loss=train(*data), **vars(things))
        )

    def everything():
        counter = opt.auxiliary_parameters().shared[0].clone()
        return snapshot(model), counter, opt.param_groups[0]["lr"], torch.get_rng_state()

    before = everything()
    with pytest.raises(RuntimeError, match=f"trace: .*{message}.*No step was taken"):
        step(*data)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert not hasattr(model, "last")
    assert "__getattribute__" not in vars(nn.Module)


def test_distributed_data_parallel_and_collectives(symbolic):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1))
        step = leanstep.trace(symbolic=symbolic)(lambda x: model(x).sum().backward())
        with pytest.raises(RuntimeError, match=r"DistributedDataParallel.*callback"):
            step(torch.ones(2))
        with pytest.raises(RuntimeError, match="between processes"):
            leanstep.trace(symbolic=symbolic)(lambda x: dist.all_reduce(x))(torch.ones(2))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_hooks_that_would_not_run(hook, symbolic):
    model = Recommender()
    step = leanstep.trace(symbolic=symbolic)(training_step(model, optim.SGD(model.parameters())))
    step(*batch())
    getattr(model.bias, hook)(lambda _: None)
    with pytest.raises(RuntimeError, match=r"hook.*callback"):
        step(*batch())


@pytest.mark.parametrize("warm", [0, 3])
@pytest.mark.parametrize("bad", [-1, ROWS])
@pytest.mark.parametrize("where", ["embedding", "gather", "bag", "label"])
def test_an_id_out_of_range(where, bad, warm, symbolic):
    model = Recommender()
    opt = optim.AdamW(model.parameters())
    step = leanstep.trace(symbolic=symbolic)(training_step(model, opt))
    for _ in range(warm):
        step(*batch())
    (users, words, _), labels = data = batch()
    {"embedding": users[0], "gather": users[0, 1:], "bag": words, "label": labels}[where][0] = bad
    with pytest.raises(IndexError, match=f" {bad} is out of"):
        step(*data)
    step(*batch())
    assert opt.auxiliary_parameters().shared[0] == warm + 1


def test_a_bad_id_in_a_dense_lookup_leaves_later_buffers_alone(symbolic):
    model = nn.Sequential(nn.Embedding(ROWS, 2), nn.BatchNorm1d(2))
    step = leanstep.trace(lambda ids: model(ids[0]).sin().sum().backward(), symbolic=symbolic)
    step(torch.tensor([[1, 2]]))
    before = snapshot(model)
    with pytest.raises(IndexError, match="Nothing was updated"):
        step(torch.tensor([[1, ROWS]]))
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)


def test_an_argument_that_is_negated_lazily(symbolic):
    function, z = leanstep.trace(torch.sin, symbolic=symbolic), torch.ones(2, dtype=torch.cfloat)
    function(z.imag)
    with pytest.raises(RuntimeError, match="resolve_neg"):
        function(z.conj().imag)


def test_a_backward_pass_through_weights_that_were_stepped(symbolic):
    weight = nn.Parameter(torch.ones(2))
    opt = optim.SGD([weight])

    @leanstep.trace(symbolic=symbolic)
    def step():
        loss = (weight * weight).sum()
        loss.backward(retain_graph=True)
        opt.step()
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step()


@pytest.mark.parametrize("length", [0, 3, 300])
@pytest.mark.parametrize("log", [list, collections.deque])
def test_a_tensor_added_to_a_log(log, length, symbolic):
    losses = log(range(length))

    def add(x):
        losses.append(x.sum())

    def add_and_read(x):
        add(x)
        return losses[-1] * 2

    for body in (add, add_and_read):
        with pytest.raises(RuntimeError, match=r"adds a tensor to `losses`.*outside"):
            leanstep.trace(body, symbolic=symbolic)(torch.ones(2))
        assert losses == log(range(length))


KEEPING = {
    "front": (list, lambda log, x: log.insert(0, x)),
    "window": (list, lambda log, x: (log.append(x), log.pop(0))),
    "cleared": (list, lambda log, x: (log.clear(), log.append(x))),
    "full deque": (lambda r: collections.deque(r, len(r)), lambda log, x: log.append(x)),
    "set": (set, lambda log, x: log.add(x)),
    "dict": (dict.fromkeys, lambda log, x: log.update(loss=x)),
}


@pytest.mark.parametrize("length", [3, 300])
@pytest.mark.parametrize("name", KEEPING)
def test_a_refusal_puts_a_containers_members_back(name, length, symbolic):
    make, keep = KEEPING[name]
    log = make(range(length))
    with pytest.raises(RuntimeError, match=r"(keeps a new|adds a) tensor"):
        leanstep.trace(lambda x: keep(log, x.sum()), symbolic=symbolic)(torch.ones(2))
    assert log == make(range(length))


def test_a_cached_property_is_a_change_only_if_it_holds_a_tensor(symbolic):
    @dataclasses.dataclass(frozen=True)
    class Config:
        width: int

        @functools.cached_property
        def scale(self):
            return self.width**-0.5

        @functools.cached_property
        def noise(self):
            return torch.rand(self.width)

    trace, config = leanstep.trace(symbolic=symbolic), Config(4)
    function = trace(lambda x, config: x * config.scale)
    assert [function(torch.ones(1), c) for c in (config, config, Config(16))] == [0.5, 0.5, 0.25]
    assert function.captures == 2
    with pytest.raises(RuntimeError, match="among its arguments"):
        trace(lambda config: config.noise)(config)


@pytest.mark.parametrize(
    "change", [lambda d: d.pop("h"), lambda d: d.update(h=d["h"] * 2), lambda d: d["n"].append(1)]
)
def test_a_change_to_an_arguments_members(change, symbolic):
    with pytest.raises(RuntimeError, match=r"among its arguments.*Change a copy"):
        leanstep.trace(change, symbolic=symbolic)({"h": torch.ones(2), "n": []})


def test_an_offset_into_an_arguments_storage(symbolic):
    function = leanstep.trace(lambda x: x.as_strided((2,), (1,), 1), symbolic=symbolic)
    with pytest.raises(RuntimeError, match=r"offset.*Slice"):
        function(torch.ones(5)[2:])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_module(symbolic):
    layer = torch.jit.trace(nn.ReLU(), torch.ones(1))
    with pytest.raises(RuntimeError, match="TorchScript"):
        leanstep.trace(lambda x: layer(x), symbolic=symbolic)(torch.ones(2))


def test_differentiating_a_traced_forward_pass(symbolic):
    first, second = nn.Linear(2, 2), nn.Linear(2, 1)
    features, x = leanstep.trace(first, symbolic=symbolic), torch.ones(2)
    assert torch.equal(features(x).relu_(), first(x).relu())
    with pytest.raises(RuntimeError, match="Move the backward pass into the function"):
        second(features(x)).backward()


def test_a_custom_operator_whose_shape_varies():
    @torch.library.custom_op("leanstep_tests::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    function = leanstep.trace(lambda x: (kept := positive(x)).sum() / len(kept))
    assert function(torch.tensor([1.0, 3.0])) == 2
    with pytest.raises(RuntimeError, match=r"shape \(1,\), and the graph was made for \(2,\)"):
        function(torch.tensor([1.0, -3.0]))


def test_a_refusal_says_when_symbolic_would_pass():
    def checked(x):  # as in libraries that can be compiled
        return -x if isinstance(x, FakeTensor) or x.isfinite().all() else x

    with pytest.raises(RuntimeError, match=r"if tensor.*With symbolic=True"):
        leanstep.trace(checked)(torch.ones(1))
    assert leanstep.trace(checked, symbolic=True)(torch.ones(1)) == -1
    with pytest.raises(RuntimeError, match=r"No step was taken\.$"):
        leanstep.trace(lambda x: x.item())(torch.ones(1))


def test_bad_arguments():
    with pytest.raises(TypeError, match="not a plain function"):
        leanstep.trace(True)
    with pytest.raises(TypeError, match="not a bool"):
        leanstep.trace(symbolic="yes")
    with pytest.raises(RuntimeError, match="from_numpy"):
        leanstep.trace(lambda x: x)(np.ones(2))
