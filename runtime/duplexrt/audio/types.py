"""The audio types that cross package boundaries: microphone input and synthesized speech."""

from dataclasses import dataclass
from typing import NamedTuple

from duplexrt.utils.arrays import Floats


class InputBlock(NamedTuple):
    """A block of microphone audio after acoustic echo cancellation (AEC)."""

    samples: Floats
    is_echo: bool = False  # True if any speech in `samples` is the assistant's own.
    # Set at a double-talk onset: the audio just before `samples`, without residual echo suppression.
    restored_samples: Floats | None = None


@dataclass(frozen=True)
class WordTimestamp:
    """A word and the time of its midpoint, from the start of its chunk. The midpoint can be in a later chunk."""

    text: str
    midpoint_s: float


@dataclass(frozen=True)
class SpeechChunk:
    """A chunk of TTS output with word alignment."""

    samples: Floats
    rate_hz: int
    words: tuple[WordTimestamp, ...] = ()
