"""The time that an export takes, and the memory that its file takes once it is loaded.

The peer is torch's own float export followed by ONNX Runtime's `quantize_dynamic`. Memory is the
growth of a fresh process's resident set, with default session options, after one short run. It is
measured again once glibc has given back what was freed, so this needs Linux.
"""

import argparse
import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from benchmarks import qat_peers as peers
from benchmarks.harness import print_table
from examples import quantize_text_models as text
from leanstep import qat

MODELS = {
    "minilm": (text.MINILM, AutoModel),
    "gpt2": (text.GPT2, AutoModelForCausalLM),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
}
LOAD = """
import ctypes, mmap, sys, numpy, onnxruntime, onnxruntime.datasets
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
onnxruntime.InferenceSession(onnxruntime.datasets.get_example("mul_1.onnx"))  # Its own start-up.
before = resident()
session = onnxruntime.InferenceSession(sys.argv[1])
session.run(None, {given.name: numpy.ones((1, 8), "int64") for given in session.get_inputs()})
loaded = resident()
ctypes.CDLL(None).malloc_trim(0)
print(loaded - before, resident() - before)
"""


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def memory(file: Path) -> list[str]:
    size = sum(part.stat().st_size for part in file.parent.glob(f"{file.name}*"))
    taken = subprocess.check_output([sys.executable, "-c", LOAD, file]).split()
    return [f"{size / 1e6:.1f}", *(f"{int(each) / size:.2f}" for each in taken)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="minilm")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--quantize", action="store_true", help="qat.quantize, not qat.calibrate")
    options = parser.parse_args()
    peers.start()
    name, loader = MODELS[options.model]
    floats = loader.from_pretrained(name, dtype=torch.float32).eval()
    floats.config.use_cache = False
    ids = AutoTokenizer.from_pretrained(name)(". ".join(text.glosses()[0][:30])).input_ids
    ids = torch.tensor(ids[:128]).view(4, 32)
    batch, model = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, copy.deepcopy(floats)
    if options.quantize:
        qat.quantize(model, [batch], max_drop=0.05)
    else:
        qat.calibrate(qat.prepare(model, batch), [batch])
    with tempfile.TemporaryDirectory() as folder:
        ours, beside, theirs, plain = (Path(folder, f"{each}.onnx") for each in "abcd")

        def peer() -> None:
            peers.quantization.quantize_dynamic(
                peers.float_file(floats, batch, (0, 1), plain), theirs
            )

        def own() -> None:
            text.export(model, batch, ours, peers.best_target())

        peers.float_file(torch.nn.Linear(2, 2).eval(), {"input": torch.ones(2, 2)}, (), plain)
        rounds = [(seconds(peer), seconds(own)) for _ in range(options.rounds)]
        other, least = map(min, zip(*rounds, strict=True))
        onnx.save(onnx.load(ours), beside, save_as_external_data=True, location="b.onnx.data")
        print_table(
            f"{name}, on {list(ids.shape)} tokens",
            ("", "seconds", "over the peer's", "file MB", "memory over size", "after malloc_trim"),
            [
                ("float export, quantize_dynamic", f"{other:.1f}", "1.00", *memory(theirs)),
                ("leanstep", f"{least:.1f}", f"{least / other:.2f}", *memory(ours)),
                ("leanstep, with external data", "", "", *memory(beside)),
            ],
        )


if __name__ == "__main__":
    main()
