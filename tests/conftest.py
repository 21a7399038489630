import contextlib
import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.distributed.ranks import Ranks

if not torch.cuda.is_available():  # Triton reads this once, when it is first imported.
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Hugging Face's libraries read these when they are first imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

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


@pytest.fixture(scope="session", autouse=True)
def _pykeen_home(tmp_path_factory):
    """Importing PyKEEN makes directories, which don't belong in the developer's home."""
    os.environ["PYSTOW_HOME"] = str(tmp_path_factory.mktemp("pystow"))


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its first settings for the whole process, some in the environment."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    with mock.patch.dict(os.environ):
        yield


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


@pytest.fixture(params=_TARGETS if torch.cuda.is_available() else [*_TARGETS, "triton"])
def every_backend(request, monkeypatch):
    """Like `backend`, but without a GPU it has Triton's interpreter too. That one is slow."""
    name, _, device = request.param.partition("@")
    if name == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("LEANSTEP_BACKEND", name)
    with torch.device(device or "cpu"):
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
