"""The message history that is sent to a chat completions endpoint."""

import base64
from collections.abc import Sequence
from typing import Any

MIN_TOOL_RESULT_CHARACTERS = 400  # shorter results are never truncated
TRUNCATION_NOTE = " [truncated]"

Message = dict[str, Any]


class ChatThread:
    """Messages are replaced, not modified, because a side question's thread shares them."""

    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)  # the first is the system prompt
        self._run_start_index = 1

    def start_run(self, text: str, jpeg_images: Sequence[bytes]) -> None:
        self.append_user_message(text, jpeg_images)
        self._run_start_index = len(self.messages) - 1

    def append_user_message(self, text: str, jpeg_images: Sequence[bytes] = ()) -> None:
        """Merge consecutive user messages, which some chat templates reject. Only the latest images are kept."""
        urls = (f"data:image/jpeg;base64,{base64.b64encode(image).decode()}" for image in jpeg_images)
        image_parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        if image_parts:
            for index, message in enumerate(self.messages):
                if isinstance(message["content"], list):
                    self.messages[index] = message | {"content": message["content"][-1]["text"]}
        if self.messages[-1]["role"] == "user":
            previous_content = self.messages.pop()["content"]
            if isinstance(previous_content, list):
                image_parts, previous_content = previous_content[:-1], previous_content[-1]["text"]
            text = f"{previous_content}\n\n{text}"
        # Some endpoints reject a list of parts, so it is used only for images.
        content = [*image_parts, {"type": "text", "text": text}] if image_parts else text
        self.messages.append({"role": "user", "content": content})

    def shrink_history(self) -> bool:
        """Shorten the thread after a context overflow. Return False if it cannot be shortened.

        Earlier runs are dropped first, then long tool results are truncated. The current run keeps its request
        and its tool calls, because the model would otherwise repeat them.
        """
        return self._drop_oldest_exchanges() or self._truncate_tool_results()

    def _drop_oldest_exchanges(self) -> bool:
        user_indices = [
            index for index in range(self._run_start_index + 1) if self.messages[index]["role"] == "user"
        ]
        first_kept_index = user_indices[len(user_indices) // 2]
        del self.messages[1:first_kept_index]
        self._run_start_index -= first_kept_index - 1
        return first_kept_index > 1

    def _truncate_tool_results(self) -> bool:
        is_truncated = False
        for index, message in enumerate(self.messages):
            if message["role"] == "tool" and len(content := message["content"]) > MIN_TOOL_RESULT_CHARACTERS:
                self.messages[index] = message | {"content": content[: len(content) // 2] + TRUNCATION_NOTE}
                is_truncated = True
        return is_truncated
