"""Padding, and the methods that list, draw and set a dynamic table's entries."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import leanstep
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag
from leanstep.testing import assert_close
from tests.twins import ADAMW


def ids(*values):
    return torch.tensor(values)


def step(optimizer, result):
    optimizer.zero_grad()
    (result - 1).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("mode", ["sum", "mean", "max", None])
def test_padding_is_as_in_torch(mode):
    options = {"padding_idx": -1, "dtype": torch.float64}
    ours = DynamicEmbeddingBag(3, mode=mode, **options) if mode else DynamicEmbedding(3, **options)
    start = torch.randn(4, 3, dtype=torch.float64)
    ours.assign(torch.arange(4), start)
    dense = nn.Parameter(F.pad(start, (0, 0, 0, 1)))
    optimizers = ADAMW(ours.parameters()), ADAMW.twin([dense])
    for batch in *torch.randint(-1, 4, (4, 3, 2)), torch.full((2, 2), -1):
        if mode:
            wanted = F.embedding_bag(batch % 5, dense, mode=mode, padding_idx=4)
        else:
            wanted = F.embedding(batch % 5, dense, padding_idx=4)
        assert_close(found := ours(batch), wanted)
        step(optimizers[0], found), step(optimizers[1], wanted)
    assert ours.ids().tolist() == [0, 1, 2, 3]


def test_assign_is_a_write_to_a_dense_table_and_reaches_an_incremental_save(tmp_path):
    ours = DynamicEmbedding(3, min_count=5, dtype=torch.float64)
    dense = nn.Parameter(torch.zeros(6, 3, dtype=torch.float64))
    optimizers = ADAMW(ours.parameters()), ADAMW.twin([dense])
    for chosen in ids(2, 0), ids(4, 2), ids(5, 0, 1):
        rows = torch.randn(len(chosen), 3, dtype=torch.float64)
        ours.assign(chosen, rows)
        dense.data[chosen] = rows
        leanstep.save(tmp_path, ours, optimizers[0], incremental=True)
        leanstep.load(tmp_path, loaded := DynamicEmbedding(3, dtype=torch.float64))
        assert_close(loaded(chosen), rows)
        for batch in chosen, chosen[:1], chosen[:1]:
            step(optimizers[0], ours(batch)), step(optimizers[1], dense[batch])
    assert_close(ours.eval()(torch.arange(6)), dense)
    assert ours.contains(ids([0, 3], [4, -9])).tolist() == [[True, False], [True, False]]


@pytest.mark.parametrize(
    ("error", "message", "chosen", "rows"),
    [
        (ValueError, "id 7 is listed twice", ids(7, 8, 7), torch.eye(3)),
        (ValueError, "id 0 is padding_idx", ids(7, 0), torch.ones(2, 3)),
        (ValueError, r"need \(1, 3\)", ids(7), torch.ones(3)),
        (TypeError, "of floats", ids(7), ids([1, 2, 3])),
        (RuntimeError, "max_rows", ids(7, 8, 9), torch.eye(3)),
    ],
)
def test_a_bad_assignment_changes_nothing(error, message, chosen, rows):
    table = DynamicEmbedding(3, padding_idx=0, max_rows=2)
    table.assign(ids(1, 2), torch.ones(2, 3))
    with pytest.raises(error, match=message):
        table.assign(chosen, rows)
    assert table.ids().tolist() == [1, 2]
    table.assign(ids(2, 3), torch.ones(2, 3))
    assert table.ids().tolist() == [2, 3]


@pytest.mark.parametrize("kept", [3, 5000])
def test_sample_and_items_see_just_the_live_ids(kept):
    table, every = DynamicEmbedding(2), torch.randperm(10_000) - 5000
    with pytest.raises(ValueError, match="no id has a row yet"):
        table.sample(1)
    optimizer = ADAMW(table.parameters())
    step(optimizer, table(every)), step(optimizer, table(every[:1]))
    table.remove(every[kept:])
    drawn = table.sample(3000, torch.Generator().manual_seed(0))
    assert drawn.equal(table.sample(3000, torch.Generator().manual_seed(0)))
    assert table.contains(drawn).all()
    assert 900 < torch.isin(drawn, table.ids()[: kept // 3]).sum() < 1100
    listed, rows = zip(*table.items(2048), strict=True)
    assert list(map(len, listed)) == list(map(len, every[:kept].split(2048)))
    assert torch.cat(listed).sort().values.equal(table.ids())
    assert torch.cat(rows).equal(table(torch.cat(listed)))


def test_a_table_with_several_names_is_saved_once(tmp_path):
    def shared(names="bac"):
        return nn.ModuleDict(dict.fromkeys(names, DynamicEmbedding(32)))

    model = shared()
    rows = model["a"](every := torch.arange(2000))
    torch.save(model.state_dict(), file := io.BytesIO())
    assert file.tell() < 1.2 * rows.nbytes
    file.seek(0)
    (apart := nn.ModuleDict({n: DynamicEmbedding(32) for n in "abc"})).load_state_dict(
        torch.load(file)
    )
    assert apart["c"](every).equal(rows)
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_model(model, tmp_path / "model")
    safetensors.load_model(loaded := shared(), tmp_path / "model", strict=False)
    assert loaded["c"](every).equal(rows)
