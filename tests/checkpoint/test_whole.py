"""Checkpoints: resuming anywhere, surviving a kill, and refusing what doesn't fit."""

import copy
import errno
import functools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

import leanstep
from leanstep import load, save
from leanstep._checkpoint import manifest, tensors, writer
from leanstep.distributed import ShardedEmbedding, _layout, parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, train, weights

BEFORE, AFTER = range(6), range(6, 12)

#: What `start(path, "AdamW", small_blocks=False)` saved on two ranks. It must always load.
FORMAT_1 = Path(models.__file__).parent / "data" / "format-1"


def start(path, name, *, kind="sharded", small_blocks=True):
    model = parallelize(Model(kind))
    optimizer = models.ours(name, model)
    train(model, optimizer, BEFORE)
    with mock.patch.object(tensors, "_LARGEST_BLOCK", 230 if small_blocks else 2**20):
        save(path, model, optimizer, extra={"step": len(BEFORE)})
    train(model, optimizer, AFTER)
    return weights(model)


def resume(path, name, kind="sharded"):
    model = parallelize(Model(kind, seed=5))
    optimizer = models.ours(name, model)
    optimizer.param_groups[0]["lr"] /= 2
    train(model, optimizer, range(3))  # The rows that this leaves behind must be forgotten.
    assert load(path, model, optimizer) == {"step": len(BEFORE)}
    train(model, optimizer, AFTER)
    return weights(model)


@pytest.mark.parametrize("name", models.OPTIONS)
def test_a_run_resumes_exactly_and_at_any_number_of_ranks(ranks, tmp_path, name):
    undisturbed, _ = ranks(2, start, tmp_path, name)
    assert_identical(ranks(2, resume, tmp_path, name)[0], undisturbed)
    wanted = models.expected(name, [*BEFORE, *AFTER])
    assert_close(ranks(3, resume, tmp_path, name)[2], wanted)
    assert_close(resume(tmp_path, name), wanted)
    assert_close(resume(tmp_path, name, "sparse"), wanted)


def test_replicas_load_into_shards(ranks, tmp_path):
    undisturbed = ranks(3, functools.partial(start, kind="sparse"), tmp_path, "AdamW")[0]
    assert_close(ranks(2, resume, tmp_path, "AdamW")[1], undisturbed)


def test_torchs_dense_optimizer_can_take_over_and_hand_back(ranks, tmp_path):
    undisturbed = ranks(3, start, tmp_path, "AdamW")[0]
    model, optimizer = models.reference("AdamW")
    extra = load(tmp_path, model, optimizer)
    save(tmp_path, model, optimizer, extra=extra)
    train(model, optimizer, AFTER)
    assert_close(weights(model), undisturbed)
    assert_close(ranks(2, resume, tmp_path, "AdamW")[0], undisturbed)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_torchs_own_loader_reads_the_rows_in_order(ranks, tmp_path):
    ranks(3, start, tmp_path, "AdamW")
    model = Model("dense", seed=5)
    dcp.load({"model": model.state_dict()}, checkpoint_id=next(tmp_path.glob("data-*")))
    assert_close(weights(model), models.expected("AdamW", BEFORE))


def use_torchs_checkpoint(path):
    table = ShardedEmbedding(10, 2)
    dcp.save({"weight": torch.zeros(5, 2), "_extra_state": torch.zeros(2)}, checkpoint_id=path)
    before = table.full_weight()
    for call, where in ((dcp.load, path), (dcp.save, path / "new")):
        with pytest.raises(dcp.CheckpointException, match="keep only one rank's rows"):
            call(table.state_dict(), checkpoint_id=where)
    torch.save(table.state_dict(), path / f"{dist.get_rank()}.pt")
    table.load_state_dict(torch.load(path / f"{dist.get_rank()}.pt", weights_only=True))
    assert_identical(table.full_weight(), before)


def test_torchs_own_save_and_load_refuse_shards(ranks, tmp_path):
    ranks(2, use_torchs_checkpoint, tmp_path)


def test_format_1_loads(ranks):
    wanted = models.expected("AdamW", [*BEFORE, *AFTER])
    assert_close(resume(FORMAT_1, "AdamW", "sparse"), wanted)
    assert_close(ranks(3, resume, FORMAT_1, "AdamW")[0], wanted)


def start_with_renamed_keys(path):
    model = Model("sharded")
    model.items = checkpoint_wrapper(model.items)
    model = parallelize(model)
    optimizer = models.ours("AdamW", model)
    train(model, optimizer, BEFORE)
    save(path, model, optimizer, extra={"step": len(BEFORE)})
    train(model, optimizer, range(2))
    load(path, model, optimizer)
    return model.module.items.full_weight()


def test_shards_are_found_under_renamed_keys(ranks, tmp_path):
    for found in ranks(2, start_with_renamed_keys, tmp_path):
        assert_close(found, models.expected("AdamW", BEFORE)["items.weight"])
    assert_close(resume(tmp_path, "AdamW"), models.expected("AdamW", [*BEFORE, *AFTER]))


def hide_shards(path):
    for change in (parametrizations.weight_norm, prune.identity):
        table = change(ShardedEmbedding(8, 3), "weight")
        for call in (parallelize, functools.partial(save, path)):
            with pytest.raises(ValueError, match="computed from other tensors"):
                call(table)
    table = ShardedEmbedding(8, 3)
    table.register_state_dict_post_hook(lambda _, s, *__: s.update(weight=s["weight"].half()))
    with pytest.raises(ValueError, match="drops or replaces the sharded 'weight'"):
        save(path, table)


def test_shards_that_would_pass_for_replicas_are_refused(ranks, tmp_path):
    ranks(2, hide_shards, tmp_path)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.tiny = ShardedEmbedding(2, 3, dtype=torch.bfloat16)
        self.twin = self.tiny
        self.frozen = ShardedEmbedding(0, 3).requires_grad_(False)
        self.norm = nn.BatchNorm1d(3)
        self.number = nn.Parameter(torch.rand(()))
        self.register_buffer("mask", torch.rand(5) > 0.5)
        self.register_buffer("empty", torch.zeros(3, 0))
        self.note = torch.rand(1).tolist()

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def make_assorted():
    model = Assorted()
    groups = [{"params": model.tiny.named_parameters()}, {"params": [("number", model.number)]}]
    return model, leanstep.optim.RowWiseAdam(groups)


def snapshot(model, optimizer):
    state = {k: v for k, v in model.state_dict().items() if not k.endswith("weight")}
    state = {k: v for k, v in state.items() if not k.endswith("._extra_state")}
    moments = [entry["rounding_seed"] for entry in optimizer.state.values() if len(entry) > 3]
    return state, model.tiny.full_weight(), model.number.detach(), moments


def save_assorted(path):
    model, optimizer = make_assorted()
    model.norm(
        model.tiny(torch.tensor([0, 1, 1])).float() + dist.get_rank()
    ).square().sum().backward()
    optimizer.step()
    model.number.data.fill_(3)
    save(path, torch.compile(model, backend="eager"), optimizer)
    return snapshot(model, optimizer)


def load_assorted(path):
    model, optimizer = make_assorted()
    load(path, model, optimizer)
    return snapshot(model, optimizer)


def test_every_kind_of_state_is_kept_and_buffers_are_rank_0s(ranks, tmp_path):
    saved = ranks(3, save_assorted, tmp_path)[0]
    for found in (*ranks(3, load_assorted, tmp_path), load_assorted(tmp_path)):
        assert_identical(found, saved)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def save_with_trouble(path, victim, owner, function, trouble, expected):
    model = parallelize(Model("sharded", seed=9))
    with (
        mock.patch.object(owner if dist.get_rank() == victim else mock.Mock(), function, trouble),
        pytest.raises(expected[0], match=expected[1]),
    ):
        save(path, model, models.ours("AdamW", model))


@pytest.mark.parametrize(
    ("victim", "owner", "function", "trouble"),
    [
        (1, _layout.RowSharding, "gather_blocks", die),
        (0, Path, "replace", die),
        (1, writer.Writer, "add", fill_the_disk),
    ],
)
def test_a_failed_save_leaves_the_previous_checkpoint(
    ranks, tmp_path, victim, owner, function, trouble
):
    undisturbed = start(tmp_path, "AdamW")
    (tmp_path / "data-of-the-user").mkdir()
    expected = (RuntimeError, "lost touch") if trouble is die else (OSError, "No space")
    arguments = (tmp_path, victim, owner, function, trouble, expected)
    ranks(2, save_with_trouble, *arguments, dying=[victim] if trouble is die else [])
    assert len(list(tmp_path.glob("data-*"))) == (3 if trouble is die else 2)
    assert_identical(resume(tmp_path, "AdamW"), undisturbed)
    start(tmp_path, "AdamW")
    assert len(list(tmp_path.glob("data-*"))) == 2
    assert (tmp_path / "data-of-the-user").is_dir()


def refuse(path, kind, message, change=None):
    model = Model("sharded", seed=5)
    optimizer = models.ours("AdamW", model)
    train(parallelize(model), optimizer, range(2))
    if change is not None:
        optimizer = change(model) or optimizer
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with pytest.raises(kind, match=f"{message}.*Nothing was changed"):
        load(path, model, optimizer)
    assert_identical(model.state_dict(), before[0])
    assert_identical(optimizer.state_dict()["state"], before[1]["state"])
    assert optimizer.state_dict()["param_groups"] == before[1]["param_groups"]


def truncate(file):
    file.write_bytes(file.read_bytes()[:-20])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def date_ahead(file):
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": manifest.FORMAT + 1}))


@pytest.mark.parametrize(
    ("pattern", "damage", "kind", "message"),
    [
        ("*/*.distcp", truncate, ValueError, "bytes, not the"),
        ("*/*.distcp", flip_a_bit, ValueError, "has changed"),
        ("*/*.distcp", Path.unlink, ValueError, "is missing"),
        ("*/.metadata", flip_a_bit, ValueError, "has changed"),
        ("checkpoint.json", truncate, ValueError, "can't be understood"),
        ("checkpoint.json", date_ahead, ValueError, "has format 4"),
        ("checkpoint.json", Path.unlink, FileNotFoundError, "no save to"),
    ],
)
def test_a_damaged_checkpoint_is_refused(ranks, tmp_path, pattern, damage, kind, message):
    path = shutil.copytree(FORMAT_1, tmp_path / "copy")
    damage(max(path.glob(pattern)))
    ranks(2, refuse, path, kind, message)


def more_rows(model):
    model.words = ShardedEmbedding(48, 4, dtype=torch.float64)


def another_dtype(model):
    model.head.bias = nn.Parameter(model.head.bias.long(), requires_grad=False)


def another_layer(model):
    model.more = nn.Linear(1, 1)


def no_bias(model):
    model.head.bias = None


def another_algorithm(model):
    return models.ours("Adam", model)


def fewer_parameters(model):
    return leanstep.optim.AdamW(model.head.parameters())


def more_groups(model):
    return leanstep.optim.AdamW([{"params": [p]} for p in model.parameters()])


def a_stranger(model):
    return leanstep.optim.AdamW([*model.parameters(), nn.Parameter(torch.zeros(7))])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (more_rows, r"shape \(47, 4\).*shape \(48, 4\)"),
        (another_dtype, "torch.float64, but .*torch.int64"),
        (another_layer, r"the checkpoint lacks \['more.bias', 'more.weight'\]"),
        (no_bias, r"the model lacks \['head.bias'\]"),
        (another_algorithm, "state of AdamW, not Adam"),
        (fewer_parameters, r"group 0 lacks \['items.weight'"),
        (more_groups, "1 parameter groups, and the optimizer 4"),
        (a_stranger, "not in the model"),
    ],
)
def test_a_mismatched_checkpoint_is_refused(ranks, change, message):
    ranks(2, refuse, FORMAT_1, ValueError, message, change)


def test_a_missing_optimizer_is_refused(tmp_path):
    save(tmp_path, Model("sharded"))
    refuse(tmp_path, ValueError, "saved without an optimizer")


def save_badly(path):
    rank, model = dist.get_rank(), Model("sharded")
    with pytest.raises(TypeError, match="couldn't read back"):
        save(path, model, extra=model if rank else None)
    with pytest.raises(ValueError, match="must save the same model and optimizer"):
        save(path, model, models.ours("AdamW", model) if rank else None)
    with pytest.raises(ValueError, match="no memory of its own"):
        save(path, ShardedEmbedding(4, 2, device="meta"))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    train(model, optimizer, range(1))
    with pytest.raises(ValueError, match="'momentum_buffer' of the sharded items"):
        save(path, model, optimizer)
    assert not path.exists()
    with pytest.raises(FileNotFoundError, match="all ranks share"):
        save(path / str(rank), model)


def test_a_bad_save_is_refused_on_every_rank(ranks, tmp_path):
    ranks(2, save_badly, tmp_path / "new")


def test_save_replaces_nothing_but_a_checkpoint(tmp_path):
    (tmp_path / "checkpoint.json").write_text("someone else's")
    with pytest.raises(ValueError, match="won't be replaced"):
        save(tmp_path, Model("sharded"))
    with pytest.raises(NotADirectoryError, match="is a file"):
        save(tmp_path / "checkpoint.json", Model("sharded"))
