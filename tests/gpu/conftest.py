import pytest


@pytest.fixture
def launches(kernels, monkeypatch):
    """List the mode of each launch. The self-check is off, so nothing else can do the work."""
    from leanstep._backends.gpu import selfcheck

    modes = []
    monkeypatch.setattr(selfcheck, "passes", lambda task, variant: not modes.append(variant.mode))
    return modes
