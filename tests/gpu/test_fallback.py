"""Which back end is chosen, and what happens when a kernel can't be trusted."""

import sys
import types

import pytest
import torch
from torch import nn

from leanstep import _backends, optim
from leanstep._backends import portable


def train(cls):
    """Take steps that need every mode of the kernels."""
    torch.manual_seed(0)
    table, head = nn.Embedding(9, 3, sparse=True), nn.Linear(3, 2, bias=False)
    opt = cls([table.weight, head.weight], lr=0.1)
    for ids in ([1] * 40 + [2], [3, 2, 3], [4]):
        opt.zero_grad()
        head(table(torch.tensor(ids))).square().mean().backward()
        opt.step()
    weight = table.weight.detach()
    return weight[1].clone(), weight.clone(), head.weight.detach(), torch.rand(1)


@pytest.fixture
def tasks(kernels, monkeypatch):
    """The module that launches kernels, with no verdicts remembered."""
    from leanstep._backends.gpu import selfcheck, tasks

    monkeypatch.setattr(selfcheck, "_verdicts", {})
    return tasks


def expected(cls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("LEANSTEP_BACKEND", "portable")
        return train(cls)


def crash(*args):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("cls", "modes"),
    [
        (optim.AdamW, ["catch_up", "dense", "read", "sum", "update"]),
        (optim.RowWiseAdam, ["sum", "update", "whole"]),
    ],
)
@pytest.mark.parametrize(
    ("launch", "reason"), [(crash, "no C compiler"), (lambda *args: None, "results differ")]
)
def test_each_faulty_kernel_warns_once_and_is_replaced(
    cls, modes, launch, reason, tasks, monkeypatch
):
    monkeypatch.setattr(tasks, "_launch", launch)
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        found = train(cls)
    assert sorted(str(warning.message).split("'")[1] for warning in caught) == modes
    torch.testing.assert_close(found, expected(cls, monkeypatch))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_update_that_is_slightly_off_is_caught(dtype, tasks, monkeypatch):
    as_words = tasks.transfer.as_words
    monkeypatch.setattr(tasks.transfer, "as_words", lambda xs: as_words([x * 1.001 for x in xs]))
    param = nn.Parameter(torch.ones(3, dtype=dtype))
    param.grad = torch.ones_like(param)
    with pytest.warns(RuntimeWarning, match="results differ"):
        optim.Adam([param]).step()


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("lr", [0.0, 1e-9])
def test_a_warm_up_does_not_hide_a_fault(lr, sparse, tasks, monkeypatch):
    """The verdict stands for later learning rates too. Here the kernel does nothing at all."""
    monkeypatch.setattr(tasks, "_launch", lambda *args: None)
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3).to_sparse() if sparse else torch.ones(3)
    with pytest.warns(RuntimeWarning, match="results differ"):
        optim.SGD([param], lr=lr).step()


def test_the_check_leaves_training_and_the_generators_alone(tasks, monkeypatch):
    torch.testing.assert_close(train(optim.AdamW), expected(optim.AdamW, monkeypatch))


def select(device):
    """Choose for a table that only claims to be on a device."""
    weights = types.SimpleNamespace(device=torch.device(device))
    table = types.SimpleNamespace(weights=weights, ordinary=True, contiguous=True)
    return _backends.select(table, by_row=True)


@pytest.fixture
def compiled(monkeypatch):
    """The back end, as it is without the interpreter."""
    pytest.importorskip("triton")
    from leanstep._backends import gpu

    monkeypatch.setattr(gpu, "DEVICE_TYPE", "cuda")
    return gpu


def test_triton_is_the_default_on_cuda_alone(compiled, monkeypatch):
    assert select("cuda") is compiled
    assert select("mps") is portable
    monkeypatch.setenv("LEANSTEP_BACKEND", "portable")
    assert select("cuda") is portable


def test_the_interpreter_is_not_given_device_memory(compiled, monkeypatch):
    monkeypatch.setattr(compiled, "DEVICE_TYPE", "cpu")
    assert select("cuda") is portable


def test_forcing_triton_on_the_cpu_names_the_interpreter(compiled, monkeypatch):
    monkeypatch.setenv("LEANSTEP_BACKEND", "triton")
    with pytest.raises(ValueError, match=r"can't serve a tensor on cpu.*TRITON_INTERPRET=1"):
        select("cpu")


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert select("cuda") is portable
    monkeypatch.setenv("LEANSTEP_BACKEND", "triton")
    with pytest.raises(ModuleNotFoundError, match="Triton isn't installed"):
        select("cuda")


def test_a_triton_that_does_not_import_is_reported(compiled, monkeypatch):
    monkeypatch.delattr(_backends, "gpu")
    monkeypatch.setitem(sys.modules, compiled.__name__, None)
    with pytest.warns(RuntimeWarning, match="importing the Triton back end raised"):
        assert select("cuda") is portable
