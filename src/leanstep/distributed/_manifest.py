"""The one small file that says what a checkpoint consists of. Replacing it publishes a save.

    path/checkpoint.json   {"format": 1, "directory": "data-...", "files": {name: [bytes, crc32]}}
    path/data-.../         a torch.distributed.checkpoint directory

A save writes a new directory beside the old one, which is removed only after the switch.
"""

import json
import os
import re
import secrets
import shutil
import zlib
from pathlib import Path
from typing import NamedTuple

FORMAT = 1

_NAME = "checkpoint.json"
_DIRECTORY = re.compile(r"data-[0-9a-f]{16}")

#: A file's length and CRC-32.
Digest = tuple[int, int]


class Manifest(NamedTuple):
    directory: Path
    files: dict[str, Digest]


def digest(file: Path) -> Digest:
    size = checksum = 0
    with file.open("rb") as stream:
        while piece := stream.read(2**20):
            size, checksum = size + len(piece), zlib.crc32(piece, checksum)
    return size, checksum


def begin(path: Path) -> str:
    """Make the directory for a new save, and return its name."""
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(
            f"save: {path} is a file, and a checkpoint is a directory. Choose another path."
        )
    try:
        tidy(path)  # A job that keeps dying during its saves would otherwise fill the disk.
    except ValueError as error:
        raise ValueError(
            f"save: {path / _NAME} is not a checkpoint that this version of leanstep can read, "
            "so it won't be replaced. Remove it, or choose another path."
        ) from error
    name = f"data-{secrets.token_hex(8)}"
    (path / name).mkdir(parents=True)
    return name


def publish(manifest: Manifest) -> None:
    """Make a finished directory the checkpoint, in one atomic step, and remove the one before."""
    directory, files = manifest
    for name, (size, _) in files.items():
        if not (directory / name).is_file() or (directory / name).stat().st_size != size:
            raise FileNotFoundError(
                f"save: rank 0 can't see all of {directory / name}, which another rank wrote. Save "
                "to a file system that all ranks share. The previous checkpoint is unchanged."
            )
    draft = directory / _NAME
    with draft.open("w", encoding="utf-8") as stream:
        json.dump({"format": FORMAT, "directory": directory.name, "files": files}, stream)
        stream.write("\n")
        stream.flush()
        os.fsync(stream.fileno())
    _sync(directory)
    _sync(directory.parent)
    draft.replace(directory.parent / _NAME)
    _sync(directory.parent)
    tidy(directory.parent)


def read(path: Path) -> Manifest:
    """Read the manifest, without looking at the files that it lists."""
    file = path / _NAME
    if not file.is_file():
        raise FileNotFoundError(
            f"load: there is no {file}, so no save to {path} has finished. Pass the path that was "
            "given to save. Nothing was changed."
        )
    try:
        content = json.loads(file.read_bytes())
        version = content["format"]
        if version == FORMAT:
            if not _DIRECTORY.fullmatch(content["directory"]):
                raise ValueError(f"no save makes a directory named {content['directory']!r}")
            files = {name: (size, crc) for name, (size, crc) in content["files"].items()}
            return Manifest(path / content["directory"], files)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(file, f"can't be understood ({error!r})") from error
    raise ValueError(
        f"load: {path} has format {version!r}, and this version of leanstep reads format "
        f"{FORMAT}. Upgrade leanstep. Nothing was changed."
    )


def verify(manifest: Manifest, rank: int, ranks: int) -> None:
    """Check that every file is there in full, and the checksums of this rank's share of them."""
    for i, (name, (size, checksum)) in enumerate(sorted(manifest.files.items())):
        file = manifest.directory / name
        if not file.is_file():
            raise _damaged(file, "is missing")
        if (found := file.stat().st_size) != size:
            raise _damaged(file, f"has {found} bytes, not the {size} that were saved")
        if i % ranks == rank and digest(file) != (size, checksum):
            raise _damaged(file, "has changed since it was saved")


def _damaged(file: Path, fault: str) -> ValueError:
    return ValueError(
        f"load: {file} {fault}. The checkpoint is damaged: use another copy. Nothing was changed."
    )


def tidy(path: Path) -> None:
    """Remove the directories of replaced and of unfinished saves."""
    keep = read(path).directory.name if (path / _NAME).exists() else None
    for entry in path.glob("data-*"):
        if _DIRECTORY.fullmatch(entry.name) and entry.name != keep:
            shutil.rmtree(entry, ignore_errors=True)


def _sync(directory: Path) -> None:
    """Have a directory's entries survive a power cut, where the system offers that."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
