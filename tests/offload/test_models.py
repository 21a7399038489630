"""`offload` takes any table of a model, leaves the rest alone, and keeps the table on the host."""

import copy
import pickle

import pytest
import torch
from torch import nn

import leanstep
from leanstep.distributed import ShardedEmbedding, parallelize
from leanstep.nn import DynamicEmbedding, EmbeddingCollection
from tests.distributed.models import position

safetensors = pytest.importorskip("safetensors.torch")

ROWS, WIDTH, MEMORY = 4000, 4, 2**17
pytestmark = pytest.mark.filterwarnings("error::leanstep.DenseCostWarning")


class OwnLookup(nn.Embedding):
    def forward(self, ids):
        return 2 * nn.functional.embedding(ids, self.weight)


class Mixed(nn.Module):
    NAMES = ("words", "bag", "own", "factors", "tables")

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(ROWS, WIDTH, padding_idx=0)
        self.twin, self.bag = nn.Embedding(ROWS, WIDTH), nn.EmbeddingBag(ROWS, WIDTH)
        self.twin.weight, self.own = self.words.weight, OwnLookup(ROWS, WIDTH)
        self.factors = nn.Parameter(torch.randn(ROWS, WIDTH))
        self.tables = EmbeddingCollection({"a": (ROWS, 1), "b": (ROWS, 3)})
        self.small, self.head = nn.Embedding(3, WIDTH), nn.Linear(WIDTH, 1)
        self.double()

    def forward(self, ids):
        first, second = ids.T
        rows = self.words(first) * self.twin(second) + self.bag(ids) + self.own(first)
        return self.head(rows + self.factors[second] + self.tables(ids) + self.small(first % 3))


def batch(step):
    return torch.randint(ROWS, (12, 2), generator=torch.Generator().manual_seed(step))


def train(model, optimizer, steps=range(6)):
    rank, ranks = position()
    for step in steps:
        optimizer.zero_grad()
        model(batch(step)[rank::ranks]).square().mean().backward()
        optimizer.step()
    return model(torch.cat([batch(0), batch(99)])).detach()


def adamw(model):
    return leanstep.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)


def reference(model):
    def make_dense(*_):
        for param in model.parameters():
            param.grad = param.grad.to_dense()

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, weight_decay=0.1)
    optimizer.register_step_pre_hook(make_dense)
    return train(model, optimizer)


@pytest.mark.parametrize("frozen", [False, True])
def test_every_kind_of_table_trains_at_the_cost_of_its_rows(frozen, tmp_path, capsys):
    model = Mixed().requires_grad_(not frozen)
    assert leanstep.offload(model, Mixed.NAMES, directory=tmp_path, memory=8 * MEMORY) is model
    optimizer = adamw(model.requires_grad_())
    torch.testing.assert_close(train(model, optimizer), reference(Mixed()))
    assert model.twin.weight is model.words.weight
    leanstep.summary(model, optimizer)
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[0] for line in lines if "rows in the batch" not in line] == ["small"]


def test_a_dynamic_table_keeps_its_rows(tmp_path):
    def run(offloaded):
        model = nn.Sequential(DynamicEmbedding(WIDTH, seed=0, dtype=torch.float64))
        model[0].assign(batch(0).unique(), torch.ones(len(batch(0).unique()), WIDTH).double())
        if offloaded:
            leanstep.offload(model, "0", directory=tmp_path, memory=MEMORY).cpu()
        return train(model, adamw(model))

    torch.testing.assert_close(run(True), run(False))


def test_names_never_become_paths(tmp_path):
    names = ["/outside", "a/b", "a_b", "A_B", "con", "x" * 300, "слова"]
    model = nn.ModuleDict({name: nn.Embedding(9, 2) for name in names})
    leanstep.offload(model, "*", directory=tmp_path / "rows")
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]
    assert len({path.name.lower() for path in (tmp_path / "rows").iterdir()}) == len(names)


def tie_to_a_layer(model):
    model.out = nn.Linear(WIDTH, ROWS)
    model.out.weight = model.own.weight


SPOILERS = {
    "tied to 'out.weight'": tie_to_a_layer,
    "scale_grad_by_freq": lambda model: setattr(model.own, "scale_grad_by_freq", True),
    "mode='max'": lambda model: setattr(model.bag, "mode", "max"),
    "meta device": lambda model: model.own.to("meta"),
    "shares its memory": lambda model: model.register_buffer("row", model.own.weight.data[0]),
    "no rows of floats": lambda model: setattr(model, "factors", nn.Parameter(torch.ones(0, 9))),
    "where there is no table": lambda model: setattr(model, "own", nn.Linear(2, 2)),
    "matches no name": lambda model: delattr(model, "own"),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_what_cannot_be_offloaded_is_refused_before_any_change(fault, tmp_path):
    SPOILERS[fault](model := Mixed())
    with pytest.raises(ValueError, match=fault):
        leanstep.offload(model, Mixed.NAMES, directory=tmp_path / "rows")
    assert type(model.words.weight) is nn.Parameter
    assert not (tmp_path / "rows").exists()


def test_a_directory_in_use_is_refused_before_any_change(tmp_path):
    first, second = leanstep.offload(Mixed(), "bag", directory=tmp_path), Mixed()
    with pytest.raises(OSError, match="Another table is using"):
        leanstep.offload(second, ["words", "bag"], directory=tmp_path)
    assert type(second.words.weight) is nn.Parameter
    with pytest.raises(ValueError, match="offloaded already"):
        leanstep.offload(first, "bag", directory=tmp_path)


@pytest.mark.parametrize("move", [lambda m: m.to("meta"), lambda m: m.to_empty(device="meta")])
def test_moving_a_model_leaves_its_tables_on_the_host(move, tmp_path):
    model = leanstep.offload(Mixed(), Mixed.NAMES, directory=tmp_path)
    model(batch(0)).sum().backward()
    before = dict(model.named_parameters())
    move(nn.Sequential(model)), move(model.words)
    assert list(dict(model.named_parameters())) == list(before)
    for name, param in model.named_parameters():
        stays = name.startswith(Mixed.NAMES)
        assert (param.is_cpu and param.grad.is_cpu and param is before[name]) == stays
    assert torch.equal(model.words(batch(0)), Mixed().words(batch(0)))


def test_casting_and_sharing_are_refused_before_any_change(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Embedding(ROWS, WIDTH))
    leanstep.offload(model, "1", directory=tmp_path).float()
    with pytest.raises(RuntimeError, match=r"Cast the model before leanstep\.offload"):
        model.half()
    with pytest.raises(RuntimeError, match="can't be shared"):
        model.share_memory()
    assert {param.dtype for param in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_moves_as_any_model(clone, tmp_path):
    model = leanstep.offload(Mixed(), "words", directory=tmp_path)
    assert clone(model).float().words.weight.dtype == torch.float32
    assert model.head.weight.dtype == model.words.weight.dtype == torch.float64


def tower(table):
    torch.manual_seed(0)
    return nn.Sequential(table, nn.Linear(WIDTH, 1)).double()


def train_on_ranks(kind, folder):
    source, model = folder / "start.safetensors", tower(nn.Embedding(ROWS + 1, WIDTH))
    options = {"directory": folder / "rows", "memory": MEMORY, "source": source}
    if kind == "sharded":
        model[0] = ShardedEmbedding(ROWS + 1, WIDTH, device="meta", dtype=torch.float64)
    if kind == "sharded in place":
        model = leanstep.offload(parallelize(model, "0"), "*.0", **options)
    else:
        model = leanstep.offload(model, "0", **options)
        if kind == "replicated":
            with pytest.raises(ValueError, match="Offload it after parallelize"):
                parallelize(model, "0")
        model = parallelize(model)
    found = train(model, adamw(model))
    leanstep.save_pretrained(model, folder / "trained")
    return found


@pytest.mark.parametrize("kind", ["sharded", "sharded in place", "replicated"])
def test_ranks_start_from_one_source_and_save_one_plain_model(kind, ranks, tmp_path):
    plain = tower(nn.Embedding(ROWS + 1, WIDTH))
    safetensors.save_file(plain.state_dict(), tmp_path / "start.safetensors")
    expected = reference(plain)
    for found in ranks(2, train_on_ranks, kind, tmp_path):
        torch.testing.assert_close(found, expected)
    saved = safetensors.load_file(tmp_path / "trained" / "model.safetensors")
    torch.testing.assert_close(saved, dict(plain.state_dict()))
