"""What is left in float because one scale would ruin it, and how checkpoints remember that."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import leanstep
from leanstep import qat

from .files import run
from .models import Mixture, PreNorm, calibrated, distance, images, snapshot, summary

DATA = Path(__file__).parent / "data"


class WrittenOut(nn.Module):
    """A norm that neither its class's name nor a call of `layer_norm` gives away."""

    def __init__(self, _):
        super().__init__()

    def forward(self, x):
        return x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, WrittenOut])
def test_a_residual_stream_stays_in_float(norm):
    plain, x = PreNorm(norm), images(32)
    tame = copy.deepcopy(plain)
    tame.position.data.zero_()  # The structure decides, whatever values prepare sees.
    model = qat.prepare(tame, (x,))
    model.load_state_dict(plain.state_dict())
    model(x)
    assert 0 < distance(model.eval()(x), plain(x)) < 0.03
    assert "residual stream" in summary(model)
    assert summary(model).count("8-bit input") == 6


def test_the_runtime_keeps_a_residual_add_apart_from_its_norm(file, quick_export):
    """On a CPU, SkipLayerNormalization is several times slower than its two parts."""

    class PostNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

        def forward(self, x):
            return self.norm(x + self.linear(x.view(-1, 8)).view_as(x).tanh())

    x = torch.randn(4, 5, 8)
    report = qat.export_onnx(calibrated(PostNorm(), x), (x,), file)
    assert report.float_ops["LayerNormalization"] == 1


def test_a_layer_that_reads_the_stream_is_still_an_integer_kernel(file, quick_export):
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm = nn.Conv2d(3, 8, 1), nn.LayerNorm(8)
            self.blocks = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))

        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = x + block(x).relu()
            return self.norm(x)

    report = qat.export_onnx(calibrated(Tapped(), x := images()), (x,), file)
    assert report.integer_ops == {"QLinearConv": 2}
    assert report.error < 0.005


class Detector(nn.Module):
    """Pixel coordinates beside probabilities, which a last layer may read."""

    def __init__(self, size=640, refine=False):
        super().__init__()
        self.box, self.score = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 2, 1)
        self.register_buffer("centres", torch.linspace(0, size, 64).view(8, 8))
        self.refine = nn.Conv2d(6, 6, 1, groups=6) if refine else nn.Identity()

    def forward(self, x):
        return self.refine(torch.cat([self.box(x) + self.centres, self.score(x).sigmoid()], 1))


@pytest.mark.parametrize("refine", [False, True])
def test_unlike_ranges_share_no_scale(refine, file, quick_export):
    plain, x = Detector(refine=refine), images()
    model = calibrated(copy.deepcopy(plain), x)
    qat.export_onnx(model, (x,), file)
    for result in (model(x), *run(file, x)):
        assert (result - plain(x))[:, 4:].abs().max() < 0.02
        assert (result - plain(x))[:, :4].abs().max() < 0.05
    assert "joins unlike ranges, 640" in summary(model)


@pytest.mark.parametrize("activations", ["static", "dynamic"])
def test_unlike_features_are_not_rounded_by_the_layer_that_takes_them(activations):
    class Wide(nn.Linear):
        def forward(self, price, rate):
            return super().forward(torch.cat([price, rate], 1).relu())

    plain, inputs = Wide(4, 3), (1000 * torch.rand(16, 2), torch.rand(16, 2))
    plain.weight.data[:, :2] = 0
    model = calibrated(copy.deepcopy(plain), *inputs, config=qat.qconfig(activations=activations))
    assert 0 < distance(model(*inputs), plain(*inputs)) < 0.01


def test_ranges_that_part_later_are_refused_and_calibrate_mends_them(file, quick_export):
    plain, x = Detector(refine=True), images()
    model = qat.prepare(Detector(size=1, refine=True), (x,))
    model.load_state_dict(plain.state_dict())
    model(x)
    with pytest.raises(ValueError, match=r"add joins unlike ranges.*qat\.calibrate"):
        qat.export_onnx(model, (x,), file)
    assert (qat.calibrate(model, [x]).eval()(x) - plain(x)).abs().max() < 0.05


def test_what_is_in_float_is_saved_under_the_same_keys():
    x = images()
    unlike, alike = (calibrated(Detector(size, refine=True), x) for size in (640, 1))
    for saved, model in ((unlike, copy.deepcopy(alike)), (alike, copy.deepcopy(unlike))):
        model.load_state_dict(snapshot(saved))
        assert torch.equal(model(x), saved(x))


def test_a_learned_step_that_is_left_in_float_still_gets_a_gradient():
    """DDP would wait for it for ever."""
    model = qat.prepare(PreNorm(), (x := images(),), qat.qconfig(learned=True))
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("name", ["version-0.1-mixture.pt", "left-in-float.pt"])
def test_a_saved_model_computes_what_it_did(name, tmp_path):
    saved = torch.load(DATA / name, weights_only=True)

    def fresh():
        return qat.prepare(Mixture().double(), saved["inputs"])

    model = fresh()
    nn.ModuleDict({"inner": model}).load_state_dict(
        {f"inner.{k}": v for k, v in saved["state"].items()}
    )
    torch.testing.assert_close(model.eval()(*saved["inputs"]), saved["outputs"])
    model.train()(*saved["inputs"])  # Training on doesn't wake the quantizers that it lacked.
    model.load_state_dict(saved["state"])
    leanstep.save(tmp_path, model)
    leanstep.load(tmp_path, again := fresh())
    torch.testing.assert_close(again.eval()(*saved["inputs"]), saved["outputs"])


def test_a_model_of_the_last_version_exports_and_can_be_calibrated_anew(file, quick_export):
    saved = torch.load(DATA / "version-0.1-mixture.pt", weights_only=True)
    model, inputs = qat.prepare(Mixture().double(), saved["inputs"]), saved["inputs"]
    model.load_state_dict(saved["state"])
    assert qat.export_onnx(model, inputs, file).error < 0.01
    assert "the checkpoint has no quantizer" in summary(model)
    assert "the checkpoint" not in summary(qat.calibrate(model, [inputs]))
