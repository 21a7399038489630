"""Lightning and Accelerate clip, mix precisions, save and resume with no line from the user."""

import pytest
import torch
from torch import nn

import leanstep
from tests.models import twins
from tests.models.twins import ROWS, assert_same_training, count_sweeps, weights

pytestmark = twins.ONLY_OUR_WARNINGS

OPTIONS = {"lr": 0.02, "weight_decay": 0.01, "eps": 1e-5}


def model_for(module):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(ROWS, 16), nn.Linear(16, 1))
    return leanstep.sparsify(model) if module is leanstep.optim else model


def loss_of(model, ids):
    return (model(ids).float() - 1).square().mean()


def same_as_torch(train, share):
    ours, dense = (weights(train(module)) for module in (leanstep.optim, torch.optim))
    assert_same_training(weights(model_for(torch.optim)), ours, dense, share)


def scaler():
    """Neither library scales a CPU's gradients by itself. At this scale the first overflow."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**18)


@pytest.mark.parametrize(
    ("precision", "algorithm", "share"),
    [
        ("32-true", "norm", 1e-4),
        ("32-true", "value", 1e-4),
        ("bf16-mixed", "norm", 0.01),
        ("16-mixed", "norm", 0.01),
    ],
)
def test_lightning(precision, algorithm, share, tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    def train(module):
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model_for(module)

            def training_step(self, ids):
                return loss_of(self.model, ids)

            def configure_optimizers(self):
                return module.AdamW(self.parameters(), **OPTIONS)

        checkpoint = None
        for epochs in (1, 2):
            how = {"precision": precision}
            if precision == "16-mixed":
                how = {"plugins": lightning.plugins.MixedPrecision(precision, "cpu", scaler())}
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=epochs,
                gradient_clip_val=0.05,
                gradient_clip_algorithm=algorithm,
                accumulate_grad_batches=2,
                default_root_dir=tmp_path,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                **how,
            )
            task = Task()
            trainer.fit(task, torch.utils.data.DataLoader(twins.ids(16, 4)), ckpt_path=checkpoint)
            trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
        opt, table = trainer.optimizers[0], task.model[0].weight
        assert (opt.state[table]["step"] < 16) == (precision == "16-mixed")
        assert module is torch.optim or count_sweeps(opt, table) == 1
        return task.model

    same_as_torch(train, share)


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(("precision", "share"), [("no", 1e-4), ("bf16", 0.01), ("fp16", 0.01)])
def test_accelerate(precision, share, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def train(module):
        for part, batches in enumerate(twins.ids(32, 4).chunk(2)):
            accelerator = accelerate.Accelerator(
                cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
            )
            if precision == "fp16":
                accelerator.native_amp, accelerator.scaler = True, scaler()
            model = model_for(module)
            model, opt = accelerator.prepare(model, module.AdamW(model.parameters(), **OPTIONS))
            if part:
                accelerator.load_state(tmp_path)
            for ids in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(model, ids))
                    if accelerator.sync_gradients:
                        accelerator.clip_grad_norm_(model.parameters(), 0.5)
                    opt.step()
                    opt.zero_grad()
            accelerator.save_state(tmp_path)
        assert (opt.state[model[0].weight]["step"] < 16) == (precision == "fp16")
        assert module is torch.optim or count_sweeps(opt, model[0].weight) == 1
        return model

    same_as_torch(train, share)
