"""File systems that fail or lack a feature, and files that no save wrote."""

import errno
import io
import json
import os
import pickle
import shutil
import stat
import zlib
from unittest import mock

import pytest
import torch
import xxhash
from torch import nn

import leanstep
from tests.checkpoint.test_whole import FORMAT_1, refuse
from tests.distributed.models import Model, assert_identical, position, weights

resource, fcntl = pytest.importorskip("resource"), pytest.importorskip("fcntl")


@pytest.mark.parametrize("call", [leanstep.save, leanstep.load])
def test_arguments_of_the_wrong_kind_are_named(tmp_path, call):
    model = torch.nn.Linear(2, 2)
    for arguments, message in [
        ((model, tmp_path), "path has the type Linear. The path comes first"),
        ((tmp_path, model, {}), "optimizer has the type dict"),
        ((tmp_path, model.state_dict()), "model has the type OrderedDict"),
    ]:
        with pytest.raises(TypeError, match=message):
            call(*arguments)
    assert not list(tmp_path.iterdir())


def fill_the_disk(path, limit):
    rank, ranks = position()
    table = leanstep.distributed.ShardedEmbedding(100_000, 8)
    leanstep.save(path / "old", table)
    torch.distributed.barrier()
    listed, saved = sorted(path.rglob("*")), table.full_weight()
    table.reset_parameters()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if rank == ranks - 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
        for name in ("old", "new"):
            with pytest.raises(OSError, match="File too large") as raised:
                leanstep.save(path / name, table)
            assert raised.value.errno == errno.EFBIG
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    leanstep.load(path / "old", table)
    assert_identical(table.full_weight(), saved)
    torch.distributed.barrier()
    assert sorted(path.rglob("*")) == listed


@pytest.mark.parametrize(("count", "limit"), [(1, 10), (1, 100_000), (2, 100_000)])
def test_a_full_disk_is_an_oserror_and_leaves_nothing_behind(ranks, tmp_path, count, limit):
    ranks(count, fill_the_disk, tmp_path, limit)


def failing_for_directories(number):
    fsync = os.fsync

    def picky(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))
        fsync(descriptor)

    return mock.patch.object(os, "fsync", picky)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
def test_a_file_system_needs_neither_locks_nor_synced_directories(tmp_path, number):
    model, other = Model("sparse"), Model("sparse", seed=1)
    refusal = OSError(number, os.strerror(number))
    with failing_for_directories(number), mock.patch.object(fcntl, "flock", side_effect=refusal):
        leanstep.save(tmp_path, other)
        leanstep.save(tmp_path, model)
        leanstep.load(tmp_path, other)
    assert_identical(weights(other), weights(model))
    assert len(os.listdir(tmp_path)) == 2


def test_a_failing_disk_is_not_taken_for_a_missing_feature(tmp_path):
    with failing_for_directories(errno.EIO), pytest.raises(OSError, match="Input/output"):
        leanstep.save(tmp_path, nn.Linear(1, 1))
    assert not os.listdir(tmp_path)


class MakesADirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def replace_listed(path, name, content):
    """Replace a file that the manifest lists, and make the manifest agree."""
    manifest = json.loads((path / "checkpoint.json").read_text())
    part = manifest["parts"][-1] if "parts" in manifest else manifest
    (path / part["directory"] / name).write_bytes(content)
    part["files"][name] = [len(content), zlib.crc32(content)]
    (path / "checkpoint.json").write_text(json.dumps(manifest))


def test_the_pickled_index_of_format_1_runs_no_code(tmp_path):
    path, proof = shutil.copytree(FORMAT_1, tmp_path / "copy"), tmp_path / "proof"
    replace_listed(path, ".metadata", pickle.dumps(MakesADirectory(proof)))
    refuse(path, ValueError, "mkdir, which no save does")
    assert not proof.exists()


def test_format_3_runs_no_code(tmp_path):
    path, proof = tmp_path / "saved", tmp_path / "proof"
    leanstep.save(path, Model("sharded"))
    replace_listed(path, ".metadata", pickle.dumps(MakesADirectory(proof)))
    leanstep.load(path, Model("sharded"))

    (file,) = path.glob("*/index.json")
    index, notes = json.loads(file.read_text()), io.BytesIO()
    torch.save({"extra": MakesADirectory(proof)}, notes)
    size = index["files"]["notes"] = (file.parent / "notes").write_bytes(notes.getvalue())
    index["notes"] = ["notes", 0, size, xxhash.xxh3_64_intdigest(notes.getvalue())]
    replace_listed(path, "index.json", json.dumps(index).encode())
    refuse(path, ValueError, "other than tensors and plain values")
    assert not proof.exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["files"].update({"../checkpoint.json": 1}),
        lambda index: index["tensors"]["model.head.bias"].update(dtype="load"),
        lambda index: index["tensors"]["model.head.bias"].update(blocks=[]),
        lambda index: index["tensors"]["model.head.bias"].update(shape=[2]),
        lambda index: index["tensors"]["model.head.bias"]["blocks"][0].__setitem__(5, 10**6),
        lambda index: index.update(notes=["rank-0.distcp", -1, 5, 0]),
        lambda index: index.update(tensors=None),
    ],
)
def test_an_index_that_no_save_wrote_is_refused(tmp_path, change):
    leanstep.save(tmp_path, Model("sharded"))
    index = json.loads(next(tmp_path.glob("*/index.json")).read_text())
    change(index)
    replace_listed(tmp_path, "index.json", json.dumps(index).encode())
    refuse(tmp_path, ValueError, "can't be understood")
