"""token2wav's HiFT vocoder: a harmonic source at the predicted pitch, which a neural filter shapes into speech."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from duplexrt.engines.protocols import Engine, Tensor, WindowShape
from duplexrt.models.gander.flow import MEL_BINS
from duplexrt.utils.arrays import Floats

PITCH_FILE = "pitch.onnx"
VOCODER_FILE = "vocoder.onnx"
RATE_HZ = 24_000
HOP_SAMPLES = 480
FFT_SAMPLES = 16
OVERLAP_FRAMES = 8
OVERLAP_SAMPLES = OVERLAP_FRAMES * HOP_SAMPLES
MAX_FRAMES = 64
MIN_VOICED_HZ = 10
AMPLITUDE = 0.1
VOICED_NOISE = 0.003


class HiftSpec(msgspec.Struct, frozen=True):
    harmonic_weights: list[float]
    source_bias: float


class Hift:
    def __init__(self, engine: Engine, model_directory: Path, spec: HiftSpec) -> None:
        self._spec = spec
        self._pitch_predictor = engine.load(model_directory / PITCH_FILE)
        self.graph = engine.load(model_directory / VOCODER_FILE)

    def generate_source(self, mel: Tensor, rng: np.random.Generator) -> Floats:
        """Return the excitation signal for `mel`, at RATE_HZ."""
        pitch_hz = np.abs(self._pitch_predictor.run({"mel": mel[None]})[0].ravel())
        weights = self._spec.harmonic_weights
        frame_centers = (np.arange(len(pitch_hz)) + 0.5) * HOP_SAMPLES - 0.5
        frame_cycles = np.cumsum(pitch_hz, dtype=np.float64) * HOP_SAMPLES / RATE_HZ
        cycles = np.interp(np.arange(len(pitch_hz) * HOP_SAMPLES), frame_centers, frame_cycles) % 1
        phases = np.outer(2 * np.pi * cycles, np.arange(1, len(weights) + 1)).astype(np.float32)
        noise = rng.standard_normal(phases.shape, np.float32)
        is_voiced = np.repeat(pitch_hz > MIN_VOICED_HZ, HOP_SAMPLES)[:, None]
        harmonics = np.where(
            is_voiced, AMPLITUDE * np.sin(phases) + VOICED_NOISE * noise, AMPLITUDE / 3 * noise
        )
        return np.asarray(np.tanh(np.einsum("sh,h", harmonics, weights) + self._spec.source_bias), np.float32)

    def build_inputs(self, mel: Tensor, source: Floats) -> dict[str, Tensor]:
        return {"mel": mel[None], "source": np.pad(source, FFT_SAMPLES // 2, "reflect")[None, None]}

    def decode(self, mel: Floats, source: Floats) -> Floats:
        return np.asarray(self.graph.run(self.build_inputs(mel, source))[0].ravel())


class HiftStream:
    """The vocoder state of one turn. Windows overlap by OVERLAP_FRAMES, and reuse the source in the overlap."""

    def __init__(self, model: Hift, rng: np.random.Generator) -> None:
        self._model, self._rng = model, rng
        shape = WindowShape(MEL_BINS, HOP_SAMPLES, 0, OVERLAP_FRAMES, OVERLAP_SAMPLES, MAX_FRAMES)
        self._windows = model.graph.kernels.create_overlap_decoder(shape)
        self._overlap_source = np.zeros(0, np.float32)

    def decode(self, mel: Floats, is_last: bool) -> Iterator[Floats]:
        model, windows, new_frames = self._model, self._windows, mel.shape[1]
        windows.push(mel)
        if is_last:
            windows.finish()
            new_frames = MAX_FRAMES
        elif not len(self._overlap_source):
            new_frames -= OVERLAP_FRAMES  # The first window holds back its end as look-ahead.
        while (window := windows.next_window(new_frames)) is not None:
            source = model.generate_source(window, self._rng)
            source[: len(self._overlap_source)] = self._overlap_source
            self._overlap_source = source[-OVERLAP_SAMPLES:]
            yield windows.emit(model.graph.run_on_device(model.build_inputs(window, source))[0].ravel())
