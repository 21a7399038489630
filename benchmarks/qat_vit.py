"""ViT-B/16 calibrated with the defaults, beside ONNX Runtime's own static quantizer."""

import tempfile
from pathlib import Path

import torch

from benchmarks import qat_peers as peers
from examples import quantize_vit as vit


@torch.no_grad()
def main() -> None:
    peers.start()
    model, calibration, test, target = vit.load(), vit.crops(8), vit.crops(24), peers.best_target()
    batches, expected = [{"pixel_values": x} for x in calibration.split(2)], model(test).logits

    def score(file: Path) -> str:
        logits = vit.logits_of(file, test)
        error = (logits - expected).norm() / expected.norm()
        return f"{vit.agreement(logits, expected):.0%}, {error:.1%}"

    with tempfile.TemporaryDirectory() as folder:
        files = {"float": peers.float_file(model, batches[0], (0,), Path(folder, "float.onnx"))}
        files["leanstep"] = vit.quantize(model, calibration, Path(folder, "ours.onnx"), target).path
        # The peer is told to leave the residual stream alone too.
        files |= peers.with_static_peer(files["float"], batches, ["MatMul", "Gemm", "Conv"])
        title = f"ViT-B/16, target={target!r}: batch 1"
        metric = f"same top class, and error of the logits, on {len(test)} crops"
        peers.compare(title, files, {"pixel_values": test[:1]}, metric, score)


if __name__ == "__main__":
    main()
