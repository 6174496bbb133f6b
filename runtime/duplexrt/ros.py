"""A ROS 2 node for a conversation. Requires rclpy from a ROS 2 installation. See docs/ros.md."""

import asyncio
import inspect
import logging
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
import numpy as np
import rclpy
from action_msgs.msg import GoalStatus
from rclpy.action import ActionClient
from rclpy.executors import SingleThreadedExecutor
from rclpy.qos import DurabilityPolicy, QoSProfile
from rclpy.signals import SignalHandlerOptions
from rosidl_parser.definition import AbstractGenericString, AbstractNestedType
from std_msgs.msg import Bool, Empty, String

from duplexrt import events
from duplexrt.conversation import Conversation
from duplexrt.errors import ConfigError, DuplexError

QUEUE_DEPTH = 10
ACTION_SERVER_TIMEOUT_S = 2
CANCEL_FLUSH_S = 0.2  # Time for goal cancellations to be sent before the executor stops.
# The NumPy type that has the range of each numeric IDL type.
NUMERIC_DTYPES = {
    "octet": "uint8", "short": "int16", "long": "int32", "long long": "int64", "unsigned short": "uint16",
    "unsigned long": "uint32", "unsigned long long": "uint64", "float": "float32", "double": "float64",
    "long double": "float64",
}  # fmt: skip
MAX_SCHEMA_INTEGER = 2**63 - 1  # The largest bound that msgspec supports.
log = logging.getLogger("duplexrt")


class VoiceNode:
    """Connects a conversation to ROS topics, and exposes ROS actions as its tools."""

    def __init__(self, node: Any, conversation: Conversation) -> None:
        self.node = node
        self._conversation = conversation
        self._is_assistant_speaking = self._is_user_speaking = False
        self._published_state = ""
        self._publishers = {
            topic: node.create_publisher(String, f"~/{topic}", QUEUE_DEPTH)
            for topic in ("transcript", "speech", "events")
        }
        latched_qos = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
        self._publishers["state"] = node.create_publisher(String, "~/state", latched_qos)
        stop_publisher = node.create_publisher(Empty, "~/stop", QUEUE_DEPTH)
        conversation.on_stop(lambda: stop_publisher.publish(Empty()))
        self._subscribe_topic(String, "say", lambda message: conversation.say(message.data))
        self._subscribe_topic(String, "text", lambda message: conversation.send_text(message.data))
        self._subscribe_topic(Empty, "interrupt", lambda _: conversation.interrupt())
        self._subscribe_topic(Empty, "reset", lambda _: conversation.reset())
        self._subscribe_topic(Bool, "presence", lambda message: conversation.presence(message.data))
        self._subscribe_topic(Bool, "push_to_talk", lambda message: conversation.press(message.data))
        self._publish_state()

    def add_action(
        self, kind: Any, name: str, description: str, *, safe: bool = False, deadline_s: float = 120
    ) -> None:
        """Add a tool that sends a goal of action type `kind` to the action server `name`.

        A stop command or the expiry of `deadline_s` cancels the goal.
        """
        client = ActionClient(self.node, kind, name)

        async def send_goal(**arguments: Any) -> dict[str, Any]:
            return await _execute_goal(client, _fill_message(kind.Goal(), msgspec.to_builtins(arguments)))

        fields = _describe_fields(kind.Goal())
        parameters = [
            inspect.Parameter(field_name, inspect.Parameter.KEYWORD_ONLY, default=default)
            for field_name, _, default in fields
        ]
        send_goal.__name__, send_goal.__doc__ = name.strip("/~").replace("/", "_"), description
        send_goal.__annotations__ = {field_name: annotation for field_name, annotation, _ in fields}
        send_goal.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self._conversation.add_tool(send_goal, safe=safe, deadline_s=deadline_s)

    def publish(self, event: events.Event) -> None:
        """Publish `event` on `~/events`, and on the topics that are derived from it."""
        self._publishers["events"].publish(String(data=event.to_json()))
        match event:
            case events.UserStateChanged(state=state):
                self._is_user_speaking = state not in ("idle", "backchannel")
            case events.UserTurn(text=text):
                self._publishers["transcript"].publish(String(data=text))
            case events.ReplyStarted():
                self._is_assistant_speaking = True
            case events.ReplyEnded(text=text):
                self._is_assistant_speaking = False
                self._publishers["speech"].publish(String(data=text))
        self._publish_state()

    def _publish_state(self) -> None:
        state = "speaking" if self._is_assistant_speaking else "idle"
        if self._is_user_speaking:
            state = "listening"
        if state != self._published_state:
            self._published_state = state
            self._publishers["state"].publish(String(data=state))

    def _subscribe_topic(self, message_type: Any, topic: str, callback: Callable[[Any], None]) -> None:
        def on_message(message: Any) -> None:
            try:
                callback(message)
            except ValueError as error:  # An exception would stop the executor.
                log.error("rejected a message on `%s`: %s", topic, error)

        self.node.create_subscription(message_type, f"~/{topic}", on_message, QUEUE_DEPTH)


@asynccontextmanager
async def voice_node(
    conversation: Conversation, ros_arguments: list[str] | None = None
) -> AsyncIterator[VoiceNode]:
    """Run a node named `duplexrt` with its own context and executor thread. Pass each event to its `publish`."""
    context = rclpy.Context()
    rclpy.init(args=ros_arguments or [], context=context, signal_handler_options=SignalHandlerOptions.NO)
    node, executor = rclpy.create_node("duplexrt", context=context), SingleThreadedExecutor(context=context)
    voice = VoiceNode(node, conversation)
    executor.add_node(node)
    executor_thread = threading.Thread(target=executor.spin, name="duplexrt-ros", daemon=True)
    executor_thread.start()
    try:
        yield voice
    finally:
        await conversation.close()
        await asyncio.sleep(CANCEL_FLUSH_S)
        executor.shutdown()
        executor_thread.join()
        node.destroy_node()
        context.shutdown()


async def _execute_goal(client: Any, goal: Any) -> dict[str, Any]:
    """Send `goal` and return its result. Raises unless it succeeded, so that the task is not reported as done."""
    if not await asyncio.to_thread(client.wait_for_server, ACTION_SERVER_TIMEOUT_S):
        raise DuplexError(f"no action server responded within {ACTION_SERVER_TIMEOUT_S} s")
    goal_future = client.send_goal_async(goal)
    try:
        goal_handle = await _wrap_ros_future(goal_future)
        if not goal_handle.accepted:
            raise DuplexError("the action server rejected the goal")
        response = await _wrap_ros_future(goal_handle.get_result_async())
    except asyncio.CancelledError:
        # A callback also covers a goal that the server has not accepted yet.
        goal_future.add_done_callback(lambda future: future.result().cancel_goal_async())
        raise
    result = _convert_to_builtins(response.result)
    if response.status != GoalStatus.STATUS_SUCCEEDED:
        outcome = "cancelled" if response.status == GoalStatus.STATUS_CANCELED else "aborted"
        raise DuplexError(f"the action server {outcome} the goal, with the result {result}")
    return {"status": "succeeded", "result": result}


def _wrap_ros_future(ros_future: Any) -> "asyncio.Future[Any]":
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def copy_result() -> None:
        if not future.done():
            future.set_result(ros_future.result())

    ros_future.add_done_callback(lambda _: loop.call_soon_threadsafe(copy_result))
    return future


def _is_message(value: Any) -> bool:
    return hasattr(value, "get_fields_and_field_types")


def _describe_fields(message: Any) -> list[tuple[str, Any, Any]]:
    """Return the name, annotation and default of each field. A nested message becomes an optional struct."""
    fields: list[tuple[str, Any, Any]] = []
    for name, slot_type in zip(message.get_fields_and_field_types(), message.SLOT_TYPES, strict=True):
        default = getattr(message, name)
        if isinstance(slot_type, AbstractNestedType):
            raise ConfigError(f"goal field `{name}` is an array, which is unsupported; write a tool for it")
        if _is_message(default):
            struct_type = msgspec.defstruct(
                type(default).__name__, _describe_fields(default), forbid_unknown_fields=True, frozen=True
            )
            fields.append((name, struct_type, struct_type()))
        else:
            fields.append((name, _build_annotation(slot_type), _convert_to_builtins(default)))
    return fields


def _build_annotation(slot_type: Any) -> Any:
    """Return a type that admits only the values that a scalar IDL field transmits unchanged.

    Since Jazzy, rclpy's setters do not validate: an integer wraps around, and a string ends at its first NUL.
    """
    if isinstance(slot_type, AbstractGenericString):
        max_length = slot_type.maximum_size if slot_type.has_maximum_size() else None
        return Annotated[str, msgspec.Meta(pattern=r"^[^\x00]*$", max_length=max_length)]
    if slot_type.typename in ("char", "wchar"):
        return Annotated[str, msgspec.Meta(pattern=r"^[\x00-\x7f]$", max_length=1)]
    if slot_type.typename == "boolean":
        return bool
    dtype = np.dtype(NUMERIC_DTYPES.get(slot_type.typename, slot_type.typename))
    if dtype.kind == "f":
        max_value = float(np.finfo(dtype).max)
        return Annotated[float, msgspec.Meta(ge=-max_value, le=max_value)]
    limits = np.iinfo(dtype)
    return Annotated[int, msgspec.Meta(ge=limits.min, le=min(limits.max, MAX_SCHEMA_INTEGER))]


def _fill_message(message: Any, values: dict[str, Any]) -> Any:
    for name, value in values.items():
        if isinstance(value, dict):
            _fill_message(getattr(message, name), value)
        elif isinstance(getattr(message, name), bytes):  # rclpy represents an octet as one byte.
            setattr(message, name, bytes([value]))
        else:
            setattr(message, name, value)
    return message


def _convert_to_builtins(value: Any) -> Any:
    if _is_message(value):
        return {
            name: _convert_to_builtins(getattr(value, name)) for name in value.get_fields_and_field_types()
        }
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes) and len(value) == 1:
        return value[0]
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_convert_to_builtins(element) for element in value]
