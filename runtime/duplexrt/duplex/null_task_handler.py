"""The TaskHandler of a conversation that only listens."""

from duplexrt.config import Config
from duplexrt.duplex.protocols import ReplySteps, Responder
from duplexrt.duplex.signals import Turn
from duplexrt.duplex.state_machine import DuplexState


class NullTaskHandler:
    """Passes every turn to the Responder, and ignores everything else."""

    is_busy = False
    is_idle_reset_deferred = False
    is_routing = False
    has_announcement = False

    def __init__(self, responder: Responder) -> None:
        self._responder = responder

    def generate_reply(self, turn: Turn) -> ReplySteps:
        return self._responder.generate_reply(turn)

    def generate_announcement(self) -> ReplySteps:
        return iter(())

    def answer_permission(self, task_id: str, action: str, is_granted: bool) -> bool:
        return False

    def get_tool_task_ids(self) -> list[str]:
        return []

    def on_tick(self, state: DuplexState) -> None: ...

    def on_unprompted_reply(self) -> None: ...

    def on_reply_released(self, state: DuplexState) -> None: ...

    def on_reply_ended(self, played_text: str, is_complete: bool) -> None: ...

    def on_reply_discarded(self) -> None: ...

    def on_interrupt(self) -> None: ...

    def cancel_task(self, task_id: str) -> None: ...

    def cancel_tool_calls(self) -> None: ...

    def cancel_detached_tasks(self) -> None: ...

    def record_activity(self) -> None: ...

    def append_exchange(self, user_text: str, assistant_text: str) -> None: ...

    def truncate_last_reply(self, played_text: str) -> None: ...

    def set_config(self, config: Config) -> None: ...

    def reset(self) -> None: ...

    def close(self) -> None: ...
