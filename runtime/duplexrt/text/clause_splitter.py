"""Split streamed LLM output into clauses for TTS, and remove Markdown and emoji."""

import re

from duplexrt.text.abbreviations import ABBREVIATIONS, AbbreviationType, get_expansions
from duplexrt.text.lexicons import english

COMMA_MIN_WORDS = 3
FULLWIDTH_COMMA_MIN_CHARACTERS = 6  # Chinese and Japanese have no spaces between words
CONJUNCTION_MIN_WORDS = 10
MAX_CLAUSE_WORDS = 30
MAX_CLAUSE_CHARACTERS = 300
SENTENCE_TERMINATORS = (".", "!", "?", "。", "！", "？")

_CLOSING_PUNCTUATION = "\"')]”’»」』）"
_FULLWIDTH_TERMINATORS = "。！？；："
_CLAUSE_TERMINATORS = (*".!?;:…", *_FULLWIDTH_TERMINATORS)
_LINE_BREAKS = "\n\r\v\f\x85\u2028\u2029"
_CONJUNCTION = re.compile(english.CLAUSE_CONJUNCTIONS, re.I)
_PLURAL_WEEKDAYS = {f"{weekday}s" for weekday in get_expansions("weekday").values()}
_SENTENCE_OPENER = re.compile(rf"({english.SENTENCE_OPENERS})(['’]\w+)?,?")

_EMOJI = re.compile("[\U0001f000-\U0001faff\u2300-\u23ff\u25a0-\u27bf\u2b00-\u2bff•‣]")
_INVISIBLE = re.compile("[\x00-\x08\x0e-\x1b\x7f\u200b\u200d\u20e3\ufe0e\ufe0f\ufeff\U000e0020-\U000e007f]")
_LINE_MARKER = re.compile(r"#+|[-+*>=–—·]+")
_CODE_FENCE = re.compile(r"```[\w+]*")
_LIST_NUMBER = re.compile(r"\d{1,3}[.)]")
_INLINE_MARKUP = re.compile(
    r"(?P<operator>(?<=[\d)])\*{1,2}(?=[\d(]))|\*+|[`|\]]|!?\[|~~|(?<![^\W_])_+|_+(?!\w)"
    r"|<(?=https?:)|(?<=[\w/])>(?=\W*$)"
)


def _build_spelling_pattern(type_: AbbreviationType) -> str:
    return "|".join(
        f"(?i:{re.escape(spelling)})" if entry.ignore_case else re.escape(spelling)
        for spelling, entry in ABBREVIATIONS.items()
        if entry.type == type_
    )


_ABBREVIATION_PATTERNS: dict[AbbreviationType, re.Pattern[str]] = {
    "title": re.compile(rf"({_build_spelling_pattern('title')})\."),
    "label": re.compile(rf"({_build_spelling_pattern('label')})\."),
    # A suffix may be attached to a number ("9a.m."), but "3rd." is an ordinal.
    "suffix": re.compile(rf"(\S*[\d-])?({_build_spelling_pattern('suffix')})(?<!\drd)\."),
    "initial": re.compile(rf"([A-Z]\.-?)+|({_build_spelling_pattern('initial')})\."),
}


def _classify_abbreviation(word: str) -> AbbreviationType | None:
    word = word.lstrip("\"'(“‘")
    return next((type_ for type_, pattern in _ABBREVIATION_PATTERNS.items() if pattern.fullmatch(word)), None)


class ClauseSplitter:
    """An incremental splitter. It reads one character at a time, so chunk boundaries do not affect it."""

    def __init__(self) -> None:
        self._completed_clauses: list[str] = []
        self._reset()

    def push(self, text: str) -> list[str]:
        """Append `text` and return the clauses that it completes."""
        for character in _INVISIBLE.sub("", text):
            self._process_character(character)
        clauses, self._completed_clauses = self._completed_clauses, []
        return clauses

    def flush(self) -> list[str]:
        """Return the remaining clauses and reset the splitter for the next reply."""
        clauses = self.push("\n")
        self._reset()
        return clauses

    def _reset(self) -> None:
        self._clause_words: list[str] = []  # bounded by MAX_CLAUSE_WORDS and MAX_CLAUSE_CHARACTERS
        self._raw_word = ""  # the current word with its markup, bounded by MAX_CLAUSE_CHARACTERS
        self._pending_abbreviation: AbbreviationType | None = None  # the type of the last completed word
        self._link_depth = 0  # the number of open parentheses in a Markdown link's URL
        self._is_line_start = True
        self._is_reply_start = True

    def _process_character(self, character: str) -> None:
        if character.isspace() or _EMOJI.match(character):
            is_line_end = character in _LINE_BREAKS
            self._link_depth = 0  # an unclosed link must not discard the rest of the reply
            self._end_word(is_line_end)
            if is_line_end:
                self._emit_clause()
                self._is_line_start = True
        elif self._link_depth or (character == "(" and self._raw_word.endswith("]")):
            if character == "(":
                self._link_depth += 1
            elif character == ")":
                self._link_depth -= 1
        else:
            is_punctuation = character in _CLOSING_PUNCTUATION + _FULLWIDTH_TERMINATORS
            if len(self._raw_word) >= MAX_CLAUSE_CHARACTERS or (
                not is_punctuation and self._has_fullwidth_boundary()
            ):
                self._end_word(is_line_end=False)
            self._raw_word += character
            if self._pending_abbreviation:
                self._resolve_abbreviation(self._raw_word.lstrip('*_`[("“'), is_complete=False)

    def _has_fullwidth_boundary(self) -> bool:
        """Return whether the current word ends in punctuation that ends a clause without a following space."""
        last_character = self._raw_word.rstrip(_CLOSING_PUNCTUATION)[-1:]
        if last_character == "，":
            return len(self._raw_word) > FULLWIDTH_COMMA_MIN_CHARACTERS
        return last_character != "" and last_character in _FULLWIDTH_TERMINATORS

    def _resolve_abbreviation(self, next_word: str, is_complete: bool) -> None:
        """Decide from the shortest sufficient prefix of `next_word` whether the abbreviation ended a sentence."""
        if not next_word:
            return
        if self._pending_abbreviation == "label":
            is_sentence_end = not next_word[0].isdigit()
        elif self._pending_abbreviation == "title" or not next_word[0].isupper():
            is_sentence_end = False
        elif self._pending_abbreviation == "initial" or _is_weekday_prefix(next_word):
            if not is_complete:
                return
            is_sentence_end = bool(_SENTENCE_OPENER.fullmatch(next_word))
        else:
            is_sentence_end = True
        self._pending_abbreviation = None
        if is_sentence_end:
            self._emit_clause()

    def _end_word(self, is_line_end: bool) -> None:
        has_fullwidth_boundary = self._has_fullwidth_boundary()
        raw_word, self._raw_word = self._raw_word, ""
        if raw_word == "*" and self._clause_words:  # a multiplication sign
            word = raw_word
        else:
            word = _INLINE_MARKUP.sub(lambda match: match["operator"] or "", raw_word)
        is_block_markup = self._is_line_start and (
            _LINE_MARKER.fullmatch(word) or _CODE_FENCE.fullmatch(raw_word)
        )
        if not word or is_block_markup:
            return
        # At the start of a reply, only "1." is a list marker: "12." is an answer.
        is_list_number = _LIST_NUMBER.fullmatch(word) and (not self._is_reply_start or word[:-1] == "1")
        is_list_marker = is_list_number and self._is_line_start and not is_line_end
        self._is_line_start = self._is_reply_start = False
        if is_list_marker:
            return
        if self._pending_abbreviation:
            self._resolve_abbreviation(word, is_complete=True)
        self._append_word(word)
        if not self._clause_words:
            return
        self._pending_abbreviation = _classify_abbreviation(word)
        unquoted_word = word.rstrip(_CLOSING_PUNCTUATION)
        has_comma_boundary = unquoted_word.endswith(",") and len(self._clause_words) >= COMMA_MIN_WORDS
        has_terminator = unquoted_word.endswith(_CLAUSE_TERMINATORS) and not self._pending_abbreviation
        if has_fullwidth_boundary or has_comma_boundary or has_terminator:
            self._emit_clause()
        elif len(self._clause_words) >= MAX_CLAUSE_WORDS:
            self._split_long_clause()

    def _append_word(self, word: str) -> None:
        words = self._clause_words
        if len(words) >= CONJUNCTION_MIN_WORDS and _CONJUNCTION.fullmatch(word):
            is_inside_number = "between" in words[-3:] or words[-1] in ("hundred", "thousand")
            if not (word == "and" and is_inside_number):
                self._emit_clause()
        while self._clause_words and len(" ".join([*self._clause_words, word])) > MAX_CLAUSE_CHARACTERS:
            self._split_long_clause()
        if word.strip(".,!?;:…"):
            self._clause_words.append(word)
        elif self._clause_words:  # punctuation that a space or an emoji separated from its word
            self._clause_words[-1] += word

    def _split_long_clause(self) -> None:
        """Emit a clause that has reached a size limit. Trailing titles and numbers move to the next clause."""
        words, pending_abbreviation = self._clause_words, self._pending_abbreviation
        split_index = len(words)
        while split_index and (
            words[split_index - 1][-1].isdigit() or _classify_abbreviation(words[split_index - 1])
        ):
            split_index -= 1
        split_index = split_index or len(words)
        self._clause_words = words[:split_index]
        self._emit_clause()
        if remaining_words := words[split_index:]:
            self._clause_words, self._pending_abbreviation = remaining_words, pending_abbreviation

    def _emit_clause(self) -> None:
        clause = " ".join(self._clause_words).strip("* ")
        self._clause_words, self._pending_abbreviation = [], None
        if any(character.isalnum() for character in clause):
            self._completed_clauses.append(clause)


def _is_weekday_prefix(word: str) -> bool:
    letters = re.split(r"\W", word)[0]
    return any(weekday.startswith(letters) for weekday in _PLURAL_WEEKDAYS)


def split_clauses(text: str) -> list[str]:
    splitter = ClauseSplitter()
    return splitter.push(text) + splitter.flush()
