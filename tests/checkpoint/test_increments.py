"""Increments hold what has changed, and a chain of them loads as the run that wrote it."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import leanstep
from leanstep._checkpoint import compaction
from leanstep._tables import changes
from leanstep._tables.cohort import Cohort
from leanstep.nn import EmbeddingCollection
from tests.checkpoint.runs import ROWS, WIDTH, Model, Run, is_whole, parts, size, weights
from tests.distributed import models
from tests.distributed.models import assert_close, assert_identical
from tests.insides import table_of

REPLAYED = {"lr": 0.05, "weight_decay": 0.01}


def reference(name, steps, **options):
    return Run("dense" if name in models.IN_TORCH else "sparse", name, **options).train(steps)


@pytest.mark.parametrize(
    ("name", "options"), [*((name, None) for name in models.OPTIONS), ("Adam", REPLAYED)]
)
def test_a_chain_resumes_the_run_under_every_optimizer(tmp_path, name, options):
    Run("sparse", name, options=options).save(tmp_path, 4)
    assert len(parts(tmp_path)) == 4
    served = Model("dense", seed=5)
    leanstep.load(tmp_path, served)
    wanted = reference(name, 12, options=options)
    assert_close(weights(served), wanted.weights())
    wanted.train(5)
    for kind in ["sparse", "dense"] if name in models.IN_TORCH else ["sparse"]:
        resumed = Run(kind, name, options=options, seed=5).load(tmp_path)
        assert_close(resumed.train(5).weights(), wanted.weights())


def test_every_back_end_writes_and_reads_a_chain(tmp_path, backend):
    with mock.patch.object(Run, "ids", lambda self, _: torch.arange(12) * self.step):
        device = torch.get_default_device()
        with torch.device("cpu"):
            wanted, run = reference("AdamW", 9).weights(), Run(model=Model().to(device))
            run.model.register_forward_pre_hook(lambda _, ids: ids[0].to(device))
            run.model.register_forward_hook(lambda *call: call[-1].cpu())
            run.save(tmp_path, 3)
            served = Model(seed=5).to(device)
            leanstep.load(tmp_path, served)
            assert len(parts(tmp_path)) == 3
            assert_close(weights(served.cpu()), wanted)


def save_on_ranks(path, kind):
    Run(kind).save(path, 4)


def resume_on_ranks(path, kind):
    return Run(kind, seed=5).load(path).save(path, 2).weights()


@pytest.mark.parametrize("kind", ["sharded", "sparse"])
def test_a_chain_moves_between_numbers_of_ranks(ranks, tmp_path, kind):
    ranks(2, save_on_ranks, tmp_path, kind)
    assert len(parts(tmp_path)) == 4
    for found in ranks(3, resume_on_ranks, tmp_path, "sharded"):
        assert_close(found, reference("AdamW", 18).weights())
    assert len(parts(tmp_path)) == 6
    assert_identical(*ranks(2, resume_on_ranks, tmp_path, "sparse"))
    assert_close(Run("dense").load(tmp_path).train().weights(), reference("AdamW", 27).weights())


def edit_on_one_rank(path):
    run = Run("sharded").save(path, 2)
    if models.position()[0] == 1:
        run.module.table.weight.detach().mul_(2)
    return run.save(path).weights()


def test_a_rank_that_loses_track_has_all_write_their_shards(ranks, tmp_path):
    wanted = ranks(2, edit_on_one_rank, tmp_path)[0]
    assert_close(Run().load(tmp_path).weights(), wanted)


def test_an_increment_has_the_rows_touched_and_sweeps_nothing(tmp_path):
    run = Run(rows=100_000, dtype=torch.float32).save(tmp_path)
    run.ids = lambda generator: torch.randint(100_000, (12,), generator=generator)
    run.train(2)
    with (
        mock.patch.object(Cohort, "flush") as sweep,
        mock.patch.object(changes, "_checksum") as read,
    ):
        run.save(tmp_path, 2, steps=100)
    assert not any(call.args[0] for call in sweep.call_args_list)
    assert not read.called
    assert size(parts(tmp_path)[-1]) < 1.2 * 1200 * WIDTH * 4 * 3 + 12_000


def assign(run):
    run.module.table.weight[torch.tensor([2000, 7])] = 1.0


def through_a_row(run):
    run.module.table.weight[2001].add_(1)


def reset_a_moment(run):
    run.optimizer.state[run.module.table.weight]["exp_avg"][:3] = 1


def renormalize(run):
    nn.functional.embedding(torch.tensor([2002]), run.module.table.weight, max_norm=0.5)


def read_everything(run):
    copy.deepcopy(run.model.state_dict()), run.optimizer.state_dict()


def evaluate_and_train(run):
    run.module.table.weight @ run.module.head.weight.T
    with torch.enable_grad():
        run.train()


def flush(run):
    run.optimizer.flush()


def scale(run):
    run.module.table.weight.mul_(0.5)


def through_a_row_of_data(run):
    run.module.table.weight.data[2002] = 3


def through_data(run):
    alias = run.module.table.weight.data
    alias[2003] = 3


def through_numpy(run):
    run.module.table.weight.detach().numpy()[2004] = 3


def through_a_kept_alias(run):
    alias = run.module.table.weight.data
    with torch.enable_grad():
        run.train()
    alias[2005] = 3


def replace_the_memory(run):
    run.module.table.weight.data = run.module.table.weight.data * 2


def load_weights(run):
    run.module.load_state_dict(Model(seed=3).state_dict())


def load_state(run):
    state = copy.deepcopy(run.optimizer.state_dict())
    state["state"][0]["exp_avg"] += 1
    run.optimizer.load_state_dict(state)


def step_densely(run):
    run.module.table.weight.grad = torch.ones_like(run.module.table.weight)
    run.optimizer.step()


def step_with_another_optimizer(run):
    leanstep.optim.SGD(run.model.parameters(), lr=0.1).step()


BY_ROWS = [assign, through_a_row, reset_a_moment, renormalize, through_a_kept_alias]
BY_ROWS += [through_a_row_of_data, through_data]
READS = [read_everything, evaluate_and_train, flush]
WHOLE = [scale, through_numpy, replace_the_memory, load_weights, load_state]
WHOLE += [step_densely, step_with_another_optimizer]


@pytest.mark.parametrize("name", ["AdamW", "SparseAdam"])
@pytest.mark.parametrize("edit", BY_ROWS + READS + WHOLE)
def test_no_edit_is_lost(tmp_path, name, edit):
    run = Run("sparse", name).save(tmp_path, 2)
    for steps in (0, 2):
        with torch.no_grad():
            edit(run)
        run.save(tmp_path, steps=steps)
        assert steps or is_whole(tmp_path) == (edit in WHOLE)
        loaded = Run("sparse", name, seed=5).load(tmp_path)
        assert_close(loaded.weights(), run.weights())
    assert_close(loaded.train().weights(), run.train().weights())


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize("name", ["AdamW", "SparseAdam"])
@pytest.mark.parametrize("steps", [0, 1])
def test_an_alias_that_outlives_a_save_is_not_missed(tmp_path, name, steps):
    run = Run("sparse", name).train()
    array = run.module.table.weight.detach().numpy()
    run.save(tmp_path).train(steps)
    array[2000] = 3
    del array
    run.save(tmp_path)
    assert_close(Run("sparse", name).load(tmp_path).weights(), run.weights())


class Several(Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.twin = self.table
        self.frozen = nn.Embedding(3000, WIDTH).requires_grad_(False)
        self.small = nn.Embedding(ROWS, 1, sparse=True, dtype=torch.float64)
        self.bias = nn.Parameter(torch.zeros(ROWS, dtype=torch.float64))

    def forward(self, ids):
        return super().forward(ids) + self.small(ids)[:, 0] + leanstep.gather(self.bias, ids)


def test_each_table_is_written_whole_or_by_rows_on_its_own(tmp_path):
    run = Run(model=Several()).save(tmp_path, 2)
    with torch.no_grad():
        run.module.small.weight.mul_(2)
        run.module.frozen.weight[5] = 0
    run.save(tmp_path)
    whole = {key for key, _ in run.module.named_parameters() if is_whole(tmp_path, f"model.{key}")}
    assert whole == {"small.weight", "head.weight"}
    run.save(tmp_path)
    assert len(parts(tmp_path)) == 4
    untied = Several(seed=5)
    untied.twin = copy.deepcopy(untied.table)
    leanstep.load(tmp_path, untied)
    resumed = Run(model=Several(seed=5)).load(tmp_path)
    for loaded in (untied, resumed.module):
        torch.testing.assert_close(loaded.state_dict(), run.module.state_dict())
    resumed.save(tmp_path)
    assert not any(is_whole(tmp_path, f"model.{name}.weight") for name in ("twin", "frozen"))
    leanstep.load(tmp_path, untied)
    torch.testing.assert_close(untied.state_dict(), run.train().module.state_dict())


def test_a_run_that_is_rolled_back_continues_the_earlier_chain(tmp_path):
    run, served = Run().save(tmp_path, 2), Model(seed=5)
    leanstep.save(tmp_path, run.train().model, run.optimizer, incremental=True, keep=2)
    leanstep.load(tmp_path, served)
    run.step = leanstep.load(tmp_path, run.model, run.optimizer, back=1)
    run.save(tmp_path, steps=5)
    assert len(parts(tmp_path)) == 3 == len(list(tmp_path.glob("data-*")))
    leanstep.load(tmp_path, served)
    assert_close(weights(served), reference("AdamW", 11).weights())


@pytest.mark.parametrize("steps", [0, 3])
def test_rows_that_moved_are_redone_though_the_run_has_turned_lazy(tmp_path, steps):
    run, served = Run().save(tmp_path, 2).train(steps), Model(seed=5)
    run.optimizer.param_groups[0]["lazy"] = True
    run.save(tmp_path, steps=0)
    leanstep.load(tmp_path, served)
    assert_close(weights(served), run.weights())


@pytest.mark.parametrize("name", ["AdamW", "RowWiseAdagrad"])
def test_a_model_can_be_saved_without_its_optimizer(tmp_path, name):
    run, served = Run("sparse", name), Model(seed=5)
    for _ in range(3):
        leanstep.save(tmp_path, run.train().model, incremental=True)
    assert len(parts(tmp_path)) == 3
    leanstep.load(tmp_path, served)
    assert_close(weights(served), run.weights())
    assert (size(parts(tmp_path)[0]) > 2 * ROWS * WIDTH * 8) == (name == "AdamW")


class Collected(Model):
    def __init__(self, rows=(ROWS, 500), **options):
        super().__init__(**options)
        shapes = {"a": (rows[0], 3), "b": (ROWS, 2), "c": (rows[1], 3)}
        self.table = EmbeddingCollection(shapes, dtype=torch.float64)
        self.frozen = EmbeddingCollection({"a": (3000, WIDTH)}).requires_grad_(False)

    def forward(self, ids):
        return super().forward(torch.stack([ids, ROWS - 1 - ids, ids % 500], 1))


def test_collections_are_saved_by_rows(tmp_path):
    run, served = Run(model=Collected()).save(tmp_path, steps=0), Collected()
    for _ in range(2):
        with torch.no_grad():
            run.module.table.table("c")[499] += 1
        leanstep.load(tmp_path, served)
        run.save(tmp_path, 2)
    for key in ("table.weights.3", "table.weights.2", f"frozen.weights.{WIDTH}"):
        assert not is_whole(tmp_path, f"model.{key}")
    leanstep.load(tmp_path, served)
    assert_close(served.state_dict(), run.module.state_dict())
    resumed = Run(model=Collected()).load(tmp_path)
    assert_close(resumed.train().module.state_dict(), run.train().module.state_dict())


def test_a_collection_of_other_tables_is_refused_before_it_is_overwritten(tmp_path):
    leanstep.save(tmp_path, Collected())
    other = Collected(rows=(500, ROWS), seed=5)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match="other names, sizes or order"):
        leanstep.load(tmp_path, other)
    assert_identical(other.state_dict(), before)


def test_the_first_save_may_come_before_the_first_step(tmp_path):
    run = Run().save(tmp_path, steps=0).save(tmp_path)
    assert len(parts(tmp_path)) == 2
    assert_close(Run(seed=5).load(tmp_path).weights(), run.weights())


def test_options_may_change_within_an_increment(tmp_path):
    run, wanted = Run("sparse", "Adam").save(tmp_path), reference("Adam", 3)
    for decay in (0.1, 0.0):
        for each in (run, wanted):
            each.optimizer.param_groups[0].update(weight_decay=decay, betas=(0.8, 0.9 + decay / 2))
            each.train(2)
    run.save(tmp_path, steps=0)
    assert len(parts(tmp_path)) == 2
    assert_close(Run("sparse", "Adam").load(tmp_path).weights(), wanted.weights())


def test_a_chain_may_be_longer_than_the_history(tmp_path):
    run = Run("sparse", rows=20_000).save(tmp_path)
    run.ids = lambda _: torch.arange(12)
    run.save(tmp_path, steps=1100)
    assert len(parts(tmp_path)) == 2
    assert_close(Run(rows=20_000).load(tmp_path).weights(), run.weights())


@pytest.mark.parametrize(
    ("dtype", "bits", "tolerance"),
    [
        (torch.float32, 32, 1e-6),
        (torch.float32, 16, 1e-3),
        (torch.float32, 8, 2e-2),
        (torch.bfloat16, 32, 5e-2),
    ],
)
@pytest.mark.parametrize("increments", [0, 2])
def test_narrow_state_loads_into_any_width(tmp_path, dtype, bits, tolerance, increments):
    options = models.OPTIONS["AdamW"]
    run = Run(options=options | {"state_bits": bits}, dtype=dtype).train()
    leanstep.save(tmp_path, run.model, run.optimizer, extra=run.step, incremental=increments > 0)
    run.save(tmp_path, increments)
    assert len(parts(tmp_path)) == 1 + increments
    saved, later = run.weights(), run.train().weights()
    for kind, theirs in (("sparse", bits), ("sparse", 32), ("sparse", 8), ("dense", None)):
        width = {"state_bits": theirs} if theirs else {}
        loaded = Run(kind, options=options | width, dtype=dtype, seed=5).load(tmp_path)
        torch.testing.assert_close(loaded.weights(), saved, rtol=0, atol=tolerance)
        assert ("exp_avg_codes" in loaded.optimizer.state[loaded.module.table.weight]) == (
            theirs == 8
        )
        # Another width rounds the next steps in its own way.
        atol = max(tolerance, 2e-2 if theirs == 8 else 1e-5)
        torch.testing.assert_close(loaded.train().weights(), later, rtol=0, atol=atol)


def test_a_chain_takes_at_most_twice_the_space_of_a_whole_checkpoint(tmp_path):
    run, lengths = Run(), []
    leanstep.save(tmp_path / "whole", run.model, run.optimizer)
    for _ in range(40):
        run.save(tmp_path / "chain", steps=5)
        assert size(tmp_path / "chain") <= 2 * size(tmp_path / "whole")
        lengths.append(len(parts(tmp_path / "chain")))
    assert max(lengths) > 10
    assert lengths.count(1) > 1
    assert_close(Run().load(tmp_path / "chain").weights(), reference("AdamW", 200).weights())


@pytest.mark.filterwarnings("ignore:.*no closed form:leanstep.DenseCostWarning")
def test_steps_that_a_load_must_replay_shorten_the_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(compaction, "_ALLOWANCE", 0)
    for name, options, length in (("AdamW", None, 2), ("Adam", REPLAYED, 1)):
        Run("sparse", name, options=options, rows=100_000).save(tmp_path).save(tmp_path, steps=25)
        assert len(parts(tmp_path)) == length


def test_a_big_table_that_is_always_written_whole_is_named(tmp_path):
    model = Model(rows=40_000)
    run = Run(model=model)
    run.optimizer = torch.optim.SparseAdam(model.table.parameters())
    with pytest.warns(
        leanstep.DenseCostWarning, match="table.weight was written whole.*no optimizer of"
    ):
        run.save(tmp_path, 4)
    served = Model(seed=5, rows=40_000)
    leanstep.load(tmp_path, served)
    assert_identical(weights(served), run.weights())


def test_saved_and_loaded_models_are_freed_at_once(tmp_path):
    run, served = Run(model=Several()).save(tmp_path, 2), Several()
    leanstep.load(tmp_path, served)
    moments = table_of(served.table.weight).changes.recent
    held = [weakref.ref(t) for t in (run.module.frozen.weight, served.table.weight, moments)]
    gc.disable()
    try:
        del run, served, moments
        assert [ref() is None for ref in held] == [True] * 3
    finally:
        gc.enable()
