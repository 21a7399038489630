"""The manual's recipe trains a checkpoint as the stock `Trainer` does, with its table on disk."""

import ast
import functools
from types import SimpleNamespace

import pytest
import torch

import leanstep
from tests.models import twins
from tests.offload.language_models import TABLES, WORDS, language_model
from tests.test_docs import BLOCK, ROOT

pytestmark = [twins.ONLY_OUR_WARNINGS, pytest.mark.usefixtures("fresh_accelerate")]

ADAMW = {"lr": 0.01, "eps": 1e-4}
MEMORY = 2**18
TEXTS = torch.randint(2, WORDS, (16, 6), generator=torch.Generator().manual_seed(0))


@functools.cache
def recipe():
    """Return what the manual's page imports and defines."""
    pytest.importorskip("transformers")
    page = ast.parse("\n".join(BLOCK.findall((ROOT / "docs" / "offload.md").read_text())))
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    page.body, names = [node for node in page.body if isinstance(node, kinds)], {}
    exec(compile(page, "offload.md", "exec"), names)
    return SimpleNamespace(**names)


def trainer_of(model, kind, way, folder, *, ours):
    """Make a trainer that takes 4 steps. It clips, accumulates, evaluates and saves on the way."""
    (table,) = (m for name, m in model.named_modules() if name.endswith(TABLES[kind]))
    if way == "alone":
        model.requires_grad_(False)
    if way == "lora":
        peft = pytest.importorskip("peft")
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"]))
    table.requires_grad_()
    adamw = (leanstep if ours else torch).optim.AdamW
    choice = {"optimizer_cls_and_kwargs": (adamw, ADAMW)}
    if way == "two optimizers":
        dense = [param for param in model.parameters() if param is not table.weight]
        parts = adamw([table.weight], **ADAMW), torch.optim.SGD(dense, lr=0.1, momentum=0.9)
        choice = {"optimizers": (recipe().Together(*parts), None)}
    arguments = recipe().transformers.TrainingArguments(
        str(folder),
        max_steps=4,
        save_steps=2,
        eval_steps=2,
        eval_strategy="steps",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        weight_decay=0.1,
        warmup_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        label_names=["labels"],
        save_strategy="steps" if ours else "no",
        load_best_model_at_end=ours and way == "all",
        greater_is_better=False,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in TEXTS]
    cls = recipe().Trainer if ours else recipe().transformers.Trainer
    return cls(model, arguments, train_dataset=data, eval_dataset=data[:2], **choice)


def plain(model):
    return model.merge_and_unload() if hasattr(model, "peft_config") else model


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("qwen4_exp", "all"),
        ("qwen4_exp", "lora"),
        ("gemma3n", "alone"),
        ("gemma3n", "two optimizers"),
    ],
)
def test_the_recipe_trains_saves_and_resumes(kind, way, tmp_path):
    dense = language_model(kind).bfloat16()
    dense.save_pretrained(tmp_path / "start", max_shard_size="500KB")
    dense = type(dense).from_pretrained(tmp_path / "start", dtype=torch.float32)
    start = twins.weights(dense)
    (trainer := trainer_of(dense, kind, way, tmp_path / "dense", ours=False)).train()
    end = twins.weights(plain(trainer.model))
    for run, checkpoint in (("first", None), ("resumed", str(tmp_path / "first" / "checkpoint-2"))):
        rows = tmp_path / f"rows of {run}"
        model = recipe().load_offloaded(tmp_path / "start", TABLES[kind], rows, MEMORY)
        (trainer := trainer_of(model, kind, way, tmp_path / run, ours=True)).train(checkpoint)
        leanstep.save_pretrained(plain(trainer.model), tmp_path / "end")
        tuned, report = type(dense).from_pretrained(tmp_path / "end", output_loading_info=True)
        assert not any(report.values())
        twins.assert_same_training(start, twins.weights(tuned), end, 1e-3)


@pytest.mark.parametrize("kind", TABLES)
def test_nothing_holds_the_table(kind, tmp_path):
    whole = language_model(kind)
    whole.save_pretrained(tmp_path / "start")
    size = max(param.nbytes for param in whole.parameters())
    with torch.profiler.profile(profile_memory=True) as run:
        model = recipe().load_offloaded(tmp_path / "start", TABLES[kind], tmp_path / "rows", MEMORY)
        trainer = trainer_of(model, kind, "alone", tmp_path / "run", ours=True)
        trainer.args.max_steps = 1
        trainer.train()
        trainer.accelerator.prepare(model, trainer.optimizer.optimizer)
    assert max(event.self_cpu_memory_usage for event in run.events()) < size / 4
    assert sum(f.stat().st_size for f in (tmp_path / "run").rglob("*") if f.is_file()) < size / 4


def test_adapters_must_be_merged_before_a_plain_save(tmp_path):
    trainer = trainer_of(language_model("gemma3n"), "gemma3n", "lora", tmp_path, ours=True)
    with pytest.raises(ValueError, match="merge_and_unload"):
        trainer.save_model()
