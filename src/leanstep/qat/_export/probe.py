"""Checking a file's arithmetic on ids from the whole range of their type.

An example's ids are often small, and one wrong row can hide in an output's rounding noise. So the
part of the graph that turns integer inputs into other integers is cut out, and run on large ids by
torch and by each runtime. The two must agree exactly.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg

from leanstep.qat._export.axes import Feed
from leanstep.qat._export.lower_integers import ID_DTYPES
from leanstep.qat._export.runtime import Runner
from leanstep.qat._targets import ONLY_INT32

aten = torch.ops.aten
# On either side of what float32, int32 and float64 hold.
_BITS = (4, 12, 20, 24, 26, 31, 32, 33, 40, 53, 55, 62, 63)
_SIZED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Probe:
    """The integers that a traced model computes from its integer inputs and its constants alone.

    Attributes:
        model: The part of the ONNX model that gives those of them that the rest of it uses, or
            None if there are none.
    """

    def __init__(self, exported: Any, feed: Feed) -> None:
        """Take the exporter's program, while its values still have the names of torch's nodes."""
        program: ExportedProgram = exported.exported_program
        self._feed, nodes = feed, {node.name: node for node in program.graph.nodes}
        self._inputs: dict[Node, str] = {}
        self._stored: dict[Node, Any] = {}
        names, stored = iter(feed), program.state_dict | program.constants
        for spec in program.graph_signature.input_specs:
            if spec.kind is InputKind.USER_INPUT:
                self._inputs[nodes[spec.arg.name]] = next(names)
            elif spec.target in stored:
                self._stored[nodes[spec.arg.name]] = stored[spec.target]
        # For each node that can be run alone, the inputs whose values it depends on.
        self._sources: dict[Node, set[str]] = {node: set() for node in self._stored}
        self._sources |= {n: {name} for n, name in self._inputs.items() if _holds(n, ID_DTYPES)}
        for node in nodes.values():
            given = node.all_input_nodes
            if node.target is aten.sym_size.int and given[0] in self._inputs:
                self._sources[node] = set()
            elif _runs_alone(node) and all(each in self._sources for each in given):
                self._sources[node] = set().union(*(self._sources[each] for each in given))
        written = _values(exported.model)
        self._results = [
            node
            for node, sources in self._sources.items()
            if sources and node not in self._inputs and node.name in written
            if _holds(node, (*ID_DTYPES, torch.bool)) and any(map(self._uses, node.users))
        ]
        outputs = [node.name for node in self._results]
        self.model = _part(exported.model, outputs) if outputs else None

    def _uses(self, user: Node) -> bool:
        """Tell whether a node takes an integer out of the part that is compared."""
        whole = user in self._sources and not _holds(user, (torch.float32, torch.float64))
        return not whole and (bool(user.users) or user.op == "output")

    def check(self, runner: Runner, int32: bool) -> None:
        """Compare torch with a runtime that has the file of `model`."""
        if _answers(runner, self._feed) is None:
            raise ValueError(
                "export_onnx: the example's integers, or what the model makes of them, are too "
                f"large for the target. {ONLY_INT32}. Nothing was written."
            )
        probed = sorted(set().union(*(self._sources[node] for node in self._results)))
        for name, feed in self._feeds(probed):
            try:
                expected = self._evaluate(feed)
            except (IndexError, RuntimeError):  # Torch refuses these ids.
                continue
            if (found := _answers(runner, feed)) is None:
                if (feed[name] >= 0).all() and self._finds_rows(name, expected):
                    raise _unserved(name, feed[name], runner.name, int32)
                continue
            for node, result, wanted in zip(self._results, found, expected, strict=True):
                if not torch.equal(result, wanted):
                    raise self._wrong(name, feed[name], runner.name, node)

    def _feeds(self, probed: list[str]) -> Iterator[tuple[str, Feed]]:
        """Yield the example with large ids in each input in turn, and then in all of them."""
        generator = torch.Generator().manual_seed(0)
        groups = [[name] for name in probed] + [probed] * (len(probed) > 1)
        for names in groups:
            drawn = (_large_ids(self._feed[name], generator) for name in names)
            for values in zip(*drawn, strict=True):
                yield names[0], self._feed | dict(zip(names, values, strict=True))

    def _evaluate(self, feed: Feed) -> list[Tensor]:
        values = self._stored | {node: feed[name] for node, name in self._inputs.items()}
        for node in self._ancestors(self._results):
            if node not in values:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                function: Callable[..., Any] = node.target  # type: ignore[assignment]
                values[node] = function(*args, **kwargs)
        return [values[node] for node in self._results]

    def _ancestors(self, ends: list[Node]) -> list[Node]:
        needed = set(ends)
        for node in reversed(self._sources):
            if node in needed:
                needed.update(node.all_input_nodes)
        return [node for node in self._sources if node in needed]

    def _finds_rows(self, name: str, results: list[Tensor]) -> bool:
        """Tell whether an input's ids lead to tables, and to none but rows that those have."""
        found = [
            bool(((ids >= 0) & (ids < user.all_input_nodes[0].meta["val"].shape[0])).all())
            for node, ids in zip(self._results, results, strict=True)
            if name in self._sources[node] and ids.numel()
            for user in node.users
            if user.target is aten.embedding.default and user.args[1] is node
        ]
        return bool(found) and all(found)

    def _wrong(self, name: str, ids: Tensor, runtime: str, result: Node) -> ValueError:
        steps = (node for node in self._ancestors([result]) if node.op == "call_function")
        names = (getattr(node.target, "__name__", "") for node in steps if self._sources[node])
        called = dict.fromkeys(name.partition(".")[0] for name in names)
        functions = ", ".join(name for name in called if name != "clone")
        return ValueError(
            f"export_onnx: where {name} holds {ids.dtype} values such as {_sample(ids)}, {runtime} "
            f"computes other integers from it than torch does, by way of {functions}. Write that "
            "with +, *, //, % and bitwise operators, or do it before the model. Nothing was "
            "written."
        )


def _values(model: Any) -> dict[str, Any]:
    return {value.name: value for node in model.graph for value in node.outputs}


def _part(model: Any, outputs: list[str]) -> Any:
    """Copy a model, with these outputs and last a float, by which to see a guard's NaN."""
    from onnxscript import ir

    part, canary = model.clone(), ir.node("Constant", [], {"value_floats": [0.0]})
    canary.outputs[0].dtype, canary.outputs[0].shape = ir.DataType.FLOAT, ir.Shape([1])
    part.graph.append(canary)
    part.graph.outputs.clear()
    part.graph.outputs.extend([*map(_values(part).get, outputs), canary.outputs[0]])
    return part


def _answers(runner: Runner, feed: Feed) -> list[Tensor] | None:
    """Return the integers that the runtime gives, or None if it or the file refuses these ids."""
    try:
        *results, canary = runner(feed)
    except Exception:
        return None
    return None if canary.isnan().any() else results


def _unserved(name: str, ids: Tensor, runtime: str, int32: bool) -> ValueError:
    cause = ONLY_INT32 if int32 else f"{runtime} fails on them. Map them to rows before the model"
    if int32 and ids.dtype == torch.int32:
        cause = (
            "the arithmetic on them needs more than OpenVINO's int32 and float32. Map them to rows "
            "before the model, or export for ONNX Runtime"
        )
    return ValueError(
        f"export_onnx: the model has rows for ids such as {_sample(ids)} in {name}, but {cause}. "
        "Nothing was written."
    )


def _sample(ids: Tensor) -> list[int]:
    return ids.flatten()[:3].tolist()


def _holds(node: Node, dtypes: tuple[torch.dtype, ...]) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in dtypes


def _runs_alone(node: Node) -> bool:
    """Leave out layers, what is random, and what a large id would make allocate without end."""
    if node.op != "call_function":
        return False
    if getattr(node.target, "__module__", "") in ("_operator", "math", "torch"):
        return True
    if getattr(node.target, "namespace", "") not in ("aten", "prims"):
        return False
    if node.target is aten.embedding.default:
        return _holds(node, ID_DTYPES)
    tags = set(getattr(node.target, "tags", ()))
    sized = tags & _SIZED_BY_DATA and node.target is not aten.index.Tensor
    return not sized and torch.Tag.nondeterministic_seeded not in tags


def _large_ids(like: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield ids of each length and sign, and then the type's ends."""
    limits = torch.iinfo(like.dtype)
    for bits in _BITS:
        top = min(2**bits - 1, limits.max)
        ids = torch.randint(top // 2, top, like.shape, generator=generator, dtype=like.dtype)
        yield from (ids, -ids)
    # The least integer over -1 would kill the process.
    yield from (torch.full_like(like, end) for end in (limits.max, limits.min + 1))
