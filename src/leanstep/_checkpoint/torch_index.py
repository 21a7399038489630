"""The index that torch.distributed.checkpoint keeps, which is a pickle.

It is the only index of format 1, and is read without importing or calling anything that it names.
Later formats have it in each base for the sake of torch's own loader, and `load` ignores that one.
"""

import functools
import io
import os
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from leanstep._checkpoint import index
from leanstep._checkpoint.index import Part
from leanstep._checkpoint.location import Location
from leanstep._checkpoint.manifest import TORCH_INDEX, Listing, damaged, understanding
from leanstep._checkpoint.reader import Extent

_NOTES = "leanstep"  # the key of all that isn't a dense tensor

_CLASSES = {
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.serialization": {"_get_layout"},
}


class _Fields:
    """Stands in for each of torch's classes, and only keeps what it is given."""

    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _CLASSES.get(module, ()):
            return _Fields
        if module == "torch" and (name == "Size" or name in index.DTYPES):
            return tuple if name == "Size" else name
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no save does")


def open_format_1(path: Location, listing: Listing) -> Part:
    directory, content = path / listing.directory, index.read_listed(path, listing, TORCH_INDEX)
    try:
        top = _Unpickler(io.BytesIO(content)).load()
    except Exception as error:  # A bad pickle can raise nearly anything.
        raise damaged(directory / TORCH_INDEX, f"can't be understood ({error})") from error
    files = {name: length for name, (length, _) in listing.files.items()}
    with understanding(directory / TORCH_INDEX):
        places = {}
        for item, where in top.state["storage_data"].items():
            name, start, length = (where.state[k] for k in ("relative_path", "offset", "length"))
            extent = index.extent_in(files, name, start, length, None)
            places[item.state["fqn"], item.state.get("offset")] = extent
        tensors = {}
        for key, entry in top.state["state_dict_metadata"].items():
            if key != _NOTES:
                chunks = sorted(
                    (c.state["offsets"], c.state["sizes"]) for c in entry.state["chunks"]
                )
                blocks = [(sizes[0] if sizes else 0, places[key, at]) for at, sizes in chunks]
                dtype = entry.state["properties"].state[0]
                tensors[key] = index.stored(entry.state["size"], dtype, blocks)
        extents = [Extent(name, 0, *digest) for name, digest in sorted(listing.files.items())]
        return Part(directory, tensors, places[_NOTES, None], files, extents, format=1)


class _Gapped(io.BytesIO):
    """A stream that sets aside what comes before the one gap that is left in it."""

    head = b""

    def seek(self, *_: int) -> int:
        self.head = self.getvalue()
        self.truncate(0)
        return super().seek(0, os.SEEK_SET)


@functools.lru_cache(maxsize=256)
def wrapping(shape: torch.Size, dtype: torch.dtype) -> tuple[bytes, bytes]:
    """Return what `torch.save` writes before and after the numbers of a tensor."""
    with torch.serialization.skip_data(), _Gapped() as stream:
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), stream)
        return stream.head, stream.getvalue()


def encode(part: Part) -> bytes:
    entries: dict[str, Any] = {_NOTES: metadata.BytesStorageMetadata()}
    places = {metadata.MetadataIndex(_NOTES): _StorageInfo(*part.notes[:3])}
    for key, (shape, dtype, blocks) in part.tensors.items():
        chunks = []
        for rows, extent, _ in blocks:
            offsets = torch.Size((rows.start, *[0] * (len(shape) - 1)) if shape else ())
            sizes = torch.Size((len(rows), *shape[1:]) if shape else ())
            chunks.append(metadata.ChunkStorageMetadata(offsets, sizes))
            places[metadata.MetadataIndex(key, offsets)] = _StorageInfo(*extent[:3])
        entries[key] = metadata.TensorStorageMetadata(
            metadata.TensorProperties(dtype), shape, chunks
        )
    return pickle.dumps(metadata.Metadata(entries, storage_data=places))
