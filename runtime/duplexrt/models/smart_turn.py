"""Smart Turn v3, an acoustic endpointing model over the last 8 s of a turn."""

from pathlib import Path

import numpy as np

from duplexrt.engines.protocols import Engine
from duplexrt.utils.arrays import Floats, ms_to_samples

GRAPH_FILE = "turn.onnx"
WINDOW_SAMPLES = ms_to_samples(8000)
MEL_BINS = 80
FEATURES_SHAPE = (1, MEL_BINS, 800)


class SmartTurn:
    def __init__(self, engine: Engine, model_directory: Path) -> None:
        self.graph = engine.load(model_directory / GRAPH_FILE)
        self._log_mel = self.graph.kernels.create_log_mel(MEL_BINS)

    def predict_end_of_turn(self, samples: Floats) -> float:
        """Return the probability that `samples`, which end shortly after the start of a pause, are a complete turn."""
        tail = samples[-WINDOW_SAMPLES:]
        window = np.pad(tail, (WINDOW_SAMPLES - len(tail), 0))
        window = (window - window.mean()) / np.sqrt(window.var() + np.float32(1e-7))
        return float(self.graph.run({"input_features": self._log_mel.compute(window)[None]})[0].item())
