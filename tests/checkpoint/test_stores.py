"""Checkpoints at URLs."""

import os
from pathlib import Path

import pytest
from torch import nn

import leanstep


@pytest.mark.parametrize("url", [Path("gs://bucket/run"), "simplecache::memory://a/b"])
def test_a_mangled_or_chained_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (leanstep.save, leanstep.load):
        with pytest.raises(ValueError, match="is a URL"):
            call(url, nn.Linear(1, 1))
    assert not os.listdir()
