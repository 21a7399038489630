"""Keeps two saves to one path apart, on a file system that has no locks."""

import contextlib
import errno
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_HEARTBEAT, _SILENCE, _POLL = 1.0, 120.0, 0.1  # seconds. NFS may cache attributes for 60.


@contextlib.contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Announce a save with a file, which is kept changing. Raise if another job's is changing."""
    own, done = path / f"saving-{secrets.token_hex(8)}", threading.Event()
    own.touch()
    beating = threading.Thread(target=_beat, args=(own, done), daemon=True)
    beating.start()
    try:
        for other in path.glob("saving-" + "[0-9a-f]" * 16):
            if other != own and _is_alive(other):
                raise OSError(
                    errno.EBUSY,
                    f"save: another job is saving to {path}, on a file system without locks. Give "
                    "each job a path of its own. Nothing was written",
                )
        yield
    finally:
        done.set()
        beating.join()
        own.unlink(missing_ok=True)


def _beat(file: Path, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT):
        with contextlib.suppress(OSError):
            file.touch()


def _is_alive(file: Path) -> bool:
    """Watch a claim until it changes, or goes. Remove it once it has been still for long enough."""
    with contextlib.suppress(FileNotFoundError):
        first, started = file.stat().st_mtime, time.monotonic()
        while max(time.time() - first, time.monotonic() - started) < _SILENCE:
            time.sleep(_POLL)
            if file.stat().st_mtime != first:
                return True
        file.unlink()
    return False
