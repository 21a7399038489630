"""Trainer, Lightning and Accelerate give one process's weights under `torchrun`."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.distributed import trainers
from tests.distributed.models import assert_close
from tests.distributed.ranks import LOOPBACK


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One launch runs them all, since the imports take longer than the training."""
    if not all(map(importlib.util.find_spec, ("accelerate", "lightning", "transformers"))):
        pytest.skip("needs the three trainers")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    directory = tmp_path_factory.mktemp("trainers")
    launch = f"--nproc-per-node {trainers.RANKS} --master-addr 127.0.0.1 --master-port {port}"
    script = ["-m", trainers.__name__, directory]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch.split(), *script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return [torch.load(directory / f"{rank}.pt") for rank in range(trainers.RANKS)]


@pytest.mark.parametrize("name", trainers.TRAINERS)
def test_a_trainer_matches_one_process(results, name):
    for weights, listed in (result[name] for result in results):
        assert_close(weights, trainers.in_one_process())
        assert listed == [step != 3 for step in range(trainers.STEPS)]  # That one scores all rows.
