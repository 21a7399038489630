"""A table's public methods, beside a thread that trains it, and in a forked child."""

import copy
import io
import os
import sys
import threading
import traceback

import pytest
import torch

import leanstep
from leanstep import optim
from tests.nn.helpers import IDS, read, starts, step, stream, table_of


def through_a_file(table):
    torch.save(table, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_a_state_dict(table):
    (loaded := table_of()).load_state_dict(table.state_dict())
    return loaded


def test_every_method_is_safe_beside_training(tmp_path):
    table, done, errors = table_of(max_rows=30), threading.Event(), []
    optimizer, wanted = optim.AdamW(table.parameters(), lr=0), starts(IDS)

    def train():
        try:
            for places in stream(10**6):
                step(table, optimizer, IDS[places])
                if done.is_set():
                    return
        except Exception as error:
            errors.append(error)

    def through_a_checkpoint(table):
        leanstep.save(tmp_path, table, optimizer, incremental=True)
        leanstep.load(tmp_path, loaded := table_of())
        return loaded

    trainer, interval = threading.Thread(target=train), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    trainer.start()
    try:
        for way in [copy.deepcopy, through_a_file, through_a_state_dict, through_a_checkpoint] * 8:
            table.remove(table.ids()[:2])
            table.to("cpu").prefetch(IDS)
            assert table.num_embeddings <= 30
            (state,) = optimizer.state_dict()["state"].values()
            assert len(state["exp_avg"]) == len(state["ids"])
            copied = way(table)
            assert read(copied, IDS).equal(wanted * torch.isin(IDS, copied.ids())[:, None])
    finally:
        done.set()
        trainer.join()
        sys.setswitchinterval(interval)
    assert not errors


@pytest.mark.skipif(sys.platform != "linux", reason="It forks.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_t_write_its_parent_s_files(tmp_path):
    tables = table_of(directory=tmp_path / "rows"), table_of()
    optimizers = [optim.AdamW(table.parameters(), lr=0.1) for table in tables]
    for places in stream(10):
        for table, optimizer in zip(tables, optimizers, strict=True):
            step(table, optimizer, IDS[places])
    table, optimizer = tables[0], optimizers[0]
    refused = [
        lambda: leanstep.save(tmp_path / "checkpoint", table, optimizer),
        lambda: table.weight.data.zero_(),
        lambda: table.weight.detach().numpy(),
        lambda: table.remove(IDS),
        lambda: copy.deepcopy(table),
        table.state_dict,
        optimizer.state_dict,
        optimizer.step,
    ]
    if not (child := os.fork()):
        try:
            for call in refused:
                with pytest.raises(RuntimeError, match="another process"):
                    call()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert not (tmp_path / "checkpoint").exists()
    assert read(table, IDS).equal(read(tables[1], IDS))
