"""A background save holds the state at its call, whatever happens to the model meanwhile."""

import contextlib
import copy
import errno
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch

import leanstep
from leanstep._checkpoint import manifest
from leanstep.distributed import ShardedDynamicEmbedding
from leanstep.nn import DynamicEmbedding
from tests.checkpoint import test_increments as edits
from tests.checkpoint.runs import Run, is_whole, parts
from tests.checkpoint.test_dynamic import Stream, by_id
from tests.distributed.models import OPTIONS, assert_close, assert_identical, position
from tests.insides import table_of


@contextlib.contextmanager
def saving(path, run, error=None, **options):
    """Keep a background save from reading any row until the block ends."""
    go, new_part = threading.Event(), manifest.new_part

    def held_up(*arguments):
        go.wait()
        if error is not None:
            raise error
        return new_part(*arguments)

    with mock.patch.object(manifest, "new_part", held_up):
        arguments = {"extra": run.step, "background": True, "incremental": True} | options
        future = leanstep.save(path, run.model, run.optimizer, **arguments)
        try:
            yield future
        finally:
            go.set()
            assert (future.exception() is None) == (error is None), future.exception()


def state_of(run):
    return copy.deepcopy((run.module.state_dict(), run.optimizer.state_dict()["state"]))


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("AdamW", {}, torch.float32),
        ("AdamW", {"state_bits": 8}, torch.bfloat16),
        ("Adam", edits.REPLAYED, torch.float64),
        ("SparseAdam", {}, torch.float32),
    ],
)
def test_it_equals_a_blocking_save_and_changes_no_result(tmp_path, name, options, dtype):
    def start():
        torch.manual_seed(0)
        run = Run("sparse", name, options=OPTIONS[name] | options, dtype=dtype)
        return run.train(5)

    run, unsaved = start(), start()
    leanstep.save(tmp_path / "blocking", (twin := start()).model, twin.optimizer)
    with saving(tmp_path / "background", run, incremental=False):
        run.train(4)
    ours, theirs = (state_of(start().load(tmp_path / p)) for p in ("background", "blocking"))
    assert_identical(ours, theirs)
    assert_identical(state_of(run), state_of(unsaved.train(4)))


def test_only_the_rows_that_change_are_copied(tmp_path):
    run = Run().train()
    table = table_of(run.module.table.weight)
    with saving(tmp_path, run):
        assert table.behind
        run.module.table.weight.sum()
        run.train(2)
        assert 0 < table.snapshot._count <= 24
    assert table.snapshot is None


def test_old_rows_may_be_retired_meanwhile(tmp_path):
    run = Run().train(500)
    wanted = run.weights()
    with saving(tmp_path, run):
        run.train(60)
    assert_close(Run().load(tmp_path).weights(), wanted)


def apply_an_average(run):
    with leanstep.optim.EMA(run.optimizer).applied():
        run.module.table.weight.zero_()


@pytest.mark.parametrize("edit", [*edits.BY_ROWS, *edits.READS, *edits.WHOLE, apply_an_average])
def test_no_edit_reaches_the_checkpoint(tmp_path, edit):
    run, wanted = Run().train(), state_of(Run().train())
    with saving(tmp_path, run), torch.no_grad():
        with torch.enable_grad():
            run.train(1)
        edit(run)
    assert_close(state_of(Run().load(tmp_path)), wanted)
    run.save(tmp_path)
    assert_close(Run().load(tmp_path).weights(), run.weights())


def test_lent_memory_extra_and_a_load_are_no_way_round(tmp_path):
    run, extra = Run().save(tmp_path / "old").train(), [1]
    wanted, array = run.weights(), run.module.table.weight.detach().numpy()
    with saving(tmp_path / "a", run, extra=extra):
        array[:], extra[0] = 0, 2
    assert leanstep.load(tmp_path / "a", run.model, run.optimizer) == [1]
    del array
    with saving(tmp_path / "b", run):
        run.load(tmp_path / "old")
    assert_close(Run().load(tmp_path / "b").weights(), wanted)


def save_a_chain(path, kind):
    def start():
        return Run(kind) if isinstance(kind, str) else Stream(kind, max_rows=640)

    run = start() if isinstance(kind, str) else start().fill()
    for number in range(2):
        wanted = run.train().weights()
        with saving(path, run):
            run.train(12)
        assert len(parts(path)) == number + 1
        assert_close(start().load(path).weights(), wanted)


@pytest.mark.parametrize("kind", ["sparse", "sharded", DynamicEmbedding, ShardedDynamicEmbedding])
def test_ranks_train_while_they_save(ranks, tmp_path, kind):
    ranks(2, save_a_chain, tmp_path, kind)


def test_a_dynamic_table_may_grow_and_give_rows_to_other_ids(tmp_path):
    run, twin = (Stream(max_idle=8, min_count=2).fill().train() for _ in range(2))
    with saving(tmp_path, run):
        run.train(12)
        run.module.table.assign(torch.arange(2000), torch.ones(2000, 8))
    assert_close(by_id(Stream(min_count=2).load(tmp_path).module), by_id(twin.module))


def fail_once(path):
    run = Run("sharded").save(path).train()
    with saving(path, run, OSError(errno.ENOSPC, "full")) as future:
        run.train()
    assert future.exception().errno == errno.ENOSPC
    with pytest.raises(OSError, match="full"):
        run.save(path)
    run.save(path)
    assert not is_whole(path)
    assert_close(Run("sharded").load(path).weights(), run.weights())
    return position()[0]


def test_a_failure_is_raised_by_the_next_save_and_loses_no_rows(ranks, tmp_path):
    assert ranks(2, fail_once, tmp_path) == [0, 1]


def test_a_second_save_waits_for_the_first(tmp_path):
    run = Run()
    futures = [
        leanstep.save(tmp_path, run.train().model, incremental=True, background=True)
        for _ in range(3)
    ]
    assert all(future.done() for future in futures[:2])
    assert futures[2].result() is None
    assert len(parts(tmp_path)) == 3


EXITS = """
import atexit, multiprocessing
atexit.register(print, "cleaned up")
import torch, leanstep

def save(looks):
    future = leanstep.save("file", torch.nn.ReLU(), background=True)
    return looks and future.exception()

for looks in (False, True):
    (child := multiprocessing.get_context("fork").Process(target=save, args=[looks])).start()
    child.join()
    print(child.exitcode, flush=True)
save(False)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_failure_is_printed_at_exit_and_fails_a_program_that_never_looked(tmp_path):
    (tmp_path / "file").touch()
    ended = subprocess.run([sys.executable, "-c", EXITS], cwd=tmp_path, capture_output=True)
    assert ended.stderr.count(b"the last save failed in the background") == 3
    assert (ended.returncode, ended.stdout) == (1, b"1\n0\ncleaned up\n")
