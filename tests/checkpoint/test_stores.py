"""Checkpoints in a directory, in memory and on S3: versions, races and failed requests."""

import contextlib
import itertools
import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep._checkpoint import claim, compaction, index, manifest, reader, tensors
from leanstep._checkpoint.location import locate
from leanstep.distributed import _group
from tests.checkpoint import s3
from tests.checkpoint.runs import Model, Run, weights
from tests.distributed.models import assert_close, assert_identical


@pytest.fixture(scope="module")
def server():
    pytest.importorskip("moto"), pytest.importorskip("s3fs")
    with s3.Server().running() as running:
        yield running


@pytest.fixture(params=["file", "memory", "s3"])
def url(request, tmp_path):
    if request.param == "s3":
        request.getfixturevalue("server")
    root = {"file": f"file://{tmp_path}", "memory": "memory://bucket", "s3": s3.BUCKET}
    return f"{root[request.param]}/{secrets.token_hex(4)}/run [1]"


on_s3 = pytest.mark.parametrize("url", ["s3"], indirect=True)
off_s3 = pytest.mark.parametrize("url", ["file", "memory"], indirect=True)


def entries(url):
    store, key = fsspec.url_to_fs(url)
    store.invalidate_cache()
    return sorted(map(os.path.basename, store.ls(key, detail=False)))


def save(url, run, **options):
    leanstep.save(url, run.model, run.optimizer, extra=run.step, incremental=True, **options)


def number(value):
    """Return a model whose every weight is `value`."""
    return nn.Embedding.from_pretrained(torch.full((50, 3), float(value)))


def loaded_number(url, **options):
    leanstep.load(url, model := number(-1), **options)
    return model.weight.unique().item()


def test_a_run_is_followed_and_resumed(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, served = Run(), Model(seed=5)
    with pytest.raises(FileNotFoundError, match="no save to"):
        leanstep.load(url, served)
    for _ in range(3):
        run.save(url)
        assert leanstep.load(url, served) == run.step
        assert_close(weights(served), run.weights())
    assert len(entries(url)) == 4
    assert_close(Run(seed=5).load(url).train().weights(), Run("dense").train(12).weights())
    leanstep.save(url, served)
    assert len(entries(url)) == 2
    assert len(os.listdir()) == url.startswith("file")


@pytest.mark.parametrize("url", [Path("gs://bucket/run"), "simplecache::memory://a/b"])
def test_a_mangled_or_chained_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (leanstep.save, leanstep.load):
        with pytest.raises(ValueError, match="is a URL"):
            call(url, nn.Linear(1, 1))
    assert not os.listdir()


def test_a_copy_without_hidden_files_loads(tmp_path):
    run = Run().save(tmp_path / "a", 2)
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns(".*"))
    assert_close(Run(seed=5).load(tmp_path / "b").weights(), run.weights())


def test_any_dtype_and_layout_is_kept_and_left_as_it_was(tmp_path):
    def build():
        model, numbers = nn.Module(), torch.randn(700, 900)
        kinds = [numbers.T, numbers[5:, 3], numbers[:1, 3], numbers[0, 0], numbers[:0], numbers > 0]
        kinds += [numbers.cfloat().mul(1j).conj(), numbers.bfloat16(), numbers.to(torch.uint16)]
        for number, tensor in enumerate(kinds):
            model.register_buffer(f"b{number}", tensor)
        return model

    model, other = build(), build()
    leanstep.save(tmp_path, model)
    leanstep.load(tmp_path, other)
    assert all(map(torch.equal, other.buffers(), model.buffers()))
    assert all(buffer.untyped_storage().resizable() for buffer in model.buffers())


def test_names_are_only_text(tmp_path):
    def build():
        names = [
            str(tmp_path / "outside"),
            "a/b",
            "C:\\c",
            "*",
            "\0\n",
            "\udc80é",
            "x" * 300,
            "_orig_mod",
        ]
        names = [name.replace(".", "") for name in names]
        return nn.ModuleDict({name: nn.Embedding(500, 4, sparse=True) for name in names})

    model, other = build(), build()
    for _ in range(2):
        leanstep.save(tmp_path / "run", model, incremental=True)
    leanstep.load(tmp_path / "run", other)
    assert_identical(other.state_dict(), model.state_dict())
    files = {file.name for file in tmp_path.rglob("*") if file.is_file()}
    assert files == {"checkpoint.json", "index.json", ".metadata", "rank-0.distcp"}


@off_s3
def test_damage_to_any_byte_is_found_before_anything_is_overwritten(url):
    leanstep.save(url, number(1))
    store, key = fsspec.url_to_fs(url)
    (file,) = (name for name in store.find(key) if name.endswith(".distcp"))
    content, model = store.cat_file(file), number(2)
    for at in range(0, len(content), 61):
        store.pipe_file(file, content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with pytest.raises(ValueError, match="has changed"):
            leanstep.load(url, model)
    assert model.weight.unique().item() == 2


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.integers(0, 5)), max_size=7))
def test_the_last_saves_are_kept_and_a_run_rolls_back(moves):
    url, run, kept, served = f"memory://{secrets.token_hex(4)}", Run(), [], Model(seed=5)
    for keep, grows, back in moves:
        with mock.patch.object(compaction, "has_room", return_value=grows):
            save(url, run.train(2), keep=keep)
        kept = [(run.step, run.weights()), *kept][:keep]
        for k, (step, wanted) in enumerate(kept):
            assert leanstep.load(url, served, back=k) == step
            assert_close(weights(served), wanted)
        with pytest.raises(ValueError, match=f"keeps {len(kept)}"):
            leanstep.load(url, served, back=len(kept))
        if back < len(kept):
            run.step = leanstep.load(url, run.model, run.optimizer, back=back)
    assert_close(run.weights(), Run("dense").train(run.step).weights())


def test_kept_saves_share_their_parts_and_others_are_removed(url):
    run = Run()
    for grows, parts in [(True, 1), (True, 2), (True, 3), (False, 4), (True, 2)]:
        with mock.patch.object(compaction, "has_room", return_value=grows):
            save(url, run.train(1), keep=2)
        assert len(entries(url)) == 1 + parts


@pytest.mark.parametrize("value", [-1, 1.0, True, None, "2"])
def test_keep_and_back_are_counts(tmp_path, value):
    with pytest.raises(ValueError, match="keep="):
        leanstep.save(tmp_path, number(1), keep=value)
    with pytest.raises(ValueError, match="back="):
        leanstep.load(tmp_path, number(1), back=value)


@contextlib.contextmanager
def once_before(owner, name, action, call=0):
    function, calls = getattr(owner, name), itertools.count()

    def preceded(*arguments, **options):
        if next(calls) == call:
            action()
        return function(*arguments, **options)

    with mock.patch.object(owner, name, preceded):
        yield


@pytest.mark.parametrize(
    "moment", [(index, "open_part"), (index.Part, "verify"), (tensors, "fill")], ids=lambda m: m[1]
)
@pytest.mark.parametrize(
    ("url", "open_files"), [("file", 9), ("file", 0), ("s3", 9)], indirect=["url"]
)
def test_a_load_during_a_save_gets_one_whole_save(url, moment, open_files):
    leanstep.save(url, number(1))
    with (
        mock.patch.object(reader, "_MOST_OPEN_FILES", open_files),
        once_before(*moment, lambda: leanstep.save(url, number(2))),
    ):
        assert loaded_number(url) == (1 if moment[1] == "fill" else 2)


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_file_that_goes_while_it_is_copied_in_crashes_nothing(tmp_path, is_replaced):
    """That is what a save on another NFS host does to an open file."""
    run, resumed = Run().save(tmp_path, 2).train(), Run(seed=5)

    def lose_the_files():
        for file in tmp_path.glob("*/*.distcp"):
            os.truncate(file, 0)
        if is_replaced:
            run.save(tmp_path, steps=0)

    with once_before(tensors, "fill", lose_the_files, call=1):
        if is_replaced:
            assert_close(resumed.load(tmp_path).train().weights(), run.train().weights())
        else:
            with pytest.raises(OSError, match=r"(?s)cut short.*partly loaded"):
                resumed.load(tmp_path)


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    leanstep.save("~/run", number(1))
    assert loaded_number(tmp_path / "home" / "run") == loaded_number("~/run") == 1


def test_a_new_directory_and_its_parents_are_synced(tmp_path):
    synced = set()
    with mock.patch.object(os, "fsync", lambda file: synced.add(os.fstat(file).st_ino)):
        leanstep.save(tmp_path / "a" / "b", number(1))
    assert synced == {entry.stat().st_ino for entry in (tmp_path, *tmp_path.rglob("*"))}


@off_s3
@pytest.mark.parametrize("moment", ["new_part", "publish"])
def test_a_save_in_the_middle_of_another_loses_neither(url, moment):
    run = Run().save(url, 2)
    with once_before(manifest, moment, lambda: leanstep.save(url, number(7))):
        save(url, run.train(), keep=2)
    assert_close(Run(seed=5).load(url).weights(), run.weights())
    assert loaded_number(url, back=1) == 7
    assert len(entries(url)) == 5


@off_s3
def test_a_save_waits_for_another_that_is_publishing_but_not_for_ever(url):
    leanstep.save(url, number(1))
    with contextlib.ExitStack() as rival:

        def let_the_rival_finish(_):
            rival.close()
            leanstep.save(url, number(2), keep=3)

        rival.enter_context(claim.alone(locate("save", url)))
        with mock.patch.object(claim, "time", wraps=time) as clock:
            clock.sleep = let_the_rival_finish
            leanstep.save(url, number(3), keep=3)
    assert [loaded_number(url, back=k) for k in range(3)] == [3, 2, 1]
    with claim.alone(locate("save", url)), mock.patch.object(claim, "_PATIENCE", -1):
        leanstep.save(url, number(4))


def save_and_load_alone(path, keep):
    with _group.using(torch.distributed.new_subgroups(1)[0]):
        for turn in range(10):
            leanstep.save(path, number(turn), keep=keep)
            assert 0 <= loaded_number(path) < 10


@pytest.mark.parametrize("keep", [1, 20])
def test_two_processes_save_to_one_path_and_load_from_it(ranks, tmp_path, keep):
    ranks(2, save_and_load_alone, tmp_path, keep)
    assert 0 <= loaded_number(tmp_path, back=keep - 1) < 10
    leanstep.save(tmp_path, number(0))
    assert len(os.listdir(tmp_path)) == 2


def test_leftovers_go_once_their_claim_has_lapsed(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    now, token = int(time.time()), "0" * 16
    for name, holds in [
        (f"saving-{now}-00000000-1-{token}", True),
        (f"saving-{now - 3600}-00000000-1-{token}", False),
        (f"saving-{now}-{claim.host()}-{os.getppid()}-{token}", True),
        (f"saving-{now}-{claim.host()}-{ended.pid}-{token}", False),
    ]:
        (tmp_path / name).touch()
        (leftover := tmp_path / f"data-{token}").mkdir(exist_ok=True)
        leanstep.save(tmp_path, number(1))
        assert (tmp_path / name).exists() == leftover.exists() == holds
        (tmp_path / name).unlink(missing_ok=True)


def test_a_save_whose_claim_was_overrun_publishes_nothing(tmp_path):
    run = Run().save(tmp_path, 2)

    def overrun():
        with mock.patch.object(claim, "_LAPSE", -1):
            leanstep.save(tmp_path, number(7))

    with once_before(manifest, "publish", overrun), pytest.raises(FileNotFoundError):
        run.save(tmp_path)
    assert loaded_number(tmp_path) == 7


@contextlib.contextmanager
def spoiling(server, fate, chosen):
    """Give a fate to the requests whose numbers are chosen, and list those."""
    numbers, spoiled = itertools.count(), []

    def decide(method, path):
        if fate == "unconfirmed" and method in ("GET", "HEAD"):  # That is no more than refused.
            return None
        if next(numbers) in chosen:
            spoiled.append(path)
            return fate
        return None

    with mock.patch.object(server, "fate", decide):
        yield spoiled


@on_s3
@pytest.mark.parametrize(("fate", "grows"), [("refused", False), ("unconfirmed", True)])
def test_any_failed_request_leaves_the_old_save_or_the_new(url, server, fate, grows):
    run, served = Run().save(url), Model(seed=5)
    wanted = {run.step: run.weights()}
    for failing in itertools.count():
        wanted[run.step] = run.train(1).weights()
        with (
            spoiling(server, fate, [failing]) as spoiled,
            mock.patch.object(compaction, "has_room", return_value=grows),
            contextlib.suppress(OSError),
        ):
            save(url, run)
            wanted = {run.step: wanted[run.step]}
        step = leanstep.load(url, served)
        assert_close(weights(served), wanted[step])
        if not spoiled:
            break
    assert failing > 5
    assert len(entries(url)) == 1 + len(manifest.read(locate("load", url))[0])


@on_s3
def test_a_failed_request_is_never_taken_for_a_missing_checkpoint(url, server):
    leanstep.save(url, number(1))
    for failing in itertools.count():
        model = number(2)
        with spoiling(server, "refused", [failing]) as spoiled:
            try:
                leanstep.load(url, model)
                wanted = 1
            except OSError as error:
                wanted = None if isinstance(error, FileNotFoundError) else 2
        assert model.weight.unique().item() == wanted
        if not spoiled:
            break


@on_s3
def test_repeated_requests_change_nothing(url, server):
    model, other = nn.Embedding(2**16, 48), nn.Embedding(2**16, 48)  # That is a multipart upload.
    with spoiling(server, "repeated", range(1000)):
        run = Run().save(url, 2)
        assert_close(Run(seed=5).load(url).weights(), run.weights())
        leanstep.save(url, model)
        leanstep.load(url, other)
    assert_identical(other.weight, model.weight)


def save_shards(url, endpoint):
    with s3.pointed_at(endpoint):
        run = Run("sharded").save(url, 2)
        with once_before(tensors, "fill", lambda: leanstep.save(url, number(1))):
            assert_close(Run("sharded", seed=5).load(url).weights(), run.weights())


@on_s3
def test_ranks_share_a_bucket_and_outlast_a_save_that_tidies(ranks, url, server):
    ranks(2, save_shards, url, server.endpoint)
