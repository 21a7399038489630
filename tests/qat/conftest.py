import functools
import logging

import pytest

from leanstep.qat import _export


@pytest.fixture(autouse=True)
def _no_structured_trace(monkeypatch):
    """Keep torch from writing out every graph of an export, as it does if this log has a handler.

    pytest gives one to each logger that doesn't propagate.
    """
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


@pytest.fixture(scope="session")
def _operator_table():
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    return ONNXRegistry, functools.cache(ONNXRegistry.from_torchlib)


@pytest.fixture
def timed_export(_operator_table, monkeypatch):
    """Build the exporter's table of operators once: it is over half the cost of a small export."""
    owner, build = _operator_table
    monkeypatch.setattr(owner, "from_torchlib", staticmethod(build))


@pytest.fixture
def quick_export(timed_export, monkeypatch):
    """Also skip the float file, which is written only to be timed."""
    monkeypatch.setattr(_export._Export, "_time", lambda *_: [1.0, 1.0])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"
