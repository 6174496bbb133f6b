"""TTS with Piper: the acoustic model turns a clause into latent frames, and the vocoder runs window by window."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from duplexrt.audio.types import SpeechChunk, WordTimestamp
from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import Engine, Graph, WindowShape
from duplexrt.text.normalization import normalize_words
from duplexrt.text.phonemizer import Phonemizer
from duplexrt.text.words import join_words, split_words
from duplexrt.utils.arrays import Array, Floats

ACOUSTIC_FILE = "acoustic.onnx"
VOCODER_FILE = "vocoder.onnx"
# A short first window lowers the latency, and longer later ones lower the cost of the overlap.
FIRST_WINDOW_FRAMES = 24
WINDOW_FRAMES = 64
# For each acoustic pass. Normalized numbers can make a clause much longer than its text.
MAX_PHONEME_WORDS = 40
SILENCE_LEVEL = 0.004
ONSET_MARGIN_S = 0.002
PAD, BEGIN, END = "_", "^", "$"


class PiperSpec(msgspec.Struct, frozen=True):
    language: str
    espeak_voice: str
    rate_hz: int
    phoneme_ids: dict[str, list[int]]
    scales: tuple[float, float, float]  # The noise, length and duration noise scales.
    channels: int
    hop_samples: int
    context_frames: int  # On each side of a vocoder window.

    def make_deterministic(self) -> "PiperSpec":
        """Return a copy without noise, which always synthesizes the same audio for a text."""
        return msgspec.structs.replace(self, scales=(0.0, 1.0, 0.0))


class Piper:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, PiperSpec)
        self.phonemizer = Phonemizer(self.spec.espeak_voice)
        self.acoustic = engine.load(model_directory / ACOUSTIC_FILE)
        self.vocoder = engine.load(model_directory / VOCODER_FILE)

    def synthesize_stream(self, clause: str) -> Iterator[SpeechChunk | None]:
        """Yield the audio of `clause` in chunks, and None after each step that produces no audio."""
        spec = self.spec
        normalized_words = normalize_words(clause, spec.language)
        phoneme_words = self.phonemizer.phonemize_words(join_words(normalized_words))
        if not phoneme_words:
            return
        latents, boundaries_s = [], [0.0]
        for start in range(0, len(phoneme_words), MAX_PHONEME_WORDS):
            inputs, word_ends = build_acoustic_inputs(spec, phoneme_words[start : start + MAX_PHONEME_WORDS])
            latent, frames_per_id = self.acoustic.run(inputs)
            latents.append(latent[0])
            word_ends_s = np.cumsum(frames_per_id)[word_ends] * spec.hop_samples / spec.rate_hz
            boundaries_s.extend(boundaries_s[-1] + word_ends_s)
            yield None
        windows = run_vocoder(self.vocoder, spec, np.concatenate(latents, axis=1))
        first_window = next(windows)
        # The model's leading silence would add to the response latency, so it is trimmed.
        first_audible_index = int((np.abs(first_window) > SILENCE_LEVEL).argmax())
        onset_index = max(first_audible_index - round(ONSET_MARGIN_S * spec.rate_hz), 0)
        boundaries_s = [boundary_s - onset_index / spec.rate_hz for boundary_s in boundaries_s]
        timestamps = self._align_words(split_words(clause), normalized_words, boundaries_s)
        yield SpeechChunk(first_window[onset_index:], spec.rate_hz, timestamps)
        for samples in windows:
            yield SpeechChunk(samples, spec.rate_hz)

    def synthesize(self, text: str) -> Floats:
        """Return `text` as one utterance, at `spec.rate_hz`."""
        chunks = (chunk.samples for chunk in self.synthesize_stream(text) if chunk)
        return np.concatenate([np.zeros(0, np.float32), *chunks])

    def _align_words(
        self, written_words: list[str], normalized_words: list[str], boundaries_s: list[float]
    ) -> tuple[WordTimestamp, ...]:
        # eSpeak merges and splits words, so each word is weighted by the number it produces in isolation.
        counts = np.array([len(self.phonemizer.phonemize_words(word)) for word in normalized_words])
        relative_midpoints = (np.cumsum(counts) - counts / 2) / max(counts.sum(), 1)
        midpoints_s = np.interp(relative_midpoints, np.linspace(0, 1, len(boundaries_s)), boundaries_s)
        return tuple(map(WordTimestamp, written_words, midpoints_s.tolist()))


def build_acoustic_inputs(spec: PiperSpec, phoneme_words: list[str]) -> tuple[dict[str, Array], list[int]]:
    """Return the acoustic graph's inputs, and the index of the last phoneme ID of each word."""
    ids_by_symbol = spec.phoneme_ids
    ids, word_ends = ids_by_symbol[BEGIN] + ids_by_symbol[PAD], []
    for index, word in enumerate(phoneme_words):
        for symbol in f" {word}" if index else word:
            if symbol in ids_by_symbol:
                ids += ids_by_symbol[symbol] + ids_by_symbol[PAD]
        word_ends.append(len(ids) - 1)
    ids += ids_by_symbol[END]
    word_ends[-1] = len(ids) - 1
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array(spec.scales, np.float32),
    }
    return inputs, word_ends


def run_vocoder(vocoder: Graph, spec: PiperSpec, latent: Floats) -> Iterator[Floats]:
    context = spec.context_frames
    shape = WindowShape(spec.channels, spec.hop_samples, context, context, 0, latent.shape[1] + 2 * context)
    windows = vocoder.kernels.create_overlap_decoder(shape)
    windows.push(latent)
    windows.finish()
    frame_count = FIRST_WINDOW_FRAMES
    while (window := windows.next_window(frame_count)) is not None:
        yield windows.emit(vocoder.run_on_device({"latent": window[None]})[0].ravel())
        frame_count = WINDOW_FRAMES
