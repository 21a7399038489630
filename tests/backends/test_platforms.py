"""What other systems and other versions of torch are known to do, imitated on this one."""

import logging

import pytest
import torch
from llvmlite import binding
from torch import nn

from leanstep import _jit, _torch, optim
from leanstep._backends import memory
from leanstep._backends.cpu import threads
from tests.tables.test_processes import python


class Handle(torch.Tensor):
    """As on MPS, where `data_ptr` is a buffer's handle plus an offset, so neighbours collide."""

    device = torch.device("mps")

    def data_ptr(self):
        return 4096 + self.storage_offset() * self.itemsize


def test_overlap_on_mps_is_judged_by_storage_and_offset():
    flat, other = torch.ones(9), torch.ones(9)
    tensors = [t.as_subclass(Handle) for t in (flat[:4], flat[3:6], flat[6:], other)]
    assert memory.overlapping(tensors) == set(map(id, tensors[:2]))


def test_without_openmp_kernels_run_on_one_thread_and_say_so_once(monkeypatch, caplog):
    monkeypatch.setattr(threads, "_launch", None)
    monkeypatch.setattr(threads, "_explained", False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    param = nn.Parameter(torch.zeros(2**18))
    param.grad, opt = torch.ones_like(param), optim.SGD([param], lr=1.0)
    with caplog.at_level(logging.WARNING, "leanstep"):
        opt.step(), opt.step()
    assert [("one thread" in message) for message in caplog.messages] == [True]
    assert (param == -2).all()


def test_kinds_of_processor_have_different_names_in_the_cache(monkeypatch):
    names = {_jit._cache_name()}
    monkeypatch.setattr(_jit, "host_features", lambda: "+sse2")
    names.add(_jit._cache_name())
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: "another")
    assert len(names | {_jit._cache_name()}) == 3


def test_a_missing_private_name_gives_one_clear_message():
    code = """
import torch
del torch._C._storage_Use_Count
try:
    import leanstep.optim
except ImportError as error:
    print(error)
"""
    assert python(code).startswith("leanstep needs torch._C._storage_Use_Count, which torch 2.")


def test_without_tensor_guards_only_a_fast_path_is_lost(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    param, ones = nn.Parameter(torch.zeros(2)), torch.ones(2)
    assert not _torch.resemblance([ones])(ones)
    param.grad, opt = ones, optim.SGD([param], lr=1.0)
    for _ in range(5):
        opt.step()
    assert param.tolist() == pytest.approx([-5, -5])
