"""`duplexrt talk --brain` on llama.cpp's server, with SmolLM2 converted to its format."""

import os

import pytest
from helpers.cli import read_events, run_cli, write_wav
from helpers.llama_server import run_llama_server

pytestmark = pytest.mark.slow


def test_talk_with_llama_server_answers_spoken_question(tmp_path, bundle, synthesize_user, key):
    question_path = write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of Norway?"))
    output_directory, environment = tmp_path / "out", os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with run_llama_server(tmp_path, "--api-key", key) as url:
        run_cli("talk", question_path, "--brain", url, "-o", output_directory, env=environment)
    (task_ended,) = read_events(output_directory, "task.ended")
    assert (task_ended["status"], "Oslo" in task_ended["text"]) == ("completed", True)
    assert any("Oslo" in reply["text"] for reply in read_events(output_directory, "reply.ended"))
