"""Nothing costs in proportion to a table's length, or to how often it was flushed or loaded."""

import json
import tracemalloc

import psutil
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import leanstep
from leanstep import optim
from leanstep.distributed import parallelize
from tests.distributed.models import position
from tests.offload.tables import BATCH, ROWS, WIDTH, in_memory, on_disk, train

LENGTH = 2**35  # Even one byte for each row is refused.


def huge(folder, name="rows"):
    """Return a model whose source is a file with nothing but a hole."""
    size, file = LENGTH * WIDTH, folder / f"{name}.safetensors"
    entry = {"dtype": "F8_E4M3", "shape": [LENGTH, WIDTH], "data_offsets": [0, size]}
    header = json.dumps({"table.weight": entry}).encode()
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        stream.truncate(8 + len(header) + size)
    model = nn.ModuleDict({"table": nn.Embedding(LENGTH, WIDTH, device="meta")})
    return leanstep.offload(model, "table", directory=folder / name, memory=2**20, source=file)


def as_prepare_does(state_dict):
    """Accelerate moves all state to its device. On this one, single numbers would be lost."""
    for entry in state_dict["state"].values():
        entry |= {k: v.to("meta") for k, v in entry.items() if k not in ("step", "ids")}
    return state_dict


@pytest.mark.parametrize(
    "make",
    [optim.AdamW, optim.SmartDecayAdam, lambda params: optim.SGD(params, momentum=0.9)],
    ids=["AdamW", "SmartDecayAdam", "SGD"],
)
def test_a_trainer_prepares_clips_saves_and_loads(make, tmp_path, capsys):
    optimizer = make((model := huge(tmp_path)).parameters())

    @optimizer.register_step_pre_hook
    def clip(*_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for _ in range(2):
        optimizer.load_state_dict(as_prepare_does(optimizer.state_dict()))
        train(model, optimizer, 2, rows=LENGTH)
    leanstep.save(tmp_path / "checkpoint", model, optimizer, incremental=True)
    optimizer = make((model := huge(tmp_path, "resumed")).parameters())
    leanstep.load(tmp_path / "checkpoint", model, optimizer)
    leanstep.summary(model, optimizer)
    assert "yet to take a step since it was loaded" in capsys.readouterr().out
    assert model["table"].weight[:3].to("meta").is_meta


@pytest.mark.skipif(not psutil.LINUX, reason="It needs Linux's limit on data.")
def test_a_limit_on_the_process_is_heeded_and_named_rows_fit_it(tmp_path):
    (model := huge(tmp_path))["table"].max_norm = 1.0
    weight, ids = model["table"].weight.detach(), torch.tensor([3, LENGTH - 1])
    process = psutil.Process()
    limits = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**30, limits[1]))
    try:
        weight[ids] = 2
        weight.index_add_(0, ids, torch.ones(2, WIDTH))
        torch.testing.assert_close(model["table"](ids).norm(dim=1), torch.ones(2))
        with pytest.raises(MemoryError, match="slice"):
            weight[: 2**31 // (4 * WIDTH)].sum()
    finally:
        process.rlimit(psutil.RLIMIT_DATA, limits)


def test_a_dynamic_table_s_state_stays_on_the_host_too(tmp_path):
    tables = [leanstep.nn.DynamicEmbedding(WIDTH, seed=0, directory=d) for d in (tmp_path, None)]
    for table, move in zip(tables, (as_prepare_does, dict), strict=True):
        train({"table": table}, optimizer := optim.AdamW(table.parameters()), 3)
        optimizer.load_state_dict(move(optimizer.state_dict()))
        train({"table": table}, optimizer, 3)
    torch.testing.assert_close(*(table.state_dict() for table in tables))


def test_state_that_would_have_to_be_in_memory_is_refused(tmp_path):
    model = huge(tmp_path)
    with pytest.raises(MemoryError, match="one of leanstep's optimizers"):
        train(model, torch.optim.AdamW(model.parameters()), 1)
    train(model, optimizer := optim.AdamW(model.parameters()), 1)
    optimizer.param_groups[0]["state_bits"] = 8
    with pytest.raises(MemoryError, match="Go back to the `state_bits`"):
        train(model, optimizer, 1)
    optimizer.param_groups[0]["state_bits"] = 32
    train(model, optimizer, 1)


def wrap_on_ranks(folder):
    rank = position()[0]
    for wrap in DistributedDataParallel, parallelize:
        (own := folder / f"{wrap.__name__}-{rank}").mkdir()
        model, copied = huge(own), on_disk(own, source=False, name="copied")
        for each in model, copied:
            each["table"].weight.detach()[rank + 1] = 5
            wrap(each)
        assert model["table"].weight[:4, 0].tolist() == [0, 5, 0, 0]
        assert copied["table"].weight[2:].equal(in_memory()["table"].weight[2:])
        assert copied["table"].weight[1, 0] == 5

        model = on_disk(own, name="decayed")
        train(model, optim.AdamW(model.parameters()), rank)
        with pytest.raises(ValueError, match="Load the checkpoint on every rank"):
            wrap(model)


def test_replicas_take_rank_0_s_rows_without_reading_the_source(ranks, tmp_path):
    ranks(2, wrap_on_ranks, tmp_path)


def memory_after(count, action):
    """Return the bytes that some calls leave allocated."""
    action()
    tracemalloc.start()
    try:
        for _ in range(count):
            action()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("what", ["flush", "applied", "load"])
def test_closed_histories_do_not_pile_up(what, tmp_path):
    optimizer = optim.AdamW((model := on_disk(tmp_path)).parameters())
    ema = optim.EMA(optimizer, 0.9)
    train(model, optimizer, 1)
    leanstep.save(tmp_path / "checkpoint", model, [optimizer, ema])

    def action():
        train(model, optimizer, 1)
        if what == "flush":
            optimizer.flush()
            leanstep.flush(model)
        elif what == "load":
            leanstep.load(tmp_path / "checkpoint", model, [optimizer, ema])
        else:
            with ema.applied():
                model["table"](torch.arange(BATCH))

    assert memory_after(12, action) < 2**21  # One history takes a fifth of that.


def test_a_miss_takes_no_more_memory_after_many_resumes(tmp_path):
    def peak_after(resumes):
        for _ in range(resumes):
            optimizer.load_state_dict(optimizer.state_dict())
            train(model, optimizer, 1)
            leanstep.save(tmp_path / "checkpoint", model, optimizer)
            leanstep.load(tmp_path / "checkpoint", model, optimizer)
        tracemalloc.start()
        model["table"](torch.arange(ROWS))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    optimizer = optim.AdamW((model := on_disk(tmp_path)).parameters())
    assert 1.2 * peak_after(1) > peak_after(4)
