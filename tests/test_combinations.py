"""One state machine for every feature, held against dense torch.

A *cell* picks one value of each feature, and seeds a walk through the machine's moves. The cells
cover every pair of values. `LEANSTEP_STRESS_RUNS` adds so many random cells.
"""

import contextlib
import io
import itertools
import os
import random
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import leanstep
from leanstep import distributed, optim
from leanstep._tables import state, step
from leanstep._torch import compiler
from leanstep.nn import DynamicEmbedding, EmbeddingCollection
from tests.optimizers import EVERY_OPTIMIZER, LAZY, Config
from tests.trace.conftest import interpret

ROWS, WIDTH, STEPS, DECAY = 128, 16, 8, 0.75

OPTIMIZERS = [
    *(config for config in EVERY_OPTIMIZER if config.cls is not optim.AdamW),
    Config(optim.AdamW, {"lr": 0.03, "weight_decay": 0.5}),
    Config(optim.Adam, {"lr": 0.01, "weight_decay": 0.1}),
]
CLIPPING = {
    "unclipped": None,
    "norm": lambda params: optim.clip_grad_norm_(params, 4.0),
    "value": lambda params: optim.clip_grad_value_(params, 0.2),
    "torch's norm": lambda params: nn.utils.clip_grad_norm_(params, 4.0),
}
FEATURES = {
    "optimizer": OPTIMIZERS,
    "kind": ["plain", "bag", "collection", "dynamic", "sharded"],
    "storage": ["memory", "disk", "source"],
    "dtype": [torch.float32, torch.float64, torch.bfloat16, torch.float16],
    "clipping": list(CLIPPING),
    "checkpoint": ["unsaved", "state dict", "whole", "incremental", "background"],
    "bits": [32, 16, 8],
    "average": ["unaveraged", "averaged"],
    "backend": ["cpu", "portable", "triton"],
    "trace": ["eager", "recorded", "symbolic"],
}


class Cell(NamedTuple("Cell", [(name, object) for name in FEATURES])):
    def __str__(self):
        return "-".join(map(str, self)).replace("torch.", "")


def pairs(cell):
    return set(itertools.combinations(enumerate(cell), 2))


def covering(*features):
    """Pick cells, each with the most new pairs among some random ones, until no pair is left."""
    choices, generator = [range(len(values)) for values in features], random.Random(0)
    left = {
        ((i, a), (j, b))
        for (i, these), (j, those) in itertools.combinations(enumerate(choices), 2)
        for a, b in itertools.product(these, those)
    }
    while left:
        wanted = dict(min(left))
        candidates = (
            [wanted.get(i, generator.choice(numbers)) for i, numbers in enumerate(choices)]
            for _ in range(30)
        )
        best = max(candidates, key=lambda cell: len(pairs(cell) & left))
        left -= pairs(best)
        yield Cell(*(values[number] for values, number in zip(features, best, strict=True)))


def random_cells(count):
    generator = random.Random(1)
    return [Cell(*map(generator.choice, FEATURES.values())) for _ in range(count)]


CELLS = [
    *covering(*FEATURES.values()),
    *random_cells(int(os.environ.get("LEANSTEP_STRESS_RUNS", 0))),
]


def refusal(cell):
    """Return the first error that a cell must raise, its words, and the cell without that cause."""
    traced = cell.trace != "eager"
    if cell.kind == "dynamic" and cell.storage == "source":
        return ValueError, "raw ids, which a source", cell._replace(storage="disk")
    if cell.bits != 32 and cell.optimizer.cls is optim.RowWiseAdagrad:
        return TypeError, "state_bits", cell._replace(bits=32)
    if traced and cell.kind in ("dynamic", "sharded"):
        return RuntimeError, "Embedding: .* be traced", cell._replace(trace="eager")
    if cell.clipping == "torch's norm" and traced:
        return RuntimeError, "leanstep.optim.clip_grad_norm_", cell._replace(clipping="norm")
    return None


class Model(nn.Module):
    """Takes `(batch, 2)` ids, and gives the sum of their two rows, whatever its kind of table."""

    def __init__(self, kind, dtype):
        super().__init__()
        self.kind, shapes = kind, {"low": (ROWS // 2, WIDTH), "high": (ROWS // 2, WIDTH)}
        self.table = {
            "plain": lambda: nn.Embedding(ROWS, WIDTH, sparse=True),
            "bag": lambda: nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True),
            "collection": lambda: EmbeddingCollection(shapes),
            "dynamic": lambda: DynamicEmbedding(WIDTH, seed=0, dtype=dtype),
            "sharded": lambda: distributed.ShardedEmbedding(ROWS, WIDTH),
        }[kind]().to(dtype)

    def forward(self, ids):
        if self.kind == "collection":
            return self.table(ids % (ROWS // 2)).view(-1, 2, WIDTH).sum(1)
        return self.table(ids) if self.kind == "bag" else self.table(ids).sum(1)

    @torch.no_grad()
    def fill(self, rows):
        if self.kind == "dynamic":
            self.table.load_state_dict({"ids": torch.arange(ROWS), "weight": rows}, strict=False)
        elif self.kind == "collection":
            self.table.table("low").copy_(rows[: ROWS // 2])
            self.table.table("high").copy_(rows[ROWS // 2 :])
        else:
            self.table.load_state_dict({"weight": rows})
        return self

    @torch.no_grad()
    def rows(self):
        if self.kind == "collection":
            return torch.cat([self.table.table("low"), self.table.table("high")]).double()
        return self.table(torch.arange(ROWS)[:, None]).view(ROWS, WIDTH).double()


def stepper(model, opt, clip, trace="eager"):
    def step(ids, target):
        opt.zero_grad()
        ((model(ids).double() - target).square().sum() / 8).backward()
        if clip is not None:
            clip(list(model.parameters()))
        opt.step()

    return step if trace == "eager" else leanstep.trace(step, symbolic=trace == "symbolic")


class Twin:
    """Torch's dense optimizer in float64. A lazy rule has none, so it is ours, on a plain table."""

    def __init__(self, cell, start):
        lazy = any(cell.optimizer.cls is config.cls for config in LAZY)
        self.model, self.average = Model("plain", torch.float64).fill(start), start
        self.model.table.sparse = lazy
        self.optimizer = (cell.optimizer if lazy else cell.optimizer.twin)(self.model.parameters())
        clip = CLIPPING[cell.clipping]
        if not lazy and cell.clipping == "value":
            clip = lambda params: nn.utils.clip_grad_value_(params, 0.2)  # noqa: E731
        elif not lazy and clip is not None:
            clip = CLIPPING["torch's norm"]
        self._step = stepper(self.model, self.optimizer, clip)

    def step(self, *batch):
        self._step(*batch)
        self.average = self.average.lerp(self.model.rows(), 1 - DECAY)


class Machine:
    """A run with a cell's features. Each public method is a move."""

    def __init__(self, cell, folder):
        self.cell, self.folder, self.generator = cell, folder, torch.Generator().manual_seed(0)
        self.start = (
            (torch.randn(ROWS, WIDTH, generator=self.generator) / 8).to(cell.dtype).double()
        )
        self.twin, self.steps, self.future = Twin(cell, self.start), 0, None
        self._build()
        if cell.storage != "source":
            self.model.fill(self.start)
        self._make_optimizer()

    def _build(self):
        cell, own = self.cell, Path(tempfile.mkdtemp(dir=self.folder))
        self.model, source = Model(cell.kind, cell.dtype), None
        if cell.storage == "source":
            rows, key = self.start.to(cell.dtype), "table.weight"
            key = f"table.weights.{WIDTH}" if cell.kind == "collection" else key
            save_file({key: rows}, source := own / "model.safetensors")
        if cell.storage != "memory":  # The cache holds a batch, and far less than the table.
            memory = 20 * (6 * WIDTH * max(cell.dtype.itemsize, 4) + 48)
            leanstep.offload(
                self.model, "table", directory=own / "rows", memory=memory, source=source
            )

    def _make_optimizer(self):
        cell, options = self.cell, {} if self.cell.bits == 32 else {"state_bits": self.cell.bits}
        self.optimizer = cell.optimizer(self.model.parameters(), **options)
        self.ema = optim.EMA(self.optimizer, DECAY) if cell.average == "averaged" else None
        self.trainers = [self.optimizer, *[self.ema] * bool(self.ema)]
        self._step = stepper(self.model, self.optimizer, CLIPPING[cell.clipping], cell.trace)

    def step(self):
        ids = (40 * torch.rand(6, 2, generator=self.generator) ** 2).long()
        ids += torch.tensor([0, ROWS // 2])
        target = torch.randn(6, WIDTH, generator=self.generator, dtype=torch.float64)
        self._step(ids, target)
        self.twin.step(ids, target)
        self.steps += 1

    def reschedule(self):
        for optimizer in self.optimizer, self.twin.optimizer:
            optimizer.param_groups[0]["lr"] *= 0.8

    def flush(self):
        self.optimizer.flush()

    def save(self):
        way = self.cell.checkpoint
        if way in ("whole", "incremental", "background"):
            options = {"incremental": way != "whole", "background": way == "background"}
            self.future = leanstep.save(self.folder / "saved", self.model, self.trainers, **options)

    def resume(self):
        """Carry on in a new model. A background save is overtaken by a step that is then lost."""
        if self.cell.checkpoint == "unsaved":
            return
        self.save()
        if self.future is not None:
            self._step(torch.tensor([[0, ROWS - 1]]), torch.ones(1, WIDTH))
            self.future.result()
        if self.cell.checkpoint == "state dict":
            torch.save(
                [part.state_dict() for part in (self.model, *self.trainers)], file := io.BytesIO()
            )
        self._build()
        self._make_optimizer()
        if self.cell.checkpoint == "state dict":
            saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
            for part, own in zip((self.model, *self.trainers), saved, strict=True):
                part.load_state_dict(own)
        else:
            leanstep.load(self.folder / "saved", self.model, self.trainers)

    def compare(self):
        self._assert_close(self.model.rows(), self.twin.model.rows())
        if self.ema is not None:
            with self.ema.applied():
                self._assert_close(self.model.rows(), self.twin.average)

    def _assert_close(self, ours, expected):
        # Each step rounds the weights that it moves. Narrow state errs by a share of the movement.
        cell, moved = self.cell, expected != self.start
        rounding = torch.finfo(cell.dtype).eps * self.steps**0.5 * expected[moved].norm()
        share = {32: 1e-9 if cell.dtype is torch.float64 else 1e-5, 16: 0.005, 8: 0.05}[cell.bits]
        assert (ours - expected).norm() <= rounding + share * (expected - self.start).norm()


def walk(cell, folder):
    machine = Machine(cell, folder)
    moves = [*["step"] * (STEPS - 2), "reschedule", "flush", "save", "save", "resume", "compare"]
    random.Random(str(cell)).shuffle(moves)
    for move in ["step", *moves, "step", "compare"]:
        getattr(machine, move)()
    if machine.future is not None:
        machine.future.result()


def without_self_check(backend):
    """A Triton kernel that failed its check would hand its work to the portable back end."""
    if backend != "triton":
        return contextlib.nullcontext()
    return mock.patch("leanstep._backends.gpu.selfcheck.passes", return_value=True)


def run(cell, folder):
    with (
        mock.patch.dict(os.environ, LEANSTEP_BACKEND=cell.backend),
        mock.patch.object(state, "_SMALLEST_NARROWED", 0),  # These tables stand for big ones.
        mock.patch.object(step, "_SMALLEST_REPLAYED", 0),
        without_self_check(cell.backend),
        mock.patch.object(compiler, "compile_graph", interpret),
        mock.patch.object(compiler, "has_cpp_compiler", return_value=True),
    ):
        while refused := refusal(cell):  # The cell's other pairs still have to work.
            with pytest.raises(refused[0], match=refused[1]):
                walk(cell, folder)
            cell = refused[2]
        walk(cell, folder)


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_features_combine(cell, ranks, tmp_path):
    if cell.backend == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("These tables are in host memory, and Triton is not interpreting.")
    if cell.kind == "sharded":  # Both ranks get the whole batch, so their average is its gradient.
        ranks(2, run, cell, tmp_path)
    else:
        run(cell, tmp_path)
