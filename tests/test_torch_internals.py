"""These fail when a new torch changes a private name, or a habit, that the engine relies on."""

import ctypes
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from leanstep import _torch
from leanstep._backends.cpu import threads


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "intercepted"


def test_overrides_can_be_switched_off_and_on():
    tensor = torch.ones(2).as_subclass(Loud)
    with _torch.without_overrides():
        assert tensor.dim() == 1
        with _torch.with_overrides():
            assert tensor.dim() == "intercepted"


def test_classes_with_hooks_of_their_own_are_told_apart():
    assert _torch.overrides_functions(Loud)
    assert not any(map(_torch.overrides_functions, (torch.Tensor, torch.nn.Parameter)))
    assert _torch.is_ordinary(torch.nn.Parameter(torch.ones(1)))
    with torch._subclasses.FakeTensorMode():
        assert not _torch.is_ordinary(torch.ones(1))


def test_tracers_are_noticed_and_can_be_escaped():
    seen = []

    def look(x):
        seen.append(_torch.is_recording())
        with _torch.untraced():
            torch.ones(1).cos()
        return x + 1

    look(torch.ones(1)), torch.vmap(look)(torch.ones(1))
    assert "cos" not in make_fx(look)(torch.ones(1)).code
    assert seen == [False, True, True]


def test_eager_functions_are_hidden_from_the_compiler():
    hidden = _torch.eager(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda: hidden(), backend="eager")() is False


def test_resemblance_sees_all_that_a_kernel_depends_on():
    like = torch.ones(2, 1, 2)
    check = _torch.resemblance([like])
    assert check(like + 1)
    assert check(like.as_strided(like.shape, (2, 7, 1)))  # That stride is never used.
    others = [None, like.double(), like[:1], like.transpose(0, 2), like.to("meta")]
    others += [like.to_sparse(), torch._neg_view(like), like.as_subclass(Loud)]
    assert not any(map(check, others))


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch may have no OpenMP")
def test_torchs_openmp_is_within_reach():
    assert threads.count_for(2**30) == torch.get_num_threads()
    assert ctypes.CDLL(_torch.extension_path()).omp_get_max_threads() == torch.get_num_threads()


def test_the_holders_of_a_storage_and_of_a_tensor_are_counted():
    tensor = torch.ones(4)
    storage = _torch.storage_of(tensor)
    before = _torch.storage_users(storage)
    holders = [tensor.detach(), tensor.data, tensor[1:], tensor.numpy(), tensor.__dlpack__()]
    assert _torch.storage_users(storage) >= before + len(holders) - 1
    assert _torch.tensor_users(tensor) > 1
    holders.clear()
    assert (_torch.storage_users(storage), _torch.tensor_users(tensor)) == (before, 1)


def test_each_backward_pass_has_a_number():
    param, numbers = torch.ones(1, requires_grad=True), set()
    param.register_hook(lambda _: numbers.add(_torch.current_backward()))
    for _ in range(2):
        (2 * param).backward()
    assert len(numbers - {_torch.current_backward()}) == 2
