import copy
import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanstep import qat

from .models import (
    Branching,
    Everything,
    Net,
    NormAct,
    assert_same_state,
    calibrated,
    distance,
    images,
    randomise_norms,
    snapshot,
    summary,
)

NORMS = [
    nn.BatchNorm2d,
    nn.SyncBatchNorm,
    NormAct,
    partial(nn.BatchNorm2d, affine=False),
    partial(nn.BatchNorm2d, momentum=None, eps=1e-2),
]


def test_the_model_keeps_its_class_parameters_and_keys():
    model, x = Net(), images()
    model.block.eval()
    parameters, checkpoint = list(model.parameters()), snapshot(Net())
    state, seed = snapshot(model), torch.get_rng_state()
    types = {module: (type(module), module.training) for module in model.modules()}
    assert qat.prepare(model, (x,)) is model
    assert torch.equal(seed, torch.get_rng_state())
    assert all((type(module), module.training) == types[module] for module in types)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert all(torch.equal(model.state_dict()[key], state[key]) for key in state)
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert len(model.stem) == 3
    model.load_state_dict(checkpoint)
    assert torch.equal(model.head.weight, checkpoint["head.weight"])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("per_channel", [True, False])
def test_without_rounding_it_is_the_float_model(norm, per_channel):
    plain, x = randomise_norms(Net(norm)).double(), images().double()
    model = qat.prepare(copy.deepcopy(plain), (x,), qat.qconfig(per_channel=per_channel))
    assert summary(model).count(" into ") == 3
    model.apply(qat.disable_fake_quant)
    for training in (True, True, False):
        results = []
        for net in (plain, model):
            y = net.train(training)(x)
            gradients = torch.autograd.grad(y.sin().sum(), list(net.parameters()))
            results.append((y, gradients, [net.state_dict()[key] for key in plain.state_dict()]))
        torch.testing.assert_close(*results, rtol=0, atol=1e-12)


def test_training_equals_quantizers_placed_by_hand():
    plain, x = randomise_norms(Net()).double(), images().double()
    model = qat.prepare(copy.deepcopy(plain), (x,))

    def rounded(t):
        step = (t.max().clamp(min=0) - t.min().clamp(max=0)).detach() / 255
        return ((t / step).round() * step).detach() + (t - t.detach())

    def weight(layer):
        rows = layer.weight.flatten(1)
        step = rows.abs().amax(1, keepdim=True) / 127
        return layer.weight + ((rows / step).round() * step - rows).detach().view_as(layer.weight)

    def conv(layer, t):
        return F.conv2d(t, weight(layer), layer.bias, padding=1)

    block = plain.block
    a = F.max_pool2d(rounded(plain.stem[1](conv(plain.stem[0], rounded(x))).relu()), 2)
    b = rounded(block.bn1(conv(block.conv1, a)).relu())
    c = rounded((rounded(block.bn2(conv(block.conv2, b))) + a).relu())
    expected = F.linear(rounded(c.mean((2, 3))), weight(plain.head), plain.head.bias)
    results = [
        (y, torch.autograd.grad(y.sin().sum(), list(net.parameters())))
        for y, net in ((model(x), model), (expected, plain))
    ]
    torch.testing.assert_close(*results)


def test_each_call_of_a_reused_module_has_its_own_range():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.relu = nn.Conv2d(3, 3, 1, bias=False), nn.ReLU()

        def forward(self, x):
            return self.relu(self.conv(x)), self.relu(self.conv(1000 * x))

    plain, x = Twice(), images()
    for ours, theirs in zip(calibrated(copy.deepcopy(plain), x)(x), plain(x), strict=True):
        assert 0 < distance(ours, theirs) < 0.03


def test_a_loop_may_run_longer_than_the_example():
    class Loop(Net):
        def forward(self, x, times):
            x = self.stem(x)
            for _ in range(times):
                x = self.block(x)
            return x

    assert len(calibrated(Loop(), images(), 2)(images(), times=4).unique()) <= 256


def test_every_supported_operation_is_quantized():
    plain, x = randomise_norms(Everything()), images(32)
    model = calibrated(copy.deepcopy(plain), x)
    assert summary(model).count(" into ") == 7
    assert "twice (call 2) 8-bit input" in summary(model)
    assert "of which 0 not calibrated" in summary(model)
    assert 0 < distance(model(x)["logits"], plain.eval()(x)["logits"]) < 0.05


def test_branches_that_the_example_did_not_take_stay_in_float():
    x = images().abs()
    model = qat.prepare(Branching(), (x,))
    assert "negative.conv1 the example inputs never called it" in summary(model)
    assert "positive.bn2 into positive.conv2" in summary(model)
    for batch in (x, -x):
        y, aux = model(batch)
        assert len(y.unique()) <= 256 < len(aux.unique())
    assert "of which 0 not calibrated" in summary(model)


def test_the_summary_says_why():
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.tapped, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
            self.conv = nn.Conv2d(4, 4, 1)
            self.untracked = nn.BatchNorm2d(4, track_running_stats=False)
            self.rows, self.across = nn.Linear(8, 4), nn.BatchNorm2d(4)
            self.up, self.head = nn.ConvTranspose2d(4, 4, 2), nn.Linear(5, 2)

        def forward(self, x):
            x = self.tapped(x)
            x = self.untracked(self.conv(self.norm(x) * x))
            return self.head(self.up(self.across(self.rows(x))))

    text = summary(qat.prepare(Awkward(), (images(),), qat.qconfig(overrides={"head": None})))
    assert "Folded" not in text
    for line in (
        "norm not folded: the output of tapped has other users",
        "untracked: batch_norm not folded: it doesn't normalise with running statistics",
        "across not folded: it doesn't normalise the output channels of rows",
        "up 8-bit input, 8-bit weights by channel, float output (ONNX Runtime runs it in float)",
        "head its override is None",
    ):
        assert line in text


def test_the_innermost_override_wins():
    overrides = {"*.conv2": qat.qconfig(6), "block": qat.qconfig(4, 5), "stem": None}
    model = qat.prepare(Net(), (images(),), qat.qconfig(overrides=overrides))
    layers = model.block.conv1, model.block.conv2, model.head
    assert [layer.weight_fake_quant.bits for layer in layers] == [4, 6, 8]
    assert model.block.conv1.activation_fake_quant["output"].bits == 5
    assert not hasattr(model.stem[0], "weight_fake_quant")


def test_an_override_reaches_a_module_without_weights():
    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AvgPool2d(2), nn.AvgPool2d(2), nn.Conv2d(4, 4, 1)
    config = qat.qconfig(overrides={"1": None, "2": None})
    text = summary(qat.prepare(nn.Sequential(*copy.deepcopy(layers)), (images(),), config))
    assert "1: relu its override is None 2: avg_pool2d its override is None" in text
    assert "after its ReLU" not in text
    config = qat.qconfig(overrides={"3": qat.qconfig(activation_bits=5)})
    text = summary(qat.prepare(nn.Sequential(*layers), (images(),), config))
    assert "3: avg_pool2d 5-bit output" in text


@pytest.mark.parametrize("gain", [None, 0.5])
def test_a_second_weight_does_not_take_over_the_layers_range(gain):
    class Adapted(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.adapter = nn.Parameter(torch.zeros(8, 8))

        def forward(self, x):
            adapter = self.adapter if gain is None else gain * self.adapter
            return super().forward(x) + F.linear(x, adapter)

    plain, x = Adapted(), torch.randn(16, 8)
    model = calibrated(copy.deepcopy(plain), x)
    assert 0 < distance(model(x), plain(x)) < 0.02
    assert "its weights are not the layer's own" in summary(model)


def test_a_weight_cast_like_the_input_is_still_quantized():
    class Cast(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight.type_as(x), self.bias + x.new_zeros(()))

    assert "8-bit weights" in summary(qat.prepare(Cast(3, 3), (torch.ones(2, 3),)))


@pytest.mark.parametrize("blocked", [-1e9, -float("inf")])
def test_a_mask_before_a_softmax_is_added_in_float(blocked):
    class Attention(nn.Conv1d):
        def forward(self, x, mask):
            return (super().forward(x) + mask).squeeze(1).softmax(-1)

    plain, x, mask = Attention(4, 1, 1), torch.randn(8, 4, 3), torch.tensor([0, 0, blocked])
    model = calibrated(copy.deepcopy(plain), x, mask)
    assert distance(model(x, mask), plain(x, mask)) < 0.01
    assert "it feeds a softmax" in summary(model)
    assert "of which 0 not calibrated" in summary(model)


def test_a_layer_after_a_dropout_that_stays_on_quantizes_its_own_input():
    class Sampling(nn.Linear):
        def forward(self, x):
            return super().forward(F.dropout(x, 0.3))

    model = qat.prepare(nn.Sequential(nn.Linear(3, 3), Sampling(3, 3)), (torch.ones(2, 3),))
    assert list(model[1].activation_fake_quant) == ["input"]


def test_what_eval_did_to_the_model_is_undone():
    class Merging(nn.Linear):
        merged = False

        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

    assert not qat.prepare(nn.Sequential(Merging(3, 3)), (torch.ones(2, 3),))[0].merged


def test_every_way_of_calling_is_quantized():
    x = images()
    model = calibrated(Net(), x)
    assert torch.equal(model.forward(x), model(x))
    assert torch.equal(model(x=x), model(x))
    assert len(model.stem(x).unique()) <= 256
    with torch.inference_mode():
        y = model(x)
    assert torch.equal(y, model(x))


def test_a_transformer_keeps_off_its_fused_float_path():
    x = torch.randn(4, 6, 8)
    plain = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True).eval()
    model = calibrated(copy.deepcopy(plain), x)
    with torch.no_grad():
        assert 1e-4 < distance(model(x), plain(x)) < 0.02


def test_a_batch_with_nan_does_not_poison_the_ranges():
    x = images()
    model = calibrated(Net(), x).train().apply(qat.freeze_bn_stats)
    before, bad = model(x), x.clone()
    bad[0, 0, 0, 0] = float("nan")
    assert model(bad)[0].isnan().all()
    torch.testing.assert_close(model(x), before)


def test_an_interrupted_pass_leaves_nothing_running():
    x = images()
    model = calibrated(Net(), x)
    expected = model(x)

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.block.bn1.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(x)
    assert not torch.overrides.has_torch_function((x,))
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    ("inputs", "config", "message"),
    [
        ((torch.ones(2, 5, 8, 8),), qat.qconfig(), r"failed on .*float32\[2, 5, 8, 8\]"),
        ((), qat.qconfig(), "failed on example_inputs"),
        (torch.ones(2, 3, 8, 8), qat.qconfig(), r"such as \(x,\)"),
        ((torch.ones(2, 3, 8, 8),), qat.qconfig, "Pass a leanstep.qat.QConfig"),
        ((torch.ones(2, 3, 8, 8),), qat.qconfig(overrides={"haed": None}), "'haed' matches no"),
        ((torch.ones(2, 3, 8, 8),), qat.qconfig(overrides={"*": None}), "reached no layer"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(inputs, config, message):
    model = Net()
    state, attributes = snapshot(model), [(set(vars(m)), m.training) for m in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        qat.prepare(model, inputs, config)
    assert_same_state(model, state)
    assert attributes == [(set(vars(m)), m.training) for m in model.modules()]
    qat.prepare(model, (images(),))


def test_preparing_twice_is_refused():
    x = images()
    model = calibrated(Net(), x)
    state, expected = snapshot(model), model(x)
    for again in (model, nn.Sequential(model), model.stem):
        with pytest.raises(ValueError, match="already prepared"):
            qat.prepare(again, (x,))
    assert_same_state(model, state)
    assert torch.equal(model(x), expected)


def test_the_example_leaves_no_mark():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2))

    model, x = Counting(3, 3), torch.ones(2, 3)
    model.register_buffer("calls", torch.tensor(0))
    qat.prepare(model, (x,))
    assert (model.calls, x.max()) == (0, 1)


class Noisy(nn.Conv2d):
    """Training makes an extra add before the residual one, or makes that one in another arm."""

    extra = other_arm = False

    def forward(self, x):
        y = super().forward(x)
        if self.training and self.extra:
            self.penalty = 0.001 * y + 0.001 * x
        if self.training and self.other_arm:
            return x + F.dropout(y, 0.0)
        return x + y


@pytest.mark.parametrize("branch", ["extra", "other_arm"])
def test_a_branch_that_only_training_takes_moves_no_quantizer(branch):
    plain, x = Noisy(3, 3, 1), images()
    model = copy.deepcopy(plain)
    setattr(model, branch, True)
    for each in (plain, model):
        qat.prepare(each, (x,))
        for _ in range(10):  # Python rewrites the bytecode of a function that it calls often.
            each(x)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(x), plain(x))
