"""The kernels as machine code. One test, so that they are compiled once under pytest-xdist too."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest

from leanstep._rules.tape import BINARY, LEAVES, ON_WORDS, REDUCTIONS, UNARY

OTHERS = {"where", "drift", "ftz"}


def test_every_kernel_compiles_to_exact_vector_code():
    pytest.importorskip("triton")
    from leanstep._backends.gpu.program import Mode

    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.ahead_of_time"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not report["imported_triton"], "import leanstep must not import Triton"

    for architecture in (80, 90):
        kernels = [k for k in report["kernels"] if k["target"].startswith(f"sm_{architecture}")]
        assert {kernel["mode"] for kernel in kernels} == set(get_args(Mode))
        assert len({kernel["dtype"] for kernel in kernels}) == 4
        operations = {name for kernel in kernels for name in kernel["operations"]}
        portable = {"average_span"}  # A tape that has it is played by the portable back end.
        assert operations == (LEAVES | UNARY | BINARY | ON_WORDS | REDUCTIONS | OTHERS) - portable

    for kernel in report["kernels"]:
        assert kernel["binary"] > 0
        code = " ".join(kernel["instructions"])
        assert "atom." not in code, kernel  # Atomics would add in no fixed order.
        if not {"pow", "exp", "log"} & set(kernel["operations"]):  # Those are library code.
            assert not any(word in code for word in ("approx", ".full", "ftz", "fma.")), kernel
        if kernel["width"] % 4 == 0:
            assert "ld.global.v" in code, kernel
            assert "st.global.v" in code, kernel
        if kernel["mode"] == "dense":
            assert ".shared" not in code, kernel
