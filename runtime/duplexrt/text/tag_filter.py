"""Remove reasoning blocks and textual tool calls from streamed LLM output, so that they are never spoken."""

import re

TOOL_CALL_TAGS = ("tool_call", "function_call")
REASONING_TAGS = ("think", "thinking", "thought", "reasoning")

_TAGS = [f"<{slash}{name}>" for name in (*REASONING_TAGS, *TOOL_CALL_TAGS) for slash in ("", "/")]
_TAG = re.compile("|".join(_TAGS), re.IGNORECASE | re.ASCII)


class TagFilter:
    """An incremental filter for one message. Tags may be split across chunks, and an unclosed block is removed.

    Some chat templates put `<think>` in the prompt, so that the output has only the closing tag. With
    `may_start_in_reasoning`, text is buffered until the first reasoning tag or the end of the message shows
    what it is. Without it, such a closing tag discards only the text that has not been returned yet.
    """

    def __init__(self, may_start_in_reasoning: bool = False) -> None:
        self.tool_call_texts: list[str] = []  # the contents of the tool call blocks
        self.has_implicit_reasoning = False  # a reasoning block ended that had no opening tag
        self.may_start_in_reasoning = may_start_in_reasoning
        self._visible_text = ""
        self._partial_tag = ""
        self._open_tag_name = ""

    def push(self, text: str) -> str:
        """Append `text` and return the text that is now known to be outside every block."""
        text, position = self._partial_tag + text, 0
        for match in _TAG.finditer(text):
            self._append_text(text[position : match.start()])
            self._process_tag(match[0])
            position = match.end()
        start = text.rfind("<", position)
        is_partial_tag = start >= 0 and any(tag.startswith(text[start:].lower()) for tag in _TAGS)
        self._partial_tag = text[start:] if is_partial_tag else ""
        self._append_text(text[position : len(text) - len(self._partial_tag)])
        if self.may_start_in_reasoning:
            return ""
        visible_text, self._visible_text = self._visible_text, ""
        return visible_text

    def flush(self) -> str:
        """End the message and return its remaining visible text."""
        self._append_text(self._partial_tag)
        self._partial_tag, self.may_start_in_reasoning = "", False
        return self.push("")

    def _append_text(self, text: str) -> None:
        if not self._open_tag_name:
            self._visible_text += text
        elif self._open_tag_name in TOOL_CALL_TAGS:
            self.tool_call_texts[-1] += text

    def _process_tag(self, tag: str) -> None:
        name, is_closing = tag.strip("</>").lower(), tag.startswith("</")
        if self._open_tag_name:
            if is_closing and name == self._open_tag_name:
                self._open_tag_name = ""
            else:
                self._append_text(tag)
            return
        if name in REASONING_TAGS:
            self.may_start_in_reasoning = False
            if is_closing:
                self.has_implicit_reasoning = True
                self._visible_text, self.tool_call_texts = "", []
        if not is_closing:
            self._open_tag_name = name
            if name in TOOL_CALL_TAGS:
                self.tool_call_texts.append("")


def remove_tagged_blocks(text: str) -> str:
    tag_filter = TagFilter()
    return tag_filter.push(text) + tag_filter.flush()
