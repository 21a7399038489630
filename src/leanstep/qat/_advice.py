"""What to tell the user when a file is inaccurate or slow. A cause is tested before it is named."""

import platform
from collections.abc import Callable

from ._harm import Trials
from ._plan import Plan, in_use
from ._report import ExportReport
from ._runtime import saturates
from ._summary import share_of_multiply_adds
from ._survey import Findings
from ._targets import WIDEST_SAFE_SIGNED, Target

LARGE_ERROR = 0.1
_SLOW = 0.95
_WORTH_TIMING = 1e-3  # Seconds. Below this, the time is mostly the runtime's own.


def on_error(
    report: ExportReport, kernel_error: float, plan: Plan, target: Target, name: str | None
) -> str:
    """Explain a file that isn't its simulation. `kernel_error` is what is not due to the target."""
    if report.error <= LARGE_ERROR:
        return ""
    if kernel_error < report.error / 2:
        cause = (
            f"target={name!r} needs other grids than the model has, so it was rounded anew. "
            "Prepare it with the settings that docs/quantization-export.md gives for this target"
        )
    elif (
        target.signed_weights
        and not target.narrow_weights
        and _has_wide_weights(plan)
        and saturates()
    ):
        cause = (
            'signed weights saturate on this CPU, which lacks VNNI. Pass target="avx2" to run the '
            "file here, or check it on the hardware that it is for"
        )
    elif "MatMulNBits" in report.integer_ops:
        cause = (
            "its MatMulNBits kernel rounds inputs to 8 bits in blocks, which outliers can spoil. "
            'Set the session\'s "session.qdq_matmulnbits_accuracy_level" to "1" to keep them float'
        )
    else:
        cause = (
            "the model may be random in eval(), or amplify single roundings, as one with coarse "
            "ranges or a deep untrained one does. Score the file on held-out data before using it"
        )
    return f"ONNX Runtime's outputs are {report.error:.0%} away from the simulation's; {cause}."


def on_float_error(
    report: ExportReport, simulated_error: float, trials: Callable[[], Trials]
) -> str:
    """Explain a file that is far from the float model, by finding a quantizer to blame."""
    if report.float_error <= LARGE_ERROR:
        return ""
    lead = f"the file's outputs are {report.float_error:.0%} away from the float model's"
    if simulated_error < report.float_error / 2:
        return f"{lead}, though the simulation's are only {simulated_error:.1%} away."
    name, harm = trials().culprit()
    return (
        f"{lead}. The cause is quantization itself: {name} alone moves them by {harm:.0%}. "
        "qat.sensitivity ranks all the quantizers, and qat.calibrate(model, batches, "
        "max_error=...) leaves the worst layers in float. A model that was trained at few bits can "
        "be far from its float self and still be good: score it on your task."
    )


def on_ranges(findings: Findings) -> str:
    """Point out a small tensor that is wiped out, which an error over a whole output hides."""
    for quantize, reason in findings.unlike_ranges().items():
        if in_use(quantize):
            return (
                f"{reason}, under one scale, so the smaller is mostly lost. Call "
                "qat.calibrate(model, batches), which leaves such tensors in float."
            )
    return ""


def on_speed(
    report: ExportReport, float_seconds: float, plan: Plan, target: Target, name: str | None
) -> str:
    """Explain a file that is slower than float, if what was timed is what will run it."""
    on_arm = platform.machine().lower() in ("aarch64", "arm64")
    timed_as_served = name is None or (target.onnx_runtime and (name == "arm") == on_arm)
    if report.speedup >= _SLOW or float_seconds < _WORTH_TIMING or not timed_as_served:
        return ""
    if (share := share_of_multiply_adds(plan)) < 0.5:
        cause = (
            f"only {share:.0%} of its multiply-adds are integer, so it gains size, not speed. "
            "qat.summary says why"
        )
    elif _has_wide_weights(plan) and not target.signed_weights:
        best = "arm" if on_arm else "avx2" if saturates() else "vnni"
        cause = (
            "its unsigned weights, which are safe on every CPU, miss this one's fastest kernels. "
            f'Pass target="{best}" if it will run on CPUs like this'
        )
    else:
        cause = (
            "its integer kernels save less than it costs to convert to and from them, as happens "
            "with small layers and with many float operators among them"
        )
    return f"the file is slower than the float one here ({report.speedup:.2f}x): {cause}."


def _has_wide_weights(plan: Plan) -> bool:
    """Tell whether any integer kernel has weights for which signedness matters."""
    kernels = (site for site in plan.sites.values() if site.source or in_use(site.dynamic))
    weights = filter(None, (in_use(site.weight) for site in kernels))
    return any(quantize.bits > WIDEST_SAFE_SIGNED for quantize in weights)
