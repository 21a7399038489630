"""Converted models, against the simulation that they were made from."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load, load_file, save
from torch import nn

from leanstep import optim, qat
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag, EmbeddingCollection
from leanstep.qat._convert import linear

from .models import (
    Everything,
    Mixture,
    Projection,
    assert_same_state,
    calibrated,
    distance,
    images,
    randomise_norms,
    snapshot,
    summary,
)

SAVED = Path(__file__).parent / "data" / "converted-format-1.safetensors"


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.tags = nn.Embedding(50, 8), nn.EmbeddingBag(30, 7, mode="sum")
        self.top = nn.Sequential(nn.Linear(15, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 3))

    def forward(self, ids):
        return self.top(torch.cat([self.items(ids[:, 0]), self.tags(ids)], 1))


class Decoder(nn.Module):
    """A tied table, attention, and a layer whose weight is transposed."""

    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 20), nn.Linear(20, 30, bias=False)
        self.attention = nn.MultiheadAttention(20, 2, batch_first=True)
        self.mix, self.norm = Projection(20, 20), nn.LayerNorm(20)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids)
        return self.head(self.norm(x + self.mix(self.attention(x, x, x)[0])))


class Scorer(nn.Module):
    """Scores against its own table, and calls one layer twice."""

    def __init__(self):
        super().__init__()
        self.items, self.tower = nn.Embedding(30, 16), nn.Linear(16, 16)

    def forward(self, ids):
        return self.tower(self.tower(self.items(ids)).tanh()) @ self.items.weight.T


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(40, 8))

    def forward(self, ids):
        return F.embedding(ids[:, 0], self.rows) + F.embedding_bag(ids, self.rows)


class Saved(nn.Module):
    """Has each stored form: rows of 8 and 4 bits, raw ids, and smoothed and 4-bit layers."""

    CONFIG = qat.qconfig(
        overrides={"tags": qat.qconfig(4, 8, 4), "head": qat.qconfig(4, group_size=16)}
    )

    def __init__(self):
        super().__init__()
        self.users, self.tags = DynamicEmbedding(8), nn.EmbeddingBag(30, 7)
        self.mix, self.head = Projection(15, 20), nn.Linear(20, 3)

    def forward(self, ids):
        return self.head(self.mix(torch.cat([self.users(ids[:, 0]), self.tags(ids)], 1)).tanh())


def some_ids(count=16):
    return torch.randint(30, (count, 4))


def floats_in(model):
    state = model.state_dict()
    return [name for name, x in model.named_parameters() if x.dim() > 1 and name in state]


def reloaded(converted, model, inputs, config=qat.default_qat_qconfig):
    fresh = qat.convert(qat.prepare(model, inputs, config))
    fresh.load_state_dict(load(save(converted.state_dict())))
    return fresh


@settings(max_examples=60, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    bits=st.sampled_from([8, 4]),
    width=st.sampled_from([7, 8]),
    mode=st.sampled_from(["sum", "mean", "max"]),
    padding=st.sampled_from([None, 2]),
    bags=st.lists(st.lists(st.integers(0, 4), max_size=4), min_size=1, max_size=4),
    last=st.booleans(),
    weighted=st.booleans(),
    dtype=st.sampled_from([torch.int32, torch.int64]),
    size=st.sampled_from([1e-9, 1.0, 1e6]),
)
def test_bags_agree(bits, width, mode, padding, bags, last, weighted, dtype, size):
    weight = torch.randn(5, width) * size
    options = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
    table = nn.EmbeddingBag.from_pretrained(weight, **options)
    ids = torch.tensor([i for bag in bags for i in bag], dtype=dtype)
    edges = torch.tensor([0, *map(len, bags)]).cumsum(0).to(dtype)
    weights = torch.rand(len(ids)) if weighted and mode == "sum" else None
    inputs = ids, edges if last else edges[:-1], weights
    qat.prepare(table, (torch.tensor([[1]]),), qat.qconfig(embedding_bits=bits))
    torch.testing.assert_close(qat.convert(table)(*inputs) / size, table(*inputs) / size)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("max_norm", [None, 1.0])
def test_a_table_is_small_and_agrees(bits, max_norm):
    table, ids = nn.Embedding(30, 8, max_norm=max_norm), some_ids()
    converted = qat.convert(qat.prepare(table, (ids,), qat.qconfig(embedding_bits=bits)))
    assert converted.state_dict()["weight.rows"].nbytes == 30 * (bits + 8)
    for each in (ids, ids[0, 0], ids[:0], ids.T, ids.int()):
        torch.testing.assert_close(converted(each), table(each))
    rows = table(torch.arange(30))
    for index in (ids - 30, 3, -1, slice(2, None, 3), (slice(None), 1), rows[:, 0] > 0):
        torch.testing.assert_close(converted.weight[index], rows[index])


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize(
    ("ids", "offsets"), [([5], [0]), ([-1], [0]), ([1, 2], [1]), ([1], [0, 3])]
)
def test_bad_ids_and_offsets_are_refused(bits, mode, ids, offsets):
    table = nn.EmbeddingBag(5, 8, mode=mode)
    qat.prepare(table, (torch.tensor([[1]]),), qat.qconfig(embedding_bits=bits))
    with pytest.raises((IndexError, RuntimeError)):
        qat.convert(table)(torch.tensor(ids), torch.tensor(offsets))


TABLES = {
    "bare": Bare,
    "dynamic": lambda: DynamicEmbedding(8, padding_idx=3),
    "bag": lambda: DynamicEmbeddingBag(8),
    "padded bag": lambda: DynamicEmbeddingBag(8, padding_idx=3),
    "collection": lambda: EmbeddingCollection(
        {"a": (40, 8), "b": (None, 8), "c": (40, 7), "d": (None, 7)}
    ),
}


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_other_tables_agree_and_load(make, bits):
    config, unseen = qat.qconfig(embedding_bits=bits), some_ids() + 3
    model = qat.prepare(make(), (some_ids(),), config)
    optimizer = optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(3):  # Rows fall behind.
        optimizer.zero_grad()
        model(some_ids(4)).sin().sum().backward()
        optimizer.step()
    converted = qat.convert(model)
    assert not floats_in(converted)
    torch.testing.assert_close(converted(unseen), model.eval()(unseen))
    assert torch.equal(reloaded(converted, make(), (unseen,), config)(unseen), converted(unseen))


CONFIGS = {
    "static": qat.qconfig(),
    "dynamic": qat.qconfig(activations="dynamic"),
    "weights": qat.qconfig(activations=None),
    "narrow": qat.qconfig(4, 5, 4, per_channel=False, learned=True),
    "groups": qat.qconfig(4, group_size=16),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("make", [Ranker, Decoder, Scorer])
def test_layers_agree_and_load(make, config):
    model = calibrated(make(), ids := some_ids(), config=config)
    state, converted = snapshot(model), qat.convert(model)
    assert_same_state(model, state)
    assert type(converted) is make
    assert not floats_in(converted)
    with torch.inference_mode():
        assert distance(converted(ids), model(ids)) < 1e-5
    assert torch.equal(reloaded(converted, make(), (ids,), config)(ids), converted(ids))


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("make", [Ranker, Decoder, Scorer])
def test_smoothed_layers_agree_and_load(make, per_token, has_kernel, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_VNNI", has_kernel)
    model = qat.quantize(make().eval(), [ids := some_ids(8)], max_drop=0.1)
    for name, module in model.named_modules():
        if name.endswith("smoothed_fake_quant"):
            module.per_token = per_token
    converted = qat.convert(model)
    assert not floats_in(converted)
    assert ("0.0% of the multiply" not in summary(converted).replace("100.0", "")) == has_kernel
    assert ("needs AVX-512 VNNI" not in summary(converted)) == has_kernel
    assert distance(converted(ids), model(ids)) < 1e-5
    assert torch.equal(reloaded(converted, make(), (ids,))(ids), converted(ids))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("width", "outputs"), [(1, 5), (5, 1), (1, 1), (2, 3)])
def test_narrow_layers_agree(width, outputs, bits, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_VNNI", True)
    model = calibrated(
        nn.Linear(width, outputs), x := torch.randn(16, width), config=qat.qconfig(bits)
    )
    converted = qat.convert(model)
    for each in (x, x[0], x[:1].expand(3, -1), x.t().contiguous().t()):
        torch.testing.assert_close(converted(each), model(each))


@pytest.mark.parametrize("compiled", [False, True])
def test_nan_reaches_the_result_of_its_own_sample(compiled, monkeypatch):
    monkeypatch.setattr(linear, "_HAS_VNNI", True)
    model = qat.quantize(nn.Linear(8, 4).eval(), [x := torch.randn(16, 8)])
    served = qat.convert(model)
    served = torch.compile(served, fullgraph=True, backend="aot_eager") if compiled else served
    x[0, 0] = torch.nan
    assert served(x)[0].isnan().all()
    torch.testing.assert_close(served(x), model(x), equal_nan=True)


def test_a_state_of_format_1_loads():
    state, converted = (
        load_file(SAVED),
        qat.convert(qat.prepare(Saved(), (some_ids(),), Saved.CONFIG)),
    )
    ids, expected = state.pop("ids"), state.pop("expected")
    converted.load_state_dict(state)
    torch.testing.assert_close(converted(ids), expected)


def test_the_summary_shows_what_is_computed_in_float():
    model = calibrated(Mixture(), images(), some_ids(8) % 12)
    stored, _, rest = summary(qat.convert(model)).partition("Stored in float, and rounded")
    assert "down" in stored.partition("Stored as integers, computed in float")[2].split()
    assert "gru" in rest.partition("In float")[0].split()


@pytest.mark.parametrize("config", ["static", "narrow"])
@pytest.mark.parametrize(
    ("make", "inputs"),
    [(Everything, lambda: (images(),)), (Mixture, lambda: (images(), some_ids(8) % 12))],
)
def test_what_stays_float_computes_what_was_simulated(make, inputs, config):
    model = calibrated(randomise_norms(make()), *(x := inputs()), config=CONFIGS[config])
    converted = qat.convert(model)
    torch.testing.assert_close(converted(*x), model(*x))
    torch.testing.assert_close(reloaded(converted, make(), x, CONFIGS[config])(*x), model(*x))


@torch.no_grad()
def test_torchs_transformer_takes_no_fused_path():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(4, 5, 16)
    model = calibrated(layer, x, config=CONFIGS["dynamic"])
    assert distance(qat.convert(model)(x), model(x)) < 1e-5


def test_a_float_layer_keeps_the_weight_that_it_shares_with_a_table():
    model = calibrated(Decoder(), ids := some_ids(), config=qat.qconfig(overrides={"head": None}))
    converted = qat.convert(model)
    assert floats_in(converted) == ["words.weight"]
    assert distance(converted(ids), model(ids)) < 1e-5


@pytest.mark.parametrize(("make", "config"), [(Ranker, "narrow"), (Decoder, "dynamic")])
def test_it_compiles_to_one_graph(make, config):
    converted = qat.convert(calibrated(make(), ids := some_ids(), config=CONFIGS[config]))
    torch.compiler.reset()
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    assert distance(compiled(ids), converted(ids)) < 1e-5


class Optional(Ranker):
    """Has an add that the example doesn't make, and a graph break."""

    def forward(self, ids, shift=None, pause=False):
        x = torch.cat([self.items(ids[:, 0]), self.tags(ids)], 1)
        if pause:
            torch._dynamo.graph_break()
        if shift is not None:
            x = x + shift
        return self.top(x + x.flip(1))


@pytest.mark.parametrize("pause", [False, True])
def test_a_compiled_model_rounds_at_the_simulations_places(pause):
    model = calibrated(Optional(), ids := some_ids())
    torch.compiler.reset()
    compiled = torch.compile(qat.convert(model), fullgraph=not pause, backend="eager")
    shift = torch.full((15,), 0.5)
    assert distance(compiled(ids, shift, pause), model(ids, shift)) < 1e-5


def test_copies_and_casts():
    converted = qat.convert(calibrated(Decoder(), ids := some_ids(), config=CONFIGS["weights"]))
    expected = converted(ids)
    for other in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert torch.equal(other.share_memory()(ids), expected)
        assert distance(other.double()(ids), expected.double()) < 1e-5
        assert not floats_in(other)
        other.load_state_dict(converted.state_dict())
        assert other.head.weight is other.words.weight


def test_what_is_refused():
    model, ids = qat.prepare(Ranker(), (some_ids(),)), some_ids()
    with pytest.raises(RuntimeError, match="had no range"):
        qat.convert(model)(ids)
    converted = qat.convert(qat.calibrate(model, [ids]))
    state, expected = converted.state_dict(), converted(ids)
    with pytest.raises(RuntimeError, match="can't be written to"):
        converted.items.weight.mul_(2)
    with pytest.raises(RuntimeError, match="not the state of a converted model"):
        converted.load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="format 2"):
        converted.load_state_dict(state | {"integer_format": torch.tensor(2)})
    with pytest.raises(RuntimeError, match=r"tags\.weight\.rows is torch\.uint8\[3, 15\]"):
        converted.load_state_dict(state | {"tags.weight.rows": state["tags.weight.rows"][:3]})
    assert torch.equal(converted(ids), expected)
    with pytest.raises(ValueError, match="not a prepared model"):
        qat.convert(Ranker())
    for call in (qat.convert, lambda model: qat.quantize(model, [ids])):
        with pytest.raises(ValueError, match="is converted"):
            call(converted)
    with pytest.raises(RuntimeError, match="quantization is off"):
        qat.convert(model.apply(qat.disable_fake_quant))
