"""The stop classifier, and stop commands in typed and spoken turns."""

import json
import statistics
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers.harness import make_silence, open_harness, trim_silence

from duplexrt import Config
from duplexrt.duplex.signals import InterimTranscript, SpeechPaused, SpeechStarted, StopCommandDetected, Turn
from duplexrt.duplex.stop_detector import HOLD_DELAY_SAMPLES, StopDetector
from duplexrt.events import TaskEnded, UserStop
from duplexrt.text.stop_classifier import StopLabel, classify_last_sentence, contains_stop_command
from duplexrt.text.words import split_lowercase_words

ROOT = Path(__file__).parents[2]


def load_held_out_cases():
    return [json.loads(line) for line in (ROOT / "tests/data/stop.jsonl").read_text("utf-8").splitlines()]


class DetectorHarness:
    def __init__(self, tool_task_ids=(), stop_phrases=()):
        self.signals = []
        self.task_handler = Mock(get_tool_task_ids=lambda: list(tool_task_ids))
        self.detector = StopDetector(stop_phrases, self.signals.append, self.task_handler)

    @property
    def stop_count(self):
        return self.signals.count(StopCommandDetected())


@pytest.mark.parametrize(
    "text",
    [
        *("Stop!", "Robot, stop!", "Emergency stop!", "Don't move!", "No, stop the arm", "Hey Reachy, stop."),
        *("Stop talking.", "Stop. What time is it?", "停。", "停下", "快点停下来！", "机器人，停止", "别动"),
    ],
)
def test_stop_command_is_detected(text):
    assert contains_stop_command(text)


@pytest.mark.parametrize(
    "text",
    [
        "Where's the bus stop?",
        "Don't stop.",
        "Be quiet.",
        "Xylophonist.",
        "",
        "...",
        "不要停",
        "停车场在哪里？",
    ],
)
def test_other_text_is_not_stop_command(text):
    assert not contains_stop_command(text)


@pytest.mark.parametrize(
    ("text", "expected_label"),
    [
        ("Wait!", StopLabel.HOLD),
        ("等一下", StopLabel.HOLD),
        ("Stop talking.", StopLabel.STOP_SPEECH),
        ("You can stop counting.", StopLabel.STOP),
        ("Has it gone yet?", StopLabel.OTHER),
        ("Can you wait?", StopLabel.HOLD),
        ("Shut up.", StopLabel.QUIET),
        ("别说了", StopLabel.QUIET),
        ("Never mind.", StopLabel.CANCEL),
        ("Stop. What time is it?", StopLabel.OTHER),
    ],
)
def test_last_sentence_decides_label(text, expected_label):
    assert classify_last_sentence(text) is expected_label


@pytest.mark.parametrize(
    ("text", "expected_count"), [("Code, RED now", 1), ("The barcode reduces errors.", 0)]
)
def test_stop_phrase_matches_whole_words(text, expected_count):
    harness = DetectorHarness(stop_phrases=["code red", " "])
    harness.detector.filter_signal(InterimTranscript(text))
    assert harness.stop_count == expected_count


def test_stop_phrase_is_detected_at_start_of_long_turn():
    assert contains_stop_command("Code red. " + "The door is open. " * 50, ["code red"])


@pytest.mark.parametrize("text", ["Stop by the cafe later", "Don't stop", "Can you stop by the kitchen"])
def test_prefix_of_other_sentence_does_not_fire_on_interim_transcript(text):
    harness, words = DetectorHarness(["task"]), text.split()
    for word_count in range(1, len(words) + 1):
        harness.detector.filter_signal(InterimTranscript(" ".join(words[:word_count]) + "."))
    assert harness.stop_count == 0


def test_repeated_stop_fires_on_interim_transcript_once_for_each_turn():
    harness = DetectorHarness()
    for expected_count in 1, 2:
        harness.detector.filter_signal(InterimTranscript("Stop, stop"))
        assert harness.stop_count == expected_count
        harness.detector.filter_signal(SpeechPaused(Turn("Stop, stop, stop!"), 0))
        assert harness.stop_count == expected_count
        harness.detector.close_turn()


@pytest.mark.parametrize(
    ("tool_task_ids", "is_speech_resumed", "expected_count"),
    [(["a"], False, 1), (["a"], True, 0), ([], False, 0)],
)
def test_hold_fires_after_silence_while_tool_runs(tool_task_ids, is_speech_resumed, expected_count):
    harness = DetectorHarness(tool_task_ids)
    harness.detector.filter_signal(SpeechPaused(Turn("Wait."), 0))
    harness.detector.on_tick(HOLD_DELAY_SAMPLES - 1)
    assert harness.stop_count == 0
    if is_speech_resumed:
        harness.detector.filter_signal(SpeechStarted())
    harness.detector.on_tick(HOLD_DELAY_SAMPLES)
    assert harness.stop_count == harness.task_handler.cancel_task.call_count == expected_count


def test_hold_fires_when_turn_ends_before_delay():
    harness = DetectorHarness(["a"])
    harness.detector.filter_signal(SpeechPaused(Turn("Wait."), 0))
    harness.detector.close_turn()
    assert harness.stop_count == 1


def test_held_out_typed_accuracy(record_metric):
    fired = {"stop": [], "hold": [], "other": []}
    for case in load_held_out_cases():
        harness = DetectorHarness(["a"])
        harness.detector.on_typed_turn(case["text"])
        fired[case["label"]].append(harness.stop_count)
    record_metric(f"typed stop commands: { {label: sum(counts) for label, counts in fired.items()} }")
    assert statistics.mean(fired["stop"] + fired["hold"]) >= 0.92
    assert statistics.mean(fired["other"]) <= 0.05


def test_training_examples_do_not_overlap_held_out_set():
    paths = list((ROOT / "tools/stop_classifier/examples").glob("*.txt"))
    label_paths = [path for path in paths if path.stem in {label.value for label in StopLabel}]
    assert len(label_paths) == len(StopLabel)
    lines = [line for path in label_paths for line in path.read_text("utf-8").splitlines()]
    held_out = {tuple(split_lowercase_words(case["text"])) for case in load_held_out_cases()}
    assert not [line for line in lines if tuple(split_lowercase_words(line)) in held_out]


def test_transcripts_of_ordinary_speech_are_not_stop_commands(shared_directory):
    manifests = [
        shared_directory / "audio" / name / "manifest.jsonl" for name in ("asr_en", "asr_zh", "turn_end")
    ]
    texts = [json.loads(line)["text"] for path in manifests for line in path.read_text("utf-8").splitlines()]
    assert [text for text in texts if text and contains_stop_command(text)] == []


@pytest.mark.slow
async def test_typed_spoken_and_configured_stop_commands_emit_event(assistant, synthesize_user):
    async with open_harness(assistant, config=Config(stop_phrases=("red light",))) as harness:
        for text, expected_count in ("Robot, stop!", 1), ("Red light!", 1), ("Don't stop.", 0):
            harness.event_log.clear()
            await harness.push_audio(trim_silence(synthesize_user(text)), make_silence(0.3))
            assert len(harness.get_events(UserStop)) == expected_count
            await harness.conversation.drop_turn()
            harness.conversation.send_text(text)
            harness.conversation.interrupt()
            await harness.push_audio(make_silence(0.3))
            assert len(harness.get_events(UserStop)) == 2 * expected_count


@pytest.mark.slow
async def test_spoken_hold_cancels_running_tool(assistant, synthesize_user):
    is_running = threading.Event()

    def drive_forward(cancelled: threading.Event) -> None:
        """Drive forward."""
        is_running.set()
        cancelled.wait()

    async with open_harness(assistant) as harness:
        harness.conversation.add_tool(drive_forward, safe=True, deadline_s=600)
        harness.conversation.send_text("Drive forward.")
        await harness.wait_until(is_running.is_set)
        await harness.push_audio(trim_silence(synthesize_user("Wait a second!")), make_silence(0.45))
        assert len(harness.get_events(UserStop)) == 1
        await harness.wait_until_idle()
    assert [ended.status for ended in harness.get_events(TaskEnded)] == ["cancelled"]


@pytest.mark.parametrize(
    "text",
    ["Okay, check that out.", "Could you repeat that?", "And what is the zip code?", "No, that'll be it."],
)
def test_ordinary_request_is_neither_stop_nor_hold(text):
    assert classify_last_sentence(text) is StopLabel.OTHER
