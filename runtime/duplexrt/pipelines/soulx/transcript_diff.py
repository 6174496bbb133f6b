"""Diffs successive ASR transcripts into the new text of each chunk, and a correction of the previous chunk's.

Text is compared in units: Chinese characters, words and numbers.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from duplexrt.text.chinese_numerals import normalize_chinese_numerals

HISTORY_CHUNKS = 20
MIN_ALIGNED_UNITS = 5
_HAN = "\u4e00-\u9fff"
_LEADING_FILLERS = re.compile(r"^[\W嗯啊哦噢呃哎哼嘿]+")
_PUNCTUATION = re.compile(r"(?!(?<=\d)\.\d)[^\w\s]")  # A decimal point is not matched.
_UNIT = re.compile(rf"[{_HAN}]|[^\W\d_{_HAN}]+|[\d.]+")


class TranscriptDelta(NamedTuple):
    text: str = ""
    correction: str | None = None  # Replaces the text of the previous chunk.


class TranscriptDiffer:
    def __init__(self) -> None:
        self._recent_units: list[str] = []
        self._chunk_units: deque[list[str]] = deque(maxlen=HISTORY_CHUNKS)
        self._evicted_units: list[str] = []  # The units of the chunks that have left `_chunk_units`.

    @property
    def recent_text(self) -> str:
        return join_units(self._recent_units)

    @property
    def full_text(self) -> str:
        return join_units([*self._evicted_units, *(unit for units in self._chunk_units for unit in units)])

    def update(self, transcript: str | None) -> TranscriptDelta:
        """Advance by one chunk. `transcript` is None if the model expects no words in the chunk."""
        new_units, correction = (
            ([], None) if transcript is None else self._diff_units(split_units(transcript))
        )
        if correction is not None and self._chunk_units:
            self._chunk_units[-1] = correction
        if len(self._chunk_units) == HISTORY_CHUNKS:
            self._evicted_units += self._chunk_units[0]
        self._chunk_units.append(new_units)
        excess_count = max(len(self._recent_units) - sum(map(len, self._chunk_units)), 0)
        self._recent_units = self._recent_units[excess_count:]
        return TranscriptDelta(join_units(new_units), None if correction is None else join_units(correction))

    def _diff_units(self, transcript_units: list[str]) -> tuple[list[str], list[str] | None]:
        previous_chunk = self._chunk_units[-1] if self._chunk_units else []
        new, old = transcript_units, self._recent_units
        if min(len(new), len(old)) >= MIN_ALIGNED_UNITS:
            new, old = align_units(new, old)
        if len(previous_chunk) > len(old):
            new, old = transcript_units, self._recent_units
        self._recent_units = new
        # Only the previous chunk can still be corrected.
        final_count = max(len(old) - len(previous_chunk), 0)
        if len(new) < len(old):
            return new[final_count:], []
        revised_chunk = new[final_count : len(old)]
        return new[len(old) :], None if revised_chunk == previous_chunk else revised_chunk


def split_units(transcript: str) -> list[str]:
    text = _LEADING_FILLERS.sub("", unicodedata.normalize("NFKC", transcript))
    if re.search(f"[{_HAN}]", text):
        text = normalize_chinese_numerals(text)
    return _UNIT.findall(_PUNCTUATION.sub("", text))


def join_units(units: Sequence[str]) -> str:
    return "".join(unit if re.match(f"[{_HAN}]", unit) else f"{unit} " for unit in units).strip()


def align_units(new: list[str], old: list[str]) -> tuple[list[str], list[str]]:
    """Return the suffixes of `new` and `old` from the earliest start of their longest common subsequence."""
    next_row_lengths, best_match = [0] * (len(old) + 1), (0, 0, 0)
    for row in reversed(range(len(new))):
        lengths = [0] * (len(old) + 1)
        for column in reversed(range(len(old))):
            if new[row] == old[column]:
                lengths[column] = next_row_lengths[column + 1] + 1
                best_match = max(best_match, (lengths[column], -row, -column))
            else:
                lengths[column] = max(next_row_lengths[column], lengths[column + 1])
        next_row_lengths = lengths
    return new[-best_match[1] :], old[-best_match[2] :]
