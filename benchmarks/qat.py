"""What quantization-aware training costs a ResNet-18, and what its file gains in ONNX Runtime."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import qat_peers as peers
from benchmarks.harness import Step, print_table, race
from examples.vision_models import ResNet18
from leanstep import qat


def with_torch_ao(model: nn.Module, x: Tensor) -> nn.Module:
    from torch.ao.quantization import get_default_qat_qconfig_mapping
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x,))


def with_torchao(model: nn.Module, x: Tensor) -> nn.Module:
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    # Its x86 quantizer fails on a block that calls one ReLU module twice.
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    return prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer)


CONTENDERS: dict[str, Callable[[nn.Module, Tensor], nn.Module]] = {
    "float": lambda model, x: model,
    "leanstep": lambda model, x: qat.prepare(model, (x,)),
    "leanstep, 4-bit weights": lambda model, x: qat.prepare(model, (x,), qat.qconfig(4)),
    "torch.ao (FX)": with_torch_ao,
    "torchao (PT2E)": with_torchao,
}


def training_step(model: nn.Module, x: Tensor) -> Step:
    labels = torch.arange(len(x))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

    def step() -> None:
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_megabytes(step: Step) -> float:
    """Return the most that a step's tensors take at once, beyond weights and optimizer state."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / 1e6


def training(floating: nn.Module) -> Iterator[tuple[str, ...]]:
    x, steps = torch.randn(32, 3, 64, 64), {}
    for name, prepare in CONTENDERS.items():
        try:
            steps[name] = training_step(prepare(copy.deepcopy(floating), x), x)
        except ImportError:
            yield name, "not installed: `make bench` installs it", "", ""
    times = race(steps, rounds=5, seconds=0.5, warmup=1)
    for name, ms in times.items():
        yield name, f"{ms:.0f}", f"{ms / times['float']:.2f}", f"{peak_megabytes(steps[name]):.0f}"


def inference(floating: nn.Module, folder: Path) -> Iterator[tuple[str, ...]]:
    batch = {"x": torch.randn(2, 3, 224, 224)}
    files = {"float": peers.float_file(floating.eval(), batch, (0,), folder / "float.onnx")}
    model, errors = qat.calibrate(qat.prepare(copy.deepcopy(floating), batch), [batch]), {}
    for target in dict.fromkeys((None, "avx2", peers.best_target())):
        report = qat.export_onnx(model, batch, folder / f"{target}.onnx", target=target)
        files[f"{target=}"], errors[f"{target=}"] = report.path, f"{report.error:.2%}"
    files |= peers.with_static_peer(files["float"], [batch])
    times = race({name: peers.runner(file, {"x": batch["x"][:1]}) for name, file in files.items()})
    for name, ms in times.items():
        speedup, megabytes = times["float"] / ms, files[name].stat().st_size / 1e6
        yield name, f"{ms:.1f}", f"{speedup:.2f}", f"{megabytes:.1f}", errors.get(name, "")


def main() -> None:
    peers.start()
    floating = ResNet18()
    print_table(
        "ResNet-18 training step: batch 32, 64 x 64, SGD with momentum",
        ("", "ms", "times float", "peak MB of a step"),
        list(training(floating)),
    )
    with tempfile.TemporaryDirectory() as folder:
        print_table(
            "ResNet-18 in ONNX Runtime: batch 1, 224 x 224",
            ("", "ms", "speed-up", "file MB", "error against the simulation"),
            list(inference(floating, Path(folder))),
        )


if __name__ == "__main__":
    main()
