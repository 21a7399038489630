"""Each sort of layer and of linear kernel, against torch's own on weights rounded by NumPy."""

import copy

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import qat

from .files import run, stored
from .models import Projection, calibrated, distance, randomise_norms, summary

pytestmark = pytest.mark.usefixtures("quick_export")


def rounded(weight, bits=8, group=None):
    """Round each row, or each group within it, over its largest magnitude."""
    rows = weight.detach().flatten(1).numpy()
    parts = np.split(rows, range(group, rows.shape[1], group) if group else [], axis=1)
    steps = [np.abs(part).max(1, keepdims=True) / (2 ** (bits - 1) - 1) for part in parts]
    values = np.hstack([np.round(p / step) * step for p, step in zip(parts, steps, strict=True)])
    return torch.tensor(values).view(weight.shape)


def first(result):
    return result[0] if isinstance(result, tuple) else result


def assert_trains_as(plain, reference, inputs, config, **keywords):
    model = qat.prepare(plain, inputs, config)
    results = []
    for net in (model, reference):
        y = net(*inputs, **keywords)
        results.append((y, torch.autograd.grad(first(y).sin().sum(), list(net.parameters()))))
    torch.testing.assert_close(*results)


WEIGHTS_ALONE = qat.qconfig(activations=None)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv3d(2, 4, 2, groups=2), (2, 2, 3, 3, 3)),
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), (5, 2, 3)),
        (lambda: nn.LSTM(3, 4, bias=False, batch_first=True), (2, 5, 3)),
        (lambda: nn.GRU(3, 4, 2), (5, 2, 3)),
        (lambda: nn.RNN(3, 4), (5, 3)),
    ],
)
def test_weights_are_rounded_by_row(make, shape):
    reference = copy.deepcopy(plain := make().double())
    for weight in (p for p in reference.parameters() if p.dim() > 1):
        weight.data = rounded(weight)
    assert_trains_as(plain, reference, (torch.randn(shape).double(),), WEIGHTS_ALONE)


def test_a_packed_sequence():
    plain, x = nn.LSTM(3, 4), nn.utils.rnn.pack_sequence([torch.randn(3, 3), torch.randn(2, 3)])
    model = qat.prepare(copy.deepcopy(plain), (x,))
    assert 0 < distance(model(x)[0].data, plain(x)[0].data) < 0.02


@pytest.mark.parametrize("groups", [1, 2])
def test_a_transposed_convolution_has_a_scale_for_each_output_channel(groups):
    reference = copy.deepcopy(plain := nn.ConvTranspose2d(4, 6, 3, 2, groups=groups).double())
    for block in reference.weight.data.chunk(groups):
        block.copy_(rounded(block.transpose(0, 1)).transpose(0, 1))
    assert_trains_as(plain, reference, (torch.randn(2, 4, 3, 3).double(),), WEIGHTS_ALONE)


@pytest.mark.parametrize(
    "options",
    [{}, {"bias": False, "batch_first": True}, {"kdim": 3, "vdim": 5, "add_bias_kv": True}],
)
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_keeps_its_options(options, need_weights):
    reference = copy.deepcopy(plain := nn.MultiheadAttention(4, 2, **options).double())
    for weight in (p for p in reference.parameters() if p.dim() == 2):
        weight.data = rounded(weight)
    inputs = tuple(torch.randn(3, 3, width).double() for width in (4, plain.kdim, plain.vdim))
    masks = {"key_padding_mask": torch.eye(3).bool(), "attn_mask": torch.ones(3, 3).triu(2).bool()}
    assert_trains_as(plain, reference, inputs, WEIGHTS_ALONE, need_weights=need_weights, **masks)


class Bare(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.matrix, self.product = nn.Parameter(torch.randn(6, 6)), product

    def forward(self, x):
        return self.product(x, self.matrix)


@pytest.mark.parametrize(
    ("product", "transposed"),
    [
        (lambda x, w: torch.addmm(x.new_zeros(6), x, w), True),
        (lambda x, w: x.new_zeros(6).addmm(mat1=x, mat2=w), True),
        (lambda x, w: x @ w, True),
        (lambda x, w: torch.matmul(x, w.T), False),
        (F.linear, False),
    ],
)
def test_a_product_with_a_parameter_is_a_linear_layer(product, transposed):
    bare, linear, x = Bare(product), nn.Linear(6, 6, bias=False), torch.randn(4, 6)
    linear.weight.data = bare.matrix.data.T.clone() if transposed else bare.matrix.data.clone()
    torch.testing.assert_close(calibrated(bare, x)(x), calibrated(linear, x)(x))


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: torch.addmm(x, x, w),
        lambda x, w: torch.addmm(w[0], x, w, alpha=2),
        lambda x, w: x @ (w * x.sum()),
        lambda x, w: x @ w[:, :3],
    ],
)
def test_other_products_stay_in_float(product):
    with pytest.raises(ValueError, match="reached no layer"):
        qat.prepare(Bare(product), (torch.randn(4, 6),))


@given(st.integers(0, 2**31), st.integers(1, 70), st.sampled_from([16, 32]), st.integers(5, 8))
def test_groups_have_their_own_scales(seed, width, group, bits):
    torch.manual_seed(seed)
    reference = copy.deepcopy(plain := nn.Linear(width, 3).double())
    reference.weight.data = rounded(plain.weight, bits, group)
    config = qat.qconfig(bits, group_size=group)
    assert_trains_as(plain, reference, (torch.randn(2, width).double(),), config)


def test_dynamic_activations_follow_each_input():
    plain, x = nn.Linear(5, 3).double(), torch.randn(4, 5).double()
    model = calibrated(copy.deepcopy(plain), x, config=qat.qconfig(activations="dynamic"))
    for given_x in (1000 * x, x.abs() / 1000):
        step = (given_x.max() - given_x.min().clamp(max=0)) / 255
        expected = F.linear((given_x / step).round() * step, rounded(plain.weight), plain.bias)
        torch.testing.assert_close(model(given_x), expected)


@pytest.mark.parametrize(
    ("config", "kernel", "dtype"),
    [
        (qat.qconfig(activations="dynamic"), "DynamicQuantizeMatMul", "uint8"),
        (qat.qconfig(activations=None, per_channel=False), "MatMulNBits", "int8"),
        (qat.qconfig(4, group_size=32, learned=True), "MatMulNBits", "int4"),
    ],
)
def test_each_linear_kernel_trains_and_is_fused(config, kernel, dtype, file):
    x, goal = torch.randn(8, 3, 48), torch.randn(8, 3, 16)
    model = qat.prepare(
        nn.Sequential(nn.Linear(48, 64), nn.GELU(), Projection(64, 16)), (x,), config
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(x), goal))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    report = qat.export_onnx(model, (x,), file)
    assert report.integer_ops == {kernel: 2}
    assert {weight.dtype.name for weight in stored(file, "integers")} == {dtype}
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    onnx.checker.check_model(file, full_check=True)
    assert distance(run(file, x[:3], fuse=False)[0], model.eval()(x[:3])) < 1e-3
    assert report.error < 0.02  # MatMulNBits rounds its input too, in blocks.


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv3d(2, 4, 2), nn.BatchNorm3d(4), nn.ReLU())
        self.branch = nn.Conv3d(4, 4, 1)
        self.up = nn.Sequential(nn.ConvTranspose3d(4, 6, 2, groups=2), nn.BatchNorm3d(6), nn.ReLU())
        self.line = nn.Sequential(nn.ConvTranspose1d(6, 3, 2, 2, bias=False), nn.BatchNorm1d(3))

    def forward(self, x):
        x = self.down(x)
        return self.line(self.up(x + self.branch(x)).flatten(2))


@pytest.mark.parametrize("activations", ["static", None])
def test_convolutions_in_the_file(activations, file):
    plain, x = randomise_norms(Volumes()).eval(), torch.randn(4, 2, 3, 3, 3)
    model = calibrated(copy.deepcopy(plain), x, config=qat.qconfig(activations=activations))
    report = qat.export_onnx(model, (x,), file)
    assert report.integer_ops == ({"QLinearConv": 2, "QLinearAdd": 1} if activations else {})
    assert [weight.itemsize for weight in stored(file, "integers")] == [1] * 4
    assert "BatchNormalization" not in report.float_ops
    assert report.error < 0.003
    assert 0 < distance(run(file, x)[0], plain(x)) < 0.03


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        x = self.gru(self.lstm(x)[0])[0]
        return self.attention(x, x, x)[0]


def test_recurrent_layers_and_attention_in_the_file(file):
    plain, x = Sequences(), torch.randn(4, 5, 6)
    model = calibrated(copy.deepcopy(plain), x)
    assert summary(model).startswith("Integer: 100.0% of the weights")
    report = qat.export_onnx(model, (x,), file, dynamic_shapes={"x": {1: "length"}})
    assert (report.integer_ops["QGemm"], report.float_ops["LSTM"], report.float_ops["GRU"]) == (
        4,
        1,
        1,
    )
    assert len(stored(file, "integers")) == 10
    x = torch.randn(3, 9, 6)
    assert distance(run(file, x)[0], model(x)) < 0.01
    assert 0 < distance(model(x), plain(x)) < 0.1


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, 2, bias=False, bidirectional=True),
        lambda: nn.GRU(3, 4, 2),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_recurrent_states_come_out_of_the_file(make, file):
    model = calibrated(make(), x := torch.randn(5, 2, 3))
    shapes = {"input": {0: "length", 1: "batch"}}
    assert qat.export_onnx(model, (x,), file, dynamic_shapes=shapes).error < 1e-5


def test_an_override_reaches_attentions_last_projection():
    config, x = qat.qconfig(overrides={"out_proj": None}), torch.randn(2, 3, 4)
    text = summary(qat.prepare(nn.MultiheadAttention(4, 2), (x, x, x), config))
    assert text.startswith("Integer: 75.0% of the weights")


class Tied(nn.Module):
    def __init__(self, functional):
        super().__init__()
        self.table = nn.Embedding(1000, 80)
        self.head = None if functional else nn.Linear(80, 1000, bias=False)
        if not functional:
            self.head.weight = self.table.weight

    def forward(self, ids):
        rows = self.table(ids)
        return rows, self.head(rows.tanh()) if self.head else rows.tanh() @ self.table.weight.T


@pytest.mark.parametrize(
    ("config", "functional", "kernel", "bytes_a_weight"),
    [
        (qat.qconfig(), False, "QGemm", 1.3),
        (qat.qconfig(activations="dynamic", per_channel=False), True, "DynamicQuantizeMatMul", 1.1),
        (qat.qconfig(activations=None), False, "MatMulNBits", 1.15),
        (qat.qconfig(4, group_size=32), True, "MatMulNBits", 0.75),
    ],
)
def test_a_tied_table_is_stored_once(config, functional, kernel, bytes_a_weight, file):
    plain, ids = Tied(functional), torch.randint(1000, (4, 3))
    model = calibrated(copy.deepcopy(plain), ids, config=config)
    report = qat.export_onnx(model, (ids,), file)
    assert report.size < 80_000 * bytes_a_weight
    assert report.integer_ops[kernel] == 1
    assert report.error < 0.02
    assert "table tied to" in summary(model)
    rows = model(ids)[0]
    torch.testing.assert_close(run(file, ids)[0], rows)
    assert 0 < distance(rows, plain(ids)[0]) < 0.12
    rows.sum().backward()
    assert model.table.weight.grad[ids].any(-1).all()


def test_a_layer_that_is_called_twice_is_stored_once(file):
    layer, x = nn.Linear(100, 100), torch.randn(4, 100)
    qat.export_onnx(calibrated(nn.Sequential(layer, nn.Tanh(), layer), x), (x,), file)
    assert len(stored(file, "integers")) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "none"}, "activations='none'"),
        ({"activations": "dynamic", "activation_bits": 4}, "8 bits in ONNX"),
        ({"group_size": 24}, "group_size=24 has no integer kernel"),
        ({"group_size": 32, "per_channel": False}, "Pass per_channel=True"),
    ],
)
def test_settings_that_no_kernel_has_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        qat.qconfig(**options)
