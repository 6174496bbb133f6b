"""End-to-end tests of `duplexrt brain` with the real Codex and its ACP adapter, and a scripted LLM."""

import json
import os
import re
import threading
from contextlib import contextmanager

import pytest
from helpers.cli import run_cli_expect_error, start_cli
from helpers.fake_openai import serve_fake_openai
from helpers.harness import open_harness
from peers import require_program

from duplexrt import open_assistant
from duplexrt.events import TaskEnded, TaskUpdated

pytestmark = pytest.mark.slow

CODEX_CONFIG = """
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
features = {{ apps = false, plugins = false, remote_plugin = false, daemon_auto_start = false, daemon_updates = false }}
model_providers.scripted = {{ name = "scripted", base_url = "{url}", wire_api = "responses", request_max_retries = 0 }}
"""


def make_response_events(item):
    """Yield the stream events of OpenAI's Responses API for one output `item`."""
    item = item | {"id": f"item_{os.urandom(4).hex()}"}
    yield {"type": "response.created", "response": {"id": "r"}}
    yield {
        "type": "response.output_item.added",
        "item": item | ({"content": []} if "content" in item else {}),
    }
    for part in item.get("content", ()):
        yield {"type": "response.output_text.delta", "delta": part["text"]}
    yield {"type": "response.output_item.done", "item": item}
    yield {"type": "response.completed", "response": {"id": "r"}}


def make_message_events(text):
    return make_response_events(
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    )


def make_function_call_events(name, namespace=None, **arguments):
    call = {
        "type": "function_call",
        "name": name,
        "call_id": os.urandom(4).hex(),
        "arguments": json.dumps(arguments),
    }
    return make_response_events(call | ({"namespace": namespace} if namespace else {}))


def make_touch_file_events(name):
    return make_function_call_events(
        "exec_command", cmd=f"touch {name}", sandbox_permissions="require_escalated", justification="To save."
    )


def get_user_text(body):
    return json.dumps([item for item in body["input"] if item.get("role") == "user"])


def get_tool_outputs(body):
    return [item["output"] for item in body["input"] if item.get("type") == "function_call_output"]


@contextmanager
def run_codex_host(directory, *options):
    """Start a host, and yield the fake LLM endpoint. Its `host_url` is the host's address."""
    (codex_home := directory / "codex").mkdir()
    (directory / "work").mkdir()
    with serve_fake_openai() as model:
        model.gate = threading.Event()
        (codex_home / "config.toml").write_text(CODEX_CONFIG.format(url=model.url))
        environment = os.environ | {
            "CODEX_HOME": str(codex_home),
            "MODEL_PROVIDER": "scripted",
            "NO_BROWSER": "1",
        }
        host = start_cli(
            "brain",
            require_program("codex-acp"),
            "--port",
            0,
            "--folder",
            directory / "work",
            *options,
            env=environment,
        )
        try:
            model.host_url = re.search(r"ws://[\d.]+:\d+", host.stdout.readline())[0]
            yield model
        finally:
            model.gate.set()
            host.terminate()
            print(errors := host.communicate(timeout=30)[1])
    assert host.returncode == 0
    assert "Traceback" not in errors


async def test_codex_task_with_side_question_correction_and_permission_completes(
    tmp_path, make_brain_config, synthesize_user
):
    def respond_to_request(body):
        if "side question" in get_user_text(body):
            return (
                make_message_events("About halfway.")
                if get_tool_outputs(body)[1:]
                else make_function_call_events("exec_command", cmd="touch from_the_fork")
            )
        if not get_tool_outputs(body):
            return make_function_call_events("share", "mcp__duplexrt", text="I am reading the notes.")
        if "instead" not in get_user_text(body):
            model.gate.wait()
            return make_message_events("I wrote it in English.")
        return (
            make_message_events("The French report is saved.")
            if get_tool_outputs(body)[1:]
            else make_touch_file_events("report")
        )

    with run_codex_host(tmp_path, "--allow-changes") as model:
        model.script = respond_to_request
        async with (
            open_assistant(make_brain_config(model.host_url)) as assistant,
            open_harness(assistant) as harness,
        ):
            await harness.push_audio(synthesize_user("Write a report about the project."))
            await harness.wait_until_spoken("reading the notes")
            await harness.push_audio(synthesize_user("How far along are you?"))
            await harness.wait_until_spoken("halfway")
            await harness.push_audio(synthesize_user("Actually, make it in French instead."))
            await harness.wait_until_spoken("Okay")
            model.gate.set()
            await harness.wait_until_spoken("Is that what you want?")
            assert not list((tmp_path / "work").iterdir())
            await harness.push_audio(synthesize_user("Yes, go ahead."))
            await harness.wait_until_idle()
    assert harness.has_spoken("touch report")
    assert harness.has_spoken("The French report is saved.")
    assert not harness.has_spoken("English")
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["report"]
    update_kinds = [event.kind for event in harness.get_events(TaskUpdated)]
    assert update_kinds == ["progress", "side_question", "side_answer", "correction", "permission", "granted"]


async def test_codex_writes_nothing_when_cancelled_or_host_is_read_only(
    tmp_path, make_brain_config, synthesize_user
):
    with run_codex_host(tmp_path) as model:
        model.script = lambda body: (
            (model.gate.wait() and make_touch_file_events("late"))
            if "report" in get_user_text(body)
            else make_touch_file_events("x")
        )
        async with (
            open_assistant(make_brain_config(model.host_url)) as assistant,
            open_harness(assistant) as harness,
        ):
            await harness.push_audio(synthesize_user("Write a report about the project."))
            await harness.wait_until(lambda: model.requests and harness.has_spoken("One moment"))
            await harness.push_audio(synthesize_user("Cancel that, please."))
            await harness.wait_until_idle()
            model.gate.set()
            await harness.push_audio(synthesize_user("Delete the old log files."))
            await harness.wait_until_spoken("only allowed to look")
    assert [event.status for event in harness.get_events(TaskEnded)] == ["cancelled", "failed"]
    assert not list((tmp_path / "work").iterdir())


@pytest.mark.parametrize(
    ("agent", "token", "message"),
    [
        ("true", "", "set DUPLEXRT_BRAIN_KEY"),
        ("absent", "k" * 16, "not on the PATH"),
        ("true", "k" * 16, "did not answer"),
    ],
)
def test_brain_command_without_token_or_agent_exits_with_error(agent, token, message):
    assert message in run_cli_expect_error(
        "brain", agent, "--port", 0, env=os.environ | {"DUPLEXRT_BRAIN_KEY": token}
    )
