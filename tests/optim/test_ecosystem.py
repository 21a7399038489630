"""Torch's own tools drive our optimizer on a sparse table, and torch's on a dense twin.

Other libraries' trainers are in `drop_in`.
"""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from leanstep import optim
from leanstep.testing import assert_close

OPTIONS = {"lr": 0.02, "weight_decay": 0.1}


def batches(count=12):
    generator = torch.Generator().manual_seed(1)
    return list(torch.randint(40, (count, 4), generator=generator))


def loss_of(model, ids):
    return (model(ids) - 1).square().mean()


def same_as_torch(train):
    """Run `train(model, optim)` both ways, and compare what it returns."""
    sparse = nn.Sequential(nn.Embedding(40, 4, sparse=True), nn.Linear(4, 1))
    dense = copy.deepcopy(sparse)
    dense[0].sparse = False
    assert_close(train(sparse, optim), train(dense, torch.optim))


SCHEDULERS = {
    "one cycle": lambda opt: lr_scheduler.OneCycleLR(opt, 0.05, total_steps=13),
    "cyclic": lambda opt: lr_scheduler.CyclicLR(opt, 0.001, 0.05, step_size_up=3),
    "restarts": lambda opt: lr_scheduler.CosineAnnealingWarmRestarts(opt, 5),
    "plateau": lambda opt: lr_scheduler.ReduceLROnPlateau(opt, patience=1),
    "swa": lambda opt: swa_utils.SWALR(opt, 0.005, anneal_epochs=4),
    "sequence": lambda opt: lr_scheduler.SequentialLR(
        opt, [lr_scheduler.LinearLR(opt), lr_scheduler.ExponentialLR(opt, 0.9)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(name):
    def train(model, module):
        opt = module.AdamW(model.parameters(), **OPTIONS)
        scheduler = SCHEDULERS[name](opt)
        for ids in batches():
            opt.zero_grad()
            loss_of(model, ids).backward()
            opt.step()
            scheduler.step(*([1.0] if name == "plateau" else []))
        return model.state_dict()

    same_as_torch(train)


@pytest.mark.parametrize("our_clipping", [False, True])
def test_grad_scaler_with_accumulation_and_clipping(our_clipping):
    def train(model, module):
        clip = (optim if our_clipping and module is optim else nn.utils).clip_grad_norm_
        opt = module.AdamW(model.parameters(), **OPTIONS)
        scaler = torch.amp.GradScaler("cpu")
        for step, ids in enumerate(batches()):
            overflow = float("inf") if step == 4 else 1.0
            scaler.scale(loss_of(model, ids) * overflow).backward()
            if step % 2:
                scaler.unscale_(opt)
                clip(model.parameters(), 0.5)
                scaler.step(opt)
                scaler.update()
                opt.zero_grad(set_to_none=step % 4 == 1)
        assert opt.state[model[0].weight]["step"] == 5
        return model.state_dict(), scaler.get_scale()

    same_as_torch(train)


@pytest.mark.parametrize("average", [None, swa_utils.get_ema_multi_avg_fn(0.8)])
def test_averaged_model(average):
    def train(model, module):
        opt, averaged = module.AdamW(model.parameters(), **OPTIONS), None
        for step, ids in enumerate(batches()):
            opt.zero_grad()
            loss_of(model, ids).backward()
            opt.step()
            if step % 3 == 2:
                averaged = averaged or swa_utils.AveragedModel(model, multi_avg_fn=average)
                averaged.update_parameters(model)
        return averaged.state_dict()

    same_as_torch(train)


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")

    def train(model, module):
        opt = module.AdamW(model.parameters(), **OPTIONS)
        for step, ids in enumerate(batches()):
            opt.zero_grad()
            loss_of(model, ids).backward()
            opt.step()
            if step == 3:
                safetensors.save_model(model, tmp_path / "model")
            if step == 7:
                safetensors.load_model(model, tmp_path / "model")
        tensors = dict(model.named_parameters()) | opt.state[model[0].weight]
        return safetensors.load(safetensors.save(tensors))

    same_as_torch(train)
