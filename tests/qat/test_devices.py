"""A prepared model on an accelerator. The same tests run on the CPU, so they can't go stale."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from leanstep import qat

from .files import run
from .models import Residual, assert_same_state, distance, images, snapshot

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
with_each_config = pytest.mark.parametrize(
    "config",
    [qat.qconfig(), qat.qconfig(4, embedding_bits=4, per_channel=False, learned=True)],
    ids=["default", "narrow"],
)


class Tagged(nn.Module):
    """A residual net that also looks up each image's tags."""

    def __init__(self, sparse=True):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU6())
        self.block = Residual(4)
        self.tags = nn.EmbeddingBag(20, 8, sparse=sparse, padding_idx=0)
        self.head = nn.Linear(4 * 4 * 4 + 8, 5)

    def forward(self, x, tags):
        return self.head(torch.cat([self.block(self.stem(x)).flatten(1), self.tags(tags)], 1))


def batch(count=64):
    return images(count), torch.randint(20, (count, 3)), torch.randint(5, (count,))


def trained(floating, config, data, device, dtype, autocast=None):
    """Prepare a copy on the device, and train it there: first freely, then on a fixed grid."""
    x, tags, labels = data[0].to(device, dtype), data[1].to(device), data[2].to(device)
    model = qat.prepare(copy.deepcopy(floating).to(device, dtype), (x, tags), config)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(6):
        if step == 4:
            model.apply(qat.freeze_bn_stats).apply(qat.disable_observer)
        optimizer.zero_grad()
        with torch.autocast(device, autocast, enabled=autocast is not None):
            loss = F.cross_entropy(model(x, tags), labels)
        loss.backward()
        optimizer.step()
    return model.eval(), (x, tags)


def progress(model, floating):
    """Return how far training has moved the float model's parameters, as one vector."""
    moves = [model.get_parameter(name).cpu() - p for name, p in floating.named_parameters()]
    return torch.cat([move.flatten() for move in moves])


# One rounding that falls the other way is worth a whole step, so only float64 follows closely.
@on_each_device
@with_each_config
@pytest.mark.parametrize(
    ("dtype", "autocast", "tolerance"),
    [
        (torch.float64, None, 0.01),
        (torch.float32, None, 0.2),
        (torch.float32, torch.float16, 0.2),
        (torch.float32, torch.bfloat16, 0.2),
    ],
)
def test_training_follows_float64_on_the_cpu(device, config, dtype, autocast, tolerance):
    floating, data = Tagged(), batch()
    reference, given = trained(floating, config, data, "cpu", torch.float64)
    model, inputs = trained(floating, config, data, device, dtype, autocast)

    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {device}
    assert {x.dtype for x in model.buffers()} == {dtype, torch.int64}
    assert model.tags.weight.grad.is_sparse
    assert model.block(model.stem(inputs[0])).unique().numel() <= 256
    assert distance(progress(model, floating), progress(reference, floating)) < tolerance
    assert distance(model(*inputs).cpu(), reference(*given)) < tolerance


@on_each_device
def test_export_from_the_device(device, tmp_path, quick_export):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs = trained(Tagged(), qat.qconfig(), batch(), device, torch.float32, torch.bfloat16)
    state = snapshot(model)
    with torch.device(device), torch.autocast(device, torch.bfloat16):
        report = qat.export_onnx(model, inputs, tmp_path / "model.onnx")

    assert_same_state(model, state)
    assert (report.integer_ops["QLinearConv"], report.integer_ops["QLinearAdd"]) == (3, 1)
    feed = {"x": inputs[0].cpu().numpy(), "tags": inputs[1].cpu().numpy()}
    (result,) = onnxruntime.InferenceSession(report.path).run(None, feed)
    assert distance(result, model(*inputs).cpu()) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_after_accelerates_mixed_precision(dtype, file, quick_export):
    accelerate = pytest.importorskip("accelerate")
    plain, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(64, 8)
    model = qat.prepare(copy.deepcopy(plain), (x,)).to(dtype)
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    model(x)
    wrapper = model.forward
    qat.export_onnx(model, (x,), file)
    assert model.forward is wrapper
    assert distance(run(file, x)[0], plain(x)) < 0.03


def test_export_of_a_model_that_turns_autocast_on_itself(file, quick_export):
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                y = super().forward(x)
                return y @ y.new_ones(2, 3)

    plain, x = Mixed(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(64, 8)
    model = qat.calibrate(qat.prepare(copy.deepcopy(plain), (x,)), [x])
    assert qat.export_onnx(model, (x,), file).integer_ops == {"QGemm": 2}
    assert distance(run(file, x)[0], plain(x).float()) < 0.03


@with_each_config
def test_a_step_reads_no_value_and_makes_no_tensor_elsewhere(config, monkeypatch):
    """On the meta device a read raises, where on a GPU it would wait for the queue to drain."""
    inputs = batch()[:2]
    model = qat.prepare(Tagged(sparse=False), inputs, config)
    model(*inputs)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # Meta has none.
    model.to("meta")(*(x.to("meta") for x in inputs)).sum().backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_export_ignores_the_default_device(tmp_path, quick_export):
    x = torch.randn(8, 3)
    model = qat.prepare(nn.Linear(3, 2), (x,), qat.qconfig(activation_bits=6))
    model(x)
    with torch.device("meta"):
        assert qat.export_onnx(model, (x,), tmp_path / "model.onnx").error < 1e-5


def test_export_converts_a_model_that_deepcopy_cannot_copy(tmp_path, quick_export):
    """Another dtype takes the same path as another device."""

    class Centred(nn.Sequential):
        def forward(self, x):
            return super().forward(x - self.centre)

    x, group = images().double(), dist.ProcessGroup(dist.HashStore(), 0, 1)
    model = Centred(nn.Conv2d(3, 4, 1), nn.SyncBatchNorm(4, process_group=group)).double()
    model.centre = x.mean(0)
    model.last_output = qat.prepare(model, (x,)).apply(qat.freeze_bn_stats)(x)
    state = snapshot(model)
    assert qat.export_onnx(model, (x,), tmp_path / "model.onnx").error < 0.005
    assert_same_state(model, state)
