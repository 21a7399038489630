import pytest
import torch

_TARGETS = ["cpu", "portable", "triton"]
if torch.cuda.is_available():
    _TARGETS[2:] = ["triton@cuda", "portable@cuda"]


@pytest.fixture(params=_TARGETS)
def every_backend(request, monkeypatch):
    """Like `backend`, but without a GPU it has Triton's interpreter too. That one is slow."""
    name, _, device = request.param.partition("@")
    if name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("LEANSTEP_BACKEND", name)
    with torch.device(device or "cpu"):
        yield name


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
def dtype(request):
    return request.param
