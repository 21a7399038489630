"""However a body comes by a Python value, a change to that value takes effect."""

import collections
import itertools
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

import leanstep
from tests.trace.helpers import same_as_undecorated


def an_attribute_that_was_absent():
    config = types.SimpleNamespace()
    return lambda x: x * getattr(config, "gain", 1), lambda: setattr(config, "gain", 2)


def a_modules_attribute_that_was_absent():
    layer = nn.Identity()
    return lambda x: x * getattr(layer, "gain", 1), lambda: setattr(layer, "gain", 2)


def a_forward_set_on_the_module():
    layer = nn.Identity()
    return lambda x: layer(x), lambda: setattr(layer, "forward", torch.neg)


def a_method_set_on_the_class():
    class Layer(nn.Module):
        def forward(self, x):
            return x + 1

    layer = Layer()
    return lambda x: layer(x), lambda: setattr(Layer, "forward", lambda _, x: -x)


def a_tensor_on_a_class():
    class Config:
        gain = torch.ones(1)

    return lambda x: x * Config.gain, lambda: setattr(Config, "gain", torch.zeros(1))


def a_custom_backward():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.strength * grad

    def body(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(Reverse.apply(x).sum(), x)

    return body, lambda: setattr(Reverse, "strength", 2.0)


def a_special_method():
    class Gain:
        def __float__(self):
            return self.value

    gain = Gain()
    gain.value = 1.0
    return lambda x: x * float(gain), lambda: setattr(gain, "value", 2.0)


def a_constructor():
    gains = [1]

    class Scaled:
        def __init__(self, x):
            self.x = x * gains[0]

    return lambda x: Scaled(x).x, lambda: gains.insert(0, 2)


def an_attribute_of_a_function():
    def scale(x):
        return x * scale.gain

    scale.gain = 1
    return lambda x: scale(x), lambda: setattr(scale, "gain", 2)


def a_deque():
    recent = collections.deque([1], maxlen=1)
    return lambda x: x * sum(recent), lambda: recent.append(2)


def a_user_dict():
    batch = collections.UserDict(gain=torch.ones(1))
    return lambda x: x * batch["gain"], lambda: batch.update(gain=torch.zeros(1))


def a_chain_map():
    config = collections.ChainMap({}, {"gain": 1})
    return lambda x: x * config["gain"], lambda: config.update(gain=2)


GAIN = 1


def an_import_in_the_body():
    def body(x):
        from tests.trace.test_watch import GAIN

        return x * GAIN

    module = sys.modules[__name__]
    module.GAIN = 1
    return body, lambda: setattr(module, "GAIN", 2)


def a_list_that_it_lengthens_and_reads():
    history = []

    def body(x):
        history.append(1)
        return x * len(history)

    return body, list


def a_deque_that_it_empties():
    queue = collections.deque(range(9))
    return lambda x: x * queue.popleft(), list


def whether_a_parameter_is_frozen():
    weight = nn.Parameter(torch.ones(1))
    return lambda x: x * weight.requires_grad, lambda: weight.requires_grad_(False)


@pytest.mark.parametrize(
    "make",
    [
        an_attribute_that_was_absent,
        a_modules_attribute_that_was_absent,
        a_forward_set_on_the_module,
        a_method_set_on_the_class,
        a_tensor_on_a_class,
        a_custom_backward,
        a_special_method,
        a_constructor,
        an_attribute_of_a_function,
        a_deque,
        a_user_dict,
        a_chain_map,
        an_import_in_the_body,
        a_list_that_it_lengthens_and_reads,
        a_deque_that_it_empties,
        whether_a_parameter_is_frozen,
    ],
)
def test_a_change_takes_effect(make, symbolic):
    def scenario(decorate):
        body, change = make()
        function = decorate(body)
        before = [function(torch.ones(1)) for _ in range(2)]
        change()
        return before, [function(torch.ones(1)) for _ in range(2)]

    changes_itself = make in (a_list_that_it_lengthens_and_reads, a_deque_that_it_empties)
    same_as_undecorated(scenario, symbolic, captures=4 if changes_itself else 2)


def test_an_assignment_that_changed_nothing_at_first_is_repeated(symbolic):
    def scenario(decorate):
        model, state, seen = nn.Linear(1, 1), types.SimpleNamespace(dirty=True), []
        train = decorate(lambda x: model.train()(x))

        @decorate
        def mark(x):
            state.dirty = True
            return x

        for _ in range(3):
            seen += (train(torch.ones(1)), mark(torch.ones(1)), model.training, state.dirty)
            model.eval()
            state.dirty = False
        return seen

    same_as_undecorated(scenario, symbolic, captures=4)


def test_logs_that_the_body_only_adds_to_are_no_condition(symbolic):
    state = types.SimpleNamespace(logs={"sizes": []}, recent=collections.deque([0], maxlen=1))

    @leanstep.trace(symbolic=symbolic)
    def function(x):
        state.logs["sizes"].append(len(x))
        state.recent.append(len(x))
        return -x

    with pytest.warns(RuntimeWarning, match="logs in `logs`, `recent`"):
        function(torch.ones(2))
    for i in range(3):
        function(torch.ones(2))
        state.recent.append(i)
    assert function.captures == 1


def test_a_count_that_only_a_library_reads_is_no_log(symbolic):
    def scenario(decorate):
        layer = nn.LeakyReLU(0.0)

        @decorate
        def function(x):
            layer.negative_slope += 0.25
            return layer(x)

        return [function(-torch.ones(1)) for _ in range(3)]

    same_as_undecorated(scenario, symbolic)


def test_a_count_that_is_read_under_another_name_or_by_a_callback_is_no_log(symbolic):
    def scenario(decorate):
        state, weight = types.SimpleNamespace(seen=[], steps=0), nn.Parameter(torch.ones(1))
        history = state.seen
        gm = leanstep.GradManager().attach(weight, lambda _, grad: grad * state.steps)

        def aliased(x):
            history.append(1)
            return x * len(state.seen)

        def called_back(x):
            state.steps += 1
            with gm:
                gm.backward(weight * x)

        functions = [decorate(function) for function in (aliased, called_back)]
        return [f(torch.ones(1)) for f in functions for _ in range(3)], weight.grad

    same_as_undecorated(scenario, symbolic)


def test_a_write_to_an_array_is_refused_and_its_repair_works(symbolic):
    array, trace = np.zeros(300), leanstep.trace(symbolic=symbolic)
    with pytest.raises(RuntimeError, match=r"NumPy array.*from_numpy outside"):
        trace(lambda x: torch.from_numpy(array)[:1].add_(x))(torch.ones(1))
    total = torch.from_numpy(array)
    function = trace(lambda x: total.add_(x))
    for _ in range(3):
        function(torch.ones(1))
    assert (array == 3).all()


def test_a_loop_over_an_iterator_is_refused(symbolic):
    batches = iter(torch.arange(9.0).split(1))
    function = leanstep.trace(symbolic=symbolic)(lambda: sum(itertools.islice(batches, 2)))
    with pytest.raises(RuntimeError, match=r"iterator \(`batches`\).*outside"):
        function()
    assert next(batches) == 0


@pytest.mark.parametrize("own", [False, True])
def test_seeding_a_generator_is_refused(own, symbolic):
    outer = torch.Generator()

    def noise():
        return torch.rand(2, generator=(torch.Generator() if own else outer).manual_seed(1))

    with pytest.raises(RuntimeError, match=r"seeds a torch.Generator.*outside"):
        leanstep.trace(symbolic=symbolic)(noise)()


def test_a_generator_from_outside_gives_eagers_numbers(symbolic):
    def scenario(decorate):
        generator = torch.Generator().manual_seed(1)
        function = decorate(lambda: torch.rand(2, generator=generator))
        return [function() for _ in range(3)]

    same_as_undecorated(scenario, symbolic, captures=1)
