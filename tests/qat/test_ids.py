"""A file gives torch's rows for every id, or no answer, or is never written."""

import copy
import importlib.util
from functools import partial

import pytest
import torch
from torch import nn

from leanstep import qat
from leanstep.distributed import ShardedEmbedding
from leanstep.nn import DynamicEmbedding, EmbeddingCollection

from .files import in_openvino, run

pytestmark = pytest.mark.usefixtures("quick_export")
ROWS = 1009
SMALL = torch.arange(12).view(6, 2)


class Hashed(nn.Module):
    """A table whose row `i` is `i`, which quantization keeps exactly."""

    def __init__(self, *hashes):
        super().__init__()
        self.hashes = hashes
        self.table = nn.Embedding.from_pretrained(torch.arange(ROWS).float()[:, None])

    def forward(self, ids):
        return torch.cat([self.table(each(ids)).flatten(1) for each in self.hashes], 1)


def exported(model, file, *example, target=None):
    """Return a function that runs the model's file in the runtime that it is for."""
    qat.export_onnx(qat.prepare(copy.deepcopy(model), example), example, file, target=target)
    return in_openvino(file) if target == "openvino" else lambda *given: run(file, *given)[0]


def any_ids(dtype):
    limits = torch.iinfo(dtype)
    ids = torch.randint(limits.min, limits.max, (500, 2)) >> torch.randint(limits.bits, (500, 2))
    return torch.cat([ids, torch.tensor([[limits.min, limits.max], [0, -1]])]).to(dtype)


def gives_no_answer(serve, *inputs):
    try:
        return bool(serve(*inputs).isnan().all())
    except Exception:
        return True


def in_place(ids):
    ids = ids.clone().div_(-77, rounding_mode="trunc")
    ids **= 5
    return ids % ROWS


DIVISIONS = [
    lambda ids: ids % ROWS,
    lambda ids: ids // 7 % ROWS,
    lambda ids: ids.fmod(ROWS).abs(),
    lambda ids: torch.div(ids, ROWS, rounding_mode="floor") % ROWS,
    lambda ids: ids.divide(ROWS, rounding_mode="trunc") % ROWS,
]
MIXTURES = [
    in_place,
    lambda ids: torch.div(ids, ids.flip(1) % 99 + 1, rounding_mode="floor") % ROWS,
    lambda ids: (ids * 31).sum(-1, keepdim=True) % ROWS,
    lambda ids: (ids ^ (ids >> 33)) * 0x5851F42D4C957F2D % ROWS,
]


@pytest.mark.parametrize(
    ("target", "dtype", "hashes"),
    [
        (None, torch.int64, DIVISIONS + MIXTURES),
        ("tensorrt", torch.int64, DIVISIONS[:1]),
        ("openvino", torch.int32, DIVISIONS),
    ],
)
def test_hashed_ids_from_the_whole_range_read_torchs_rows(target, dtype, hashes, file):
    model, ids = Hashed(*hashes), any_ids(dtype)
    assert torch.equal(exported(model, file, SMALL.to(dtype), target=target)(ids), model(ids))


def keyed():
    (table := DynamicEmbedding(4))(SMALL)
    return table


@pytest.mark.parametrize(
    ("make", "target", "message"),
    [
        (partial(Hashed, lambda ids: ids.prod(1, True) % ROWS), None, "by way of prod"),
        (partial(Hashed, DIVISIONS[0]), "openvino", "hashes the int64 input ids.*Pass int32"),
        (partial(Hashed, lambda ids: ids.clamp(0, 9)), "openvino", "has rows for ids.*Pass int32"),
        (keyed, "openvino", "has rows for ids.*Pass int32"),
    ],
)
def test_ids_that_the_runtime_would_get_wrong_are_refused(make, target, message, file, monkeypatch):
    find = importlib.util.find_spec  # No refusal needs OpenVINO to be installed.
    monkeypatch.setattr(importlib.util, "find_spec", lambda n: None if n == "openvino" else find(n))
    with pytest.raises(ValueError, match=message):
        exported(make(), file, SMALL, target=target)
    assert not list(file.parent.iterdir())


class Lookups(nn.Module):
    """Each way to read a row, with a column of ids for each."""

    def __init__(self):
        super().__init__()
        self.table, self.bag = nn.Embedding(20, 2), nn.EmbeddingBag(20, 2)
        self.several = EmbeddingCollection({"first": (20, 2), "second": (20, 2)})
        self.bare = nn.Parameter(torch.randn(20, 2))

    def forward(self, ids):
        return (
            self.table(ids[:, 0])
            + self.bag(ids[:, 1:2])
            + self.several(ids[:, 2:4])[:, :2]
            + nn.functional.embedding(ids[:, 4], self.bare)
            + self.bare.index_select(0, ids[:, 5])
            + self.bare.gather(0, ids[:, 6:7].expand(-1, 2))
            + self.table(ids[:, 7] * 4)
            + self.bare[ids[:, 8]]
        )


@pytest.mark.parametrize("target", [None, "openvino", "tensorrt"])
def test_an_id_that_torch_refuses_gets_no_answer(target, file):
    model, good = Lookups(), torch.randint(5, (3, 9))
    serve = exported(model, file, good, target=target)
    good[0, 8] = -1  # Indexing does count from the end.
    torch.testing.assert_close(serve(good), model(good), rtol=0, atol=1e-5)
    for column in range(9):
        for wrong in (-1 if column < 8 else -21, 20, 2**30, 2**32 + 1, 1 - 2**32):
            ids = good.clone()
            ids[1, column] = wrong
            with pytest.raises((IndexError, RuntimeError)):
                model(ids)
            assert gives_no_answer(serve, ids), (column, wrong)


@pytest.mark.parametrize("target", [None, "openvino"])
def test_offsets_that_make_no_bags_get_no_answer(target, file):
    model, ids, good = nn.EmbeddingBag(20, 2), torch.arange(6), torch.tensor([0, 2, 6])
    serve = exported(model, file, ids, good, target=target)
    torch.testing.assert_close(serve(ids, good), model(ids, good))
    for offsets in ([1, 2, 4], [0, 4, 2], [0, 2, -1], [0, 2, 7], [0, 2, 2**32 + 3]):
        assert gives_no_answer(serve, ids, torch.tensor(offsets)), offsets


def test_a_sharded_table_is_refused(file):
    model = nn.Sequential(ShardedEmbedding(20, 2), nn.Linear(2, 2))
    qat.calibrate(qat.prepare(model, (SMALL,)), [SMALL])
    with pytest.raises(TypeError, match="0 is a ShardedEmbedding"):
        qat.export_onnx(model, (SMALL,), file)


def test_a_dynamic_table_with_a_forward_of_its_own_is_refused(file):
    class Folded(DynamicEmbedding):
        def forward(self, ids):
            return super().forward(ids % ROWS)

    with pytest.raises(TypeError, match="Folded overrides a dynamic table's forward"):
        exported(Folded(2), file, SMALL)
