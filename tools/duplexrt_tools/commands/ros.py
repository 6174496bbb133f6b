"""`duplexrt ros`: a conversation on the audio devices, as a ROS 2 node."""

from importlib import import_module
from typing import Any

from duplexrt import Config, DuplexError, open_assistant


def resolve_actions(config: Config, actions: list[list[str]]) -> list[tuple[Any, str, str]]:
    """Convert each `--action NAME TYPE DESCRIPTION` to (action class, name, description)."""
    try:
        import_module("duplexrt.ros")
    except ImportError as error:
        raise DuplexError(f"ROS 2 is not set up ({error}); source its setup.bash first") from error
    if actions and not config.brain.url:
        raise DuplexError("actions are sent by a brain; add --brain URL")
    return [(_import_action_type(type_name), name, description) for name, type_name, description in actions]


async def run_ros(config: Config, actions: list[tuple[Any, str, str]], ros_arguments: list[str]) -> None:
    from duplexrt.ros import voice_node

    async with (
        open_assistant(config) as assistant,
        assistant.talk() as conversation,
        voice_node(conversation, ros_arguments) as voice,
    ):
        for action in actions:
            voice.add_action(*action)
        print(f"The node {voice.node.get_fully_qualified_name()} is listening", flush=True)
        async for event in conversation:
            voice.publish(event)


def _import_action_type(name: str) -> Any:
    package, _, type_name = name.replace("/action/", "/").partition("/")
    try:
        return getattr(import_module(f"{package}.action"), type_name)
    except (ImportError, AttributeError, TypeError) as error:
        raise DuplexError(
            f"there is no action type `{name}`; the expected form is nav2_msgs/action/Spin"
        ) from error
