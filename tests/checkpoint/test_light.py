"""A follower of an Adam run holds the weights alone, and no save is whole without a word."""

import threading
import warnings
from unittest import mock

import pytest
import torch

import leanstep
from leanstep._checkpoint import index
from tests.checkpoint.runs import ROWS, Model, Run, is_whole, parts, weights
from tests.checkpoint.test_followers import follow
from tests.distributed.models import assert_close
from tests.insides import table_of


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_follower_keeps_only_the_moments_that_are_alive(tmp_path, amsgrad):
    options = {"betas": (0.2, 0.99), "weight_decay": 0.1, "amsgrad": amsgrad}
    run, served, dense = Run(options=options), Model(seed=5), Run("dense", options=options)
    ema = leanstep.optim.EMA(run.optimizer) if amsgrad else None
    for steps in (30, 9, 30, 1):
        leanstep.save(
            tmp_path,
            run.train(steps).model,
            [run.optimizer, *filter(None, [ema])],
            incremental=True,
        )
        leanstep.load(tmp_path, served)
        assert_close(weights(served), dense.train(steps).weights())
    table = table_of(served.table.weight)
    assert not table.state.columns
    assert sum(len(ids) for ids, *_ in table.changes.recent) < 25 * 12


@pytest.mark.parametrize("bits", [32, 8])
def test_moments_that_are_too_many_for_memory_go_to_a_file(tmp_path, bits):
    run, served = Run(options={"state_bits": bits}, rows=20_000), Model(seed=5, rows=20_000)
    if bits == 8:
        run, served = (
            Run(options={"state_bits": 8}, rows=20_000, dtype=torch.float32),
            served.float(),
        )
    run.model(torch.arange(20_000)).sum().backward()
    run.optimizer.step()
    for _ in range(3):
        run.save(tmp_path)
        leanstep.load(tmp_path, served)
        tolerance = 1e-12 if bits == 32 else 2e-2
        torch.testing.assert_close(weights(served), run.weights(), rtol=0, atol=tolerance)
    assert table_of(served.table.weight).changes.recent._written


def test_a_follower_takes_all_moments_back_if_steps_call_for_them(tmp_path):
    run, served = Run(), Model(seed=5)
    follow(tmp_path, run, served, increments=2)
    run.optimizer.param_groups[0]["betas"] = (0.99, 0.9)
    assert [follow(tmp_path, run, served) for _ in range(2)] == [3, 1]
    assert table_of(served.table.weight).state.columns


@pytest.mark.parametrize("edits", [False, True])
def test_lookups_get_the_old_version_while_a_load_reads(tmp_path, edits):
    run, served, seen, verify = Run(), Model(seed=5), [], index.Part.verify
    follow(tmp_path, run, served, increments=2)
    old = run.weights()

    def serve():
        seen.append(weights(served))
        if edits and len(seen) == 2:
            served.table.weight.detach()[ROWS - 1] = 0

    def meanwhile(*arguments):
        if len(seen) < 2:
            (server := threading.Thread(target=serve, daemon=True)).start()
            server.join(60)
        verify(*arguments)

    with mock.patch.object(index.Part, "verify", meanwhile):
        follow(tmp_path, run, served)
    assert_close(seen, [old, old])


def test_reads_make_no_save_whole(tmp_path):
    run = Run().save(tmp_path)
    for _ in range(8):
        run.train(2).module.table.weight.detach().numpy().sum()
    run.save(tmp_path)
    assert not is_whole(tmp_path)


def test_a_resumed_run_that_cannot_continue_its_chain_is_told(tmp_path):
    Run(rows=40_000).save(tmp_path / "a")
    for name in "ba":  # Anywhere else, it is a new run.
        leanstep.load(tmp_path / "a", model := Model(rows=40_000))
        with warnings.catch_warnings(record=True, action="always") as seen:
            Run(model=model).save(tmp_path / name)
        assert len(seen) == (name == "a")


def test_many_small_tables_are_saved_by_rows(tmp_path):
    model = torch.nn.ModuleList(torch.nn.Embedding(1000, 8, sparse=True) for _ in range(100))
    optimizer = leanstep.optim.AdamW(model.parameters())
    for step in range(4):
        optimizer.zero_grad()
        sum(table(torch.tensor(step)).sum() for table in model).backward()
        optimizer.step()
        leanstep.save(tmp_path, model, optimizer, incremental=True)
    assert len(parts(tmp_path)) == 4


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda run, path: run.module.table.weight.detach().mul_(2), "edited as a whole"),
        (
            lambda run, path: (
                run.module.table.weight.detach().numpy()[5].fill(path.stat().st_mtime_ns)
            ),
            "NumPy",
        ),
        (lambda run, path: leanstep.save(path, run.model), "not kept at this path"),
        (lambda run, path: leanstep.load(path, run.model), "loaded without its optimizer"),
    ],
)
def test_the_cause_of_a_whole_save_is_told_once(tmp_path, act, cause):
    run = Run(rows=40_000).save(tmp_path)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for _ in range(3):
            act(run, tmp_path)
            run.save(tmp_path)
    assert [cause in str(warning.message) for warning in seen] == [True]
