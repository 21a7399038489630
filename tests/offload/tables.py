"""A small table on disk with a smaller cache, and its twin in memory."""

import contextlib

import pytest
import torch
from safetensors.torch import save_file

import leanstep

ROWS, WIDTH, BATCH = 600, 16, 12
MEMORY = 20_000  # for 40 to 80 rows


def pretrained(dtype=torch.float32):
    return torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(1)).to(dtype)


def model_of(weights):
    table = torch.nn.Embedding.from_pretrained(weights, freeze=False, sparse=True)
    return torch.nn.ModuleDict({"table": table})


def in_memory(dtype=torch.float32):
    return model_of(pretrained(dtype))


def on_disk(folder, dtype=torch.float32, *, source=True, memory=MEMORY, name="rows"):
    file = folder / "model.safetensors"
    if source and not file.exists():
        save_file({"table.weight": pretrained(dtype)}, file)
    model = model_of(pretrained(dtype).to("meta" if source else "cpu"))
    options = {"directory": folder / name, "memory": memory, "source": file if source else None}
    return leanstep.offload(model, "table", **options)


def train(model, optimizer, steps, start=0, rows=ROWS // 2):
    """Take steps that favour some rows, and never touch those from `rows` on."""
    for step in range(start, start + steps):
        generator = torch.Generator().manual_seed(step)
        ids = (rows * torch.rand(BATCH, generator=generator) ** 2).long()
        optimizer.zero_grad()
        found = model["table"](ids)
        (found - torch.randn(found.shape, generator=generator)).square().mean().backward()
        optimizer.step()


@contextlib.contextmanager
def files_limited_to(size):
    """Have every write beyond a file's first bytes fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def bytes_in(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
