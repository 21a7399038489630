"""Refusing a file that is wrong, and explaining one that is inaccurate or slow.

A cause is tested before it is named.
"""

import platform
from collections.abc import Callable

from torch import Tensor

from leanstep.qat._calibrate.harm import Trials, relative_error
from leanstep.qat._export.report import ExportReport
from leanstep.qat._export.runtime import saturates
from leanstep.qat._place.plan import Plan, in_use
from leanstep.qat._place.summary import share_of_multiply_adds
from leanstep.qat._targets import WIDEST_SAFE_SIGNED, Target

LARGE_ERROR = 0.1
_MOSTLY = 0.5
_SLOW = 0.95
_WORTH_TIMING = 1e-3  # Seconds. Below this, the time is mostly the runtime's own.


def check_error(
    error: float, kernel_error: float, noise: float, plan: Plan, target: Target, name: str | None
) -> None:
    """Refuse a file that is further from the simulation than roundings can explain.

    `kernel_error` is what is not due to the target's grids, and `noise` is the distance from the
    simulation to the float model, which all the roundings together make.
    """
    if error <= max(LARGE_ERROR, 2 * noise) or _saturates_here(plan, target):
        return
    cause = _rounded_anew(name)
    if kernel_error >= error / 2:
        cause = (
            f"the model's own roundings move them by only {noise:.1%}, so an operator is wrong in "
            "the file or in the runtime. Export parts of the model to find it, and leave it in "
            "float or write it otherwise"
        )
    raise ValueError(f"export_onnx: {_away(error)}; {cause}. Nothing was written.")


def on_error(
    error: float, kernel_error: float, plan: Plan, target: Target, name: str | None
) -> str:
    """Explain a file that `check_error` has passed, though it is far from the simulation."""
    if error <= LARGE_ERROR:
        return ""
    if kernel_error < error / 2:
        cause = _rounded_anew(name)
    elif _saturates_here(plan, target):
        cause = (
            'signed weights saturate on this CPU, which lacks VNNI. Pass target="avx2" to run the '
            "file here, or check it on the hardware that it is for"
        )
    else:
        cause = (
            "the model may be random in eval(), or amplify single roundings, as one with coarse "
            "ranges or a deep untrained one does. Score the file on held-out data before using it"
        )
    return f"{_away(error)}; {cause}."


def _away(error: float) -> str:
    return f"the runtime's outputs are {error:.0%} away from the simulation's"


def _rounded_anew(name: str | None) -> str:
    return (
        f"target={name!r} needs other grids than the model has, so it was rounded anew. "
        "Prepare it with the settings that docs/quantization-export.md gives for this target"
    )


def _saturates_here(plan: Plan, target: Target) -> bool:
    return target.needs_vnni and _has_wide_weights(plan) and saturates()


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
        "qat.sensitivity ranks all the quantizers, and qat.quantize(model, batches, "
        "max_drop=...) finds forms that lose less. A model that was trained at few bits can "
        "be far from its float self and still be good: score it on your task."
    )


def check_ranges(reason: str, outputs: dict[str, Tensor], spared: list[Tensor]) -> None:
    """Refuse a model that loses part of an output where unlike ranges share a scale.

    `spared` are the outputs without those quantizers. An error over a whole output would hide the
    loss, so each channel is measured too, whether channels come second or last.
    """
    for (name, rounded), exact in zip(outputs.items(), spared, strict=True):
        if not exact.is_floating_point() or not exact.numel():
            continue
        whole, lost = relative_error([[rounded]], [[exact]]), 0.0
        for axis in {1, exact.dim() - 1} if exact.dim() > 1 else ():
            moved, values = (
                x.nan_to_num(0, 0, 0).movedim(axis, 0).flatten(1) for x in (rounded - exact, exact)
            )
            spread = values.std(1, correction=0)  # A channel's bias says nothing of the inputs.
            lost = max(lost, float((moved.std(1, correction=0) / spread).nan_to_num(0, 0).max()))
        if whole > LARGE_ERROR or lost > _MOSTLY:
            raise ValueError(
                f"export_onnx: {reason}, under one scale, which loses part of {name}. "
                "Call qat.calibrate(model, batches) with observers "
                "enabled, which leaves such tensors in float. Nothing was written."
            )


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
            "qat.summary says why, and qat.quantize keeps more of them integer"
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
    kernels = (site for site in plan.sites.values() if site.integer_input)
    weights = filter(None, (in_use(site.weight) for site in kernels))
    return any(quantize.bits > WIDEST_SAFE_SIGNED for quantize in weights)
