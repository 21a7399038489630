"""Dynamic tables on disk."""

import copy
import tracemalloc

import pytest
import torch

import leanstep
from leanstep import optim
from leanstep.nn import DynamicEmbedding, EmbeddingCollection, TableConfig
from tests.nn.helpers import IDS, Reference, read, step, stream, table_of, train_both
from tests.offload.tables import files_limited_to
from tests.optimizers import Config

ADAMW = Config(optim.AdamW, {"lr": 0.05, "weight_decay": 0.1})

MEMORY = 8000  # for about 40 rows


@pytest.mark.parametrize("memory", [None, MEMORY])
@pytest.mark.parametrize("limits", [{}, {"max_rows": 120}, {"min_count": 2}], ids=str)
def test_training_on_disk_equals_dense(tmp_path, memory, limits):
    table = table_of(directory=str(tmp_path / "new" / "rows"), memory=memory, **limits)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin, **limits)
    train_both(table, optimizer, reference, stream(20))
    leanstep.prefetch(table, IDS)
    table.load_state_dict(table.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    train_both(table, optimizer, reference, stream(30, start=20))

    twin = copy.deepcopy((table, optimizer))  # It lives in memory.
    step(*twin, IDS[:100])
    reference.check(table)
    before = read(table, IDS)
    torch.testing.assert_close(read(table.float(), IDS), before.float())
    step(table, optimizer, IDS[:5])


def test_an_optimizer_s_state_dict_is_a_copy(tmp_path):
    tables = table_of(directory=tmp_path, memory=2 * MEMORY, max_rows=60), table_of(max_rows=60)
    saved = []
    for table in tables:
        optimizer = ADAMW(table.parameters())
        for number, places in enumerate(stream(30)):
            step(table, optimizer, IDS[places])
            if number == 10:
                saved.append(optimizer.state_dict()["state"][0])
    torch.testing.assert_close(*({name: kept[name] + 0 for name in kept} for kept in saved))


def test_passing_an_optimizer_through_its_state_dict_takes_no_memory(tmp_path):
    table = DynamicEmbedding(1024, directory=tmp_path, memory=2**20)
    optimizer = ADAMW(table.parameters())
    for ids in torch.arange(1000).split(50):
        step(table, optimizer, ids)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as run:
        optimizer.load_state_dict(optimizer.state_dict())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    peak += sum(max(event.self_cpu_memory_usage, 0) for event in run.events())
    assert peak < 2 * table.weight.nbytes


def test_a_collection_s_tables_share_the_work(tmp_path):
    def build(**options):
        torch.manual_seed(0)
        return EmbeddingCollection({"a": TableConfig(None, 4, **options), "b": (50, 4)})

    models = build(directory=tmp_path, memory=4000), build()
    for model in models:
        optimizer, generator = ADAMW(model.parameters()), torch.Generator().manual_seed(0)
        for ids in torch.randint(50, (20, 8, 2), generator=generator):
            leanstep.prefetch(model, ids)
            optimizer.zero_grad()
            model(ids).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_memory_needs_a_directory():
    with pytest.raises(ValueError, match=r"memory=1000.*directory"):
        DynamicEmbedding(4, memory=1000)


def test_ids_for_which_the_disk_has_no_room_are_not_admitted(tmp_path):
    table = table_of(directory=tmp_path, memory=MEMORY)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin)
    train_both(table, optimizer, reference, stream(3))
    before = table.ids()
    with files_limited_to(100), pytest.raises(OSError, match=r"too large.*lost none"):
        table(IDS)
    assert table.ids().equal(before)
    train_both(table, optimizer, reference, stream(20))


def test_a_load_with_no_room_changes_nothing(tmp_path):
    large, table = table_of(), table_of(directory=tmp_path / "rows")
    step(large, optimizer := ADAMW(large.parameters()), IDS)
    leanstep.save(tmp_path / "checkpoint", large, optimizer)
    optimizer, reference = ADAMW(table.parameters()), Reference(ADAMW.twin)
    train_both(table, optimizer, reference, stream(3))
    with files_limited_to(100), pytest.raises(OSError, match="too large"):
        leanstep.load(tmp_path / "checkpoint", table, optimizer)
    train_both(table, optimizer, reference, stream(3))
