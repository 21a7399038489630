"""The stock trainers of transformers and sentence-transformers need only our two edits."""

import functools

import pytest
import torch

import leanstep
from benchmarks import drop_in
from tests.insides import is_listed
from tests.models import twins
from tests.models.twins import ROWS, assert_same_training, count_sweeps, weights

pytestmark = [twins.ONLY_OUR_WARNINGS, pytest.mark.usefixtures("fresh_accelerate")]

ADAMW = {"lr": 0.01, "eps": 1e-5}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def bert(transformers, kind="BertForSequenceClassification"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=ROWS, num_hidden_layers=1, **sizes)
    return getattr(transformers, kind)(config)


def trainer_of(transformers, model, directory, *, ours, **options):
    """Make a trainer that takes 8 steps. It clips, accumulates, evaluates and saves on the way."""
    defaults = {
        "max_steps": 8,
        "save_steps": 4,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "logging_steps": 1,
        "max_grad_norm": 0.05,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": ADAMW["lr"],
        "adam_epsilon": ADAMW["eps"],
        "weight_decay": 0.01,
        "warmup_steps": 2,
    }
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    data = [{"input_ids": ids, "labels": i % 2} for i, ids in enumerate(twins.ids(32, 4))]
    return transformers.Trainer(
        leanstep.sparsify(model) if ours else model,
        transformers.TrainingArguments(str(directory), **defaults | quiet | options),
        train_dataset=data,
        eval_dataset=data[:4],
        optimizer_cls_and_kwargs=(leanstep.optim.AdamW, ADAMW) if ours else None,
    )


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({}, 1e-3),
        ({"max_grad_norm": 0, "gradient_checkpointing": True}, 1e-3),
        ({"bf16": True}, 0.02),
    ],
    ids=["clipped", "not clipped", "bfloat16"],
)
def test_the_trainer_trains_saves_and_resumes(options, share, transformers, tmp_path):
    def train(name, ours, checkpoint=None):
        trainer = trainer_of(
            transformers, bert(transformers), tmp_path / name, ours=ours, **options
        )
        trainer.train(checkpoint and str(tmp_path / checkpoint / "checkpoint-4"))
        return trainer

    dense, ours = train("dense", False), train("ours", True)
    assert count_sweeps(ours.optimizer, ours.model.get_input_embeddings().weight) == 2  # saves
    for key in ("grad_norm", "eval_loss"):
        assert logged(ours, key) == pytest.approx(logged(dense, key), rel=share)
    assert min(logged(dense, "grad_norm")) > 0.05
    start, end = weights(bert(transformers)), weights(dense.model)
    assert_same_training(start, weights(ours.model), end, share)
    # Either side resumes from the other's checkpoint too.
    for is_ours, checkpoint in ((True, "ours"), (True, "dense"), (False, "ours")):
        resumed = train("resumed", is_ours, checkpoint)
        assert_same_training(start, weights(resumed.model), end, share)


def test_a_vocabulary_can_be_resized_once_there_is_an_optimizer(transformers):
    results = []
    for module in (torch.optim, leanstep.optim):
        model = bert(transformers).double().eval()
        if module is leanstep.optim:
            leanstep.sparsify(model)
        opt = module.AdamW(model.parameters(), **ADAMW)
        model.resize_token_embeddings(ROWS + 8, mean_resizing=False)
        for ids in twins.ids(4, 4):
            opt.zero_grad()
            model(ROWS + 7 - ids[None]).logits.sum().backward()
            opt.step()
        results.append((weights(model), opt.state_dict()["state"]))
    assert is_listed(model.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*results, rtol=0, atol=1e-8)


def test_the_trainer_takes_a_dynamic_table(transformers, tmp_path):
    def train(name, dynamic, checkpoint=None):
        model, table = bert(transformers), leanstep.nn.DynamicEmbedding(16, std=0.02)
        if dynamic:
            model.set_input_embeddings(table)
        else:
            model.get_input_embeddings().padding_idx = None
            model.get_input_embeddings().weight.data = table(torch.arange(ROWS)).detach()
        # With weight decay, a dense row would shrink before its id first came.
        trainer = trainer_of(transformers, model, tmp_path / name, ours=dynamic, weight_decay=0.0)
        trainer.train(checkpoint)
        return model.eval()

    dense, ours = train("dense", False), train("ours", True)
    resumed = train("resumed", True, str(tmp_path / "ours" / "checkpoint-4"))
    ids = twins.ids(32, 4)
    assert torch.equal(resumed.get_input_embeddings().ids(), ids.unique())
    for model in (ours, resumed):
        rows = (m.get_input_embeddings()(ids) for m in (model, dense))
        torch.testing.assert_close(*rows, rtol=0, atol=1e-5)


def test_a_table_that_is_tied_to_the_output_stays_dense(transformers):
    assert (
        not leanstep.sparsify(bert(transformers, "BertForMaskedLM")).get_input_embeddings().sparse
    )


def test_sentence_transformers_trains_saves_and_resumes(tmp_path):
    pytest.importorskip("sentence_transformers")

    def make(ours):
        trainer = drop_in.static_embedding(str(tmp_path), 8, ours, batch=4, length=4, words=10_000)
        trainer.args.set_save("steps", 4)
        return trainer

    dense, ours, resumed = make(False), make(True), make(True)
    start = weights(dense.model)
    dense.train(), ours.train(), resumed.train(str(tmp_path / "checkpoint-4"))
    assert count_sweeps(ours.optimizer, ours.model[0].embedding.weight) == 2  # saves
    for trainer in (ours, resumed):
        assert_same_training(start, weights(trainer.model), weights(dense.model), 0.01)


@pytest.mark.parametrize("workload", [drop_in.bert, drop_in.static_embedding])
def test_no_step_of_the_benchmark_works_on_the_whole_table(workload, tmp_path):
    """Torch's dense operators and our sweeps are counted, for a short run and a longer one."""
    pytest.importorskip("sentence_transformers")
    make, counts = functools.partial(workload, batch=2, length=4, words=10_007), []
    for steps in (2, 6):
        trainer = make(str(tmp_path), steps, True)
        table = max(trainer.model.parameters(), key=torch.Tensor.numel)
        with torch.profiler.profile(profile_memory=True) as profile:
            trainer.train()
        assert count_sweeps(trainer.optimizer, table) == 0
        counts.append(sum(e.self_cpu_memory_usage >= table.nbytes for e in profile.events()))
    assert counts[0] == counts[1] > 0  # The state is allocated, and no gradient ever is.
