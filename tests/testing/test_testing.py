"""The kit must pass what is right, and catch what is broken."""

import numpy as np
import pytest
import torch
from hypothesis import given

from leanstep import _backends, testing


class Toy(torch.optim.Optimizer):
    """Adagrad with a decaying rate, and one deliberate fault."""

    def __init__(self, params, fault=None):
        super().__init__(params, {"lr": 0.5})
        self.fault, self.count = fault, 0

    @torch.no_grad()
    def step(self):
        lr = 0.5 if self.fault == "learning_rate" else self.param_groups[0]["lr"]
        for p in self.param_groups[0]["params"]:
            state, g = self.state[p], self.dense(p.grad)
            self.count += 1
            state["t"] = self.count if self.fault == "iteration_count" else state.get("t", 0) + 1
            state["sum"] = state.get("sum", 0) + g * g
            p -= lr / (1 + 1e-3 * state["t"]) * g / (state["sum"].sqrt() + 1e-8)
            if self.fault == "grad_untouched":
                p.grad = p.grad.coalesce() if p.grad.is_sparse else p.grad
            if self.fault == "empty_indices" and p.grad._nnz() == 0:
                p += 1

    def dense(self, grad):
        if self.fault == "duplicates" and grad.is_sparse:
            return torch.zeros(grad.shape).index_copy(0, grad._indices()[0], grad._values())
        if self.fault == ("sparse_convergence" if grad.is_sparse else "dense_convergence"):
            return grad.to_dense() + 0.1
        if self.fault == "layouts_agree" and grad.is_sparse:
            return -grad.to_dense()
        return grad.to_dense() * (self.fault != "index_dtypes")

    def load_state_dict(self, saved):
        if self.fault != "resume":
            super().load_state_dict(saved)


def test_sound_optimizers_of_others_pass():
    testing.check_optimizer(Toy)
    testing.check_optimizer(lambda p: torch.optim.SparseAdam(p, 0.03), "resume", dense=False)


@pytest.mark.parametrize("check", testing.CHECKS)
def test_each_check_catches_its_fault(check):
    with pytest.raises(AssertionError, match=f"The check '{check}' failed"):
        testing.check_optimizer(lambda params: Toy(params, fault=check), check)


def test_mistakes_in_the_call_are_explained():
    with pytest.raises(ValueError, match="no checks"):
        testing.check_optimizer(Toy, "speed")
    with pytest.raises(ValueError, match=r"dtype=torch\.bfloat16"):
        testing.check_optimizer(Toy, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match=r"check 'duplicates'.*sparse=False"):
        testing.check_optimizer(torch.optim.Adam)


def test_a_tensor_learning_rate_is_left_alone():
    lr = torch.tensor(0.25)
    testing.check_optimizer(lambda p: torch.optim.SGD(p, lr), "learning_rate", sparse=False)
    assert lr == 0.25


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.ones(2), torch.ones(1, 2)),
        (torch.ones(2).double(), np.ones(2) + 1e-8),
        (torch.tensor([float("nan")]), [0.0]),
        (2**60, 2**60 + 1),
        ({"a": 1}, {"b": 1}),
        ([torch.ones(1)], [torch.ones(1)] * 2),
        (None, 0.0),
        (torch.float32, torch.float64),
        (np.ones(2, ">u2"), [1, 2]),
    ],
)
def test_assert_close_catches(actual, expected):
    with pytest.raises(AssertionError, match=r"^what: "):
        testing.assert_close(actual, expected, msg="what")


def test_assert_close_takes_any_array_and_plain_objects():
    options = {"dtype": torch.float32, "names": ["a"], "tags": {1}}
    testing.assert_close([np.ones(2, ">f4"), np.ones(2, "u2"), options], [[1, 1], [1, 1], options])


def test_assert_close_takes_both_tolerances_or_neither():
    testing.assert_close(torch.ones(2), np.ones(2) + 1e-8)
    testing.assert_close(100.0, 101.0, 0, 0.02)
    for one in ({"atol": 1.0}, {"rtol": 1.0}):
        with pytest.raises(ValueError, match="both or neither"):
            testing.assert_close(1.0, 1.0, **one)
    with pytest.raises(TypeError):
        testing.assert_close(1.0, 1.0, 0, 0, "a message")


@pytest.mark.parametrize(
    ("operator", "culprit"),
    [
        (lambda x, y: x.sub_(y) is None or None, "argument 0"),
        (lambda x, y: x.add_(y) is y.zero_() or None, "argument 1"),
        (lambda x, y: x.add_(y), "the result"),
    ],
)
def test_check_operator_catches(operator, culprit):
    def reference(x, y):
        x += y

    with pytest.raises(AssertionError, match=culprit):
        testing.check_operator(operator, reference, [torch.ones(2), torch.ones(2)])


def test_check_operator_looks_into_lists_and_dicts():
    def double(groups):
        for x in groups["params"]:
            x *= 2

    groups = {"params": [torch.ones(2), torch.ones(3)]}
    testing.check_operator(double, double, [groups])
    with pytest.raises(AssertionError, match=r"argument 0\['params'\]\[0\]"):
        testing.check_operator(double, lambda groups: None, [groups])
    assert all((x == 1).all() for x in groups["params"])


def test_check_backends_agree_catches_and_cleans_up():
    testing.check_backends_agree(lambda: torch.rand(3))
    with pytest.raises(AssertionError, match="portable against cpu"):
        testing.check_backends_agree(lambda: len(_backends.forced()))
    assert _backends.forced() == ""


@given(testing.tensors(dtype=torch.float64, low=2, high=3), testing.indices(3, unique=True))
def test_strategies_keep_their_bounds(tensor, ids):
    assert tensor.dtype == torch.float64
    assert ((tensor >= 2) & (tensor <= 3)).all()
    assert sorted(ids.tolist()) == sorted(set(ids.tolist()) & {0, 1, 2})
