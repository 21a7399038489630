"""Timing shared by every benchmark: contenders take turns, so that drift hits them all alike."""

import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

Step = Callable[[], object]


def race(
    contenders: Mapping[str, Step], *, rounds: int = 7, seconds: float = 0.25, warmup: int = 3
) -> dict[str, float]:
    """Return each contender's milliseconds a call: the median, over rounds, of a round's mean."""
    for step in contenders.values():
        for _ in range(warmup):
            step()
    means: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            step()  # The previous contender has emptied the caches.
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds or not calls:
                step()
                calls += 1
            means[name].append(1e3 * elapsed / calls)
    return {name: statistics.median(values) for name, values in means.items()}


def machine() -> str:
    """Name the hardware and the software that the figures come from."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return (
        f"{names[0] if names else platform.processor()} "
        f"({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it has been measured."""
    print(f"\n{title}\n")
    for line in (header, ["---"] * len(header)):
        print("|", " | ".join(line), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
