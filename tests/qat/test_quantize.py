"""`quantize`: smoothing, the search, and what becomes of its choices."""

import copy
from pathlib import Path

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import leanstep
from leanstep import qat
from leanstep.qat._calibrate import quantize

from .files import run, stored
from .models import (
    Mixture,
    Net,
    Projection,
    assert_same_state,
    distance,
    images,
    randomise_norms,
    snapshot,
    summary,
)

SAVED = Path(__file__).parent / "data" / "smoothed.pt"


class Language(nn.Module):
    """Has loud channels after its norm, one loud token, and a head that is tied to its table."""

    def __init__(self):
        super().__init__()
        self.words, self.norm = nn.Embedding(40, 16), nn.LayerNorm(16)
        self.up, self.gate = nn.Linear(16, 32), nn.Linear(16, 32)
        self.down, self.last = Projection(32, 16), nn.LayerNorm(16)
        self.head = nn.Linear(16, 40, bias=False)
        self.head.weight = self.words.weight
        self.norm.weight.data[:2], self.last.weight.data[0] = 100, 5
        for layer in (self.up, self.gate):
            layer.weight.data[:, :2] /= 100

    def forward(self, ids):
        x = self.words(ids)
        h = self.norm(x)
        h = self.up(h) * self.gate(h).sigmoid() * torch.where(ids == 0, 100, 1)[..., None]
        return self.head(self.last(x + self.down(h)))


def tokens():
    return F.pad(torch.randint(1, 40, (16, 11)), (1, 0))


def mlp():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(16, 16), nn.ReLU())))[:-1]


@pytest.mark.parametrize("target", [None, "vnni", "avx2", "tensorrt"])
def test_outliers_stay_integer_and_the_file_agrees(target, file, quick_export):
    plain, ids, unseen = Language(), tokens(), tokens()
    model = qat.quantize(copy.deepcopy(plain), ids.split(8), target=target).eval()
    text = summary(model)
    assert text.startswith("Integer: 100.0% of the weights, 100.0% of the multiply-adds")
    assert (text.count("smoothed 8-bit input"), text.count("by token")) == (4, 1)
    assert text.count("7-bit weights") == (4 if target in (None, "avx2") else 0)
    assert distance(model(unseen), plain(unseen)) < 0.05
    torch.testing.assert_close(model(unseen[:1]), model(unseen)[:1])
    assert all(torch.equal(x, model.state_dict()[key]) for key, x in plain.state_dict().items())
    if target == "avx2":  # Its 7-bit weights make the default's file.
        return

    report = qat.export_onnx(model, (ids,), file, target=target)
    assert distance(run(file, unseen)[0], plain(unseen)) < 0.05
    assert [w.dtype.name for w in stored(file, "integers")] == ["int8"] * 4
    if target != "tensorrt":
        assert (report.integer_ops["QGemm"], report.error < 0.002) == (4, True)
    # The two norms have taken in their gains, and the first has done so for two layers.
    products = [node for node in onnx.load(file).graph.node if node.op_type == "Mul"]
    assert sum(node.input[1].endswith("_gain") for node in products) == 2  # `down`, and the table.


@pytest.mark.parametrize(
    ("shape", "tapped"), [((32, 16), False), ((4, 8, 16), False), ((4, 8, 16), True)]
)
def test_a_gain_folds_into_the_layer_before_unless_another_reads_it(
    shape, tapped, file, quick_export
):
    class Tapped(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return self[2](self[1](hidden)), hidden if tapped else None

    plain, x = Tapped(*mlp()[:3]), torch.randn(shape)
    plain[0].weight.data[0] *= 100
    plain[2].weight.data[:, 0] /= 100
    report = qat.export_onnx(qat.quantize(plain, [x]), (x,), file)
    assert (report.float_ops["Mul"], report.integer_ops["QGemm"]) == (1 + tapped, 2)
    assert report.error < 1e-3


def test_the_bias_makes_up_for_the_rounded_weights():
    plain, x = nn.Linear(64, 8, bias=False), 50 + torch.randn(4096, 64)
    model = qat.prepare(copy.deepcopy(plain), (x,), qat.qconfig(weight_bits=4))
    shift = (qat.calibrate(model, [x]).eval()(x) - plain(x)).mean(0).abs().max()
    assert (qat.quantize(model, [x])(x) - plain(x)).mean(0).abs().max() < shift / 100


def test_one_huge_channel_costs_the_others_no_precision():
    """A GELU's result has one in BERT. Its weights are each row's largest, so they are exact."""
    plain, x = nn.Linear(256, 64, bias=False), F.gelu(torch.randn(1024, 256) - 1)
    x[::16, 0] = 60
    plain.weight.data[:, 0] *= 3
    model = qat.quantize(copy.deepcopy(plain), [x], target="vnni").eval()
    assert distance(model(x), plain(x)) < 0.006


def test_narrower_weights_take_less_of_the_outliers():
    plain, x = nn.Linear(256, 64), torch.randn(512, 256) * torch.randn(256).exp()
    spreads = []
    for bits in (8, 3):
        model = qat.prepare(copy.deepcopy(plain), (x,), qat.qconfig(bits))
        qat.quantize(model, [x], max_drop=1, target="vnni")
        spreads.append(model.smoothed_fake_quant.gain.log().std())
    assert spreads[1] < spreads[0]


def test_a_conv_net_is_as_calibrate_leaves_it():
    plain, x = randomise_norms(Net()), images(16)
    calibrated = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x])
    assert_same_state(qat.quantize(plain, [x]), snapshot(calibrated))


def test_every_kind_of_layer_meets_the_budget(file, quick_export):
    plain, inputs = Mixture().eval(), (images(), torch.randint(12, (8, 5)))
    model = qat.quantize(copy.deepcopy(plain), [inputs], max_drop=2e-4)
    for found, expected in zip(model(*inputs), plain(*inputs), strict=True):
        assert distance(found, expected) ** 2 <= 2e-4
    assert qat.export_onnx(model, inputs, file).error < 0.005


@pytest.mark.parametrize("offset", [1, -1])
def test_the_metric_is_kept_by_giving_up_the_harmful_layer_alone(offset, capsys):
    plain, x = mlp(), torch.randn(64, 16)
    config, expected = qat.qconfig(overrides={"4": qat.qconfig(2)}), plain(x)

    def metric(model):
        assert (model.training, torch.is_grad_enabled()) == (False, False)
        return offset - (model(x) - expected).norm() / expected.norm()

    model = qat.prepare(copy.deepcopy(plain), (x,), config)
    assert qat.quantize(model, [x], metric=metric, max_drop=0.01, target="vnni") is model
    assert model.training
    assert distance(model.eval()(x), expected) <= 0.01
    assert "In float 4 quantize chose it" in summary(model)
    assert summary(model).count("smoothed 8-bit input,") == 3
    assert "ranking layer 4 of 4" in capsys.readouterr().err
    text = summary(model)
    assert summary(qat.calibrate(model, [x])) == text
    assert summary(qat.quantize(model.apply(qat.disable_observer), [x])) == text


def test_a_tighter_budget_takes_slower_integer_forms_before_float():
    plain, ids = Language(), tokens()
    fastest = distance(qat.quantize(copy.deepcopy(plain), [ids]).eval()(ids), plain(ids))
    model = qat.quantize(copy.deepcopy(plain), [ids], max_drop=0.6 * fastest**2).eval()
    assert distance(model(ids), plain(ids)) ** 2 <= 0.6 * fastest**2
    assert "100.0% of the multiply-adds" in summary(model)


@pytest.mark.parametrize("name", ["attention_mask", "key_padding_mask"])
def test_padding_counts_for_nothing(name):
    class Padded(nn.Linear):
        def forward(self, x, **masks):
            return super().forward(x)

    plain, x, real = Padded(8, 8), torch.randn(8, 6, 8), torch.arange(6).expand(8, 6) < 4
    mask = {name: real.long() if name == "attention_mask" else ~real}
    models = [
        qat.quantize(copy.deepcopy(plain), [{"x": x.where(real[..., None], fill), **mask}])
        for fill in (0, 1e4)
    ]
    assert_same_state(models[0], state := snapshot(models[1]))
    assert_same_state(
        qat.calibrate(models[0], [{"x": x.where(real[..., None], 1e4), **mask}]), state
    )


def test_an_offset_that_all_logits_share_hides_no_error():
    plain, x = nn.Linear(8, 8), torch.randn(32, 8)
    plain.bias.data += 1000
    with pytest.raises(ValueError, match="can't be met"):
        qat.quantize(plain, [x], max_drop=1e-8)


def test_large_outputs_are_not_all_kept(monkeypatch):
    def forward(x):
        held.append(sum(not output.expired() for output in outputs))
        logits = nn.Linear.forward(model, x)
        outputs.append(StorageWeakRef(logits.untyped_storage()))
        return logits

    monkeypatch.setattr(quantize, "_KEPT_OUTPUTS", 2**13)
    model, x, outputs, held = nn.Linear(8, 64), torch.randn(32, 20, 8), [], []
    expected, model.forward = model(x), forward
    qat.quantize(model, x.split(2), max_drop=1e-4)
    assert max(held) <= 2
    assert 0 < distance(model.eval()(x), expected) ** 2 < 1.2e-4


def test_the_choices_load_into_a_fresh_model_and_out_again(tmp_path):
    ids, fresh = tokens(), Language()
    model = qat.quantize(Language(), [ids], max_drop=1e-4).eval()
    before = snapshot(qat.calibrate(qat.prepare(fresh, (ids,)), [ids]).eval())
    expected = fresh(ids)
    leanstep.save(tmp_path, model)
    leanstep.load(tmp_path, fresh)
    assert torch.equal(fresh(ids), model(ids))
    assert_same_state(fresh, snapshot(model))
    fresh.load_state_dict({key: x for key, x in before.items() if "smoothed" not in key})
    assert torch.equal(fresh(ids), expected)


def test_a_saved_model_computes_what_it_did():
    saved = torch.load(SAVED, weights_only=True)
    model = qat.prepare(Language().double(), (saved["ids"],)).eval()
    model.load_state_dict(saved["state"])
    torch.testing.assert_close(model(saved["ids"]), saved["outputs"])


def test_fixed_ranges_stay_and_the_file_still_agrees(file, quick_export):
    model = qat.calibrate(qat.prepare(mlp(), (x := torch.randn(32, 16),)), [x])
    model[0].activation_fake_quant.apply(qat.disable_observer)
    state = snapshot(model[4].apply(qat.disable_observer).weight_fake_quant)
    assert summary(qat.quantize(model, [x])).count("smoothed 8-bit input") == 3
    assert_same_state(model[4].weight_fake_quant, state)
    assert qat.export_onnx(model, (x,), file).error < 1e-3


def test_it_trains_on_and_calibrate_keeps_the_forms():
    plain, ids = Language(), tokens()
    model = qat.quantize(copy.deepcopy(plain), [ids])
    text = summary(model)
    for each in (plain, model):
        F.cross_entropy(each(ids).flatten(0, 1), ids.roll(1).flatten()).backward()
    for ours, exact in zip(model.parameters(), plain.parameters(), strict=True):
        assert distance(ours.grad, exact.grad) < 0.15
    assert summary(qat.calibrate(model, [ids])) == text
    assert distance(model.apply(qat.disable_fake_quant)(ids), plain(ids)) < 1e-5


def test_training_forgets_an_outlier():
    plain, x = nn.Linear(16, 4), torch.randn(64, 16)
    model = qat.quantize(copy.deepcopy(plain), [x])
    for batch in (10 * x, *[x] * 50):
        model(batch)
    assert distance(model.eval()(x), plain(x)) < 0.03


def test_ranges_by_token_train_as_they_are_served():
    x = F.gelu(torch.randn(512, 64)) * torch.where(torch.arange(512) % 64 == 0, 100, 1)[:, None]
    model = qat.quantize(nn.Linear(64, 4), [x], target="vnni")
    assert "by token" in summary(model)
    torch.testing.assert_close(model.train()(x), model.eval()(x))


@pytest.mark.parametrize("score", [torch.inf, torch.nan])
def test_a_score_that_is_not_finite_meets_no_budget(score):
    scores = iter([1.0])
    with pytest.raises(ValueError, match="can't be met"):
        qat.quantize(mlp(), [torch.randn(8, 16)], metric=lambda _: next(scores, score))


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 1e-12}, r"can't be met.*best found was a drop of \d"),
        ({"max_drop": -1}, "max_drop=-1 is not"),
        ({"target": "tpu"}, "quantize: target='tpu' is unknown"),
        ({"metric": 0.9}, "can't be called"),
        ({"metric": lambda _: {"accuracy": 1}}, "returned a dict"),
        ({"metric": lambda _: 0}, "gives the float model 0"),
        ({"metric": interrupt}, None),
        ({"batches": []}, "batches is empty"),
        (
            {"batches": [[torch.ones(2, 16), torch.ones(2)]]},
            "(?s)failed on .* batch.*without labels",
        ),
        ({"batches": [torch.full((2, 16), torch.nan)]}, "gave NaN"),
    ],
)
@pytest.mark.parametrize("earlier", [False, True])
def test_a_refusal_leaves_the_model_as_it_was(options, message, earlier):
    model, x = mlp(), torch.randn(32, 16)
    if earlier:
        qat.quantize(model, [3 * x], target="vnni")
    state, text, expected = snapshot(model), repr(model), copy.deepcopy(model).eval()(x)
    with pytest.raises((TypeError, ValueError, KeyboardInterrupt), match=message):
        qat.quantize(model, **{"batches": [x]} | options)
    assert_same_state(model, state)
    assert (repr(model), model.training) == (text, True)
    assert torch.equal(model.eval()(x), expected)
    qat.quantize(model, [x])
