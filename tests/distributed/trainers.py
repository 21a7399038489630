"""A script for `torchrun`: each trainer wraps a sparsified model by itself, and trains it.

Each rank saves, by trainer, the final weights and whether the gradients were lists of rows.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import leanstep
from tests.insides import is_listed

ROWS, RANKS, STEPS, BATCH = 5000, 2, 6, 2
OPTIONS, MAX_NORM = {"lr": 0.05, "weight_decay": 0.1}, 0.05

#: Id 0 has a batch skip a table, and id 1 has it score all rows.
BATCHES = torch.randint(
    2, 30, (STEPS, 2 * RANKS, BATCH), generator=torch.Generator().manual_seed(0)
)
BATCHES[1, 0], BATCHES[2], BATCHES[3, 1] = 0, 0, 1


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.items, self.tags = nn.Embedding(ROWS, 4), nn.Embedding(ROWS, 4)
        self.head = nn.Linear(4, 4)
        self.double()

    def forward(self, ids):
        ids = ids.view(-1)
        hidden = self.head(self.items(ids) if ids[0] == 0 else self.items(ids) + self.tags(ids))
        return {"loss": (hidden @ self.items.weight.T if ids[0] == 1 else hidden).sin().mean()}


def in_one_process():
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    for batches in BATCHES:
        optimizer.zero_grad()
        (sum(model(ids)["loss"] for ids in batches) / len(batches)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
    return model.state_dict()


def with_accelerate(model, optimizer, directory):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = DataLoader(BATCHES.flatten(0, 1))
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    for ids in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(ids)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
            optimizer.zero_grad()


def with_trainer(model, optimizer, directory):
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    arguments = TrainingArguments(
        str(directory),
        num_train_epochs=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        max_grad_norm=MAX_NORM,
        lr_scheduler_type="constant",
        save_steps=4,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"ids": ids} for ids in BATCHES.flatten(0, 1)]
    InOrder(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def with_lightning(model, optimizer, directory, automatic=True):
    from lightning import pytorch as lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = model, automatic

        def training_step(self, ids, index):
            loss = self.model(ids)["loss"]
            if automatic:
                return loss
            self.manual_backward(loss / 2)
            if index % 2:
                nn.utils.clip_grad_norm_(self.parameters(), MAX_NORM)
                self.optimizers().step()
                optimizer.zero_grad()
            return None

        def configure_optimizers(self):
            return optimizer

    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_epochs=1,
        default_root_dir=directory,
        logger=False,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        **{"gradient_clip_val": MAX_NORM, "accumulate_grad_batches": 2} if automatic else {},
    ).fit(Task(), DataLoader(BATCHES.flatten(0, 1)[int(os.environ["RANK"]) :: RANKS]))


TRAINERS = {
    "Accelerate": with_accelerate,
    "Trainer": with_trainer,
    "Lightning": with_lightning,
    "Lightning, by hand": lambda *arguments: with_lightning(*arguments, automatic=False),
}


def main(directory):
    rank, results = int(os.environ["RANK"]), {}
    for name, train in TRAINERS.items():
        model, listed = leanstep.sparsify(Model(seed=rank)), []
        optimizer = leanstep.optim.AdamW(model.parameters(), **OPTIONS)
        optimizer.register_step_post_hook(
            lambda *_, items=model.items, listed=listed: listed.append(is_listed(items.weight.grad))
        )
        train(model, optimizer, directory / name)
        results[name] = model.state_dict(), listed
    torch.save(results, directory / f"{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
