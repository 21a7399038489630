"""Dynamic tables are saved by id: whole or by increments, in memory or on disk, at any ranks."""

from unittest import mock

import pytest
import torch
from torch import nn

import leanstep
from leanstep._checkpoint import compaction
from leanstep.distributed import ShardedDynamicEmbedding
from leanstep.nn import DynamicEmbedding
from tests.checkpoint.runs import BATCH, WIDTH, Model, Run, is_whole, parts, size
from tests.checkpoint.test_followers import parts_opened
from tests.distributed import models
from tests.distributed.models import assert_close, assert_identical

SPREAD = 2**50 + 1  # Ids are far apart, and some are negative.
IDS = torch.arange(-600, 900) * SPREAD


class Stream(Run):
    """Its first step admits many ids. Later ones drift towards new ids."""

    def __init__(self, cls=DynamicEmbedding, name="AdamW", *, bits=None, **options):
        dtype = torch.float32 if bits else torch.float64
        model = Model(rows=1, dtype=dtype)
        model.table = cls(WIDTH, dtype=dtype, seed=0, **options)
        width = {"state_bits": bits} if bits else {}
        super().__init__("sparse", name, model=model, options=models.OPTIONS[name] | width)

    def fill(self):
        self.model(IDS[:600].repeat(2)).mean().backward()
        self.optimizer.step()
        return self

    def ids(self, generator):
        return (torch.randint(-20, 20, (BATCH,), generator=generator) + 2 * self.step) * SPREAD

    def weights(self):
        return contents(self.module)


def contents(model):
    with torch.no_grad():
        return {"rows": model.table(IDS), "head": model.head.weight.clone()}


def by_id(model):
    state = model.table.state_dict()
    order, waiting = state["row_ids"].argsort(), state["waiting"]
    by_row = {key: state[key][order] for key in ("rows", "row_ids", "last_used")}
    return by_row, waiting[waiting[:, 0].argsort()], state["clock"]


LIMITS = [{}, {"max_rows": 610}, {"min_count": 2}, {"max_idle": 14, "min_count": 2}]


@pytest.mark.parametrize("limits", LIMITS, ids=str)
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_chain_resumes_a_stream_and_can_be_followed(tmp_path, limits, on_disk):
    def start(name):
        return Stream(**limits, directory=tmp_path / name if on_disk else None)

    path, run, served = tmp_path / "chain", start("run").fill(), start("served").module.eval()
    for turn in range(4):
        run.train()
        run.module.table.remove(torch.tensor([-7 - turn, 2 * run.step + 9, 10**6]) * SPREAD)
        run.save(path, steps=0)
        with parts_opened() as opened:
            leanstep.load(path, served)
        assert len(opened) == 1
        assert_identical(served.table.ids(), run.module.table.ids())
        assert_close(contents(served), run.weights())
    assert len(parts(path)) == 4
    assert size(parts(path)[-1]) < size(parts(path)[0]) / 3
    resumed = start("resumed").train(2).load(path)
    assert_close(by_id(resumed.module), by_id(run.module))
    if "max_rows" not in limits:  # Which of equally old ids go depends on their rows' order.
        assert_close(resumed.train(6).weights(), run.train(6).weights())


@pytest.mark.parametrize("name", ["AdamW", "RowWiseAdagrad", "SmartDecayAdam"])
def test_a_whole_checkpoint_resumes_exactly(tmp_path, name):
    run = Stream(name=name, min_count=2).fill().train(5)
    leanstep.save(tmp_path, run.model, run.optimizer, extra=run.step)
    resumed = Stream(name=name, min_count=2).load(tmp_path)
    assert_identical(resumed.train(6).weights(), run.train(6).weights())


@pytest.mark.parametrize(("saved", "loaded"), [(8, 8), (8, 32), (32, 16)])
def test_narrow_state_loads_into_any_width(tmp_path, monkeypatch, saved, loaded):
    monkeypatch.setattr(compaction, "has_room", lambda *_: True)  # The base is tiny.
    run = Stream(bits=saved).fill().save(tmp_path, 2)
    assert len(parts(tmp_path)) == 2
    resumed = Stream(bits=loaded).load(tmp_path)
    torch.testing.assert_close(resumed.train().weights(), run.train().weights(), rtol=0, atol=2e-2)


def stream_on_ranks(path, cls, resume):
    run = Stream(cls, min_count=2)
    if resume:
        run.load(path)
    else:
        run.model(IDS[:600].repeat(2)[models.position()[0] :: models.position()[1]]).mean()
    for _ in range(2):
        run.module.table.remove(torch.tensor([-run.step - 1]) * SPREAD)
        run.save(path)
    return run.weights(), len(parts(path))


@pytest.mark.parametrize("cls", [ShardedDynamicEmbedding, DynamicEmbedding])
def test_a_chain_moves_between_numbers_of_ranks(ranks, tmp_path, cls):
    for turn, (count, kind) in enumerate([(2, cls), (3, ShardedDynamicEmbedding), (2, cls)]):
        wanted = stream_on_ranks(tmp_path / "alone", DynamicEmbedding, turn > 0)
        for found in ranks(count, stream_on_ranks, tmp_path / "ranks", kind, turn > 0):
            assert_close(found, wanted)
        assert wanted[1] == 2 * (turn + 1)
    assert_close(Stream(min_count=2).load(tmp_path / "ranks").weights(), wanted[0])


@pytest.mark.parametrize("change", [{"max_rows": 300}, {"bits": 32}], ids=["trimmed", "cast"])
def test_a_table_that_a_load_has_changed_does_not_continue_the_chain(tmp_path, change):
    Stream().fill().save(tmp_path, 2)
    run = Stream(**change).load(tmp_path).save(tmp_path, steps=0)
    assert is_whole(tmp_path)
    loaded = Stream(bits=change.get("bits")).load(tmp_path)
    assert_identical(by_id(loaded.module)[0], by_id(run.module)[0])


def test_reading_the_table_keeps_increments_small_and_loading_it_does_not(tmp_path):
    run = Stream().fill().save(tmp_path)
    state = run.module.state_dict()
    run.optimizer.state_dict()
    run.save(tmp_path)
    assert not is_whole(tmp_path)
    run.module.load_state_dict(state)
    run.save(tmp_path, steps=0)
    assert_close(by_id(Stream().load(tmp_path).module), by_id(run.module))


def test_an_empty_table_is_saved_and_a_misfit_is_refused(tmp_path):
    run = Stream().save(tmp_path, steps=0)
    assert Stream().fill().load(tmp_path).module.table.num_embeddings == 0
    run.fill().save(tmp_path)
    for table, message in [
        (nn.Embedding(600, WIDTH, dtype=torch.float64), "dynamic tables lacks"),
        (DynamicEmbedding(WIDTH + 1, dtype=torch.float64), "was saved with shape"),
    ]:
        model = Model()
        model.table = table
        with pytest.raises(ValueError, match=message):
            leanstep.load(tmp_path, model)
    with pytest.raises(ValueError, match="can't follow the ids"):
        leanstep.load(tmp_path, run.model, torch.optim.AdamW(run.model.parameters()))


@pytest.mark.parametrize("cls", [ShardedDynamicEmbedding, leanstep.distributed.ShardedEmbedding])
def test_torch_is_shown_no_key_of_a_table_since_it_sifts_them_for_each_module(tmp_path, cls):
    model = nn.ModuleList(cls(*[4] * (1 if cls is ShardedDynamicEmbedding else 2)) for _ in "abc")
    leanstep.save(tmp_path, model)
    with mock.patch.object(model, "load_state_dict") as load_state_dict:
        leanstep.load(tmp_path, model)
    assert not load_state_dict.call_args.args[0]
