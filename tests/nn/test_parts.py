"""The id map against a dict, growing memory, and what is computed from an id alone."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leanstep._storage import growing
from leanstep._storage.id_loops import scramble
from leanstep._storage.id_map import NONE, IdMap
from leanstep.nn import _vocabulary, hash_ids
from leanstep.nn._hashing import starts
from tests.nn.helpers import EXTREMES


def array(values):
    return np.array(list(values), np.int64)


some_ids = st.sets(st.integers(-20, 20) | st.sampled_from(EXTREMES), max_size=25)


@given(st.lists(st.tuples(st.sampled_from(["use", "use", "remove", "evict", "expire"]), some_ids)))
def test_the_map_is_a_dict_that_knows_its_oldest(actions):
    id_map, rows, times = IdMap(), {}, {}
    for now, (action, ids) in enumerate(actions, 1):
        known, new, gone = ids & rows.keys(), array(ids - rows.keys()), set()
        if action == "use":
            id_map.touch(array(rows[id] for id in known), now)
            rows.update(zip(new.tolist(), id_map.add(new, now).tolist(), strict=True))
            times.update(dict.fromkeys(ids, now))
        elif action == "remove":
            id_map.remove(array(rows[id] for id in known))
            gone = known
        else:
            count, before = (len(ids) // 2, now) if action == "evict" else (10**6, now - 2)
            busy = {id for id in known if id % 2}
            evicted = id_map.evict(count, before, now, array(rows[id] for id in busy))
            gone = id_map.ids[evicted].tolist()
            order = sorted(rows, key=lambda id: (times[id], scramble(array([id]))[0]))
            assert gone == [id for id in order if times[id] < before and id not in busy][:count]
        for id in gone:
            del rows[id]
        every = [*range(-20, 21), *EXTREMES]
        assert id_map.find(array(every)).tolist() == [rows.get(id, 0) for id in every]
        assert len(id_map) == len({*rows.values()} - {0}) == len(rows)


def test_eviction_is_exact_when_the_queue_holds_a_sample():
    id_map, generator = IdMap(), np.random.default_rng(0)
    id_map.add(np.arange(50_000), generator.integers(1, 300, 50_000))
    for now in range(300, 320):
        id_map.touch(id_map.find(generator.integers(0, 50_000, 3000)), now)
        times = np.sort(id_map.last_used[id_map.live_rows()])
        assert len(id_map.evict(1500, now, now)) == 1500
        assert np.array_equal(np.sort(id_map.last_used[id_map.live_rows()]), times[1500:])


@pytest.mark.parametrize("stride", [1, 2**12, 2**32, 2**46, -(2**20) - 1])
def test_chains_stay_short_and_an_id_takes_under_32_bytes(stride):
    id_map, count = IdMap(), 100_000
    for part in np.split(np.arange(count) * stride, 20):
        id_map.add(part, 1)
    rows, lengths = id_map._heads, []
    while len(rows := rows[rows > 0]):
        lengths.append(len(rows))
        rows = id_map._chain[rows]
    assert sum(lengths) == count
    assert np.average(range(1, len(lengths) + 1), weights=lengths) < 1.45  # 1 + load / 2 is 1.33
    assert sum(getattr(value, "nbytes", 0) for value in vars(id_map).values()) < 30 * count


def admit(vocabulary, ids):
    rows = vocabulary.admitted.find(array(ids))
    return vocabulary.admit("", array(ids), rows, None, lambda: NONE, lambda _: None).ids.tolist()


def test_counts_are_bounded_and_never_too_high(monkeypatch):
    monkeypatch.setattr(_vocabulary, "LEAST_WAITING", 100)
    vocabulary = _vocabulary.Vocabulary(_vocabulary.Limits(None, 3, None))

    train = functools.partial(admit, vocabulary)
    assert train([-1, -1, -2]) == []
    for start in range(0, 5000, 50):
        assert train([*range(start, start + 50), *[-2] * (start == 0)]) == []
        assert len(vocabulary.waiting) <= 100
        if start == 0:
            assert train([-2]) == [-2]
    assert vocabulary.waiting.top <= 152
    assert train([-1]) == []  # It was forgotten.


def test_a_full_map_evicts(monkeypatch):
    monkeypatch.setattr(_vocabulary, "MOST_ROWS", 4)
    vocabulary = _vocabulary.Vocabulary(_vocabulary.Limits(None, 1, None))
    for id in range(9):
        admit(vocabulary, [id])
    assert sorted(vocabulary.admitted.ids[1:5]) == [5, 6, 7, 8]


def test_a_large_tensor_grows_where_it_lies():
    small = growing.zeros((10, 64), torch.float32).fill_(1)
    large = growing.grow(small, 200_000)
    larger = growing.grow(large, 1_000_000)
    assert larger.data_ptr() == large.data_ptr()
    assert larger.untyped_storage().nbytes() == larger.nbytes
    assert larger[:11, 0].tolist() == [1] * 10 + [0]
    assert not larger[-1].any()


def test_more_memory_than_the_machine_has_is_an_error():
    with pytest.raises(MemoryError, match="directory"):
        growing.zeros((2**31, 2**20), torch.float32)


@pytest.mark.parametrize("width", [1, 7, 64])
def test_starts_are_independent_and_normal(width):
    rows = starts(np.arange(200_000 // width), width, 2.0, 0, torch.float64) / 2
    values = rows.flatten().sort().values
    quantiles = torch.arange(len(values)) / len(values)
    limit = 2 / math.sqrt(len(values))  # Kolmogorov and Smirnov's, at a level of 0.001
    assert (torch.special.ndtr(values) - quantiles).abs().max() < limit
    other_seed = starts(np.arange(len(rows)), width, 1.0, 1, torch.float64)
    for other in (rows.roll(1, 0), rows.flatten().roll(1), other_seed, other_seed.roll(1, 0)):
        assert (rows.flatten() * other.flatten()).mean().abs() < 2 * limit


def test_starts_and_owners_never_change():
    """Runs are reproduced, and shards' state dicts read, by later releases."""
    assert int(scramble(np.array([0x9E3779B97F4A7C15], np.uint64))[0]) == 0xE220A8397B1DCDAF
    assert starts(array([-5]), 3, 1.0, 7, torch.float64)[0].tolist() == pytest.approx(
        [-0.24481521, -0.86209072, -0.39029813]
    )


def test_hash_ids_is_xxh3_of_utf8():
    import xxhash

    words = ["", "a", "naïve", "猫" * 300]
    unsigned = [id % 2**64 for id in hash_ids(iter(words)).tolist()]
    assert unsigned == [int(xxhash.xxh3_64_hexdigest(word.encode()), 16) for word in words]
    assert unsigned[:2] == [0x2D06800538D394C2, 0xE6C632B61E964E1F]  # xxHash's own values
    assert hash_ids([]).shape == (0,)
    assert hash_ids([]).dtype == torch.int64


@pytest.mark.parametrize("bad", ["word", [1], [b"a"], [["a"]], [None], 3])
def test_hash_ids_takes_only_strings(bad):
    with pytest.raises(TypeError, match="hash_ids"):
        hash_ids(bad)
