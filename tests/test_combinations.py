"""Every pair of features is used together in some run, which is held against a dense twin."""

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
from torch import nn

import leanstep
from leanstep import distributed, optim
from leanstep._tables import state, step
from leanstep._torch import compiler
from leanstep.nn import DynamicEmbedding, EmbeddingCollection
from tests.optimizers import EVERY_OPTIMIZER, LAZY, Config
from tests.trace.conftest import interpret

ROWS, WIDTH, STEPS = 32, 16, 8

KINDS = ["plain", "bag", "collection", "dynamic", "on disk", "sharded"]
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


class Cell(NamedTuple):
    optimizer: Config
    kind: str
    dtype: torch.dtype
    clipping: str
    checkpoint: str
    bits: int
    backend: str
    trace: str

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


CELLS = list(
    covering(
        OPTIMIZERS,
        KINDS,
        [torch.float32, torch.float64, torch.bfloat16, torch.float16],
        list(CLIPPING),
        ["unsaved", "state dict", "whole", "incremental"],
        [32, 16, 8],
        ["cpu", "portable", "triton"],
        ["eager", "recorded", "symbolic"],
    )
)


def refusal(cell):
    """Return the first error that a cell must raise, its words, and the cell without that cause."""
    traced = cell.trace != "eager"
    if cell.bits != 32 and cell.optimizer.cls is optim.RowWiseAdagrad:
        return TypeError, "state_bits", cell._replace(bits=32)
    if traced and cell.kind in ("dynamic", "on disk", "sharded"):
        return RuntimeError, "Embedding: .* be traced", cell._replace(trace="eager")
    if cell.clipping == "torch's norm" and traced:
        return RuntimeError, "leanstep.optim.clip_grad_norm_", cell._replace(clipping="norm")
    return None


class Model(nn.Module):
    """Takes `(batch, 2)` ids, and gives the sum of their two rows, whatever its kind of table."""

    def __init__(self, kind, dtype, folder=None):
        super().__init__()
        self.kind, shapes = kind, {"low": (ROWS // 2, WIDTH), "high": (ROWS // 2, WIDTH)}
        self.table = {
            "plain": lambda: nn.Embedding(ROWS, WIDTH, sparse=True),
            "bag": lambda: nn.EmbeddingBag(ROWS, WIDTH, mode="sum", sparse=True),
            "collection": lambda: EmbeddingCollection(shapes),
            "dynamic": lambda: DynamicEmbedding(WIDTH, seed=0, dtype=dtype),
            "on disk": lambda: DynamicEmbedding(WIDTH, seed=0, dtype=dtype, directory=folder),
            "sharded": lambda: distributed.ShardedEmbedding(ROWS, WIDTH),
        }[kind]().to(dtype)

    def forward(self, ids):
        if self.kind == "collection":
            return self.table(ids % (ROWS // 2)).view(-1, 2, WIDTH).sum(1)
        return self.table(ids) if self.kind == "bag" else self.table(ids).sum(1)

    @torch.no_grad()
    def fill(self, rows):
        if self.kind in ("dynamic", "on disk"):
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


def train_twin(cell, start, batches):
    """Torch's dense optimizer. A lazy rule has none, so it is our own, on a plain table."""
    lazy = any(cell.optimizer.cls is config.cls for config in LAZY)
    twin = Model("plain", torch.float64).fill(start)
    twin.table.sparse = lazy
    opt = (cell.optimizer if lazy else cell.optimizer.twin)(twin.parameters())
    clip = CLIPPING[cell.clipping]
    if not lazy and cell.clipping != "unclipped":
        by_value = cell.clipping == "value"
        clip = (
            (lambda p: nn.utils.clip_grad_value_(p, 0.2)) if by_value else CLIPPING["torch's norm"]
        )
    step = stepper(twin, opt, clip)
    for batch in batches:
        step(*batch)
    return twin.rows()


def train(cell, start, batches, folder):
    """Halfway through, carry on from the checkpoint in a new model."""

    def build(name):
        model = Model(cell.kind, cell.dtype, folder / name)
        options = {} if cell.bits == 32 else {"state_bits": cell.bits}
        return model, cell.optimizer(model.parameters(), **options)

    model, opt = build("first")
    step = stepper(model.fill(start), opt, CLIPPING[cell.clipping], cell.trace)
    for count, batch in enumerate(batches, 1):
        step(*batch)
        if cell.checkpoint in ("whole", "incremental") and count in (2, 3, 5):
            leanstep.save(
                folder / "saved", model, opt, incremental=cell.checkpoint == "incremental"
            )
        if cell.checkpoint != "unsaved" and count == 5:
            torch.save((model.state_dict(), opt.state_dict()), file := io.BytesIO())
            model, opt = build("second")
            if cell.checkpoint == "state dict":
                saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                model.load_state_dict(saved[0]), opt.load_state_dict(saved[1])
            else:
                leanstep.load(folder / "saved", model, opt)
            step = stepper(model, opt, CLIPPING[cell.clipping], cell.trace)
    return model.rows()


def without_self_check(backend):
    """A Triton kernel that failed its check would hand its work to the portable back end."""
    if backend != "triton":
        return contextlib.nullcontext()
    return mock.patch("leanstep._backends.gpu.selfcheck.passes", return_value=True)


def run(cell, folder):
    generator = torch.Generator().manual_seed(0)
    start = (torch.randn(ROWS, WIDTH, generator=generator) / 8).to(cell.dtype).double()
    ids = torch.randint(12, (STEPS, 6, 2), generator=generator) + torch.tensor([0, ROWS // 2])
    targets = torch.randn(STEPS, 6, WIDTH, generator=generator, dtype=torch.float64)
    batches = list(zip(ids, targets, strict=True))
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
                train(cell, start, batches, Path(tempfile.mkdtemp(dir=folder)))
            cell = refused[2]
        ours = train(cell, start, batches, folder)
    expected = train_twin(cell, start, batches)
    # Each step rounds the weights that it moves. Narrow state errs by a share of the movement.
    rounding = torch.finfo(cell.dtype).eps * STEPS**0.5 * expected[expected != start].norm()
    share = {32: 1e-9 if cell.dtype is torch.float64 else 1e-5, 16: 0.005, 8: 0.05}[cell.bits]
    assert (ours - expected).norm() < rounding + share * (expected - start).norm()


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
