"""Whatever holds a table's memory reads what it would beside torch's dense optimizer."""

import copy
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import leanstep
from leanstep import optim
from leanstep.testing import assert_close
from tests.tables.test_reads import saved
from tests.tables.test_shipping import assigned
from tests.twins import ADAMW, Twins

VIEWS = {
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
}

RAW = {
    "NumPy": lambda m: m.weight.detach().numpy(),
    "part of an array": lambda m: m.weight.detach().numpy()[3:9],
    "DLPack through NumPy": lambda m: np.from_dlpack(m.weight.detach()),
    "DLPack": lambda m: torch.from_dlpack(m.weight.detach()),
    "storage": lambda m: torch.empty(0).double().set_(m.weight.untyped_storage(), 10, (4, 5)),
    "set_": lambda m: torch.empty(0).double().set_(m.weight.detach()),
    "data of another": lambda m: assigned(m.weight.data),
    "conjugate": lambda m: torch._neg_view(m.weight.detach()),
}


@pytest.mark.parametrize("steps_before", [0, 5])
@pytest.mark.parametrize("name", VIEWS)
def test_a_kept_tensor_is_current_at_sparse_cost(name, steps_before):
    twins = Twins().train(steps_before)
    ours, dense = VIEWS[name](twins.ours), VIEWS[name](twins.dense)
    for _ in range(2):
        assert twins.train(8).rows_behind() > 15
        assert_close(ours.detach(), dense.detach())
    twins.train(3)
    for alias in (ours, dense):
        alias.detach().mul_(0.5)
    twins.train(3).check()


@pytest.mark.parametrize("steps_before", [0, 5])
@pytest.mark.parametrize("name", RAW)
def test_any_other_holder_keeps_the_table_current_while_it_lives(name, steps_before):
    twins = Twins().train(steps_before)
    ours, dense = RAW[name](twins.ours), RAW[name](twins.dense)
    with pytest.warns(leanstep.DenseCostWarning, match="NumPy array, a DLPack capsule"):
        twins.train(4)
    assert_close(ours, dense)
    del ours
    assert twins.train(12).rows_behind() > 15
    twins.check()


def test_a_kept_state_dict_of_the_optimizer_follows_it_as_torchs_does():
    twins = Twins().train(3)
    kept = [opt.state_dict() for _, opt in twins.sides]
    twins.train(3)
    for (_, opt), state in zip(twins.sides, kept, strict=True):
        assert state["state"][0]["step"] == 6
        opt.load_state_dict(state)
    twins.train(3).check()


def test_state_that_is_kept_is_current_when_it_is_saved():
    twins = Twins().train()
    kept = [(m.state_dict(), o.state_dict()["state"][0]) for m, o in twins.sides]
    assert twins.train().rows_behind() > 15
    (weights, state), expected = saved(kept, weights_only=True)
    assert_close(weights, expected[0])
    assert_close(state["exp_avg"], expected[1]["exp_avg"])


@pytest.mark.parametrize("source", ["tensor", "loaded"])
def test_the_source_of_a_pretrained_table_is_current_while_it_lives(source):
    twins = Twins()
    weights = twins.dense.weight.detach().clone()
    if source == "loaded":  # Torch doesn't call such memory resizable, but it is torch's own.
        weights = saved(weights)
    twins.ours = nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    twins.opt = ADAMW(twins.ours.parameters())
    with pytest.warns(leanstep.DenseCostWarning, match="from_pretrained"):
        twins.train()
    assert_close(weights, twins.dense.weight.detach())
    del weights
    assert twins.train().rows_behind() > 15


FILES = {
    "from_file": lambda path: torch.from_file(path, False, 150, dtype=torch.float64).view(30, 5),
    "torch.load": lambda path: torch.load(f"{path}.pt", mmap=True),
    "safetensors": lambda path: safetensors.torch.load_file(f"{path}.st")["weight"],
}


@pytest.mark.skipif(sys.platform != "linux", reason="only there can mappings be told apart")
@pytest.mark.parametrize("name", [*FILES, "NumPy"])
def test_a_table_in_a_private_file_map_steps_cheaply_unless_numpy_can_read_it(name, tmp_path):
    twins, path = Twins(), str(tmp_path / "rows")
    start = twins.dense.weight.detach()
    start.numpy().tofile(path), torch.save(start, f"{path}.pt")
    safetensors.torch.save_file({"weight": start}, f"{path}.st")
    if name in FILES:
        twins.ours.weight.data = FILES[name](path)
        assert twins.train().rows_behind() > 15
    else:
        array = np.memmap(path, np.float64, "c", shape=(30, 5))
        twins.ours.weight.data = torch.from_numpy(array)
        with pytest.warns(leanstep.DenseCostWarning, match="NumPy"):
            twins.train()
        assert_close(np.asarray(array), twins.dense.weight.detach().numpy())
    twins.check()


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
    with pytest.warns(leanstep.DenseCostWarning, match="something else holds its memory"):
        first.train(), second.train()
    assert_close(flat.view(60, 5), torch.cat([first.dense.weight, second.dense.weight]).data)


def test_metadata_through_an_alias_costs_no_sweep():
    twins = Twins().train()
    weight = twins.ours.weight
    found = weight.data.device, weight.detach().shape, weight.data.new_ones(1).dtype, weight.T.ndim
    assert found == (weight.device, (30, 5), torch.float64, 2)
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


def test_a_lazy_optimizer_minds_no_alias():
    table = nn.Embedding(30, 5, sparse=True)
    opt, array = optim.AdamW(table.parameters(), lazy=True), table.weight.detach().numpy()
    table(torch.tensor([1])).sum().backward()
    opt.step()
    assert_close(array, table.weight.detach().numpy())
