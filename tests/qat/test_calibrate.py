import copy
import itertools

import pytest
import torch
from torch import nn

from leanstep import qat

from .models import (
    Branching,
    Net,
    PreNorm,
    assert_same_state,
    distance,
    images,
    randomise_norms,
    snapshot,
    summary,
)


class Decoding(nn.Module):
    """A head that decodes only in eval()."""

    def __init__(self):
        super().__init__()
        self.drop, self.bins, self.decode = nn.Dropout(0.9), nn.Linear(3, 4), nn.Linear(4, 1)

    def forward(self, x):
        bins = self.bins(self.drop(x))
        return bins if self.training else self.decode(bins.softmax(1))


def test_it_sees_the_model_as_it_is_served():
    x = torch.randn(16, 3)
    model = qat.prepare(Decoding(), (x,)).apply(qat.disable_observer)
    model.bins.eval()
    modes, seed = [m.training for m in model.modules()], torch.get_rng_state()
    with torch.inference_mode():
        assert qat.calibrate(model, iter([x[:8], (x[8:12],), {"x": x[12:]}, [x[:0]]])) is model
    quantize = model.bins.activation_fake_quant["input"]
    expected = (x[:8].max() + x[8:12].max() + x[12:].max()) / 3
    torch.testing.assert_close(quantize.observer.high, expected)
    assert "of which 0 not calibrated" in summary(model)
    assert modes == [m.training for m in model.modules()]
    assert torch.equal(seed, torch.get_rng_state())
    assert (quantize.observer_enabled, quantize.fake_quant_enabled) == (False, True)


def test_it_changes_only_quantizers_and_starts_afresh_unless_they_are_fixed():
    plain, x = randomise_norms(Net()), images()
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [100 * x])
    state = snapshot(qat.calibrate(model, [x]))
    assert_same_state(qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x]), state)
    assert all(torch.equal(value, state[key]) for key, value in plain.state_dict().items())
    state = snapshot(model.apply(qat.disable_observer))
    assert_same_state(qat.calibrate(model, [100 * x]), state)


def test_a_branch_that_the_batches_miss_keeps_its_ranges():
    model = qat.prepare(Branching(), (x := images().abs(),))
    state = snapshot(qat.calibrate(model, [x]).positive)
    assert_same_state(qat.calibrate(model, [-x]).positive, state)


def test_a_layer_that_training_never_ran_is_exported_in_float(file, quick_export):
    model = qat.prepare(Decoding(), (x := torch.randn(16, 3),))
    model(x)
    report = qat.export_onnx(model, (x,), file)
    assert (report.integer_ops, report.float_ops["Gemm"]) == ({"QGemm": 1}, 1)
    assert report.error < 1e-3


def spiked(*places):
    """Return an MLP in which these layers' inputs have a huge feature that their weights ignore."""
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(5)))
    for i, layer in enumerate(model):
        nn.init.orthogonal_(layer.weight)
        if i in places:
            model[i - 1].bias.data[0], layer.weight.data[:, 0] = 100 * i, 0
    return model


def test_sensitivity_is_each_quantizers_own_error():
    plain, x = spiked(2, 4), torch.randn(32, 8)
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x])
    state, harm = snapshot(model), qat.sensitivity(model, x.split(16))
    assert_same_state(model, state)
    assert list(harm)[:2] == ["3.activation_fake_quant.output", "1.activation_fake_quant.output"]
    assert list(harm.values()) == sorted(harm.values(), reverse=True)
    assert len(harm) == 10
    for name, error in harm.items():
        model.eval().apply(qat.disable_fake_quant).get_submodule(name).apply(qat.enable_fake_quant)
        assert error == pytest.approx(distance(model(x), plain(x)), rel=1e-3)


@pytest.mark.parametrize(("budget", "count"), [(2.0, 0), (0.35, 1), (0.05, 2)])
def test_a_budget_leaves_the_fewest_layers_in_float(budget, count, file, quick_export):
    plain, x = spiked(2, 4), torch.randn(32, 8)
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x], max_error=budget)
    assert distance(model.eval()(x), plain(x)) <= budget
    assert summary(model).count("float input (calibrate chose it") == count
    assert summary(model).startswith(f"Integer: 100.0% of the weights, {100 - 20 * count}.0% of")
    for fewer in itertools.combinations("01234", count - 1) if count else ():
        config = qat.qconfig(overrides=dict.fromkeys(fewer))
        other = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,), config), [x])
        assert distance(other.eval()(x), plain(x)) > budget
    if count == 2:
        report = qat.export_onnx(model, (x,), file)
        assert report.integer_ops["QGemm"] == 3


def test_a_tight_budget_leaves_whole_convolutions_in_float(file, quick_export):
    plain, x = randomise_norms(Net()).eval(), images(16)
    config = qat.qconfig(overrides={"block.conv1": qat.qconfig(2)})
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,), config), [x], max_error=0.01)
    assert "block.conv1 calibrate chose it" in summary(model)
    report = qat.export_onnx(model, (x,), file)
    assert report.float_error <= 0.01
    assert report.error < 0.002


def test_a_transformers_outliers_stay_in_float_by_default():
    plain, x = PreNorm(), images(32)
    plain.blocks[0][1].bias.data[0], plain.blocks[0][3].weight.data[:, 0] = 300, 0
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x])
    assert summary(model).count("outliers set its range") == 1
    assert distance(model.eval()(x), plain(x)) < 0.03


def test_an_offset_that_all_logits_share_hides_no_error():
    plain = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 50))
    plain[1].bias.data[0], plain[2].weight.data[:, 0] = 200, -0.5  # As in GPT-2.
    x = torch.randn(8, 12, 16)
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x]).eval()
    assert summary(model).count("outliers set its range") == 1
    model[2].weight_fake_quant.apply(qat.disable_fake_quant)
    assert distance(model(x).softmax(-1), plain(x).softmax(-1)) < 0.02


@pytest.mark.parametrize(
    ("batches", "budget", "message"),
    [
        (lambda x: [], None, "batches is empty"),
        (lambda x: [x[:0]], None, "batches is empty"),
        (lambda x: x, None, r"such as \[batch\]"),
        (lambda x: {"x": x}, None, "batches is a dict"),
        (lambda x: ["text"], None, "a batch is a str"),
        (lambda x: [x, x[:, :2]], None, "failed on a batch"),
        (lambda x: [x * float("nan")], None, "gave NaN"),
        (lambda x: [x], -1, "max_error=-1 is not"),
        (lambda x: [x], float("nan"), "max_error=nan is not"),
        (lambda x: [x], "5%", "max_error='5%' is not"),
        (lambda x: [x], 1e-9, "can't be met with any layer quantized"),
    ],
)
@pytest.mark.parametrize("earlier", [False, True])
def test_a_refusal_leaves_the_model_as_it_was(batches, budget, message, earlier):
    model = qat.prepare(Net(), (x := images(),))
    if earlier:
        qat.calibrate(model, [3 * x], max_error=0.002)
    state, text = snapshot(model), summary(model)
    with pytest.raises((TypeError, ValueError), match=message):
        qat.calibrate(model, batches(x), max_error=budget)
    assert_same_state(model, state)
    assert (summary(model), model.training) == (text, True)


def test_sensitivity_needs_ranges():
    with pytest.raises(RuntimeError, match="never calibrated"):
        qat.sensitivity(qat.prepare(Net(), (x := images(),)), [x])
