"""What each runtime needs of a file in order to run it with integer kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from leanstep.qat._place.plan import Plan, in_use
from leanstep.qat._simulate.state import overriding

# Pairs of products are summed in int16 on x86 without VNNI: 2 * 255 * 63 fits, 2 * 255 * 127 not.
WIDEST_SAFE_SIGNED = 7

ONLY_INT32 = (
    "OpenVINO computes int64 as int32, so larger ids would read other rows. Pass int32 ids in the "
    "example if they fit, hash them before the model, or export for ONNX Runtime"
)


class Target(NamedTuple):
    """How to write a file.

    Attributes:
        signed_weights: Store 8-bit weights as int8, not as uint8 with a zero point of 128.
        narrow_weights: Round 8-bit weights to 7 bits where they multiply integers.
        symmetric: Write only int8 with a zero point of 0.
        runtime: The name of what runs the file.
    """

    signed_weights: bool = True
    narrow_weights: bool = False
    symmetric: bool = False
    runtime: str = "ONNX Runtime"

    @property
    def onnx_runtime(self) -> bool:
        """Use the forms that ONNX Runtime fuses: int32 biases, and clips of integers.

        Other runtimes want nothing between a Q and its DQ, and quantize a bias themselves.
        """
        return self.runtime == "ONNX Runtime"

    @property
    def int32(self) -> bool:
        """Whether the runtime computes int64 as int32."""
        return self.runtime == "OpenVINO"

    @property
    def needs_vnni(self) -> bool:
        """Whether 8-bit weights would saturate on x86 without VNNI."""
        return self.signed_weights and not self.narrow_weights


_TARGETS = {
    None: Target(signed_weights=False),
    "avx2": Target(narrow_weights=True),
    "vnni": Target(),
    "arm": Target(),
    "openvino": Target(narrow_weights=True, runtime="OpenVINO"),
    "tensorrt": Target(symmetric=True, runtime="TensorRT"),
}


def named_target(caller: str, name: object) -> Target:
    if not (name is None or isinstance(name, str)) or name not in _TARGETS:
        known = ", ".join(f'"{name}"' for name in _TARGETS if name)
        raise ValueError(
            f"{caller}: target={name!r} is unknown. Pass one of {known}, or None for a file "
            "that is safe on every CPU. Nothing was written."
        )
    return _TARGETS[name]


def find_target(name: object, plan: Plan) -> Target:
    target = named_target("export_onnx", name)
    if target.symmetric and any(in_use(site.dynamic) for site in plan.sites.values()):
        raise ValueError(
            f"export_onnx: target={name!r} has no dynamic 8-bit activations. Prepare the model "
            'with activations="static" or None. Nothing was written.'
        )
    return target


@contextmanager
def regridded(plan: Plan, target: Target) -> Iterator[None]:
    """Put the quantizers on grids that the target has."""
    narrowed, centred, tables = set(), set(), set()
    for site in plan.sites.values():
        weight, integer_input = in_use(site.weight), site.integer_input
        if target.narrow_weights and weight and integer_input and weight.bits > WIDEST_SAFE_SIGNED:
            narrowed.add(weight)
        if target.symmetric:
            # A narrower grid fits into int8 as it is. Rows have an offset, which int8 can't hold.
            activations = filter(
                None, map(in_use, (*site.operands.values(), site.smoothed, site.output))
            )
            centred |= {q for q in activations if q.bits == 8 and not q.symmetric}
            tables |= set(filter(None, [in_use(site.table)]))
    with (
        overriding(narrowed, bits=WIDEST_SAFE_SIGNED),
        overriding(centred, symmetric=True),
        overriding(tables, _in_float="the target has no such table"),
    ):
        yield
