"""Caches, mixtures of experts and merged adapters, in public libraries' models."""

import re

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from leanstep import qat

from .files import run
from .models import calibrated, distance, summary

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.usefixtures("quick_export")
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def prepared(model, ids):
    batch = {"input_ids": ids}
    return qat.calibrate(qat.prepare(model.eval(), batch), [batch])


def mixtral(**options):
    config = transformers.MixtralConfig(
        **SIZES, num_key_value_heads=1, num_local_experts=4, initializer_range=0.2, **options
    )
    return transformers.MixtralForCausalLM(config)


@torch.no_grad()
def test_a_mixture_generates_token_by_token_from_its_file(file):
    model = prepared(mixtral(sliding_window=6), ids := torch.randint(50, (2, 8)))
    model(ids[:, :3], cache=(cache := transformers.DynamicCache()))
    example = {"input_ids": ids[:, 3:4], "attention_mask": torch.ones(2, 4).long(), "cache": cache}
    qat.export_onnx(model, example, file)
    assert cache.get_seq_length() == 3

    session, names = onnxruntime.InferenceSession(file), ["keys", "values"]
    names = [f"cache_layers_0_{name}" for name in names]
    assert {given.name: given.shape for given in session.get_inputs()} == {
        "input_ids": ["batch", "length"],
        "attention_mask": ["batch", "total_length"],
    } | {name: ["batch", 1, "past_length", 8] for name in names}
    ids, mask = torch.randint(50, (3, 12)), torch.ones(3, 12).long()
    mask[0, :2] = 0
    state, steps = [np.zeros((3, 1, 0, 8), np.float32)] * 2, []
    for start, end in [(0, 4), *((i, i + 1) for i in range(4, 12))]:
        feed = {"input_ids": ids[:, start:end].numpy(), "attention_mask": mask[:, :end].numpy()}
        wanted = ["logits", *(f"output_{name}" for name in names)]
        logits, *state = session.run(wanted, feed | dict(zip(names, state, strict=True)))
        steps.append(torch.tensor(logits))
    assert distance(torch.cat(steps, 1)[:, 2:], model(ids, mask).logits[:, 2:]) < 0.005


@torch.no_grad()
def test_a_cache_that_a_file_cannot_carry_is_refused(file):
    model = prepared(mixtral(sliding_window=6), ids := torch.randint(50, (2, 3)))
    with pytest.raises(ValueError, match="DynamicCache is empty"):
        qat.export_onnx(model, {"input_ids": ids, "cache": transformers.DynamicCache()}, file)
    model(ids, cache=(counting := transformers.DynamicCache(config=model.config)))
    with pytest.raises(ValueError, match="changes cache_layers_0_cumulative_length"):
        qat.export_onnx(model, {"input_ids": ids, "cache": counting}, file)
    assert not list(file.parent.iterdir())


def test_what_a_call_writes_to_an_object_is_an_output(file):
    class State:
        def __init__(self):
            self.total, self.gain = torch.randn(2, 3), torch.randn(2, 3)

    class Summing(nn.Linear):
        def forward(self, x, state):
            return state.total.add_(super().forward(x).sin()) * state.gain

    x, state = torch.randn(2, 3), State()
    qat.export_onnx(model := calibrated(Summing(3, 3), x, state), (x, State()), file)
    results = run(file, x, state.total, state.gain)
    with torch.no_grad():
        torch.testing.assert_close(results, [model(x, state), state.total], atol=1e-4, rtol=0)


@pytest.mark.parametrize("experts", ["grouped_mm", "batched_mm", "eager"])
def test_the_summary_counts_the_work_of_experts(experts):
    model = prepared(mixtral(experts_implementation=experts), torch.randint(50, (2, 8)))
    linear, attention, mixture = (2 * 16 + 2 * 8 + 4 + 50) * 16, 2 * 8 * 16, 2 * 3 * 16 * 32
    share = float(re.search(r"([\d.]+)% of the multiply-adds", summary(model))[1])
    assert share == pytest.approx(100 * linear / (linear + attention + mixture), abs=0.1)


@pytest.mark.parametrize("order", ["prepare, adapt, unload", "adapt, prepare, unload", "merge"])
@torch.no_grad()
def test_a_model_with_merged_adapters(order, file):
    peft, ids = pytest.importorskip("peft"), torch.randint(50, (4, 8))
    config = transformers.BertConfig(**SIZES, initializer_range=0.2)
    model = transformers.BertForSequenceClassification(config)
    if order.startswith("prepare"):
        prepared(model, ids)
    lora = peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS")
    model = peft.get_peft_model(model, lora).eval()
    if not order.startswith("prepare"):
        prepared(model, ids)
    model.classifier.modules_to_save.default.weight.neg_()  # As if it had been trained.
    expected = model.apply(qat.disable_fake_quant)(input_ids=ids).logits
    model.apply(qat.enable_fake_quant)
    model = model.merge_and_unload() if order.endswith("unload") else model.merge_adapter() or model
    report = qat.export_onnx(qat.calibrate(model, [{"input_ids": ids}]), {"input_ids": ids}, file)
    assert report.integer_ops["QGemm"] == 8
    assert "lora_" not in summary(model)
    assert distance(run(file, ids)[0], expected) < 0.05
