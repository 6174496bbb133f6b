"""The decoder of the Mimi codec. Each frame of codes becomes 80 ms of audio."""

from pathlib import Path

import msgspec
import numpy as np

from duplexrt._kernels import OverlapDecoder
from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import DecoderSpec, Engine
from duplexrt.models.decoder import run_cached_graph
from duplexrt.utils.arrays import Array, Floats

GRAPH_FILE = "mimi.onnx"
LATENTS_FILE = "latents.npy"
MAX_STEP_FRAMES = 16
CHUNK_FRAMES = 4
POSITIONS_PER_FRAME = 2


class MimiSpec(msgspec.Struct, frozen=True):
    # The KV cache is much longer than the attention window, so eviction is rare and does not change the output.
    decoder: DecoderSpec
    rate_hz: int
    hop_samples: int
    conv_state_size: int = msgspec.field(name="carried_floats")


class Mimi:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, MimiSpec)
        self.graph = engine.load(model_directory / GRAPH_FILE)
        self._codebook_latents = np.load(model_directory / LATENTS_FILE)
        self.width: int = self._codebook_latents.shape[2]

    def embed_codes(self, frames: Array) -> Floats:
        """Return the latent of each frame of codes. `frames` is [frames, codebooks]."""
        latents: Floats = self._codebook_latents[np.arange(frames.shape[1]), frames].sum(axis=1)
        return latents


class MimiStream:
    """Stateful decoding, whose output does not depend on how the frames are chunked."""

    def __init__(self, model: Mimi) -> None:
        self._model = model
        self._graph = model.graph.bind_cache(model.spec.decoder, model.spec.decoder.max_positions)
        self.reset()

    def reset(self) -> None:
        self._graph.window.clear()
        self._conv_state = np.zeros((1, self._model.spec.conv_state_size), np.float32)

    def decode(self, frames: Array) -> Floats:
        return self.decode_latent(self._model.embed_codes(frames))

    def decode_latent(self, latents: Floats) -> Floats:
        window, audio_chunks = self._graph.window, []
        for start in range(0, len(latents), MAX_STEP_FRAMES):
            step_latents = latents[None, start : start + MAX_STEP_FRAMES]
            inputs = {"latent": np.ascontiguousarray(step_latents), "carried": self._conv_state}
            position_count = POSITIONS_PER_FRAME * step_latents.shape[1]
            samples, self._conv_state = run_cached_graph(self._graph, inputs, position_count)
            audio_chunks.append(samples.ravel())
            if window.length - window.closed_length >= 4 * MAX_STEP_FRAMES:
                window.close_unit()
        return np.concatenate(audio_chunks).clip(-1, 1)


class MimiOverlapStream:
    """Upstream's stateless decoding: each chunk follows `overlap_frames` earlier frames, whose audio is dropped."""

    def __init__(self, model: Mimi, overlap_frames: int) -> None:
        self._model = model
        self._stream = MimiStream(model)
        self._windows = OverlapDecoder(
            model.width, model.spec.hop_samples, overlap_frames, 0, 0, 4 * CHUNK_FRAMES
        )

    def reset(self) -> None:
        self._windows.reset()

    def decode(self, frames: Array) -> Floats:
        """Decode at most CHUNK_FRAMES frames."""
        self._windows.push(np.ascontiguousarray(self._model.embed_codes(frames).T))
        window = self._windows.next_window(len(frames))
        assert window is not None  # A window needs no look-ahead, so it is always ready.
        self._stream.reset()
        return self._windows.emit(self._stream.decode_latent(window.T))
