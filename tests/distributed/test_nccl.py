"""Tables on a GPU: as NCCL's only rank, and as two ranks of gloo's, which can share one GPU.

A lone rank would skip every collective, so here it is made to send to itself. The same checks
run on the CPU, so that they can't go stale.
"""

import functools
from unittest import mock

import pytest
import torch

from leanstep import load, save
from leanstep.distributed import ShardedEmbedding, _group, parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, train, weights
from tests.distributed.ranks import Ranks
from tests.distributed.test_look_up import check_many
from tests.distributed.test_tables import check_bags, check_embeddings

BEFORE, AFTER = range(5), range(5, 10)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def gpu_ranks(tmp_path_factory):
    pool = Ranks(tmp_path_factory.mktemp("stores"), "spawn")  # CUDA doesn't survive a fork.
    yield pool
    pool.close()


def talking(job, device, *arguments):
    if device == "cuda":
        torch.cuda.set_device(0)
    with mock.patch.object(_group, "has_peers", _group.has_group):
        return job(device, *arguments)


@pytest.fixture(
    params=[
        "gloo-cpu-1",
        pytest.param("nccl-cuda-1", marks=needs_gpu),
        pytest.param("gloo-cuda-2", marks=needs_gpu),
    ]
)
def run(request):
    """Return a function that calls `job(device, *arguments)` on each rank."""
    backend, device, count = request.param.split("-")
    pool = request.getfixturevalue("ranks" if device == "cpu" else "gpu_ranks")
    call = functools.partial(pool, int(count), talking, backend=backend)
    return lambda job, *arguments: call(job, device, *arguments)


@pytest.mark.parametrize("check", [check_embeddings, check_bags, check_many])
def test_lookups_match_torch(run, check):
    run(check)


def train_and_resume(device, path, kinds, name):
    def build(seed):
        model = parallelize(Model(*kinds, seed=seed).to(device))
        return model, models.ours(name, model)

    model, optimizer = build(seed=0)
    norms = train(model, optimizer, BEFORE, clip=2.0)
    save(path, model, optimizer)
    saved = weights(model)
    model, optimizer = build(seed=5)
    load(path, model, optimizer)
    assert_identical(weights(model), saved)
    norms += train(model, optimizer, AFTER, clip=2.0)
    return weights(model), norms


@pytest.mark.parametrize("name", ["AdamW", "RowWiseAdagrad", "Storm"])
@pytest.mark.parametrize("kinds", [("sharded", "sparse"), ("sparse", "sharded")], ids="-".join)
def test_a_clipped_run_resumes_and_matches_one_process(run, tmp_path, kinds, name):
    model, optimizer = models.reference(name)
    norms = train(model, optimizer, [*BEFORE, *AFTER], clip=2.0)
    for found in run(train_and_resume, tmp_path, kinds, name):
        assert_close(found, (weights(model), norms))

    plain = Model("dense", seed=5)
    load(tmp_path, plain)
    assert_close(weights(plain), models.expected(name, BEFORE, clip=2.0))


def pass_a_bad_id(device):
    table = ShardedEmbedding(10, 2, device=device, dtype=torch.bfloat16)
    with pytest.raises(IndexError, match="index 10 is out of range"):
        table(torch.tensor([10 if models.position()[0] == 0 else 9], device=device))
    assert_identical(table(torch.arange(10, device=device)), table.full_weight())


def test_the_ranks_carry_on_after_a_bad_id(run):
    run(pass_a_bad_id)
