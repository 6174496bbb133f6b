"""Array types, clock conversions and numeric helpers that every package shares."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]

# The sample rate of the Listeners' input and of the conversation clock.
CLOCK_RATE_HZ = 16_000
BLOCKS_PER_SECOND = 100
BLOCK_SAMPLES = CLOCK_RATE_HZ // BLOCKS_PER_SECOND


def ms_to_samples(milliseconds: float) -> int:
    return round(milliseconds * CLOCK_RATE_HZ / 1000)


def samples_to_seconds(samples: int) -> float:
    return round(samples / CLOCK_RATE_HZ, 3)


def to_floats(samples: Array) -> Floats:
    return (samples / 32768 if samples.dtype == np.int16 else samples).astype(np.float32, copy=False)


def to_int16(samples: Floats) -> NDArray[np.int16]:
    return np.rint(np.clip(samples, -1, 1) * 32767).astype(np.int16)


def compute_clamped_logit(probability: float, max_probability: float) -> float:
    """Return the logit of `probability`, clamped to [1 - max_probability, max_probability]."""
    clamped = min(max(probability, 1 - max_probability), max_probability)
    return math.log(clamped / (1 - clamped))


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    result: Floats = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result
