import copy
from dataclasses import dataclass

import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from leanstep import optim, qat

from .files import run, stored
from .models import (
    Branching,
    Everything,
    Net,
    assert_same_state,
    calibrated,
    distance,
    images,
    randomise_norms,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("quick_export")


def test_every_supported_operation_becomes_an_integer_kernel(file):
    x = images(32)
    model = calibrated(randomise_norms(Everything()), x).train()
    model.stem.eval()
    state, modes = snapshot(model), [module.training for module in model.modules()]
    report = qat.export_onnx(model, (x[:1],), file)

    assert_same_state(model, state)
    assert modes == [module.training for module in model.modules()]
    assert list(file.parent.iterdir()) == [file]
    assert (report.path, report.size) == (file, file.stat().st_size)
    assert report.integer_ops == {
        "QLinearConv": 6,
        "QGemm": 3,
        "QLinearAdd": 1,
        "QLinearConcat": 1,
        "QLinearAveragePool": 1,
        "QLinearGlobalAveragePool": 1,
        "MaxPool": 1,
    }
    assert report.float_ops == {"Pad": 1}

    written = onnx.load(file)
    onnx.checker.check_model(written, full_check=True)
    assert {node.domain for node in written.graph.node} == {""}
    assert [v.name for v in written.graph.input] == ["x"]
    assert [v.name for v in written.graph.output] == ["logits", "extra_0"]
    assert written.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert b"models.py" not in file.read_bytes()
    assert {weight.dtype.name for weight in stored(file, "integers")} == {"uint8"}
    expected = model.eval()(x)
    for fuse in (True, False):
        logits, features = run(file, x, fuse=fuse)
        assert distance(logits, expected["logits"]) < 0.005
        assert distance(features, expected["extra"][0]) < 0.005


@pytest.mark.parametrize(
    "config",
    [
        qat.qconfig(4, per_channel=False),
        qat.qconfig(2, 3, learned=True),
        qat.QConfig(lambda: qat.FakeQuantize(6, symmetric=True), qat.qconfig(7).weight),
    ],
)
def test_a_trained_model_with_frozen_ranges_matches_its_file(config, file):
    x = images(64)
    model = qat.prepare(randomise_norms(Net()), (x,), config)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for step in range(8):
        if step == 4:
            model.apply(qat.disable_observer)
        optimizer.zero_grad()
        model(x).sin().sum().backward()
        optimizer.step()
    report = qat.export_onnx(model, (x,), file)
    assert (report.integer_ops["QLinearConv"], report.float_ops) == (3, {})
    assert report.error < 0.005
    # Inputs beyond the calibrated range must clip where the simulation clips.
    assert distance(run(file, 3 * x)[0], model.eval()(3 * x)) < 0.005
    for weight in stored(file, "integers"):
        assert weight.dtype.name == "int8"
        assert abs(weight).max() < 2 ** (config.weight().bits - 1)


def test_signed_weights_are_the_same_weights(file):
    x = images()
    model = calibrated(randomise_norms(Net()), x)
    qat.export_onnx(model, (x,), file, target="vnni")
    assert {weight.dtype.name for weight in stored(file, "integers")} == {"int8"}
    assert distance(run(file, x, fuse=False)[0], model(x)) < 0.002


def test_the_default_does_not_saturate(file):
    model, x = nn.Linear(64, 4), torch.ones(2, 64)
    nn.init.ones_(model.weight)
    expected = model(x)
    qat.export_onnx(calibrated(model, x), (x,), file)
    assert distance(run(file, x)[0], expected) < 1e-5


@pytest.mark.parametrize("per_channel", [True, False])
def test_degenerate_channels_and_tensors_give_right_results(per_channel, file):
    class Degenerate(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6)
            self.tiny, self.dead, self.after = (nn.Conv2d(6, 6, 1) for _ in range(3))

        def forward(self, x):
            x = self.norm(self.conv(x))
            return x, self.tiny(x).relu(), self.after(self.dead(x).relu()) + x

    plain, x = randomise_norms(Degenerate()).eval(), images(16)
    with torch.no_grad():
        plain.norm.weight[:3] = torch.tensor([0, -1e-20, -1])
        plain.conv.weight[3:5] = 0
        plain.conv.bias[4] = plain.norm.running_mean[4] = plain.norm.running_var[4] = 0
        plain.norm.weight[4] = 1e-3
        plain.tiny.weight.mul_(1e-12)
        plain.dead.bias.fill_(-100)
    model = calibrated(copy.deepcopy(plain), x, config=qat.qconfig(per_channel=per_channel))
    assert qat.export_onnx(model, (x,), file).integer_ops["QLinearConv"] == 4
    for result, simulated, expected in zip(run(file, x), model(x), plain(x), strict=True):
        assert distance(result, simulated) < 0.002
        assert distance(result, expected) < 0.03


def test_writes_through_views_and_weights_made_from_the_input(file):
    class Modulated(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight * x.max(), self.bias)

    class Sly(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)
            self.modulated = Modulated(3, 4, 1)

        def forward(self, x):
            y = self.first(x).relu()
            y[:, :2].mul_(5)
            return self.second(F.max_pool2d(y, 2)).relu(), self.modulated(x)

    x = images(16)
    model = calibrated(Sly(), x)
    assert qat.export_onnx(model, (x,), file).integer_ops["QLinearConv"] == 2
    for result, expected in zip(run(file, x / 2), model(x / 2), strict=True):
        assert distance(result, expected) < 0.005


def test_average_pools_divide_as_torch_does(file):
    class Pools(nn.Conv2d):
        def __init__(self):
            super().__init__(3, 4, 1)
            self.after = nn.Conv2d(4, 4, 1)

        def forward(self, x):
            y = super().forward(x)
            pooled = (
                F.avg_pool2d(y, 3, ceil_mode=True),
                F.avg_pool2d(y, 3, 2, 1, True, True),
                F.avg_pool2d(y, 2, divisor_override=3),
            )
            floating = F.avg_pool1d(x.flatten(2), 4, 4, 1, ceil_mode=True)
            return *map(self.after, pooled), floating

    x = images() + 1
    model = calibrated(Pools(), x)
    report = qat.export_onnx(model, (x,), file, dynamic_shapes={"x": {2: "height", 3: "width"}})
    assert report.integer_ops["QLinearAveragePool"] == 1
    for given in (x, x[:, :, :7, :5]):
        for result, expected in zip(run(file, given), model(given), strict=True):
            assert distance(result, expected) < 0.005


def test_numpys_keywords_and_an_empty_operand(file):
    class Pooled(nn.Sequential):
        def forward(self, x):
            x = torch.cat([torch.empty(0), self[0](x).relu()], 1)
            return self[2](self[1](x).mean(axis=(2, 3), keepdims=True)).relu()

    x = images()
    model = calibrated(Pooled(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)), x)
    report = qat.export_onnx(model, (x,), file)
    assert report.integer_ops == {"QLinearConv": 3, "QLinearGlobalAveragePool": 1}
    assert report.error < 0.005


@dataclass
class Looked:
    rows: torch.Tensor
    bags: list


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(50, 7, padding_idx=0, max_norm=2.0)
        self.sum = nn.EmbeddingBag(50, 6, mode="sum")
        self.mean = nn.EmbeddingBag(50, 6, mode="mean", padding_idx=3)
        self.max = nn.EmbeddingBag(50, 5, mode="max", padding_idx=3, include_last_offset=True)
        self.fixed = nn.EmbeddingBag(50, 4, mode="mean", padding_idx=3)

    def forward(self, matrix, ids, offsets, weights):
        bags = [self.sum(ids, offsets, weights), self.mean(ids, offsets), self.max(ids, offsets)]
        return Looked(self.rows(matrix), [*bags, self.fixed(matrix)])


def bags(*offsets):
    ids = torch.randint(8, (offsets[-1],))
    return torch.randint(8, (len(offsets) - 1, 3)), ids, torch.tensor(offsets), torch.rand(len(ids))


@pytest.mark.parametrize("bits", [8, 4])
def test_tables_are_stored_as_integers_and_take_any_bags(bits, file):
    model = qat.prepare(Tables(), bags(0, 2, 5), qat.qconfig(embedding_bits=bits))
    state = snapshot(model)
    qat.export_onnx(model, bags(0, 2, 3), file)
    assert_same_state(model, state)
    widths = sorted(table.shape[1] for table in stored(file, "integers"))
    assert widths == {8: [4, 5, 6, 6, 7], 4: [2, 3, 3, 3, 4]}[bits]
    for inputs in (bags(0, 0, 1, 9, 9, 30), bags(0, 1), bags(0, 0)):
        expected = model(*inputs)
        torch.testing.assert_close(run(file, *inputs), [expected.rows, *expected.bags])


def test_a_double_model_with_a_float_layer_and_fixed_arguments(file):
    class Scaled(Net):
        def forward(self, batch, gain):
            return super().forward(batch["pixels"]) * gain

    inputs = {"pixels": images().double()}, 2.0
    model = calibrated(Scaled().double(), *inputs, config=qat.qconfig(overrides={"stem": None}))
    report = qat.export_onnx(model, inputs, str(file))
    assert model.head.weight.dtype == torch.float64
    assert onnx.load(file).graph.input[0].name == "batch_pixels"
    assert report.integer_ops["QLinearConv"] == 2
    assert {"Mul"} < set(report.float_ops) <= {"Mul", "Conv", "FusedConv", "MaxPool"}
    assert report.error < 0.005


def with_nan(model):
    model.block.bn2.running_var[0] = float("nan")
    return model


class FixedBatch(nn.Linear):
    def forward(self, x):
        return super().forward(x.view(8, 192))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: Net(), "not a prepared model"),
        (lambda x: calibrated(Net(), x).stem, "not a prepared model"),
        (lambda x: qat.prepare(Net(), (x,)), "never calibrated"),
        (lambda x: calibrated(Net(), x).apply(qat.disable_fake_quant), "fake quantization is off"),
        (lambda x: with_nan(calibrated(Net(), x)), "holds NaN"),
        (lambda x: calibrated(nn.Linear(5, 2), torch.ones(2, 5)), "failed on example_inputs"),
        (lambda x: calibrated(Branching(), -x), "takes another path"),
        (lambda x: calibrated(Branching(), x), "branch on a tensor's values"),
        (lambda x: calibrated(FixedBatch(192, 2), x), "only with a batch of 8"),
    ],
)
def test_a_refusal_leaves_the_model_and_an_older_file_alone(make, message, file):
    x = images().abs()
    model = make(x)
    state = snapshot(model)
    file.write_text("older")
    with pytest.raises((ValueError, RuntimeError), match=message):
        qat.export_onnx(model, (x,), file)
    torch.testing.assert_close(snapshot(model), state, rtol=0, atol=0, equal_nan=True)
    assert list(file.parent.iterdir()) == [file]
    assert file.read_text() == "older"


def test_a_batch_of_one_that_became_a_constant_is_refused(file):
    class Averaged(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).relu() / len(x)

    x = images(1)
    with pytest.raises(RuntimeError, match="only with a batch of 1"):
        qat.export_onnx(calibrated(Averaged(3, 4, 1), x), (x,), file)


def test_a_file_that_fails_its_check_never_appears(file, monkeypatch):
    def fail(*_):
        raise MemoryError

    x = torch.randn(2, 3)
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", fail)
    with pytest.raises(RuntimeError, match="could not run the file"):
        qat.export_onnx(calibrated(nn.Linear(3, 2), x), (x,), file)
    assert not list(file.parent.iterdir())


def test_a_bad_path_is_refused(tmp_path):
    x = torch.randn(2, 3)
    model = calibrated(nn.Linear(3, 2), x)
    with pytest.raises(IsADirectoryError, match="Pass the name of a file"):
        qat.export_onnx(model, (x,), tmp_path)
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        qat.export_onnx(model, (x,), tmp_path / "absent" / "model.onnx")


def test_a_table_with_rows_behind_is_exported_up_to_date(file):
    ids = torch.arange(300)
    table = qat.prepare(nn.Embedding(300, 4, sparse=True), (ids,))
    optimizer = optim.AdamW(table.parameters(), lr=0.1, weight_decay=0.5)
    for batch in ids[:20].split(2):
        optimizer.zero_grad()
        table(batch).sum().backward()
        optimizer.step()
    qat.export_onnx(table, (ids[:2],), file)
    optimizer.flush()
    torch.testing.assert_close(run(file, ids)[0], table(ids))


def test_a_file_that_is_not_the_simulation_is_refused(file, monkeypatch):
    x, honest = torch.randn(2, 3), onnxruntime.InferenceSession.run
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *a: [1.5 * honest(*a)[0]])
    with pytest.raises(ValueError, match=r"50% away from the simulation.*an operator is wrong"):
        qat.export_onnx(calibrated(nn.Linear(3, 2), x, config=qat.qconfig(7)), (x,), file)
    assert not list(file.parent.iterdir())


def test_a_norm_that_no_longer_follows_its_layer_is_refused(file):
    x = images()
    model = calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), x)
    model[0].register_forward_hook(lambda _, __, y: y + 0.01)
    with pytest.raises(ValueError, match="folded the batch norm 1 into"):
        qat.export_onnx(model, (x,), file)


@pytest.mark.parametrize("group_size", [None, 32])
def test_an_outlier_does_not_spoil_a_layer_that_takes_floats(group_size, file):
    plain, x = nn.Linear(80, 8), torch.randn(8, 80)
    x[:, ::16], plain.weight.data[:, ::16] = 1000, 0
    config = qat.qconfig(activations=None, group_size=group_size)
    report = qat.export_onnx(calibrated(copy.deepcopy(plain), x, config=config), (x,), file)
    assert not report.integer_ops  # MatMulNBits would round the input.
    assert distance(run(file, x)[0], plain(x)) < 0.02
