"""What the report and the summary say, what each target gets, and the causes that warnings name."""

import copy
import warnings

import onnx
import pytest
import torch
from torch import nn

from leanstep import qat
from leanstep.qat._export import advice, export, runtime

from .files import in_openvino, kernel_precisions, run, stored
from .models import Net, calibrated, distance, images, randomise_norms, summary


def test_the_report_compares_with_a_real_float_file(file, timed_export, monkeypatch):
    plain, x, race, timed = randomise_norms(Net()).eval(), images(16), runtime.race, []

    def watch(files, feed):
        timed.extend(run(each, x)[0] for each in files)
        assert all(0 < seconds < float("inf") for seconds in race(files, feed))
        return [1.0, 3.0]

    monkeypatch.setattr(runtime, "race", watch)
    with warnings.catch_warnings(action="error"):
        report = qat.export_onnx(calibrated(copy.deepcopy(plain), x), (x,), file)
    assert distance(timed[1], plain(x)) < 1e-5
    assert report.float_error == pytest.approx(distance(timed[0], plain(x)), rel=1e-3)
    assert report.speedup == 3


def test_a_large_error_against_float_names_its_cause(file, quick_export):
    model, x = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(16, 8)
    calibrated(model, x, config=qat.qconfig(overrides={"1": qat.qconfig(2)}))
    with pytest.warns(
        UserWarning, match=r"quantization itself: 1\.weight_fake_quant alone"
    ) as caught:
        report = qat.export_onnx(model, (x,), file)
    assert report.error < 0.01 < 0.1 < report.float_error
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("config", "target", "saturates", "message"),
    [
        (qat.qconfig(), None, False, 'unsigned weights.*target="vnni"'),
        (qat.qconfig(), None, True, 'unsigned weights.*target="avx2"'),
        (qat.qconfig(), "vnni", False, "save less than it costs"),
        (qat.qconfig(activations=None), None, False, "only 0% of its multiply-adds"),
    ],
)
def test_a_slow_file_names_its_cause(
    config, target, saturates, message, file, quick_export, monkeypatch
):
    monkeypatch.setattr(export._Export, "_time", lambda *_: [2.0, 1.0])
    monkeypatch.setattr(advice, "saturates", lambda: saturates)
    monkeypatch.setattr(advice.platform, "machine", lambda: "x86_64")
    model = calibrated(nn.Linear(2, 2), x := torch.randn(4, 2), config=config)
    with pytest.warns(UserWarning, match=rf"slower than the float one here \(0.50x\).*{message}"):
        qat.export_onnx(model, (x,), file, target=target)


def test_saturation_is_blamed_only_on_a_cpu_that_saturates(file, quick_export):
    model, x = nn.Linear(64, 4), torch.ones(2, 64)
    nn.init.ones_(model.weight)
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = qat.export_onnx(calibrated(model, x), (x,), file, target="vnni")
    blamed = any("saturate" in str(each.message) for each in caught)
    assert blamed == runtime.saturates() == (report.error > 0.1)
    assert qat.export_onnx(model, (x,), file, target="avx2").error < 1e-3


@pytest.mark.parametrize("target", ["avx2", "arm", "openvino", "tensorrt"])
@pytest.mark.filterwarnings("ignore:.*saturate on this CPU")
def test_targets(target, file, quick_export):
    model = calibrated(randomise_norms(Net()), x := images(16))
    expected = model(x)
    report = qat.export_onnx(model, (x,), file, target=target)
    assert torch.equal(model(x), expected)
    assert report.error == pytest.approx(distance(run(file, x)[0], expected), abs=2e-3)
    assert distance(run(file, x, fuse=False)[0], expected) < 0.02
    largest = 63 if target in ("avx2", "openvino") else 127
    for weight in stored(file, "integers"):
        assert (weight.dtype.name, abs(weight).max()) == ("int8", largest)
    graph = onnx.load(file).graph
    values = {value.name: onnx.numpy_helper.to_array(value) for value in graph.initializer}
    if target in ("avx2", "arm"):
        assert not report.float_ops
    else:
        assert "int32" not in {value.dtype.name for value in values.values()}
    if target == "tensorrt":
        zeros = [values[n.input[2]] for n in graph.node if n.op_type.endswith("uantizeLinear")]
        assert {(zero.dtype.name, zero.any()) for zero in zeros} == {("int8", False)}


@pytest.mark.parametrize("target", [None, "openvino"])
@pytest.mark.parametrize("middle", [None, qat.qconfig(activations=None)])
def test_no_runtime_makes_a_kernel_of_a_layer_that_takes_floats(middle, target, file, quick_export):
    """It would have 8-bit signed weights, which saturate on a CPU that the target is for."""

    class Forked(nn.ModuleList):
        def forward(self, x):
            x = self[0](x).relu()
            return self[2](self[1](x)).relu() + self[3](x).relu()

    model, x = Forked(nn.Conv2d(3, 3, 1) for _ in range(4)), images()
    calibrated(model, x, config=qat.qconfig(overrides={"1": middle}))
    report = qat.export_onnx(model, (x,), file, target=target)
    if target is None:
        assert report.integer_ops["QLinearConv"] == 3
    else:
        assert sorted(kernel_precisions(file)) == ["f32", "u8", "u8", "u8"]


def test_the_report_is_measured_in_openvino(file, quick_export, monkeypatch):
    request = pytest.importorskip("openvino").InferRequest
    honest = request.infer
    monkeypatch.setattr(request, "infer", lambda *given: [1.05 * honest(*given)[0]])
    model = calibrated(nn.Linear(3, 2), x := torch.randn(8, 3), config=qat.qconfig(7))
    report = qat.export_onnx(model, (x,), file, target="openvino")
    assert report.error == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("activation_bits", [8, 5])
def test_openvino_runs_its_target_in_integers(activation_bits, file, quick_export):
    config = qat.qconfig(7, activation_bits)
    model = calibrated(randomise_norms(Net()), x := images(16), config=config)
    qat.export_onnx(model, (x,), file, target="openvino")
    assert distance(in_openvino(file)(x), model(x)) < 0.02
    assert kernel_precisions(file) == ["u8"] * 4


@pytest.mark.parametrize(
    ("target", "message"),
    [("gpu", "target='gpu' is unknown.*\"vnni\""), ([], "is unknown"), ("tensorrt", "no dynamic")],
)
def test_a_target_that_cannot_be_met(target, message, file):
    model = calibrated(
        nn.Linear(2, 2), x := torch.ones(2, 2), config=qat.qconfig(activations="dynamic")
    )
    file.write_text("older")
    with pytest.raises(ValueError, match=message):
        qat.export_onnx(model, (x,), file, target=target)
    assert [each.read_text() for each in file.parent.iterdir()] == ["older"]


def test_the_summary_leads_with_the_shares_and_skips_what_does_not_matter():
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    config = qat.qconfig(overrides={"linear2": None})
    text = summary(qat.prepare(layer, (torch.randn(3, 5, 8),), config))
    integer, floating, attention = 4 * 8 * 8 + 8 * 16, 16 * 8, 2 * 5 * 8  # For each token.
    weights, products = integer / (integer + floating), integer / (integer + floating + attention)
    assert text.startswith(f"Integer: {weights:.1%} of the weights, {products:.1%} of the multiply")
    assert "scaled_dot_product_attention" in text
    assert not any(name in text for name in ("gelu", "layer_norm", "dropout", "add "))
