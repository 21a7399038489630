"""The examples, with their data cut down."""

import copy
import functools
import gzip
import importlib
import struct
import sys

import pytest
import torch
from vision_models import pretrained_resnet18

from .models import distance

pytestmark = pytest.mark.usefixtures("quick_export")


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
    calibration, test = imagenet.crops([], 10).split(8)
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
    calibration, test = imagenet.crops([], 10, size=64).split(8)
    model = imagenet.untrained_mobilenet(calibration)
    for i in reversed(range(5, len(model))):
        if getattr(model[i], "residual", False):  # These repeat the first, and are slow to export.
            del model[i]
    torch.optim.swa_utils.update_bn([calibration], model)
    report = imagenet.quantize(model, calibration, test, tmp_path / "mobilenet.onnx")
    assert (report.integer_ops["QLinearConv"], report.integer_ops["QLinearAdd"]) == (25, 1)
    assert not report.float_ops


def write_idx(file, values):
    header = struct.pack(f">4B{values.dim()}I", 0, 0, 8, values.dim(), *values.shape)
    file.write_bytes(gzip.compress(header + values.to(torch.uint8).numpy().tobytes()))


def test_fashion_mnist(tmp_path, monkeypatch, capsys):
    fashion = example("quantize_fashion_mnist", "tqdm")
    patterns = torch.randint(200, (10, 8, 8))
    for part, count in (("train", 640), ("t10k", 200)):
        labels = torch.randint(10, (count,))
        pixels = patterns[labels] + torch.randint(56, (count, 8, 8))
        write_idx(tmp_path / f"{part}-images-idx3-ubyte.gz", pixels)
        write_idx(tmp_path / f"{part}-labels-idx1-ubyte.gz", labels)
    arguments = "--data", tmp_path, "--out", tmp_path, "--epochs", 8, "--bits", 8
    rows = table(fashion, monkeypatch, capsys, *arguments)
    assert min(rows["8-bit"][:2]) > 90
    assert rows["8-bit"][:2] == pytest.approx(rows["float"], abs=2)


def test_fashion_mnist_says_how_to_get_its_data(tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        table(example("quantize_fashion_mnist", "tqdm"), monkeypatch, capsys, "--data", tmp_path)


def test_wordnet(tmp_path, monkeypatch, capsys):
    wordnet = example("quantize_wordnet", "tqdm")
    monkeypatch.setattr(wordnet.wordnet, "load", functools.cache(wordnet.wordnet.load))
    rows = table(wordnet, monkeypatch, capsys, "--out", tmp_path, "--limit", 10_000)
    float_bytes = wordnet.wordnet.load(10_000).rows * 32 * 4
    for bits, ratio in ((8, 3), (4, 5)):
        assert rows[f"{bits}-bit"][0] >= rows["float"][0] - 0.5
        assert float_bytes / (tmp_path / f"wordnet-{bits}bit.onnx").stat().st_size >= ratio
