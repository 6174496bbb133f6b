"""token2wav's flow-matching model, which turns speech codes into mel frames in the voice of a reference."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from duplexrt.engines.protocols import DecoderSpec, Engine, Graph
from duplexrt.models.decoder import run_cached_graph
from duplexrt.utils.arrays import Array, Floats
from duplexrt.utils.steps import Steps, run_to_completion

CODE_ENCODER_FILE = "flow_codes.onnx"
FRAME_ENCODER_FILE = "flow_frames.onnx"
STEP_FILE = "flow_step.onnx"
CODES_FILE = "flow_codes.npy"
VOICE_FILE = "voice.json"
MEL_BINS = 80
FRAMES_PER_CODE = 2
CHUNK_CODES = 25
LOOK_AHEAD_CODES = 3
SILENCE_CODE = 4218
SOLVER_STEP_COUNT = 10
MAX_VOICE_FRAMES = 850
RECENT_FRAMES = 100  # A KV cache is trimmed to this many frames more than the reference voice has.
SPARE_FRAMES = RECENT_FRAMES + FRAMES_PER_CODE * (CHUNK_CODES + LOOK_AHEAD_CODES)


class ReferenceVoice(msgspec.Struct, frozen=True):
    codes: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1, max_length=MAX_VOICE_FRAMES // 2)]
    speaker: list[float]
    mel: list[Annotated[list[float], Meta(min_length=MEL_BINS, max_length=MEL_BINS)]]

    def __post_init__(self) -> None:
        if len(self.mel) != FRAMES_PER_CODE * len(self.codes):
            raise ValueError(
                f"`mel` has {len(self.mel)} frames, but needs {FRAMES_PER_CODE} for each of {len(self.codes)} codes"
            )


class FlowStageSpec(msgspec.Struct, frozen=True):
    cache: DecoderSpec
    conv_state_shape: tuple[int, int] = msgspec.field(name="carried_shape")


class FlowSpec(msgspec.Struct, frozen=True):
    codes: FlowStageSpec
    frames: FlowStageSpec
    step: FlowStageSpec
    speaker: list[float]


def make_initial_noise(frame_count: int) -> Floats:
    return np.random.default_rng(0).standard_normal((frame_count, MEL_BINS), np.float32)


class Flow:
    def __init__(self, engine: Engine, model_directory: Path, spec: FlowSpec) -> None:
        self.spec = spec
        self.graphs = [
            engine.load(model_directory / file) for file in (CODE_ENCODER_FILE, FRAME_ENCODER_FILE, STEP_FILE)
        ]
        self.code_embeddings = np.load(model_directory / CODES_FILE, mmap_mode="r")
        voice = msgspec.json.decode((model_directory / VOICE_FILE).read_bytes(), type=ReferenceVoice)
        self.voice_frames = len(voice.mel)
        self.noise = make_initial_noise(self.voice_frames + SPARE_FRAMES)
        # This stream is prefilled with the reference voice, and every turn starts from a copy of its state.
        self.primed_stream = FlowStream(self, spare_frames=0)
        codes = voice.codes + [SILENCE_CODE] * LOOK_AHEAD_CODES
        run_to_completion(
            self.primed_stream.generate_mel(codes, reference_mel=np.array(voice.mel, np.float32))
        )


class _FlowStage:
    """One graph with its KV cache and convolution state."""

    def __init__(self, graph: Graph, spec: FlowStageSpec, capacity: int) -> None:
        self.graph = graph.bind_cache(spec.cache, max(capacity, 16))
        self.window = self.graph.window
        self.conv_state = np.zeros(spec.conv_state_shape, np.float32)

    def run(self, inputs: Mapping[str, Array], position_count: int) -> Floats:
        inputs = {**inputs, "carried": self.conv_state}
        output, self.conv_state = run_cached_graph(self.graph, inputs, position_count)
        self.window.pin_prefix()
        return np.asarray(output)

    def trim_cache(self, start: int, max_length: int) -> None:
        """Remove positions from `start` onward until the KV cache has at most `max_length`."""
        if (excess_count := self.window.length - max_length) > 0:
            self.window.splice(start, excess_count, 0)

    def copy_state(self, source: "_FlowStage") -> None:
        self.window.splice(0, self.window.length, source.window.length)
        self.window.write(source.graph.cache, source.window.length, 0)
        self.conv_state = source.conv_state


class FlowStream:
    def __init__(self, model: Flow, spare_frames: int = SPARE_FRAMES) -> None:
        self._model, spec, capacity = model, model.spec, model.voice_frames + spare_frames
        code_graph, frame_graph, step_graph = model.graphs
        self._code_encoder = _FlowStage(code_graph, spec.codes, capacity // FRAMES_PER_CODE)
        self._frame_encoder = _FlowStage(frame_graph, spec.frames, capacity)
        self._solver_steps = [_FlowStage(step_graph, spec.step, capacity) for _ in range(SOLVER_STEP_COUNT)]
        self.stages = [self._code_encoder, self._frame_encoder, *self._solver_steps]

    def reset(self) -> None:
        for stage, primed_stage in zip(self.stages, self._model.primed_stream.stages, strict=True):
            stage.copy_state(primed_stage)

    def generate_mel(
        self, codes: Sequence[int], is_last: bool = False, reference_mel: Floats | None = None
    ) -> Steps[Floats]:
        """Return [bins, frames]. Unless `is_last`, the final LOOK_AHEAD_CODES of `codes` are only look-ahead."""
        model = self._model
        padded_codes = list(codes)
        if is_last:
            padded_codes += [0] * LOOK_AHEAD_CODES
        code_count = len(padded_codes) - LOOK_AHEAD_CODES
        code_mask = (np.arange(len(padded_codes)) < len(codes)).astype(np.float32)[None, :, None]
        code_inputs = {"rows": model.code_embeddings[padded_codes][None], "present": code_mask}
        hidden_states = self._code_encoder.run(code_inputs, code_count)
        frame_count = FRAMES_PER_CODE * code_count
        conditioning = np.zeros((1, frame_count, 3, MEL_BINS), np.float32)
        conditioning[:, :, 0] = self._frame_encoder.run({"rows": hidden_states}, frame_count)
        conditioning[:, :, 1] = model.spec.speaker
        if reference_mel is not None:
            conditioning[:, :, 2] = reference_mel
        mel = model.noise[None, self._solver_steps[0].window.length :][:, :frame_count]
        # Upstream stores these KV caches newest first, but trims them as if oldest first. Here they are mirrored.
        inputs: dict[str, Array] = {
            "guide": conditioning.reshape(1, frame_count, -1),
            "backwards": np.arange(frame_count)[::-1].copy(),
        }
        max_frames = model.voice_frames + RECENT_FRAMES
        for index, solver_step in enumerate(self._solver_steps):
            yield
            mel = solver_step.run(inputs | {"noisy": mel, "step": np.array([index])}, frame_count)
            solver_step.trim_cache(RECENT_FRAMES, max_frames)
        self._frame_encoder.trim_cache(model.voice_frames, max_frames)
        self._code_encoder.trim_cache(max_frames // FRAMES_PER_CODE, max_frames // FRAMES_PER_CODE)
        return np.ascontiguousarray(mel[0].T)
