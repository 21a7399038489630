"""Empty files by which saves tell each other that they are at work.

A claim's name says all: its purpose, when it was made, and by which process. One that outlasts its
process lapses at once on the same host, and elsewhere when it hasn't been renewed for a while.
"""

import contextlib
import itertools
import os
import re
import secrets
import socket
import threading
import time
import zlib
from collections.abc import Iterator

from leanstep._checkpoint.location import Location

_RENEWAL, _LAPSE, _PATIENCE = 60.0, 300.0, 20.0  # seconds
_CLAIM = re.compile(
    r"(?P<purpose>saving|publishing-[0-9a-f]{16})"
    r"-(?P<time>[0-9]+)-(?P<host>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-(?P<token>[0-9a-f]{16})"
)

#: The tokens of the claims that this process holds.
_held: set[str] = set()


def host() -> str:
    """Name the space in which process ids have a meaning. A container has its own."""
    space = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return f"{zlib.crc32(os.fsencode(socket.gethostname() + space)):08x}"


@contextlib.contextmanager
def claimed(path: Location, purpose: str) -> Iterator[None]:
    token, done, files = secrets.token_hex(8), threading.Event(), []

    def announce() -> None:
        files.append(path / f"{purpose}-{int(time.time())}-{host()}-{os.getpid()}-{token}")
        files[-1].create().close()

    def renew() -> None:
        while not done.wait(_RENEWAL):
            with contextlib.suppress(Exception):
                announce()

    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    _held.add(token)
    try:
        announce()
        yield
    finally:
        done.set()
        renewing.join()
        _held.discard(token)
        for file in files:
            with contextlib.suppress(Exception):  # It will lapse.
                file.remove()


@contextlib.contextmanager
def alone(path: Location) -> Iterator[None]:
    """Keep other saves from publishing. Of two that try at once, one at least sees the other.

    That takes a moment, so a claim that stays for long is a dead job's, and is passed over.
    """
    own, deadline = f"publishing-{secrets.token_hex(8)}", time.monotonic() + _PATIENCE
    for attempt in itertools.count():
        with claimed(path, own):
            rivals = any(p.startswith("publishing") for p in purposes(path) - {own})
            if not rivals or time.monotonic() > deadline:
                yield
                return
        time.sleep(secrets.randbelow(4 << min(attempt, 8)) / 1000)


def purposes(path: Location) -> set[str]:
    """Return the purposes of the claims that hold, and remove the claims that have lapsed."""
    found = set()
    for claim in filter(None, map(_CLAIM.fullmatch, path.names())):
        if time.time() - int(claim["time"]) < _LAPSE and not _is_abandoned(claim):
            found.add(claim["purpose"])
        else:
            with contextlib.suppress(FileNotFoundError):
                (path / claim.string).remove()
    return found


def _is_abandoned(claim: re.Match[str]) -> bool:
    if claim["host"] != host() or os.name != "posix":
        return False
    if int(claim["process"]) == os.getpid():
        return claim["token"] not in _held
    try:
        os.kill(int(claim["process"]), 0)  # That sends no signal.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
