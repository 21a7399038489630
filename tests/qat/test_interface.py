"""Keywords, dynamic axes, large files, `torch.export`, and the habits of real training scripts."""

import copy
from collections import UserDict

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from leanstep import qat

from .files import run
from .models import (
    Everything,
    Mixture,
    Net,
    assert_same_state,
    calibrated,
    distance,
    images,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("quick_export")


class Masked(nn.Linear):
    def forward(self, x, cache=None, *, mask, **more):
        return super().forward(x) * mask[..., None] + more["shift"]


def masked(count, length):
    return UserDict(
        mask=torch.rand(count, length), shift=torch.rand(()), x=torch.rand(count, length, 4)
    )


def test_keywords_and_a_dynamic_length(file):
    batch = masked(3, 5)
    model = qat.calibrate(qat.prepare(Masked(4, 4), batch), [batch]).eval()
    axes = {0: "batch", -1: "length"}
    qat.export_onnx(model, batch, file, dynamic_shapes={"mask": axes, "x": {1: "length"}})
    shapes = {end.name: end.shape for end in onnxruntime.InferenceSession(file).get_inputs()}
    assert shapes == {"mask": ["batch", "length"], "shift": [], "x": ["batch", "length", 4]}
    for batch in (masked(1, 1), masked(2, 40)):
        assert distance(run(file, *batch.values())[0], model(**batch)) < 0.005


def test_a_dynamic_image_size(file):
    model = calibrated(Net(), x := images())
    report = qat.export_onnx(model, (x,), file, dynamic_shapes={"x": {2: "height", 3: "width"}})
    assert not report.float_ops
    x = torch.randn(3, 3, 20, 13)
    assert distance(run(file, x)[0], model(x)) < 0.005


class Counting(nn.Linear):
    """It branches on the length, which the exporter settles without a word."""

    def forward(self, x):
        return super().forward(x) * (1 if x.shape[1] <= 5 else -1)


@pytest.mark.parametrize(
    ("kind", "shapes", "message"),
    [
        (nn.Linear, {"input": {2: "width"}}, r"axis 2 of input \('width'\) can't be dynamic"),
        (Counting, {"x": {1: "length"}}, "at a size of 6 the file doesn't compute"),
        (nn.Linear, {"x": {1: "length"}}, "'x', which is not an input. The inputs are input"),
        (nn.Linear, {"input": {3: "depth"}}, r"axis 3 of input, which has shape \[3, 5, 4\]"),
        (nn.Linear, {"input": {0: "n", 1: "n"}}, "has the sizes 3 and 5"),
        (nn.Linear, {"input": [0, 1]}, "Pass a dict such as"),
        (nn.Linear, ({0: "batch"},), "Pass a dict such as"),
    ],
)
def test_an_axis_that_the_model_cannot_have(kind, shapes, message, file):
    model = calibrated(kind(4, 2), x := torch.randn(3, 5, 4))
    state = snapshot(model)
    file.write_text("older")
    with pytest.raises((TypeError, ValueError), match=message):
        qat.export_onnx(model, (x,), file, dynamic_shapes=shapes)
    assert_same_state(model, state)
    assert [each.read_text() for each in file.parent.iterdir()] == ["older"]


class Switching(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (-1 if self.other_branch(*x.shape[:2]) else 1)


@pytest.mark.parametrize(
    ("other_branch", "message"),
    [
        (lambda count, length: length > 300, "axis 1 of x has a size of 301"),
        (lambda count, length: length == 1, "axis 1 of x has a size of 1,"),
        (lambda count, length: count * length > 100, "has a size of"),
    ],
)
def test_a_branch_on_a_distant_size_is_refused(other_branch, message, file):
    model, x = Switching(4, 2), torch.randn(3, 5, 4)
    model.other_branch = other_branch
    with pytest.raises(ValueError, match=message):
        qat.export_onnx(calibrated(model, x), (x,), file, dynamic_shapes={"x": {1: "length"}})


def test_a_branch_that_is_too_distant_to_try_fails_in_the_file(file):
    model, x = Switching(4, 2), torch.randn(3, 5000, 4)
    model.other_branch = lambda count, length: length > 4096
    example = x[:, :50]
    qat.export_onnx(calibrated(model, example), (example,), file, dynamic_shapes={"x": {1: "n"}})
    assert distance(run(file, x[:, :4096])[0], model(x[:, :4096])) < 0.005
    with pytest.raises(Exception, match="an_input_is_longer_than_this_file_takes"):
        run(file, x[:, :4097])


@pytest.mark.parametrize(
    ("make", "inputs", "config"),
    [
        (Everything, lambda n: (images(n),), qat.qconfig(per_channel=False, learned=True)),
        (
            Mixture,
            lambda n: (images(n), torch.randint(12, (n, 3))),
            qat.qconfig(activations="dynamic"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attributes .*_flat_weights")  # As for a float GRU.
def test_torch_export(make, inputs, config):
    example = inputs(4)
    saved = qat.calibrate(qat.prepare(make(), example, config), [example]).state_dict()
    model = qat.prepare(make(), example, config).eval()
    with pytest.raises(RuntimeError, match="no range yet"):
        torch.export.export(model, example)
    model.load_state_dict(saved)
    shapes = tuple({0: torch.export.Dim.AUTO} for _ in example)
    program = torch.export.export(model, example, dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(*(other := inputs(7))), model(*other))


def test_prepare_under_inference_mode():
    model, x = Net(), images()
    with torch.inference_mode():
        qat.prepare(model, (x + 0,), qat.qconfig(learned=True))
    model(x).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_an_average_of_the_float_entries_is_quantized(file):
    model = qat.prepare(nn.Linear(4, 4), (x := torch.randn(8, 4),), qat.qconfig(3))
    average = copy.deepcopy(model).eval()
    model(x)
    for ours, theirs in zip(
        average.state_dict().values(), model.state_dict().values(), strict=True
    ):
        if ours.is_floating_point():
            ours.lerp_(theirs, 1.0)
    assert torch.equal(average(x), model.eval()(x))
    assert qat.export_onnx(average, (x,), file).integer_ops == {"QGemm": 1}


def test_an_average_whose_ranges_are_still_near_zero_is_refused(file):
    model = qat.prepare(nn.Linear(4, 4), (x := torch.randn(8, 4),))
    average = copy.deepcopy(model).eval()
    model(x)
    for ours, theirs in zip(average.buffers(), model.buffers(), strict=True):
        if ours.is_floating_point():
            ours.lerp_(theirs, 0.2)
    with pytest.raises(ValueError, match=r"range of weight_fake_quant clips.*qat\.calibrate"):
        qat.export_onnx(average, (x,), file)


def test_another_float_models_weights_are_not_clipped_by_the_old_ranges(file):
    plain, x = nn.Linear(4, 4), torch.randn(8, 4)
    model = calibrated(copy.deepcopy(plain), x)
    state = snapshot(model)
    model.load_state_dict(plain.state_dict())
    model.load_state_dict({"bias": plain.bias + 1}, strict=False)  # As a shard is loaded.
    assert_same_state(model, state | {"bias": plain.bias + 1})
    plain.weight.data *= 10
    model.load_state_dict(plain.state_dict())
    assert torch.equal(model(x), plain(x))
    with pytest.raises(RuntimeError, match="never calibrated"):
        qat.export_onnx(model, (x,), file)
    assert 0 < distance(qat.calibrate(model, [x])(x), plain(x)) < 0.02


@pytest.mark.parametrize("norm", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrization_may_be_removed(norm, file):
    layers = norm(nn.Conv1d(4, 8, 3)), nn.ReLU(), norm(nn.ConvTranspose1d(8, 2, 2))
    model = calibrated(nn.Sequential(*layers), x := torch.randn(8, 4, 12))
    before = model(x)
    for layer in layers[::2]:
        parametrize.remove_parametrizations(layer, "weight")
    assert torch.equal(model(x), before)
    assert qat.export_onnx(model, (x,), file).integer_ops == {"QLinearConv": 1}


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_gpt2_from_its_library(file):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    plain = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    )

    def batch(count, length):
        ids, mask = torch.randint(50, (count, length)), torch.ones(count, length).long()
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})

    example = batch(2, 16)
    model = qat.prepare(copy.deepcopy(plain), example)
    model(**example, labels=example.input_ids).loss.backward()
    qat.calibrate(model, [example, batch(8, 16)]).eval()
    shapes = {name: {0: "batch", 1: "length"} for name in example}
    assert qat.export_onnx(model, example, file, dynamic_shapes=shapes).integer_ops["QGemm"] == 5
    padded = batch(3, 7)
    padded.attention_mask[0, :2] = 0
    (logits,) = run(file, *padded.values())
    assert distance(logits[:, 2:], model(**padded).logits[:, 2:]) < 0.01
    assert F.cosine_similarity(logits, plain.eval()(**padded).logits, dim=-1)[:, 2:].min() > 0.99
