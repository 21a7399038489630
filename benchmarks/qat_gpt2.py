"""distilgpt2, calibrated and bias-corrected, beside ONNX Runtime's own dynamic quantizer."""

import tempfile
from pathlib import Path

import torch

from benchmarks import qat_peers as peers
from examples import quantize_text_models as text


@torch.no_grad()
def main() -> None:
    peers.start()
    (training, held_out), model, target = text.glosses(), text.language_model(), peers.best_target()
    calibration, test = text.passages(training, 4), text.passages(held_out, 4)
    with tempfile.TemporaryDirectory() as folder:
        files = {"float": peers.float_file(model, test[0], (0, 1), Path(folder, "float.onnx"))}
        text.quantize_language_model(model, calibration)
        files["leanstep"] = text.export(
            model, calibration[0], Path(folder, "ours.onnx"), target
        ).path
        files |= peers.with_dynamic_peer(files["float"])
        peers.compare(
            f"distilgpt2, target={target!r}: 2 x 128 tokens",
            files,
            test[0],
            "perplexity, 1,024 tokens",
            lambda file: f"{text.perplexity(text.outputs_of(file, test), test):.2f}",
        )


if __name__ == "__main__":
    main()
