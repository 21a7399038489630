"""`from_torch` makes torch's optimizer into ours, and the run goes on as if nothing had changed."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import leanstep
from leanstep import optim
from tests.insides import is_listed

OPTIONS = {
    "SGD": {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1},
    "Adam": {"amsgrad": True, "fused": True},
    "AdamW": {"weight_decay": 0.1, "maximize": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.3},
    "Adadelta": {"rho": 0.8},
    "RMSprop": {"momentum": 0.5, "centered": True},
}


def build(name="AdamW", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 3), nn.Linear(3, 1)).double()
    groups = [
        {"params": model[0].named_parameters(), "name": "table"},
        {"params": model[1].named_parameters(), "lr": 0.02},
    ]
    return model, getattr(torch.optim, name)(groups, lr=0.05, **options)


def step(model, opt, number):
    opt.zero_grad()
    model(torch.tensor([number % 5, 7 + number])).square().sum().backward()
    opt.step()


@pytest.mark.parametrize("when", [0, 3])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_scheduled_run_goes_on_through_a_conversion_and_a_reload(name, when):
    results = []
    for convert in (False, True):
        model, opt = build(name, **OPTIONS[name])
        scheduler = lr_scheduler.OneCycleLR(opt, 0.1, 10, cycle_momentum=name.startswith("AdamW"))
        for number in range(8):
            if convert and number == when:
                assert optim.from_torch(opt) is opt
                leanstep.sparsify(model)
            if number == 5:
                opt.load_state_dict(copy.deepcopy(opt.state_dict()))
            step(model, opt, number)
            scheduler.step()
        results.append(dict(model.named_parameters()))
    assert type(opt) is getattr(optim, name)
    assert is_listed(model[0].weight.grad)
    assert opt.param_groups[0]["name"] == "table"
    assert opt.param_groups[1]["param_names"] == ["weight", "bias"]
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_sparse_adam_goes_on():
    results = []
    for convert in (lambda opt: opt, optim.from_torch):
        torch.manual_seed(0)
        table = nn.Embedding(20, 3, sparse=True).double()
        opt = torch.optim.SparseAdam(table.parameters())
        opt.load_state_dict(opt.state_dict())
        for number in range(6):
            step(table, convert(opt) if number > 2 else opt, number)
        results.append(table.weight)
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_hooks_and_groups_that_someone_holds_keep_working():
    (model, opt), seen = build(), []
    group, handle = opt.param_groups[0], opt.register_step_post_hook(lambda *_: seen.append(1))
    before = model[0].weight.detach().clone()
    optim.from_torch(opt)
    group["lr"] = 0.0
    step(model, opt, 0)
    handle.remove()
    step(model, opt, 1)
    assert seen == [1]
    assert torch.equal(model[0].weight, before)


def test_a_scaler_unscales_for_what_was_a_fused_optimizer():
    param, scaler = nn.Parameter(torch.zeros(2)), torch.amp.GradScaler("cpu")
    opt = optim.from_torch(torch.optim.SGD([param], lr=1.0, fused=True))
    scaler.scale(param.sum()).backward()
    scaler.step(opt)
    assert param.tolist() == [-1, -1]


class Tweaked(torch.optim.AdamW):
    pass


SPOILERS = {
    "NAdam": lambda opt: setattr(opt, "__class__", torch.optim.NAdam),
    "Tweaked": lambda opt: setattr(opt, "__class__", Tweaked),
    "no option 'cautious'": lambda opt: opt.defaults.update(cautious=True),
    "capturable": lambda opt: opt.param_groups[1].update(capturable=True),
    "replaced the `step`": lambda opt: setattr(opt, "step", opt.step),
    "lacks": lambda opt: next(iter(opt.state.values())).pop("exp_avg"),
}


@pytest.mark.parametrize("message", SPOILERS)
def test_what_cannot_be_carried_over_is_refused(message):
    model, opt = build()
    step(model, opt, 0)
    SPOILERS[message](opt)
    kind, state = type(opt), opt.state
    with pytest.raises((TypeError, ValueError), match=message):
        optim.from_torch(opt)
    assert type(opt) is kind
    assert opt.state is state
    assert "lazy" not in opt.param_groups[0]


def test_an_adagrad_that_has_not_stepped_may_hold_a_dynamic_table():
    tables = [leanstep.nn.DynamicEmbedding(4, seed=0) for _ in range(2)]
    converted = optim.from_torch(torch.optim.Adagrad(tables[0].parameters(), lr=0.1))
    for table, opt in zip(
        tables, (converted, optim.Adagrad(tables[1].parameters(), lr=0.1)), strict=True
    ):
        table(torch.tensor([5, 9])).sum().backward()
        opt.step()
    torch.testing.assert_close(*(table(torch.tensor([5, 9])) for table in tables))
