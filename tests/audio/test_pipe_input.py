"""FIFOs and piped standard input as inputs of `duplexrt talk`."""

import os
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from helpers.cli import CLI_COMMAND, read_events, run_cli_expect_error, start_cli, wait_until, write_wav

from duplexrt.audio import files
from duplexrt.errors import AudioError, PictureError
from duplexrt.video.sources import check_video


@pytest.fixture
def fifo_path(tmp_path):
    os.mkfifo(tmp_path / "question.wav")
    return tmp_path / "question.wav"


@pytest.fixture
def spool_directory(tmp_path, monkeypatch):
    """The temporary directory of child processes."""
    directory = tmp_path / "spool"
    directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@contextmanager
def open_filled_pipe(content):
    """Yield the read end of a pipe that holds `content` and has no writer."""
    read_fd, write_fd = os.pipe()
    with os.fdopen(write_fd, "wb") as writer:
        writer.write(content)
    with os.fdopen(read_fd, "rb") as reader:
        yield reader


@pytest.mark.real_time
def test_talk_answers_piped_stdin(bundle, synthesize_user, tmp_path, spool_directory):
    wav_bytes = write_wav(
        tmp_path / "source.wav", synthesize_user("What is the capital of France?")
    ).read_bytes()
    command = [*CLI_COMMAND, "talk", "/dev/stdin", "-o", tmp_path]
    result = subprocess.run(command, input=wav_bytes, capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "Paris" in read_events(tmp_path, "reply.ended", "stdin*.jsonl")[-1]["text"]
    assert not list(spool_directory.glob("duplexrt-*"))


@pytest.mark.parametrize("has_writer", [False, True])
def test_talk_blocked_on_fifo_exits_on_sigterm(fifo_path, spool_directory, has_writer):
    with start_cli("talk", fifo_path) as process, ExitStack() as stack:
        stack.callback(process.kill)
        wait_until(lambda: list(spool_directory.glob("duplexrt-*")))
        if has_writer:
            stack.enter_context(fifo_path.open("wb"))
        process.send_signal(signal.SIGTERM)
        assert process.wait(timeout=60) == 130
    assert not list(spool_directory.glob("duplexrt-*"))


def test_talk_error_for_piped_text_names_pipe():
    with open_filled_pipe(b"Dear diary,\n" * 99) as pipe:
        assert "duplexrt: /dev/stdin is not audio" in run_cli_expect_error("talk", "/dev/stdin", stdin=pipe)


def test_spool_if_pipe_rejects_content_over_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_PIPE_BYTES", 100)
    with (
        open_filled_pipe(bytes(101)) as pipe,
        pytest.raises(AudioError, match="more than 100 bytes"),
        files.spool_if_pipe(Path(f"/dev/fd/{pipe.fileno()}")),
    ):
        pass


def test_decoders_reject_fifo_without_blocking(fifo_path):
    with pytest.raises(AudioError, match="not a regular file"):
        files.read_audio(fifo_path, 16_000)
    with pytest.raises(PictureError, match="not a regular file"):
        check_video(fifo_path)
