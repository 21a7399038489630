"""Whatever holds a table's memory reads what it would beside torch's dense optimizer."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.dlpack import from_dlpack, to_dlpack

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.guard.test_reads import saved
from tests.twins import ADAMW, Twins

GUARDED = {
    "state dict": lambda m: m.state_dict()["weight"],
    "data": lambda m: m.weight.data,
    "detach": lambda m: m.weight.detach(),
    "rows": lambda m: m.weight.detach()[3:11],
    "rows of the parameter": lambda m: m.weight[3:11],
    "one row": lambda m: m.weight.data[7],
    "column": lambda m: m.weight.data[:, 2],
    "flat": lambda m: m.weight.data.view(-1),
    "transposed": lambda m: m.weight.data.T,
    "parameter": lambda m: nn.Parameter(m.weight.data),
    "storage": lambda m: torch.empty(0).double().set_(m.weight.untyped_storage(), 10, (4, 5)),
}

UNGUARDED = {
    "NumPy": lambda m: m.weight.detach().numpy(),
    "part of an array": lambda m: m.weight.detach().numpy()[3:9],
    "DLPack through NumPy": lambda m: np.from_dlpack(m.weight.detach()),
    "DLPack": lambda m: from_dlpack(to_dlpack(m.weight.detach())),
}


@pytest.mark.parametrize("steps_before", [0, 5])
@pytest.mark.parametrize("name", GUARDED)
def test_a_kept_tensor_is_guarded_at_sparse_cost(name, steps_before):
    twins = Twins().train(steps_before)
    ours, dense = GUARDED[name](twins.ours), GUARDED[name](twins.dense)
    for _ in range(2):
        assert twins.train(8).rows_behind() > 15
        assert_close(ours.detach(), dense.detach())
    twins.train(3)
    for alias in (ours, dense):
        alias.detach().mul_(0.5)
    twins.train(3).check()


@pytest.mark.parametrize("steps_before", [0, 5])
@pytest.mark.parametrize("name", UNGUARDED)
def test_any_other_holder_keeps_the_table_current_while_it_lives(name, steps_before):
    twins = Twins().train(steps_before)
    ours, dense = UNGUARDED[name](twins.ours), UNGUARDED[name](twins.dense)
    with pytest.warns(leanstep.DenseCostWarning, match="NumPy array, a DLPack capsule"):
        twins.train(4)
    assert_close(ours, dense)
    del ours
    assert twins.train(12).rows_behind() > 15
    twins.check()


def test_state_that_is_kept_is_current_when_it_is_saved():
    twins = Twins().train()
    kept = [(m.state_dict(), o.state_dict()["state"][0]) for m, o in twins.sides]
    assert twins.train().rows_behind() > 15
    (weights, state), expected = saved(kept, weights_only=True)
    assert_close(weights, expected[0])
    assert_close(state["exp_avg"], expected[1]["exp_avg"])


@pytest.mark.parametrize("source", ["tensor", "array"])
def test_the_source_of_a_pretrained_table(source):
    twins = Twins()
    weights = twins.dense.weight.detach().clone()
    if source == "array":  # No variable names the array, so nobody can read through it.
        weights = torch.from_numpy(weights.numpy().copy())
    twins.ours = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    twins.opt = ADAMW(twins.ours.parameters())
    assert twins.train().rows_behind() > 15
    assert_close(weights, twins.dense.weight.detach())


def test_an_array_that_a_table_was_made_from_stays_current():
    twins = Twins()
    array = twins.dense.weight.detach().numpy().copy()
    twins.ours.weight.data = torch.from_numpy(array)
    with pytest.warns(leanstep.DenseCostWarning, match="NumPy"):
        twins.train()
    assert_close(array, twins.dense.weight.detach().numpy())


def test_another_tensor_from_the_same_array_stays_current():
    twins = Twins()
    array = twins.dense.weight.detach().numpy().copy()
    twins.ours.weight.data, other = torch.from_numpy(array), torch.from_numpy(array)
    del array
    with pytest.warns(leanstep.DenseCostWarning, match="NumPy"):
        twins.train()
    assert_close(other, twins.dense.weight.detach())


def test_slices_that_are_copied_together_are_all_current():
    twins = Twins()
    ours, dense = (m.weight.data.chunk(3) for m, _ in twins.sides)
    assert twins.train().rows_behind() > 15
    assert_close(copy.deepcopy(ours), dense)


def test_a_flat_buffer_that_holds_two_tables():
    first, second = Twins(), Twins()
    flat = torch.cat([t.dense.weight.detach().view(-1) for t in (first, second)])
    first.ours.weight.data, second.ours.weight.data = flat.view(2, 30, 5).unbind()
    for _ in range(2):
        assert first.train().rows_behind() > 15
        assert second.train().rows_behind() > 15
        assert_close(flat.view(60, 5), torch.cat([first.dense.weight, second.dense.weight]).data)


def test_metadata_through_an_alias_costs_no_sweep():
    twins = Twins().train()
    weight = twins.ours.weight

    def ask():  # Pytest would rewrite an assertion to keep the alias.
        data = weight.data
        return weight.data.device, weight.detach().shape, weight.data.new_ones(1).dtype, data.ndim

    assert ask() == (weight.device, (30, 5), torch.float64, 2)
    assert twins.rows_behind() > 15


def test_indexing_through_an_alias_costs_only_those_rows():
    twins, ids = Twins().train(), torch.tensor([4, 9])

    def edit(weight):
        weight.data[0].zero_()
        weight.data[1:3] = 1
        weight.data[ids.flip(0)] *= 2
        return weight.detach()[ids + 1]

    for _ in range(2):
        assert_close(edit(twins.ours.weight), edit(twins.dense.weight))
        assert twins.rows_behind() > 15
        twins.train(6)
    whole = torch.as_tensor(twins.ours.weight.data, dtype=torch.float32)[:]  # It is no index.
    assert_close(whole, twins.dense.weight.data.float())


def test_moving_a_model_to_where_it_is_costs_no_sweep():
    twins = Twins().train()
    twins.ours.to("cpu").double()
    assert twins.rows_behind() > 15
    twins.train().check()


def test_an_alias_that_has_gone_is_not_kept_or_searched_for(monkeypatch):
    twins, searches, search = Twins().train(), [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: searches.append(1) or search())
    for _ in range(3):
        twins.ours.state_dict()
        twins.train(3)
    kept = twins.ours.state_dict()
    twins.train()
    assert len(searches) <= 1
    assert_close(kept, twins.dense.state_dict())


def test_a_search_keeps_nothing_alive():
    twins, bystander = Twins(), torch.ones(1)
    kept, watched = twins.ours.state_dict(), weakref.ref(bystander)
    gc.disable()
    try:
        twins.train(2)
        del bystander
        assert watched() is None
    finally:
        gc.enable()
    assert_close(kept, twins.dense.state_dict())


def test_a_lazy_optimizer_needs_no_guard_and_minds_no_alias():
    table = nn.Embedding(30, 5, sparse=True)
    opt, array = optim.AdamW(table.parameters(), lazy=True), table.weight.detach().numpy()
    table(torch.tensor([1])).sum().backward()
    opt.step()
    assert type(table.weight) is nn.Parameter
    assert_close(array, table.weight.detach().numpy())
