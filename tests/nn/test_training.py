"""Dynamic tables train as a dense table does, in which admission resets a row."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import leanstep
from leanstep import optim
from leanstep._history.layout import LONGEST_PANEL
from leanstep._tables import cohort
from leanstep.nn import DynamicEmbedding, DynamicEmbeddingBag
from tests.nn.helpers import (
    IDS,
    WIDTH,
    Reference,
    loss_of,
    read,
    starts,
    step,
    stream,
    table_of,
    train_both,
)
from tests.optimizers import LAZY, LIKE_TORCH, VARIANTS, Config

ADAMW = Config(optim.AdamW, {"lr": 0.05, "weight_decay": 0.1})
LIMITS = {"max_rows": 30, "min_count": 2, "max_idle": 12}


def both(config=ADAMW, cls=DynamicEmbedding, mode=None, **limits):
    table = table_of(cls, **limits, **({"mode": mode} if mode else {}))
    lazy = config in LAZY
    return (
        table,
        config(table.parameters()),
        Reference(config if lazy else config.twin, lazy, **limits),
    )


@pytest.mark.parametrize("config", LIKE_TORCH + LAZY + VARIANTS, ids=str)
def test_every_optimizer(config):
    with warnings.catch_warnings():
        if getattr(config, "dense_cost", False):
            warnings.simplefilter("ignore", leanstep.DenseCostWarning)
        train_both(*both(config, **LIMITS), stream(40))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("config", [ADAMW, Config(optim.Adam, {"weight_decay": 0.1})], ids=str)
def test_rows_that_outwait_the_history_of_a_growing_table(config, on_disk, tmp_path, monkeypatch):
    monkeypatch.setattr(cohort, "_LONGEST_HISTORY", LONGEST_PANEL)  # the least allowed
    monkeypatch.setattr(cohort, "_REPLAY_ROUND", 8)
    table = table_of(directory=tmp_path if on_disk else None)
    batches = (torch.arange(2 * len(IDS)) // 2).split(1)
    train_both(table, config(table.parameters()), Reference(config.twin), batches)


def test_threads_change_nothing():
    ids, results, before = torch.randint(5000, (3, 6000)), [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        try:
            table = DynamicEmbedding(32, seed=0, max_rows=4000)
            optimizer = ADAMW(table.parameters())
            for batch in ids:
                step(table, optimizer, batch)
            results.append(table.state_dict())
        finally:
            torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_growth_on_every_back_end(backend):
    with torch.device("cpu"):
        train_both(*both(), stream(40))


@given(
    st.fixed_dictionaries(
        {
            "max_rows": st.none() | st.integers(8, 30),
            "min_count": st.integers(1, 3),
            "max_idle": st.none() | st.integers(1, 6),
        }
    ),
    st.lists(st.sampled_from(["remove", "flush", "copy", "reload", "serve"]), max_size=6),
)
def test_any_limits_with_any_interruptions(limits, events):
    table, optimizer, reference = both(**limits)
    for i, event in enumerate(events):
        train_both(table, optimizer, reference, stream(3, seed=i, start=3 * i))
        if event == "remove":
            table.remove(IDS[::3])
            reference.remove(range(0, len(IDS), 3))
        elif event == "flush":
            optimizer.flush()
        elif event == "copy":
            optimizer, table = copy.deepcopy((optimizer, table))
        elif event == "reload":
            saved = table.state_dict(), optimizer.state_dict()
            table, optimizer, _ = both(**limits)
            table.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        else:
            table.eval()(IDS)
            read(table.train(), IDS)
    train_both(table, optimizer, reference, stream(8, start=3 * len(events)))


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("min_count", [1, 2])
def test_bags(mode, min_count):
    pooling = "sum" if mode == "weighted" else mode
    table, optimizer, reference = both(cls=DynamicEmbeddingBag, mode=pooling, min_count=min_count)
    for i, places in enumerate(stream(30)):
        offsets = torch.tensor([0, 3, 3, 7]) if i % 2 else None
        places = places if i % 2 else places.view(2, 4)
        weights = torch.rand(places.shape, dtype=torch.float64, requires_grad=i % 3 == 0)
        options = {
            "offsets": offsets,
            "per_sample_weights": weights if mode == "weighted" else None,
        }
        rows, order = reference.look_up(places).flatten(0, -2), torch.arange(8).view(places.shape)
        results = (
            table(IDS[places], **options),
            F.embedding_bag(order, rows, mode=pooling, **options),
        )
        torch.testing.assert_close(*results)
        with torch.no_grad():
            torch.testing.assert_close(table(IDS[places], **options), results[1])
        (loss_of(results[0]) - loss_of(results[1])).backward()
        assert table.weight.grad.is_sparse
        assert weights.grad is None or weights.grad.abs().max() < 1e-9
        reference.weight.grad.neg_()
        optimizer.step()
        optimizer.zero_grad()
        reference.step()


@pytest.mark.parametrize("how", ["one graph", "accumulation", "GradManager", "retained"])
def test_growth_and_eviction_while_gradients_are_pending(how):
    table, optimizer, reference = both(max_rows=200)
    manager, kept = leanstep.GradManager().attach(table.parameters()), []
    train_both(table, optimizer, reference, [torch.arange(3)])  # Rows fall behind.
    optimizer.zero_grad()
    for i in range(5):
        batches = torch.arange(90 * i, 90 * i + 180).remainder(len(IDS)).split([1, 9, 70, 100])
        losses = []
        with manager if how == "GradManager" else torch.enable_grad():
            for places in batches:
                losses.append(loss_of(table(IDS[places])))
                loss_of(reference.look_up(places, table.ids())).backward()
                if how == "accumulation":
                    losses.pop().backward()
            if how == "GradManager":
                manager.backward(sum(losses))
            elif how == "retained":
                for _ in range(2):
                    (sum(losses) / 2).backward(retain_graph=True)
            elif losses:
                sum(losses).backward()
                kept += losses  # A graph that has been used up holds no row.
        norms = (
            optim.clip_grad_norm_(table.parameters(), 1.0),
            nn.utils.clip_grad_norm_([reference.weight], 1.0),
        )
        torch.testing.assert_close(*norms)
        optimizer.step()
        optimizer.zero_grad()
        reference.step()
        reference.check(table)


@pytest.mark.parametrize("backward_first", [False, True])
def test_a_step_that_does_not_fit_changes_nothing(backward_first):
    table, optimizer, _ = both(max_rows=4, min_count=2)
    loss = loss_of(table(torch.tensor([1, 1, 2, 2, 3, 3, 4])))
    if backward_first:
        loss.backward()
    before = table.state_dict()
    with pytest.raises(RuntimeError, match=r"needs rows for 5 ids.*room for 4"):
        table(torch.tensor([1, 4, 5, 5, 6]))
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)
    del loss
    optimizer.zero_grad()
    table(torch.tensor([1, 4, 5, 5, 6]))
    assert table.num_embeddings == 4
    assert {1, 4, 5} < set(table.ids().tolist())


def test_a_row_with_a_gradient_pending_outlasts_newer_ones():
    table, optimizer, _ = both(max_rows=3)
    waiting = table(torch.tensor([-1]))
    for id in range(5):
        step(table, optimizer, [id])
    assert table.ids().tolist() == [-1, 3, 4]
    del waiting


@pytest.mark.parametrize("when", ["before backward", "before the step", "after the step"])
def test_a_removed_id_passes_no_gradient_on(when):
    table = table_of()
    optimizer = optim.SGD(table.parameters(), lr=0.1)
    stages = [loss_of(table(torch.tensor([1]))).backward, optimizer.step]
    for _ in range(["before backward", "before the step", "after the step"].index(when)):
        stages.pop(0)()
    table.remove(torch.tensor([1, 1, 99]))
    table(torch.tensor([2]))
    for stage in (*stages, optimizer.step):
        stage()
    assert table.ids().tolist() == [2]
    assert torch.equal(read(table, [2]), starts(torch.tensor([2])))


def test_rows_are_reused():
    table, optimizer, _ = both(max_idle=2)
    for ids in torch.arange(3000).split(30):
        step(table, optimizer, ids)
    assert table.num_embeddings == 60
    assert len(table.weight) < 200


def test_only_training_changes_the_table():
    table, optimizer, _ = both(max_rows=2, min_count=2)
    for ids in ([1, 1], [2, 2], [3]):
        step(table, optimizer, ids)
    before, ids = table.state_dict(), torch.tensor([1, 3, 4, 4])
    with torch.inference_mode():
        table(ids)
    table.requires_grad_(False)(ids)
    optimizer.zero_grad()
    rows = table.requires_grad_(True).eval()(ids)
    assert rows.any(1).tolist() == [True, False, False, False]
    rows.sum().backward()
    assert table.weight.grad.to_dense().sum() == WIDTH
    torch.testing.assert_close(table.state_dict(), before, rtol=0, atol=0)


def test_steps_in_eval_mode_train_the_rows_and_make_no_id_idle():
    table, optimizer, _ = both(max_idle=2)
    step(table, optimizer, [1, 2])
    before = read(table, [1])
    for _ in range(5):
        step(table.eval(), optimizer, [1, 3])
    assert table.ids().tolist() == [1, 2]
    assert (read(table, [1]) != before).all()
    for survivors in ([1, 2], [1]):
        table.train()(torch.tensor([1])).sum().backward()
        table.eval()(torch.tensor([2]))  # A step counts if any of its lookups was in training.
        optimizer.step()
        assert table.ids().tolist() == survivors


def test_a_start_depends_on_the_seed_and_the_id_alone():
    table = table_of(seed=-3, std=0.5)
    for part in IDS.flip(0).split(7):
        table(part)
    assert torch.equal(read(table, IDS), starts(IDS, seed=-3) / 2)
    assert torch.equal(starts(IDS, dtype=torch.float32), starts(IDS).float())
    assert (starts(IDS) != starts(IDS, seed=2**64 - 1)).all()
    assert not starts(IDS, std=0).any()


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.bfloat16, 32), (torch.float16, 32), (torch.float32, 16), (torch.float32, 8)],
)
def test_narrow_weights_and_state(dtype, bits):
    tables = [DynamicEmbedding(16, seed=0, dtype=kind, **LIMITS) for kind in (dtype, torch.float32)]
    optimizers = [
        ADAMW(t.parameters(), state_bits=n) for t, n in zip(tables, (bits, 32), strict=True)
    ]
    for places in stream(40):
        for table, optimizer in zip(tables, optimizers, strict=True):
            step(table, optimizer, IDS[places])
    narrow, wide = (read(table, tables[1].ids()) for table in tables)
    assert narrow.dtype == dtype
    moved = wide - DynamicEmbedding(16, seed=0)(tables[1].ids())
    assert (narrow - wide).norm() < 0.08 * moved.norm()
    state = optimizers[0].state[tables[0].weight]
    assert min(value.itemsize for value in state.values()) == bits // 8


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_an_id_once(reentrant):
    table, scale = table_of(min_count=2), torch.ones((), requires_grad=True)
    for expected in (0, 1):
        ids = torch.tensor([7])
        checkpoint(lambda s: table(ids) * s, scale, use_reentrant=reentrant).sum().backward()  # noqa: B023
        assert table.num_embeddings == expected


def test_optimizers_may_come_late_and_be_replaced():
    table = table_of(max_rows=30)
    table(IDS[:20])
    reference = Reference(ADAMW.twin, max_rows=30)
    reference.look_up(torch.arange(20), table.ids())
    first = ADAMW(table.parameters())
    train_both(table, first, reference, stream(10))
    reference.optimizer = ADAMW.twin([reference.weight])
    train_both(table, ADAMW(table.parameters()), reference, stream(10, start=10))


def test_a_cast_in_the_middle_of_training():
    table = table_of(dtype=torch.float32)
    optimizer = ADAMW(table.parameters())
    step(table, optimizer, IDS[:5])
    before = read(table, IDS[:5])
    assert torch.equal(read(table.double(), IDS[:5]), before.double())
    step(table, optimizer, IDS)
    state = optimizer.state[table.weight]["exp_avg"]
    assert (state.dtype, state.shape) == (torch.float64, table.weight.shape)


def test_steps_cost_no_sweep(monkeypatch):
    table, optimizer, _ = both(**LIMITS | {"max_rows": None})
    step(table, optimizer, IDS[[0, 0]])
    swept = []
    monkeypatch.setattr(cohort.Cohort, "flush", lambda _, tables: swept.extend(tables))
    for places in stream(60, size=40):
        step(table, optimizer, IDS[places])
        table.remove(IDS[places[:2]])
        assert len(table.ids()) == table.num_embeddings
        repr(table)
    assert not swept
