"""The examples, at full size where that is quick and on a slice of the data where it isn't."""

import copy
import importlib
import sys
from pathlib import Path

import pytest
import torch
from vision_models import pretrained_resnet18

from .models import distance

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def example(name, *needs):
    for package in needs:
        pytest.importorskip(package)
    return importlib.import_module(name)


def table(module, monkeypatch, capsys, *arguments):
    """Run an example, and return the percentages in each row of the table that it prints."""
    monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
    module.main()
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "% |" in line]
    return {row[0][2:]: [float(cell[:-1]) for cell in row if cell[-1] == "%"] for row in lines}


def test_a_pretrained_resnet_runs_wholly_as_integers(tmp_path):
    imagenet = example("quantize_imagenet_models", "matplotlib", "huggingface_hub", "safetensors")
    try:
        plain = pretrained_resnet18().eval()
    except OSError as error:
        pytest.skip(f"timm/resnet18.a1_in1k can't be downloaded: {error}")
    calibration, test = imagenet.crops([], 20).split(16)
    model = copy.deepcopy(plain)
    report = imagenet.quantize(model, calibration, test, tmp_path / "resnet.onnx")
    assert (report.integer_ops["QLinearConv"], report.integer_ops["QLinearAdd"]) == (20, 8)
    assert not report.float_ops
    assert report.error < 0.015
    assert report.size < sum(parameter.nbytes for parameter in plain.parameters()) / 3.9
    with torch.no_grad():  # Rounding this network's weights alone moves its logits by 6%.
        assert distance(model.eval()(test), plain(test)) < 0.1


def test_a_mobilenet_runs_wholly_as_integers(tmp_path):
    imagenet = example("quantize_imagenet_models", "matplotlib")
    calibration, test = imagenet.crops([], 20, size=96).split(16)
    model = imagenet.untrained_mobilenet(calibration)
    report = imagenet.quantize(model, calibration, test, tmp_path / "mobilenet.onnx")
    assert (report.integer_ops["QLinearConv"], report.integer_ops["QLinearAdd"]) == (52, 10)
    assert not report.float_ops


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist(tmp_path, monkeypatch, capsys):
    fashion = example("quantize_fashion_mnist", "tqdm")
    arguments = "--out", tmp_path, "--limit", 512, "--epochs", 15, "--bits", 8
    rows = table(fashion, monkeypatch, capsys, *arguments)
    assert rows["8-bit"][0] > 40
    assert rows["8-bit"][0] == pytest.approx(rows["float"][0], abs=2)


def test_fashion_mnist_says_how_to_get_its_data(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        table(example("quantize_fashion_mnist", "tqdm"), monkeypatch, capsys, "--data", tmp_path)


def test_wordnet(tmp_path, monkeypatch, capsys):
    wordnet = example("quantize_wordnet", "tqdm")
    rows = table(wordnet, monkeypatch, capsys, "--out", tmp_path, "--limit", 10_000)
    float_bytes = wordnet.wordnet.load(10_000).rows * 32 * 4
    for bits, ratio in ((8, 3), (4, 5)):
        assert rows[f"{bits}-bit"][0] >= rows["float"][0] - 0.5
        assert float_bytes / (tmp_path / f"wordnet-{bits}bit.onnx").stat().st_size >= ratio
