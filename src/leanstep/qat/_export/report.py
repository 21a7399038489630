"""What `export_onnx` returns."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import final


@final
@dataclass(frozen=True)
class ExportReport:
    """What `export_onnx` wrote, and what it does here.

    The errors are measured in the target's own runtime if that is OpenVINO and is installed. All
    else is measured in ONNX Runtime's CPU provider.

    Attributes:
        path: The file.
        size: Its length in bytes, with that of any external weights.
        integer_ops: How many operators of each type run on quantized values, after ONNX Runtime
            has fused them. Conversions, reshapes and arithmetic on indices are not counted.
        float_ops: The same for those that run in float.
        error: The relative L2 distance from the simulation on the example, for the worst output.
            It says whether the file is the model that was trained, not whether that is any good.
        float_error: The same distance from the model with nothing quantized.
        speedup: The time that a float file of the model takes on the example, over this one's.

    Examples:
        >>> print(ExportReport(Path("net.onnx"), 20480, {"QLinearConv": 3}, {}, 0.0012, 0.02, 2.5))
        net.onnx: 20,480 bytes
        integer operators: 3 QLinearConv
        float operators: none
        error against the float model: 2.00% (relative L2)
        error against the simulation: 0.12%
        speed-up over the float file: 2.50x (ONNX Runtime, this CPU)
    """

    path: Path
    size: int
    integer_ops: dict[str, int]
    float_ops: dict[str, int]
    error: float
    float_error: float = math.nan
    speedup: float = math.nan

    def __str__(self) -> str:
        integer, floating = (
            ", ".join(f"{count} {name}" for name, count in ops.items()) or "none"
            for ops in (self.integer_ops, self.float_ops)
        )
        return (
            f"{self.path}: {self.size:,} bytes\ninteger operators: {integer}\n"
            f"float operators: {floating}\n"
            f"error against the float model: {self.float_error:.2%} (relative L2)\n"
            f"error against the simulation: {self.error:.2%}\n"
            f"speed-up over the float file: {self.speedup:.2f}x (ONNX Runtime, this CPU)"
        )
