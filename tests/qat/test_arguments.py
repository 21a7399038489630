"""The model runs on copies of the caller's arguments, whatever objects those are."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from leanstep import qat

from .files import run
from .models import distance

DEFAULT = object()


class Cache:
    __slots__ = ("calls", "layers", "lock", "mode")

    def __init__(self, *held):
        self.calls, self.layers = np.zeros(1), [{"seen": list(held)}]
        self.lock, self.mode = threading.Lock(), DEFAULT


class Decoder(nn.Linear):
    def forward(self, x, cache):
        assert cache.mode is DEFAULT
        with cache.lock:
            cache.calls += 1
            for held in cache.layers[0]["seen"]:
                held.mul_(2)
            cache.layers[0]["seen"].append(x.sum())
        return super().forward(x) * float(cache.calls[0])


def test_an_object_is_left_as_it_was_and_its_tensors_are_no_constants(file):
    x, held = torch.randn(8, 4), torch.ones(2, requires_grad=True) + 1
    example = x, (cache := Cache(held))
    model = qat.calibrate(qat.prepare(Decoder(4, 4), example), [example], max_error=0.05)
    assert max(qat.sensitivity(model, [example]).values()) < 0.02
    with pytest.raises(TypeError, match="cache is a Cache, whose tensors would become constants"):
        qat.export_onnx(model, example, file)
    assert (cache.calls[0], len(cache.layers[0]["seen"]), held.tolist()) == (0, 1, [2, 2])


def test_each_pass_of_an_export_gets_the_object_afresh(file, timed_export):
    example = torch.randn(8, 4), (cache := Cache())
    model = qat.calibrate(qat.prepare(Decoder(4, 4), example), [example]).eval()
    qat.export_onnx(model, example, file)
    assert (cache.calls[0], cache.layers) == (0, [{"seen": []}])
    assert distance(run(file, example[0])[0], model(*example)) < 0.005


def test_a_generator_is_refused_and_not_used_up():
    steps = (step for step in range(3))
    with pytest.raises(TypeError, match="the arguments can't be copied"):
        qat.prepare(Decoder(4, 4), (torch.randn(8, 4), steps))
    assert list(steps) == [0, 1, 2]
