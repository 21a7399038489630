"""`save_pretrained` writes plain safetensors, in bounded memory, and all or nothing."""

import errno
import json
import os

import pytest
import torch
from torch import nn

import leanstep
from leanstep._offload import pretrained
from leanstep.distributed import ShardedEmbedding

safetensors = pytest.importorskip("safetensors.torch")


def mixture(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(501, 3), nn.Linear(3, 7).bfloat16(), nn.BatchNorm1d(7))
    model.register_buffer("flags", torch.tensor([True, False, True]))
    model.register_buffer("turned", torch.randn(4, 5).double().T)
    model.register_buffer("nothing", torch.zeros(0, 2))
    model.tied = model[0]
    return model


def read(folder):
    """Read a folder as `transformers` does."""
    names = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        names = set(index["weight_map"].values())
    return {k: v for name in names for k, v in safetensors.load_file(folder / name).items()}


def assert_holds(folder, model):
    torch.testing.assert_close(read(folder), dict(model.state_dict()), rtol=0, atol=0)


def test_saves_of_one_file_and_of_several_replace_each_other(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / ".leanstep-saving-killed").mkdir()
    monkeypatch.setattr(pretrained, "_BLOCK_BYTES", 100)
    for seed, (size, files) in enumerate([(10**6, 2), (7000, 4), (7000, 4), (10**6, 2)]):
        monkeypatch.setattr(pretrained, "_FILE_BYTES", size)
        leanstep.save_pretrained(mixture(seed), tmp_path)
        assert_holds(tmp_path, mixture(seed))
        assert len(list(tmp_path.iterdir())) == files


@pytest.mark.parametrize("size", [10**6, 7000])
def test_a_save_that_fails_leaves_the_last_one_whole(size, tmp_path, monkeypatch):
    def fail_to_commit(source, target):
        if target.name in ("model.safetensors", "model.safetensors.index.json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        os.rename(source, target)

    monkeypatch.setattr(pretrained, "_FILE_BYTES", size)
    leanstep.save_pretrained(mixture(0), tmp_path)
    monkeypatch.setattr(type(tmp_path), "replace", fail_to_commit)
    with pytest.raises(OSError, match="No space"):
        leanstep.save_pretrained(mixture(1), tmp_path)
    assert_holds(tmp_path, mixture(0))


def test_a_trained_table_is_streamed_with_its_idle_rows_decayed(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "_BLOCK_BYTES", 2**16)
    dense, ours = nn.Embedding(50_000, 8), nn.Embedding(50_000, 8, device="meta")
    leanstep.save_pretrained(dense, tmp_path / "start")
    leanstep.offload(ours, "", directory=tmp_path / "rows", memory=2**18, source=tmp_path / "start")
    for table, family in ((dense, torch.optim), (ours, leanstep.optim)):
        optimizer = family.AdamW(table.parameters(), lr=0.1, weight_decay=0.5)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.arange(step, 50_000, 997)).sum().backward()
            optimizer.step()
    with torch.profiler.profile(profile_memory=True) as run:
        leanstep.save_pretrained(ours, tmp_path / "end")
    assert max(event.self_cpu_memory_usage for event in run.events()) < dense.weight.nbytes / 4
    torch.testing.assert_close(read(tmp_path / "end")["weight"], dense.weight.detach())
    with pytest.raises(ValueError, match="the source of an offloaded table"):
        leanstep.save_pretrained(ours, tmp_path / "start")


def test_a_tensor_with_no_values_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"'weight' is a Parameter of torch\.float32 on meta"):
        leanstep.save_pretrained(nn.Linear(2, 2, device="meta"), tmp_path / "model")
    assert not (tmp_path / "model").exists()


def save_shards(folder):
    whole = mixture()[0].weight.detach()
    table = ShardedEmbedding.from_pretrained(whole)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pretrained, "_BLOCK_BYTES", 1000)
        with pytest.raises(OSError, match="taken"):  # Only rank 0 can find that out.
            leanstep.save_pretrained(table, folder / "taken")
        leanstep.save_pretrained(table, folder)
    assert torch.equal(read(folder)["weight"], whole)


def test_shards_are_joined_and_ranks_fail_together(ranks, tmp_path):
    (tmp_path / "taken").touch()
    ranks(2, save_shards, tmp_path)
