"""Plays a spoken question into `duplexrt talk`, and prints the turn, the reply and the time of each stage."""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from duplexrt.bundles.manifest import Bundle
from duplexrt.engines.factory import create_engine
from duplexrt.models.piper import Piper
from duplexrt_tools.recording import write_wav

QUESTION = "What is the capital of France?"
REPLY_TIMEOUT_S = 120
RANDOM_WEIGHTS_TIMEOUT_S = 10  # Such a model may never end its turn.


def synthesize_question(bundle_directory: Path, wav_path: Path) -> Path:
    tts = Piper(create_engine("cpu"), Bundle(bundle_directory).get_model_directory("voice"))
    tts.spec = tts.spec.make_deterministic()
    with closing(tts.phonemizer):
        write_wav(wav_path, tts.synthesize(QUESTION), tts.spec.rate_hz)
    return wav_path


def check_conversation(arguments: argparse.Namespace, scratch_directory: Path) -> str | None:
    """Return the reason for a failure, or None."""
    wav_path = arguments.wav or synthesize_question(arguments.bundle, scratch_directory / "question.wav")
    output_directory = scratch_directory / "output"
    command = [sys.executable, "-m", "duplexrt_tools", "talk", wav_path, "--bundle", arguments.bundle]
    command += ["-o", output_directory]
    if arguments.config:
        command += ["--config", arguments.config]
    if arguments.random_weights:  # Only the greeting is certain to be spoken.
        command += ["--greeting", "Hello.", "--tail", str(RANDOM_WEIGHTS_TIMEOUT_S)]
    else:
        command += ["--greeting", "", "--tail", str(REPLY_TIMEOUT_S)]
    if exit_code := subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        return f"`duplexrt talk` exited with {exit_code}"
    lines = next(output_directory.glob("*.jsonl")).read_text(encoding="utf-8").splitlines()
    events = [json.loads(line) for line in lines]
    for event in events:
        if event["type"] == "user.turn":
            print(f"user: {event['text']}")
        elif event["type"] == "reply.ended":
            print(f"assistant: {event['text']} (underrun {1000 * event['gap_s']:.0f} ms)")
        elif event["type"] == "reply.started" and (stages := event["stages"]):
            times = [
                f"{name} {1000 * (time_s - stages['speech_end']):.0f}" for name, time_s in stages.items()
            ]
            print(f"ms from the end of speech: {', '.join(times)}, audible {1000 * event['latency_s']:.0f}")
    required_types = (
        {"reply.started"} if arguments.random_weights else {"user.turn", "reply.started", "reply.ended"}
    )
    if missing_types := required_types - {event["type"] for event in events}:
        return f"the conversation had no {' or '.join(sorted(missing_types))} event"
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option in "--bundle", "--config", "--wav":
        parser.add_argument(option, type=Path)
    parser.add_argument("--random-weights", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(check_conversation(parser.parse_args(), Path(scratch)))
