"""Writing a prepared model as an ONNX file, and checking that file in ONNX Runtime."""

import copy
import importlib.util
import itertools
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from . import _advice, _runtime
from ._axes import Axes, Feed, check_axes, variations
from ._collect import Collector
from ._example import Example, Inputs, as_example, run, serving
from ._harm import Trials, relative_error, without_ranges
from ._lower import Lowered
from ._names import name_inputs, name_outputs
from ._nested import named_tensors, tensors
from ._plan import Plan
from ._report import ExportReport
from ._simulate import Simulation, plan_of
from ._state import overriding
from ._survey import Findings
from ._targets import Target, find_target, regridded
from ._write import parts_of, publish, write


def export_onnx(
    model: nn.Module,
    example_inputs: Inputs,
    path: str | os.PathLike[str],
    *,
    signed_weights: bool = False,
    target: str | None = None,
    dynamic_shapes: Mapping[str, Mapping[int, str]] | None = None,
) -> ExportReport:
    """Write a prepared model as a Q/DQ ONNX file with integer weights, and check it.

    The file holds the model in `eval()`. Its inputs are named after the parameters of `forward`,
    and its outputs "output", "output_0" and so on, or after the keys of a dict. It appears at
    `path` only once ONNX Runtime has run it, and has timed it against a float file of the same
    model. If it is inaccurate or slow, a warning says why. The model is not changed. This needs
    the `onnx` extra.

    Args:
        model: A prepared model that has been trained or calibrated.
        example_inputs: The arguments of one call, as a tuple or as a mapping of keywords, taking
            the same branches as those given to `prepare`. The report is measured on them, so use
            real data.
        path: The file to write. Weights of over 2 GiB go beside it, in `<path>.data`.
        signed_weights: Store 8-bit weights as int8, as every `target` does.
        target: What will run the file: "avx2", "vnni" or "arm" for ONNX Runtime on such a CPU,
            "openvino" or "tensorrt". The default is right on every CPU, but slower.
        dynamic_shapes: The names of the axes whose sizes may vary, for each input, as in
            `{"input_ids": {0: "batch", 1: "length"}}`. First axes vary even if they aren't named.

    Examples:
        >>> from leanstep.qat import calibrate, prepare
        >>> x = torch.randn(64, 4)
        >>> model = prepare(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), (x,))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report = export_onnx(calibrate(model, [x]), (x,), Path(folder) / "model.onnx")
        >>> report.integer_ops, report.float_ops, report.error < 0.01, report.float_error < 0.05
        ({'QGemm': 2}, {}, True, True)
    """
    path, example = Path(path), as_example("export_onnx", example_inputs)
    plan = plan_of("export_onnx", model)
    settings = find_target(target, signed_weights, plan)
    _check_ready(plan)
    _check_environment(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".leanstep-") as folder:
        with torch.inference_mode(False), _on_cpu(), torch.autocast("cpu", enabled=False):
            model = _as_cpu_float32(model)
            blank = without_ranges("export_onnx", plan_of("export_onnx", model))
            with serving(model), overriding(blank, _in_float="it has no range"):
                export = _Export(model, example.map(_to_cpu_float32), settings, Path(folder))
                report, complaints = export.run(path, dynamic_shapes, target)
        for complaint in complaints:
            warnings.warn(f"export_onnx: {complaint}", stacklevel=2)
        publish(export.draft(path), path)
    return report


class _Export:
    """The making and the checking of one file, in a folder of its own."""

    def __init__(self, model: nn.Module, example: Example, target: Target, folder: Path) -> None:
        self.model, self.example, self.target, self.folder = model, example, target, folder
        self.plan = plan_of("export_onnx", model)

    @cached_property
    def feed(self) -> Feed:
        return name_inputs(self.model, self.example)

    def draft(self, path: Path) -> Path:
        """Return where the file waits. It has its final name, by which it finds its weights."""
        (self.folder / "draft").mkdir(exist_ok=True)
        return self.folder / "draft" / path.name

    def run(
        self, path: Path, dynamic_shapes: object, name: str | None
    ) -> tuple[ExportReport, list[str]]:
        """Write the draft. Return its report, and what to warn of."""
        draft, fused, findings = self.draft(path), self.folder / "fused.onnx", Findings(self.plan)
        with overriding(self.plan.quantizers.values(), _in_float="it is the float model"):
            in_float, floats = self._lower(findings)
        axes = check_axes(dynamic_shapes, self.feed)
        with regridded(self.plan, self.target) as changed:
            lowered, expected = self._lower(Findings(self.plan))
            write(lowered, self.feed, axes, list(expected), draft)
            runner, results = _runtime.check_file(draft, fused, self.feed)
            kernel_error = _runtime.distance(results, expected)
            self._check_other_sizes(runner, axes, kernel_error)
        del runner, lowered
        if changed:
            expected = dict(zip(expected, self._simulate(self.feed), strict=True))
        seconds, float_seconds = self._time(draft, in_float, axes, list(expected))
        report = ExportReport(
            path,
            sum(part.stat().st_size for part in parts_of(draft)),
            *_runtime.count_operators(fused),
            error=_runtime.distance(results, expected),
            float_error=relative_error([results], [list(floats.values())]),
            speedup=float_seconds / seconds,
        )
        simulated_error = relative_error([list(expected.values())], [list(floats.values())])
        complaints = [
            _advice.on_error(report, kernel_error, self.plan, self.target, name),
            _advice.on_float_error(report, simulated_error, self._trials),
            _advice.on_ranges(findings),
            _advice.on_speed(report, float_seconds, self.plan, self.target, name),
        ]
        return report, [complaint for complaint in complaints if complaint]

    def _lower(self, findings: Findings) -> tuple[Lowered, dict[str, Tensor]]:
        """Return the model ready for the exporter, and its outputs by name."""
        collector = Collector(findings, self.target)
        outputs = run("export_onnx", self.model, self.example, collector)
        _check_example(collector, outputs)
        lowered = Lowered(self.model, self.plan, collector.constants, self.target, self.example)
        return lowered, name_outputs(outputs, taken=self.feed)

    def _simulate(self, feed: Feed) -> list[Tensor]:
        example = self.example.with_tensors(feed.values())
        return tensors(run("export_onnx", self.model, example, Simulation(self.plan)))

    def _trials(self) -> Trials:
        return Trials("export_onnx", self.model, self.plan, [self.example])

    def _check_other_sizes(self, runner: _runtime.Runner, axes: Axes, error: float) -> None:
        names = {name for named in axes.values() for name in named.values()}
        declared = {  # The exporter may have found that other axes must match the named ones.
            given.name: {axis: name for axis, name in enumerate(given.shape) if name in names}
            for given in runner.session.get_inputs()
        }
        if "batch" not in names:
            _runtime.check_another_batch(runner, self.feed)
        for failure, feed, expected in variations(self.feed, declared, self._simulate):
            try:
                results = runner(feed)
            except Exception as cause:
                raise failure from cause
            if relative_error([results], [expected]) > _advice.LARGE_ERROR + 2 * error:
                raise failure

    def _time(self, draft: Path, in_float: Lowered, axes: Axes, outputs: list[str]) -> list[float]:
        """Return the seconds that the draft takes, and that the same model takes in float."""
        float_file = self.folder / "float.onnx"
        with overriding(self.plan.quantizers.values(), _in_float="it is the float model"):
            write(in_float, self.feed, axes, outputs, float_file)
        return _runtime.race([draft, float_file], self.feed)


def _check_ready(plan: Plan) -> None:
    for name, quantize in plan.in_use().items():
        if not quantize.fake_quant_enabled:
            raise RuntimeError(
                f"export_onnx: fake quantization is off in {name}, so the file wouldn't compute "
                "what the model does. Call model.apply(qat.enable_fake_quant) first."
            )
    without_ranges("export_onnx", plan)


def _check_environment(path: Path) -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"export_onnx: {package} is missing. Install leanstep's onnx extra.")
    if path.is_dir():
        raise IsADirectoryError(f"export_onnx: {path} is a folder. Pass the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"export_onnx: there is no folder {path.parent}. Create it first.")


def _check_example(collector: Collector, outputs: object) -> None:
    if collector.path != collector.plan.path:
        raise ValueError(
            "export_onnx: the example takes another path through the model than the one that "
            "prepare saw, and a file holds one path. Pass inputs that take the same branches."
        )
    if not tensors(outputs):
        raise TypeError(
            f"export_onnx: the model returned a {type(outputs).__name__} with no tensor to be "
            "found in it. Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    named = itertools.chain(named_tensors(outputs, "output"), collector.constants.named_buffers())
    for name, values in named:
        if values.is_floating_point() and values.isnan().any():
            raise ValueError(
                f"export_onnx: {name} holds NaN. Check the example, the weights and the batch "
                "norms' running statistics."
            )


def _on_cpu() -> AbstractContextManager[object]:
    """Make the CPU the default device. Doing so needlessly would slow every traced call."""
    return nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")


def _to_cpu_float32(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float32 if x.is_floating_point() else x.dtype)


def _as_cpu_float32(model: nn.Module) -> nn.Module:
    """Return the model, or a copy that is converted as it is made and so takes no GPU memory."""
    state = [*model.parameters(), *model.buffers()]
    if all(x.is_cpu and (x.dtype == torch.float32 or not x.is_floating_point()) for x in state):
        return model
    attributes = [value for module in model.modules() for value in vars(module).values()]
    copies: dict[int, object] = {}
    for value in state + attributes:
        if isinstance(value, nn.Parameter):
            copies[id(value)] = nn.Parameter(_to_cpu_float32(value), requires_grad=False)
        elif isinstance(value, Tensor):
            copies[id(value)] = _to_cpu_float32(value)
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):  # Its group can't be copied.
            copies[id(module.process_group)] = module.process_group
    return copy.deepcopy(model, copies).cpu()  # A keyed table must be told where results go.
