"""A traced step does what the undecorated function does."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep import GradManager, optim, qat
from leanstep._tables.cohort import Cohort
from tests.trace.helpers import (
    ROWS,
    Recommender,
    batch,
    same_as_undecorated,
    snapshot,
    training_step,
)

OPTIMIZERS = [
    name for name in optim.__all__ if name[0].isupper() and name not in ("Optimizer", "EMA")
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_with_every_lookup(name, symbolic):
    def scenario(decorate):
        model = Recommender()
        opt = getattr(optim, name)(model.parameters(), lr=0.01)
        step = decorate(training_step(model, opt))
        losses = [step(*batch()) for _ in range(8)]
        return losses, snapshot(model), opt.auxiliary_parameters()

    same_as_undecorated(scenario, symbolic, captures=1)


def test_it_gives_dense_adamws_weights_and_never_sweeps_the_table(symbolic, monkeypatch):
    table = nn.Embedding(ROWS, 4, sparse=True, dtype=torch.float64)
    dense = nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
    ours, theirs = optim.AdamW(table.parameters(), 0.1), torch.optim.AdamW(dense.parameters(), 0.1)

    def step(model, opt, ids):
        opt.zero_grad()
        model(ids).sin().sum().backward()
        opt.step()
        with torch.no_grad():
            return model((ids + 1) % ROWS) + model.weight[-ids]

    traced = leanstep.trace(symbolic=symbolic)(step)
    with monkeypatch.context() as patch:
        for i, ids in enumerate(torch.randint(ROWS, (30, 3))):
            expected = step(dense, theirs, ids)
            torch.testing.assert_close(traced(table, ours, ids), expected, rtol=0, atol=1e-9)
            if i == 1:
                patch.setattr(
                    Cohort, "flush", lambda _, swept: swept and pytest.fail("It was swept.")
                )
    torch.testing.assert_close(table.weight, dense.weight, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:trace. the function counts or logs in `bodies`")
def test_the_body_runs_once_and_each_call_takes_one_step(symbolic):
    net, bodies, kinds = nn.Linear(2, 1), 0, []
    opt, gm = optim.SGD(net.parameters(), lr=0.1), GradManager().attach(net.parameters())

    @leanstep.trace(symbolic=symbolic)
    def train_step(data, *, opt, gm):
        nonlocal bodies
        bodies += 1
        opt.clear_grad()
        with gm:
            loss = net(data).sum()
            gm.backward(loss)
        opt.step()
        kinds.append(type(loss))
        return loss

    start = net.bias.item()
    for count in range(1, 4):
        assert not train_step(torch.ones(1, 2), opt=opt, gm=gm).requires_grad
        assert net.bias.item() == pytest.approx(start - 0.1 * count)
        assert opt.auxiliary_parameters().shared[0] == count
    assert (bodies, kinds[0] is torch.Tensor) == (1, not symbolic)


def test_a_manager_with_callbacks_and_two_optimizers(symbolic):
    def scenario(decorate):
        model, seen = Recommender(), []
        tables = [model.users.weight, model.bias]
        opts = [optim.RowWiseAdagrad(tables), optim.AdamW(model.head.parameters())]
        gm = GradManager().attach(tables, lambda t, g: seen.append(g.is_sparse) or g * 0.5)
        gm.attach(model.head.parameters(), lambda t, g: g.clamp_(-0.1, 0.1))

        @decorate
        def step(inputs, _):
            with gm:
                out = model(*inputs)
                gm.backward(out, out.detach().cos())
            for opt in opts:
                opt.step()
                opt.clear_grad()

        return [step(*batch()) for _ in range(5)], seen, snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1)


def test_a_second_pass_sees_the_first_optimizers_step(symbolic):
    def scenario(decorate):
        maker, critic = nn.Embedding(ROWS, 3, sparse=True), nn.Linear(3, 1)
        first, second = optim.Adam(critic.parameters(), 0.1), optim.AdamW(maker.parameters(), 0.1)

        @decorate
        def step(ids):
            critic.requires_grad_(True).zero_grad()
            F.softplus(critic(maker(ids).detach() + torch.randn(3))).mean().backward()
            first.step()
            critic.requires_grad_(False)
            second.zero_grad()
            F.softplus(-critic(maker(ids))).mean().backward()
            second.step()

        for ids in torch.randint(ROWS, (6, 4)):
            step(ids)
        return snapshot(maker), snapshot(critic), critic.weight.requires_grad

    same_as_undecorated(scenario, symbolic, captures=2)


LOOKUPS = {
    "twice": lambda w, ids, p: sum(F.embedding(i, w, sparse=True) for i in (ids, ids.flip(0))),
    "tied": lambda w, ids, p: F.embedding(ids, w, sparse=True) @ w.T,
    "dense": lambda w, ids, p: F.embedding(ids, w, padding_idx=2) + w[ids],
    "int32": lambda w, ids, p: leanstep.gather(w, ids.int()),
    "none": lambda w, ids, p: leanstep.gather(w, ids[:0]),
    "chained": lambda w, ids, p: leanstep.gather(w, leanstep.gather(w, ids).argmax(-1)),
    "edited": lambda w, ids, p: F.embedding(ids, w, padding_idx=-1, sparse=True).mul_(p[0]),
    "max_norm": lambda w, ids, p: F.embedding(ids, w, max_norm=1.0, sparse=True),
    "by frequency": lambda w, ids, p: F.embedding(ids, w, scale_grad_by_freq=True),
    "bag": lambda w, ids, p: F.embedding_bag(ids, w, mode="sum", sparse=True),
    "bag of maxima": lambda w, ids, p: F.embedding_bag(ids, w, mode="max"),
    "bag of computed rows": lambda w, ids, p: F.embedding_bag(ids, w * p[0]),
    "weighted bag": lambda w, ids, p: F.embedding_bag(
        ids, w, mode="sum", sparse=True, per_sample_weights=p.expand(4, 3).exp()
    ),
    "one hot": lambda w, ids, p: F.one_hot(ids, ROWS).to(w.dtype) @ w,
}


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name, symbolic):
    def scenario(decorate):
        model = nn.ParameterList([torch.randn(ROWS, 5), torch.randn(3)])
        opt = optim.AdamW(model.parameters(), lr=0.1)

        @decorate
        def step(ids):
            model.zero_grad()
            LOOKUPS[name](model[0], ids, model[1]).sin().sum().backward()
            opt.step()

        for ids in torch.randint(ROWS, (6, 4, 3)):
            step(ids)
        return snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1, tolerance=1e-9)


def scale_by_hand(params):
    for param in params:
        param.grad *= 0.5
    params[0].grad = params[0].grad + 1
    return params[0].grad.norm()


@pytest.mark.parametrize(
    "clip",
    [
        lambda model: optim.clip_grad_norm_(model.parameters(), 0.1) * 2,
        lambda model: optim.clip_grad_value_(model.parameters(), clip_value=0.01),
        lambda model: nn.utils.clip_grad_norm_(model.head.parameters(), 0.1),
        lambda model: scale_by_hand(list(model.head.parameters())),
    ],
)
def test_clipping(clip, symbolic):
    def scenario(decorate):
        model = Recommender()
        opt = optim.SGD(model.parameters(), lr=0.5, momentum=0.9)

        @decorate
        def step(inputs, labels):
            opt.zero_grad(set_to_none=False)
            F.cross_entropy(model(*inputs), labels).backward()
            norm = clip(model)
            opt.step()
            return norm

        return [step(*batch()) for _ in range(5)], snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1)


def test_gradients_accumulate_over_calls_and_share_no_memory(symbolic):
    a, b, c, d = (nn.Parameter(torch.randn(3, 2)) for _ in range(4))
    ids, x = torch.zeros(3, dtype=torch.int64), torch.zeros(3, 2)
    dense, by_row = torch.zeros(3, 2), torch.zeros(3, 2)

    @leanstep.trace(symbolic=symbolic)
    def accumulate(ids, x):
        (a + b + leanstep.gather(c, ids) + leanstep.gather(d, ids)).backward(x)

    for _ in range(3):  # The caller fills the same two buffers each time.
        accumulate(ids.random_(3), x.normal_())
        dense += x
        by_row.index_add_(0, ids, x)
    grads = [param.grad.to_dense() for param in (a, b, c, d)]
    torch.testing.assert_close(grads, [dense, dense, by_row, by_row])


def test_closures_penalties_checkpoints_and_averaged_weights(symbolic):
    def scenario(decorate):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
        average, opt = copy.deepcopy(model), optim.Adam(model.parameters(), 0.1)
        generator = torch.Generator().manual_seed(1)
        model[0].weight.register_hook(lambda grad: grad * 2)

        @decorate
        def step(x):
            def closure():
                opt.zero_grad()
                noisy = (x + torch.randn(3, generator=generator)).requires_grad_()
                (slope,) = torch.autograd.grad(model(noisy).sum(), noisy, create_graph=True)
                loss = checkpoint(model, x, use_reentrant=False).mean() + slope.square().sum()
                loss.backward()
                return loss

            total = torch.tensor([1.0, 2.0]).add_(opt.step(closure)).unsqueeze_(0)
            for mean, param in zip(average.parameters(), model.parameters(), strict=True):
                mean.data.lerp_(param.data, 0.1)
            x.mul_(2)
            return total, x

        return [step(x) for x in torch.randn(4, 5, 3)], snapshot(model), snapshot(average)

    same_as_undecorated(scenario, symbolic, captures=1)


def spectral_norm():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8),
        lambda: nn.LSTM(4, 4),
        lambda: nn.Sequential(nn.Conv1d(5, 4, 2), nn.InstanceNorm1d(4, track_running_stats=True)),
        spectral_norm,
    ],
)
def test_torchs_layers(make, symbolic):
    def scenario(decorate):
        model = make()
        opt = optim.SGD(model.parameters(), lr=0.1)

        @decorate
        def step(x):
            opt.zero_grad()
            model(x)[0].sin().sum().backward()
            opt.step()

        for x in torch.randn(3, 2, 5, 4):
            step(x)
        return snapshot(model)

    same_as_undecorated(scenario, symbolic, captures=1)


def test_autocast_inside_and_outside(symbolic):
    def scenario(decorate):
        model = nn.Linear(4, 4, dtype=torch.float32)

        @decorate
        def step(x):
            with torch.autocast("cpu", enabled=False):
                exact = model(x)
            return exact, model(x)

        x = torch.randn(2, 4, dtype=torch.float32)
        with torch.autocast("cpu"):
            inside = model(x), step(x), step(x)
        return inside, step(x)

    same_as_undecorated(scenario, symbolic, captures=2)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    name: str


def test_nested_arguments_and_results(symbolic):
    @leanstep.trace(symbolic=symbolic)
    def function(nest, *, scale):
        pair, (sample,) = nest["pair"], nest["samples"]
        total = (pair.left + pair.right + sample.x) * scale
        return {"sample": Sample(total, sample.name), "rest": [Pair(total.max(0), None), 3]}

    for a, b, c in torch.randn(2, 3, 4):
        result = function({"pair": Pair(a, b), "samples": [Sample(c, "c")]}, scale=2.0)
        assert torch.equal(result["sample"].x, (a + b + c) * 2)
        assert result["rest"][0].left.indices == (a + b + c).argmax()
        assert (result["sample"].name, result["rest"][0].right, result["rest"][1]) == ("c", None, 3)
    assert function.captures == 1


def test_an_argument_that_is_also_another_or_state(symbolic):
    kept = torch.ones(2)
    function = leanstep.trace(symbolic=symbolic)(lambda a, b: a + 10 * b + 100 * kept)
    assert function(kept, kept).tolist() == [111, 111]
    assert function(kept * 2, kept * 3).tolist() == [132, 132]


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, 16, sparse=True)
        self.conv = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU())
        self.out = nn.Linear(8, 3)

    def forward(self, ids):
        return self.out(self.conv(self.table(ids).view(-1, 1, 4, 4)).flatten(1))


def quantized_scenario(decorate, switches=()):
    model = qat.prepare(Tower(), (torch.arange(4),))
    start = copy.deepcopy(model.state_dict())
    step = decorate(training_step(model, optim.SGD(model.parameters(), lr=0.1, momentum=0.5)))
    losses = []
    for switch in (lambda module: None, *switches):
        model.load_state_dict(start) if switch is None else model.apply(switch)
        losses += [step((torch.randint(ROWS, (4,)),), torch.randint(3, (4,))) for _ in range(3)]
    return losses, snapshot(model)


def test_a_prepared_model_and_its_switches(symbolic):
    switches = [qat.freeze_bn_stats, qat.disable_observer, qat.disable_fake_quant]
    switches += [qat.enable_fake_quant, None]
    step = same_as_undecorated(lambda f: quantized_scenario(f, switches), symbolic, captures=5)
    assert step.graph.count("def compiled") == symbolic


def test_quantizers_that_are_evaluated_before_they_have_a_range(symbolic):
    def scenario(decorate):
        layer, x = qat.ConvBn2d(1, 2, 1), torch.randn(2, 1, 3, 3)
        forward, results = decorate(lambda x: layer(x)), []
        for training in (False, False, True, True, False, False):
            layer.train(training)
            results.append(forward(x))
        return results

    same_as_undecorated(scenario, symbolic)
