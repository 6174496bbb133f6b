"""Runs the command line as a user does."""

import json
import subprocess
import sys
import time
import wave

import numpy as np

from duplexrt.utils.arrays import to_int16

CLI_COMMAND = [sys.executable, "-m", "duplexrt_tools"]


def start_cli(*arguments, program=CLI_COMMAND, **options):
    command = [*program, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run_cli(*arguments, **options):
    process = start_cli(*arguments, **options)
    output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, errors
    return output


def run_cli_expect_error(*arguments, **options):
    """Run a command that must exit with status 1 and no traceback, and return its one error message."""
    process = start_cli(*arguments, **options)
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1, errors
    assert "Traceback" not in errors, errors
    (message,) = (line for line in errors.splitlines() if line.startswith("duplexrt: "))
    return message


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def write_wav(path, samples):
    with wave.open(str(path), "wb") as wav:
        wav.setparams((1, 2, 16_000, 0, "NONE", ""))
        wav.writeframes(to_int16(samples).tobytes())
    return path


def read_wav(path):
    """Return (channels, rate_hz)."""
    with wave.open(str(path)) as wav:
        frames = np.frombuffer(wav.readframes(wav.getnframes()), np.int16)
        return frames.reshape(-1, wav.getnchannels()).T / 32768, wav.getframerate()


def read_events(directory, event_type, pattern="*.jsonl"):
    lines = [line for path in sorted(directory.glob(pattern)) for line in path.read_text().split("\n")[:-1]]
    return [event for event in map(json.loads, lines) if event["type"] == event_type]
