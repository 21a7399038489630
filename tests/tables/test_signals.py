"""An exception or a signal's handler may strike between any two lines."""

import contextlib
import copy
import faulthandler
import gc
import itertools
import os
import signal
import sys

import pytest
import torch

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.optimizers import Config
from tests.references import as_sparse
from tests.twins import ADAMW, Twins

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs the signals of POSIX")


@contextlib.contextmanager
def at_line(count, action, parts=("_tables", "_backends")):
    """Run `action` just before the `count`-th line that some parts of the package execute."""
    lines = itertools.count()
    folders = tuple(os.path.join(os.path.dirname(leanstep.__file__), part) for part in parts)

    def tracer(frame, event, _):
        if not frame.f_code.co_filename.startswith(folders):
            return None
        # The line of a `with` runs again on the way out, where no real interrupt can strike.
        if event == "line" and frame.f_lineno > seen.get(frame, 0) and next(lines) == count:
            action()
        seen[frame] = max(seen.get(frame, 0), frame.f_lineno)
        return tracer

    seen, previous = {}, sys.gettrace()
    gc.disable()  # An optimizer that it freed would run lines, in which exceptions are ignored.
    sys.settrace(tracer)
    try:
        yield
    finally:
        sys.settrace(previous)
        gc.enable()


def interrupt():
    raise KeyboardInterrupt


def test_an_exception_anywhere_in_a_flush_leaves_no_row_caught_up_twice(backend):
    for count in itertools.count(0, 1 if backend == "cpu" else 7):
        twins = Twins(rows=8).train(3)
        try:
            with at_line(count, interrupt):
                twins.opt.flush()
        except KeyboardInterrupt:
            twins.train(2).check()
        else:
            break
    assert count > 20


@pytest.fixture
def ctrl_c():
    """A process that was started in the background inherits the order to ignore it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("real", [True, False])
def test_an_interrupted_step_is_taken_whole_or_not_at_all(real, backend):
    action = (lambda: signal.raise_signal(signal.SIGINT)) if real else interrupt
    outcomes = set()
    for count in itertools.count(0, 1 if backend == "cpu" else 7):
        twins = Twins(rows=8).train(3)
        grad = as_sparse(torch.tensor([1, 5]), torch.ones(2, 5).double(), (8, 5))
        twins.ours.weight.grad, twins.dense.weight.grad = grad, grad.to_dense()
        try:
            with at_line(count, action):
                twins.opt.step()
            break
        except KeyboardInterrupt:
            taken = not torch.allclose(twins.ours.weight, twins.dense.weight)
        outcomes.add(taken)
        if taken:
            twins.dense_opt.step()
        twins.check()
        if real:
            assert twins.opt.state[twins.ours.weight]["step"] == 3 + taken
    assert outcomes == {False, True}
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@contextlib.contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize(
    ("config", "rows"), [(ADAMW, 8), (Config(optim.Adam, {"weight_decay": 0.1}), 3300)], ids=str
)
def test_a_handler_that_saves_at_any_moment_gets_one_steps_run(config, rows, backend):
    """The signal lands in a lookup, a backward pass, clipping, a step or another save."""
    twins, ids, saves, seen = Twins(config, rows).train(3), torch.tensor([1, 5, 1]), [], set()

    def save(*_):
        saves.append(copy.deepcopy((twins.ours.state_dict(), twins.opt.state_dict()["state"][0])))

    def dense_run():
        return copy.deepcopy((twins.dense.state_dict(), twins.dense_opt.state_dict()["state"][0]))

    def iterate(module, opt, clip):
        opt.zero_grad()
        module(ids).sin().sum().backward()
        clip(module.parameters(), 100.0)
        opt.step()
        module.state_dict()

    stride = (5 if rows == 8 else 31) * (1 if backend == "cpu" else 5)
    with handling(signal.SIGTERM, save):
        for count in itertools.count(0, stride):
            twins.step()
            runs = [dense_run()]
            iterate(twins.dense, twins.dense_opt, torch.nn.utils.clip_grad_norm_)
            runs.append(dense_run())
            with at_line(count, lambda: signal.raise_signal(signal.SIGTERM), [""]):
                iterate(twins.ours, twins.opt, optim.clip_grad_norm_)
            if not saves:
                break
            saved = saves.pop()
            seen.add(taken := int(saved[1]["step"] - runs[0][1]["step"]))
            for ours, dense in zip(saved, runs[taken], strict=True):
                assert_close({name: ours[name] for name in dense}, dense, atol=1e-8, rtol=0)
        assert signal.getsignal(signal.SIGTERM) is save
    assert seen == {0, 1}


@needs_posix
def test_every_held_signal_is_delivered_even_if_a_handler_raises():
    twins, heard = Twins().train(3), []

    def fail(*_):
        raise SystemExit

    def both():
        signal.raise_signal(signal.SIGUSR1), signal.raise_signal(signal.SIGUSR2)

    with handling(signal.SIGUSR1, fail), handling(signal.SIGUSR2, lambda n, _: heard.append(n)):
        with pytest.raises(SystemExit), at_line(40, both):
            twins.opt.step()
        assert signal.getsignal(signal.SIGUSR1) is fail
    assert heard == [signal.SIGUSR2]
    twins.dense_opt.step()
    twins.check()


@needs_posix
@pytest.mark.usefixtures("ctrl_c")
def test_a_step_leaves_a_native_handler_in_place(tmp_path):
    with (tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGINT, file)
        try:
            Twins().train(2)
            signal.raise_signal(signal.SIGINT)
        finally:
            faulthandler.unregister(signal.SIGINT)
    assert "test_a_step_leaves_a_native_handler_in_place" in (tmp_path / "dump").read_text()
