import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_inputs import make_nan_buffer, make_ramp, make_read_only
from numpy.testing import assert_array_equal

from duplexrt._kernels import AudioHistory, AudioRing, Playback


@given(st.integers(1, 32), st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=5))
def test_ring_is_fifo_and_counts_dropped_samples(capacity, steps):
    ring, queue, attempted, dropped = AudioRing(capacity), make_ramp(0, 0), 0, 0
    for write_count, read_count in steps:
        accepted = min(write_count, capacity - len(queue))
        assert ring.write(make_ramp(attempted, write_count)) == accepted
        queue = np.append(queue, make_ramp(attempted, accepted))
        attempted += write_count
        dropped += write_count - accepted
        assert (ring.available_samples, ring.dropped_samples) == (len(queue), dropped)

        out = make_nan_buffer(read_count)
        expected, queue = queue[:read_count], queue[read_count:]
        assert ring.read(out) == len(expected)
        assert_array_equal(out, np.append(expected, make_nan_buffer(read_count - len(expected))))


@pytest.mark.parametrize(
    "samples",
    [np.arange(5.0), make_ramp(0, 10)[::-2], [0.5, 1], make_read_only(make_ramp(0, 3)), make_ramp(0, 5000)],
    ids=["float64", "strided", "list", "read-only", "long"],
)
def test_ring_write_accepts_any_array_like(samples):
    ring, out = AudioRing(5000), make_nan_buffer(len(samples))
    assert ring.write(samples) == ring.read(out) == len(samples)
    assert_array_equal(out, samples)


@given(st.integers(1, 32), st.lists(st.integers(0, 70), min_size=1, max_size=10), st.data())
def test_history_reads_any_retained_window(capacity, counts, data):
    history, end = AudioHistory(capacity), 0
    for count in counts:
        history.append(make_ramp(end, count))
        end += count
        assert history.end_sample == end
        start = data.draw(st.integers(end - capacity if end > capacity else -40, end))
        length = data.draw(st.integers(0, end - start))
        assert_array_equal(history.read_window(start, length), np.maximum(make_ramp(start, length), 0))


@pytest.fixture
def history():
    """A history that contains samples 12 to 19."""
    history = AudioHistory(8)
    history.append(make_ramp(0, 20))
    return history


@pytest.mark.parametrize("start", [-4, -(2**63)])
def test_history_after_wraparound_reads_negative_positions_as_silence(history, start):
    assert_array_equal(history.read_window(start, 4), np.zeros(4))


@pytest.mark.parametrize(
    ("start", "length", "error", "message"),
    [
        (13, 8, IndexError, "after the newest sample"),
        (2**63 - 1, 8, IndexError, "after the newest sample"),
        (11, 2, IndexError, "overwritten"),
        (-2, 3, IndexError, "overwritten"),
        (12, -1, ValueError, "length_samples cannot be negative"),
    ],
)
def test_history_rejects_out_of_range_window(history, start, length, error, message):
    with pytest.raises(error, match=message):
        history.read_window(start, length)


@pytest.mark.parametrize("capacity", [0, -1])
@pytest.mark.parametrize("make_buffer", [AudioRing, AudioHistory, lambda capacity: Playback(capacity, 1)])
def test_buffer_rejects_non_positive_capacity(make_buffer, capacity):
    with pytest.raises(ValueError, match="capacity_samples must be positive"):
        make_buffer(capacity)


@pytest.mark.parametrize("write_samples", [AudioRing(8).write, AudioHistory(8).append, Playback(8, 1).write])
def test_buffer_rejects_stereo_input(write_samples):
    with pytest.raises(ValueError, match=r"samples has shape \(2, 2\), expected \(any\)"):
        write_samples(np.zeros((2, 2), np.float32))


@pytest.mark.parametrize("read_samples", [AudioRing(8).read, Playback(8, 1).pull])
@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros(4), TypeError, "float32"),
        (make_nan_buffer(8)[::2], TypeError, "incompatible function arguments"),
        (make_read_only(make_nan_buffer(4)), ValueError, "not writeable"),
        (make_nan_buffer(2, 2), ValueError, "out has shape"),
    ],
)
def test_buffer_rejects_output_not_writable_in_place(read_samples, out, error, message):
    with pytest.raises(error, match=message):
        read_samples(out)
