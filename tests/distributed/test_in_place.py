"""`parallelize(model, shard=...)` on models that were written for one process."""

import copy
import gc
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import prune

import leanstep
from leanstep import qat
from leanstep.distributed import look_up, parallelize
from leanstep.nn import (
    DynamicEmbedding,
    DynamicEmbeddingBag,
    EmbeddingCollection,
    FeatureConfig,
    TableConfig,
)
from tests.distributed.models import (
    OPTIONS,
    ROWS,
    WIDTH,
    Model,
    assert_close,
    assert_identical,
    batch,
    position,
    randn,
    train,
)
from tests.distributed.ranks import watching_traffic

EVERY_ID = torch.arange(ROWS)
SAVED = Path(__file__).parent / "data" / "in-place-format-1.pt"


class Scaled(nn.Embedding):
    def forward(self, ids):
        return F.embedding(ids % len(self.weight), self.weight, self.padding_idx) * 2

    def get_extra_state(self):
        return {"note": "saved"}

    def set_extra_state(self, state):
        assert state == self.get_extra_state()


class Zoo(nn.Module):
    """Each way to read a table of a fixed size. Its start differs between the ranks."""

    TABLES = ("items", "history", "words", "capped", "scaled", "bias", "grid", "lone")

    def __init__(self):
        super().__init__()
        self.items = self.history = nn.Embedding(ROWS, WIDTH, padding_idx=1)
        self.words = nn.EmbeddingBag(ROWS, WIDTH, mode="max", padding_idx=0)
        self.tied = nn.EmbeddingBag(ROWS, WIDTH, mode="sum", include_last_offset=True)
        self.tied.weight = self.items.weight
        self.capped = nn.Embedding(ROWS, WIDTH, max_norm=1.5)
        self.scaled = Scaled(ROWS, WIDTH, padding_idx=-1)
        self.bias = nn.Parameter(torch.empty(ROWS))
        self.grid = nn.Parameter(torch.empty(ROWS, 2, WIDTH))
        self.lone = nn.Embedding(1, WIDTH)  # Some ranks hold none of it.
        self.head = nn.Linear(WIDTH, 1)
        for i, param in enumerate(self.double().parameters()):
            param.detach().copy_(randn(*param.shape, seed=i + 100 * position()[0]))

    def forward(self, items, words):
        offsets = torch.arange(0, words.numel() + 1, 3)
        rows = self.items(items) * self.history(words).mean(1) + self.words(words)
        rows = rows + self.tied(words.flatten(), offsets) + self.capped(items)
        rows = rows + self.scaled(items + 90) + self.grid[-items, 1] + self.lone.weight[0]
        rows = rows + self.grid.index_select(0, items).sum(1) + self.grid[2:5].mean((0, 1))
        return self.head(rows.tanh()).squeeze(1) + self.bias[items]


def whole(model):
    """Read every parameter as the model's own code would."""
    paths = [name.rpartition(".") for name, _ in model.named_parameters()]
    return {f"{a}.{b}": getattr(model.get_submodule(a), b).detach().clone() for a, _, b in paths}


def reference(build, name, steps, **options):
    model = build()
    train(model, getattr(torch.optim, name)(model.parameters(), **OPTIONS[name]), steps, **options)
    return whole(model)


def train_zoo(family, name, is_early):
    model, cls = Zoo(), getattr(leanstep.optim if family == "ours" else torch.optim, name)
    optimizer = cls(model.parameters(), **OPTIONS[name]) if is_early else None
    wrapped = parallelize(model, shard=Zoo.TABLES)
    optimizer = optimizer or cls(model.parameters(), **OPTIONS[name])
    train(wrapped, optimizer, range(5), clip=2)
    return whole(model)


@pytest.mark.parametrize(
    ("count", "family", "name", "is_early"),
    [
        (1, "ours", "AdamW", False),
        (2, "ours", "AdamW", False),
        (3, "ours", "Adagrad", True),
        (2, "torch", "Adagrad", True),
    ],
)
def test_ranks_equal_one_process(ranks, count, family, name, is_early):
    for found in ranks(count, train_zoo, family, name, is_early):
        assert_close(found, reference(Zoo, name, range(5), clip=2))


def resume(path, steps, shard, shard_late=False):
    model = Zoo()
    optimizer = leanstep.optim.AdamW(model.parameters(), **OPTIONS["AdamW"])
    if shard_late:
        leanstep.load(path, model, optimizer)
    wrapped = parallelize(model, shard=shard)
    if steps[0] and not shard_late:
        leanstep.load(path, wrapped, optimizer)
    leanstep.save(path, wrapped, optimizer, incremental=True)
    train(wrapped, optimizer, steps)
    leanstep.save(path, wrapped, optimizer, incremental=True)
    return whole(model)


def test_a_run_moves_between_numbers_of_ranks(ranks, tmp_path):
    ranks(2, resume, tmp_path, range(2), Zoo.TABLES)
    ranks(3, resume, tmp_path, range(2, 4), ["capped", "bias", "items"])
    ranks(2, resume, tmp_path, range(4, 6), Zoo.TABLES, True)
    assert_close(resume(tmp_path, range(6, 8), None), reference(Zoo, "AdamW", range(8)))


class ScoresEveryRow(Model):
    def __init__(self):
        super().__init__("dense")

    def forward(self, items, words):
        scores = self.words(words) @ self.items.weight[1:].T
        return scores.logsumexp(1) + self.items(items).sum(1) * self.words.weight.norm()


def score_every_row():
    model = parallelize(ScoresEveryRow(), shard=["items", "words"])
    with pytest.warns(leanstep.DenseCostWarning, match="other than by a lookup"):
        train(model, leanstep.optim.SGD(model.parameters(), **OPTIONS["SGD"]), range(3))
    return whole(model.module)


def test_any_other_use_sees_the_whole_table(ranks):
    for found in ranks(2, score_every_row):
        assert_close(found, reference(ScoresEveryRow, "SGD", range(3)))


WRITES = [
    lambda w: w.data.copy_(randn(ROWS, WIDTH, seed=5)),
    lambda w: w.data[3].zero_(),
    lambda w: w.data[5:20, 1:].mul_(3),
    lambda w: w.data.index_fill_(0, torch.tensor([8, 9]), 2),
    lambda w: w.data.add_(torch.arange(WIDTH)),
    lambda w: w.data.__setitem__(7, w.data[10]),
    lambda w: setattr(w, "data", F.normalize(w.data)),
    nn.init.eye_,
    lambda w: nn.init.constant_(w[0], 7),
    lambda w: w[2:5, 1:].data.fill_(6),
]


def write():
    plain, model = Model("dense"), parallelize(Model("dense"), shard="items").module
    for change in WRITES:
        change(plain.items.weight), change(model.items.weight)
        assert_identical(whole(model), whole(plain))
    with pytest.raises(ValueError, match="same write on every rank"):
        model.items.weight.data[torch.tensor([position()[0]])] = 7
    assert_identical(whole(model), whole(plain))

    torch.manual_seed(0)
    table = parallelize(nn.Embedding(2000, 8), shard="weight").module
    rows = nn.init.xavier_uniform_(table.weight).detach().clone()
    assert len(rows.unique(dim=0)) == 2000
    assert 0.99 < rows.abs().max() / (6 / 2008) ** 0.5 <= 1


def test_writes_and_initialisers_act_on_the_whole_table(ranks):
    ranks(2, write)


def handle(path):
    (rank, count), model = position(), Model("sparse", seed=position()[0])
    old = StorageWeakRef(model.items.weight.untyped_storage())
    warm_up = model(*batch(0)[:2])  # Its graph lives on.
    shard = model.items.weight
    wrapped = parallelize(model, shard="it*")
    wrapped(*batch(0)[:2]).sum().backward()
    del warm_up
    gc.collect()
    assert old.expired()
    assert type(model.items) is nn.Embedding
    assert model.items.weight.shape == (ROWS, WIDTH)
    assert model.items.weight.grad is shard.grad
    start = whole(Model("dense"))
    assert_identical(shard.detach().clone(), start["items.weight"][rank::count])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(whole(parallelize(other, shard="items").module), start)
        other.load_state_dict(Model("dense", seed=7).state_dict())
        assert_identical(whole(other), whole(Model("dense", seed=7)))
        other.load_state_dict(model.state_dict())
        assert_identical(other.float().items(EVERY_ID), start["items.weight"].float())
    theirs = [None] * count
    torch.distributed.all_gather_object(theirs, model.state_dict())
    with pytest.raises(ValueError, match="needs its own shard"):
        model.load_state_dict(theirs[rank - 1])
    with pytest.raises(RuntimeError, match=r"from parameters\(\)"):
        torch.optim.SGD([model.items.weight])
    with pytest.raises(RuntimeError, match="scale_grad_by_freq"):
        F.embedding(EVERY_ID, model.items.weight, scale_grad_by_freq=True)
    with pytest.raises(IndexError, match="out of range"):
        model.items(torch.tensor([ROWS * rank]))
    prepared = parallelize(qat.prepare(nn.EmbeddingBag(ROWS, 4), (EVERY_ID[None],)), "*").module
    with pytest.raises(TypeError, match="only some rows"):
        qat.export_onnx(prepared, (EVERY_ID[None],), path / "model.onnx")
    leanstep.sparsify(model)  # It has no cost to warn of.
    model.items.weight.requires_grad = False
    assert not shard.requires_grad
    assert not model.items(EVERY_ID).requires_grad


def test_a_sharded_model_can_be_handled_as_before(ranks, tmp_path):
    ranks(2, handle, tmp_path)


def load_saved_shards():
    table = parallelize(nn.Embedding(5, 2), shard="weight").module
    table.load_state_dict(torch.load(SAVED)[position()[0]])
    return table(torch.arange(5)).flatten().tolist()


def test_saved_state_dicts_of_shards_still_load(ranks):
    assert ranks(2, load_saved_shards) == [list(range(10))] * 2


class Words(DynamicEmbeddingBag):
    def forward(self, ids):
        return super().forward(ids * 2**40)


class Keyed(nn.Module):
    def __init__(self):
        super().__init__()
        rank = position()[0]
        self.items = self.again = DynamicEmbedding(WIDTH, seed=rank, dtype=torch.float64)
        self.words = Words(WIDTH, seed=rank + 9, min_count=2, dtype=torch.float64)
        self.items(EVERY_ID[rank::2])  # Each rank has ids of its own, and rank 0's count.
        self.items.weight.data.mul_(3)

    def forward(self, items, words):
        return (self.items(items) * self.words(words) + self.again(items + 1)).sum(1)


def train_keyed(path, steps, shard):
    model = Keyed()
    optimizer = leanstep.optim.AdamW(model.parameters(), **OPTIONS["AdamW"])
    wrapped = parallelize(model, shard=shard)
    if steps[0]:
        leanstep.load(path, wrapped, optimizer)
    train(wrapped, optimizer, steps)
    leanstep.save(path, wrapped, optimizer)
    model = pickle.loads(pickle.dumps(model)).eval()
    with torch.no_grad():
        return model.items(EVERY_ID), model.words(EVERY_ID[:, None]), model.items.num_embeddings


def test_dynamic_tables_equal_one_process(ranks, tmp_path):
    *wanted, ids = train_keyed(tmp_path / "one", range(6), None)
    ranks(2, train_keyed, tmp_path / "many", range(3), ["again", "words"])
    found = ranks(3, train_keyed, tmp_path / "many", range(3, 6), "*")
    assert sum(held for *_, held in found) == ids
    for *rows, _ in found:
        assert_close(rows, wanted)


def use_entries():
    rank, table = position()[0], parallelize(DynamicEmbedding(WIDTH, padding_idx=0), "*").module
    ids, rows = torch.arange(1, 13), randn(12, WIDTH, seed=0).float()
    with pytest.raises(ValueError, match="no id has a row"):
        table.sample(rank)
    table.assign(ids[rank * 4 :][:8], rows[rank * 4 :][:8])
    with pytest.raises(ValueError, match="listed twice"):
        table.assign(ids[:1], rows[rank, None])
    with pytest.raises(ValueError, match="need"):
        table.assign(ids, rows[rank:])
    assert_identical(table(ids).detach(), rows)
    assert not table(torch.tensor([0])).any()
    assert table.contains(torch.tensor([[0, 12 + rank, 3]])).tolist() == [[False, not rank, True]]
    counts = table.sample(2400 + rank).bincount()[1:]
    assert len(counts) == 12
    assert 140 < counts.min() <= counts.max() < 260
    return table.num_embeddings


def test_a_dynamic_table_answers_for_the_ids_of_all_ranks(ranks):
    assert sum(ranks(2, use_entries)) == 12


def look_up_together():
    model, (items, words, _) = parallelize(Zoo(), shard=Zoo.TABLES).module, batch(0)
    calls = [(model.items, items), (model.words, words)]
    with watching_traffic() as messages:
        found = look_up(calls)
    assert len(messages) == 2, "requests and rows"
    assert_identical(found, [table(ids) for table, ids in calls])


def test_look_up_joins_tables_that_were_sharded_in_place(ranks):
    ranks(2, look_up_together)


class Collected(nn.Module):
    """Shared tables of two widths, with padding, a sequence, ragged bags and raw ids."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(position()[0])
        tables = {
            "items": TableConfig(ROWS, 4, padding_idx=0),
            "users": TableConfig(ROWS + 3, 4, padding_idx=2),
            "words": (ROWS, 2),
            "tags": TableConfig(None, 4, padding_idx=0),
            "sites": TableConfig(None, 3, min_count=2),
        }
        features = {name: name for name in tables} | {
            "liked": FeatureConfig("items", "mean"),
            "history": FeatureConfig("items", None),
            "query": FeatureConfig("tags", "mean"),
        }
        self.tables = EmbeddingCollection(tables, features=features, dtype=torch.float64)

    def forward(self, items, words):
        ragged = words.flatten(), torch.arange(len(words)) * 3
        ids = {"items": items, "users": words, "words": (*ragged, ragged[0].double() / 9)}
        ids |= {"tags": items, "sites": -words, "liked": ragged, "history": words, "query": ragged}
        found = self.tables(ids, as_dict=True)
        return torch.cat([rows.flatten(1) for rows in found.values()], 1).tanh().sum(1)


def train_collected(path, steps, shard):
    model = parallelize(Collected(), shard=shard)
    optimizer = leanstep.optim.AdamW(model.parameters(), **OPTIONS["AdamW"])
    if steps[0]:
        leanstep.load(path, model, optimizer)
    train(model, optimizer, steps)
    leanstep.save(path, model, optimizer)
    ids = EVERY_ID, EVERY_ID[:, None].repeat(1, 3)
    with torch.no_grad():
        if shard is not None:
            with pytest.raises(IndexError, match="items"):
                model(ids[0] + position()[0], ids[1])
        model(*ids)
        with watching_traffic() as messages:
            found = model(*ids)
        assert len(messages) == (0 if shard is None else 2), "requests and rows"
        return found, model.module.tables.table("users").clone()


def test_a_collection_equals_one_process_and_takes_one_exchange(ranks, tmp_path):
    ranks(2, train_collected, tmp_path / "many", range(3), "tables")
    for found in ranks(3, train_collected, tmp_path / "many", range(3, 5), ["*.4", "*.tags"]):
        assert_close(found, train_collected(tmp_path / "one", range(5), None))


def tie_to_a_layer(model):
    model.out = nn.Linear(WIDTH, ROWS)
    model.out.weight = model.words.weight


SPOILERS = {
    "tied to 'out.weight'": tie_to_a_layer,
    "scale_grad_by_freq": lambda model: setattr(model.words, "scale_grad_by_freq", True),
    "computed from other": lambda model: prune.identity(model.words, "weight"),
    "meta device": lambda model: model.words.to("meta"),
    "plain list": lambda model: setattr(model, "kept", [model.words.weight]),
    "another tensor": lambda model: model.register_buffer("row", model.words.weight.data[0]),
    "a hook": lambda model: model.words.weight.register_hook(print),
    "same tables": lambda model: setattr(model, "words", nn.EmbeddingBag(5, WIDTH)),
    "same model": lambda model: setattr(model, "head", nn.Linear(1, 1)),
}


def refuse():
    cases = [(match, ["items", "words"], spoil) for match, spoil in SPOILERS.items()]
    cases += [("matches no name", ["items", "word"], id), ("no table", ["items", "head*"], id)]
    for match, patterns, spoil in cases:
        model = Model("dense")
        if position()[0] == 1:
            spoil(model)
        with pytest.raises(ValueError, match=match):
            parallelize(model, shard=patterns)
        assert type(model.items.weight) is nn.Parameter
        assert len(model.items.weight) == ROWS


def test_what_cannot_be_sharded_is_refused_on_all_ranks_before_any_change(ranks):
    ranks(2, refuse)
