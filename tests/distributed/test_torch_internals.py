"""Fails when a new torch changes a private name that leanstep.distributed relies on."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from leanstep import _torch
from leanstep._torch import inside_ddp, retains_graph


def test_a_callback_runs_once_all_gradients_are_in():
    first, second, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    product = first * second
    product.register_hook(lambda _: _torch.after_backward(lambda: seen.append(second.grad)))
    product.backward()
    assert seen == [1]


def test_a_nested_backward_pass_hands_over_to_the_outer_one():
    inner, outer, seen = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []

    def finish():
        if not _torch.defer_to_outer_backward(queue):
            seen.append(outer.grad)

    def queue(*_):
        seen.append(_torch.current_backward())
        _torch.after_backward(finish)

    inner.register_hook(queue)
    checkpoint(lambda x: x * inner, outer * 3, use_reentrant=True).backward()
    assert seen[0] != seen[1]
    assert seen[2:] == [3]


def test_a_backward_pass_tells_whether_it_retains_its_graph():
    result, seen = nn.Parameter(torch.ones(1)).sin(), []
    result.register_hook(lambda _: seen.append(retains_graph()))
    result.backward(retain_graph=True)
    result.backward()
    assert seen == [True, False]


def test_a_compiled_module_gives_up_the_original():
    model = nn.Sequential()
    assert _torch.uncompiled(torch.compile(model, backend="eager")) is model
    assert _torch.uncompiled(model) is model


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_seen(kind):
    model = nn.Identity()
    with getattr(model, f"register_{kind}_hook")(print):
        assert _torch.has_module_hooks(model)
    assert not _torch.has_module_hooks(model)


def use_ddp():
    model, seen = nn.Linear(2, 2), []
    model.register_forward_hook(lambda *_: seen.append(inside_ddp()))
    model(torch.ones(2))
    with _torch.hidden_from_ddp(model, ["weight"]):
        wrapped = DistributedDataParallel(model)
    wrapped(torch.rand(2)).sum().backward()
    assert seen == [False, True]
    assert not _torch.ignored_by_ddp(model)
    assert list(map(id, _torch.reduced_by_ddp(wrapped))) == [id(model.bias)]
    return model.weight.detach(), model.weight.grad, model.bias.detach()


def test_ddp_leaves_named_parameters_alone(ranks):
    first, second = ranks(2, use_ddp)
    assert list(map(torch.equal, first, second)) == [False, False, True]
