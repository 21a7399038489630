import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from leanstep import optim
from leanstep.testing import assert_close
from tests.optim.test_interface import make_model, train
from tests.optimizers import EVERY_OPTIMIZER, LIKE_TORCH, VARIANTS
from tests.twins import ADAMW, Twins


@pytest.mark.filterwarnings("ignore::leanstep.DenseCostWarning")
@pytest.mark.parametrize("config", LIKE_TORCH + VARIANTS, ids=str)
def test_to_torch_and_back_mid_run(config):
    twins = Twins(config).train(5)
    for make in (config.twin, config):
        saved = copy.deepcopy(twins.opt.state_dict())
        twins.ours.sparse = make is config
        twins.opt = make(twins.ours.parameters(), lr=123.0)
        twins.opt.load_state_dict(saved)
        twins.train(5)
    twins.check()


@pytest.mark.parametrize("config", LIKE_TORCH, ids=str)
def test_the_format_is_torchs(config):
    twins = Twins(config).train(5)
    ours, theirs = twins.opt.state_dict(), twins.dense_opt.state_dict()
    assert ours.keys() == theirs.keys()
    assert ours["param_groups"][0].items() >= theirs["param_groups"][0].items()
    twins.train(1).opt.flush()
    for name, value in theirs["state"][0].items():
        mine = ours["state"][0][name]
        assert (mine.dtype, mine.shape) == (value.dtype, value.shape)
        assert type(pickle.loads(pickle.dumps(mine))) is type(value)

    opt = config(twins.ours.parameters(), lazy=True)
    opt.load_state_dict(theirs)
    assert opt.param_groups[0]["lazy"]
    assert opt.auxiliary_parameters().shared == [theirs["state"][0].get("step", 0)]


def test_torchs_sparse_momentum_buffer_loads():
    twins = Twins(LIKE_TORCH[0])
    twins.opt = LIKE_TORCH[0].twin(twins.ours.parameters())
    saved = twins.train(3).opt.state_dict()
    assert saved["state"][0]["momentum_buffer"].is_sparse
    twins.opt = optim.SGD(twins.ours.parameters())
    twins.opt.load_state_dict(saved)
    twins.train().check()


def test_loading_an_earlier_state_while_rows_are_behind(backend):
    twins = Twins().train()
    saved = copy.deepcopy(twins.opt.state_dict())
    twins.train()
    twins.opt.load_state_dict(saved), twins.dense_opt.load_state_dict(saved)
    twins.train().check()


def test_step_counts_beyond_float32_stay_exact():
    twins = Twins().train(1)
    twins.opt.state[twins.ours.weight]["step"].fill_(10**9)
    opt = ADAMW(twins.ours.parameters())
    opt.load_state_dict(twins.train(1).opt.state_dict())
    assert int(opt.state[twins.ours.weight]["step"]) == 10**9 + 1


def test_users_hooks_see_the_whole_dict():
    twins, seen = Twins().train(), []
    twins.opt.register_state_dict_post_hook(lambda _, saved: seen.append(set(saved["state"][0])))
    twins.opt.register_load_state_dict_pre_hook(lambda _, d: seen.append(set(d["state"][0])))
    twins.opt.register_load_state_dict_post_hook(lambda o: seen.append(set(*o.state.values())))
    twins.opt.load_state_dict(twins.opt.state_dict())
    assert seen == [{"step", "exp_avg", "exp_avg_sq"}] * 3


DAMAGE = {
    r"shape \(3, 5\)": lambda d: d["state"][0].update(exp_avg_sq=torch.ones(3, 5)),
    "class 'list'": lambda d: d["state"][0].update(exp_avg=[1.0]),
    "complex": lambda d: d["state"][0].update(exp_avg=torch.ones(30, 5, dtype=torch.complex64)),
    r"lacks \['exp_avg'\]": lambda d: d["state"][0].pop("exp_avg"),
    "step=-1": lambda d: d["state"][0].update(step=torch.tensor(-1.0)),
    r"groups of \[2\]": lambda d: d["param_groups"][0]["params"].append(1),
    r"lacks the options \['betas'\]": lambda d: d["param_groups"][0].pop("betas"),
    "eps=nan": lambda d: d["param_groups"][0].update(eps=float("nan")),
    "format 2": lambda d: d["param_groups"][0].update(leanstep_format=2),
    "has the keys": lambda d: d.pop("state"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_state_dict_that_does_not_fit_changes_nothing(message):
    twins = Twins().train(3)
    saved = copy.deepcopy(twins.opt.state_dict())
    saved["param_groups"][0]["lr"] = 5.0
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        twins.train(3).opt.load_state_dict(saved)
    twins.train(3).check()


@pytest.mark.parametrize("config", EVERY_OPTIMIZER, ids=str)
def test_saved_files_of_format_1_resume(config):
    """The file holds a run after 4 steps, and its weights after 4 more. It must never change."""
    name = "ftrl" if config.cls is optim.Ftrl else "optimizers"
    path = Path(__file__).parents[1] / "data" / f"{name}-format-1.pt"
    saved = torch.load(path, weights_only=True)[config.cls.__name__]
    model = make_model()
    model.load_state_dict(saved["model"])
    opt = config.cls(model.parameters())
    opt.load_state_dict(saved["optimizer"])
    assert_close(train(model, opt, range(4, 8)), saved["later"])
    assert opt.auxiliary_parameters().shared == [8]


def test_a_parameter_that_never_had_a_gradient_passes_to_torch():
    ours, theirs = ([nn.Parameter(torch.ones(2)) for _ in range(2)] for _ in range(2))
    opt, reference = ADAMW(ours), ADAMW.twin(theirs)
    for index in range(2):
        ours[index].grad = theirs[index].grad = torch.ones(2)
        opt.step(), reference.step()
        saved, opt = opt.state_dict(), ADAMW.twin(ours)
        opt.load_state_dict(saved)
    assert_close(ours, theirs)


def test_state_loaded_in_inference_mode_can_be_edited_later():
    twins = Twins().train(2)
    with torch.inference_mode():
        twins.opt.load_state_dict(twins.opt.state_dict())
    assert not any(t.is_inference() for t in twins.opt.auxiliary_parameters().local)
