"""Quantization-aware training, from an unedited model to integer kernels in ONNX Runtime.

`prepare` a model, `calibrate` it or train it as before, and `export_onnx` it.
docs/quantization.md is the manual.
"""

from ._calibrate import calibrate, sensitivity
from ._config import QConfig, default_qat_qconfig, qconfig
from ._export import export_onnx
from ._fake_quant import FakeQuantize
from ._fused import ConvBn2d, ConvBnReLU2d
from ._observers import MinMaxObserver, MovingAverageObserver, MSEObserver
from ._prepare import prepare
from ._report import ExportReport
from ._summary import summary
from ._switches import (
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
    "default_qat_qconfig",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
    "export_onnx",
    "freeze_bn_stats",
    "prepare",
    "qconfig",
    "sensitivity",
    "summary",
    "update_bn_stats",
]
