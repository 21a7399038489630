"""Checkpoints of offloaded tables."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch

import leanstep
from leanstep import optim
from tests.offload.tables import ROWS, WIDTH, bytes_in, in_memory, on_disk, pretrained, train
from tests.optimizers import Config

pytestmark = pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")

ADAMW = Config(optim.AdamW, {"lr": 0.02, "weight_decay": 0.1})
CONFIGS = [
    ADAMW,
    Config(optim.AdamW, {"lr": 0.02, "state_bits": 8}),
    Config(optim.Adam, {"lr": 0.02, "weight_decay": 0.1}),
    Config(optim.Adagrad, {"lr": 0.1, "initial_accumulator_value": 0.25}),
    Config(optim.SGD, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.02}),
    Config(optim.RowWiseAdagrad, {"lr": 0.3, "weight_decay": 0.1}),
]


def run_of(model, config=ADAMW):
    return model, config(model.parameters())


def assert_same(model, other, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_run_resumes_twice(config, incremental, tmp_path):
    run, twin = run_of(on_disk(tmp_path), config), run_of(in_memory(), config)
    for turn in range(2):
        for start in range(30 * turn, 30 * turn + 30, 10):
            for each, path in (run, "checkpoint"), (twin, "twin"):
                train(*each, 10 if start % 30 == 0 else 1, start=start)
                leanstep.save(tmp_path / path, *each, incremental=incremental)
        run, twin = run_of(on_disk(tmp_path, name=f"{turn}"), config), run_of(in_memory(), config)
        leanstep.load(tmp_path / "checkpoint", *run)
        leanstep.load(tmp_path / "twin", *twin)
    for each in run, twin:
        train(*each, 10, start=60, rows=ROWS)
    # Narrow state is rounded whenever a row is caught up in memory, as by a save.
    assert_same(run[0], twin[0], 0.02 if "state_bits" in config.options else 1e-5)


def test_only_the_touched_rows_are_written(tmp_path):
    model, optimizer = run_of(on_disk(tmp_path))
    train(model, optimizer, 30, rows=20)
    leanstep.save(tmp_path / "checkpoint", model, optimizer)
    assert bytes_in(tmp_path / "checkpoint") < ROWS * WIDTH * 4  # Whole, it takes 3 times that.
    leanstep.load(tmp_path / "checkpoint", served := on_disk(tmp_path, name="served"))
    assert_same(served, model)
    assert bytes_in(tmp_path / "served") < 40 * WIDTH * 4 * 3


def test_a_follower_and_a_rollback(tmp_path):
    run, follower, seen = run_of(on_disk(tmp_path)), on_disk(tmp_path, name="follower"), []
    train(*run, 40)
    for start in range(40, 44):
        train(*run, 1, start=start)
        leanstep.save(tmp_path / "checkpoint", *run, incremental=True, keep=3)
        leanstep.load(tmp_path / "checkpoint", follower)
        assert_same(follower, run[0])
        seen.append(run[0]["table"].weight.detach().clone())
    assert len(json.loads((tmp_path / "checkpoint" / "checkpoint.json").read_text())["parts"]) > 1
    leanstep.load(tmp_path / "checkpoint", *run, back=2)
    train(*run, 1, start=42)
    torch.testing.assert_close(run[0]["table"].weight, seen[2])


def test_a_moving_average_is_saved_with_its_optimizer(tmp_path):
    def build(name):
        model, optimizer = run_of(on_disk(tmp_path, name=name))
        return model, optimizer, optim.EMA(optimizer, 0.9)

    first, second = build("first"), build("second")
    train(*first[:2], 20)
    with first[2].applied():
        first[0]["table"].weight.detach()[7] = 0
    train(*first[:2], 3)
    with first[2].applied():
        pass
    leanstep.save(tmp_path / "checkpoint", first[0], first[1:], background=True).result()
    leanstep.load(tmp_path / "checkpoint", second[0], second[1:])
    for model, optimizer, _ in first, second:
        train(model, optimizer, 10, start=20)
    torch.testing.assert_close(*(run[2].state_dict()["state"] for run in (first, second)))


@pytest.mark.parametrize("bits", [32, 16, 8])
@pytest.mark.parametrize("is_saved_from_disk", [False, True])
def test_without_a_source_it_is_an_ordinary_checkpoint(is_saved_from_disk, bits, tmp_path):
    models = [in_memory(), on_disk(tmp_path, source=False)]
    saved, loaded = models[::-1] if is_saved_from_disk else models
    train(*(run := run_of(saved)), 20)
    leanstep.save(tmp_path / "checkpoint", *run)
    for model in loaded, (twin := in_memory()):
        optimizer = ADAMW(model.parameters(), state_bits=bits)
        leanstep.load(tmp_path / "checkpoint", model, optimizer)
        assert_same(model, saved)
        train(model, optimizer, 10, start=20)
    assert_same(loaded, twin)


@pytest.mark.parametrize("source", [False, True])
def test_a_checkpoint_loads_into_another_dtype(source, tmp_path):
    run = run_of(on_disk(tmp_path, source=source))
    for start in range(3):
        train(*run, 1 if start else 20, start=20 * start)
        leanstep.save(tmp_path / "checkpoint", *run, incremental=True)
    wide = run_of(on_disk(tmp_path, torch.float64, source=source, name="wide"))
    leanstep.load(tmp_path / "checkpoint", *wide)
    narrow = on_disk(tmp_path, torch.bfloat16, source=source, name="narrow")
    leanstep.load(tmp_path / "checkpoint", narrow)
    weight = run[0]["table"].weight
    torch.testing.assert_close(narrow["table"].weight, weight.bfloat16(), rtol=2**-6, atol=1e-3)
    for each in run, wide:
        train(*each, 5, start=50)
    torch.testing.assert_close(wide[0]["table"].weight.float(), weight)


def test_another_source_is_refused(tmp_path):
    train(*(run := run_of(on_disk(tmp_path))), 5)
    leanstep.save(tmp_path / "checkpoint", *run)
    (tmp_path / "other").mkdir()
    safetensors.torch.save_file(
        {"table.weight": pretrained() + 1}, tmp_path / "other" / "model.safetensors"
    )
    for model in on_disk(tmp_path / "other"), in_memory():
        before = model["table"].weight.detach().clone()
        with pytest.raises(ValueError, match=r"fingerprint.*source.*Nothing was changed"):
            leanstep.load(tmp_path / "checkpoint", *run_of(model))
        assert model["table"].weight.equal(before)


def test_the_saved_sample_resumes(tmp_path):
    folder = Path(__file__).parent / "data"
    (tmp_path / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    run = run_of(on_disk(tmp_path))
    leanstep.load(folder / "checkpoint", *run)
    twin = in_memory()
    twin.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"))
    train(twin, ADAMW(twin.parameters()), 20, rows=30)
    train(*run, 10, start=10, rows=30)
    assert_same(run[0], twin)
