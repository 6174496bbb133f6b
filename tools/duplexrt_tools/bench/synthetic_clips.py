"""Synthesized clips, for a run with no clip directory. TTS speech is easy to recognize, so results are optimistic."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from duplexrt import Config
from duplexrt.duplex.reply_player import AUDIBLE_AMPLITUDE
from duplexrt_tools.bench.clips import MANIFEST_FILE, Clip, read_clips
from duplexrt_tools.conversation_runner import RATE_HZ
from duplexrt_tools.recording import write_wav
from duplexrt_tools.synthetic_user import synthesize_user_speech

PAUSE_S = 0.6  # at each " | " in a text
LEAD_S = 0.4
TAIL_S = 1.2
TEXTS = {
    "complete": (
        "What is the capital of Italy?",
        "Could you tell me | how far away the moon is?",
        "I have been thinking about getting a dog, but I live in a small flat. Which breed would suit me?",
        "Why is the sky blue?",
        "Hello. | How are you today?",
        "Tell me something about the | history of tea.",
        "Who wrote Pride and Prejudice?",
        "My sister is visiting next week and | I need an idea for dinner.",
        "How do bees make honey?",
        "What is a good name for a | black cat?",
        "Can you tell me a joke?",
        "Thank you, that is all for today.",
    ),
    "acknowledgement": ("Okay.", "Yeah.", "Right.", "I see."),
    "command": ("Stop",),
}


@contextmanager
def open_clips(directory: Path | None, config: Config) -> Iterator[list[Clip]]:
    """Yield the clips in `directory` or, if it is None, synthesized clips in a temporary directory."""
    if directory:
        yield read_clips(directory)
        return
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_synthetic_clips(Path(temporary_directory), TEXTS, config)
        yield read_clips(Path(temporary_directory))


def write_synthetic_clips(
    directory: Path, texts_by_label: Mapping[str, Sequence[str]], config: Config
) -> None:
    """Write a WAV file for each text, and their manifest, to `directory`."""
    labelled_texts = [(label, text) for label, texts in texts_by_label.items() for text in texts]
    phrases = [phrase for _, text in labelled_texts for phrase in text.split(" | ")]
    utterances = iter(synthesize_user_speech(config, phrases))
    clips = []
    for index, (label, text) in enumerate(labelled_texts, 1):
        audio, pauses = np.zeros(round(LEAD_S * RATE_HZ), np.float32), []
        for samples in islice(utterances, len(text.split(" | "))):
            first, last = np.flatnonzero(np.abs(samples) >= AUDIBLE_AMPLITUDE)[[0, -1]]
            audio = np.pad(np.concatenate([audio, samples[first:last]]), (0, round(PAUSE_S * RATE_HZ)))
            pauses.append((round(len(audio) / RATE_HZ - PAUSE_S, 3), round(len(audio) / RATE_HZ, 3)))
        file_name, end_s = f"synthetic-{index}.wav", pauses.pop()[0]
        write_wav(directory / file_name, np.pad(audio, (0, round(TAIL_S * RATE_HZ))), RATE_HZ)
        clips.append(Clip(file_name, label, text=text, speech_start=LEAD_S, speech_end=end_s, pauses=pauses))
    (directory / MANIFEST_FILE).write_bytes(msgspec.json.Encoder().encode_lines(clips))
