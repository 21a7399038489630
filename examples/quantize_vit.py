"""Calibrate a pretrained ViT-B/16 with the defaults, and compare its file with the float model.

It needs transformers, and scikit-image for its sample photographs. The model is Google's
vit-base-patch16-224 (Dosovitskiy et al., 2021; Apache 2.0).
"""

import argparse
from importlib import resources
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from skimage import io
from torch import Tensor, nn
from transformers import AutoModelForImageClassification

from leanstep import qat

PHOTOGRAPHS = (
    *("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"),
    *("camera.png", "coins.png", "hubble_deep_field.jpg"),
)


def load() -> nn.Module:
    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()


def crops(count: int) -> Tensor:
    """Return random square crops of the photographs in turn, with pixels from -1 to 1."""
    files = (resources.files("skimage.data") / name for name in PHOTOGRAPHS)
    photos = [torch.atleast_3d(torch.tensor(io.imread(file))).permute(2, 0, 1) for file in files]
    batch = []
    for i in range(count):
        photo = photos[i % len(photos)].expand(3, -1, -1) / 127.5 - 1
        side = int(min(photo.shape[1:]) * (0.4 + 0.6 * torch.rand(())))
        top, left = (int(torch.randint(length - side + 1, ())) for length in photo.shape[1:])
        crop = photo[None, :, top : top + side, left : left + side]
        batch.append(F.interpolate(crop, (224, 224), mode="bilinear", antialias=True))
    return torch.cat(batch)


def quantize(model: nn.Module, images: Tensor, file: Path, target: str | None) -> qat.ExportReport:
    example = {"pixel_values": images[:2]}
    qat.prepare(model, example)
    qat.calibrate(model, images.split(8))
    return qat.export_onnx(model, example, file, target=target)


def logits_of(file: Path, images: Tensor) -> Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    results = (session.run(None, {"pixel_values": batch.numpy()})[0] for batch in images.split(2))
    return torch.cat([torch.from_numpy(result) for result in results])


def agreement(logits: Tensor, expected: Tensor) -> float:
    """Return the share of the images whose top class is the expected one."""
    return float((logits.argmax(1) == expected.argmax(1)).float().mean())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the ONNX file")
    parser.add_argument("--crops", type=int, default=200, help="how many to score")
    parser.add_argument("--target", help='as for export_onnx, such as "vnni"')
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model, calibration, test = load(), crops(16), crops(args.crops)
    expected = torch.cat([model(batch).logits for batch in test.split(4)])

    report = quantize(model, calibration, args.out / "vit.onnx", args.target)
    qat.summary(model)
    print(report)
    logits = logits_of(report.path, test)
    error = (logits - expected).norm() / expected.norm()
    print(f"On {len(test)} other crops the file's logits are {error:.1%} from the float model's,")
    print(f"and {agreement(logits, expected):.1%} have the same top class.")


if __name__ == "__main__":
    main()
