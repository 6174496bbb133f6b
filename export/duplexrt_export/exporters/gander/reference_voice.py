"""Loads the reference voice that token2wav clones, from stored arrays or from a recording."""

from pathlib import Path

import msgspec
import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from duplexrt._kernels import LogMel
from duplexrt.audio.files import read_audio
from duplexrt.engines.protocols import Engine
from duplexrt.errors import ExportError
from duplexrt.models.gander.flow import FRAMES_PER_CODE, MAX_VOICE_FRAMES, MEL_BINS, ReferenceVoice
from duplexrt.models.gander.hift import HOP_SAMPLES, RATE_HZ
from duplexrt.models.mel import KALDI_FRAME_SAMPLES, build_slaney_filters, compute_kaldi_fbank
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats

TOKENIZER_FILE = "speech_tokenizer_v2_25hz.onnx"
SPEAKER_FILE = "campplus.onnx"
TOKENIZER_MEL_BINS = 128
WINDOW_SAMPLES = 4 * HOP_SAMPLES
POVEY_WINDOW = np.hanning(KALDI_FRAME_SAMPLES) ** 0.85  # Kaldi's default
MAX_VOICE_S = MAX_VOICE_FRAMES * HOP_SAMPLES / RATE_HZ


def load_reference_voice(source: str, assets_directory: Path, engine: Engine) -> ReferenceVoice:
    """Load the voice at `source`. If that is empty, use the recording in the release."""
    path = Path(source) if source else assets_directory / "ref_audio.wav"
    if path.suffix.lower() != ".json":
        return _extract_reference_voice(path, assets_directory / "token2wav", engine)
    try:
        voice = msgspec.json.decode(path.read_text("utf-8-sig"), type=ReferenceVoice)
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        raise ExportError(f"cannot read the voice {path}: {error}") from error
    return voice


def compute_mel_spectrogram(samples: Floats) -> Array:
    """Return log magnitudes in Slaney mel bands up to 8 kHz, as [frames, bands]."""
    padded = np.pad(samples, (WINDOW_SAMPLES - HOP_SAMPLES) // 2, "reflect")
    frames = sliding_window_view(padded, WINDOW_SAMPLES)[::HOP_SAMPLES] * np.hanning(WINDOW_SAMPLES + 1)[:-1]
    magnitudes = np.sqrt(np.abs(np.fft.rfft(frames)) ** 2 + 1e-9)
    filters = build_slaney_filters(MEL_BINS, WINDOW_SAMPLES, RATE_HZ)
    levels: Array = np.log(np.maximum(magnitudes @ filters.T, 1e-5))
    return levels


def _extract_reference_voice(path: Path, model_directory: Path, engine: Engine) -> ReferenceVoice:
    samples = read_audio(path, CLOCK_RATE_HZ)
    if not 1 <= (duration_s := len(samples) / CLOCK_RATE_HZ) <= MAX_VOICE_S:
        raise ExportError(
            f"{path} is {duration_s:.1f} s long; a reference recording must be 1 to {MAX_VOICE_S:g} s"
        )
    if missing := [
        filename for filename in (TOKENIZER_FILE, SPEAKER_FILE) if not (model_directory / filename).is_file()
    ]:
        raise ExportError(
            f"making a voice from {path} needs {model_directory / missing[0]}; "
            "or set `models.reference_voice` to a stored voice.json"
        )
    features = LogMel(TOKENIZER_MEL_BINS).compute(samples)[None]
    codes = _run_graph(
        engine, model_directory / TOKENIZER_FILE, features, np.array([features.shape[2]], np.int32)
    )
    bands = compute_kaldi_fbank(samples / np.float32(32768), MEL_BINS, POVEY_WINDOW)
    speaker = _run_graph(
        engine, model_directory / SPEAKER_FILE, (bands - bands.mean(axis=0)).astype(np.float32)[None]
    )
    mel = compute_mel_spectrogram(read_audio(path, RATE_HZ))
    aligned_mel = mel[np.arange(FRAMES_PER_CODE * len(codes)).clip(max=len(mel) - 1)]
    return ReferenceVoice(codes.tolist(), speaker.tolist(), aligned_mel.round(5).tolist())


def _run_graph(engine: Engine, path: Path, *inputs: Array) -> Array:
    names = (value.name for value in onnx.load(path, load_external_data=False).graph.input)
    return engine.load(path).run(dict(zip(names, inputs, strict=False)))[0].ravel()
