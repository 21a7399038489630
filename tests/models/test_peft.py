"""Peft's adapters on an embedding cost their rows, and train as they do under torch."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn

import leanstep
from leanstep import optim
from tests.insides import is_behind, is_listed
from tests.models.twins import ONLY_OUR_WARNINGS

pytestmark = ONLY_OUR_WARNINGS

NEW = [29, 3, 2, 28]
CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=4, target_modules=["0"]),
    "tokens": lambda: peft.TrainableTokensConfig(target_modules=["0"], token_indices=NEW),
    "both": lambda: peft.LoraConfig(target_modules=["1"], trainable_token_indices={"0": NEW}),
}


def build(kind="lora", order=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(30, 5, padding_idx=2), nn.Linear(5, 1)).double()
    if order == "frozen, then first":
        model.requires_grad_(False)
    if order in ("first", "frozen, then first"):
        leanstep.sparsify(model)
    model = peft.get_peft_model(model, CONFIGS[kind]())
    return leanstep.sparsify(model) if order == "last" else model


def trained(model):
    return [param for param in model.parameters() if param.requires_grad]


def train(model, opt, steps=range(5), clip=nn.utils.clip_grad_norm_):
    for step in steps:
        opt.zero_grad()
        for ids in torch.tensor([[[1, 2], [29, 29]], [[3, 9], [9, 4]]]):
            (model(ids) - model((ids + step) % 30).square() - 1).square().sum().backward()
        clip(trained(model), 1.0)
        opt.step()
    return model


def check(ours, dense, atol=1e-10):
    torch.testing.assert_close(ours.state_dict(), dense.state_dict(), rtol=0, atol=atol)


@pytest.mark.parametrize("order", ["first", "frozen, then first", "last"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_costs_its_rows_whichever_call_comes_first(kind, order, monkeypatch):
    ours, dense = copy.deepcopy(build(kind, order)), build(kind)
    train(dense, torch.optim.AdamW(trained(dense), lr=0.1))
    with monkeypatch.context() as patch:
        patch.delattr(peft.tuners.trainable_tokens.TrainableTokensLayer, "get_merged_weights")
        train(ours, optim.AdamW(trained(ours), lr=0.1))
    table = trained(ours)[0]
    assert is_listed(table.grad)
    assert is_behind(table)
    assert not table._table.sweeps
    check(ours, dense)
    check(copy.deepcopy(ours).merge_and_unload(), dense.merge_and_unload())


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_adapter_trains_as_before_under_torchs_fused_optimizer(kind):
    models = build(kind, "first"), build(kind)
    optim.AdamW(trained(models[0]))
    check(*(train(m, torch.optim.AdamW(trained(m), lr=0.1, fused=True)) for m in models))


@pytest.mark.parametrize(
    "make",
    [
        lambda params: optim.SGD(params, lr=0.1, momentum=0.9),
        lambda params: optim.Adam(params, lr=0.1, weight_decay=0.1),
        lambda params: optim.RowWiseAdagrad(params),
        lambda params: optim.AdamW(params, state_bits=8),
    ],
)
def test_lora_under_other_optimizers(make):
    models = build(order="last"), build()
    optim.AdamW(trained(models[0]))
    check(*(train(m, make(trained(m)), clip=optim.clip_grad_norm_) for m in models))


@pytest.mark.parametrize("way", ["state dict", "incremental", "from_torch"])
def test_lora_resumes(way, tmp_path):
    dense, first, second = build(), build(order="last"), build(order="last")
    train(dense, torch.optim.AdamW(trained(dense), lr=0.1))
    old = (torch.optim if way == "from_torch" else optim).AdamW(trained(first), lr=0.1)
    new = optim.AdamW(trained(second))
    for step in range(3):
        train(first, old, [step])
        if way == "incremental":
            leanstep.save(tmp_path / "run", first, old, incremental=True)
    if way == "incremental":
        leanstep.load(tmp_path / "run", second, new)
    elif way == "state dict":
        first.save_pretrained(tmp_path, save_embedding_layers=False)
        peft.set_peft_model_state_dict(second, peft.load_peft_weights(str(tmp_path)))
        new.load_state_dict(old.state_dict())
    else:
        second, new = first, optim.from_torch(old)
    train(second, new, range(3, 5))
    assert is_behind(trained(second)[0])
    check(second, dense)


@pytest.mark.parametrize("kind", ["lora", "tokens"])
def test_adapters_can_be_added_disabled_and_cast(kind):
    outputs = []
    for model, module in ((build(kind, "first"), optim), (build(kind), torch.optim)):
        torch.manual_seed(1)
        model.add_adapter("second", CONFIGS[kind]())
        model.set_adapter("second")
        train(model.double(), module.AdamW(trained(model), lr=0.1))
        assert is_behind(trained(model)[0]) == (module is optim)
        with model.disable_adapter():
            plain = model(torch.arange(30))
        with torch.inference_mode():
            outputs.append((plain, model(torch.arange(30, dtype=torch.int32))))
        outputs[-1] += (model.float()(torch.tensor(3)),)
        with pytest.raises(IndexError):
            model(torch.tensor([30]))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("cause", ["state that is kept for each row", "a view", "tied softmax"])
def test_a_big_adapter_that_costs_every_row_is_named(cause):
    model = leanstep.sparsify(nn.Sequential(nn.Embedding(2**16, 2), nn.Linear(2, 1)))
    model = peft.get_peft_model(model, CONFIGS["lora"]())
    held = None if cause.startswith("state") else trained(model)[0].T
    opt = optim.RowWiseAdagrad(trained(model))

    def steps():
        for _ in range(3):
            opt.zero_grad()
            (model(torch.tensor([1])) + (held.sum() if "tied" in cause else 0)).backward()
            opt.step()

    with pytest.warns(leanstep.DenseCostWarning, match=cause):
        steps()


@pytest.mark.parametrize("rows", [30, 2**16])
@pytest.mark.parametrize("cause", ["max_norm", "scale_grad_by_freq", "several active adapters"])
def test_tokens_that_copy_a_big_table_are_named_once(cause, rows):
    options = {"max_norm": {cause: 100.0}, "scale_grad_by_freq": {cause: True}}.get(cause, {})
    model = leanstep.sparsify(nn.Sequential(nn.Embedding(rows, 4, **options)))
    model = peft.get_peft_model(model, CONFIGS["tokens"]())
    if not options:
        model.add_adapter("b", peft.TrainableTokensConfig(target_modules=["0"], token_indices=[7]))
        model.base_model.set_adapter(["default", "b"])
    with warnings.catch_warnings(record=True, action="always") as caught:
        with model.disable_adapter():
            model(torch.tensor([3]))
        assert not caught
        for _ in range(2):
            model(torch.tensor([3]))
    told = [(warning.category, cause in str(warning.message)) for warning in caught]
    assert told == [(leanstep.DenseCostWarning, True)] * (rows > 30)
