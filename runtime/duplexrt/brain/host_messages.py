"""The JSON messages between a device and a brain host. Tags and serialized field names are protocol version 1.

The device always sends the complete state of a run, and the host numbers its messages. A message that is lost or
repeated during a reconnection therefore causes no missed or duplicate action.
"""

from msgspec import UNSET, Struct, UnsetType, field

from duplexrt.brain.protocol import MAX_ANSWER_CHARACTERS, BrainError, BrainErrorCode, BrainRequest

PROTOCOL_VERSION = 1
MAX_MESSAGE_BYTES = 4 << 20
# A dead connection is detected within the sum of these two.
PING_INTERVAL_S = 1.0
PING_TIMEOUT_S = 2.0
DETACHED_RUN_TIMEOUT_S = 300  # how long the host keeps a run whose device is disconnected
EXTENDED_ERROR_CODES = ("declined", "filtered")

# The result of a tool call, or the decision on a permission request.
DeviceResponse = str | bool


class HelloMessage(Struct):
    """The first message from the host on each connection."""

    version: int
    epoch: str  # changes when the host restarts


class SyncRunMessage(Struct, tag="Follow"):
    """The device's complete state of a run. It starts the run if the host does not have it."""

    request: BrainRequest
    corrections: list[str]
    received_count: int = field(name="received")  # the number of HostMessages received for this run
    responses: dict[int, DeviceResponse] = field(name="replies")  # by the request's sequence number


class ReleaseRunMessage(Struct, tag="Release"):
    """Cancels the run if it is still active, and deletes its state."""

    run_id: str = field(name="run")


class DeleteThreadMessage(Struct, tag="Forget"):
    thread_id: str = field(name="thread")


ClientMessage = SyncRunMessage | ReleaseRunMessage | DeleteThreadMessage


class TextPayload(Struct, tag="Say"):
    text: str


class PermissionPayload(Struct, tag="Permit", omit_defaults=True):
    action: str
    tool_name: str = ""  # the scope of a lasting grant


class ToolCallPayload(Struct, tag="Call"):
    tool_name: str = field(name="tool")
    arguments: str


class EndPayload(Struct, tag="End"):
    error_code: BrainErrorCode | None = field(name="fault", default=None)
    detail: str = ""
    # A code that earlier devices cannot decode in `error_code`, which is then "failed".
    extended_error_code: BrainErrorCode | UnsetType = UNSET

    @classmethod
    def from_error(cls, error: BrainError) -> "EndPayload":
        detail = error.detail[:MAX_ANSWER_CHARACTERS]
        if error.error_code in EXTENDED_ERROR_CODES:
            return cls("failed", detail, error.error_code)
        return cls(error.error_code, detail)


RequestPayload = PermissionPayload | ToolCallPayload  # each needs a DeviceResponse
HostPayload = TextPayload | RequestPayload | EndPayload


class HostMessage(Struct):
    run_id: str = field(name="run")
    sequence_number: int = field(name="number")  # counts from 0 in each run
    applied_correction_count: int = field(name="taken")
    payload: HostPayload = field(name="news")
