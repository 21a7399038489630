"""Other libraries' ways to save and load, on a dynamic table and a collection."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import leanstep
from leanstep.nn import DynamicEmbedding, EmbeddingCollection
from tests.nn.helpers import IDS

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is disabled"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]

DATA = Path(__file__).parent
FIELDS = {"a": (7, 4), "b": (5, 4)}


class Layers:
    def build(self, fields=FIELDS):
        self.table, self.fields = DynamicEmbedding(4, min_count=2), EmbeddingCollection(fields)
        self.head = nn.Linear(12, 2)

    def forward(self, ids):
        fields = self.fields(torch.stack([ids % 7, ids % 5], 1))
        return self.head(torch.cat([self.table(ids), fields], 1))


class Model(Layers, nn.Module):
    def __init__(self, fields=FIELDS):
        super().__init__()
        self.build(fields)


def train(model, ids=IDS[:60], optimizer=None):
    optimizer = optimizer or leanstep.optim.AdamW(model.train().parameters(), lr=0.1)
    for batch in (ids, ids[:40], ids[:20]):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return model


def assert_goes_on_alike(loaded, model, optimizers=(None, None)):
    pairs = zip((loaded, model), optimizers, strict=True)
    found, wanted = (train(m, IDS[30:90], o).eval()(IDS) for m, o in pairs)
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_from_the_meta_device(assign):
    model = train(Model().double())
    with torch.device("meta"):
        empty = Model()
    if not assign:
        empty.double().to_empty(device="cpu")
    empty.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=assign)
    assert_goes_on_alike(empty, model)


def test_entries_may_come_one_at_a_time():
    model, loaded = train(Model()), train(Model(), IDS[100:])
    *entries, last = sorted(model.state_dict().items(), reverse=True, key=lambda e: len(e[0]))
    for key, value in entries:
        loaded.load_state_dict({key: value}, strict=False)
    assert last[0] == "head.bias"
    loaded.load_state_dict(dict([last]), strict=False)
    assert_goes_on_alike(loaded, model)
    loaded.load_state_dict({"table.rows": model.state_dict()["table.rows"]}, strict=False)
    with pytest.raises(RuntimeError, match="part of a state dict"):
        loaded(IDS)


def test_a_plain_table_never_takes_the_rows():
    state = train(Model()).table.state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Embedding(*state["rows"].shape).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="floating point"):
        nn.EmbeddingBag.from_pretrained(state["weight"], freeze=False)


def test_a_write_to_the_state_dict_is_not_lost_in_silence():
    table = train(Model()).table
    with pytest.raises(RuntimeError, match="would not reach the table"):
        table.state_dict()["rows"].copy_(torch.zeros(table.num_embeddings, 4))


@pytest.mark.parametrize("in_background", [False, True])
def test_torch_s_distributed_checkpoint(tmp_path, in_background):
    models = Model(), Model()
    optimizers = [leanstep.optim.AdamW(model.parameters(), lr=0.1) for model in models]
    train(models[1], optimizer=optimizers[1])
    state, saved = (
        dict(zip(("model_state_dict", "optim_state_dict"), get_state_dict(*pair), strict=True))
        for pair in zip(models, optimizers, strict=True)
    )
    if in_background:
        dcp.async_save(saved, checkpoint_id=tmp_path, no_dist=True).result()
    else:
        dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    set_state_dict(models[0], optimizers[0], **state)
    assert_goes_on_alike(*models, optimizers)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("size", [100, "1GB"])
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}], ids=str)
def test_accelerate(tmp_path, size, device_map):
    accelerate, model = pytest.importorskip("accelerate"), train(Model())
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path, max_shard_size=size)
    with accelerate.init_empty_weights():
        empty, other = Model(), Model({"a": (5, 4), "b": (7, 4)})
    loaded = accelerate.load_checkpoint_and_dispatch(empty, str(tmp_path), device_map=device_map)
    assert_goes_on_alike(loaded, model)
    with pytest.raises(ValueError, match="other names, sizes or order"):
        accelerate.load_checkpoint_in_model(other, str(tmp_path), device_map={"": "cpu"})


@pytest.mark.parametrize("size", [100, "1GB"])
def test_from_pretrained(tmp_path, size):
    transformers = pytest.importorskip("transformers")

    class Pretrained(Layers, transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.build()
            self.post_init()

        def _init_weights(self, module):
            for param in module.parameters(recurse=False):
                nn.init.normal_(param, std=0.02)

    model = train(Pretrained(transformers.PretrainedConfig()))
    model.save_pretrained(tmp_path, max_shard_size=size)
    assert_goes_on_alike(Pretrained.from_pretrained(tmp_path, local_files_only=True), model)


def sample():
    """This wrote format-2.pt, and the checkpoint in tests/checkpoint/data/format-2-starts."""
    table = DynamicEmbedding(2, min_count=2, seed=11, dtype=torch.float64)
    nn.init.uniform_(table.weight, 1, 2)
    table(IDS[[0, 0, 1]])
    return table


def test_the_saved_samples_load():
    tables = [DynamicEmbedding(2, min_count=2, dtype=torch.float64) for _ in range(2)]
    tables[0].load_state_dict(torch.load(DATA / "format-2.pt", weights_only=True))
    leanstep.load(DATA.parent / "checkpoint" / "data" / "format-2-starts", tables[1])
    for table in tables:
        torch.testing.assert_close(table(IDS[[1, 2, 2, 3]]), sample()(IDS[[1, 2, 2, 3]]))
