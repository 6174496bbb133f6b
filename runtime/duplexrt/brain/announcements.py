"""Task output that waits to be spoken, and how much of it has been played."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from duplexrt.duplex.protocols import PENDING, Clauses
from duplexrt.text.clause_splitter import SENTENCE_TERMINATORS, ClauseSplitter
from duplexrt.text.words import split_words

# The values of both types are stored in the ledger.
AnnouncementTopic = Literal["result", "side_answer", "progress", "permission", "notice"]
AnnouncementOutcome = Literal["delivered", "dropped"]


@dataclass(eq=False)
class Announcement:
    topic: AnnouncementTopic
    run_id: str = ""
    task_id: str = ""
    on_close: Callable[[AnnouncementOutcome], None] | None = None
    text: str = ""
    clauses: list[str] = field(default_factory=list)
    played_clause_count: int = 0
    has_started: bool = False  # a clause has been passed to TTS; written by the scheduler thread
    was_attempted: bool = False  # a reply that contained it has ended
    is_complete: bool = False  # no more text will be appended
    is_corrective: bool = False  # it may contradict text that the user has already heard
    outcome: AnnouncementOutcome | None = None
    _splitter: ClauseSplitter = field(default_factory=ClauseSplitter)

    @property
    def is_ready(self) -> bool:
        return not self.outcome and self.played_clause_count < len(self.clauses)

    def append_text(self, text: str) -> None:
        self.text += text
        self.clauses += self._splitter.push(text)

    def finish_text(self, text: str = "") -> "Announcement":
        self.append_text(text)
        self.clauses += self._splitter.flush()
        self.is_complete = True
        self.record_playback("")
        return self

    def record_playback(self, played_text: str, is_reply_complete: bool = False) -> None:
        """Advance past `played_text`. An interrupted sentence, or a whole permission prompt, is repeated."""
        word_count = len(split_words(played_text))
        for count, clause in enumerate(
            self.clauses[self.played_clause_count :], self.played_clause_count + 1
        ):
            word_count -= len(split_words(clause))
            is_resume_point = clause.endswith(SENTENCE_TERMINATORS) and self.topic != "permission"
            if word_count >= 0 and (is_reply_complete or is_resume_point):
                self.played_clause_count = count
        if self.is_complete and self.played_clause_count == len(self.clauses):
            self.close("delivered")

    def close(self, outcome: AnnouncementOutcome = "dropped") -> None:
        if not self.outcome:
            self.outcome = outcome
            if self.on_close:
                self.on_close(outcome)


class AnnouncementStream:
    """Supplies one reply with the clauses of an announcement, which may be incomplete or not yet selected.

    The supervisor thread writes the attributes, and the scheduler thread runs `generate_clauses`.
    """

    def __init__(self, announcement: Announcement | None = None, now_samples: int = 0) -> None:
        self.announcement = announcement
        self.is_finished = False  # the reply should not wait for more clauses
        self.last_clause_samples = now_samples  # when a clause last arrived, or the wait began
        self._observed_clause_count = 0
        self._yielded_clauses: list[str] = []

    def update_wait_samples(self, now_samples: int) -> int:
        """Return how long the stream has waited for a new clause."""
        if self.announcement and len(self.announcement.clauses) > self._observed_clause_count:
            self._observed_clause_count, self.last_clause_samples = (
                len(self.announcement.clauses),
                now_samples,
            )
        return now_samples - self.last_clause_samples

    def generate_clauses(self) -> Clauses:
        while True:
            is_finished = self.is_finished  # read before the clauses, so that the last one is not missed
            yield from self._take_new_clauses()
            if is_finished:
                return
            yield PENDING

    def record_reply_end(self, played_text: str, is_complete: bool) -> None:
        if self.announcement:
            self.announcement.was_attempted = True
            played_text = " ".join(self._yielded_clauses) if is_complete else played_text
            self.announcement.record_playback(played_text, is_complete)

    def _take_new_clauses(self) -> Iterator[str]:
        while (announcement := self.announcement) and not announcement.outcome:
            index = announcement.played_clause_count + len(self._yielded_clauses)
            if index >= len(announcement.clauses):
                return
            announcement.has_started = True
            self._yielded_clauses.append(announcement.clauses[index])
            yield announcement.clauses[index]
