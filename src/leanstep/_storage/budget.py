"""How much memory the process may use, and how offloaded tables share theirs."""

import operator
import os
import weakref
from pathlib import Path
from typing import Any

import psutil

_DEFAULT_SHARE = 4  # By default, the caches of one machine take a quarter of its memory.

# Asking the system takes longer than a smaller allocation does.
_SMALLEST_CHECKED = 2**24

_STREAM = (
    "Stream the table instead: save it with leanstep.save or leanstep.save_pretrained, or take a "
    "slice at a time, as in weight[start:stop]. Nothing was changed"
)


def usable_memory() -> int:
    """Return the machine's memory, or the lowest limit of a container that the process is in."""
    limits, groups = [psutil.virtual_memory().total], Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, group = line.split(":", 2)
        own = Path("/sys/fs/cgroup", controller, group.lstrip("/"))
        for name in ("memory.max", "memory.limit_in_bytes"):
            files = [folder / name for folder in (own, *own.parents) if (folder / name).exists()]
            limits += [int(text) for file in files if (text := file.read_text().strip()) != "max"]
    return min(limits)


def require_memory(size: int, what: str, repair: str = _STREAM) -> None:
    """Refuse to bring in more than half the memory that is left. The system might kill for it."""
    if size < _SMALLEST_CHECKED:
        return
    left = min(usable_memory() - psutil.Process().memory_info().rss, _available())
    if size > left // 2:
        raise MemoryError(
            f"{what} needs {size:,} bytes at once, and the process has {max(left, 0):,} left. "
            f"{repair}."
        )


def _available() -> int:
    """Return the machine's free memory, or less if `ulimit` leaves the process less."""
    process, free = psutil.Process(), psutil.virtual_memory().available
    if psutil.LINUX:
        used = process.memory_info()
        for kind, size in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
            if (limit := process.rlimit(kind)[0]) >= 0:
                free = min(free, limit - size)
    return free


class Budget:
    """Bytes of cache for some tables together. Each gets an equal share, or less if that is all.

    Args:
        memory: The bytes, or None for the default.

    Attributes:
        version: Counts the tables that have joined, each of which makes the others' shares smaller.
    """

    _default: "Budget | None" = None

    def __new__(cls, memory: int | None) -> "Budget":
        if memory is None:  # All the tables that name no memory share one budget.
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            cls._default = cls._default or cls(
                min(usable_memory() // _DEFAULT_SHARE, _available() // 2) // ranks
            )
            return cls._default
        self = super().__new__(cls)
        self.memory, self.version, self._needs = _checked(memory), 0, weakref.WeakKeyDictionary()
        return self

    memory: int
    version: int
    _needs: weakref.WeakKeyDictionary[Any, int]

    def join(self, table: object, need: int) -> None:
        """Count in a table that could use up to `need` bytes."""
        self._needs[table] = need
        self.version += 1

    def share(self, table: object) -> int:
        left, needs = self.memory, sorted(self._needs.values(), reverse=True)
        while len(needs) > 1 and needs[-1] * len(needs) < left:
            left -= needs.pop()
        return min(self._needs[table], left // len(needs))


def _checked(memory: Any) -> int:
    whole = int(memory) if isinstance(memory, float) and memory.is_integer() else memory
    try:
        size = operator.index(whole)
    except TypeError:
        raise TypeError(f"memory={memory!r} is not a number of bytes. Pass 2**30, say.") from None
    if size < 1 or isinstance(memory, bool):
        raise ValueError(f"memory={memory} is too little. It is in bytes: pass 2**30, say.")
    return size
