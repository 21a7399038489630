"""What a body learns of a tensor with no operator, and what it leaves in or on one."""

import functools

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import leanstep
from leanstep import optim
from tests.trace.helpers import same_as_undecorated, snapshot


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * getattr(x, "gain", 1),
        lambda x: x * vars(x).get("ga" + "in", 1),
        lambda x: x * x.gain if hasattr(x, "gain") else x,
    ],
)
def test_an_attribute_of_an_argument(body, symbolic):
    def scenario(decorate):
        function, results = decorate(body), []
        for gain in (None, 5, 5, 7, torch.ones(()), None):
            x = torch.ones(2)
            vars(x).update({} if gain is None else {"gain": gain})
            results.append(function(x))
        return results

    same_as_undecorated(scenario, symbolic, captures=4)


def test_an_attribute_that_is_not_read_needs_no_graph(symbolic):
    function, x = leanstep.trace(lambda x: -x, symbolic=symbolic), torch.ones(2)
    for x.number in range(3):
        function(x)
    assert function.captures == 1


def test_an_arguments_offset(symbolic):
    def scenario(decorate):
        function, data = decorate(lambda x: x * x.storage_offset()), torch.ones(9)
        return [function(data[i : i + 2]) for i in (3, 0, 3)]

    same_as_undecorated(scenario, symbolic, captures=2)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("keyed", [False, True])
def test_an_argument_that_the_body_knows(keyed, first, symbolic):
    def scenario(decorate):
        tensors = torch.ones(2), torch.ones(2)
        special, gains = tensors[0], {tensors[0]: 5}
        by_key, by_identity = lambda x: x * gains.get(x, 1), lambda x: -x if x is special else x
        function = decorate(by_key if keyed else by_identity)
        return [function(tensors[(first + i) % 2]) for i in range(4)]

    same_as_undecorated(scenario, symbolic, captures=2)


@pytest.mark.parametrize("symbolic", [True], indirect=True)
def test_compiled_code_gets_no_buffers_that_have_come_to_overlap(symbolic):
    a, b = torch.ones(3), torch.ones(3)
    function = leanstep.trace(lambda: (a.mul_(2) + b).neg().abs(), symbolic=symbolic)
    assert (function().tolist(), "compiled" in function.graph) == ([3] * 3, True)
    b.data = a
    assert (function().tolist(), "compiled" in function.graph) == ([8] * 3, False)


@pytest.mark.parametrize("most", [None, 2])
def test_a_cache_that_the_body_fills(most, symbolic):
    def scenario(decorate):
        noise = functools.lru_cache(most)(lambda length: torch.rand(length))
        function = decorate(lambda x: x * noise(len(x)))
        return [function(torch.ones(2)) for _ in range(3)], noise(2)

    same_as_undecorated(scenario, symbolic, captures=2)


def test_a_cache_of_stepped_weights_is_refused_and_left_empty(symbolic):
    weight = nn.Parameter(torch.ones(2))
    opt, first = optim.SGD([weight]), functools.cache(lambda: weight.detach().clone())
    with pytest.raises(RuntimeError, match=r"`first` would keep.*Fill the cache"):
        leanstep.trace(lambda: opt.step() or first(), symbolic=symbolic)()
    assert first.cache_info().currsize == 0


def test_a_result_that_could_still_be_differentiated_says_that_it_cannot(symbolic):
    first, second = nn.Linear(2, 1), nn.Linear(2, 1)

    @leanstep.trace(symbolic=symbolic)
    def step(x):
        (y := first(x)).backward()
        return y.sigmoid(), second(x)

    spent, other = step(torch.ones(2))
    assert not spent.requires_grad
    with pytest.raises(RuntimeError, match="Move the backward pass into the function"):
        (other + first.bias).backward()


CALLS = []


@torch.library.custom_op("leanstep_tests::counting", mutates_args=["total"])
def counting(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    total += torch.rand(())
    return x * len(CALLS)


counting.register_fake(lambda x, total: torch.empty_like(x))


def test_a_custom_operator_runs_once_for_each_call(symbolic):
    def scenario(decorate):
        CALLS.clear()
        weight, total = nn.Parameter(torch.ones(2)), torch.zeros(())
        opt = optim.SGD([weight], lr=0.1)

        @decorate
        def step(x):
            (weight * counting(x, total).add_(1)).sum().backward()
            opt.step()
            return counting(weight.detach(), total)

        return [step(torch.ones(2)) for _ in range(3)], total, len(CALLS)

    same_as_undecorated(scenario, symbolic, captures=1)


def test_a_custom_operator_of_unknown_shape_is_not_given_unstepped_weights():
    @torch.library.custom_op("leanstep_tests::shapeless", mutates_args=())
    def shapeless(x: torch.Tensor) -> torch.Tensor:
        return -x

    opt = optim.SGD([weight := nn.Parameter(torch.ones(2))])
    with pytest.raises(RuntimeError, match=r"stepped weights.*register_fake"):
        leanstep.trace(lambda: opt.step() or shapeless(weight.detach()))()


def test_an_operator_replays_under_the_switches_that_the_body_sets(symbolic):
    @leanstep.trace(symbolic=symbolic)
    def function(x):
        torch.use_deterministic_algorithms(True)
        filled = torch.empty_like(x)  # In this mode torch fills it with NaN.
        torch.use_deterministic_algorithms(False)
        return filled

    assert all(function(torch.ones(9)).isnan().all() for _ in range(3))
    assert (function.captures, torch.are_deterministic_algorithms_enabled()) == (1, False)


def test_a_function_mode_is_refused_outside_and_recorded_inside(symbolic):
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args) if func is torch.sin else func(*args, **(kwargs or {}))

    def inside(x):
        with Doubling():
            return torch.sin(x)

    x, function = torch.ones(2), leanstep.trace(torch.sin, symbolic=symbolic)
    function(x)
    with Doubling(), pytest.raises(RuntimeError, match=r"Doubling.*inside the function"):
        function(x)
    assert torch.equal(leanstep.trace(inside, symbolic=symbolic)(x), inside(x))


def test_an_lstm_in_float32(symbolic):
    def run(decorate):
        torch.manual_seed(0)
        model = nn.LSTM(2, 2)
        decorate(lambda x: model(x)[0].sum().backward())(torch.ones(3, 1, 2))
        return snapshot(model)

    torch.testing.assert_close(run(leanstep.trace(symbolic=symbolic)), run(lambda body: body))
