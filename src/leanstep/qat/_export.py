"""Writing a prepared model as an ONNX file, and checking that file in ONNX Runtime."""

import copy
import importlib.util
import itertools
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._fake_quant import FakeQuantize
from ._lower import OPSET, Collector, Lowered
from ._names import name_inputs, name_outputs, rename_ends
from ._nested import map_tensors, named_tensors, tensors
from ._plan import Plan
from ._report import FIXED_BATCH, ExportReport, check_file
from ._session import evaluating
from ._simulate import plan_of
from ._trace import check_inputs, run_example

_SUSPICIOUS_ERROR = 0.1
_LARGEST_FILE = 2**31 - 1  # Protocol Buffers' limit.


def export_onnx(
    model: nn.Module,
    example_inputs: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    signed_weights: bool = False,
) -> ExportReport:
    """Write a prepared model as one Q/DQ ONNX file with integer weights, and check it.

    The file holds the model in `eval()`, and the first dimension of its inputs is dynamic. Its
    inputs are named after the parameters of `forward`, and its outputs "output", "output_0" and
    so on, or after the keys of a dict. It appears at `path` only once ONNX Runtime has run it.
    The model is not changed. This needs the `onnx` extra.

    Args:
        model: A prepared model that has been trained or calibrated.
        example_inputs: The arguments of one call, taking the same branches as those given to
            `prepare`. The error in the report is measured on them, so use real data.
        path: The file to write.
        signed_weights: Store 8-bit weights as int8, for ARM, x86 with VNNI and most accelerators.
            On x86 without VNNI those saturate, so the default is uint8 with a zero point of 128.
            Narrower weights can't saturate, and are always signed.

    >>> from leanstep.qat import prepare
    >>> x = torch.randn(64, 4)
    >>> model = prepare(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)), (x,))
    >>> _ = model(x)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     report = export_onnx(model, (x,), Path(folder) / "model.onnx")
    >>> report.integer_ops, report.float_ops, report.error < 0.01
    ({'QGemm': 2}, {}, True)
    """
    path = Path(path)
    check_inputs("export_onnx", example_inputs)
    _check_ready(plan_of("export_onnx", model))
    _check_environment(path)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        model = _as_cpu_float32(model)
        inputs = map_tensors(_to_cpu_float32, example_inputs)
        plan = plan_of("export_onnx", model)
        collector = Collector(plan, signed_weights)
        outputs = run_example("export_onnx", model, inputs, collector)
        _check_example(collector, outputs)
        feed = name_inputs(model, inputs)
        expected = name_outputs(outputs, taken=feed)
        with evaluating(model), torch.no_grad():
            lowered = Lowered(model, plan, collector.constants, inputs)
            content = _serialise(lowered, feed, list(expected))
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder) / "model.onnx"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        report = check_file(draft, path, feed, expected)
        if report.error > _SUSPICIOUS_ERROR:
            advice = (
                "signed weights saturate on x86 without VNNI"
                if signed_weights
                else "the model may be random in eval(), or amplify single roundings as a deep "
                "untrained one does"
            )
            warnings.warn(
                f"export_onnx: ONNX Runtime's outputs are {report.error:.0%} away from the "
                f"simulation's; {advice}. Score the file on held-out data before using it.",
                stacklevel=2,
            )
        draft.replace(path)
    return report


def _check_ready(plan: Plan) -> None:
    for name, quantize in plan.quantizers.items():
        if not quantize.fake_quant_enabled:
            raise RuntimeError(
                f"export_onnx: fake quantization is off in {name}, so the file wouldn't compute "
                "what the model does. Call model.apply(qat.enable_fake_quant) first."
            )
        if isinstance(quantize, FakeQuantize) and not quantize.calibrated:
            raise RuntimeError(
                f"export_onnx: {name} was never calibrated. Train the model, or run a few batches "
                "in train() under torch.no_grad(), with observers enabled."
            )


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
    return copy.deepcopy(model, copies)


def _program(lowered: Lowered, inputs: tuple[Tensor, ...], batched: list[bool]) -> Any:
    """Export with the first dimension dynamic in the inputs that are `batched`."""
    dynamic = tuple({0: torch.export.Dim.AUTO} if each else None for each in batched)
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                lowered,
                inputs,
                opset_version=OPSET,
                dynamic_shapes=(dynamic,),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RuntimeError(
            f"export_onnx: torch.onnx could not export the model: {cause}\nIt can't export a "
            "branch on a tensor's values, nor an operator that ONNX lacks. Nothing was written."
        ) from error
    assert program is not None
    ends = zip(program.model.graph.inputs, inputs, strict=True)
    sizes = [(end.shape[0], len(x)) for end, x in ends if end.shape]
    free = {(str(declared), size) for declared, size in sizes if not isinstance(declared, int)}
    symbols = {symbol for symbol, _ in free}
    # The exporter gives one symbol to two sizes where one of them broadcasts.
    if sizes and (not symbols or len(symbols) < len(free)):
        raise RuntimeError(FIXED_BATCH.format(sizes[0][1]))
    if len(symbols) == 1:
        program.rename_axes(dict.fromkeys(symbols, "batch"))
    return program


def _serialise(lowered: Lowered, feed: dict[str, Tensor], output_names: list[str]) -> bytes:
    from onnxscript import ir

    inputs = tuple(feed.values())
    batched = [x.dim() > 0 for x in inputs]
    try:
        program = _program(lowered, inputs, batched)
    except RuntimeError:
        # Beside a larger batch, a size of 1 may be one that broadcasts, as a shared mask's does.
        larger = [x.dim() > 0 and len(x) > 1 for x in inputs]
        if larger == batched or not any(larger):
            raise
        program = _program(lowered, inputs, larger)
    graph = program.model.graph
    rename_ends(graph, [*feed, *output_names])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # Stack traces: bulky, and full of the author's paths.
    for value in itertools.chain(graph.inputs, graph.outputs, graph.initializers.values()):
        value.metadata_props.clear()
    graph.metadata_props.clear()
    size = sum(v.const_value.nbytes for v in graph.initializers.values() if v.const_value)
    if size > _LARGEST_FILE:
        raise ValueError(
            f"export_onnx: the weights take {size:,} bytes, and one ONNX file holds at most "
            f"{_LARGEST_FILE:,}. Use 4-bit tables, or export the model in parts."
        )
    return ir.to_proto(program.model).SerializeToString()


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    """Hide what the exporter says about torchvision's absence and about its own deprecations."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*isinstance\(treespec, LeafSpec\)", FutureWarning)
            yield
    finally:
        logger.disabled = disabled
