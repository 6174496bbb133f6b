"""Audio file decoding and resampling."""

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplexrt.audio.files import read_audio
from duplexrt.audio.resample import Resampler, resample_audio
from duplexrt.errors import AudioError

DURATION_S = 3
FORMATS = [
    ("a.wav", "pcm_u8", 8000, "mono"),
    ("a.WAV", "pcm_s16le", 44_100, "stereo"),
    ("a.wav", "pcm_s24le", 96_000, "5.1"),
    ("a.wav", "pcm_f32le", 22_050, "mono"),
    ("a.wav", "pcm_mulaw", 8000, "mono"),
    ("a.flac", "flac", 48_000, "stereo"),
    ("a.aiff", "pcm_s16be", 32_000, "mono"),
    ("a.mp3", "libmp3lame", 48_000, "stereo"),
    ("a.m4a", "aac", 44_100, "mono"),
    ("a.ogg", "libopus", 48_000, "mono"),
    ("a.webm", "libopus", 48_000, "stereo"),
]


def write_tone(path, codec, rate_hz, layout):
    tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(DURATION_S * rate_hz) / rate_hz)
    planes = np.tile(tone.astype(np.float32), (av.AudioLayout(layout).nb_channels, 1))
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate_hz, layout=layout)
        for start in range(0, len(tone), 1000):
            frame = av.AudioFrame.from_ndarray(planes[:, start : start + 1000].copy(), "fltp", layout)
            frame.sample_rate, frame.pts = rate_hz, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(("name", "codec", "rate_hz", "layout"), FORMATS)
def test_read_audio_decodes_every_format_to_same_tone(tmp_path, name, codec, rate_hz, layout):
    samples = read_audio(write_tone(tmp_path / name, codec, rate_hz, layout), 16_000)
    assert len(samples) / 16_000 == pytest.approx(DURATION_S, abs=0.06)
    amplitudes = np.abs(np.fft.rfft(samples[16_000:32_000])) / 8000
    assert (amplitudes.argmax(), amplitudes.max()) == (440, pytest.approx(0.5, abs=0.04))


# Ogg does not declare its duration, so its first half is a valid file.
@pytest.mark.parametrize(
    ("name", "codec", "rate_hz", "layout"),
    [audio_format for audio_format in FORMATS if audio_format[0] != "a.ogg"],
)
@pytest.mark.parametrize("kept_ratio", [0.5, 0.001])
def test_read_audio_rejects_truncated_file(tmp_path, name, codec, rate_hz, layout, kept_ratio):
    path = write_tone(tmp_path / name, codec, rate_hz, layout)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept_ratio) + 1])
    with pytest.raises(AudioError, match=r"truncated|damaged|no audio"):
        read_audio(path, 16_000)


@pytest.mark.parametrize("declared_bytes", [0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF])
def test_read_audio_accepts_wav_with_placeholder_size(tmp_path, declared_bytes):
    path = write_tone(tmp_path / "a.wav", "pcm_s16le", 16_000, "mono")
    header, _, data_chunk = path.read_bytes().partition(b"data")
    size_field = declared_bytes.to_bytes(4, "little")
    path.write_bytes(b"RIFF" + size_field + header[8:] + b"data" + size_field + data_chunk[4:])
    assert len(read_audio(path, 16_000)) == DURATION_S * 16_000


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [(b"", "is empty"), (b"Dear diary,\n" * 99, "not audio"), (None, "No such file")],
    ids=["empty", "text", "missing"],
)
def test_read_audio_error_names_cause_for_non_audio_file(tmp_path, content, expected_error):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(AudioError, match=expected_error):
        read_audio(tmp_path / "a.wav", 16_000)


def test_read_audio_rejects_playlist_that_references_another_file(tmp_path):
    write_tone(tmp_path / "private.wav", "pcm_s16le", 16_000, "mono")
    (tmp_path / "a.wav").write_text("ffconcat version 1.0\nfile private.wav\n")
    with pytest.raises(AudioError):
        read_audio(tmp_path / "a.wav", 16_000)


@given(st.sampled_from([8000, 16_000, 22_050, 48_000]), st.lists(st.integers(0, 4000), max_size=8))
def test_resampler_chunked_output_equals_whole_output(rate_hz, split_indices):
    samples = np.random.default_rng(0).uniform(-1, 1, 4000).astype(np.float32)
    resampler = Resampler(rate_hz, 16_000)
    chunks = [*map(resampler.push, np.split(samples, sorted(split_indices))), resampler.flush()]
    np.testing.assert_allclose(np.concatenate(chunks), resample_audio(samples, rate_hz, 16_000), atol=1e-5)
