"""Writing a prepared model as an ONNX file, and checking that file in its runtime."""

import importlib.util
import itertools
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from leanstep._nest import named_tensors, tensors
from leanstep.qat._calibrate.harm import Trials, relative_error, without_ranges
from leanstep.qat._example import Example, Inputs, as_example, run, serving
from leanstep.qat._export import advice, runtime, sizes
from leanstep.qat._export.axes import Axes, Feed, check_axes
from leanstep.qat._export.caches import Lengths, check_filled, open_objects
from leanstep.qat._export.collect import Collector
from leanstep.qat._export.float32 import WithoutAutocast, on_cpu_in_float32, to_cpu_float32
from leanstep.qat._export.lower import Lowered
from leanstep.qat._export.names import free_name, name_inputs, name_outputs
from leanstep.qat._export.optimize import optimize
from leanstep.qat._export.probe import Probe
from leanstep.qat._export.publish import publish, weights_name
from leanstep.qat._export.report import ExportReport
from leanstep.qat._export.write import Layout, trace, write, write_float
from leanstep.qat._objects import Opened
from leanstep.qat._place.plan import in_use
from leanstep.qat._place.survey import Findings
from leanstep.qat._ready import check_ready
from leanstep.qat._simulate.forward import Reading, plan_of
from leanstep.qat._simulate.merged import merged_away
from leanstep.qat._simulate.state import overriding
from leanstep.qat._targets import Target, find_target, regridded


def export_onnx(
    model: nn.Module,
    example_inputs: Inputs,
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    dynamic_shapes: Mapping[str, Mapping[int, str]] | None = None,
    external_data: bool = False,
) -> ExportReport:
    """Write a prepared model as a Q/DQ ONNX file with integer weights, and check it.

    The file holds the model in `eval()`. Its inputs are named after the parameters of `forward`,
    and its outputs "output", "output_0" and so on, or after the keys of a dict. It appears at
    `path` only once it has been run, also at other sizes and on ids from the whole range, and
    timed against a float file of the same model. A file that isn't the model is refused. If
    quantization costs much accuracy or speed, a warning says why. Neither the model nor the example
    is changed. This needs the `onnx` extra.

    Args:
        model: A prepared model that has been trained or calibrated.
        example_inputs: The arguments of one call, as a tuple or as a mapping of keywords, taking
            the same branches as those given to `prepare`. The report is measured on them, so use
            real data. An object's tensors, such as a decoder's cache, become inputs, and those
            that the call changes become outputs too.
        path: The file to write. Weights of over 2 GiB go beside it, in `<path>.data`, or in
            `<path>.<token>.data` if there is an older file to replace.
        target: What will run the file: "avx2", "vnni" or "arm" for ONNX Runtime on such a CPU,
            "openvino" or "tensorrt". The default is right on every CPU, but slower.
        dynamic_shapes: The names of the axes whose sizes may vary, for each input, as in
            `{"input_ids": {0: "batch", 1: "length"}}`. First axes vary even if they aren't named.
        external_data: Put the weights beside the file whatever their size. ONNX Runtime then maps
            them. A single file it first reads whole, and the allocator may keep that memory.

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
    settings = find_target(target, plan)
    check_ready("export_onnx", model, plan)
    _check_environment(path)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".leanstep-") as folder:
        with torch.inference_mode(False), on_cpu_in_float32(model) as model:
            blank = without_ranges("export_onnx", plan_of("export_onnx", model))
            with serving(model), overriding(blank, _in_float="it has no range"):
                example = open_objects(model, example).map(to_cpu_float32)
                export = _Export(model, example, settings, path, Path(folder))
                report, complaints = export.run(dynamic_shapes, target, external_data)
        for complaint in complaints:
            warnings.warn(f"export_onnx: {complaint}", stacklevel=2)
        publish(export.draft, path)
    return report


class _Export:
    """The making and the checking of one file, in a folder of its own.

    Attributes:
        draft: Where the file waits, with nothing beside it but its weights.
    """

    def __init__(
        self, model: nn.Module, example: Example, target: Target, path: Path, folder: Path
    ) -> None:
        self.model, self.example, self.target = model, example, target
        self.path, self.folder, self.draft = path, folder, folder / "draft" / path.name
        self.plan, self._fused = plan_of("export_onnx", model), folder / "fused.onnx"
        self.feed = name_inputs(model, example)

    def run(
        self, dynamic_shapes: object, name: str | None, external: bool
    ) -> tuple[ExportReport, list[str]]:
        """Write the draft. Return its report, and what to warn of."""
        axes, findings = check_axes(dynamic_shapes, self.feed), Findings(self.plan)
        floats = self._in_float(findings)
        axes = self.lengths.named(axes, self.feed)
        with regridded(self.plan, self.target):
            lowered, on_grids = self._lower()
        expected = on_grids
        if self.target.narrow_weights or self.target.symmetric:
            expected = dict(zip(floats, self._simulate(self.feed), strict=True))
        self._check_ranges(findings, expected)
        noise = relative_error([list(expected.values())], [list(floats.values())])
        with regridded(self.plan, self.target):
            assumed, twin = self._write(lowered, axes, list(expected), external)
            del lowered
            results, kernel_error = self._check(on_grids, axes, assumed, noise)
        error = relative_error([results], [list(expected.values())])
        advice.check_error(error, kernel_error, noise, self.plan, self.target, name)
        seconds, float_seconds = self._time(twin, list(expected))
        report = ExportReport(
            self.path,
            sum(part.stat().st_size for part in self.draft.parent.iterdir()),
            *runtime.count_operators(self._fused),
            error=runtime.distance(results, expected),
            float_error=relative_error([results], [list(floats.values())]),
            speedup=float_seconds / seconds,
        )
        with WithoutAutocast():
            complaints = [
                advice.on_error(report.error, kernel_error, self.plan, self.target, name),
                advice.on_float_error(report, noise, self._trials),
                advice.on_speed(report, float_seconds, self.plan, self.target, name),
            ]
        return report, [complaint for complaint in complaints if complaint]

    def _in_float(self, findings: Findings) -> dict[str, Tensor]:
        """Return the float model's outputs by name, and settle the example's lengths by them."""
        with overriding(self.plan.quantizers.values(), _in_float="it is the float model"):
            _, floats = self._lower(findings)
        self.lengths = Lengths.find(self.feed, floats)
        if (longer := self.lengths.at_least_two(self.feed)) is self.feed:
            return floats
        self.feed, self.example = longer, self.example.with_tensors(longer.values())
        return self._in_float(findings)

    def _write(
        self, lowered: Lowered, axes: Axes, outputs: list[str], external: bool
    ) -> tuple[sizes.Assumptions, Any]:
        """Write the draft. Return what it assumes of sizes, and the model for the float file."""
        self.draft.parent.mkdir()
        program = trace(lowered, self.feed, axes)
        assumed = sizes.find_assumptions(program.exported_program, self.feed, axes)
        if self.lengths.past:  # Generation starts from an empty cache.
            assumed.trials.append((self.lengths.past, 0))
        probe = Probe(program, self.feed)
        optimize(program.model)
        twin = program.model.clone()
        layout = Layout([*self.feed, *outputs], assumed.limits, weights_name(self.path), external)
        write(program.model, lowered, layout, self.draft)
        self._check_ids(probe, lowered)
        return assumed, twin

    def _check(
        self, expected: dict[str, Tensor], axes: Axes, assumed: sizes.Assumptions, noise: float
    ) -> tuple[list[Tensor], float]:
        """Run the draft at several sizes. Return its results on the example, and their error."""
        first, own, results = runtime.load(self.draft, self.target, self.feed, self._fused)
        error = runtime.distance(results, expected)
        names = {name for named in axes.values() for name in named.values()}
        declared = {  # The exporter may have found that other axes must match the named ones.
            given.name: {axis: name for axis, name in enumerate(given.shape) if name in names}
            for given in first.session.get_inputs()
        }
        if "batch" not in names:
            sizes.check_another_batch(first, self.feed)
        tolerance = advice.LARGE_ERROR + 2 * error
        # On a single sample, one rounding that falls the other way can be as large as them all.
        tolerances, resize = (tolerance, tolerance + noise), self.lengths.resized
        sizes.check_sizes(own, self.feed, declared, assumed, resize, self._simulate, tolerances)
        return results, error

    def _check_ids(self, probe: Probe, lowered: Lowered) -> None:
        if probe.model is None:
            return
        count, file = len(probe.model.graph.outputs), self.folder / "probe.onnx"
        names = [free_name(f"probe_{i}", self.feed) for i in range(count)]
        optimize(probe.model)
        write(probe.model, lowered, Layout([*self.feed, *names], {}, "probe.data"), file)
        for runner in dict.fromkeys(runtime.load(file, self.target, self.feed)[:2]):
            probe.check(runner, self.target.int32)

    def _check_ranges(self, findings: Findings, expected: dict[str, Tensor]) -> None:
        unlike = {q: reason for q, reason in findings.unlike_ranges().items() if in_use(q)}
        if unlike:
            with overriding(unlike, _in_float="to see what it loses"):
                spared = self._simulate(self.feed)
            advice.check_ranges(next(iter(unlike.values())), expected, spared)

    def _lower(self, findings: Findings | None = None) -> tuple[Lowered, dict[str, Tensor]]:
        """Return the model ready for the exporter, and its outputs by name."""
        collector = Collector(findings or Findings(self.plan), self.target)
        with WithoutAutocast():
            outputs = run("export_onnx", self.model, self.example, collector)
        _check_path(self.model, collector, self.example)
        _check_example(collector, outputs)
        check_filled(self.example, outputs)
        lowered = Lowered(self.model, self.plan, collector.constants, self.target, self.example)
        return lowered, name_outputs(outputs, taken=self.feed)

    def _simulate(self, feed: Feed) -> list[Tensor]:
        example = self.example.with_tensors(feed.values())
        session = Reading if feed is self.feed else sizes.Resized
        with WithoutAutocast():
            return tensors(run("export_onnx", self.model, example, session(self.plan)))

    def _trials(self) -> Trials:
        return Trials("export_onnx", self.model, self.plan, [self.example])

    def _time(self, twin: Any, outputs: list[str]) -> list[float]:
        """Return the seconds that the draft takes, and that the same model takes in float."""
        write_float(twin, [*self.feed, *outputs], file := self.folder / "float.onnx")
        return runtime.race([self.draft, file], self.feed)


def _check_environment(path: Path) -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"export_onnx: {package} is missing. Install leanstep's onnx extra.")
    if path.is_dir():
        raise IsADirectoryError(f"export_onnx: {path} is a folder. Pass the name of a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"export_onnx: there is no folder {path.parent}. Create it first.")


def _check_path(model: nn.Module, collector: Collector, example: Example) -> None:
    gone = merged_away(model, collector.plan)
    paths = collector.path, collector.plan.path
    taken, prepared = ([key for key in path if key.anchor.module not in gone] for path in paths)
    if any(isinstance(x, Opened) for x in (*example.args, *example.kwargs.values())):
        reached = set(taken)  # A cache may spare layers, as it does those of a cross-attention.
        prepared = [key for key in prepared if key in reached]
    if taken != prepared:
        raise ValueError(
            "export_onnx: the example takes another path through the model than the one that "
            "prepare saw, and a file holds one path. Pass inputs that take the same branches."
        )


def _check_example(collector: Collector, outputs: object) -> None:
    if norm := collector.unfoldable(outputs):
        raise ValueError(
            f"export_onnx: prepare folded the batch norm {norm} into the layer before it, but "
            "something else now uses that layer's result. Add layers and hooks before prepare. "
            "Nothing was written."
        )
    for name, share in collector.clipped.items():
        if share > advice.LARGE_ERROR:
            raise ValueError(
                f"export_onnx: the range of {name} clips {share:.0%} of its weight, which has "
                "changed since, or is a moving average that began with no range. Call "
                "qat.calibrate(model, batches). Nothing was written."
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
