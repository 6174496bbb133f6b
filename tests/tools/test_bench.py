"""`duplexrt bench` on each kind of system, and its reports."""

import json
import re

import msgspec
import numpy as np
import pytest
from helpers.cli import read_events, read_wav, run_cli, run_cli_expect_error, start_cli, wait_until, write_wav
from helpers.harness import make_silence, trim_silence
from helpers.sound_server import PulseAudioServer

from duplexrt.events import ReplyStarted
from duplexrt_tools.bench.clips import Clip, read_clips
from duplexrt_tools.bench.html_report import build_table
from duplexrt_tools.bench.metrics import (
    BenchReport,
    compute_latency,
    compute_rate,
    compute_reply_latencies,
    format_difference,
)
from duplexrt_tools.bench.runner import read_report
from duplexrt_tools.bench.scenarios.full_duplex_bench import measure_trial
from duplexrt_tools.bench.trial import Trial


@pytest.fixture
def clips_directory(tmp_path, bundle, synthesize_user):
    """Two clips. `late` has a 3 s pause, in which every system should cut in."""
    question, directory = trim_silence(synthesize_user("What is the capital of France?")), tmp_path / "clips"
    directory.mkdir()
    clip_audio = {
        "question": [question],
        "late": [question, make_silence(3), trim_silence(synthesize_user("I mean Italy."))],
    }
    lines = []
    for name, segments in clip_audio.items():
        write_wav(directory / f"{name}.wav", audio := np.concatenate([make_silence(0.3), *segments]))
        lines.append(json.dumps({"file": f"{name}.wav", "speech_end": len(audio) / 16_000}))
    (directory / "manifest.jsonl").write_text("\r\n".join(lines))
    return directory


def read_metrics(directory, scenario="turns"):
    return {
        metric["name"]: metric
        for metric in json.loads((directory / "report.json").read_text())["scenarios"][scenario]
    }


@pytest.mark.real_time
def test_bench_local_and_realtime_runs_agree_and_can_be_compared(clips_directory, tmp_path):
    local_run, realtime_run = tmp_path / "own", tmp_path / "served"
    output = run_cli(
        "bench",
        clips_directory,
        "--scenario",
        "turns",
        "curve",
        "--lock-step",
        "-o",
        local_run,
        "--name",
        "<b>own</b>",
    )
    assert re.search("cut in on +1 of 2", output)
    first = {name: metric["clips"]["question"] for name, metric in read_metrics(local_run).items()}
    assert first["transcript ready"] <= first["first audio ready"] <= first["response latency"]
    simulated = read_metrics(local_run, "curve")["patience 1: response latency"]["clips"]["question"]
    assert simulated == pytest.approx(first["response latency"], abs=40)
    spans = json.loads((local_run / "trace.json").read_text())["traceEvents"]
    assert {"late", "speech", "transcript", "nonidle"} <= {
        span["name"] for span in spans if span.get("dur", -1) >= 0
    }

    with start_cli("serve", "--port", 0) as server:
        try:
            url = server.stdout.readline() and server.stdout.readline().split()[-1]
            run_cli("bench", clips_directory, "--realtime", url, "-o", realtime_run)
            assert "only on duplexrt" in run_cli_expect_error(
                "bench", clips_directory, "--realtime", url, "--scenario", "echo"
            )
        finally:
            server.terminate()
    assert "cannot converse" in run_cli_expect_error("bench", clips_directory, "--realtime", url)
    assert read_metrics(realtime_run)["cut in on"]["clips"] == {"question": 0, "late": 1}
    assert "question" in read_metrics(realtime_run)["response latency, generated"]["clips"]
    assert read_metrics(realtime_run)["answered"]["value"] == 1
    (tmp_path / "comparison.html").write_text("earlier")
    assert "difference" in run_cli(
        "bench", "--compare", local_run, realtime_run / "report.json", "-o", tmp_path
    )
    assert (tmp_path / "comparison.html").read_text() == "earlier"
    page = (tmp_path / "comparison.2.html").read_text()
    assert page.count("<img") == 4
    assert not re.search(r'<b>own|(src|href)="(?!data:)', page)
    assert "not a report" in run_cli_expect_error(
        "bench", "--compare", local_run, clips_directory / "late.wav"
    )


@pytest.mark.real_time
def test_bench_through_sound_devices_measures_at_least_the_reported_latency(clips_directory, tmp_path):
    (server := PulseAudioServer(tmp_path)).start()
    system = start_cli("talk", "--greeting", "Hi.", "-o", tmp_path, env=server.environment)
    try:
        wait_until(lambda: read_events(tmp_path, "reply.started"))
        swapped_devices = server.environment | {"PULSE_SINK": "microphone", "PULSE_SOURCE": "speaker.monitor"}
        run_cli(
            "bench",
            clips_directory,
            "--every",
            2,
            "--sound",
            "pulse",
            "pulse",
            "-o",
            tmp_path / "out",
            env=swapped_devices,
        )
    finally:
        system.kill()
        system.communicate()
        server.stop()
    assert (
        read_metrics(tmp_path / "out")["response latency"]["value"]
        >= 1000 * read_events(tmp_path, "reply.started")[1]["latency_s"] - 100
    )


@pytest.mark.slow
def test_bench_without_clips_directory_synthesizes_clips(bundle, clips_directory):
    assert re.search("answered +2 of 2", run_cli("bench", "--lock-step", "--every", 7))
    assert "needs the category `noise`" in run_cli_expect_error(
        "bench", clips_directory, "--scenario", "noise"
    )


@pytest.mark.slow
def test_bench_on_full_duplex_bench_layout_writes_outputs_and_metrics(bundle, synthesize_user, tmp_path):
    question = trim_silence(synthesize_user("Why is the sky blue?"))
    for subset, speech in ("turns", question), ("pauses", make_silence(0)):
        (tmp_path / "v1" / subset / "1").mkdir(parents=True)
        write_wav(tmp_path / "v1" / subset / "1/input.wav", np.concatenate([speech, make_silence(3)]))
    annotation = [{"text": "[TURN-TAKING]", "timestamp": [end_s := len(question) / 16_000, end_s + 0.4]}]
    (tmp_path / "v1/turns/1/turn_taking.json").write_text(json.dumps(annotation))
    run_cli("bench", tmp_path / "v1", "--lock-step", "-o", tmp_path / "out")
    values = {
        name: metric["value"] for name, metric in read_metrics(tmp_path / "out", "full_duplex_bench").items()
    }
    assert (values["turns: takeover rate"], values["pauses: takeover rate"]) == (1, 0)
    (output_audio,), rate_hz = read_wav(tmp_path / "out/turns/1/output.wav")
    assert values["turns: response latency"] == pytest.approx(
        1000 * ((np.abs(output_audio) > 0.01).argmax() / rate_hz - end_s), abs=5
    )


@pytest.mark.parametrize(
    ("label", "spans_s", "expected"),
    [
        ("turn_taking", [[5.5, 7]], (True, {"response latency": 0.5})),
        ("turn_taking", [[4, 7]], (True, {"response latency": 0})),
        ("turn_taking", [[5.5, 6]], (False, {})),
        ("interrupt", [[2, 5.25], [8.5, 11]], (True, {"stop latency": 0.25, "response latency": 0.5})),
        ("metadata", [[2, 6], [6.25, 12]], (True, {"stop latency": 3})),
    ],
)
def test_measure_trial_follows_full_duplex_bench_definitions(label, spans_s, expected):
    (trial := Trial()).audible_spans_s = spans_s
    assert measure_trial(Clip("", label, speech_start=5, speech_end=8), trial) == expected


def test_yield_latency_is_none_until_the_output_is_attenuated():
    trial = Trial()
    for _ in range(200):
        trial.record_audio(None, np.full(240, 0.1))
    assert trial.measure_yield_latency_s(1) is None
    trial.record_audio(None, np.zeros(240))
    assert trial.measure_yield_latency_s(1) == 1


def test_clips_with_one_stem_get_unique_names_and_are_not_overwritten(tmp_path):
    for name in "a", "recordings":
        (tmp_path / name).mkdir()
        write_wav(tmp_path / name / "1.wav", make_silence(1))
        (tmp_path / name / "manifest.jsonl").write_text('{"file": "1.wav", "speech_end": 1}')
    assert [clip.name for clip in read_clips(tmp_path)] == ["1", "1 (2)"]
    assert "would overwrite" in run_cli_expect_error("bench", tmp_path, "-o", tmp_path)


@pytest.mark.parametrize("earlier_file", ["report.json", "turns/1/output.wav"])
def test_bench_into_an_earlier_runs_directory_fails_before_writing(tmp_path, earlier_file):
    write_wav(tmp_path / "1.wav", make_silence(1))
    (tmp_path / "manifest.jsonl").write_text('{"file": "1.wav", "speech_end": 1}')
    (earlier_path := tmp_path / "out" / earlier_file).parent.mkdir(parents=True)
    earlier_path.write_text("earlier")
    message = run_cli_expect_error("bench", tmp_path, "--lock-step", "-o", tmp_path / "out")
    assert f"{earlier_path} is from an earlier run" in message
    assert earlier_path.read_text() == "earlier"
    assert not (tmp_path / "out/recordings").exists()


def test_bench_reports_generated_and_retrieved_replies_apart(bundle, synthesize_user, tmp_path):
    questions = {"open": "Why is the sky blue?", "fact": "Where are the toilets?"}
    entries = []
    for name, text in questions.items():
        write_wav(tmp_path / f"{name}.wav", audio := trim_silence(synthesize_user(text)))
        entries.append(json.dumps({"file": f"{name}.wav", "speech_end": len(audio) / 16_000}))
    (tmp_path / "manifest.jsonl").write_text("\n".join(entries))
    (config_path := tmp_path / "kiosk.toml").write_text(
        'facts = "The toilets are next to the ticket office."'
    )
    output = run_cli("bench", tmp_path, "--config", config_path, "--lock-step", "-o", tmp_path / "out")
    metrics, page = read_metrics(tmp_path / "out"), (tmp_path / "out/report.html").read_text()
    for origin_title, clip_name in ("generated", "open"), ("canned or retrieved", "fact"):
        for title in f"response latency, {origin_title}", f"first audio ready, {origin_title}":
            assert list(metrics[title]["clips"]) == [clip_name]
            assert title in output
            assert f"<td>{title}</td>" in page
        assert f"The stages of a turn: out, {origin_title}" in page
    assert list(metrics["response latency"]["clips"]) == list(questions)


def write_report(path, metrics):
    path.write_bytes(msgspec.json.encode(BenchReport(path.stem, "", "", "", {"turns": list(metrics)})))
    return path


def compare_rows(*paths):
    """Return the comparison's difference column by metric title."""
    return {row[1]: row[-1] for row in build_table([read_report(path) for path in paths])[1:]}


def test_comparison_gives_a_ratio_only_for_clips_with_the_same_origin(tmp_path):
    times_s, origins = {"a": 0.8, "b": 0.4, "c": 0.4}, {"a": "generated", "b": "canned", "c": "canned"}
    mixed_origin_report = write_report(
        tmp_path / "mixed.json", compute_reply_latencies("latency", times_s, origins)
    )
    peer_metrics = compute_reply_latencies(
        "latency", dict.fromkeys("abc", 2.4), dict.fromkeys("abc", "generated")
    )
    assert compare_rows(mixed_origin_report, write_report(tmp_path / "peer.json", peer_metrics)) == {
        "latency": "+2000 ms (+1600 to +2000)",
        "latency, generated": "+1600 ms (+1600 to +1600), 3.00x (n = 1)",
        "latency, canned or retrieved": "",
    }


def test_comparison_of_reports_without_origins_gives_no_response_latency_ratio(tmp_path):
    paths = [
        write_report(tmp_path / f"{time_s}.json", [compute_latency("response latency", {"a": time_s})])
        for time_s in (1, 2)
    ]
    assert "is_pooled" not in paths[0].read_text()
    assert compare_rows(*paths) == {"response latency": "+1000 ms (+1000 to +1000)"}


@pytest.mark.parametrize(
    ("default_origin", "replies", "expected"),
    [
        (None, [], None),
        ("generated", [], "generated"),
        ("generated", [(1, "generated"), (4.9, "canned"), (8, "generated")], "canned"),
    ],
)
def test_trial_origin_is_that_of_the_timed_reply(default_origin, replies, expected):
    trial = Trial(default_origin=default_origin)
    trial.audible_spans_s = [[1, 2], [5, 6], [8, 9]]
    trial.event_log = [ReplyStarted(time_s, origin=origin) for time_s, origin in replies]
    assert trial.find_reply_origin(after_s=4.95) == expected


def test_metric_intervals_and_differences_match_analytic_values():
    assert compute_rate("", {str(clip): clip < 1 for clip in range(10)}).interval == pytest.approx(
        (0.0179, 0.4042), abs=1e-4
    )
    times_s = dict(enumerate(np.random.default_rng(0).normal(0.5, 0.1, 400)))
    first, second = (
        compute_latency("", times_s),
        compute_latency("", {clip: time_s + 0.25 for clip, time_s in times_s.items()}),
    )
    assert np.diff(first.interval) == pytest.approx(2 * 1.96 * 1.253 * 100 / 20, rel=0.3)
    assert format_difference(first, second).startswith("+250 ms (+250 to +250), 1.5")
