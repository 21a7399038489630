"""Saving narrow state, and changing its width."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from leanstep import optim
from leanstep._tables import state as entries
from leanstep.nn import DynamicEmbedding
from leanstep.testing import assert_close
from tests import references
from tests.optimizers import Config
from tests.rules.helpers import (
    ADAMW,
    NARROWED,
    REPLAYED,
    OwnAdam,
    assert_identical,
    distance,
    saved_and_loaded,
    state_of,
    table,
    train,
)

SAVED = Path(__file__).parents[1] / "data" / "narrow-state-format-1.pt"
each_width = pytest.mark.parametrize("bits", [16, 8])


def check_resume(config, bits, param):
    opt = config([param], state_bits=bits)
    weights, saved = saved_and_loaded((train(opt, range(3)), opt.state_dict()))
    torch.manual_seed(1)
    resumed = config([nn.Parameter(weights.clone())], state_bits=bits)
    resumed.load_state_dict(saved)
    assert_identical(train(resumed, range(3, 6)), train(opt, range(3, 6)))
    assert_identical(state_of(resumed), state_of(opt))


@each_width
@pytest.mark.parametrize("config", NARROWED, ids=str)
def test_every_optimizer_resumes_bit_for_bit(config, bits):
    check_resume(config, bits, table())


@each_width
@pytest.mark.parametrize("config", [ADAMW, REPLAYED], ids=str)
def test_so_does_a_half_precision_table(config, bits, backend):
    check_resume(config, bits, table((256, 64), torch.bfloat16))


@each_width
def test_copies_and_auxiliary_parameters_resume_too(bits):
    opt = ADAMW([table()], state_bits=bits)
    weights = train(opt, range(3))
    torch.manual_seed(1)
    copied, fresh = copy.deepcopy(opt), ADAMW([nn.Parameter(weights.clone())], state_bits=bits)
    for targets, sources in zip(
        fresh.auxiliary_parameters(), opt.auxiliary_parameters(), strict=True
    ):
        torch._foreach_copy_(targets, sources)
    later = [train(each, range(3, 6)) for each in (opt, copied, fresh)]
    assert_identical(later[1:], later[:1] * 2)


def moments(opt):
    state = state_of(opt)
    if "exp_avg" in state:
        return torch.stack([state["exp_avg"], state["exp_avg_sq"]]).double().cpu()
    decoded = [
        references.decode_bytes(
            *(state[f"{name}_{part}"].cpu().numpy() for part in ("codes", "scales")), signed, 3
        )
        for name, signed in (("exp_avg", True), ("exp_avg_sq", False))
    ]
    return torch.from_numpy(np.stack(decoded))


@pytest.mark.parametrize(("old", "new"), [(32, 16), (32, 8), (16, 32), (16, 8), (8, 32), (8, 16)])
def test_loading_changes_the_width(old, new, every_backend, monkeypatch):
    monkeypatch.setattr(entries, "_CONVERTED_AT_ONCE", 50 * 32)
    source, target = (ADAMW([table()], state_bits=bits) for bits in (old, new))
    train(source, range(1), dense=True)
    saved = source.state_dict()
    before = copy.deepcopy(saved["state"])
    target.load_state_dict(saved)
    assert target.param_groups[0]["state_bits"] == new
    assert state_of(target).keys() == state_of(ADAMW([table()], state_bits=new)).keys()
    for actual, wanted in zip(moments(target), moments(source), strict=True):
        assert distance(actual, wanted) < {32: 2**-22, 16: 2**-8, 8: 2**-4}[new]
    assert_identical(saved["state"], before)


@pytest.mark.parametrize(("old", "new"), [(32, 8), (16, 8), (8, 16), (32, 16)])
def test_changing_the_width_makes_no_float32_table(old, new):
    param = nn.Parameter(torch.empty(2**17, 32))
    saved, opt = ADAMW([param], state_bits=old).state_dict(), ADAMW([param], state_bits=new)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        opt.load_state_dict(saved)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert param.numel() <= largest <= param.nbytes / 2


@pytest.mark.parametrize("directory", [False, True])
@pytest.mark.parametrize(("old", "new"), [(32, 16), (16, 8), (8, 32)])
def test_a_dynamic_table_changes_its_width(old, new, directory, tmp_path):
    def fit(widths, name):
        tables = DynamicEmbedding(16, seed=0, directory=tmp_path / name if directory else None)
        opt = ADAMW(tables.parameters(), state_bits=widths[0])
        for step, width in enumerate(widths):
            opt.param_groups[0]["state_bits"] = width
            opt.zero_grad()
            tables(torch.arange(step, 9 + 400 * step)).square().sum().backward()
            opt.step()
        return (
            tables(torch.arange(9)).detach()
            - DynamicEmbedding(16, seed=0)(torch.arange(9)).detach()
        )

    assert distance(fit([old, old, new, new], "changed"), fit([32] * 4, "plain")) < 2**-4


@each_width
def test_the_width_can_change_during_a_run(bits):
    opt = ADAMW([table()])
    for start, width in enumerate((32, bits, 32)):
        opt.param_groups[0]["state_bits"] = width
        weights = train(opt, range(4 * start, 4 * start + 4))
        assert state_of(opt).keys() >= state_of(ADAMW([table()], state_bits=width)).keys()
    assert 0 < distance(weights, train(ADAMW([table()]), range(12)), table().detach()) < 2**-3


@each_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_way_back_to_torch(bits, dtype):
    opt = ADAMW([table(dtype=dtype)], state_bits=bits)
    weights, held = train(opt, range(4)), moments(opt)
    opt.param_groups[0]["state_bits"] = 32
    theirs = ADAMW.twin([nn.Parameter(weights.clone())])
    theirs.load_state_dict(saved_and_loaded(opt.state_dict()))
    assert distance(moments(theirs), held) < torch.finfo(dtype).eps
    assert_close(train(theirs, [4], dense=True), train(opt, [4]))

    again = ADAMW([table(dtype=dtype)], state_bits=bits)
    again.load_state_dict(theirs.state_dict())
    assert distance(moments(again), moments(theirs)) < 2**-4


DAMAGE = {
    "exp_avg_scales": lambda state: state.pop("exp_avg_scales"),
    "exp_avg_sq_scales": lambda state: state.update(exp_avg_sq_scales=torch.ones(5)),
    "exp_avg_codes": lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].float()),
    "lacks": lambda state: state.pop("exp_avg_sq_codes"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_state_is_refused_and_changes_nothing(message):
    opt = ADAMW([table()], state_bits=8)
    train(opt, range(2))
    before, saved = saved_and_loaded(state_of(opt)), saved_and_loaded(opt.state_dict())
    DAMAGE[message](saved["state"][0])
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(saved)
    assert_identical(state_of(opt), before)


def test_a_cast_after_some_steps_keeps_the_state():
    model = nn.Embedding.from_pretrained(table().detach(), freeze=False)
    opt = ADAMW(model.parameters(), state_bits=8)
    train(opt, range(2))
    held = moments(opt)
    model.zero_grad()
    model.double()
    train(opt, [0], count=0)
    assert state_of(opt)["exp_avg"].dtype == torch.float64
    assert distance(moments(opt)[0], 0.9 * held[0]) < 1e-6


@pytest.mark.parametrize(
    ("config", "bits"), [(ADAMW, 16), (ADAMW, 8), (Config(OwnAdam), 8)], ids=str
)
def test_the_saved_file_of_format_1_resumes(config, bits):
    """It holds each run after 4 steps, and some of its weights after 2 more. Never change it."""
    saved = torch.load(SAVED, weights_only=True)[f"{config.cls.__name__}-{bits}"]
    opt = config.cls([table()], state_bits=bits)
    opt.load_state_dict(saved["optimizer"])
    assert_identical(state_of(opt), saved["optimizer"]["state"][0])
    assert_close(train(opt, range(4, 6))[:16], saved["later"])


def test_sparse_adam_refuses_single_elements_at_8_bits_only():
    param = table()
    param.grad = (torch.rand_like(param) < 0.1).float().to_sparse()
    with pytest.raises(ValueError, match="state_bits=16"):
        optim.SparseAdam([param], state_bits=8).step()
    optim.SparseAdam([param], state_bits=16).step()
    assert torch.equal(param != table(), param.grad.to_dense() != 0)
