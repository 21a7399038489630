"""This checkout beside an earlier commit: `python -m benchmarks.against COMMIT`.

Each version runs in a process of its own, and the two take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import many_tables
from benchmarks.harness import Step, machine, print_table, race
from benchmarks.tables import ROWS, Trainer, batches
from leanstep.optim import AdamW, RowWiseAdagrad

ROOT = Path(__file__).parent.parent
SMALL, *_, BAGS = many_tables.WORKLOADS

STEPS: dict[str, Callable[[], Step]] = {
    "AdamW, 2M x 64, 8,192 ids": lambda: Trainer(AdamW).on(batches(ROWS)),
    "RowWiseAdagrad, the same": lambda: Trainer(RowWiseAdagrad).on(batches(ROWS)),
    f"AdamW, separate bags, {SMALL}": lambda: many_tables.separate(SMALL, AdamW),
    f"AdamW, a collection, {SMALL}": lambda: many_tables.collection(SMALL, AdamW),
    f"AdamW, a collection, {BAGS}": lambda: many_tables.collection(BAGS, AdamW),
}

START = """
import time, torch
table = torch.nn.Embedding(10_000, 64, sparse=True)
start = time.perf_counter()
import leanstep
imported = time.perf_counter()
optimizer = leanstep.optim.AdamW(table.parameters())
for _ in range(2):
    table(torch.arange(64)).sum().backward()
    optimizer.step()
print(imported - start, time.perf_counter() - imported)
"""


def serve(name: str) -> None:
    """Time one round for each line of input."""
    step = STEPS[name]()
    print(flush=True)
    for _ in sys.stdin:
        print(race({name: step}, rounds=1)[name], flush=True)


def start(source: Path, *arguments: str, **variables: str) -> "subprocess.Popen[str]":
    environment = os.environ | variables | {"PYTHONPATH": str(source)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes)


def row(name: str, rounds: list[list[float]]) -> list[str]:
    before, now = map(statistics.median, zip(*rounds, strict=True))
    return [name, f"{before:.3g}", f"{now:.3g} ({before / now:.3g}x)"]


def steps(sources: list[Path]) -> Iterator[list[str]]:
    def turn(worker: "subprocess.Popen[str]") -> float:
        print(file=worker.stdin, flush=True)
        return float(worker.stdout.readline())

    for name in STEPS:
        workers = [start(source, "-m", __spec__.name, "--serve", name) for source in sources]
        for worker in workers:
            worker.stdout.readline()
        yield row(name, [list(map(turn, workers)) for _ in range(11)])
        for worker in workers:
            worker.communicate()


def starts(sources: list[Path]) -> Iterator[list[str]]:
    def seconds(source: Path) -> list[float]:
        with tempfile.TemporaryDirectory() as cache:
            output = start(source, "-c", START, NUMBA_CACHE_DIR=cache).communicate()[0]
        return list(map(float, output.split()))

    rounds = [list(map(seconds, sources)) for _ in range(3)]
    for part, name in enumerate(
        ["import leanstep", "then an optimizer and its first two steps ever"]
    ):
        yield row(name, [[times[part] for times in both] for both in rounds])


def main(commit: str) -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        sources, header = [Path(folder, "src"), ROOT / "src"], ["", commit, "now"]
        print_table("A whole step, in ms", header, steps(sources))
        print_table("Start-up, in seconds", header, starts(sources))


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "--serve" else main(sys.argv[1])
