import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_inputs import make_nan_buffer, make_ramp
from numpy.testing import assert_allclose, assert_array_equal

from duplexrt._kernels import Playback

fade_lengths = st.integers(1, 16)
block_sizes = st.integers(1, 24)


def pull_samples(playback, count, block=None):
    out = make_nan_buffer(count)
    for start in range(0, count, block or count):
        playback.pull(out[start : start + (block or count)])
    return out


def make_fade_in(count, fade):
    return np.minimum(np.arange(1, count + 1) / fade, 1)


def make_fade_out(fade):
    return 1 - make_fade_in(fade, fade)


def get_counters(playback):
    return playback.written_samples, playback.consumed_samples, playback.played_samples


def make_playback(count, fade=4, capacity=256):
    playback = Playback(capacity, fade)
    playback.write(make_ramp(0, count))
    return playback


@given(st.integers(1, 32), st.lists(st.tuples(st.integers(0, 40), block_sizes, st.booleans()), min_size=5))
def test_pull_pads_with_silence_and_counts_underruns_only_while_more_is_expected(capacity, steps):
    playback, written, played, underrun = Playback(capacity, 4), 0, 0, 0
    for write_count, pull_count, is_more_expected in steps:
        accepted = min(write_count, capacity - (written - played))
        assert playback.write(make_ramp(written, write_count)) == accepted
        written += accepted
        playback.expect_more(is_more_expected)
        audible = min(pull_count, written - played)
        assert_array_equal(
            pull_samples(playback, pull_count), np.pad(make_ramp(played, audible), (0, pull_count - audible))
        )
        played += audible
        if is_more_expected:
            underrun += pull_count - audible
        assert get_counters(playback) == (written, played, played)
        assert playback.underrun_samples == underrun


@given(fade_lengths, block_sizes, st.integers(1, 30))
def test_pause_fades_out_and_resume_fades_in_at_same_position(fade, block, start):
    playback, position = make_playback(100, fade), start + fade
    pull_samples(playback, start)
    playback.pause()
    faded = make_ramp(start, fade) * make_fade_out(fade)
    assert_allclose(pull_samples(playback, fade + 30, block), np.pad(faded, (0, 30)), rtol=1e-6)
    assert get_counters(playback) == (100, position, position)
    playback.resume()
    remaining = 100 - position
    assert_allclose(
        pull_samples(playback, remaining, block),
        make_ramp(position, remaining) * make_fade_in(remaining, fade),
        rtol=1e-6,
    )


@given(fade_lengths, st.lists(st.tuples(st.booleans(), block_sizes), min_size=5, max_size=30))
def test_pause_during_fade_loses_no_sample_and_keeps_gain_continuous(fade, steps):
    playback, level, position = make_playback(1000, fade, capacity=1000), fade, 0
    for is_paused, count in steps:
        if is_paused:
            playback.pause()
        else:
            playback.resume()
        audible = min(count, level) if is_paused else count
        levels = np.clip(level + np.arange(1, count + 1) * (-1 if is_paused else 1), 0, fade)
        assert_allclose(pull_samples(playback, count), make_ramp(position, count) * levels / fade, rtol=1e-6)
        level, position = levels[-1], position + audible
        assert get_counters(playback) == (1000, position, position)


@given(fade_lengths, block_sizes, st.integers(1, 40), st.integers(0, 40))
def test_flush_fades_out_and_keeps_later_writes(fade, block, old_count, new_count):
    playback = make_playback(old_count, fade)
    playback.flush()
    playback.write(-make_ramp(0, new_count))
    audible = min(old_count, fade)
    expected = np.append(
        make_ramp(0, audible) * make_fade_out(fade)[:audible],
        -make_ramp(0, new_count) * make_fade_in(new_count, fade),
    )
    assert_allclose(pull_samples(playback, len(expected) + 5, block), np.pad(expected, (0, 5)), rtol=1e-6)
    assert get_counters(playback) == (old_count + new_count, old_count + new_count, audible + new_count)


def test_flush_while_paused_plays_no_flushed_audio():
    playback = make_playback(50)
    playback.pause()
    pull_samples(playback, 10)
    playback.flush()
    playback.resume()
    assert_array_equal(pull_samples(playback, 10), np.zeros(10))
    assert get_counters(playback) == (50, 50, 4)


def test_second_flush_continues_fade_and_discards_both_writes():
    playback = make_playback(20)
    playback.flush()
    first = pull_samples(playback, 2)
    playback.write(make_ramp(20, 20))
    playback.flush()
    assert_array_equal(
        np.append(first, pull_samples(playback, 6)), np.pad(make_ramp(0, 4) * make_fade_out(4), (0, 4))
    )
    assert get_counters(playback) == (40, 40, 4)


def test_flush_frees_capacity_after_fade_is_pulled():
    playback = make_playback(16, capacity=16)
    playback.flush()
    assert playback.write(make_ramp(0, 16)) == 0
    pull_samples(playback, 4)
    assert playback.write(make_ramp(0, 16)) == 16


def test_pause_on_empty_ring_keeps_later_audio_and_counts_no_underrun():
    playback = make_playback(1)
    playback.expect_more(True)
    playback.pause()
    pull_samples(playback, 8)
    playback.write(make_ramp(1, 8))
    assert_array_equal(pull_samples(playback, 8), np.zeros(8))
    playback.resume()
    assert_array_equal(pull_samples(playback, 8), make_ramp(1, 8) * make_fade_in(8, 4))
    assert playback.underrun_samples == 0


@pytest.mark.parametrize("fade", [0, -1])
def test_playback_rejects_non_positive_fade(fade):
    with pytest.raises(ValueError, match="fade_samples must be positive"):
        Playback(8, fade)
