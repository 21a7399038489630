import contextlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.distributed.ranks import Ranks

if not torch.cuda.is_available():  # Triton reads this once, when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("LEANSTEP_BACKEND", raising=False)


_TARGETS = ["cpu", "portable"]
if torch.cuda.is_available():
    _TARGETS += ["triton@cuda", "portable@cuda"]


@pytest.fixture(params=_TARGETS)
def backend(request, monkeypatch):
    """Run a test on each back end, with the device that it serves as torch's default."""
    name, _, device = request.param.partition("@")
    if name == "triton":
        pytest.importorskip("triton")
    else:
        monkeypatch.setenv("LEANSTEP_BACKEND", name)
    with torch.device(device) if device else contextlib.nullcontext():
        yield name


@pytest.fixture
def kernels(monkeypatch):
    """Run a test through the Triton kernels: on a GPU, or without one in the interpreter."""
    pytest.importorskip("triton")
    monkeypatch.setenv("LEANSTEP_BACKEND", "triton")
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        yield


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Return a function that runs a job on each of a number of ranks."""
    pool = Ranks(tmp_path_factory.mktemp("stores"))
    yield pool
    pool.close()
