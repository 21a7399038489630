"""What can go wrong around a table on disk gives a clear error, and loses nothing."""

import gc
import os
import shutil
import sys

import pytest
import torch

import leanstep
from leanstep import optim
from leanstep._storage import files
from tests.offload.tables import ROWS, bytes_in, files_limited_to, in_memory, on_disk, train


@pytest.fixture
def runs(tmp_path):
    runs = [(m, optim.AdamW(m.parameters(), lr=0.02)) for m in (on_disk(tmp_path), in_memory())]
    for run in runs:
        train(*run, 10)
    return runs


def assert_they_go_on_alike(runs, start=10):
    for run in runs:
        train(*run, 20, start=start)
    torch.testing.assert_close(*(model.state_dict() for model, _ in runs))


def test_a_full_disk_loses_no_row(runs):
    for step in range(10, 30):
        with files_limited_to(100):
            try:
                train(*runs[0], 1, start=step)
            except OSError as error:
                message = str(error)
                torch.testing.assert_close(*(model.state_dict() for model, _ in runs))
                break
        train(*runs[1], 1, start=step)
    assert "Free some space" in message
    assert_they_go_on_alike(runs, step)


def test_a_load_that_fills_the_disk_says_so_and_can_be_repeated(runs, tmp_path):
    for run in runs:
        train(*run, 20, start=10)
    leanstep.save(tmp_path / "checkpoint", *runs[0])
    runs[0] = (model := on_disk(tmp_path, name="other")), optim.AdamW(model.parameters())
    with files_limited_to(3000), pytest.raises(OSError, match="load or an edit may be only partly"):
        leanstep.load(tmp_path / "checkpoint", *runs[0])
    leanstep.load(tmp_path / "checkpoint", *runs[0])
    assert_they_go_on_alike(runs, 30)


def test_a_batch_larger_than_the_cache_is_read_but_not_stepped(runs):
    model, optimizer = runs[0]
    model["table"](torch.arange(300)).sum().backward()
    with pytest.raises(ValueError, match=r"300 different rows.*raise `memory`.*Nothing was"):
        optimizer.step()
    assert_they_go_on_alike(runs)


def test_a_dense_gradient_is_refused_unless_the_cache_holds_every_row(runs):
    model, optimizer = runs[0]
    model["table"].weight.square().sum().backward()
    with pytest.raises(ValueError, match="Don't use all its rows"):
        optimizer.step()
    assert_they_go_on_alike(runs)


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range(runs, bad):
    with pytest.raises(IndexError, match=f"index {bad} is out of range for a table of {ROWS} rows"):
        runs[0][0]["table"](torch.tensor([1, bad]))
    assert_they_go_on_alike(runs)


def test_a_log_that_was_cut_short(runs, tmp_path):
    train(*runs[0], 30)
    os.truncate(max((tmp_path / "rows").rglob("rows-*"), key=os.path.getsize), 10)
    with pytest.raises(EOFError, match="cut short"):
        runs[0][0]["table"].weight.sum()


def test_a_system_that_takes_no_advice(runs, monkeypatch):
    monkeypatch.setattr(files, "_TAKES_ADVICE", False)
    leanstep.prefetch(runs[0][0]["table"], torch.arange(ROWS))
    assert_they_go_on_alike(runs)


def dynamic(directory):
    table = leanstep.nn.DynamicEmbedding(4, directory=directory)
    table(torch.arange(100))
    return table


def test_a_directory_has_one_table_and_nothing_else(tmp_path):
    table = dynamic(tmp_path)
    expected, size = table(torch.arange(100)).detach(), bytes_in(tmp_path)
    with pytest.raises(OSError, match="Another table"):
        dynamic(tmp_path)
    with pytest.raises(ValueError, match="working space"):
        leanstep.save(tmp_path, table)
    assert bytes_in(tmp_path) == size
    assert table(torch.arange(100)).equal(expected)
    del table
    gc.collect()
    assert not os.listdir(tmp_path)

    (left := tmp_path / "rows-left.leanstep-rows").write_text("by a process that was killed")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes"):
        dynamic(tmp_path)
    (tmp_path / "notes.txt").unlink()
    dynamic(tmp_path)
    assert not left.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="It can't remove open files.")
def test_a_table_leaves_a_new_directory_of_the_same_name_alone(tmp_path):
    """A notebook's cell removes the directory and makes the table again."""
    table = dynamic(tmp_path / "rows")
    shutil.rmtree(tmp_path / "rows")
    table = dynamic(tmp_path / "rows")
    gc.collect()
    with pytest.raises(OSError, match="Another table"):
        dynamic(tmp_path / "rows")
    assert table.num_embeddings == 100


@pytest.mark.parametrize(("memory", "error"), [(0, ValueError), ("1GB", TypeError)])
def test_memory_is_a_number_of_bytes(tmp_path, memory, error):
    with pytest.raises(error, match=r"memory=.*bytes"):
        on_disk(tmp_path, memory=memory)
