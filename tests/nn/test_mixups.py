"""No use of `weight` gives one id another's row, or loses an id unasked."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanstep import optim
from tests.nn.helpers import IDS, read, step, table_of


def trained(ids, **options):
    table = table_of(**options)
    optimizer = optim.AdamW(table.parameters(), lr=0.1)
    step(table, optimizer, ids)
    return table, optimizer


@pytest.mark.parametrize(
    "restore",
    [
        lambda w, old: w.data.copy_(old),
        lambda w, old: w.data.copy_(0.5 * old + 0.5 * w.data),
        lambda w, old: w.data.copy_(w.data.lerp(old.float().double(), 0.5)),
        lambda w, old: w.data.lerp_(old, 0.5),
        lambda w, old: torch._foreach_copy_([w.data], [old]),
        lambda w, old: setattr(w, "data", old),
    ],
)
@pytest.mark.parametrize("keep", [lambda w: w.detach().clone(), copy.deepcopy])
def test_rows_copied_before_they_changed_owner_are_refused(keep, restore):
    table, optimizer = trained([1, 2], max_rows=2)
    old = keep(table.weight).detach()
    step(table, optimizer, [7, 8])
    before = read(table, [7, 8])
    with pytest.raises(RuntimeError, match="other ids"):
        restore(table.weight, old)
    assert read(table, [7, 8]).equal(before)


def test_edits_and_restores_work_while_rows_keep_their_owners():
    tables = [trained([1, 2], max_rows=2) for _ in range(2)]
    for ids in ([3, 4], [5, 6]):
        for table, optimizer in tables:
            step(table, optimizer, ids)
            before, w = read(table, ids), table.weight.data
            kept = w.clone()
            step(table, optimizer, ids)
            w.copy_(kept)
            w.copy_(w.tanh() * 2)
            w[w < 0] = 0
            assert read(table, ids).equal((before.tanh() * 2).relu())


def test_another_table_s_rows_are_refused():
    table, optimizer = trained([1, 2], max_rows=2)
    average = copy.deepcopy(table)
    step(table, optimizer, [7, 8])
    for rows in (0.1 * table.weight.data, 0.1 * table.weight.data.clone()):
        with pytest.raises(RuntimeError, match="lerp_"):
            average.weight.data.add_(rows)


@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda a, b: torch._foreach_copy_([a], [b])])
def test_a_copy_is_a_snapshot(write):
    (table, optimizer), target = trained([1, 2], max_rows=2), table_of()
    write(target.weight.data, table.weight.data)
    before = read(table, [1, 2, 7, 8])
    step(table, optimizer, [7, 8])
    assert read(target, [1, 2, 7, 8]).equal(before)


def test_a_join_drops_only_ids_that_the_source_has_dropped():
    table, optimizer = trained([1, 2], max_rows=2)
    average, tuned = copy.deepcopy(table), copy.deepcopy(table)
    tuned(torch.tensor([3]))
    step(table, optimizer, [7, 8])
    with pytest.raises(RuntimeError, match="only it has"):
        tuned.weight.data.lerp_(table.weight.data, 0.5)
    assert 3 in tuned.ids()
    average.weight.data.lerp_(table.weight.data, 0.5)
    assert average.ids().tolist() == [7, 8]


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[torch.tensor([3])],
        lambda w: w.index_select(0, torch.tensor([3])),
        lambda w: w[3] * 2,
        lambda w: w.data.__setitem__(3, 9),
        lambda w: w.data.__setitem__(0, 9),
        lambda w: w.data.__setitem__([3], 9),
        lambda w: w.data[2:4].zero_(),
    ],
)
def test_rows_can_t_be_picked_by_number(use):
    table, _ = trained([3, 40, 50])
    before = read(table, [3, 40, 50])
    with pytest.raises(RuntimeError, match="not their ids"):
        use(table.weight)
    assert read(table, [3, 40, 50]).equal(before)
    assert repr(table.weight)
    assert not table.weight[0].any()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("learns", [False, True])
def test_a_reentrant_checkpoint_under_no_grad_changes_nothing(learns):
    table, _ = trained([1, 2], max_rows=2)
    scale = torch.ones(1, requires_grad=learns)
    with torch.no_grad():
        rows = checkpoint(lambda x: table(torch.tensor([7, 8])) * x, scale, use_reentrant=True)
    assert not rows.any()
    assert table.ids().tolist() == [1, 2]


@pytest.mark.parametrize("seed", [None, 3])
def test_copies_that_are_initialized_again_differ_unless_a_seed_was_given(seed):
    one = table_of(seed=seed)
    other = copy.deepcopy(one)
    nn.init.normal_(one.weight)
    nn.init.normal_(other.weight)
    assert one(IDS).equal(other(IDS)) == (seed is not None)


def test_copying_zeros_into_a_new_table_is_refused():
    weight = table_of().weight.data
    weight.copy_(weight.clone())
    with pytest.raises(RuntimeError, match="std="):
        weight.copy_(torch.zeros_like(weight))
    with pytest.raises(RuntimeError, match="std="):
        weight.data = torch.zeros_like(weight)
