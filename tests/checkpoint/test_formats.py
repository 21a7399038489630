"""The saved samples of each format, which stand for users' checkpoints. They must always load."""

import functools
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import leanstep
from leanstep._checkpoint import compaction
from leanstep.distributed import ShardedDynamicEmbedding, ShardedEmbedding
from tests.checkpoint.runs import Run, parts
from tests.checkpoint.test_whole import FORMAT_1, resume
from tests.distributed.models import assert_close, randn

#: What `save_sample` wrote on two ranks.
FORMAT_2 = Path(__file__).parent / "data" / "format-2"

#: Likewise, with `keep=2`.
FORMAT_3 = FORMAT_2.with_name("format-3")


class Sample(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.table = ShardedEmbedding.from_pretrained(randn(150, 2, seed=0), freeze=False)
        self.stream = ShardedDynamicEmbedding(
            2, min_count=2, max_idle=7, seed=seed, dtype=torch.float64
        )
        self.head = nn.Parameter(randn(2, seed=1))

    def forward(self, ids):
        return (self.table(ids % 150) + self.stream(ids % 200)) @ self.head


def start(seed=0):
    """One table's idle steps have a closed form, and the other's are replayed."""
    run = Run(model=Sample(seed))
    closed = {"params": [run.module.table.weight, run.module.head], "decoupled_weight_decay": True}
    groups = [closed, {"params": [run.module.stream.weight]}]
    run.optimizer = leanstep.optim.Adam(groups, lr=0.05, weight_decay=0.1)
    run.model(torch.arange(120).repeat(2))
    return run


def save_sample(path):
    with mock.patch.object(compaction, "has_room", return_value=True):
        run = start()
        for _ in range(3):
            run.train(2)
            leanstep.save(path, run.model, run.optimizer, extra=run.step, incremental=True, keep=2)


def contents(run):
    with torch.no_grad():
        return run.module(torch.arange(600)), run.module.stream.ids()


@pytest.mark.parametrize("sample", [FORMAT_2, FORMAT_3], ids=["2", "3"])
def test_a_saved_chain_loads_and_is_resumed(sample, tmp_path):
    path = shutil.copytree(sample, tmp_path / "copy")
    assert len(parts(path)) == 3
    run, wanted = start(seed=None).load(path), start().train(6)
    assert_close(contents(run), contents(wanted))
    run.train()
    with mock.patch.object(compaction, "has_room", return_value=True):
        leanstep.save(path, run.model, run.optimizer, extra=run.step, incremental=True, keep=2)
    assert len(parts(path)) == 4
    leanstep.load(path, (old := start(seed=None)).model, back=1)
    assert_close(contents(old), contents(wanted))
    assert_close(contents(start(seed=None).load(path)), contents(wanted.train()))


def test_format_3_has_an_earlier_save(tmp_path):
    path = shutil.copytree(FORMAT_3, tmp_path / "copy")
    run = start(seed=None)
    assert leanstep.load(path, run.model, back=1) == 4
    assert_close(contents(run), contents(start().train(4)))


def test_format_1_is_kept_behind_a_newer_save(tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    wanted = resume(path, "AdamW")
    leanstep.save(path, nn.Linear(1, 1), keep=2)
    with mock.patch("tests.checkpoint.test_whole.load", functools.partial(leanstep.load, back=1)):
        assert_close(resume(path, "AdamW"), wanted)
