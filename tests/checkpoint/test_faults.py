"""A chain survives a save that dies or fails, and one that has been tampered with is refused."""

import contextlib
import errno
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

import leanstep
from leanstep._checkpoint import compaction, writer
from tests.checkpoint.runs import Model, Run, parts, weights
from tests.checkpoint.test_files import replace_listed
from tests.checkpoint.test_whole import flip_a_bit, truncate
from tests.distributed.models import assert_close, assert_identical, position

#: Every way in which a save changes the disk.
WRITES = [(writer.Writer, "add"), (os, "fsync"), (Path, "replace"), (os, "unlink"), (os, "rmdir")]


@contextlib.contextmanager
def before_each_write(action):
    def preceded(function):
        return lambda *arguments, **options: (action(), function(*arguments, **options))[1]

    with contextlib.ExitStack() as stack:
        for owner, name in WRITES:
            stack.enter_context(mock.patch.object(owner, name, preceded(getattr(owner, name))))
        yield


@pytest.mark.parametrize("compacts", [False, True])
def test_a_save_that_stops_at_any_write_leaves_the_old_or_the_new(tmp_path, compacts):
    path, copies = tmp_path / "live", []
    run = Run().save(path, 2)
    wanted = {run.step: run.weights(), run.train().step: run.weights()}
    with (
        before_each_write(
            lambda: copies.append(shutil.copytree(path, tmp_path / str(len(copies))))
        ),
        mock.patch.object(compaction, "has_room", return_value=not compacts),
    ):
        run.save(path, steps=0)
    steps = []
    for copy in copies:
        steps.append(leanstep.load(copy, model := Model(seed=5)))
        assert_close(weights(model), wanted[steps[-1]])
        leanstep.save(copy, model)
        assert len(list(copy.iterdir())) == 2
    assert steps == sorted(steps)
    assert set(steps) == set(wanted)


def fail_at_each_write(path):
    run, (rank, ranks) = Run("sharded").save(path, 2), position()
    for failing in range(1, 100):
        full = [None] * (failing - 1) + [OSError(errno.ENOSPC, "No space left")] + [None] * 99
        try:
            with before_each_write(mock.Mock(side_effect=full if rank == ranks - 1 else None)):
                run.save(path, steps=1)
        except OSError:
            if failing % 3 == 0:
                run.save(path, steps=1)
                assert_close(Run("sharded", seed=5).load(path).weights(), run.weights())
        else:
            return failing


@pytest.mark.parametrize("count", [1, 2])
def test_a_failed_save_loses_no_change(ranks, tmp_path, count):
    assert ranks(count, fail_at_each_write, tmp_path)[0] > 5
    assert len(list(tmp_path.iterdir())) == 1 + len(parts(tmp_path))


def test_a_signal_handler_may_save_during_a_save(tmp_path):
    run, raised = Run().save(tmp_path), []

    def interrupt():
        if not raised:
            raised.append(signal.raise_signal(signal.SIGTERM))

    before = signal.signal(signal.SIGTERM, lambda *_: run.save(tmp_path, steps=0))
    try:
        with before_each_write(interrupt):
            run.save(tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(parts(tmp_path)) == 3
    assert_close(Run(seed=5).load(tmp_path).weights(), run.weights())


def edit_manifest(path, edit):
    manifest = json.loads((path / "checkpoint.json").read_text())
    edit(manifest["parts"])
    (path / "checkpoint.json").write_text(json.dumps(manifest))


def swap_directories(path, _):
    first, second = parts(path)[1:3]
    first.rename(path / "aside"), second.rename(first), (path / "aside").rename(second)


def take_a_foreign_directory(path, other):
    shutil.rmtree(parts(path)[2])
    shutil.copytree(parts(other)[2], parts(path)[2])


def list_a_foreign_increment(path, other):
    shutil.copytree(parts(other)[2], path / parts(other)[2].name)
    theirs = json.loads((other / "checkpoint.json").read_text())["parts"][2]
    edit_manifest(path, lambda listed: listed.__setitem__(2, theirs))


def forge_a_formula(operation):
    def forge(path, _):
        index = json.loads((parts(path)[-1] / "index.json").read_text())
        index["schedules"][0][0]["operations"][-1] = operation
        replace_listed(path, "index.json", json.dumps(index).encode())

    return forge


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, _: shutil.rmtree(parts(path)[1]), "is missing"),
        (lambda path, _: (parts(path)[2] / "rank-0.distcp").unlink(), "is missing"),
        (lambda path, _: truncate(parts(path)[1] / "rank-0.distcp"), "bytes, not the"),
        (lambda path, _: flip_a_bit(parts(path)[1] / "rank-0.distcp"), "has changed"),
        (lambda path, _: flip_a_bit(parts(path)[2] / "index.json"), "has changed"),
        (lambda path, _: edit_manifest(path, lambda listed: listed.pop(1)), "out of place"),
        (lambda path, _: edit_manifest(path, lambda listed: listed.pop(0)), "out of place"),
        (lambda path, _: edit_manifest(path, lambda p: p.insert(1, p.pop(2))), "out of place"),
        (swap_directories, "has changed|bytes, not the"),
        (take_a_foreign_directory, "has changed|bytes, not the"),
        (list_a_foreign_increment, "out of place"),
        (forge_a_formula(["print", 0]), "can't be understood"),
        (forge_a_formula(["tensor", 3]), "can't be understood"),
        (forge_a_formula(["add", 0, 10**6]), "can't be understood"),
        (forge_a_formula(["constant", "print(1)"]), "can't be understood"),
    ],
)
def test_a_broken_chain_is_refused_before_anything_is_overwritten(tmp_path, damage, message):
    path, other = tmp_path / "ours", tmp_path / "theirs"
    Run().save(path, 4, steps=1), Run(seed=1).save(other, 3, steps=1)
    damage(path, other)
    run, twin = Run(seed=5).train(), Run(seed=5).train()
    with pytest.raises(ValueError, match=f"({message}).*Nothing was changed"):
        run.load(path)
    assert_identical(run.train().weights(), twin.train().weights())


def test_a_save_doesnt_build_on_a_chain_that_has_lost_a_part(tmp_path):
    run = Run().save(tmp_path, 3)
    shutil.rmtree(parts(tmp_path)[1])
    run.save(tmp_path)
    assert_close(Run(seed=5).load(tmp_path).weights(), run.weights())


def test_two_histories_are_never_spliced(tmp_path):
    path, older = tmp_path / "live", tmp_path / "older"
    first, served = Run().save(path, 2), Model(seed=5)
    shutil.copytree(path, older)
    first.save(path, 2)
    second = Run(seed=6).load(older)
    second.step += 100
    for run, where in [(second, path), (second, path), (first, path), (first, older)] * 2:
        run.save(where)
        leanstep.load(where, served)
        assert_close(weights(served), run.weights())
        assert_close(Run(seed=7).load(where).weights(), run.weights())


def test_a_path_that_is_rolled_back_gets_a_new_base(tmp_path):
    path, older = tmp_path / "live", tmp_path / "older"
    run, served = Run().save(path, 2), Model(seed=5)
    shutil.copytree(path, older)
    wanted = run.weights()
    run.save(path)
    leanstep.load(path, served)
    shutil.rmtree(path), older.rename(path)
    leanstep.load(path, served)
    assert_close(weights(served), wanted)
    run.save(path)
    assert len(parts(path)) == 1
