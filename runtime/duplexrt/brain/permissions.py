"""The queue of a conversation's permission requests. Only the first one is shown and can be answered."""

from dataclasses import dataclass, field

from duplexrt.brain.announcements import Announcement
from duplexrt.brain.status_messages import StatusMessages
from duplexrt.brain.tool_calls import GrantScope, ToolCall

MAX_ACTION_CHARACTERS = 400  # a longer action is too long to verify from speech, so it is denied


@dataclass(eq=False)
class PermissionRequest:
    task_id: str
    call: ToolCall
    text: str  # unique within the task, so that an answer identifies one request
    prompt_text: str
    is_open: bool = False  # its `permission` event has been emitted
    prompt: Announcement | None = None
    was_doubted: bool = False  # an unclear answer has already been asked about

    @property
    def is_readable(self) -> bool:
        return bool(self.call.text.strip()) and len(self.call.text) <= MAX_ACTION_CHARACTERS

    @property
    def was_prompt_played(self) -> bool:
        """Whether the prompt was played to its end, and the assistant has said nothing since."""
        return bool(self.prompt and self.prompt.outcome == "delivered")


@dataclass
class PermissionQueue:
    messages: StatusMessages
    # The `ToolCall.grant_scope` of each call that was allowed with "don't ask again".
    session_grants: set[GrantScope] = field(default_factory=set)
    _requests: dict[str, PermissionRequest] = field(default_factory=dict)  # by call ID, oldest first
    _used_texts: dict[str, set[str]] = field(default_factory=dict)  # by task ID

    @property
    def current_request(self) -> PermissionRequest | None:
        return next(iter(self._requests.values()), None)

    @property
    def is_awaiting_answer(self) -> bool:
        return bool(self.current_request and self.current_request.was_prompt_played)

    @property
    def prompted_call_id(self) -> str:
        """The ID of the call whose prompt has finished or was dropped, or an empty string."""
        request = self.current_request
        return request.call.id if request and request.prompt and request.prompt.outcome else ""

    def add_request(self, task_id: str, call: ToolCall) -> None:
        used_texts = self._used_texts.setdefault(task_id, set())
        repeat_count, suffix, text = 1, "", call.consent_text or call.text
        while text + suffix in used_texts:
            repeat_count += 1
            suffix = self.messages["repeat_suffix"].format(repeat_count)
        used_texts.add(text + suffix)
        prompt_text = self.messages["permission"].format(call.spoken_text + suffix)
        if call.prompt:
            prompt_text = f"{suffix} {call.prompt}".strip()
        self._requests[call.id] = PermissionRequest(task_id, call, text + suffix, prompt_text)

    def pop_request(self, call_id: str) -> PermissionRequest:
        request = self._requests.pop(call_id)
        if request.prompt:
            request.prompt.close()
        return request

    def release_task(self, task_id: str) -> None:
        self._used_texts.pop(task_id, None)
