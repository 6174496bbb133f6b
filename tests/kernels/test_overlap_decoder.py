import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_inputs import make_noise, make_ramp, seeds
from numpy.testing import assert_allclose, assert_array_equal

from duplexrt._kernels import OverlapDecoder

small_counts = st.integers(1, 5)
context_sizes = st.integers(0, 4)


def make_convolution_decoder(channels, hop, left, right):
    """Return a decoder whose output frames depend on `left` previous and `right` following frames."""
    taps = left + 1 + right
    weights = make_noise(1, channels, taps, hop).astype(np.float64) / (channels * taps)

    def decode(frames):
        spans = np.lib.stride_tricks.sliding_window_view(np.pad(frames, [(0, 0), (left, right)]), taps, 1)
        return np.einsum("cft,cth->fh", spans, weights).ravel()

    return decode


def drain_decoder(decoder, decode, new_frames):
    while (window := decoder.next_window(new_frames)) is not None:
        yield decoder.emit(decode(window))


def decode_streaming(decoder, decode, frames, push_frames, new_frames):
    chunks = []
    for start in range(0, frames.shape[1], push_frames):
        decoder.push(frames[:, start : start + push_frames])
        chunks += drain_decoder(decoder, decode, new_frames)
    decoder.finish()
    return np.concatenate([*chunks, *drain_decoder(decoder, decode, new_frames)])


@given(
    seeds,
    st.tuples(small_counts, small_counts, context_sizes, context_sizes),
    st.integers(1, 80),
    small_counts,
    small_counts,
)
def test_chunked_decoding_equals_whole_signal_decoding(seed, shape, count, push_frames, new_frames):
    channels, hop, left, right = shape
    decode, frames = make_convolution_decoder(*shape), make_noise(seed, channels, count)
    # The minimum capacity makes the buffer wrap often.
    capacity = left + right + new_frames + push_frames - 1
    decoder = OverlapDecoder(channels, hop, left, right, 0, capacity)
    assert_allclose(
        decode_streaming(decoder, decode, frames, push_frames, new_frames), decode(frames), atol=1e-6
    )


@given(seeds, context_sizes, context_sizes, small_counts, st.integers(1, 4))
def test_later_input_never_alters_earlier_output(seed, left, right, new_frames, windows):
    # The receptive field exceeds the context, so every frame of a window affects the output.
    decode, final_frames = make_convolution_decoder(2, 3, 12, 12), windows * new_frames
    frames = make_noise(seed, 2, 40)
    altered = frames.copy()
    altered[:, final_frames + right :] *= -1
    first, second = (
        decode_streaming(OverlapDecoder(2, 3, left, right, right), decode, input_frames, 40, new_frames)
        for input_frames in (frames, altered)
    )
    assert_array_equal(first[: final_frames * 3], second[: final_frames * 3])
    assert not np.array_equal(first, second)


def test_next_window_waits_for_right_context_until_finish():
    decoder = OverlapDecoder(1, 1, left_frames=1, right_frames=2)
    decoder.push([make_ramp(0, 4)])
    assert decoder.next_window(3) is None
    decoder.push([make_ramp(4, 1)])
    assert_array_equal(decoder.next_window(3), [[1, 2, 3, 4, 5]])
    assert len(decoder.emit(np.zeros(5))) == 3
    assert decoder.next_window(3) is None
    decoder.finish()
    assert_array_equal(decoder.next_window(3), [[3, 4, 5]])
    assert len(decoder.emit(np.zeros(3))) == 2
    assert decoder.next_window(3) is None


@given(st.integers(1, 8), small_counts)
def test_crossfade_uses_hamming_window_weights(crossfade, new_frames):
    decoder, levels, count = OverlapDecoder(1, 4, 1, 2, crossfade), iter([-0.5, 0.5]), new_frames * 4
    decoder.push(np.zeros((1, 2 * new_frames + 2)))
    first, second = drain_decoder(decoder, lambda window: np.full(window.size * 4, next(levels)), new_frames)
    assert_array_equal(first, np.full(count, -0.5))
    # A chunk shorter than the crossfade still ends on its own window's output.
    rising, falling = np.hamming(2 * (fade_samples := min(crossfade, count))).reshape(2, -1)
    assert_allclose(second, [*(rising - falling) / 2, *[0.5] * (count - fade_samples)], atol=1e-6)


@pytest.mark.parametrize("crossfade", [0, 1])
def test_emit_clips_output_and_zeroes_nan(crossfade):
    frames = np.array([[0.25, 30, -30, np.nan, 10, -10]])
    out = decode_streaming(OverlapDecoder(1, 1, 0, 1, crossfade), np.ravel, frames, 6, 1)
    assert_array_equal(out, [0.25, 1, -1, 0, 1, -1])


def test_reset_clears_frames_crossfade_and_finished_state():
    decoder, decode, frames = (
        OverlapDecoder(2, 3, 2, 2, 4),
        make_convolution_decoder(2, 3, 5, 5),
        make_noise(0, 2, 20),
    )
    expected = decode_streaming(decoder, decode, frames, 3, 2)
    decoder.reset()
    decoder.push(make_noise(1, 2, 9))
    decoder.emit(decode(decoder.next_window(4)))
    decoder.reset()
    assert_array_equal(decode_streaming(decoder, decode, frames, 3, 2), expected)


def test_wrapping_push_between_window_and_emit_loses_no_frame():
    decoder = OverlapDecoder(1, 1, 1, 1, capacity_frames=6)
    frames = make_noise(0, 1, 8)
    decoder.push(frames[:, :6])
    first = decoder.emit(decoder.next_window(3)[0])
    window = decoder.next_window(2)
    with pytest.raises(ValueError, match="exceed capacity_frames"):
        decoder.push(frames[:, 5:])
    decoder.push(frames[:, 6:])
    second = decoder.emit(window[0])
    decoder.finish()
    assert_array_equal(np.concatenate([first, second, *drain_decoder(decoder, np.ravel, 2)]), frames[0])


def test_invalid_call_raises_and_leaves_decoder_usable():
    decoder = OverlapDecoder(2, 3, 0, 0)
    with pytest.raises(ValueError, match=r"frames has shape \(3, 2\), expected \(2, any\)"):
        decoder.push(np.zeros((3, 2)))
    decoder.push(np.zeros((2, 1)))
    with pytest.raises(ValueError, match="emit needs a window"):
        decoder.emit(np.zeros(3))
    with pytest.raises(ValueError, match="new_frames must be positive"):
        decoder.next_window(0)
    decoder.finish()
    with pytest.raises(ValueError, match="after finish"):
        decoder.push(np.zeros((2, 1)))
    decoder.next_window(1)
    for shape, message in [(2, "hop_samples for each"), (4, "hop_samples for each"), ((1, 3), "has shape")]:
        with pytest.raises(ValueError, match=message):
            decoder.emit(np.zeros(shape))
    assert_array_equal(decoder.emit(np.ones(3)), np.ones(3))
    with pytest.raises(ValueError, match="emit needs a window"):
        decoder.emit(np.ones(3))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"channels": 0}, "must be positive"),
        ({"hop_samples": 0}, "must be positive"),
        ({"left_frames": -1}, "cannot be negative"),
        ({"right_frames": -1}, "cannot be negative"),
        ({"capacity_frames": 3}, "must exceed left_frames"),
        ({"left_frames": 2**63 - 1}, "must exceed left_frames"),
        ({"capacity_frames": 2**62}, "too large"),
        ({"hop_samples": 2**62}, "too large"),
        ({"crossfade_samples": -1}, "crossfade_samples must be between"),
        ({"crossfade_samples": 7}, "crossfade_samples must be between"),
    ],
)
def test_decoder_constructor_rejects_invalid_shape(overrides, message):
    with pytest.raises(ValueError, match=message):
        OverlapDecoder(**{"channels": 4, "hop_samples": 3, "left_frames": 1, "right_frames": 2} | overrides)
