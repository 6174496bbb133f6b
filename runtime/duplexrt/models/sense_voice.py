"""SenseVoice-Small: an encoder over Kaldi filterbank features. With its CTC head, it is an ASR model."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from duplexrt.bundles.manifest import read_spec
from duplexrt.engines.protocols import Engine
from duplexrt.models.asr import AsrResult, get_language_prompt
from duplexrt.models.mel import compute_kaldi_fbank
from duplexrt.utils.arrays import Floats, log_softmax
from duplexrt.utils.steps import Steps, wrap_as_step

GRAPH_FILE = "sense_voice.onnx"


class SenseVoiceSpec(msgspec.Struct):
    mel_bins: int
    stacked_frames: int
    stride_frames: int
    shift: list[float]
    scale: list[float]
    # Only for ASR: the query embeddings that precede the features, by language, and the text of each token.
    queries: dict[str, list[list[float]]] = {}
    pieces: list[str] = []


class SenseVoice:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.spec = read_spec(model_directory, SenseVoiceSpec)
        self.graph = engine.load(model_directory / GRAPH_FILE)

    def encode(self, samples: Floats, queries: Floats | None = None) -> Floats:
        """Return one vector for each 60 ms: hidden states, or CTC logits if the graph has the ASR head."""
        features = extract_features(self.spec, samples)
        if queries is not None:
            features = np.vstack([queries, features])
        outputs: Floats = self.graph.run({"features": features[None]})[0][0]
        return outputs


class SenseVoiceStream:
    def __init__(self, model: SenseVoice, language: str) -> None:
        self._model = model
        self._queries = np.array(get_language_prompt(model.spec.queries, language), np.float32)

    def transcribe_steps(self, samples: Floats, draft_tokens: Sequence[int] = ()) -> Steps[AsrResult]:
        """CTC decoding takes a single pass, so `draft_tokens` is not used."""
        return wrap_as_step(lambda: self._transcribe_audio(samples))

    def _transcribe_audio(self, samples: Floats) -> AsrResult:
        logits, pieces = self._model.encode(samples, self._queries), self._model.spec.pieces
        tokens = logits.argmax(axis=1)
        indices = [index for index in np.flatnonzero(np.diff(tokens, prepend=-1)) if pieces[tokens[index]]]
        text = "".join(pieces[token] for token in tokens[indices]).strip()
        if not any(map(str.isalnum, text)):
            return AsrResult()
        return AsrResult(text, first_log_probability=float(log_softmax(logits[indices[0]]).max()))


def extract_features(spec: SenseVoiceSpec, samples: Floats) -> Floats:
    """Stack and subsample the filterbank frames, then apply mean and variance normalization."""
    frames = compute_kaldi_fbank(samples, spec.mel_bins)
    offsets = np.arange(spec.stacked_frames) - (spec.stacked_frames - 1) // 2
    indices = (np.arange(0, len(frames), spec.stride_frames)[:, None] + offsets).clip(0, len(frames) - 1)
    stacked = frames[indices].reshape(len(indices), -1)
    features: Floats = ((stacked + spec.shift) * spec.scale).astype(np.float32)
    return features
