"""A model whose weights lie beside its graph is replaced as one."""

import os
import stat

import onnx
import pytest
import torch
from torch import nn

from leanstep import qat
from leanstep.qat._export import write

from .files import run
from .models import calibrated, distance

X = torch.linspace(-1, 1, 800).view(4, 200)


@pytest.fixture(autouse=True)
def _all_weights_are_large(monkeypatch, quick_export):
    monkeypatch.setattr(write, "_LARGEST_INLINE_WEIGHTS", 1000)


def export(file, outputs=200):
    model = calibrated(nn.Linear(200, outputs), X)
    return model(X), qat.export_onnx(model, (X,), file)


def holds(file, expected):
    return distance(run(file, X)[0], expected) < 0.002


def test_large_weights_go_beside_the_file(file):
    expected, report = export(file)
    sizes = {each.name: each.stat().st_size for each in file.parent.iterdir()}
    assert sizes.keys() == {"model.onnx", "model.onnx.data"}
    assert sizes["model.onnx"] < 40_000 < sum(sizes.values()) == report.size
    onnx.checker.check_model(file)
    assert holds(file, expected)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_export_that_stops_at_either_move_leaves_the_older_model(failing, file, monkeypatch):
    (older, _), moves, replace = export(file), [], os.replace
    names = set(file.parent.iterdir())

    def fail(source, target):
        moves.append(holds(file, older))  # This is what a killed process would leave.
        if len(moves) > failing:
            raise OSError("the disk went away")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail)
    with pytest.raises(OSError, match="went away"):
        export(file)
    assert all(moves)
    assert holds(file, older)
    assert set(file.parent.iterdir()) == names


def test_only_the_replaced_graphs_weights_are_removed(file):
    first, _ = export(file)
    kept = file.rename(file.with_name("kept.onnx"))
    export(file)
    file.chmod(0o600)
    mode, (third, _) = stat.S_IMODE(file.stat().st_mode), export(file)
    assert holds(file, third)
    parts = set(file.parent.iterdir()) - {kept, file.with_name("model.onnx.data")}
    assert [stat.S_IMODE(part.stat().st_mode) for part in parts] == [mode, mode]
    export(file, outputs=1)
    assert len(list(file.parent.iterdir())) == 3
    assert holds(kept, first)


def test_any_weights_go_beside_the_file_on_request(file):
    model = calibrated(nn.Linear(200, 4), X)
    qat.export_onnx(model, (X,), file, external_data=True)
    assert file.with_name("model.onnx.data").stat().st_size >= 800
    assert holds(file, model(X))
