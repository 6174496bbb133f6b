"""ROS 2 actions as tools, with a real rclpy action server: argument ranges and goal outcomes."""

import json
import os
from unittest.mock import AsyncMock, Mock

import msgspec
import pytest
from rclpy.action import ActionServer, GoalResponse
from rclpy.serialization import deserialize_message, serialize_message
from test_msgs.action import NestedMessage
from test_msgs.msg import Strings

from duplexrt import DuplexError
from duplexrt.brain.tools import TypedTool
from duplexrt.ros import _describe_fields, voice_node

REJECTED_VALUE, ABORTED_VALUE = 1, 2


@pytest.fixture
async def action_tool(monkeypatch):
    """Yield the tool of a NestedMessage action, and the list of the goals that its server executed."""

    def check_goal(goal):
        return GoalResponse.REJECT if goal.nested_field.int8_value == REJECTED_VALUE else GoalResponse.ACCEPT

    def execute_goal(goal_handle):
        goals.append(goal_handle.request.nested_field)
        if goals[-1].int8_value == ABORTED_VALUE:
            goal_handle.abort()
        else:
            goal_handle.succeed()
        return NestedMessage.Result(nested_field=goals[-1])

    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", str(1 + os.getpid() % 100))
    conversation, goals = Mock(close=AsyncMock()), []
    async with voice_node(conversation) as voice:
        ActionServer(voice.node, NestedMessage, "/move", execute_goal, goal_callback=check_goal)
        voice.add_action(NestedMessage, "/move", "Move.")
        yield TypedTool(conversation.add_tool.call_args.args[0]), goals


def parse_fields(tool, **fields):
    return tool.parse_arguments(json.dumps({"nested_field": fields}))


async def test_value_outside_field_range_is_rejected_before_consent(action_tool):
    tool, _ = action_tool
    invalid_fields = [
        ("uint8_value", 300),
        ("uint8_value", -1),
        ("int8_value", 128),
        ("byte_value", 256),
        ("int16_value", -32_769),
        ("uint32_value", 2**32),
        ("int64_value", 2**63),
        ("uint64_value", 2**64),
        ("float32_value", 1e39),
        ("float64_value", "nan"),
    ]
    for name, value in invalid_fields:
        with pytest.raises(msgspec.ValidationError, match=name):
            parse_fields(tool, **{name: value})


async def test_goal_is_sent_unchanged_and_only_success_returns(action_tool):
    tool, goals = action_tool
    fields = {"uint8_value": 255, "int8_value": -128, "byte_value": 200, "int64_value": -(2**63)}
    result = json.loads(await tool.run(parse_fields(tool, **fields)))
    assert (goals[0].uint8_value, goals[0].int8_value, goals[0].byte_value) == (255, -128, b"\xc8")
    assert result["status"] == "succeeded"
    assert fields.items() <= result["result"]["nested_field"].items()
    for value, outcome in (REJECTED_VALUE, "rejected"), (ABORTED_VALUE, "aborted"):
        with pytest.raises(DuplexError, match=outcome):
            await tool.run(parse_fields(tool, int8_value=value))


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        ("bounded_string_value", "a" * 22, True),
        ("bounded_string_value", "é" * 22, True),
        ("bounded_string_value", "a" * 23, False),
        ("string_value", "a" * 1000, True),
        ("string_value", "left\0right", False),
    ],
)
def test_string_is_rejected_or_transmitted_unchanged(name, value, is_valid):
    """No action in test_msgs has a string goal field, so this uses a message's fields directly."""
    arguments_type = msgspec.defstruct("Arguments", _describe_fields(Strings()))
    if not is_valid:
        with pytest.raises(msgspec.ValidationError, match=name):
            msgspec.convert({name: value}, arguments_type)
        return
    message = Strings(**msgspec.to_builtins(msgspec.convert({name: value}, arguments_type)))
    assert getattr(deserialize_message(serialize_message(message), Strings), name) == value
