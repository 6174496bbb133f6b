"""The interface that every ASR model implements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar, runtime_checkable

from duplexrt.errors import ConfigError
from duplexrt.utils.arrays import Floats
from duplexrt.utils.steps import Steps

PromptT = TypeVar("PromptT")


@dataclass(frozen=True)
class AsrResult:
    text: str = ""
    tokens: tuple[int, ...] = ()
    no_speech_probability: float = 0.0
    first_log_probability: float = 0.0
    alternatives: tuple[str, ...] = ()  # The probable first tokens, including the chosen one.


@dataclass(frozen=True)
class AsrHints:
    """What the application expects to hear. It is false if there is nothing to bias ASR toward."""

    phrases: tuple[str, ...] = ()  # May occur anywhere in a turn. The most important come first.
    expected_answers: tuple[str, ...] = ()  # To the open question, such as ("yes", "no").
    is_number_expected: bool = False

    def __bool__(self) -> bool:
        return bool(self.phrases or self.expected_answers or self.is_number_expected)


@dataclass
class AsrHintSource:
    """Combines a conversation's configured phrases with the hints of its tools and its open question."""

    configured_phrases: tuple[str, ...] = ()
    get_dialogue_hints: Callable[[], AsrHints] = AsrHints  # Runs on the supervisor thread for each ASR pass.

    def get_hints(self) -> AsrHints:
        hints = self.get_dialogue_hints()
        phrases = (" ".join(phrase.split()) for phrase in (*self.configured_phrases, *hints.phrases))
        return replace(hints, phrases=tuple(dict.fromkeys(filter(None, phrases))))


class AsrStream(Protocol):
    """The ASR state of one conversation. It transcribes one utterance at a time."""

    def transcribe_steps(self, samples: Floats, draft_tokens: Sequence[int] = ()) -> Steps[AsrResult]:
        """Transcribe `samples`. `draft_tokens`, from an earlier pass over the utterance, may speed up decoding."""


@runtime_checkable
class BiasedAsrStream(Protocol):
    """An AsrStream that supports contextual biasing."""

    def transcribe_with_hints(
        self, samples: Floats, draft_tokens: Sequence[int], hints: AsrHints
    ) -> Steps[AsrResult]:
        """As `transcribe_steps`, but prefer the phrases of `hints` where the audio supports them."""


def get_language_prompt(prompts: Mapping[str, PromptT], language: str) -> PromptT:
    if language not in prompts:
        supported = ", ".join(sorted(prompts))
        raise ConfigError(
            f"the ASR model does not support the language `{language}`; it supports {supported}"
        )
    return prompts[language]
