"""A prepared model in the surroundings of real training."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from leanstep import qat

from .models import Checkpointed, Net, assert_same_state, calibrated, distance, images, snapshot

SAVED = Path(__file__).parent / "data" / "format-1.pt"


def train(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_independent(clone):
    x = images()
    model = calibrated(Net(), x)
    state, twin = snapshot(model), clone(model)
    assert torch.equal(twin(x), model(x))
    train(twin.train(), torch.optim.SGD(twin.parameters(), 0.1), [3 * x])
    assert_same_state(model, state)
    assert twin.head.weight_fake_quant.observer.batches == 2


@pytest.mark.parametrize("config", [qat.qconfig(), qat.qconfig(3, 4, learned=True)])
@pytest.mark.parametrize("switch", [qat.enable_observer, qat.disable_observer, qat.freeze_bn_stats])
def test_a_resumed_run_is_the_same_run(config, switch):
    def start():
        model = qat.prepare(Net(), (images(),), config)
        return model, torch.optim.Adam(model.parameters(), 0.01)

    batches, file = images(32).split(8), io.BytesIO()
    first, second = start(), start()
    train(*first, batches[:2])
    first[0].apply(switch)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    train(*first, batches[2:])
    train(*second, batches[2:])
    assert_same_state(second[0], snapshot(first[0]))


def saved_model():
    config = qat.qconfig(overrides={"block": qat.qconfig(4, 6, learned=True)})
    return qat.prepare(Net().double(), (images().double(),), config)


def test_a_checkpoint_in_format_1_gives_its_saved_outputs():
    saved, model = torch.load(SAVED, weights_only=True), saved_model()
    model.load_state_dict(saved["state"])
    assert model.state_dict().keys() == saved["state"].keys()
    torch.testing.assert_close(model.eval()(saved["input"]), saved["output"])


def test_a_checkpoint_that_does_not_fit_is_refused():
    state = snapshot(calibrated(Net(), images()))
    with pytest.raises(RuntimeError, match="saved with bits=8 but has bits=4"):
        calibrated(Net(), images(), config=qat.qconfig(4)).load_state_dict(state)
    model = calibrated(Net(), images())
    with pytest.raises(RuntimeError, match=r"Missing key.*observer\.low"):
        model.load_state_dict({k: v for k, v in state.items() if not k.endswith("low")})
    state["head.weight_fake_quant._extra_state"][0] = 2
    with pytest.raises(RuntimeError, match="saved in format 2"):
        model.load_state_dict(state)


@pytest.mark.parametrize("config", [qat.qconfig(), qat.qconfig(4, per_channel=False, learned=True)])
def test_bfloat16_autocast(config):
    x = images(32)
    model = calibrated(Net(), x, config=config).train().apply(qat.freeze_bn_stats)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
        assert distance(model.eval()(x).float(), expected) < 0.03
    y.float().square().sum().backward()
    assert y.dtype == torch.bfloat16
    assert distance(y.float(), expected) < 0.03
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert all(buffer.dtype != torch.bfloat16 for buffer in model.buffers())


def test_channels_last():
    x = images().double()
    model = calibrated(Net().double(), x, config=qat.qconfig(4)).train()
    other = copy.deepcopy(model).to(memory_format=torch.channels_last)
    last = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(other(last), model(x))
    assert other.stem(last).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["inside", "inside from the start", "around"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_checkpointing_changes_neither_gradients_nor_ranges(reentrant, where, per_channel):
    results = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model, x = Checkpointed(), images().requires_grad_()
        if checkpointing and where == "inside from the start":
            model.reentrant = reentrant
        qat.prepare(model, (x,), qat.qconfig(5, 5, per_channel=per_channel))
        if checkpointing and where == "inside":
            model.reentrant = reentrant
        loss = 0
        for gain in (1, 3):  # The second pass moves the ranges before the first is recomputed.
            if checkpointing and where == "around":
                y = checkpoint(model, gain * x, use_reentrant=reentrant)
            else:
                y = model(gain * x)
            loss = loss + y.square().sum()
        loss.backward()
        ranges = {name: buffer for name, buffer in model.named_buffers() if "observer" in name}
        results.append((x.grad, [p.grad for p in model.parameters()], ranges))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_fused_module_changes_no_gradient(reentrant):
    plain = qat.ConvBn2d(3, 4, 1, qconfig=qat.qconfig(5, 5, per_channel=False))
    twin, x = copy.deepcopy(plain), images().requires_grad_()
    for run in (plain, lambda x: checkpoint(twin, x, use_reentrant=reentrant)):
        sum(run(gain * x).sin().sum() for gain in (1, 3)).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (plain, twin)))


def test_norms_may_be_converted_to_sync_afterwards():
    x = images()
    model = calibrated(Net(), x).apply(qat.freeze_bn_stats)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    for training in (False, True):
        assert torch.equal(converted.train(training)(x), model.train(training)(x))


class Opaque(nn.SyncBatchNorm):
    """In training it calls no `F.batch_norm`, like `SyncBatchNorm` across accelerators."""

    def forward(self, x):
        if not self.training:
            return super().forward(x)
        return torch.batch_norm(x, self.weight, self.bias, None, None, True, 0, self.eps, False)


def test_a_sync_norm_is_quantized_on_its_distributed_path():
    x, outputs = images(), []
    for norm in (nn.SyncBatchNorm, Opaque):
        torch.manual_seed(0)
        outputs.append(qat.prepare(Net(norm), (x,))(x))
    assert torch.equal(*outputs)


def test_under_torch_compile_it_gives_the_same_results():
    x = images()
    model = qat.prepare(Net(), (x,))
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    assert torch.equal(compiled(x), model(x))


def run_rank():
    rank = dist.get_rank()
    model = qat.prepare(Net(), (images(),), qat.qconfig(learned=True))
    parallel, x = DistributedDataParallel(model), images() * (1 + 4 * rank)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if rank == 0:  # Passes that one rank makes alone must not wait for the other.
        copy.deepcopy(model)(x)
    train(parallel, optimizer, [x])
    first = model.stem[0].activation_fake_quant["input"].observer.high.clone()
    with parallel.no_sync():
        for _ in range(1 + rank):
            parallel(x).sum().backward()
    train(parallel, optimizer, [x, 2 * x])
    state = {k: v for k, v in model.state_dict().items() if "fake_quant" in k or "weight" in k}
    return {"state": state, "first": first, "top": x.max()}


def test_two_ranks_end_with_the_same_ranges(ranks):
    a, b = ranks(2, run_rank)
    torch.testing.assert_close(a["state"], b["state"], rtol=0, atol=0)
    assert a["first"] == b["first"] == max(a["top"], b["top"])
