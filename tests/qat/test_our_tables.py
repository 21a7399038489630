"""`leanstep.nn`'s collections and dynamic tables, trained and exported."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import optim, qat
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingCollection
from leanstep.qat._export.lower_tables import find_rows

from .files import run, stored
from .models import distance, summary
from .test_tables import rounded_rows

pytestmark = pytest.mark.usefixtures("quick_export")
SHAPES = {"user": (3000, 8), "tags": (20, 6), "item": (2000, 8)}
EXTREMES = [-(2**63), 2**63 - 1, -1, 0, 2**53 + 1]


def train(model, batches):
    """A step at dense cost would warn, and a warning fails the test."""
    optimizer = optim.AdamW(model.parameters(), lr=0.01)
    for inputs in batches:
        optimizer.zero_grad()
        model(*inputs).sin().sum().backward()
        optimizer.step()


def ragged(*offsets):
    count, tags = len(offsets), torch.randint(20, (offsets[-1] + 2,))
    fields = {"user": torch.randint(3000, (count,)), "item": torch.randint(2000, (count, 2))}
    return fields | {"tags": (tags, torch.tensor(offsets), torch.rand(len(tags)))}


def test_a_collection_trains_as_separate_quantized_bags_do():
    bags = {name: nn.EmbeddingBag(*shape, mode="sum").double() for name, shape in SHAPES.items()}
    tables, batches = EmbeddingCollection.from_modules(bags), torch.randint(20, (40, 4, 3, 2))
    config = qat.qconfig(embedding_bits=4)
    train(qat.prepare(tables, (batches[0],), config), zip(batches))
    assert summary(tables).startswith("Integer: 100.0% of the weights")
    for column, (name, bag) in enumerate(bags.items()):
        qat.prepare(bag, (batches[0, :, column],), config)
        optimizer = torch.optim.AdamW(bag.parameters(), lr=0.01)
        for ids in batches:
            optimizer.zero_grad()
            bag(ids[:, column]).sin().sum().backward()
            optimizer.step()
        torch.testing.assert_close(tables.table(name), bag.weight, rtol=0, atol=1e-8)


def test_a_collection_in_the_file(file):
    model = nn.Sequential(EmbeddingCollection(SHAPES), nn.Linear(22, 2))
    train(qat.prepare(model, (ids := torch.randint(20, (4, 3)),)), [(ids,)] * 3)
    assert qat.export_onnx(model, (ids,), file).integer_ops["QGemm"] == 1
    assert sorted(table.shape for table in stored(file, "integers"))[1:] == [(20, 6), (5000, 8)]
    ids = torch.randint(20, (7, 3))
    assert distance(run(file, ids)[0], model.eval()(ids)) < 0.005


def test_a_collections_ragged_bags_in_the_file(file):
    tables = qat.prepare(EmbeddingCollection(SHAPES), (ragged(0, 1, 5),))
    qat.export_onnx(tables, (ragged(0, 1, 5),), file)
    batch = ragged(0, 0, 4, 4, 9)
    torch.testing.assert_close(
        run(file, batch["user"], batch["item"], *batch["tags"]), [tables(batch)]
    )
    ids, _, *weights = batch["tags"]
    for offsets in ([1, 1, 4, 4, 9], [0, 4, 2, 4, 9], [0, 0, 4, 4, 12]):
        with pytest.raises(Exception, match="invalid index"):
            run(file, batch["user"], batch["item"], ids, torch.tensor(offsets), *weights)


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, unique=True),
    st.lists(st.integers(-9, 9)),
)
def test_the_search_finds_what_a_dict_does(known, others):
    places, ids = {each: i for i, each in enumerate(sorted(known))}, known + others + EXTREMES
    found = find_rows(torch.tensor(sorted(known)), torch.tensor(ids))
    assert found.tolist() == [places.get(each, len(known)) for each in ids]


@pytest.mark.parametrize(("bits", "dtype"), [(8, torch.float32), (4, torch.bfloat16)])
def test_a_dynamic_table_maps_raw_ids_in_the_file(bits, dtype, file):
    ids = torch.cat([torch.tensor(EXTREMES), torch.randint(2**62, (495,))])
    table = DynamicEmbedding(6, dtype=dtype)
    qat.prepare(table, (ids[:2],), qat.qconfig(embedding_bits=bits))
    assert table.num_embeddings == 0
    train(table, zip(ids.split(10)))
    table.remove(ids[-3:])
    qat.export_onnx(table, (ids[:4].view(2, 2),), file)
    assert (table.num_embeddings, table.training) == (497, True)
    assert stored(file, "integers")[0].shape == (498, 6 * bits // 8)
    asked = torch.cat([ids, torch.tensor([1, 2**53, 2**63 - 2, 1 - 2**63])])
    floats = copy.deepcopy(table).apply(qat.disable_fake_quant).eval()(asked).float()
    rows = run(file, asked.view(-1, 2))[0].flatten(0, 1)
    torch.testing.assert_close(rows, rounded_rows(floats, bits))
    assert rows.any(1).tolist() == [True] * 497 + [False] * 7


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags = nn.ModuleList(DynamicEmbeddingBag(4, mode=m) for m in ("mean", "max", "sum"))
        self.unused = DynamicEmbeddingBag(4, min_count=1000)

    def forward(self, ids, offsets):
        mean, most, total = self.bags
        weighted = total(ids, offsets=offsets, per_sample_weights=(ids % 3).float())
        return torch.cat(
            [mean(ids, offsets), most(ids, offsets), weighted, self.unused(ids, offsets)], 1
        )


def test_dynamic_bags_train_as_they_are_served(file):
    inputs = torch.tensor([5, -7, 2**40, 5, 9]), torch.tensor([0, 2, 2])
    config = qat.qconfig(embedding_bits=4, overrides={"bags.2": None})
    train(model := qat.prepare(Bags(), inputs, config), [inputs] * 2)
    torch.testing.assert_close(model(*inputs), model.eval()(*inputs))
    qat.export_onnx(model, inputs, file)
    inputs = torch.tensor([5, 1234, 0, -7, 9, 9]), torch.tensor([0, 2, 3, 3])
    torch.testing.assert_close(run(file, *inputs), [model(*inputs)])
    assert not torch.equal(model(*inputs), model.apply(qat.disable_fake_quant)(*inputs))
