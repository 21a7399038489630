"""Compiles, for GPUs that needn't be here, the kernels that each optimizer asks for.

It runs in a process of its own, without the interpreter, and prints what it found as JSON.
"""

import itertools
import json
import re
import sys
from types import SimpleNamespace

import torch

import leanstep
from leanstep._rules.recorder import with_l2
from tests.optimizers import EVERY_OPTIMIZER, Config
from tests.twins import ADAMW

ARCHITECTURES = (80, 90)

#: Optimizers take these in turn, which covers every dtype and shape of tile in little time.
SETTINGS = [
    (torch.bfloat16, 1),
    (torch.float32, 64),
    (torch.float16, 600),
    (torch.float64, 20),
]


@leanstep.optim.from_rule()
def Rare(p, g, h):
    """Has the operations that no other optimizer does."""
    return torch.where(g, (p.exp() ** g).minimum(-g.log()), p.sign().maximum((p <= g) * (p >= 1)))


@leanstep.optim.from_rule()
def Momentum(p, g, m, h):
    return p - m, with_l2(0.5 * m + g, p, SimpleNamespace(weight_decay=0.1))


def variants():
    """Train with each optimizer on the portable back end, and note what would be launched."""
    from leanstep import _backends
    from leanstep._backends import gpu

    found = {}

    def note(task):
        found[task.variant] = None
        task.run_portably()

    gpu._run, _backends.select = note, lambda table, by_row: gpu
    configs = [*EVERY_OPTIMIZER, Config(Rare)]
    for config, (dtype, width) in zip(configs, itertools.cycle(SETTINGS)):
        table, dense = (torch.nn.Parameter(torch.ones(4, width, dtype=dtype)) for _ in range(2))
        opt = config([table, dense])
        for _ in range(2):
            opt.zero_grad()
            (leanstep.gather(table, torch.tensor([0, 0, 1, 3])) * dense).sum().backward()
            opt.step()
        opt.flush()

    # Weighted bags, a replay, and state in 8 bits.
    bag = torch.nn.EmbeddingBag(64, 64, mode="sum", sparse=True, dtype=torch.bfloat16)
    for opt in (Momentum(bag.parameters(), lazy=False, state_bits=8), ADAMW(bag.parameters())):
        for _ in range(3):
            opt.zero_grad()
            ids = torch.randint(64, (2, 2))
            bag(ids, per_sample_weights=torch.ones(2, 2).bfloat16()).sum().backward()
            opt.step()
    return list(found)


class Driver:
    """As much of Triton's driver as compiling needs. A device's number is its architecture."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.architecture, 32)


def main():
    report = {"imported_triton": "triton" in sys.modules, "kernels": []}

    import triton

    from leanstep._backends.gpu import kernels, program, tasks

    for variant, architecture in itertools.product(variants(), ARCHITECTURES):
        triton.runtime.driver.set_active(Driver(architecture))
        kernel = {"dense": kernels.over_elements, "pool": kernels.over_bags}.get(
            variant.mode, kernels.over_rows
        )
        job = torch.zeros(2, dtype=torch.int64)
        built = kernel.warmup(job, program.lower(variant), grid=(1,), **tasks.OPTIONS).asm
        tapes = variant.replaying or [variant.tape]
        entry = {
            "target": re.search(r"\.target (\w+)", built["ptx"])[1],
            "mode": variant.mode,
            "dtype": str(variant.dtype),
            "width": variant.width,
            "operations": sorted({tape.ops[at][0] for tape in tapes for at in tape.needed}),
            "instructions": sorted(set(re.findall(r"\s([a-z]+(?:\.\w+)+)\s", built["ptx"]))),
            "binary": len(built["cubin"]),
        }
        report["kernels"].append(entry)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
