import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from leanstep import optim, qat

from .models import assert_same_state, snapshot


def rounded_rows(table, bits):
    rows = table.detach().numpy()
    low = rows.min(1, keepdims=True)
    step = (rows.max(1, keepdims=True) - low) / (2**bits - 1)
    return torch.tensor(low + step * np.round((rows - low) / np.where(step > 0, step, 1)))


def assert_matches_a_rounded_table(table, bits, *inputs):
    """Compare with torch's own module, on a table that NumPy has rounded whole."""
    table.double().weight.data[1] = 0.7
    reference = copy.deepcopy(table)
    reference.weight.data = rounded_rows(table.weight, bits)
    qat.prepare(table, inputs, qat.qconfig(embedding_bits=bits))
    ours, theirs = table(*inputs), reference(*inputs)
    torch.testing.assert_close(ours, theirs)
    (ours.sin().sum() + theirs.sin().sum()).backward()
    assert table.weight.grad.is_sparse == table.sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), reference.weight.grad.to_dense())


common = {
    "seed": st.integers(0, 2**31),
    "bits": st.sampled_from([4, 8]),
    "sparse": st.booleans(),
    "padding": st.sampled_from([None, 0, -1]),
}


@given(**common, shape=st.sampled_from([(1,), (0,), (7,), (3, 4)]))
def test_embedding(seed, bits, sparse, padding, shape):
    torch.manual_seed(seed)
    table = nn.Embedding(6, 5, padding, sparse=sparse)
    assert_matches_a_rounded_table(table, bits, torch.randint(6, shape))


@given(
    **common,
    mode=st.sampled_from(["sum", "weighted", "mean", "max"]),
    layout=st.sampled_from(["matrix", "offsets", "last offset"]),
    dtype=st.sampled_from([torch.int32, torch.int64]),
)
def test_embedding_bag(seed, bits, sparse, padding, mode, layout, dtype):
    torch.manual_seed(seed)
    table = nn.EmbeddingBag(
        6,
        5,
        mode="sum" if mode == "weighted" else mode,
        sparse=sparse and mode != "max",
        padding_idx=padding,
        include_last_offset=layout == "last offset",
    )
    ids = torch.randint(6, (3, 4) if layout == "matrix" else (12,), dtype=dtype)
    offsets = None if layout == "matrix" else torch.tensor([0, 0, 5, 6, 12], dtype=dtype)
    weights = torch.rand(ids.shape).double() if mode == "weighted" else None
    assert_matches_a_rounded_table(table, bits, ids, offsets, weights)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_step_allocates_nothing_the_size_of_the_table(kind):
    ids = torch.randint(100_000, (8, 4))
    table = qat.prepare(kind(100_000, 8, sparse=True), (ids,))
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        table(ids).sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 100_000


def test_prepare_does_not_apply_max_norm():
    table = nn.Embedding(5, 8, max_norm=0.1)
    weight = table.weight.detach().clone()
    qat.prepare(table, (torch.arange(5),))
    assert torch.equal(table.weight, weight)


def test_the_switch_turns_rounding_off():
    table, ids = nn.EmbeddingBag(5, 8), torch.randint(5, (3, 2))
    expected = table(ids)
    state = snapshot(qat.prepare(table, (ids,)))
    assert not torch.equal(table(ids), expected)
    assert_same_state(table, state)
    assert torch.equal(table.apply(qat.disable_fake_quant)(ids), expected)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_our_adamw_trains_a_quantized_table_as_dense_adamw_does(kind):
    ours = kind(2000, 8, sparse=True).double()
    dense = kind.from_pretrained(ours.weight.detach().clone(), freeze=False)
    batches = torch.randint(2000, (60, 8, 4))
    for table, make in ((ours, optim.AdamW), (dense, torch.optim.AdamW)):
        qat.prepare(table, (batches[0],), qat.qconfig(embedding_bits=4))
        optimizer = make(table.parameters(), lr=0.01)
        for ids in batches:  # A sweep on every step would warn, and a warning fails the test.
            optimizer.zero_grad()
            table(ids).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.weight, dense.weight, rtol=0, atol=1e-8)
