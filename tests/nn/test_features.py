"""A collection's features against dense tables, a table for each, under torch's optimizer."""

import copy
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep.nn import EmbeddingCollection, FeatureConfig, TableConfig
from leanstep.testing import assert_close
from tests.twins import ADAMW

ROWS = 9
FEATURES = {
    "user": FeatureConfig("users", "sum"),
    "item": FeatureConfig("items", "sum"),
    "liked": FeatureConfig("items", "mean"),
    "history": FeatureConfig("items", None),
    "tags": FeatureConfig("tag.s", "sum"),
    "query": FeatureConfig("tag.s", None),
}


def make(raw=(), features=FEATURES, **options):
    sizes = {"users": (4, None), "items": (4, 0), "tag.s": (4, 5)}
    tables = {
        name: TableConfig(None, *size, **options) if name in raw else TableConfig(ROWS, *size)
        for name, size in sizes.items()
    }
    return EmbeddingCollection(tables, features=features, dtype=torch.float64)


def field(form, size=3, weighted=False):
    if form != "ragged":
        return (torch.randint(ROWS, (size, *form)),)
    lengths = torch.randint(4, (size,))
    ids = torch.randint(ROWS, (int(lengths.sum()),))
    return (ids, lengths.cumsum(0) - lengths, torch.rand(len(ids)).double())[: 2 + weighted]


def batch():
    forms = (), (), "ragged", (4,), "ragged", (2, 2)
    return {name: field(form) for name, form in zip(FEATURES, forms, strict=True)}


def reference(weight, padding, mode, ids, offsets=None, weights=None):
    if mode is None:
        return F.embedding(ids, weight, padding)
    ids = ids[:, None] if ids.dim() == 1 and offsets is None else ids
    options = {"mode": mode, "per_sample_weights": weights, "padding_idx": padding}
    return F.embedding_bag(ids, weight, offsets, **options)


def step(optimizer, results):
    optimizer.zero_grad()
    sum((part - place).square().sum() for place, part in enumerate(results.values())).backward()
    optimizer.step()


def rows_of(collection, name):
    table = collection.table(name)
    return table(torch.arange(ROWS)) if isinstance(table, nn.Module) else table


TABLES = st.tuples(
    st.sampled_from([ROWS, None]), st.sampled_from([2, 3]), st.sampled_from([None, 0, 5])
)
USES = st.tuples(st.integers(0, 2), st.sampled_from(["sum", "mean", None]))
FORMS = st.sampled_from([(), (1,), (3,), "ragged"])


@settings(max_examples=60)
@given(st.tuples(TABLES, TABLES, TABLES), st.lists(USES, min_size=1, max_size=6), st.data())
def test_any_features_train_as_dense_tables_do(configs, uses, data):
    tables = {str(i): TableConfig(*configs[i]) for i, _ in uses}
    features = {f"f{n}": FeatureConfig(str(i), mode) for n, (i, mode) in enumerate(uses)}
    ours = EmbeddingCollection(tables, features=features, dtype=torch.float64)
    dense = {name: nn.Parameter(rows_of(ours, name).detach().clone()) for name in tables}
    optimizers = ADAMW(ours.parameters()), ADAMW.twin(dense.values())
    for forms in st.just(()), FORMS, FORMS, st.just((2,)):
        ids = {n: field(data.draw(forms), weighted=f.mode == "sum") for n, f in features.items()}
        found = ours({n: f[0] if len(f) == 1 else f for n, f in ids.items()}, as_dict=True)
        wanted = {
            name: reference(dense[f.table], tables[f.table].padding_idx, f.mode, *ids[name])
            for name, f in features.items()
        }
        assert list(found) == list(features)
        assert_close(found, wanted)
        step(optimizers[0], found), step(optimizers[1], wanted)
    assert_close({name: rows_of(ours, name) for name in tables}, dense)


RAW = ("users", "items", "tag.s")


@pytest.mark.parametrize("shape", [(), (3,), (0,)])
@pytest.mark.parametrize("reentrant", [None, False])
def test_raw_tables_are_separate_dynamic_ones_while_they_grow_and_evict(shape, reentrant):
    options = {"a": {"max_rows": 300}, "b": {"min_count": 2}, "c": {"max_idle": 1}}
    tables = {n: TableConfig(None, 3, seed=ord(n), **own) for n, own in options.items()}
    ours = EmbeddingCollection(tables, mode="mean", dtype=torch.float64)
    apart = nn.ModuleList(copy.deepcopy(ours.table(name)) for name in tables)

    def look_up(ids):
        return ours(ids) if reentrant is None else checkpoint(ours, ids, use_reentrant=reentrant)

    def look_up_apart(ids):
        rows = torch.stack([table(ids[:, i]) for i, table in enumerate(apart)], 1)
        return (rows.sum(2) / max(shape[0], 1) if shape else rows).flatten(1)

    runs = (look_up, ADAMW(ours.parameters())), (look_up_apart, ADAMW(apart.parameters()))
    for batches in torch.randint(-300, 300, (4, 2, 45, 3, *shape)):
        for forward, optimizer in runs:  # The tables grow between two lookups of one graph.
            step(optimizer, dict(enumerate(map(forward, batches))))
    for name, table in zip(tables, apart, strict=True):
        assert ours.table(name).ids().equal(table.ids())
        assert_close(ours.table(name)(table.ids()), table(table.ids()))


def test_raw_tables_have_second_derivatives():
    ours = EmbeddingCollection({"a": (None, 2), "b": (None, 2)})
    rows, weight = ours(torch.tensor([[5, 6]])), ours.table("b").weight
    (grad,) = torch.autograd.grad(rows.pow(3).sum(), weight, create_graph=True)
    assert_close(torch.autograd.grad(grad.sum(), weight)[0].to_dense().sum(0), 6 * rows[0, 2:])


def jagged(fields, **changes):
    """Make what has the methods of TorchRec's `KeyedJaggedTensor`."""
    lengths = [offsets.diff(append=torch.tensor([len(ids)])) for ids, offsets in fields.values()]
    values = torch.cat([ids for ids, _ in fields.values()])
    parts = {"keys": list(fields), "values": values, "lengths": torch.cat(lengths).int()}
    parts |= {"weights_or_none": None} | changes
    return SimpleNamespace(**{name: lambda part=part: part for name, part in parts.items()})


def test_a_jagged_batch_may_have_other_keys_in_any_order():
    ours, fields = make(["users"]), {name: field("ragged") for name in FEATURES}
    given = jagged({"other": field("ragged")} | dict(reversed(fields.items())))
    assert_close(ours(given, as_dict=True), ours(fields, as_dict=True))
    with pytest.raises(ValueError, match="'user' has a negative length"):
        ours(jagged(fields, lengths=-torch.ones(18, dtype=torch.long)), as_dict=True)
    with pytest.raises(ValueError, match="add up to"):
        ours(jagged(fields, values=torch.zeros(99, dtype=torch.long)), as_dict=True)


def ids(*values):
    return torch.tensor(values)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (IndexError, "table 'items'.* ids of 'history'", {"history": ids([1], [9], [1])}),
        (ValueError, "offsets of 'query'", {"query": (ids(1, 2), ids(0, 2, 1))}),
        (ValueError, "offsets of 'history'", {"history": (ids(1, 2), ids(0, 2, 3))}),
        (ValueError, "'query' has weights", {"query": (ids(1, 2, 3), None, torch.ones(3))}),
        (ValueError, "'query' has a batch of 1", {"query": ids([1, 2])}),
        (TypeError, "ids of 'tags'", {"tags": torch.ones(3)}),
        (RuntimeError, "'tag.s'.* max_rows", {"query": torch.arange(30).view(3, 10)}),
    ],
)
def test_a_bad_batch_is_refused_by_name_before_any_id_is_admitted(error, message, change):
    ours = make(["users", "tag.s"], max_rows=20)
    with pytest.raises(error, match=message):
        ours(batch() | change, as_dict=True)
    with pytest.raises(ValueError, match=r"\['history', 'query'\] are sequences"):
        ours(batch())
    assert ours.table("users").num_embeddings == ours.table("tag.s").num_embeddings == 0


@pytest.mark.parametrize(
    ("message", "table", "features"),
    [
        ("feature 'f' reads the table 'u'", (3, 2), {"f": "u"}),
        ("feature 'f' has mode='max'", (3, 2), {"f": FeatureConfig("t", "max")}),
        ("feature 'f' is 3", (3, 2), {"f": 3}),
        ("table 't' has padding_idx=3", TableConfig(3, 2, 3), None),
        ("table 't' has 3 rows and max_rows", TableConfig(3, 2, max_rows=2), None),
        ("table 't' has the unknown option 'rate'", TableConfig(None, 2, rate=2), None),
        ("table 't', min_count=0", TableConfig(None, 2, min_count=0), None),
    ],
)
def test_a_bad_configuration_is_refused_by_name(message, table, features):
    with pytest.raises((TypeError, ValueError), match=message):
        EmbeddingCollection({"t": table}, features=features)


def test_modules_keep_their_sharing_padding_and_modes():
    modules = {"item": nn.Embedding(ROWS, 2, 0), "liked": nn.EmbeddingBag(ROWS, 2, padding_idx=0)}
    modules["liked"].weight, modules["tags"] = (
        modules["item"].weight,
        nn.EmbeddingBag(ROWS, 2, mode="sum"),
    )
    ours = EmbeddingCollection.from_modules(modules)
    given = {"item": ids(0, 3), "liked": ids([0, 1], [2, 3]), "tags": ids([0, 1], [2, 3])}
    assert_close(ours(given, as_dict=True), {n: module(given[n]) for n, module in modules.items()})
    assert len(ours.weights["2"]) == 2 * ROWS


@pytest.mark.parametrize("raw", [(), ("items",), RAW])
def test_a_run_resumes_from_a_checkpoint_a_state_dict_and_a_pickle(raw, tmp_path):
    ours, saved, loaded = make(raw), make(raw), make(raw)
    optimizers = [ADAMW(model.parameters()) for model in (ours, saved, loaded)]
    for _ in range(2):
        step(optimizers[0], ours(batch(), as_dict=True))
        leanstep.save(tmp_path, ours, optimizers[0], incremental=True)
    leanstep.load(tmp_path, saved, optimizers[1])
    loaded.load_state_dict(ours.state_dict())
    optimizers[2].load_state_dict(optimizers[0].state_dict())
    given = batch()
    for model, optimizer in zip((ours, saved, loaded), optimizers, strict=True):
        step(optimizer, model(given, as_dict=True))
    for model in saved, loaded, pickle.loads(pickle.dumps(ours)):
        assert_close(model(given, as_dict=True), ours(given, as_dict=True))


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo's own, after a graph break
@pytest.mark.parametrize("how", ["compiled", "compiled raw", "traced"])
def test_recorded(how):
    ours = make(["items"] if how == "compiled raw" else ())
    plain, given = copy.deepcopy(ours), batch()
    torch.compiler.reset()
    forward = (
        ours
        if how == "traced"
        else torch.compile(ours, backend="aot_eager", fullgraph=how == "compiled")
    )
    optimizer, its_optimizer = ADAMW(ours.parameters()), ADAMW(plain.parameters())

    def train(given):
        step(optimizer, forward(given, as_dict=True))

    train = leanstep.trace(train, symbolic=False) if how == "traced" else train
    for _ in range(3):
        train(given), step(its_optimizer, plain(given, as_dict=True))
    assert_close(ours(given, as_dict=True), plain(given, as_dict=True))


def test_a_saved_state_dict_still_loads():
    ours = make(["tag.s"])
    ours.load_state_dict(torch.load(Path(__file__).parents[1] / "data" / "features-format-1.pt"))
    assert ours.table("items")[:, 0].tolist() == list(range(ROWS))
    assert ours.table("tag.s")(ids(2**62, -7))[:, 0].tolist() == [2, 1]
