"""Forks, workers, shared memory and installs that can't be written to."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import leanstep
from leanstep.testing import assert_close
from tests.twins import ADAMW, Twins

PACKAGE = str(Path(leanstep.__file__).parent)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system can't fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@needs_fork
def test_a_forked_child_trains_its_own_copy():
    twins = Twins(rows=20_000, width=16)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        twins.train(3).opt.flush()  # This starts the pool, whose threads a child doesn't get.
        twins.train(3)

        def child():
            twins.opt.flush()
            torch.set_num_threads(1)  # Torch's own operators would hang.
            twins.train(3).check()

        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
    finally:
        torch.set_num_threads(threads)
    assert twins.rows_behind()
    twins.train(3).check()


@needs_fork
def test_data_loader_workers_read_current_rows():
    twins = Twins().train()
    loader = torch.utils.data.DataLoader(
        range(30),
        batch_size=10,
        num_workers=1,
        multiprocessing_context="fork",
        collate_fn=lambda ids: twins.ours(torch.tensor(ids)).detach(),
    )
    assert_close(torch.cat(list(loader)), twins.dense.weight)
    twins.train().check()


def test_a_table_in_shared_memory_is_never_behind():
    twins = Twins().train()
    twins.opt.zero_grad()
    twins.ours.share_memory()
    with pytest.warns(leanstep.DenseCostWarning, match="shared memory.*lazy=True"):
        twins.train()
    assert twins.rows_behind() == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists its mappings")
def test_a_memory_mapped_table_is_never_behind(tmp_path):
    twins = Twins()
    mapped = np.memmap(tmp_path / "table", np.float64, "w+", shape=(30, 5))
    twins.ours.weight = nn.Parameter(torch.from_numpy(mapped).copy_(twins.dense.weight.data))
    twins.opt = ADAMW(twins.ours.parameters())
    with pytest.warns(leanstep.DenseCostWarning, match="shared memory"):
        twins.train()
    assert_close(np.fromfile(tmp_path / "table").reshape(30, 5), twins.dense.weight)


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


STEP = """
import torch, leanstep
p = torch.nn.Parameter(torch.zeros(1))
p.grad = torch.ones(1)
leanstep.optim.SGD([p], lr=2).step()
hits = leanstep._backends.cpu.loops.over_elements._compiled.cache_hits
print(p.item(), hits, leanstep.__file__)
"""


def test_an_install_with_nowhere_to_cache_works_and_one_with_a_cache_uses_it(tmp_path):
    # Files stand where the folders would go, which stops even root.
    package = tmp_path / "leanstep"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [package, *(path for path in package.rglob("*") if path.is_dir())]:
        (folder / "__pycache__").touch()
    (tmp_path / "file").touch()
    blocked = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "file"))
    output = python(STEP, PYTHONPATH=str(tmp_path), **blocked)
    assert output == f"-2.0 0 {package / '__init__.py'}"

    dense = nn.Parameter(torch.zeros(1))
    dense.grad = torch.ones(1)
    ADAMW([dense]).step()
    assert python(STEP).startswith("-2.0 1 ")


def test_numba_is_not_imported_until_a_kernel_is_needed():
    assert python("import sys, leanstep; print('numba' in sys.modules)") == "False"


def test_importing_leanstep_imports_no_extra():
    code = """
import sys, torch
before = set(sys.modules)
import leanstep
[getattr(leanstep, name) for name in leanstep.__all__]
extras = {"onnx", "onnxscript", "onnxruntime", "hypothesis", "matplotlib"}
print(sorted(extras & (set(sys.modules) - before)))
"""
    assert python(code) == "[]"
