"""Torch's own samples of every operator, on a table with rows behind and on its gradient.

Each tensor of a sample takes its turn as the table. The result, and whatever was written, must be
what a plain tensor gives. `LEANSTEP_SAMPLES=0` runs every sample, and not a few of each operator.
"""

import os
import random
import tempfile
import warnings

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import leanstep
from tests.insides import is_behind, is_listed

SAMPLES = int(os.environ.get("LEANSTEP_SAMPLES", 2))
PARTS = 8
SCRATCH = tempfile.TemporaryDirectory()

#: Their results are whatever the memory held.
UNDEFINED = ("empty", "new_empty")

#: These are C++ that reads memory without asking, which a table refuses.
MAY_REFUSE = ()


@pytest.fixture(scope="module")
def operators():
    flags_are_free = torch.backends.flags_frozen() is False
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        from torch.testing._internal.common_methods_invocations import op_db
    # Importing it forbids the rest of the process to set `torch.backends`' flags.
    vars(torch.backends)["__allow_nonbracketed_mutation_flag"] = flags_are_free
    return [op for op in op_db if not op.name.startswith(UNDEFINED)]


def table_holding(values):
    table = leanstep.sparsify(nn.Embedding(1, 1))
    table.weight.data = values
    return table.weight


def weight_like(values):
    """Return a table whose memory holds twice `values`, and which has missed a step that halves."""
    weight = table_holding(2 * values)
    optimizer = leanstep.optim.AdamW([weight], lr=1.0, weight_decay=0.5)
    leanstep.gather(weight, torch.tensor([], dtype=torch.int64)).sum().backward()
    optimizer.step()
    assert is_behind(weight)
    return weight.detach(), values.clone()


def offloaded_like(values):
    """Like `weight_like`, on disk behind a cache that holds few rows."""
    model = nn.ParameterDict({"table": nn.Parameter(2 * values)})
    leanstep.offload(model, "table", directory=tempfile.mkdtemp(dir=SCRATCH.name), memory=1000)
    optimizer = leanstep.optim.AdamW(model.parameters(), lr=1.0, weight_decay=0.5)
    leanstep.gather(model["table"], torch.tensor([], dtype=torch.int64)).sum().backward()
    optimizer.step()
    return model["table"].detach(), values.clone()


def gradient_like(values):
    """Return a gradient that lists every other row of `values`, twice over at half its size."""
    weight, ids = table_holding(values.clone()), torch.arange(0, len(values), 2).flip(0)
    for _ in range(2):
        leanstep.gather(weight, ids).backward(values[ids] / 2)
    assert is_listed(weight.grad)
    return weight.grad, torch.zeros_like(values).index_add_(0, ids, values[ids])


def outcome(function, leaves, spec):
    """Return a call's result, and its arguments afterwards."""
    first, args, kwargs = tree_unflatten(leaves, spec)
    torch.manual_seed(0)
    result = function(first, *args, **kwargs)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone(), [result, tensors])


def calls(op):
    """Yield the ways to call an operator, each with the sample's flattened arguments."""
    dtypes = [d for d in (torch.float64, torch.float32) if op.supports_dtype(d, "cpu")]
    samples = list(op.sample_inputs("cpu", dtypes[0])) if dtypes else []
    if SAMPLES:
        samples = random.Random(op.name).sample(samples, min(SAMPLES, len(samples)))
    for sample in samples:
        yield op.op, (sample.input, sample.args, sample.kwargs)
        if op.inplace_variant is not None and not sample.broadcasts_input:
            yield op.inplace_variant, (sample.input, sample.args, sample.kwargs)
        if op.supports_out and "out" not in sample.kwargs:
            try:
                result = op.op(sample.input, *sample.args, **sample.kwargs)
            except Exception:
                continue
            if isinstance(result, torch.Tensor) and result.layout is torch.strided:
                out = {"out": torch.ones_like(result)}
                yield op.op, (sample.input, sample.args, sample.kwargs | out)


def can_be_a_table(leaf):
    is_dense = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    return is_dense and leaf.is_floating_point() and leaf.dim() and leaf.numel()


def faults_of(op, make):
    for function, arguments in calls(op):
        leaves, spec = tree_flatten(arguments)
        for place in [i for i, leaf in enumerate(leaves) if can_be_a_table(leaf)][:4]:
            sides = [
                tree_map_only(torch.Tensor, lambda t: t.detach().clone(), leaves) for _ in "ab"
            ]
            sides[0][place], sides[1][place] = make(leaves[place].detach().contiguous())
            try:
                wanted = outcome(function, sides[1], spec)
            except Exception:
                continue  # Zeros don't suit it, say.
            try:
                found = outcome(function, sides[0], spec)
                torch.testing.assert_close(found, wanted, equal_nan=True, check_stride=False)
            except Exception as error:
                if isinstance(error, AssertionError) or op.name not in MAY_REFUSE:
                    yield f"{op.name} {op.variant_test_name}, tensor {place}: {error!r:.300}"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("make", [weight_like, gradient_like])
def test_every_operator_gives_what_it_does_for_a_plain_tensor(operators, make, part):
    faults = [fault for op in operators[part::PARTS] for fault in faults_of(op, make)]
    assert not faults, "\n".join(dict.fromkeys(faults))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_and_so_it_does_on_disk(operators, part):
    """Each such table takes long to make, so a quick run has only some of the operators."""
    chosen = operators[part :: PARTS * (7 if SAMPLES else 1)]
    faults = [fault for op in chosen for fault in faults_of(op, offloaded_like)]
    assert not faults, "\n".join(dict.fromkeys(faults))
