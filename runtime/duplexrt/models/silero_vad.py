"""Voice activity detection (VAD) with Silero."""

from pathlib import Path

import numpy as np

from duplexrt.engines.protocols import Engine
from duplexrt.utils.arrays import Floats

GRAPH_FILE = "vad.onnx"
FRAME_SAMPLES = 512
LOOK_BACK_SAMPLES = 64
STATE_SHAPE = (1, 1, 128)
WINDOW_SAMPLES = LOOK_BACK_SAMPLES + FRAME_SAMPLES


class SileroVad:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.graph = engine.load(model_directory / GRAPH_FILE, single_threaded=True)


class VadStream:
    """The LSTM state of one audio stream."""

    def __init__(self, model: SileroVad) -> None:
        self._graph = model.graph
        self._hidden_state = self._cell_state = np.zeros(STATE_SHAPE, np.float32)

    def predict_speech(self, window: Floats) -> float:
        """Return the speech probability of the next frame. `window` is that frame, preceded by its look-back."""
        probabilities, self._hidden_state, self._cell_state = self._graph.run(
            {"input": window[None], "h": self._hidden_state, "c": self._cell_state}
        )
        return float(probabilities[0])
