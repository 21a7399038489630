"""Libraries replace parameters, rebuild optimizers and edit state. Ours take it as torch's do."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

import leanstep
from leanstep import _options, optim
from tests.insides import is_behind, table_of
from tests.optimizers import EVERY_OPTIMIZER, VARIANTS

every_optimizer = pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)


def train(opt, steps, limit=None):
    """Step the first parameter on a few of its rows, with gradients that are sparse if ours."""
    (param,) = opt.param_groups[0]["params"]
    for step in steps:
        ids = (torch.tensor([0, 1, 1]) + 3 * step) % (limit or len(param))
        opt.zero_grad()
        rows = leanstep.gather(param, ids) if isinstance(opt, optim.Optimizer) else param[ids]
        (rows - 1).square().sum().backward()
        opt.step()
    return param


def table(rows=8, width=4, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return nn.Parameter(torch.randn(rows, width, generator=generator).to(dtype))


def replace(opt, edit):
    """Edit a parameter's rows and its state's, as the trainers of Gaussian splats do."""
    (old,) = opt.param_groups[0]["params"]
    new = nn.Parameter(edit(old.detach()))
    opt.state[new] = {k: v if k == "step" else edit(v) for k, v in opt.state.pop(old).items()}
    opt.param_groups[0]["params"] = [new]


def through_a_file(state_dict):
    torch.save(state_dict, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("saved_first", [False, True])
@every_optimizer
def test_a_parameter_replaced_before_the_first_step(config, saved_first):
    opt, fresh = config([table(5, dtype=torch.float32)]), config([table()])
    opt.param_groups[0]["params"] = [table()]
    if saved_first:
        opt.load_state_dict(through_a_file(opt.state_dict()))
    assert torch.equal(train(opt, range(3)), train(fresh, range(3)))
    torch.testing.assert_close(opt.state_dict()["state"], fresh.state_dict()["state"])


def test_a_replaced_parameter_is_let_go_at_the_first_step():
    """ZeRO swaps in its shards to save memory, and then walks over `optimizer.state`."""
    opt = optim.AdamW([table()])
    opt.param_groups[0]["params"] = [shard := table(4)]
    train(opt, range(1))
    assert [id(param) for param in opt.state] == [id(shard)]


@pytest.mark.parametrize("config", EVERY_OPTIMIZER + VARIANTS, ids=str)
def test_an_optimizer_is_rebuilt_from_its_saved_group(config):
    opt = config([table()])
    options = dict(opt.state_dict()["param_groups"][0])
    del options["params"]
    assert (
        type(opt)([table()], **options).state_dict()["param_groups"]
        == (opt.state_dict()["param_groups"])
    )


KEPT = torch.arange(8) < 6
PRUNINGS = {
    "mask": lambda t: t[KEPT],
    "ids": lambda t: t[torch.arange(6)],
    "slice": lambda t: t[:6].clone(),
    "index_select": lambda t: t.index_select(0, torch.arange(6)),
}
GROWTHS = {
    "zeros": lambda t: torch.cat([t, t.new_zeros(2, *t.shape[1:])]),
    "copies": lambda t: torch.cat([t, t[~KEPT]]),
    "zeros like some rows": lambda t: torch.cat([t, torch.zeros_like(t[~KEPT])]),
}
EDITS = PRUNINGS | GROWTHS


@pytest.mark.parametrize("edit", EDITS)
def test_rows_are_pruned_and_added_as_under_torch(edit):
    results = []
    for module in (optim, torch.optim):
        train(opt := module.AdamW([table()], lr=0.1), range(4))
        replace(opt, EDITS[edit])
        results.append(train(opt, range(4, 9)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def assert_edits_leave_other_rows_alone(make):
    """The first 6 rows must go on as if the others had been neither removed nor added to."""
    for name, edit in EDITS.items():
        edited, untouched = make(), make()
        for opt in (edited, untouched):
            train(opt, range(3), limit=6)
            opt.flush()
        replace(edited, edit)
        edited.load_state_dict(through_a_file(copy.deepcopy(edited).state_dict()))
        results = [train(opt, range(3, 6), limit=6)[:6] for opt in (edited, untouched)]
        assert torch.equal(*results), name


@every_optimizer
def test_all_state_but_step_can_be_indexed_by_row_in_half_precision(config):
    assert_edits_leave_other_rows_alone(lambda: config([table(dtype=torch.bfloat16)]))


@pytest.mark.parametrize("bits", [8, 16])
def test_narrow_state_can_be_indexed_by_row(bits):
    assert_edits_leave_other_rows_alone(
        lambda: optim.AdamW([table(8, 1024, torch.float32)], state_bits=bits)
    )


def test_state_is_resized_in_place():
    results = []
    for module in (optim, torch.optim):
        rows = 2**16  # State of 2 MB is allocated in a way of its own.
        param = train(opt := module.AdamW([table(rows)], lr=0.1), range(3))
        param.data = torch.cat([param.data, torch.ones(4, 4)])
        for name in ("exp_avg", "exp_avg_sq"):
            opt.state[param][name].resize_(rows + 4, 4)[rows:] = 0
        results.append(train(opt, [3, rows // 3, rows // 3 + 1, 0]))
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_a_group_for_each_parameter_takes_linear_work(monkeypatch):
    monkeypatch.setattr(_options, "read", reads := mock.Mock(side_effect=_options.read))
    optim.AdamW([{"params": [table()]} for _ in range(100)])
    assert reads.call_count < 300


def test_asking_an_alias_for_its_device_is_no_sweep():
    opt = optim.Adam([table()])
    for step in range(3):
        assert train(opt, [step]).data.device.type == "cpu"
    assert is_behind(weight := opt.param_groups[0]["params"][0])
    assert not table_of(weight).sweeps


def test_a_row_can_be_written_by_a_negative_index():
    results = []
    for module in (optim, torch.optim):
        param = train(opt := module.AdamW([table()], lr=0.1), range(4))
        with torch.no_grad():
            param.index_fill_(0, torch.tensor([-1]), 0.0)
        results.append(train(opt, range(4, 6)))
    torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_a_table_can_be_an_operand_of_control_flow():
    results = []
    for module in (optim, torch.optim):
        opt = module.AdamW([table()], lr=0.1)
        for first in (0, 3):  # The second time, the branches are compiled already.
            param = train(opt, range(first, first + 3))
            with torch.no_grad():
                results.append(torch.cond(torch.tensor(True), torch.sin, torch.cos, (param,)))
    torch.testing.assert_close(results[:2], results[2:], rtol=0, atol=1e-10)
