"""Small float models, each with something that makes it awkward to quantize."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from leanstep import qat


class Residual(nn.Module):
    """One in-place ReLU called twice, and a bare in-place add."""

    def __init__(self, width=4, norm=nn.BatchNorm2d):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), norm(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1), norm(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), norm(4), nn.ReLU())
        self.block = Residual(4, norm)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.block(F.max_pool2d(self.stem(x), 2)).mean((2, 3)))


class NormAct(nn.BatchNorm2d):
    """A subclass with a forward of its own."""

    def forward(self, x):
        return F.relu6(super().forward(x))


class Standardised(nn.Conv2d):
    """A subclass that transforms its weight."""

    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean((1, 2, 3), True), self.bias)


class Everything(nn.Module):
    """Every supported operation, with a dict for a result."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), NormAct(8))
        self.depthwise = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.SyncBatchNorm(8), nn.ReLU6(inplace=True)
        )
        self.twice, self.bn_a = Standardised(8, 8, 1), nn.BatchNorm2d(8, affine=False)
        self.bn_b = nn.BatchNorm2d(8, momentum=None)
        self.fused = qat.ConvBnReLU2d(16, 6, 1)
        self.line = nn.Sequential(nn.Conv1d(6, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(2))
        self.mix = nn.Linear(6, 6)
        self.mlp = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.bn_b(self.twice(self.bn_a(self.twice(self.depthwise(x)))))
        y.add_(x)
        torch.relu_(y)
        x = self.fused(F.avg_pool2d(torch.cat([x, y], dim=1), 2))
        x = self.mix(self.line(x.flatten(2)).transpose(1, 2)).transpose(1, 2)
        features = self.mlp(F.adaptive_avg_pool1d(x, 1).squeeze(2))
        return {"logits": self.head(features), "extra": (features, None)}


class Branching(nn.Module):
    """A branch on the data, and a head that only training uses."""

    def __init__(self):
        super().__init__()
        self.first, self.aux, self.last = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
        self.positive, self.negative = Residual(), Residual()

    def forward(self, x):
        sign, x = x.sum(), self.first(x).relu()
        x = self.positive(x) if sign > 0 else self.negative(x)
        y = self.last(x)
        aux = self.aux(x).relu() + 1 if self.training else None
        return y + x, aux


class Checkpointed(Net):
    """Checkpoints a reused module, and a function that starts and ends with bare operations."""

    reentrant = None

    def run(self, function, *args):
        if self.reentrant is None or not torch.is_grad_enabled():
            return function(*args)
        return checkpoint(function, *args, use_reentrant=self.reentrant)

    def forward(self, x):
        x = self.stem(x)
        y = self.run(self.block, x)
        y = self.run(lambda a, b: F.relu(self.run(self.block, a + b) + a), x, y)
        return self.head(y.mean((2, 3)))


def images(count=8):
    return torch.randn(count, 3, 8, 8)


def randomise_norms(model):
    """Give the norms statistics and gammas, of both signs, that a fold can get wrong."""
    for module in model.modules():
        if getattr(module, "running_var", None) is not None:
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.3, 2)
            if module.affine:
                nn.init.normal_(module.weight)
                nn.init.normal_(module.bias, 0.2, 0.3)
    return model


def calibrated(model, *inputs, config=qat.default_qat_qconfig):
    qat.prepare(model, inputs, config).train().apply(qat.freeze_bn_stats)
    with torch.no_grad():
        model(*inputs)
    return model.apply(qat.update_bn_stats).eval()


def snapshot(model):
    return {name: value.clone() for name, value in model.state_dict().items()}


def assert_same_state(model, state):
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)


def distance(result, expected):
    result, expected = torch.as_tensor(result).detach(), expected.detach()
    return float((result - expected).norm() / expected.norm())
