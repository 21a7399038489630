"""A table starts from the rows of safetensors files, however those are laid out."""

import json
import os
import shutil

import pytest
import torch
from torch import nn

import leanstep
from leanstep.nn import EmbeddingCollection

save_file = pytest.importorskip("safetensors.torch").save_file

ROWS, WIDTH, KEY = 3000, 6, "body.words.weight"
TABLE = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(ROWS, (200,), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


def blank():
    body = nn.ModuleDict({"words": nn.Embedding(ROWS, WIDTH, device="meta")})
    return nn.ModuleDict({"body": body, "head": nn.Linear(WIDTH, 1)})


def opened(source, tmp_path, model=None, names="*.words"):
    model = blank() if model is None else model
    return leanstep.offload(model, names, directory=tmp_path / "rows", source=source)


def single(folder, key=KEY, table=TABLE):
    others = {"a.bias": torch.ones(3, dtype=torch.float64), "z.count": torch.tensor(1)}
    save_file({key: table, **others}, folder / "model.safetensors", {"format": "pt"})
    return folder / "model.safetensors"


def in_pieces(folder):
    """Write 12 pieces of odd lengths into three files, with an index."""
    pieces, places = TABLE.tensor_split([1, 1, *range(7, 2700, 300)]), {}
    for file in range(3):
        own = {f"body.words.shard_{i}.weight": pieces[i].clone() for i in range(file, 12, 3)}
        save_file(own, folder / f"part-{file}.safetensors")
        places |= dict.fromkeys(own, f"part-{file}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def without_index(folder):
    (in_pieces(folder) / "model.safetensors.index.json").unlink()
    (folder / "._part-0.safetensors").write_bytes(b"what macOS leaves on a share")
    return folder


def hub_cache(folder):
    (snapshot := folder.parent / "snapshot").mkdir()
    for number, file in enumerate(sorted(in_pieces(folder).iterdir())):
        (snapshot / file.name).symlink_to(file.rename(folder / f"blob{number}"))
    return snapshot


LAYOUTS = {
    "a file": single,
    "its folder": lambda folder: str(single(folder).parent),
    "pieces": in_pieces,
    "an index": lambda folder: in_pieces(folder) / "model.safetensors.index.json",
    "no index": without_index,
    "links": hub_cache,
    "a longer prefix": lambda folder: single(folder, f"bert.{KEY}"),
    "a shorter prefix": lambda folder: single(folder, "words.weight"),
    "a wrapper inside": lambda folder: single(folder, "body.language_model.words.weight"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_the_files(layout, folder, tmp_path):
    words = opened(LAYOUTS[layout](folder), tmp_path).body.words
    assert torch.equal(words(IDS), TABLE[IDS])
    assert torch.equal(words(torch.arange(ROWS)), TABLE)


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
)
def test_rows_are_cast_to_the_models_dtype(dtype, folder, tmp_path):
    words = opened(single(folder, table=TABLE.to(dtype)), tmp_path).body.words
    assert torch.equal(words(IDS), TABLE.to(dtype).float()[IDS])


def cut(path, size):
    os.truncate(path, size % path.stat().st_size)
    return path


def edited(path, old, new):
    path.write_bytes(path.read_bytes().replace(old, new))
    return path


def lacking(folder, *names):
    for name in names:
        (folder / name).unlink()
    return folder


def written(path, tensors):
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, path)
    return path


def two_epochs(folder):
    for epoch in "12":
        written(folder / f"epoch-{epoch}.safetensors", {KEY: TABLE})
    return folder


FAULTS = {
    "does not exist": lambda folder: folder / "absent.safetensors",
    r"no \*.safetensors": lambda folder: folder,
    "is truncated": lambda folder: cut(single(folder), -1),
    "no whole header": lambda folder: cut(single(folder), 40),
    "has 0 bytes": lambda folder: cut(single(folder), 0),
    "is damaged.*entry for": lambda folder: edited(single(folder), b"[3000,6]", b"[3000,7]"),
    "no index of": lambda folder: cut(in_pieces(folder) / "model.safetensors.index.json", -1),
    "part-1.safetensors' does not": lambda folder: lacking(in_pieces(folder), "part-1.safetensors"),
    "in 8 pieces": lambda folder: lacking(without_index(folder), "part-1.safetensors"),
    r"has the shape \(2999, 6\)": lambda folder: single(folder, table=TABLE[1:]),
    "as I32": lambda folder: single(folder, table=TABLE.int()),
    "nearest keys.*body.places": lambda folder: single(folder, "body.places.weight"),
    "nearest keys.*decoder": lambda folder: single(folder, "decoder.words.weight"),
    "could be any of": lambda folder: written(
        folder / "two", {f"{side}.{KEY}": TABLE for side in "ab"}
    ),
    "is quantized": lambda folder: written(
        folder / "scaled", {KEY: TABLE.to(torch.float8_e4m3fn), f"{KEY}_scale": torch.ones(())}
    ),
    "both in": two_epochs,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_source_is_refused_before_any_change(fault, folder, tmp_path):
    model = blank()
    with pytest.raises((ValueError, FileNotFoundError), match=fault):
        opened(FAULTS[fault](folder), tmp_path, model)
    assert model.body.words.weight.is_meta
    assert not model.body.words.sparse
    assert not (tmp_path / "rows").exists()


def test_a_key_that_two_tables_could_claim_is_neithers(folder, tmp_path):
    model = nn.ModuleDict({"users": blank().body, "films": blank().body})
    with pytest.raises(ValueError, match=r"can only be 'users\.words\.weight'"):
        opened(single(folder, "words.weight"), tmp_path, model, "users")


@pytest.mark.parametrize("fault", ["truncated", "changed"])
def test_a_source_that_is_written_to_gives_no_rows(fault, folder, tmp_path):
    path = single(folder)
    os.utime(path, (0, 0))
    words = opened(path, tmp_path).body.words
    words(torch.tensor([0]))
    cut(path, 1000) if fault == "truncated" else edited(path, TABLE[-1].numpy().data, bytes(24))
    with pytest.raises(OSError, match=rf"model\.safetensors' was {fault}"):
        words(torch.tensor([ROWS - 1]))


def test_a_checkpoint_knows_its_source_wherever_that_lies(folder, tmp_path):
    model = opened(in_pieces(folder), tmp_path / "first")
    leanstep.save(tmp_path / "checkpoint", model)
    moved = shutil.copytree(folder, tmp_path / "moved")
    leanstep.load(tmp_path / "checkpoint", opened(moved, tmp_path / "second"))
    edited(folder / "part-2.safetensors", TABLE[-1].numpy().data, bytes(24))
    with pytest.raises(ValueError, match="source"):
        leanstep.load(tmp_path / "checkpoint", opened(folder, tmp_path / "third"))


SHAPES = {"users": (50, 4), "tags": (9, 2), "items": (30, 4)}


@pytest.mark.parametrize("apart", [True, False])
def test_a_collection_starts_from_its_own_file_or_from_its_tables(apart, folder, tmp_path):
    whole = EmbeddingCollection(SHAPES)
    tables = {f"embedding_bags.{name}.weight": whole.table(name).detach() for name in SHAPES}
    path = written(folder / "tables.safetensors", tables if apart else whole.state_dict())
    ours = opened(path, tmp_path, EmbeddingCollection(SHAPES, device="meta"), "")
    ids = torch.randint(9, (20, 3))
    assert torch.equal(ours(ids), whole(ids))


def test_a_collection_in_another_order_is_refused(folder, tmp_path):
    path = written(folder / "tables.safetensors", EmbeddingCollection(SHAPES).state_dict())
    with pytest.raises(ValueError, match="other names, sizes or order"):
        opened(path, tmp_path, EmbeddingCollection(dict(reversed(SHAPES.items()))), "")
