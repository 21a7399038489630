"""A collection's features against dense tables, a table for each, under torch's optimizer."""

import copy
import io
import pickle
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import leanstep
from leanstep import optim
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
