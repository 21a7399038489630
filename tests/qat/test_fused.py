import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import qat

from .models import assert_same_state, images, randomise_norms, snapshot


def floats(**options):
    return randomise_norms(nn.Sequential(nn.Conv2d(3, 4, 3, **options), nn.BatchNorm2d(4)))


@given(
    seed=st.integers(0, 2**31),
    geometry=st.fixed_dictionaries(
        {
            "groups": st.sampled_from([1, 2, 4]),
            "stride": st.integers(1, 2),
            "dilation": st.integers(1, 2),
            "padding": st.integers(0, 2),
            "padding_mode": st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
            "bias": st.booleans(),
        }
    ),
    momentum=st.sampled_from([0.1, 0.7, None]),
    relu=st.booleans(),
    frozen=st.booleans(),
    per_channel=st.booleans(),
)
def test_without_rounding_it_is_conv_then_norm(seed, geometry, momentum, relu, frozen, per_channel):
    torch.manual_seed(seed)
    plain = nn.Sequential(nn.Conv2d(4, 8, 3, **geometry), nn.BatchNorm2d(8, 1e-3, momentum))
    randomise_norms(plain.extend([nn.ReLU()] * relu)).double()
    plain[1].weight.data[0] = 0
    kind, config = (qat.ConvBn2d, qat.ConvBnReLU2d)[relu], qat.qconfig(per_channel=per_channel)
    fused = kind(4, 8, 3, **geometry, eps=1e-3, momentum=momentum, freeze_bn=frozen, qconfig=config)
    fused.double().apply(qat.disable_fake_quant).train()
    fused.load_state_dict(plain[0].state_dict() | plain[1].state_dict(prefix="bn."))
    plain.train(not frozen)
    for _ in range(3):
        x, results = torch.randn(3, 4, 7, 7, dtype=torch.float64, requires_grad=True), []
        for model, norm in ((plain, plain[1]), (fused, fused.bn)):
            y = model(x)
            gradients = torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])
            results.append((y, gradients, list(norm.buffers())))
        torch.testing.assert_close(*results, rtol=0, atol=1e-10)


def test_it_trains_as_an_explicit_fold_does():
    plain = floats().double()
    conv, norm = plain
    fused = qat.ConvBn2d.from_float(copy.deepcopy(plain), qat.default_qat_qconfig)
    fused.apply(qat.disable_fake_quant)

    def folding(x):
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        scaled = F.conv2d(x, conv.weight * gain.view(-1, 1, 1, 1))
        return norm(scaled / gain.view(-1, 1, 1) + conv.bias.view(-1, 1, 1))

    optimizer = torch.optim.SGD([*plain.parameters(), *fused.parameters()], lr=0.05)
    for step in range(9):
        if step == 3:
            fused.apply(qat.freeze_bn_stats)
            norm.eval()
        if step == 6:
            fused.apply(qat.disable_observer)
        x = images().double()
        ours, theirs = fused(x), folding(x)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
        optimizer.zero_grad()
        (ours.sin().mean() + theirs.sin().mean()).backward()
        optimizer.step()


@given(st.integers(0, 2**31), st.integers(5, 8), st.booleans())
def test_what_is_rounded_is_the_folded_weight(seed, bits, per_channel):
    torch.manual_seed(seed)
    conv, norm = plain = floats().double()
    norm.weight.data[0] = 0
    fused = qat.ConvBn2d.from_float(plain, qat.qconfig(bits, per_channel=per_channel))
    fused.freeze_bn_stats().activation_post_process.apply(qat.disable_fake_quant)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    folded = conv.weight * gain.view(-1, 1, 1, 1)
    top = folded.abs().amax((1, 2, 3), keepdim=True) if per_channel else folded.abs().max()
    step = top.clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    bias = (conv.bias - norm.running_mean) * gain + norm.bias
    x = images().double()
    y = fused(x)
    torch.testing.assert_close(y, F.conv2d(x, (folded / step).round() * step, bias))
    y.square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in fused.parameters())
    assert norm.weight.grad[0] != 0


def test_it_runs_one_convolution():
    with torch.profiler.profile(acc_events=True) as profile:
        qat.ConvBnReLU2d(3, 4, 3)(images())
    assert [event.name for event in profile.events()].count("aten::conv2d") == 1


@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("apply", [nn.Module.apply, lambda model, switch: switch(model)])
def test_each_switch_governs_its_own_state(prepared, apply):
    plain = floats()
    if prepared:
        model = qat.prepare(plain, (images(),))
    else:
        model = qat.ConvBn2d.from_float(plain, qat.default_qat_qconfig)

    def effects():
        before = snapshot(model)
        with torch.no_grad():
            y = model(images())
        changed = [k for k, v in model.state_dict().items() if not torch.equal(v, before[k])]
        statistics = any("running" in key or "tracked" in key for key in changed)
        return statistics, any("observer" in key for key in changed), len(y.unique()) <= 256

    assert effects() == (True, True, True)
    for switch, expected in [
        (qat.freeze_bn_stats, (False, True, True)),
        (qat.disable_observer, (False, False, True)),
        (qat.disable_fake_quant, (False, False, False)),
        (qat.update_bn_stats, (True, False, False)),
        (qat.enable_observer, (True, True, False)),
        (qat.enable_fake_quant, (True, True, True)),
    ]:
        apply(model, switch)
        model.eval().train()
        assert effects() == expected, switch.__name__
    model.eval()
    assert effects() == (False, False, True)


def test_from_float_shares_its_state_and_draws_no_random_numbers():
    plain = floats()
    plain.qconfig, seed = qat.qconfig(weight_bits=4), torch.get_rng_state()
    fused = qat.ConvBnReLU2d.from_float(plain)
    assert torch.equal(seed, torch.get_rng_state())
    assert set(fused.parameters()) == set(plain.parameters())
    assert fused.bn.running_mean is plain[1].running_mean
    assert (fused.qconfig, fused.weight_fake_quant.bits) == (plain.qconfig, 4)


def test_resets():
    fused = qat.ConvBn2d.from_float(floats(), qat.default_qat_qconfig)
    fused.reset_running_stats()
    assert fused.bn.running_var.eq(1).all()
    assert fused.bn.weight.ne(1).all()
    fused.reset_bn_parameters()
    assert_same_state(fused.bn, snapshot(nn.BatchNorm2d(4)))


@pytest.mark.parametrize(
    ("parts", "config", "message"),
    [
        ([nn.BatchNorm2d(4)], None, "Pass qconfig=qat.default_qat_qconfig"),
        ([nn.BatchNorm2d(4)], "int8", "Pass a leanstep.qat.QConfig"),
        ([nn.BatchNorm2d(4), nn.ReLU()], qat.qconfig(), "ReLU only to ConvBnReLU2d"),
        ([nn.GroupNorm(2, 4)], qat.qconfig(), "got Conv2d, GroupNorm"),
        ([nn.BatchNorm2d(5)], qat.qconfig(), "4 output channels and the norm has 5"),
        ([nn.BatchNorm2d(4, track_running_stats=False)], qat.qconfig(), "no running statistics"),
    ],
)
def test_from_float_names_mistakes(parts, config, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qat.ConvBn2d.from_float(nn.Sequential(nn.Conv2d(3, 4, 1), *parts), config)
