"""Quantization-aware training under `parallelize`. Sharded tables stay in float."""

import pytest
import torch
from torch import nn

from leanstep import load, qat, save
from leanstep.distributed import parallelize
from tests.distributed import models
from tests.distributed.models import Model, assert_close, assert_identical, train, weights

IDS = torch.arange(models.ROWS)
EXAMPLE = (IDS, torch.stack([IDS, IDS.flip(0)], 1))


def prepared(*kinds, in_float=()):
    return qat.prepare(Model(*kinds), EXAMPLE, qat.qconfig(overrides=dict.fromkeys(in_float)))


def fine_tune(kinds, in_float=(), path=None):
    """Fix the ranges on one batch, which then needn't be split, and train."""
    model = prepared(*kinds, in_float=in_float)
    with torch.no_grad():
        model(*EXAMPLE)
    wrapped = parallelize(model.apply(qat.disable_observer))
    train(wrapped, models.ours("AdamW", wrapped), range(6))
    if path is not None:
        save(path, wrapped)
    return weights(wrapped), model.eval()(*EXAMPLE).detach()


def test_ranks_match_one_process_and_hand_over_to_plain_tables(ranks, tmp_path):
    wanted = fine_tune(["sparse"], in_float=["words"])
    assert (wanted[0]["head.weight"] - models.expected("AdamW", range(6))["head.weight"]).any()
    for found in ranks(2, fine_tune, ["sparse", "sharded"], (), tmp_path):
        assert_close(found, wanted)

    plain = prepared("sparse").eval()
    load(tmp_path, plain)
    plain.words.apply(qat.disable_fake_quant)
    assert_close((weights(plain), plain(*EXAMPLE).detach()), wanted)


def observe():
    model = parallelize(prepared("sharded"))
    train(model, models.ours("AdamW", model), range(3))
    return dict(model.module.head.named_buffers())


def test_ranks_share_their_ranges(ranks):
    first, second = ranks(2, observe)
    assert first["activation_fake_quant.input.observer.batches"] == 3
    assert_identical(first, second)


def test_a_float_checkpoint_loads_into_a_prepared_model(tmp_path):
    save(tmp_path, Model("sharded", seed=5))
    model = prepared("sharded")
    load(tmp_path, model)
    assert_identical(weights(model), weights(Model("sharded", seed=5)))
    model.more = nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match=r"the checkpoint lacks \['more.weight'\] of"):
        load(tmp_path, model)
