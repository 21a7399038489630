"""all-MiniLM-L6-v2 at 8 bits, beside ONNX Runtime's own dynamic quantizer."""

import copy
import tempfile
from pathlib import Path

import torch

from benchmarks import qat_peers as peers
from examples.quantize_text_models import Encoder, cosines, export, glosses, sentences
from leanstep import qat


@torch.no_grad()
def main() -> None:
    peers.start()
    (training, held_out), floats, target = glosses(), Encoder(), peers.best_target()
    calibration, test = (sentences(texts, 8, 8, (1, 1, 4, 16)) for texts in (training, held_out))
    expected = torch.cat([floats(**batch) for batch in test])
    with tempfile.TemporaryDirectory() as folder:
        files = {"float": peers.float_file(floats, test[0], (0, 1), Path(folder, "float.onnx"))}
        for activations in ("static", "dynamic"):
            model = qat.prepare(
                copy.deepcopy(floats), test[0], qat.qconfig(activations=activations)
            )
            file = files[f"leanstep, {activations}"] = Path(folder, f"ours-{activations}.onnx")
            export(qat.calibrate(model, calibration), calibration[0], file, target)
        files |= peers.with_dynamic_peer(files["float"])
        peers.compare(
            f"all-MiniLM-L6-v2, target={target!r}: {list(test[2].input_ids.shape)} tokens",
            files,
            test[2],
            f"mean cosine to float, {len(expected)} texts",
            lambda file: f"{cosines(file, test, expected).mean():.4f}",
        )


if __name__ == "__main__":
    main()
