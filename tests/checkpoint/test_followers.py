"""A model that loads a path again reads only what is new, even while the path is being saved to."""

import contextlib
import ctypes
import re
import threading
from unittest import mock

import pytest
import streaming_flights
import torch

import leanstep
from leanstep._checkpoint import index, tensors
from tests.checkpoint.runs import ROWS, Model, Run, parts, weights
from tests.distributed.models import assert_close, position
from tests.insides import table_of


@contextlib.contextmanager
def parts_opened():
    opened, open_part = set(), index.open_part

    def spy(path, listing, follows):
        opened.add(listing.directory)
        return open_part(path, listing, follows)

    with mock.patch.object(index, "open_part", spy):
        yield opened


def follow(path, run, served, *arguments, increments=1):
    """Save some increments, load them, and return how many parts that opened."""
    run.save(path, increments)
    with parts_opened() as opened:
        assert leanstep.load(path, served, *arguments) == run.step
    assert_close(weights(served), run.weights())
    return len(opened)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RowWiseAdagrad"])
@pytest.mark.parametrize("with_optimizer", [False, True])
def test_a_follower_reads_only_new_increments(tmp_path, name, with_optimizer):
    run, other = Run("sparse", name), Run("sparse", name, seed=5)
    arguments = (tmp_path, run, other.module, *[other.optimizer] * with_optimizer)
    assert [follow(*arguments, increments=n) for n in (2, 1, 3, 0, 1)] == [2, 1, 3, 1, 1]
    moments = len(table_of(other.module.table.weight).state.columns)
    assert (moments == 0) == (name != "SGD" and not with_optimizer)
    if with_optimizer:
        other.step = run.step
        assert_close(other.train().weights(), run.train().weights())


def follow_on_ranks(path):
    run, served = Run("sharded"), Model("sharded", seed=5)
    opened = [follow(path, run, served, increments=n) for n in (2, 1)]
    if position()[0] == 1:
        served.table.weight.detach().mul_(2)
    return [*opened, follow(path, run, served), follow(path, run, served)]


def test_ranks_follow_together(ranks, tmp_path):
    assert ranks(2, follow_on_ranks, tmp_path) == [[2, 1, 4, 1]] * 2


@pytest.mark.parametrize(
    ("use", "changes"),
    [
        (lambda model: model(torch.tensor([3])).sum().backward(), False),
        (lambda model: model.table.weight[5].sum(), False),
        (lambda model: model.state_dict(), False),
        (lambda model: model.head.weight.detach().zero_(), False),
        (lambda model: model.table.weight.detach()[2000].zero_(), True),
        (lambda model: model.requires_grad_(False).table.weight[2000].zero_(), True),
        (lambda model: Run(model=model).train(), True),
        (lambda model: model.float().double(), True),
        (lambda model: leanstep.flush(model), True),
    ],
)
def test_a_follower_that_has_changed_starts_afresh(tmp_path, use, changes):
    run, served = Run(), Model(seed=5)
    follow(tmp_path, run, served, increments=2)
    use(served)
    assert follow(tmp_path, run, served) == (3 if changes else 1)
    assert follow(tmp_path, run, served) == 1


def scripted(model):
    return torch.jit.script(model.table), lambda table: table(torch.arange(ROWS))


def scripted_frozen(model):
    return scripted(model.requires_grad_(False))


def numpy_view(model):
    return model.table.weight.detach().numpy(), torch.tensor


def shared_memory(model):
    """This reads the memory as another process would."""
    model.zero_grad()
    weight = model.share_memory().table.weight
    address, size = weight.data_ptr(), weight.nbytes
    content = (ctypes.c_char * size).from_address(address)
    return content, lambda raw: torch.frombuffer(raw, dtype=weight.dtype).view(ROWS, -1).clone()


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("hold", [scripted, scripted_frozen, numpy_view, shared_memory])
@pytest.mark.parametrize("side", ["trainer", "follower"])
def test_readers_of_raw_memory_get_current_rows(tmp_path, hold, side):
    run, served = Run(), Model(seed=5)
    follow(tmp_path, run, served, increments=2)
    holder, read = hold(run.module if side == "trainer" else served)
    run.module.requires_grad_(True)
    run.save(tmp_path, steps=0)
    for _ in range(2):
        run.save(tmp_path)
        leanstep.load(tmp_path, served)
        found = read(holder).detach()
        assert_close(found, Run("dense").train(run.step).weights()["table"])


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_module_can_follow(tmp_path):
    run, served = Run(), torch.jit.script(Model(seed=5))
    for _ in range(3):
        run.save(tmp_path)
        leanstep.load(tmp_path, served)
        assert_close(served(torch.arange(ROWS)), run.module(torch.arange(ROWS)))


def test_a_follower_goes_on_after_a_compaction_and_after_a_refusal(tmp_path):
    run, served = Run(), Model(seed=5)
    with torch.inference_mode():
        leanstep.save(tmp_path / "other", Model(rows=5))
    follow(tmp_path, run, served, increments=3)
    with pytest.raises(ValueError, match="was saved with shape"):
        leanstep.load(tmp_path / "other", served)
    assert follow(tmp_path, run, served) == 1
    leanstep.save(tmp_path, run.model)
    assert follow(tmp_path, run, served, increments=2) == 2
    assert follow(tmp_path, run, served) == 1


def test_a_follower_may_load_in_inference_mode_and_save_what_it_has(tmp_path):
    run, served, third = Run().save(tmp_path / "a", 2), Model(seed=5), Model(seed=6)
    with torch.inference_mode():
        leanstep.load(tmp_path / "a", served)
    assert follow(tmp_path / "a", run, served) == 1
    for _ in range(2):
        leanstep.save(tmp_path / "b", served, incremental=True)
        leanstep.load(tmp_path / "b", third)
        assert_close(weights(third), run.weights())
        follow(tmp_path / "a", run, served)


def test_a_save_leaves_the_chain_that_a_load_is_reading(tmp_path):
    run, served, fill = Run().save(tmp_path, 3), Model(seed=5), tensors.fill
    wanted, old = run.weights(), parts(tmp_path)

    def replace_meanwhile(*arguments):
        leanstep.save(tmp_path, Model(seed=6))
        fill(*arguments)

    with mock.patch.object(tensors, "fill", replace_meanwhile):
        leanstep.load(tmp_path, served)
    assert_close(weights(served), wanted)
    run.save(tmp_path)
    assert not any(part.exists() for part in old)


def test_a_thread_follows_a_run_through_its_compactions(tmp_path):
    run, served, seen, failures = Run().save(tmp_path), Model(seed=5), {}, []
    wanted, done = {run.step: run.weights()}, threading.Event()

    def keep_loading():
        try:
            while not done.wait(0.001):
                step = leanstep.load(tmp_path, served)
                seen[step] = weights(served)
        except Exception as error:
            failures.append(error)

    follower = threading.Thread(target=keep_loading)
    follower.start()
    try:
        for turn in range(12):
            leanstep.save(tmp_path, run.train().model, extra=run.step, incremental=turn % 3 > 0)
            wanted[run.step] = run.weights()
    finally:
        done.set()
        follower.join()
    assert not failures
    assert_close(seen, {step: wanted[step] for step in seen})


def test_the_example_serves_the_model_that_is_being_trained(tmp_path, capsys):
    arguments = ["--flights", "8000"]
    follower = threading.Thread(
        target=streaming_flights.main, args=([*arguments, "--follow", str(tmp_path)],), daemon=True
    )
    follower.start()
    streaming_flights.main([*arguments, "--save", str(tmp_path)])
    follower.join(120)
    printed = capsys.readouterr().out
    distinct = re.search(r"([\d,]+) distinct ids", printed)[1]
    assert f"step 63: {distinct} ids" in printed
