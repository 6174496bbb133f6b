import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_inputs import make_nan_buffer, make_noise, make_read_only, seeds
from numpy.testing import assert_allclose, assert_array_equal

from duplexrt._kernels import KvWindow


class KvWindowHarness:
    """Writes rows as a graph does, and returns them without RoPE as the reference."""

    def __init__(self, capacity=16, max_units=100, layers=2, heads=3, half_head_size=4):
        self.cache = make_nan_buffer(layers, 2, heads, capacity, 2 * half_head_size)
        self.frequencies = (10_000.0 ** (-np.arange(half_head_size) / half_head_size)).astype(np.float32)
        self.window = KvWindow(self.cache, self.frequencies, max_units)

    def apply_rope(self, keys, start):
        angles = np.outer(start + np.arange(keys.shape[-2]), self.frequencies.astype(np.float64))
        first, second = np.split(keys, 2, axis=-1)
        rotated = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], axis=-1)

    def write(self, tokens, seed=0):
        start = self.window.length
        target = self.cache[..., start : start + tokens, :]
        rows = make_noise([seed, start], *target.shape)
        target[:, 0], target[:, 1] = self.apply_rope(rows[:, 0], start), rows[:, 1]
        self.window.advance(tokens)
        return rows

    def write_unit(self, tokens, seed=0):
        rows = self.write(tokens, seed)
        self.window.close_unit()
        return rows

    def assert_contents(self, segments, atol=1e-5):
        rows, actual = np.concatenate(segments, axis=-2), self.cache[..., : self.window.length, :]
        assert_allclose(actual[:, 0], self.apply_rope(rows[:, 0], 0), atol=atol)
        assert_array_equal(actual[:, 1], rows[:, 1])

    def get_lengths(self):
        window = self.window
        return window.pinned_length, window.closed_length, window.length, window.unit_count


def count_rows(segments):
    return sum(segment.shape[-2] for segment in segments)


@given(seeds, st.lists(st.integers(0, 6), min_size=4, max_size=4), st.lists(st.integers(1, 4), max_size=4))
def test_splice_shifts_later_rows_and_evicts_to_fit(seed, sizes, unit_sizes):
    (*prefix_sizes, inserted), harness = (
        sizes,
        KvWindowHarness(capacity=max(sum(sizes[:3]) + sum(unit_sizes), 24)),
    )
    before, removed, after = (harness.write(size, seed) for size in prefix_sizes)
    harness.window.pin_prefix()
    units = [harness.write_unit(size, seed) for size in unit_sizes]
    harness.window.splice(start := count_rows([before]), count_rows([removed]), inserted)
    rows = make_noise(seed, 2, 2, 3, inserted, 8)
    rotated_rows = np.stack([harness.apply_rope(rows[:, 0], start), rows[:, 1]], axis=1).astype(
        np.float32, order="C"
    )
    harness.window.write(rotated_rows, inserted, start)
    while count_rows([before, rows, after, *units]) > harness.window.capacity:
        del units[0]
    harness.assert_contents([before, rows, after, *units])
    assert harness.window.pinned_length == count_rows([before, rows, after])
    with pytest.raises(ValueError, match="only the prefix"):
        harness.window.splice(harness.window.pinned_length, 1, 0)


@given(
    seeds,
    st.tuples(st.integers(12, 30), st.integers(1, 8)),
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 10)),
    st.integers(0, 4),
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=2), min_size=8, max_size=20),
)
def test_evict_to_fit_evicts_minimum_and_rerotates_keys(seed, bounds, shape, pinned, unit_writes):
    (capacity, max_units), harness = bounds, KvWindowHarness(*bounds, *shape)
    prefix, units = harness.write(pinned, seed), []
    harness.window.pin_prefix()
    for unit_index, writes in enumerate(unit_writes):
        tail = []
        for tokens in writes:
            evicted = []
            while count_rows([prefix, *units, *tail]) + tokens > capacity or len(units) > max_units:
                evicted.append(units.pop(0))
            assert harness.window.evict_to_fit(tokens) == count_rows(evicted)
            tail.append(harness.write(tokens, seed + unit_index))
            closed = count_rows([prefix, *units])
            assert harness.get_lengths() == (pinned, closed, closed + count_rows(tail), len(units))
        harness.window.close_unit()
        units.append(np.concatenate(tail, axis=-2))
        harness.assert_contents([prefix, *units])


def test_keys_do_not_drift_after_1000_evictions():
    harness = KvWindowHarness(capacity=1001, max_units=1001, layers=1, heads=1, half_head_size=32)
    units = [harness.write_unit(1) for _ in range(1001)]
    assert [harness.window.evict_to_fit(tokens) for tokens in range(1, 1001)] == [1] * 1000
    harness.assert_contents(units[-1:], atol=1e-4)


def test_pin_prefix_protects_closed_units_and_open_tail():
    harness = KvWindowHarness()
    prefix = [harness.write_unit(3), harness.write(2)]
    harness.window.pin_prefix()
    before = harness.cache[..., :5, :].copy()
    harness.write_unit(6)
    retained_unit = harness.write_unit(5)
    assert harness.window.evict_to_fit(1) == 6
    assert harness.get_lengths() == (5, 10, 10, 1)
    harness.assert_contents([*prefix, retained_unit])
    assert_array_equal(harness.cache[..., :5, :], before)


@pytest.fixture
def harness():
    """A cache with capacity 16: 2 pinned rows, a unit of 4 rows and an open tail of 3 rows."""
    harness = KvWindowHarness()
    harness.write(2)
    harness.window.pin_prefix()
    harness.write_unit(4)
    harness.write(3)
    return harness


def test_rollback_excludes_rows_from_closed_unit(harness):
    harness.window.rollback(7)
    harness.window.close_unit()
    assert harness.get_lengths() == (2, 7, 7, 2)
    assert harness.window.evict_to_fit(14) == 5


def test_reopen_unit_makes_last_unit_the_tail_if_one_remains(harness):
    harness.window.reopen_unit()
    assert harness.get_lengths() == (2, 2, 6, 0)
    harness.window.reopen_unit()
    assert harness.get_lengths() == (2, 2, 2, 0)


def test_close_unit_with_empty_tail_adds_no_unit(harness):
    harness.window.rollback(6)
    harness.window.close_unit()
    assert harness.get_lengths() == (2, 6, 6, 1)


def test_clear_keeps_only_the_prefix(harness):
    harness.window.clear()
    assert harness.get_lengths() == (2, 2, 2, 0)
    assert harness.window.capacity == 16


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("advance", 8, "within the cache capacity"),
        ("advance", -1, "within the cache capacity"),
        ("rollback", 5, "only the open tail"),
        ("rollback", 10, "only the open tail"),
        ("evict_to_fit", 12, "the prefix and the open tail must fit"),
        ("evict_to_fit", -1, "within the cache capacity"),
    ],
)
def test_window_call_with_invalid_argument_leaves_state_unchanged(harness, method, argument, message):
    before = harness.cache.copy()
    with pytest.raises(ValueError, match=message):
        getattr(harness.window, method)(argument)
    assert harness.get_lengths() == (2, 6, 9, 1)
    assert_array_equal(harness.cache, before)


def test_window_keeps_cache_array_alive():
    harness = KvWindowHarness()
    cache, window = weakref.ref(harness.cache), harness.window
    del harness
    assert cache() is not None
    del window
    assert cache() is None


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"cache": make_nan_buffer(1, 3, 1, 8, 4)}, ValueError, "cache has shape"),
        ({"cache": make_nan_buffer(2, 1, 8, 4)}, ValueError, "cache has shape"),
        ({"cache": make_nan_buffer(1, 2, 1, 8, 5)}, ValueError, "one inverse frequency for each pair"),
        ({"cache": np.zeros((1, 2, 1, 8, 4), np.float64)}, ValueError, "float16 or float32"),
        ({"cache": make_nan_buffer(1, 2, 1, 8, 8)[..., :4]}, ValueError, "contiguous"),
        ({"cache": make_read_only(make_nan_buffer(1, 2, 1, 8, 4))}, ValueError, "must be writeable"),
        ({"inverse_frequencies": np.ones(4)}, ValueError, "one inverse frequency for each pair"),
        ({"max_units": 0}, ValueError, "max_units must be positive"),
    ],
)
def test_window_constructor_rejects_invalid_argument(overrides, error, message):
    arguments = {"cache": make_nan_buffer(1, 2, 1, 8, 4), "inverse_frequencies": np.ones(2), "max_units": 1}
    with pytest.raises(error, match=message):
        KvWindow(**arguments | overrides)


def test_float16_cache_rounds_rotated_keys_like_numpy():
    key_values = np.arange(0x7C00, dtype=np.uint16).view(np.float16)  # every finite magnitude
    cache = np.zeros((1, 2, 1, len(key_values) + 1, 2), np.float16)
    window = KvWindow(cache, [1.0], 4)
    window.advance(1)
    window.close_unit()
    rows = np.zeros((1, 2, 1, len(key_values), 2), np.float16)
    rows[..., 0] = key_values
    window.write(rows, len(key_values))
    window.advance(len(key_values))
    window.evict_to_fit(1)
    rotated = np.outer(key_values.astype(np.float32), np.float32([np.cos(1), -np.sin(1)]))
    np.testing.assert_array_equal(cache[0, 0, 0, :-1], rotated.astype(np.float16))
    np.testing.assert_array_equal(cache[0, 1, 0, :-1], rows[0, 1, 0])


@pytest.mark.parametrize(
    ("shape", "tokens", "message"),
    [
        ((1, 2, 2, 4, 4), 1, "layers and heads"),
        ((1, 2, 1, 4, 4), 5, "row count of rows"),
        ((1, 2, 1, 9, 4), 9, "within the cache capacity"),
    ],
)
def test_write_rejects_mismatched_or_oversized_rows(shape, tokens, message):
    with pytest.raises(ValueError, match=message):
        KvWindow(make_nan_buffer(1, 2, 1, 8, 4), [1, 1], 1).write(make_nan_buffer(*shape), tokens)
