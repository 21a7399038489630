import pytest
import torch


@pytest.fixture
def kernels(monkeypatch):
    """Run a test through the Triton kernels: on a GPU, or without one in the interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setenv("LEANSTEP_BACKEND", "triton")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


@pytest.fixture
def launches(kernels, monkeypatch):
    """List the mode of each launch. The self-check is off, so nothing else can do the work."""
    from leanstep._backends.gpu import selfcheck

    modes = []
    monkeypatch.setattr(selfcheck, "passes", lambda task: not modes.append(task.variant.mode))
    return modes
