"""The GPU benchmark's own code, on tiny tensors and with a clock that always reads 1 us."""

import pytest
import torch

from benchmarks import gpu


@pytest.fixture
def device(monkeypatch):
    def race(contenders):
        return {name: step() or 1e-3 * gpu.QUEUED for name, step in contenders.items()}

    monkeypatch.setattr(gpu, "race", race)
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def test_without_a_gpu_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    gpu.main()
    assert "no CUDA device" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dtype", "rates"), [(torch.float32, ["28", "28"]), (torch.bfloat16, ["14", "22"])]
)
def test_a_dense_step_counts_the_bytes_of_its_own_state(dtype, rates, device):
    peak = gpu.copy_bandwidth(device, size=14_000)
    rows = list(gpu.dense_steps([(30, 30), (100,)], dtype, device, peak))
    assert [row[2] for row in rows] == rates
    assert rows[0][3] == f"{int(rates[0]) / 28:.0%}"


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's SparseAdam
@pytest.mark.parametrize("kind", ["uniform", "Zipf"])
def test_every_sparse_contender_runs(kind, device):
    ids = gpu.batches(kind, 50, 16, device)
    assert [row[0] for row in gpu.sparse_steps((50, 4), torch.bfloat16, ids)] == list(gpu.SPARSE)
