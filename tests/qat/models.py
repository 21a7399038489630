"""Small float models, each with something that makes it awkward to quantize."""

import io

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


class Projection(nn.Module):
    """GPT-2's linear layer: `addmm` on a weight of shape (in, out)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.randn(outputs) / 10)

    def forward(self, x):
        return torch.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight).view(
            *x.shape[:-1], -1
        )


class PreNorm(nn.Module):
    """A vision transformer without attention. Like pretrained ones, it has one huge value."""

    def __init__(self, norm=nn.LayerNorm, huge=1500):
        super().__init__()
        self.patch, self.position = nn.Conv2d(3, 8, 4, 4), nn.Parameter(torch.randn(1, 4, 8) / 10)
        self.position.data[0, 2, 0] = huge
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)) for _ in range(2)
        )
        self.norm, self.head = norm(8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.patch(x).flatten(2).transpose(1, 2) + self.position
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.norm(x)[:, 0])


class Mixture(nn.Module):
    """All that version 0.1 placed otherwise, or left in float, beside what it quantized."""

    def __init__(self):
        super().__init__()
        self.vit = PreNorm(huge=20)
        self.down, self.up = nn.Conv2d(3, 4, 2, 2), nn.ConvTranspose2d(4, 4, 2, 2)
        self.skip, self.merge = nn.Conv2d(3, 4, 1), nn.Conv2d(8, 2, 1)
        self.volume = nn.Conv3d(1, 1, 3, padding=1)
        self.words, self.vocabulary = nn.Embedding(12, 8), nn.Linear(8, 12, bias=False)
        self.vocabulary.weight = self.words.weight
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Projection(8, 8))
        self.tap, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x, ids):
        y = self.merge(torch.cat([self.up(self.down(x)), self.skip(x).relu()], 1))
        y = torch.cat([y + 100, y + self.volume(y[:, None])[:, 0]], 1)
        h = self.words(ids)
        h = h + self.mlp[0](h)
        h = h + self.tap(h) + self.mlp(self.gru(self.attention(h, h, h)[0])[0])
        return self.vit(x), y, self.vocabulary(self.norm(h))


def summary(model):
    text = io.StringIO()
    qat.summary(model, file=text)
    return " ".join(text.getvalue().split())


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
