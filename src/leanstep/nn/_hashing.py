"""What is computed from an id alone: the id of a string, and the start of a row."""

from collections.abc import Iterable

import numpy as np
import torch
import xxhash
from torch import Tensor

from leanstep._backends.base import working_dtype
from leanstep._backends.cpu import threads
from leanstep._storage.id_map import Int64s
from leanstep.nn import _loops


def hash_ids(strings: Iterable[str]) -> Tensor:
    """Turn strings into ids for a dynamic table.

    An id is the 64-bit XXH3 hash, with seed 0, of the string's UTF-8, read as a signed number. It
    is the same in every process and release, and any xxHash library gives it, in any language.
    The chance that any two of 100 million strings share an id is 1 in 3,700.

    Args:
        strings: A list, or any other iterable, of strings.

    Returns:
        A 1-d int64 tensor on the CPU.

    Examples:
        >>> from leanstep.nn import hash_ids
        >>> hash_ids(["", "user:42"])[0].item() == 0x2D06800538D394C2
        True
    """
    if isinstance(strings, str):
        raise TypeError(
            f"hash_ids: got the one string {strings[:40]!r}, whose letters would each be hashed. "
            "Put it in a list."
        )
    try:
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, strings)), np.uint64)
    except TypeError as error:
        raise TypeError(
            f"hash_ids: expected a flat list of strings, but {error}. Decode bytes, flatten nested "
            "lists, and give integers to the table as they are."
        ) from None
    return torch.from_numpy(hashes.view(np.int64))


def starts(ids: Int64s, width: int, std: float, seed: int, dtype: torch.dtype) -> Tensor:
    """Return each id's first row."""
    out = torch.empty(len(ids), width, dtype=working_dtype(dtype), device="cpu")
    task = _loops.Starts(keys=ids.ctypes.data, count=len(ids), width=width, seed=seed, std=std)
    task.out, task.double = out.data_ptr(), dtype is torch.float64
    threads.run(_loops.draw_starts, task, threads.count_for(4 * out.numel()))
    return out.to(dtype)
