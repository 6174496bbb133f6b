"""The signals that a Listener sends to the state machine. They are immutable data.

Timestamps are sample counts on the conversation clock.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from duplexrt.text.words import join_words
from duplexrt.utils.arrays import Floats, ms_to_samples
from duplexrt.video.frames import Frame

MAX_TURN_CHARACTERS = 20_000
MAX_TURN_SAMPLES = ms_to_samples(30_000)


@dataclass(frozen=True)
class Turn:
    """One user turn: its transcript, its audio and the video frames that were captured during it."""

    text: str
    # For Responders that take audio input. Empty for a typed turn.
    samples: Floats = field(default_factory=lambda: np.zeros(0, np.float32), compare=False, repr=False)
    is_low_confidence: bool = False  # The ASR confidence of `text` is low.
    frames: tuple[Frame, ...] = field(default=(), compare=False)

    def concatenate(self, continuation: "Turn") -> "Turn":
        """Return this turn followed by `continuation`, truncated from the start to the maximum length."""
        return Turn(
            join_words([self.text, continuation.text])[-MAX_TURN_CHARACTERS:],
            np.concatenate([self.samples, continuation.samples])[-MAX_TURN_SAMPLES:],
            self.is_low_confidence or continuation.is_low_confidence,
        )


class UtteranceType(Enum):
    """The effect of an utterance on a reply that is playing."""

    BACKCHANNEL = auto()  # No effect.
    LOW_CONFIDENCE = auto()  # Counts only as the continuation of a prematurely endpointed turn.
    FRAGMENT = auto()  # Too short to stand alone, so it continues the turn that is being answered.
    COMPLETE = auto()  # Ends the reply and starts a new turn.


@dataclass(frozen=True)
class SpeechStarted:
    """The user started speaking, or resumed after a pause."""


@dataclass(frozen=True)
class InterimTranscript:
    """The transcript of the open turn so far, while the user is speaking."""

    text: str
    is_barge_in: bool = False  # `text` is too long to be a backchannel.


@dataclass(frozen=True)
class SpeechPaused:
    """The user stopped speaking. An EndpointPrediction follows, unless speech resumes first."""

    turn: Turn
    speech_end_samples: int
    utterance_type: UtteranceType = UtteranceType.COMPLETE


@dataclass(frozen=True)
class EndpointPrediction:
    """The Listener's estimate of whether the current pause ends the turn."""

    end_of_turn_probability: float
    # From the end of speech. Overrides the delay that the probability gives.
    delay_samples: int | None = None


@dataclass(frozen=True)
class EnergyOnset:
    """Input energy rose during a pause, before the VAD reported speech. Delays the endpoint by up to 150 ms."""


@dataclass(frozen=True)
class BackchannelDetected:
    """The Listener classified a backchannel acoustically. It opens no turn."""


@dataclass(frozen=True)
class GuidanceText:
    """The ASR text that a streaming turn-state model received for its latest step."""

    new_text: str
    recent_text: str


@dataclass(frozen=True)
class StopCommandDetected:
    """The user said a stop command. Sent as soon as it is recognized, and at most once for each turn."""


@dataclass(frozen=True)
class ModelInterrupted:
    """A full-duplex model decided to stop speaking."""


@dataclass(frozen=True)
class UnpromptedReply:
    """A full-duplex model has a reply that answers no turn.

    If the state machine accepts it, the supervisor passes `reply_id` to `Responder.generate_unprompted_reply`.
    """

    reply_id: int
    is_backchannel: bool  # It plays while the user keeps the turn.


ListenerSignal = (
    SpeechStarted
    | InterimTranscript
    | SpeechPaused
    | EndpointPrediction
    | EnergyOnset
    | StopCommandDetected
    | BackchannelDetected
    | GuidanceText
    | ModelInterrupted
    | UnpromptedReply
)
SignalCallback = Callable[[ListenerSignal], None]
