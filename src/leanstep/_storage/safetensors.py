"""Reads a table's rows from safetensors files, which are never written or read whole.

Such a file is the length of its header in 8 bytes, the header in JSON, and then the tensors.
"""

import itertools
import json
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from leanstep._storage.files import File
from leanstep._storage.id_map import Int64s
from leanstep._storage.source import Source

#: The names that `transformers` gives to a model's only file, and to the index of its shards.
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "BOOL": torch.bool,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_LONGEST_HEADER = 100_000_000  # The format's own limit.
_SAMPLED_ROWS = 256  # Checkpoints hold fingerprints, so this can't change.

#: The files from which tables may still read.
IN_USE: "weakref.WeakSet[TensorFile]" = weakref.WeakSet()


class TensorFile:
    """One open file, whose header has been checked against its length."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, File(path)
        self._stamp = self._stamp_now()
        size = self._stamp[0]
        with path.open("rb") as stream:
            length = int.from_bytes(start := stream.read(8), "little")
            header = stream.read(length) if length <= _LONGEST_HEADER else b""
        self.data_start = 8 + length
        try:
            self.entries: dict[str, Any] = json.loads(header)
            self.entries.pop("__metadata__", None)
            ends = [entry["data_offsets"][1] for entry in self.entries.values()]
            expected = self.data_start + max(ends, default=0)
        except (ValueError, TypeError, LookupError, AttributeError):
            raise ValueError(
                f"The source {str(path)!r} is damaged, truncated or no safetensors file: it has "
                f"{size:,} bytes, and starts with {start!r} and no whole header. Download it again "
                "(with `git lfs pull` in a clone), or convert it to safetensors."
            ) from None
        if size != expected:
            raise ValueError(
                f"The source {str(path)!r} is {'truncated' if size < expected else 'damaged'}: it "
                f"has {size:,} bytes, where its header describes {expected:,}. Download it again."
            )
        self.digest = xxhash.xxh3_128_digest(size.to_bytes(8, "little") + header)

    def _stamp_now(self) -> tuple[int, int]:
        status = self._file.stat()
        return status.st_size, status.st_mtime_ns

    def read(self, offsets: Int64s, size: int, dtype: torch.dtype) -> Tensor:
        """Return a row for each record of `size` bytes, unless the file has been written to."""
        out = torch.empty((len(offsets), size), dtype=torch.uint8, device="cpu")
        try:
            self._file.read(offsets, size, out.numpy())
        finally:  # Only a check after the read covers a write during it.
            if (now := self._stamp_now()) != self._stamp:
                fault = "truncated" if now[0] < self._stamp[0] else "changed"
                raise OSError(
                    f"The source {str(self.path)!r} was {fault} while a table was reading its rows "
                    "from it. Put the original file back, and resume from the last checkpoint."
                )
        return out.view(dtype)

    def prefetch(self, offsets: Int64s, size: int) -> None:
        self._file.prefetch(offsets, size)


class Stored(NamedTuple):
    """One floating-point tensor in a file. `start` is the offset of its first byte there."""

    key: str
    file: TensorFile
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def sample(self, rows: Iterable[int]) -> bytes:
        """Return the bytes of a few rows. Unlike `File.read`, this waits for no compiler."""
        found = []
        with self.file.path.open("rb", buffering=0) as stream:
            for row in rows:
                stream.seek(self.start + row * self.row_bytes)
                found.append(stream.read(self.row_bytes))
        return b"".join(found)


class TensorFiles:
    """The tensors of a file, of an index's shards, or of a folder. Files are opened when needed.

    Attributes:
        places: The files that hold each key. There are several only if the folder is ambiguous.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._open = path, dict[Path, TensorFile]()
        self.places: dict[str, list[Path]] = {}
        for file in _files_at(path):
            if file.suffix == ".json":
                self.places |= {key: [shard] for key, shard in read_index(file).items()}
            else:
                for key in self._opened(file).entries:
                    self.places.setdefault(key, []).append(file)

    def _opened(self, path: Path) -> TensorFile:
        if path not in self._open:
            if not path.exists():
                raise FileNotFoundError(
                    f"The source {str(path)!r} does not exist. Pass a safetensors file or a folder "
                    "of them with all its shards. huggingface_hub.snapshot_download(name) gives "
                    "the folder of a model on the Hub."
                )
            self._open[path] = TensorFile(path)
        return self._open[path]

    def __getitem__(self, key: str) -> Stored:
        path, *others = self.places[key]
        if others:
            raise ValueError(
                f"The source {str(self.path)!r} holds {key!r} both in {path.name!r} and in "
                f"{others[0].name!r}. Pass the file that you mean as source."
            )
        file = self._opened(path)
        entry = file.entries.get(key)
        try:
            dtype, shape = DTYPES.get(entry["dtype"]), tuple(entry["shape"])  # type: ignore[index]
            start, stop = entry["data_offsets"]  # type: ignore[index]
            fits = all(type(n) is int and n >= 0 for n in (start, stop, *shape))
            fits = fits and (dtype is None or stop - start == math.prod(shape) * dtype.itemsize)
        except (ValueError, TypeError, LookupError):
            fits = False
        if not fits:
            raise ValueError(
                f"The source {str(path)!r} is damaged, or not the file that its index means: its "
                f"entry for {key!r} is {entry}. Download it again."
            )
        if dtype is None or not dtype.is_floating_point:
            raise ValueError(
                f"The source {str(path)!r} holds {key!r} as {file.entries[key]['dtype']}. Use a "
                "checkpoint whose table is in a floating-point dtype of 8 bits or more."
            )
        return Stored(key, file, dtype, shape, file.data_start + start)


def _files_at(path: Path) -> list[Path]:
    """Return the files or indexes that a path stands for, preferring what `transformers` would."""
    if not path.is_dir():
        return [path]
    for pattern in (SINGLE, INDEX, "*.safetensors.index.json", "*.safetensors"):
        found = sorted(file for file in path.glob(pattern) if not file.name.startswith("."))
        if len(found) > 1 and pattern.endswith(".json"):
            raise ValueError(
                f"The source {str(path)!r} has the indexes {[file.name for file in found]}. Pass "
                "the one that you mean as source."
            )
        if found:
            return found
    raise FileNotFoundError(
        f"The source {str(path)!r} holds no *.safetensors file. Pass the folder that does, or "
        "convert the checkpoint to safetensors."
    )


def read_index(path: Path) -> dict[str, Path]:
    """Return the shard of each key. Shards lie beside the index, even if that is a link."""
    try:
        shards = json.loads(path.read_bytes())["weight_map"]
        paths = {name: path.parent / name for name in set(shards.values())}
        return {key: paths[name] for key, name in shards.items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"The source {str(path)!r} is damaged, or no index of safetensors files: {error!r}. "
            "It must be JSON with a 'weight_map' from keys to files. Download it again."
        ) from None


class StoredRows(Source):
    """The rows `rank::ranks` of a table that is some tensors with rows of one shape, end to end.

    The fingerprint is the whole table's, and knows no path or time.
    """

    def __init__(self, pieces: Sequence[Stored], rank: int = 0, ranks: int = 1) -> None:
        self._pieces, self._rank, self._ranks = list(pieces), rank, ranks
        *firsts, rows = 0, *itertools.accumulate(piece.shape[0] for piece in pieces)
        self.shape = (len(range(rank, rows, ranks)), *pieces[0].shape[1:])
        dtypes = {piece.dtype for piece in pieces}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else torch.float64
        # Pieces of one file and dtype are read together, in the name of the first of them.
        leaders: dict[tuple[TensorFile, torch.dtype], int] = {}
        self._leaders = np.array(
            [leaders.setdefault((piece.file, piece.dtype), i) for i, piece in enumerate(pieces)]
        )
        self._firsts = np.array(firsts, np.int64)
        self._starts = np.array([piece.start for piece in pieces], np.int64)
        self._sizes = np.array([piece.row_bytes for piece in pieces], np.int64)
        count, digest = min(rows, _SAMPLED_ROWS), xxhash.xxh3_128()
        sampled = np.arange(count, dtype=np.int64) * (rows - 1) // max(1, count - 1)
        by_piece = np.split(sampled, np.searchsorted(sampled, firsts[1:]))
        for piece, first, own in zip(pieces, firsts, by_piece, strict=True):
            digest.update(piece.file.digest + piece.start.to_bytes(8, "little"))
            digest.update(piece.sample((own - first).tolist()))
            IN_USE.add(piece.file)
        self.fingerprint = digest.hexdigest()

    def _by_file(self, rows: Int64s) -> Iterator[tuple[Stored, Int64s, Int64s]]:
        """Yield a piece of each file, the offsets to read there, and their places in `rows`."""
        rows = rows * self._ranks + self._rank
        pieces = np.searchsorted(self._firsts, rows, side="right") - 1
        offsets = self._starts[pieces] + (rows - self._firsts[pieces]) * self._sizes[pieces]
        order = np.lexsort((offsets, leaders := self._leaders[pieces]))
        for places in np.split(order, np.flatnonzero(np.diff(leaders[order])) + 1):
            if len(places):
                yield self._pieces[leaders[places[0]]], offsets[places], places

    def read(self, rows: Int64s) -> Tensor:
        out = torch.empty(len(rows), math.prod(self.shape[1:]), dtype=self._dtype, device="cpu")
        for piece, offsets, places in self._by_file(rows):
            found = piece.file.read(offsets, piece.row_bytes, piece.dtype).to(self._dtype)
            out.view(torch.uint8).numpy()[places] = found.view(torch.uint8).numpy()
        return out.view(len(rows), *self.shape[1:])

    def prefetch(self, rows: Int64s) -> None:
        for piece, offsets, _ in self._by_file(rows):
            piece.file.prefetch(offsets, piece.row_bytes)
