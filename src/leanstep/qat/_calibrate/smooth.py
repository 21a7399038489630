"""Choosing each linear layer's gain and range from the channels of its input."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from leanstep.qat._calibrate.harm import real_positions
from leanstep.qat._example import Example, run
from leanstep.qat._ops import Call, Kind
from leanstep.qat._place.plan import Key, Plan
from leanstep.qat._place.survey import sample_rows
from leanstep.qat._simulate.forward import Simulation
from leanstep.qat._simulate.grid import MIN_SCALE
from leanstep.qat._simulate.smoothing import SmoothedInput, token_peaks
from leanstep.qat._simulate.state import Quantizer, overriding

# At 0 the weights' columns come out even, and at 1 the input's channels.
_STRENGTHS = (0.35, 0.5, 0.65, 0.8, 1.0)
_CAPS = (0.8, 0.95, 0.99, 1.0)  # The share of channels whose peaks may set the range.
_HEADROOM = 1.2  # New data reaches further than the batches did, and clipping costs dearly.
_SAMPLED_TOKENS, _SAMPLED_ROWS = 256, 2048


class Noise(NamedTuple):
    """Estimates of the squared error that each rounding adds to a layer's result, at 8 bits."""

    one_range: float
    per_token: float
    weights: float


class _Channels:
    """What one layer's input has held so far."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        zeros = weight.new_zeros(4, weight.shape[1], dtype=torch.float32)
        self.low, self.high, self.total, self.squares = zeros
        self.count = 0
        self.samples: list[Tensor] = []
        self.inputs: list[int] = []  # Layers that read the very same tensors have equal lists.

    def add(self, tokens: Tensor, identity: int, sample_size: int) -> None:
        self.low, self.high = self.low.minimum(tokens.amin(0)), self.high.maximum(tokens.amax(0))
        self.total, self.count = self.total + tokens.sum(0), self.count + len(tokens)
        self.squares = self.squares + tokens.square().sum(0)
        self.samples.append(sample_rows(tokens, sample_size))
        self.inputs.append(identity)

    def set_range(self, smoothed: SmoothedInput) -> None:
        gain, observer = smoothed.gain, smoothed.observer
        smoothed.mean.copy_(self.total / self.count * gain)
        observer.low.copy_((self.low * gain).min() * _HEADROOM)
        observer.high.copy_((self.high * gain).max() * _HEADROOM)
        observer.batches.fill_(len(self.samples))

    def variance(self) -> Tensor:
        return (self.squares / self.count - (self.total / self.count) ** 2).clamp(min=0)


class _Watcher(Simulation):
    def __init__(self, plan: Plan, model: nn.Module, batch: Example, seen: "_Seen") -> None:
        super().__init__(plan)
        self.seen, self.real = seen, real_positions(model, batch)

    def handle(self, call: Call, kind: Kind, key: Key | None) -> Any:
        site = None if key is None else self.plan.sites.get(key)
        if site is not None and site.smoothed is not None:
            linear = call.as_linear() if kind is Kind.MATMUL else call
            x = self.real(linear.input) if linear.input.dim() > 2 else linear.input
            tokens = x.reshape(-1, x.shape[-1]).float()
            if not tokens.sum().isfinite():
                tokens = tokens[tokens.isfinite().all(1)]
            if len(tokens):
                self.seen.add(site.smoothed, linear, tokens)
        return super().handle(call, kind, key)


class _Seen:
    def __init__(self, batches: int) -> None:
        self.channels: dict[SmoothedInput, _Channels] = {}
        self._identities, self._calls = WeakIdKeyDictionary(), 0
        self._sample_size = math.ceil(_SAMPLED_TOKENS / batches)

    def add(self, smoothed: SmoothedInput, linear: Call, tokens: Tensor) -> None:
        if smoothed not in self.channels:
            self.channels[smoothed] = _Channels(linear.get(1, "weight"))
        self._calls += 1
        identity = self._identities.setdefault(linear.input, self._calls)
        self.channels[smoothed].add(tokens, identity, self._sample_size)


def watch(
    caller: str, model: nn.Module, plan: Plan, batches: list[Example], layers: Collection[Quantizer]
) -> dict[SmoothedInput, _Channels]:
    """Return what the float model gives those of these quantizers that the batches reach."""
    seen = _Seen(len(batches))
    with overriding(plan.quantizers.values(), _in_float="it is the float model"):
        for batch in batches if layers else ():
            run(caller, model, batch, _Watcher(plan, model, batch, seen), "a batch")
    return {smoothed: each for smoothed, each in seen.channels.items() if smoothed in layers}


def smooth(
    model: nn.Module, plan: Plan, batches: list[Example], layers: Mapping[SmoothedInput, int]
) -> dict[SmoothedInput, Noise]:
    """Put to use those of these quantizers that the batches reach, and estimate their noise.

    Each comes with the bits of its layer's weight. Layers that read the same tensor get the same
    gain, so that a file rounds that tensor once.
    """
    seen, groups = watch("quantize", model, plan, batches, layers), defaultdict(list)
    for smoothed, channels in seen.items():
        groups[tuple(channels.inputs)].append(smoothed)
    noises = {}
    for group in groups.values():
        bits = min(layers[each] for each in group)
        gain, noise = _best_gain(seen[group[0]], [seen[each].weight for each in group], bits)
        for smoothed in group:
            smoothed.gain.copy_(gain)
            seen[smoothed].set_range(smoothed)
            smoothed._in_float, noises[smoothed] = "", noise
    return noises


def _best_gain(channels: _Channels, weights: list[Tensor], bits: int) -> tuple[Tensor, Noise]:
    columns = torch.stack([token_peaks(w.T)[:, 0] for w in weights]).amax(0).float()
    columns = columns.clamp(min=columns.max() * 1e-4)
    whole = torch.cat(weights) if len(weights) > 1 else weights[0]
    rows = sample_rows(whole, _SAMPLED_ROWS).float()
    # A channel that was quiet in the batches may be as loud as the others on new data.
    peaks = _at_least_median(channels.high.maximum(-channels.low) * columns, 1) / columns
    gains = [columns ** (1 - strength) / peaks**strength for strength in _STRENGTHS]
    # This gain balances the two roundings for a typical token, but lets rare peaks set the range.
    typical = rows.square().mean(0).sqrt().maximum(columns * 1e-2)
    balanced = (columns * typical / _at_least_median(channels.variance(), 0.5)) ** 0.25
    gains += [balanced.minimum(cap / peaks) for cap in map((balanced * peaks).quantile, _CAPS)]
    gains = [torch.ones_like(columns), *(gain / gain.log().mean().exp() for gain in gains)]
    found = [(gain, _noise(channels, rows, gain)) for gain in gains]
    per_token = wants_per_token(min((noise for _, noise in found), key=_total))

    def total(pair: tuple[Tensor, Noise]) -> float:
        of_inputs = pair[1].per_token if per_token else pair[1].one_range
        return of_inputs + pair[1].weights * 4 ** (8 - bits)

    return min((pair for pair in found if wants_per_token(pair[1]) == per_token), key=total)


def _at_least_median(x: Tensor, share: float) -> Tensor:
    return x.clamp(min=share * x[x > 0].median().nan_to_num(1))


def _noise(channels: _Channels, weight: Tensor, gain: Tensor) -> Noise:
    """Measure each channel's rounding errors, and take those of different channels as independent.

    They aren't uniform: a ReLU's zeros are exact, and so is the largest weight of a row.
    """

    def errors(x: Tensor, step: Tensor) -> Tensor:
        return (x / step).round_().mul_(step).sub_(x).square_().sum(0)

    tokens, weight = torch.cat(channels.samples) * gain, weight / gain
    low, high = (channels.low * gain).min(), (channels.high * gain).max()
    one_step = ((high - low) * _HEADROOM / 255).clamp(min=MIN_SCALE)
    own_steps = token_peaks(tokens) / (127 if low < 0 else 255)
    amplification = weight.square().sum(0) / len(tokens)
    return Noise(
        one_range=float(errors(tokens, one_step).dot(amplification)),
        per_token=float(errors(tokens, own_steps).dot(amplification)),
        # Bias correction removes what the tokens' mean would add.
        weights=float(errors(weight, token_peaks(weight) / 127).dot(channels.variance() * gain**2)),
    )


def wants_per_token(noise: Noise) -> bool:
    """Tell whether a few tokens dwarf the rest so far that one range is the wrong form."""
    return noise.one_range + noise.weights >= 3 * (noise.per_token + noise.weights)


def _total(noise: Noise) -> float:
    return min(noise.one_range + noise.weights, 3 * (noise.per_token + noise.weights))
