"""The ROS 2 node with a real rclpy, and the robot example, both on a real sound server."""

import json
import os
import signal
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import pytest
import rclpy
from helpers.cli import run_cli_expect_error, start_cli, wait_until, write_wav
from helpers.fake_openai import make_text_response, make_tool_call_response
from helpers.harness import LONG_REPLY
from helpers.sound_server import PulseAudioServer
from rclpy.action import ActionServer, CancelResponse
from rclpy.callback_groups import ReentrantCallbackGroup
from rclpy.executors import MultiThreadedExecutor
from rclpy.signals import SignalHandlerOptions
from std_msgs.msg import Empty, String
from test_msgs.action import Fibonacci


@pytest.fixture
def ros_node(monkeypatch):
    monkeypatch.setenv("ROS_AUTOMATIC_DISCOVERY_RANGE", "LOCALHOST")
    monkeypatch.setenv("ROS_DOMAIN_ID", str(1 + os.getpid() % 100))
    rclpy.init(signal_handler_options=SignalHandlerOptions.NO)
    node, executor = rclpy.create_node("robot"), MultiThreadedExecutor(3)
    executor.add_node(node)
    threading.Thread(target=executor.spin, daemon=True).start()
    yield node
    executor.shutdown(1)
    rclpy.shutdown()


@pytest.fixture
def sound_server(tmp_path, bundle, synthesize_user):
    server = PulseAudioServer(tmp_path)
    server.start()
    server.play_user_speech = lambda text: server.play_into_microphone(
        write_wav(tmp_path / "speech.wav", synthesize_user(text))
    )
    yield server
    server.stop()


def make_tool_script(name, **arguments):
    def script(body):
        last = body["messages"][-1]
        return (
            make_text_response(last["content"])
            if last["role"] == "tool"
            else make_tool_call_response(name, **arguments)
        )

    return script


def test_ros_node_publishes_topics_and_cancels_goal_on_stop_command(ros_node, sound_server, brain):
    received, goals = defaultdict(list), []

    def execute_goal(goal):
        goals.append(goal)
        while not goal.is_cancel_requested and rclpy.ok():
            time.sleep(0.02)
        goal.canceled()
        return Fibonacci.Result()

    ActionServer(
        ros_node,
        Fibonacci,
        "/arm/wave",
        execute_goal,
        cancel_callback=lambda _: CancelResponse.ACCEPT,
        callback_group=ReentrantCallbackGroup(),
    )
    for name in "state", "transcript", "speech", "events":
        ros_node.create_subscription(
            String, f"/voice/{name}", lambda message, name=name: received[name].append(message.data), 50
        )
    ros_node.create_subscription(Empty, "/voice/stop", lambda message: received["stop"].append(message), 10)
    say_publisher, interrupt_publisher = (
        ros_node.create_publisher(String, "/voice/say", 10),
        ros_node.create_publisher(Empty, "/voice/interrupt", 10),
    )
    brain.script = make_tool_script("arm_wave", order=3)
    action = "--action", "/arm/wave", "test_msgs/action/Fibonacci", "Wave the arm."
    node = start_cli(
        "ros",
        "--brain",
        brain.url,
        *action,
        "--ros-args",
        "-r",
        "__node:=voice",
        env=sound_server.environment,
    )
    try:
        assert "/voice" in node.stdout.readline()
        wait_until(
            lambda: say_publisher.get_subscription_count() and interrupt_publisher.get_subscription_count()
        )
        time.sleep(1)  # DDS discovery in the other direction is not observable from here.
        say_publisher.publish(String(data=" "))
        say_publisher.publish(String(data=LONG_REPLY))
        wait_until(lambda: any("floors" in event for event in received["events"]))
        interrupt_publisher.publish(Empty())
        wait_until(lambda: received["speech"])
        assert LONG_REPLY.startswith(received["speech"][0]) and received["speech"][0] != LONG_REPLY
        sound_server.play_user_speech("Please wave your arm three times.")
        wait_until(lambda: received["speech"][-1].endswith("?"))
        assert not goals
        sound_server.play_user_speech("Yes, please.")
        wait_until(lambda: goals)
        sound_server.play_user_speech("Stop!")
        wait_until(lambda: not goals[0].is_active and received["stop"])
    finally:
        node.send_signal(signal.SIGINT)
        stderr = node.communicate(timeout=30)[1]
    assert node.returncode == 0, stderr
    assert (goals[0].request.order, received["transcript"][1]) == (3, "Yes, please.")
    assert {"idle", "listening", "speaking"} == set(received["state"])
    assert '"order": {"type": "integer"' in json.dumps(brain.requests[-1]["tools"])


def test_ros_command_rejects_unknown_action_type():
    assert "no action type" in run_cli_expect_error(
        "ros", "--brain", "http://127.0.0.1:1/v1", "--action", "a", "b/action/C", "d"
    )


def test_robot_example_stops_motors_on_stop_command(sound_server):
    example = Path(__file__).parents[2] / "examples/robot.py"
    robot, lines = start_cli(program=[sys.executable, example], env=sound_server.environment), []
    threading.Thread(
        target=lambda: [lines.append(line.strip()) for line in robot.stdout], daemon=True
    ).start()
    try:
        wait_until(lambda: lines)
        sound_server.play_user_speech("Drive forward twenty five meters.")
        wait_until(lambda: "Motors on" in lines and "Okay, drive 25 metres." in lines)
        assert "Motors off" not in lines
        sound_server.play_user_speech("Stop!")
        wait_until(lambda: "Motors off" in lines, timeout_s=20)
    finally:
        robot.kill()
        robot.wait()
