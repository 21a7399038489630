"""The manual names every function of ours that has been put into torch."""

import inspect
import sys
from pathlib import Path

import leanstep
from tests.twins import Twins

MANUAL = Path(__file__).parents[2] / "docs" / "existing-models.md"
SOURCE = str(Path(leanstep.__file__).parent)


def is_ours(value):
    function = value.__func__ if type(value) is classmethod else value
    return type(function) is type(is_ours) and function.__code__.co_filename.startswith(SOURCE)


def test_every_change_to_torchs_modules_and_classes_is_listed():
    assert Twins().train().rows_behind()
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    values = [value for m in filter(inspect.ismodule, modules) for value in vars(m).values()]
    classes = [value for value in values if issubclass(type(value), type)]
    owners = [*filter(inspect.ismodule, modules), *classes]
    changed = {name for owner in owners for name, value in vars(owner).items() if is_ours(value)}
    assert "__prepare_scriptable__" in changed
    listed = MANUAL.read_text().partition("## What leanstep changes in the process")[2]
    assert [name for name in changed if name not in listed] == []
