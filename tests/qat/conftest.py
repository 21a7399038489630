import functools
import logging

import pytest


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
def quick_export(_operator_table, monkeypatch):
    """Build the exporter's table of operators once: it is over half the cost of a small export."""
    owner, build = _operator_table
    monkeypatch.setattr(owner, "from_torchlib", staticmethod(build))
