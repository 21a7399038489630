"""Moving a checked file into place, so that `path` is at every moment one whole model.

A large model is a graph and a file of weights, which the graph names. No name of weights is used
twice, so they can arrive beside an older model's, and the graph's one rename switches both.
"""

import mmap
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def weights_name(path: Path) -> str:
    """Return the name for the weights of a graph that will go to `path`."""
    first = path.with_name(f"{path.name}.data")
    if os.path.lexists(path) or os.path.lexists(first):
        return f"{path.name}.{secrets.token_hex(8)}.data"
    return first.name


def publish(draft: Path, path: Path) -> None:
    """Move a graph to `path`, and the weights that share its folder, if any, beside it."""
    for part in draft.parent.iterdir():
        with part.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, part)
    older = _weights_of(path)
    weights = next((part for part in draft.parent.iterdir() if part != draft), None)
    if weights is None:
        draft.replace(path)
    else:
        placed = path.with_name(weights.name)
        placed.touch(exist_ok=False)  # Another export may have taken the name meanwhile.
        try:
            weights.replace(placed)
            _sync(path.parent)
            draft.replace(path)
        finally:
            if draft.exists():
                placed.unlink()
    _sync(path.parent)
    for part in older:
        with suppress(OSError):  # Windows keeps a file that a server has open.
            part.unlink()


def _weights_of(path: Path) -> list[Path]:
    """Return the files of weights that an earlier export left, and that the graph at `path` names.

    Any others may belong to a graph that has been renamed.
    """
    pattern = re.compile(re.escape(path.name) + r"(\.[0-9a-f]{16})?\.data")
    found = [part for part in path.parent.iterdir() if pattern.fullmatch(part.name)]
    if not found or path.is_symlink() or not path.is_file() or not path.stat().st_size:
        return []
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as graph:
        return [part for part in found if graph.find(os.fsencode(part.name)) >= 0]


def _sync(folder: Path) -> None:
    """Have the renames so far outlast a loss of power. Not every system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
