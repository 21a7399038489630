"""Tables in files."""

import copy
import ctypes
import errno
import gc
import mmap
import os
import shutil
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

import leanstep
from leanstep import optim
from leanstep._history.layout import LONGEST_PANEL
from leanstep._tables import cohort
from leanstep.nn import DynamicEmbedding
from tests import insides
from tests.dynamic.helpers import IDS, Reference, read, step, stream, table_of, train_both
from tests.optimizers import Config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="`directory` needs Linux")

ADAMW = Config(optim.AdamW, {"lr": 0.05, "weight_decay": 0.1})


def sizes(directory):
    return {file.name.partition("-")[0]: file.stat().st_size for file in directory.iterdir()}


def disk_full_after(allocations):
    allowed = [os.posix_fallocate] * allocations

    def allocate(*arguments):
        if not allowed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        allowed.pop()(*arguments)

    return mock.patch.object(os, "posix_fallocate", allocate)


def test_training_in_files_equals_dense(tmp_path):
    table = table_of(directory=str(tmp_path / "new" / "rows"), max_rows=120)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin, max_rows=120)
    train_both(table, optimizer, reference, stream(20))
    table.prefetch(IDS)
    table._index.directory._reads[-1].result()
    table.load_state_dict(table.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    train_both(table, optimizer, reference, stream(30, start=20))
    names = ("weight", "exp_avg", "exp_avg_sq")
    gc.collect()
    assert len(os.listdir(tmp_path / "new" / "rows")) == 3
    assert sizes(tmp_path / "new" / "rows") == dict.fromkeys(names, table.weight.nbytes)

    twin = copy.deepcopy((table, optimizer))  # It lives in memory.
    step(*twin, IDS[:100])
    reference.check(table)
    step(table.float(), optimizer, IDS[:5])
    gc.collect()
    assert sizes(tmp_path / "new" / "rows") == dict.fromkeys(names, table.weight.nbytes)


def test_a_directory_has_one_table_and_nothing_else(tmp_path):
    table = table_of(directory=tmp_path)
    expected, files = table(IDS).detach(), sizes(tmp_path)
    with pytest.raises(OSError, match="Another dynamic table"):
        table_of(directory=tmp_path)
    assert sizes(tmp_path) == files
    assert torch.equal(read(table, IDS), expected)
    del table
    assert not sizes(tmp_path)

    (tmp_path / "weight-left.leanstep-rows").write_text("by a process that was killed")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes"):
        table_of(directory=tmp_path)
    assert len(sizes(tmp_path)) == 2
    (tmp_path / "notes.txt").unlink()
    table = table_of(directory=tmp_path)
    assert sizes(tmp_path) == {"weight": table.weight.nbytes}


def test_a_table_leaves_a_new_directory_of_the_same_name_alone(tmp_path):
    """A notebook's cell removes the directory and makes the table again."""
    table = table_of(directory=tmp_path / "rows")
    shutil.rmtree(tmp_path / "rows")
    table = table_of(directory=tmp_path / "rows")
    gc.collect()
    assert sizes(tmp_path / "rows") == {"weight": table.weight.nbytes}


@pytest.mark.parametrize("files_that_fit", [0, 1, 2])
def test_a_full_disk_changes_nothing(tmp_path, files_that_fit):
    table = table_of(directory=tmp_path, min_count=2)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin, min_count=2)
    train_both(table, optimizer, reference, stream(5))
    with disk_full_after(files_that_fit):
        with pytest.raises(OSError, match=r"No space left.*Nothing was changed"):
            table(IDS.repeat(2))
        train_both(table, optimizer, reference, stream(5))
    train_both(table, optimizer, reference, [torch.arange(len(IDS))] * 3)


@pytest.mark.parametrize("files_that_fit", [0, 1, 2])
def test_a_load_with_no_room_changes_nothing(tmp_path, files_that_fit):
    large, table = table_of(), table_of(directory=tmp_path / "rows")
    step(large, optimizer := ADAMW(large.parameters()), IDS)
    leanstep.save(tmp_path / "checkpoint", large, optimizer)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin)
    train_both(table, optimizer, reference, stream(3))
    with disk_full_after(files_that_fit), pytest.raises(OSError, match="No space left"):
        leanstep.load(tmp_path / "checkpoint", table, optimizer)
    train_both(table, optimizer, reference, stream(3))


def test_a_checkpoint_is_refused_in_a_table_s_directory(tmp_path):
    table = table_of(directory=tmp_path)
    with pytest.raises(ValueError, match="working space"):
        leanstep.save(tmp_path, table)
    assert sizes(tmp_path) == {"weight": table.weight.nbytes}


def test_a_limit_on_file_size_is_an_error_only_when_it_is_reached(tmp_path):
    import resource

    table = DynamicEmbedding(64, directory=tmp_path)
    optimizer, limits = ADAMW(table.parameters()), resource.getrlimit(resource.RLIMIT_FSIZE)
    step(table, optimizer, [0])
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        table(torch.arange(20_000))
        with pytest.raises(OSError, match="File too large"):
            table(torch.arange(70_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert table.num_embeddings == 20_000


def test_a_lookup_reads_ahead_for_itself_while_pages_are_missing(tmp_path, monkeypatch):
    table, asked = table_of(directory=tmp_path), []
    directory = table._index.directory
    monkeypatch.setattr(directory, "prefetch", lambda _, rows: asked.append(rows.tolist()))
    monkeypatch.setattr(directory, "is_missing_pages", iter([False, True, True]).__next__)
    table(torch.tensor([10, 20]))
    table(torch.tensor([20, 30]))
    table.prefetch(torch.tensor([10]))
    table(torch.tensor([10]))
    assert asked == [[2, 0], [3], [1]]


def test_every_byte_is_allocated_before_it_is_mapped(tmp_path):
    table = DynamicEmbedding(64, directory=tmp_path)
    optimizer = ADAMW(table.parameters())
    step(table, optimizer, torch.arange(5000))
    assert all(f.stat().st_blocks * 512 >= f.stat().st_size > 2**20 for f in tmp_path.iterdir())


def resident(tensor):
    """Tell, for each of a tensor's pages, whether it is in memory."""
    flags = np.zeros(-(-tensor.nbytes // mmap.PAGESIZE), np.uint8)
    arguments = (tensor.data_ptr(), tensor.nbytes, flags.ctypes.data)
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_void_p, arguments)) == 0
    return flags & 1


def test_only_the_rows_in_use_are_read(tmp_path, monkeypatch):
    """A row fills a page, and the steps outlast the history."""
    monkeypatch.setattr(cohort, "_LONGEST_HISTORY", LONGEST_PANEL)
    table = DynamicEmbedding(mmap.PAGESIZE // 4, directory=tmp_path)
    optimizer = ADAMW(table.parameters())
    step(table, optimizer, torch.arange(300))
    directory, trained = table._index.directory, insides.table_of(table.weight)
    for mapping in directory._mappings.values():
        mapping.flush()
        mapping.madvise(mmap.MADV_DONTNEED)
        os.posix_fadvise(mapping.file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if any(resident(tensor).any() for tensor in trained.columns.tensors):
        pytest.skip("This file system keeps its files in memory.")

    for _ in range(LONGEST_PANEL + 20):
        step(table, optimizer, [7])
    step(table, optimizer, torch.arange(300, 400))  # It grows.
    table.prefetch(torch.tensor([20, 21, 50, -1]))
    directory._reads[-1].result()
    for file in tmp_path.iterdir():
        with open(file, "rb") as opened:
            mapped = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY)
        pages = torch.frombuffer(mapped, dtype=torch.uint8)
        for _ in range(6000):  # The reads have only been started.
            if resident(pages)[[21, 22, 51]].all():
                break
            time.sleep(0.01)
        assert np.flatnonzero(resident(pages)[1:301]).tolist() == [7, 20, 21, 50]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_the_files_alone(tmp_path):
    table = table_of(directory=tmp_path)
    expected = table(IDS[:5]).detach()
    if not (child := os.fork()):
        try:
            table(IDS)
        except RuntimeError as error:
            del table
            gc.collect()
            os._exit("another process" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert sizes(tmp_path)
    assert torch.equal(read(table, IDS[:5]), expected)
