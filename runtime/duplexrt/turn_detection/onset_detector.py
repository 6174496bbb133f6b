"""Detects an energy onset during a pause, about 40 ms before the VAD reports speech."""

from collections import deque
from statistics import median

import numpy as np

from duplexrt.utils.arrays import BLOCK_SAMPLES, BLOCKS_PER_SECOND, Floats

MIN_RISE_RATIO = 10 ** (10 / 10)  # 10 dB above the median power of the pause.
MIN_SPEECH_RATIO = 10 ** (-30 / 10)  # 30 dB below the level of the speech before the pause.
SPEECH_LEVEL_PERCENTILE = 90


class EnergyOnsetDetector:
    """Monitors one pause. `speech` is the audio that preceded it."""

    def __init__(self, speech: Floats) -> None:
        blocks = speech[len(speech) % BLOCK_SAMPLES :].reshape(-1, BLOCK_SAMPLES)
        speech_power = float(np.percentile(np.square(blocks).mean(axis=1), SPEECH_LEVEL_PERCENTILE))
        self._min_power = MIN_SPEECH_RATIO * speech_power
        self._recent_powers: deque[float] = deque(maxlen=BLOCKS_PER_SECOND // 2)

    def detect_onset(self, block: Floats) -> bool:
        power = float(block @ block) / len(block)
        self._recent_powers.append(power)
        return power > max(self._min_power, MIN_RISE_RATIO * median(self._recent_powers))
