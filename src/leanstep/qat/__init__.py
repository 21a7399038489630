"""Quantization-aware training, from an unedited model to integer kernels in ONNX Runtime.

`quantize` a model, or `prepare` it and train it as before, and then `export_onnx` it.
docs/quantization.md is the manual.
"""

from leanstep.qat._calibrate.calibrate import calibrate, sensitivity
from leanstep.qat._calibrate.quantize import quantize
from leanstep.qat._convert.convert import convert
from leanstep.qat._export.export import export_onnx
from leanstep.qat._export.report import ExportReport
from leanstep.qat._place.prepare import prepare
from leanstep.qat._place.summary import summary
from leanstep.qat._simulate.config import QConfig, default_qat_qconfig, qconfig
from leanstep.qat._simulate.fake_quant import FakeQuantize
from leanstep.qat._simulate.fused import ConvBn2d, ConvBnReLU2d
from leanstep.qat._simulate.observers import MinMaxObserver, MovingAverageObserver, MSEObserver
from leanstep.qat._simulate.switches import (
    disable_fake_quant,
    disable_observer,
    enable_fake_quant,
    enable_observer,
    freeze_bn_stats,
    update_bn_stats,
)

__all__ = [
    "ConvBn2d",
    "ConvBnReLU2d",
    "ExportReport",
    "FakeQuantize",
    "MSEObserver",
    "MinMaxObserver",
    "MovingAverageObserver",
    "QConfig",
    "calibrate",
    "convert",
    "default_qat_qconfig",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
    "export_onnx",
    "freeze_bn_stats",
    "prepare",
    "qconfig",
    "quantize",
    "sensitivity",
    "summary",
    "update_bn_stats",
]
