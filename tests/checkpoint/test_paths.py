"""Paths that are no directory, and file systems without locks."""

import errno
import os
from pathlib import Path

import pytest
from torch import nn

import leanstep
from leanstep._checkpoint import claim


@pytest.mark.parametrize("url", ["s3://bucket/run", Path("gs://bucket/run"), "cache::s3://a/b"])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (leanstep.save, leanstep.load):
        with pytest.raises(ValueError, match="is a URL"):
            call(url, nn.Linear(1, 1))
    assert not os.listdir()


def test_two_saves_stay_apart_without_locks(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    monkeypatch.setattr(claim, "_HEARTBEAT", 0.02)
    with claim.claimed(tmp_path), pytest.raises(OSError, match="another job is saving"):
        leanstep.save(tmp_path, nn.Linear(1, 1))
    assert not os.listdir(tmp_path)

    (killed := tmp_path / f"saving-{0:016x}").touch()
    os.utime(killed, (0, 0))
    leanstep.save(tmp_path, nn.Linear(1, 1))
    assert not list(tmp_path.glob("saving-*"))
