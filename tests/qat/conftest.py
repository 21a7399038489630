import copy
import gc
import logging

import pytest

from leanstep.qat._export import export


@pytest.fixture(autouse=True)
def _no_structured_trace(monkeypatch):
    """Keep torch from writing out every graph of an export, as it does if this log has a handler.

    pytest gives one to each logger that doesn't propagate.
    """
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


@pytest.fixture(scope="session")
def _exporter_tables():
    """Return what the exporter builds anew for each file, as (owner, builder's name, table)."""
    from torch.export import exported_program
    from torch.onnx._internal.exporter import _decomp
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    registry = ONNXRegistry.from_torchlib()
    implemented = set(_decomp.get_onnx_implemented_overloads(registry))
    decompositions = _decomp.create_onnx_friendly_decomposition_table(implemented)
    return [
        (ONNXRegistry, "from_torchlib", registry),
        (_decomp, "create_onnx_friendly_decomposition_table", decompositions),
        (
            exported_program,
            "_collect_all_valid_cia_ops",
            exported_program._collect_all_valid_cia_ops(),
        ),
    ]


@pytest.fixture
def timed_export(_exporter_tables, monkeypatch):
    """Build the exporter's tables once: they are over half the cost of a small export."""
    for owner, builder, table in _exporter_tables:
        monkeypatch.setattr(owner, builder, lambda *_, table=table, **__: copy.copy(table))
    gc.freeze()  # An export sets off full collections, which would walk all of torch.
    yield
    gc.unfreeze()


@pytest.fixture
def quick_export(timed_export, monkeypatch):
    """Also skip the float file, which is written only to be timed."""
    monkeypatch.setattr(export._Export, "_time", lambda *_: [1.0, 1.0])


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"
