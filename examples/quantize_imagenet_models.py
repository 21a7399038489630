"""Calibrate a pretrained ResNet-18 and a MobileNetV2, and export them as integer kernels.

The ResNet is downloaded, which needs huggingface_hub and safetensors. The MobileNetV2 has random
weights: it shows that depthwise convolutions, ReLU6 and linear bottlenecks all fuse.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib import cbook, image
from torch import Tensor, nn
from vision_models import mobilenet_v2, pretrained_resnet18

from leanstep import qat


def crops(files: list[Path], count: int, size: int = 224) -> Tensor:
    """Return random square crops of the photographs, normalised as ImageNet models expect."""
    photos = []
    for file in files or [Path(str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))]:
        pixels = torch.tensor(image.imread(file))
        pixels = pixels if pixels.is_floating_point() else pixels / 255
        photos.append(torch.atleast_3d(pixels)[..., :3].permute(2, 0, 1).expand(3, -1, -1))
    batch = []
    for i in range(count):
        photo = photos[i % len(photos)]
        side = int(min(photo.shape[1:]) * (0.4 + 0.6 * torch.rand(())))
        top, left = (int(torch.randint(length - side + 1, ())) for length in photo.shape[1:])
        crop = photo[None, :, top : top + side, left : left + side]
        batch.append(F.interpolate(crop, (size, size), mode="bilinear", antialias=True))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.cat(batch) - mean) / deviation


def untrained_mobilenet(calibration: Tensor) -> nn.Module:
    """Return a random MobileNetV2 whose batch norms have statistics.

    With its betas at 0, a random network this deep is chaotic: one rounding that falls the other
    way changes every logit. Betas of 1 keep most ReLUs open, and the network well conditioned.
    """
    model = mobilenet_v2()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.ones_(module.bias)
    torch.optim.swa_utils.update_bn(calibration.split(8), model)
    return model


def quantize(model: nn.Module, calibration: Tensor, test: Tensor, file: Path) -> qat.ExportReport:
    qat.calibrate(qat.prepare(model, (test[:1],)), calibration.split(8))
    return qat.export_onnx(model, (test,), file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, nargs="*", help="by default, Matplotlib's sample")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the ONNX files")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    calibration, test = crops(args.photos, 48).split(32)

    print(quantize(pretrained_resnet18(), calibration, test, args.out / "resnet18.onnx"), "\n")

    mobilenet = untrained_mobilenet(calibration)
    print(quantize(mobilenet, calibration, test, args.out / "mobilenet_v2.onnx"))


if __name__ == "__main__":
    main()
