import gc

import pytest

from leanstep._torch import compiler


def interpret(module, examples, options, bare):
    return module.forward


@pytest.fixture(params=[False, True], ids=["recorded", "symbolic"])
def symbolic(request, monkeypatch):
    """Both modes. Stretches are cut and built as for Inductor, but run by FX, which is quick."""
    monkeypatch.setattr(compiler, "compile_graph", interpret)
    monkeypatch.setattr(compiler, "has_cpp_compiler", lambda: True)
    return request.param


@pytest.fixture(autouse=True)
def _tracing_on(monkeypatch):
    monkeypatch.delenv("LEANSTEP_TRACE", raising=False)


@pytest.fixture(autouse=True)
def _cheap_collections():
    """Have the collector look only at what a test makes, and not at all of torch."""
    gc.freeze()
    yield
    gc.unfreeze()
