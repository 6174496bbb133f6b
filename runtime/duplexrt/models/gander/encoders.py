"""Gander's encoders. One second of audio becomes 10 thinker embeddings, and an image becomes 64."""

import math

import msgspec
import numpy as np

from duplexrt._kernels import AudioHistory, LogMel
from duplexrt.engines.protocols import DecoderSpec, Graph
from duplexrt.models.decoder import run_cached_graph
from duplexrt.models.siglip import ImagePreprocessing, extract_patches
from duplexrt.utils.arrays import CLOCK_RATE_HZ, Array, Floats

AUDIO_ENCODER_FILE = "hearing.onnx"
VISION_ENCODER_FILE = "sight.onnx"
UNIT_SAMPLES = CLOCK_RATE_HZ
UNIT_POSITIONS = 50
UNIT_FRAMES = 104  # Two frames of context on each side replace the convolutions' state.
HOP_SAMPLES = 160
# Upstream computes each unit's features from a zero-prefixed buffer, and drops its first 10 s when it reaches 30 s.
LEADING_ZERO_SAMPLES = 560
DEFERRED_SAMPLES = 80
BUFFER_UNITS = 30
DROPPED_UNITS = 10
UNCLAMPED_UNITS = 4  # The dynamic range of the first units' features is not limited.
MAX_ASPECT_RATIO = 4


class AudioEncoderSpec(msgspec.Struct, frozen=True):
    cache: DecoderSpec
    mel_bins: int


class VisionEncoderSpec(msgspec.Struct, frozen=True):
    scaling: ImagePreprocessing
    side_pixels: int  # The side of a square image. Other aspect ratios are resized to the same area.
    side_positions: int = msgspec.field(name="side_places")  # The side of the position embedding grid.


class UnitFeatureExtractor:
    def __init__(self, mel_bins: int) -> None:
        self._log_mel = LogMel(mel_bins)
        self._history = AudioHistory((BUFFER_UNITS + 1) * UNIT_SAMPLES)
        self._history.append(np.zeros(LEADING_ZERO_SAMPLES, np.float32))
        self._unit_index = self._first_unit_index = 0

    def extract_features(self, samples: Floats) -> dict[str, Array]:
        """Append one unit of `samples`, and return the audio encoder's inputs for it."""
        self._history.append(samples)
        if self._unit_index + 1 - self._first_unit_index >= BUFFER_UNITS:
            self._first_unit_index += DROPPED_UNITS
        start = self._first_unit_index * UNIT_SAMPLES
        buffer = self._history.read_window(start, self._history.end_sample - DEFERRED_SAMPLES - start)
        mel = self._log_mel.compute(buffer, depth=math.inf if self._unit_index < UNCLAMPED_UNITS else 8)
        unit_mel, frame_mask = mel[:, -1 - UNIT_FRAMES : -1], np.ones(UNIT_FRAMES - 2, np.float32)
        if self._unit_index == 0:
            frame_mask[0] = 0  # At the start of the stream, both convolutions are zero-padded.
        self._unit_index += 1
        padded_mel = np.pad(unit_mel, [(0, 0), (UNIT_FRAMES - unit_mel.shape[1], 0)])
        return {"mel": padded_mel[None], "begun": frame_mask}


class AudioEncoderStream:
    def __init__(self, graph: Graph, spec: AudioEncoderSpec) -> None:
        self._spec = spec
        self.graph = graph.bind_cache(spec.cache, spec.cache.max_positions)
        self.reset()

    def reset(self) -> None:
        self._feature_extractor = UnitFeatureExtractor(self._spec.mel_bins)
        self.graph.window.clear()

    def encode(self, samples: Floats) -> Floats:
        """Return the embeddings of one unit of `samples`. As upstream, a full KV cache is cleared."""
        if self.graph.window.length + UNIT_FRAMES // 2 >= self._spec.cache.max_positions:
            self.graph.window.clear()
        inputs = self._feature_extractor.extract_features(samples)
        embeddings: Floats = run_cached_graph(self.graph, inputs, UNIT_POSITIONS)[0][0]
        return embeddings


def build_image_inputs(spec: VisionEncoderSpec, image: Array) -> dict[str, Array]:
    aspect_ratio = min(max(image.shape[1] / image.shape[0], 1 / MAX_ASPECT_RATIO), MAX_ASPECT_RATIO)
    height = int(spec.side_pixels / aspect_ratio**0.5)
    grid_shape = tuple(
        round(side / spec.scaling.patch_pixels) for side in (height, int(height * aspect_ratio))
    )
    rows, columns = np.indices(grid_shape).reshape(2, -1)
    side = spec.side_positions
    position_ids = side * rows // grid_shape[0] * side + side * columns // grid_shape[1]
    return {
        "patches": extract_patches(spec.scaling, image, grid_shape)[None],
        "places": position_ids[None],
        "columns_and_rows": np.column_stack([columns, rows])[None],
    }
