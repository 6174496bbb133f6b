import os
import re
import resource
import signal
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from helpers.cli import read_events, read_wav, run_cli, run_cli_expect_error, start_cli, wait_until, write_wav
from helpers.harness import LONG_REPLY, make_silence

pytestmark = [pytest.mark.real_time, pytest.mark.usefixtures("bundle")]

# The demo up to its barge-in, in lock step, so that the test is short and does not depend on the machine's speed.
LOCK_STEP_DEMO_PROGRAM = """
import functools, sys
from duplexrt_tools import cli
from duplexrt_tools.commands import demo

demo.SCRIPT = demo.SCRIPT[:4]
demo.run_scripted = functools.partial(demo.run_scripted, lock_step=True)
sys.exit(cli.main())
"""


@pytest.fixture
def question_path(tmp_path, synthesize_user):
    return write_wav(tmp_path / "question.wav", synthesize_user("What is the capital of France?"))


def test_talk_offline_records_input_and_output_on_one_clock(tmp_path, question_path):
    silence_path = write_wav(tmp_path / "quiet.wav", make_silence(0.5))
    output = run_cli(
        "talk", question_path, silence_path, "-o", tmp_path / "out", env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert "Paris" in output
    assert len(list((tmp_path / "out").iterdir())) == 4
    (left, right), rate_hz = read_wav(tmp_path / "out/question.wav")
    (started,) = read_events(tmp_path / "out", "reply.started")
    assert (
        np.flatnonzero(left)[-1]
        < np.flatnonzero(right)[0]
        == pytest.approx(started["t"] * rate_hz, abs=0.05 * rate_hz)
    )


def test_talk_with_an_earlier_recording_writes_a_numbered_one(tmp_path):
    input_path = write_wav(tmp_path / "call.wav", make_silence(0.2))
    (output_directory := tmp_path / "out").mkdir()
    earlier_paths = [output_directory / name for name in ("call.wav", "call.jsonl", "call.2.jsonl")]
    for path in earlier_paths:
        path.write_text("earlier")
    output = run_cli("talk", input_path, "--tail", 0, "-o", output_directory)
    assert [path.read_text() for path in earlier_paths] == ["earlier"] * 3
    assert {path.name for path in set(output_directory.iterdir()) - set(earlier_paths)} == {
        "call.3.wav",
        "call.3.jsonl",
    }
    assert read_wav(output_directory / "call.3.wav")[0].size
    assert str(output_directory / "call.3.wav") in output


def test_talk_without_output_writes_nothing_and_reports_an_open_turn(tmp_path, question_path):
    assert "still open" in run_cli("talk", question_path, "--tail", 0, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [question_path]


def test_talk_on_sigint_keeps_the_partial_recording(tmp_path):
    silence_path, output_directory = write_wav(tmp_path / "quiet.wav", make_silence(60)), tmp_path / "out"
    process = start_cli("talk", silence_path, "--greeting", LONG_REPLY, "-o", output_directory)
    wait_until(lambda: len(read_events(output_directory, "reply.progress")) > 2)
    process.send_signal(signal.SIGINT)
    assert (process.communicate()[1], process.returncode) == ("", 130)
    assert read_events(output_directory, "reply.ended")[0]["interrupted"]
    assert read_wav(output_directory / "quiet.wav")[0][1].any()


def test_talk_with_invalid_input_fails_before_writing(tmp_path, question_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "kiosk.toml").write_text('greting = "Hi"')
    output_directory, original_bytes = tmp_path / "out", question_path.read_bytes()
    assert "empty.wav is empty" in run_cli_expect_error(
        "talk", question_path, tmp_path / "empty.wav", "-o", output_directory
    )
    assert "`greeting`" in run_cli_expect_error(
        "talk", question_path, "--config", tmp_path / "kiosk.toml", "-o", output_directory
    )
    assert "no bundle" in run_cli_expect_error(
        "talk", question_path, "--bundle", tmp_path / "absent", "-o", output_directory
    )
    assert "no profile" in run_cli_expect_error(
        "talk", question_path, "--profile", "absent", "-o", output_directory
    )
    assert "overwrite the input" in run_cli_expect_error("talk", question_path, "-o", tmp_path)
    assert not output_directory.exists()
    assert question_path.read_bytes() == original_bytes


def test_export_on_write_error_leaves_no_bundle(tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))

    assert "cannot write the bundle" in run_cli_expect_error(
        "export", "-o", tmp_path / "bundle", preexec_fn=limit_file_size
    )
    assert not list(tmp_path.iterdir())


class TruncatingHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()
        self.wfile.write(b"[")

    do_HEAD = do_GET


def test_export_on_truncated_download_leaves_no_bundle(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), TruncatingHubHandler) as hub:
        threading.Thread(target=hub.serve_forever).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "127.0.0.1"}
        caches = dict.fromkeys(["XDG_CACHE_HOME", "HF_HUB_CACHE"], str(tmp_path))
        try:
            assert "cannot download" in run_cli_expect_error("export", env=os.environ | settings | caches)
        finally:
            hub.shutdown()
    assert not list((tmp_path / "duplexrt/bundles").iterdir())


def test_demo_writes_recording_and_timeline_plot_beside_an_earlier_run(tmp_path):
    (tmp_path / "demo.png").write_text("earlier")
    output = run_cli("demo", "-o", tmp_path, program=[sys.executable, "-c", LOCK_STEP_DEMO_PROGRAM])
    replies = read_events(tmp_path, "reply.ended")
    assert any("platform 4" in reply["text"] for reply in replies)
    assert any(reply["interrupted"] for reply in replies)
    assert (tmp_path / "demo.2.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "demo.png").read_text() == "earlier"
    assert str(tmp_path / "demo.2.wav") in output


def test_talk_out_of_memory_error_names_model_and_remedy(question_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (600_000_000, 600_000_000))

    message = run_cli_expect_error(
        "talk", question_path, preexec_fn=limit_memory, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    )
    assert re.search(
        "not enough memory for the (language model|recogniser|voice|turn model);.*smaller", message
    )
