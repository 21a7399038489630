"""We are a guest in the process: nothing of torch's is patched, and no object is searched for."""

import gc
import inspect
import sys
from pathlib import Path

import pytest

import leanstep
from tests.twins import Twins

SOURCE = str(Path(leanstep.__file__).parent)


def is_ours(value):
    for wrapper, part in ((classmethod, "__func__"), (property, "fset")):
        value = getattr(value, part) if issubclass(type(value), wrapper) else value
    return type(value) is type(is_ours) and value.__code__.co_filename.startswith(SOURCE)


def test_none_of_torchs_modules_and_classes_holds_a_function_of_ours():
    assert Twins().train().rows_behind()
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    values = [value for m in filter(inspect.ismodule, modules) for value in vars(m).values()]
    classes = [value for value in values if issubclass(type(value), type)]
    owners = [*filter(inspect.ismodule, modules), *classes]
    assert not {name for owner in owners for name, value in vars(owner).items() if is_ours(value)}


def test_no_step_searches_objects_or_frames(monkeypatch):
    for owner, name in ((gc, "get_objects"), (gc, "get_referrers"), (sys, "_current_frames")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("It searched."))
    twins = Twins()
    kept = twins.ours.weight.detach().numpy()
    with pytest.warns(leanstep.DenseCostWarning):
        twins.train()
    del kept
    twins.train().check()
