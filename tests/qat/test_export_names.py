"""What a file's inputs and outputs are called, and that each is the tensor that it claims to be."""

from collections import UserDict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn

from leanstep import qat

from .models import calibrated, distance

pytestmark = pytest.mark.usefixtures("quick_export")


def check(model, make_inputs, file, flatten):
    """Export on one example, run the file on another, and return its inputs' and outputs' names."""
    example, _ = make_inputs(8)
    qat.export_onnx(calibrated(model, *example), example, file)
    session = onnxruntime.InferenceSession(file)
    inputs, flat = make_inputs(5)
    names = [[end.name for end in ends] for ends in (session.get_inputs(), session.get_outputs())]
    results = session.run(None, {name: x.numpy() for name, x in zip(names[0], flat, strict=True)})
    for result, expected in zip(results, flatten(model(*inputs)), strict=True):
        assert distance(result, expected) < 0.005
    return names


def test_names_that_collide_are_told_apart(tmp_path):
    class Colliding(nn.Linear):
        def forward(self, x, x_0, linear, output_7):
            y = super().forward(super().forward(x[0] - x_0).sin()) * linear + output_7
            keyed = {"linear": y, "output_linear": y + 1, "sin": y.sin().cos(), 7: -y, "a/b": x_0}
            return keyed | {"a": {"b": y + 2}, "a_b": y + 3, "again": y}

    def make_inputs(count):
        first, *rest = flat = torch.randn(4, count, 4).unbind()
        return ([first], *rest), flat

    def flatten(outputs):
        return [value["b"] if key == "a" else value for key, value in outputs.items()]

    inputs, outputs = check(Colliding(4, 4), make_inputs, tmp_path / "model.onnx", flatten)
    assert inputs == ["x_0", "x_0_2", "linear", "output_7"]
    assert outputs == [
        *("output_linear_2", "output_linear", "sin", "output_7_2"),
        *("a/b", "a_b", "a_b_2", "again"),
    ]


@dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    power: int = 2


Named = namedtuple("Named", "value")


def test_a_tensor_in_any_container_is_an_input(tmp_path):
    class Unpacking(nn.Linear):
        def forward(self, a, b, c, d, output):
            x = a.value**a.power + 2 * b.value + 3 * c["k"] + 4 * d["k"][0] + 5 * output
            return super().forward(x)

    def make_inputs(count):
        a, b, c, d, e = flat = torch.rand(5, count, 4).unbind()
        return (Frozen(a), Named(b), UserDict(k=c), MappingProxyType({"k": deque([d])}), e), flat

    names = check(Unpacking(4, 4), make_inputs, tmp_path / "model.onnx", lambda y: [y])
    assert names == [["a_value", "b_value", "c_k", "d_k_0", "output"], ["output_2"]]


@pytest.mark.parametrize("shape", [(1, 4), (1,)])
def test_an_input_that_broadcasts_stays_one_row(shape, tmp_path):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x) * mask

    def make_inputs(count):
        return [(torch.rand(count, 4), torch.rand(shape))] * 2

    check(Masked(4, 4), make_inputs, tmp_path / "model.onnx", lambda y: [y])


def test_the_example_in_a_container_is_left_alone():
    class Doubling(nn.Linear):
        def forward(self, batch, log):
            log.append(batch)
            return super().forward(batch.value.mul_(2))

    batch, log = Frozen(torch.ones(2, 3)), []
    qat.prepare(Doubling(3, 3), (batch, log))
    assert (batch.value.max(), log) == (1, [])


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (Slotted(torch.ones(2, 3)), "batch is a Slotted, whose tensors"),
        (SimpleNamespace(value=[[1.0, 2.0, 3.0]]), "holds no tensor"),
    ],
)
def test_inputs_that_would_become_constants_are_refused(argument, message, tmp_path):
    class Reading(nn.Linear):
        def forward(self, batch):
            return super().forward(torch.as_tensor(batch.value))

    with pytest.raises(TypeError, match=message):
        qat.export_onnx(calibrated(Reading(3, 3), argument), (argument,), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
